//! Internal to `handler`: runs Python, JavaScript and plugins on wasmtime, in a fresh instance for every call.
//!
//! [`Programs::prepare`] assembles or compiles a guest, or loads it from the cache. [`Program::run`] makes one call.

mod cache;
mod call;
mod cpu;
mod engine;
mod interrupt;
mod javascript;
mod mount;
mod plugin;
mod program;
mod programs;
mod python;
mod schedule;
mod state;
mod stdio;
mod ticker;
mod wasi;

pub use async_trait::async_trait;
pub use call::{Embedder, Ending, GuestCall, Report, Stream};
pub use mount::Mount;
pub use plugin::{Compiler, run_compiler};
pub use program::Program;
pub use programs::{Error, Guest, Programs, Progress};

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A path to the very file that is open, even if `path` has since been replaced. Without /proc, it is `path`.
fn path_to_open_file(file: &std::fs::File, path: &std::path::Path) -> std::path::PathBuf {
    let by_descriptor = std::path::PathBuf::from(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)));
    if by_descriptor.exists() { by_descriptor } else { path.into() }
}
