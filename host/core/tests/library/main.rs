//! The library's tests, in one binary to keep the build short.

mod calls;
mod layers;
mod network;
mod packages;
mod projects;
#[cfg(feature = "wasi")]
mod round_trip;
mod sandbox;
mod session;
mod supervision;
mod support;
mod warm;
#[cfg(feature = "wasi")]
mod wasi;
mod workspace;
