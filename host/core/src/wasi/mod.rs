//! The WASI runtime. All that touches wasmtime is in the `handler-wasi` crate.

#[cfg(not(feature = "wasi"))]
mod absent;
#[cfg(feature = "wasi")]
mod ending;
#[cfg(feature = "wasi")]
mod grants;
#[cfg(feature = "wasi")]
mod runtime;
#[cfg(feature = "wasi")]
mod scratch;

#[cfg(not(feature = "wasi"))]
pub(crate) use absent::WasiRuntime;
#[cfg(feature = "wasi")]
pub(crate) use runtime::WasiRuntime;
