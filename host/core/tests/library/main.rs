//! The library's tests, in one binary to keep the build short.

mod calls;
#[cfg(feature = "wasi")]
mod round_trip;
mod session;
mod network;
mod packages;
mod support;
mod warm;
#[cfg(feature = "wasi")]
mod wasi;
mod workspace;
