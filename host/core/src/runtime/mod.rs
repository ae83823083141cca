//! Runs an admitted call, in a process or under WASI. Both runtimes speak the wrapper protocol.

pub(crate) mod frame;
pub(crate) mod hints;
pub(crate) mod job;
pub(crate) mod process;
pub(crate) mod wasi;
pub(crate) mod watch;
