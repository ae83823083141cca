//! The one list of ways in which a call can fail.

use std::{fmt, io};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Json;
use crate::hint::{Hint, Hints, Remedy};

/// What went wrong, and so who should act on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The source has a syntax error, or no callable `handler`.
    Load,
    /// The handler's code raised, or its promise can never settle.
    Exception,
    /// The result has no JSON form.
    InvalidOutput,
    /// The process ended, or the guest trapped, with no result.
    Exited,
    /// The call used more memory than its limit.
    MemoryLimit,
    /// The result or the files that the call wrote are past their limit.
    OutputLimit,
    /// A manifest is not valid, or a declared package could not be installed.
    Dependency,
    /// The deadline passed.
    Timeout,
    /// The caller cancelled.
    Cancelled,
    /// The request is malformed or past a limit.
    InvalidRequest,
    /// The operator's policy, or the person asked, refused.
    Denied,
    /// A prerequisite is missing on this machine.
    Unavailable,
    /// The queue is full, or the host has run out of memory, disk space, descriptors or processes.
    Overloaded,
    /// A fault in the host.
    Internal,
}

impl ErrorKind {
    /// The name used in JSON, such as `memory_limit`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Load => "load",
            Self::Exception => "exception",
            Self::InvalidOutput => "invalid_output",
            Self::Exited => "exited",
            Self::MemoryLimit => "memory_limit",
            Self::OutputLimit => "output_limit",
            Self::Dependency => "dependency",
            Self::Timeout => "timeout",
            Self::Cancelled => "cancelled",
            Self::InvalidRequest => "invalid_request",
            Self::Denied => "denied",
            Self::Unavailable => "unavailable",
            Self::Overloaded => "overloaded",
            Self::Internal => "internal",
        }
    }

    /// Whether the same request may succeed if sent again.
    fn is_retryable(self) -> bool {
        matches!(self, Self::Overloaded | Self::Timeout | Self::Internal)
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A failure, with its cause. Text that came from a handler is untrusted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Error {
    /// What went wrong.
    pub kind: ErrorKind,
    /// The exception's class, such as `KeyError`.
    #[serde(rename = "type")]
    pub type_name: Option<String>,
    /// The cause, in words.
    pub message: String,
    /// The line of the handler's source.
    pub line: Option<u32>,
    /// The handler's own stack frames: where it raised, or where it was when its time ran out.
    pub traceback: Option<String>,
    /// What to change.
    pub hint: Option<String>,
    /// Whether the same request may succeed if sent again.
    pub retryable: bool,
    /// The JSON form of the exception's `data`, if it has one.
    #[serde(default)]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<Value>))]
    pub data: Option<Json>,
    #[serde(skip)]
    pub(crate) hints: Hints,
}

impl Error {
    /// A failure of this kind, with no hint.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            type_name: None,
            message: message.into(),
            line: None,
            traceback: None,
            hint: None,
            retryable: kind.is_retryable(),
            data: None,
            hints: Hints::default(),
        }
    }

    /// Sets what to change, in words that suit any caller.
    #[must_use]
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        (self.hint, self.hints) = (Some(hint.into()), Hints::default());
        self
    }

    /// The data behind [`Self::hint`]. There is none for a hint that reads the same for every caller, that has been
    /// reworded, or that was read from JSON.
    pub fn hints(&self) -> &[Hint] {
        &self.hints.0
    }

    /// Rewrites [`Self::hint`] for a caller who does not use this library's methods. An empty text drops a hint.
    ///
    /// ```
    /// # use handler_host::{Host, Language, Remedy, Request};
    /// let request = Request::new(Language::Python, "def handler(input): return float('nan')");
    /// let mut error = Host::new().run_blocking(request).into_result().unwrap_err();
    /// error.word_hint(|hint| {
    ///     hint.sentence(hint.remedies.iter().filter_map(|remedy| match remedy {
    ///         Remedy::NanAsNull => Some("tick the box \"Empty cells are null\"".into()),
    ///         Remedy::Advice(text) => Some(text.clone()),
    ///         _ => None,
    ///     }))
    /// });
    /// assert!(error.hint.unwrap().contains("tick the box"));
    /// ```
    pub fn word_hint(&mut self, words: impl Fn(&Hint) -> String) {
        self.hints.reword(&mut self.hint, words);
    }

    /// Adds a hint after any that it has.
    pub(crate) fn explain(mut self, hint: Hint) -> Self {
        if self.hints.0.is_empty() {
            self.hints.0.extend(self.hint.take().map(|text| Hint::new(text, [])));
        }
        self.hints.0.push(hint);
        self.hint = self.hints.text(Hint::to_string);
        self
    }

    /// Replaces its hint.
    pub(crate) fn set_hint(&mut self, hint: Hint) {
        self.set_hints(vec![hint]);
    }

    pub(crate) fn set_hints(&mut self, hints: Vec<Hint>) {
        self.hints = Hints(hints);
        self.hint = self.hints.text(Hint::to_string);
    }

    /// Adds the changes to choose from, where the message already says what is amiss.
    pub(crate) fn with_remedies(self, remedies: impl IntoIterator<Item = Remedy>) -> Self {
        self.explain(Hint::new("", remedies))
    }

    /// For a script or a session, which cannot run under WASI.
    pub(crate) fn without_wasi_remedy(mut self) -> Self {
        if !self.hints.0.is_empty() {
            let mut hints = std::mem::take(&mut self.hints).0;
            hints.iter_mut().for_each(|hint| hint.remedies.retain(|remedy| *remedy != Remedy::UseWasi));
            self.set_hints(hints);
        }
        self
    }

    pub(crate) fn edit_hint(&mut self, edit: impl Fn(&str) -> String) {
        self.hints.edit(&mut self.hint, edit);
    }

    pub(crate) fn with_type(mut self, type_name: &str) -> Self {
        self.type_name = Some(type_name.to_owned());
        self
    }

    pub(crate) fn invalid_request(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    pub(crate) fn denied(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// For what a cargo feature adds, in a build without that feature.
    pub(crate) fn not_built(message: impl Into<String>, feature: &str) -> Self {
        Self::unavailable(message)
            .with_hint(format!("build with the `{feature}` feature, as `cargo install --locked --path host/cli` does"))
    }

    /// The host is short of something that may come free.
    pub(crate) fn overloaded(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Overloaded, message)
    }

    pub(crate) fn disk_full(message: impl Into<String>) -> Self {
        Self::overloaded(message).with_hint("retry once the host's disk has room")
    }

    pub(crate) fn out_of_processes(message: impl Into<String>) -> Self {
        Self::overloaded(message).with_hint("run fewer calls at once, or raise the limit on processes (ulimit -u)")
    }

    /// Takes the blame for the host if `why`, which the message already gives, is a shortage or a fault of its machine.
    pub(crate) fn caused_by(self, why: &io::Error) -> Self {
        match Errno::from_io_error(why) {
            Some(Errno::NOSPC | Errno::DQUOT) => Self::disk_full(self.message),
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS | Errno::AGAIN) => {
                Self::overloaded(self.message).with_hint("retry shortly, or run fewer calls at once")
            }
            Some(Errno::FBIG) => Self::unavailable(self.message)
                .with_remedies([Remedy::on_machine("raise the host's limit on the size of files (ulimit -f)")]),
            Some(Errno::IO) => Self::internal(self.message),
            _ => self,
        }
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the call was cancelled")
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.type_name {
            Some(name) if self.message.is_empty() => f.write_str(name),
            Some(name) => write!(f, "{name}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Error {}

/// A byte count as people read it, such as `64.0 MiB`.
pub(crate) fn size(bytes: u64) -> impl fmt::Display {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fault_of_the_machine_takes_the_blame_from_a_request() {
        let blamed = |errno: Errno| {
            let error = Error::invalid_request("cannot write").caused_by(&errno.into());
            assert_eq!(error.message, "cannot write");
            (error.kind, error.retryable)
        };
        for errno in [Errno::NOSPC, Errno::DQUOT, Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::AGAIN] {
            assert_eq!(blamed(errno), (ErrorKind::Overloaded, true), "{errno}");
        }
        assert_eq!(blamed(Errno::IO), (ErrorKind::Internal, true));
        assert_eq!(blamed(Errno::FBIG), (ErrorKind::Unavailable, false));
        for errno in [Errno::ACCESS, Errno::NOENT, Errno::NOTDIR, Errno::NAMETOOLONG, Errno::ROFS] {
            assert_eq!(blamed(errno), (ErrorKind::InvalidRequest, false), "{errno}");
        }
    }
}
