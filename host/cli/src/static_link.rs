//! Keeps a static build from needing anything of the machine that it runs on.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

// SAFETY: these are glibc's signatures.
unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    fn getrandom(buffer: *mut c_void, length: usize, flags: c_uint) -> isize;
}

/// Looks up names with the services that are linked in. Any other that `nsswitch.conf` lists would be loaded from the
/// machine's own glibc, and may crash in ours.
pub(crate) fn use_own_name_services() {
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both are C strings, and no other thread has started yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

/// The `getrandom` crate finds the C function of that name with `dlsym`, and otherwise reads `/dev/urandom`, which may
/// be missing. A static glibc's `dlsym` finds nothing in the program itself, so this one takes its place.
// SAFETY: the signature is glibc's, whose own definition is weak, and the program opens no shared library.
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(_library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: whoever calls `dlsym` must pass a C string.
    let name = unsafe { CStr::from_ptr(name) };
    if name == c"getrandom" { getrandom as *mut c_void } else { std::ptr::null_mut() }
}
