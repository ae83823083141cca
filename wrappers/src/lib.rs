//! Internal to `handler`: the code that runs beside a user's handler, embedded as text.
//! `docs/wrapper-protocol.md` describes how the host talks to it.

mod node;
mod python;
mod session;
mod wasi;

pub use node::{
    JS_SHARED, NODE_ARGS, NODE_BUILDER, NODE_CELL_ARGS, NODE_CELL_FILES, NODE_FILES, NODE_INSTALLER, NODE_PARENT_ARGS,
    NODE_PROBE, node_standalone,
};
pub use python::{
    PYTHON_BUILDER, PYTHON_CELL_FILES, PYTHON_FILES, PYTHON_INSTALLER, PYTHON_PROBE, PYTHON_SHARED, PYTHON_START_HOOK,
    python_standalone,
};
pub use session::{
    SESSION_FILES, SESSION_INSTALL_SHIM, SESSION_LOCAL_SETUP, SESSION_PYTHON_GUARD, SESSION_REMOTE_KEEPER,
    SESSION_REMOTE_SETUP,
};
pub use wasi::{WASI_JS_BOOT, WASI_PYTHON_BOOT, WASI_PYTHON_FILES, WASI_PYTHON_INSTALLER};

/// One file of a wrapper.
#[derive(Clone, Copy, Debug)]
pub struct File {
    /// Its name, with no folder.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
}
