//! Why a sandbox or a tree did not start.

use crate::protocol::Stage;

/// Which part failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The temp dir cannot hold a scratch folder.
    Scratch,
    /// The kernel refused a step of the namespaces layer.
    Namespaces,
    /// A granted path cannot be opened or mounted.
    Grant,
    /// A grant would expose what must stay private.
    Exposes,
    /// Landlock, seccomp or the dropping of privileges failed.
    Confine,
    /// The program cannot be run.
    Program,
    /// The parent did not fork the leader.
    Parent,
    /// The supervisor failed or is gone.
    Supervisor,
    /// Descriptors, memory or processes ran out.
    Exhausted,
}

/// A step that failed.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// Which part failed.
    pub kind: ErrorKind,
    /// The step and the system's reason.
    pub message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// A failure of the host's dealings with the supervisor, in which it was `doing` something.
    pub fn supervisor(doing: &str, why: std::io::Error) -> Self {
        Self::at(Stage::Supervisor.blamed_for(&why), format!("cannot {doing}: {why}"))
    }

    pub(crate) fn at(stage: Stage, message: String) -> Self {
        let kind = match stage {
            Stage::Scratch => ErrorKind::Scratch,
            Stage::Namespaces => ErrorKind::Namespaces,
            Stage::Grant => ErrorKind::Grant,
            Stage::Confine => ErrorKind::Confine,
            Stage::Program => ErrorKind::Program,
            Stage::Parent => ErrorKind::Parent,
            Stage::Supervisor => ErrorKind::Supervisor,
            Stage::Exhausted => ErrorKind::Exhausted,
        };
        Self { kind, message }
    }
}
