//! The files that run inside a session.

use crate::File;

/// The start-up file of a session's Bash, `shell.sh`, and what it needs beside it. The host adds `setup.sh`.
pub const SESSION_FILES: &[File] = &[
    File { name: "shell.sh", text: include_str!("../session/shell.sh") },
    File { name: "command.sh", text: include_str!("../session/command.sh") },
    File { name: "run.py", text: include_str!("../session/run.py") },
    File { name: "run.cjs", text: include_str!("../session/run.cjs") },
];

/// Stands in for `pip` and `npm` beside cells, and asks the host to install.
pub const SESSION_INSTALL_SHIM: &str = include_str!("../session/install.sh");

/// Keeps the packages of a sandbox's cells from other Pythons.
pub const SESSION_PYTHON_GUARD: &str = include_str!("../session/guard.py");

/// `setup.sh` for a shell on this machine.
pub const SESSION_LOCAL_SETUP: &str = include_str!("../session/setup-local.sh");

/// `setup.sh` for a shell on another machine.
pub const SESSION_REMOTE_SETUP: &str = include_str!("../session/setup-remote.sh");

/// Looks after a shell on another machine, over a channel of its own.
pub const SESSION_REMOTE_KEEPER: &str = include_str!("../session/keeper.sh");
