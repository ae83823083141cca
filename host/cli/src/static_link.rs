//! Lets a static build get random bytes where there is no `/dev`.
//!
//! The `getrandom` crate finds the C function of that name with `dlsym`, and otherwise reads `/dev/urandom`. A static
//! glibc's `dlsym` finds nothing in the program itself, so this one takes its place.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_uint, c_void};

// SAFETY: this is glibc's signature, and only the function's address is taken.
unsafe extern "C" {
    fn getrandom(buffer: *mut c_void, length: usize, flags: c_uint) -> isize;
}

// SAFETY: the signature is glibc's, whose own definition is weak, and the program opens no shared library.
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(_library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: whoever calls `dlsym` must pass a C string.
    let name = unsafe { CStr::from_ptr(name) };
    if name == c"getrandom" { getrandom as *mut c_void } else { std::ptr::null_mut() }
}
