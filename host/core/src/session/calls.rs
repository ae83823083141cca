//! What a caller asks of a session.

use std::panic::AssertUnwindSafe;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal as Raw;

use crate::Error;
use crate::workspace::AuditLog;

/// What a session is to run, and where. The default is an interactive shell on this machine.
#[derive(Debug, Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = SessionStart))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Start {
    /// Shell text to run once. The session ends with it.
    pub(super) command: Option<String>,
    /// The name of a configured SSH target.
    pub(super) ssh: Option<String>,
    /// A second transcript that also receives this session's lines.
    pub(super) mirror: Option<String>,
    /// Whether to replace a session that is already running or finished.
    pub(super) force: bool,
}

impl Start {
    /// Runs one command in place of an interactive shell.
    #[must_use]
    pub fn with_command(mut self, command: impl Into<String>) -> Self {
        self.command = Some(command.into());
        self
    }

    /// Runs on the SSH target of this name.
    #[must_use]
    pub fn with_ssh(mut self, target: impl Into<String>) -> Self {
        self.ssh = Some(target.into());
        self
    }

    /// Copies the session's lines to the transcript of this name.
    #[must_use]
    pub fn with_mirror(mut self, name: impl Into<String>) -> Self {
        self.mirror = Some(name.into());
        self
    }

    /// Sets whether a session that is already running or finished is replaced.
    #[must_use]
    pub fn with_force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Interpreter {
    Shell,
    Python,
    Node,
}

#[derive(Debug, Clone)]
pub(super) enum Action {
    Run(Interpreter, String),
    Output,
    Reset,
}

/// Code to run in a session, or a request for its output or a fresh start.
#[derive(Debug, Clone)]
#[must_use]
pub struct Exec {
    pub(super) action: Action,
    pub(super) wait: Option<Duration>,
    pub(super) allow_running: bool,
    pub(super) ssh: Option<String>,
    pub(super) audit: Option<Arc<AssertUnwindSafe<AuditLog>>>,
}

impl Exec {
    fn new(action: Action) -> Self {
        Self { action, wait: None, allow_running: false, ssh: None, audit: None }
    }

    /// Runs shell text, of any number of lines, as one command.
    pub fn terminal(code: impl Into<String>) -> Self {
        Self::new(Action::Run(Interpreter::Shell, code.into()))
    }

    /// Runs Python in a new process in the shell's folder and environment, and prints its last expression.
    pub fn python(code: impl Into<String>) -> Self {
        Self::new(Action::Run(Interpreter::Python, code.into()))
    }

    /// Runs JavaScript in a new process in the shell's folder and environment, and prints its last expression.
    pub fn node(code: impl Into<String>) -> Self {
        Self::new(Action::Run(Interpreter::Node, code.into()))
    }

    /// Waits for the running command, if there is one, and returns what is new since the last reply. It starts
    /// nothing: for a name that no session has had, it fails with the type `NotFound`.
    pub fn output() -> Self {
        Self::new(Action::Output)
    }

    /// Stops the session and starts a new shell on the same machine. The transcript stays.
    pub fn reset() -> Self {
        Self::new(Action::Reset)
    }

    /// Waits this long for the command's end or a question, in place of the configured [`Waits`](super::Waits).
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = Some(wait);
        self
    }

    /// Sets whether a busy session accepts the code. Shell text is then typed to a command that is waiting for
    /// input; otherwise the code runs when the commands before it have ended.
    pub fn allow_running(mut self, allow: bool) -> Self {
        self.allow_running = allow;
        self
    }

    /// Names the SSH target that this is meant for. A new shell, as after a reset, starts there. A session that is
    /// alive on another machine refuses. By default a session stays on its machine, and a new one is local.
    pub fn ssh(mut self, target: impl Into<String>) -> Self {
        self.ssh = Some(target.into());
        self
    }

    /// Records the code in this log, in place of the sessions' own, and runs it only if that succeeds.
    pub fn audit(mut self, log: AuditLog) -> Self {
        self.audit = Some(Arc::new(AssertUnwindSafe(log)));
        self
    }
}

/// Something that a person at the terminal could do.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// Keys. With no command running they go to the shell's prompt, which even no keys bring up.
    Data(Vec<u8>),
    /// A signal for the foreground job. With no command running it does nothing.
    Signal(Signal),
    /// The terminal's new size, each side from 1 to 1,000.
    Resize {
        /// The width in characters.
        cols: u16,
        /// The height in lines.
        rows: u16,
    },
}

const SIGNALS: [(&str, Raw); 12] = [
    ("INT", Raw::INT),
    ("TERM", Raw::TERM),
    ("KILL", Raw::KILL),
    ("HUP", Raw::HUP),
    ("QUIT", Raw::QUIT),
    ("TSTP", Raw::TSTP),
    ("STOP", Raw::STOP),
    ("CONT", Raw::CONT),
    ("USR1", Raw::USR1),
    ("USR2", Raw::USR2),
    ("ALRM", Raw::ALARM),
    ("WINCH", Raw::WINCH),
];

/// A signal, parsed from a name such as `INT` or `SIGTERM` in any letter case, or from its number on this machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Signal(&'static str, pub(super) Raw);

impl Signal {
    /// What Ctrl-C sends.
    pub const INT: Self = Self("INT", Raw::INT);
    /// Asks the job to end.
    pub const TERM: Self = Self("TERM", Raw::TERM);
    /// Ends the job.
    pub const KILL: Self = Self("KILL", Raw::KILL);

    /// The name, without `SIG`.
    pub fn as_str(self) -> &'static str {
        self.0
    }
}

impl FromStr for Signal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let upper = text.to_ascii_uppercase();
        let wanted = upper.strip_prefix("SIG").unwrap_or(&upper);
        let found = SIGNALS.iter().find(|(name, raw)| *name == wanted || text.parse() == Ok(raw.as_raw()));
        found.map(|(name, raw)| Self(name, *raw)).ok_or_else(|| {
            let names = SIGNALS.map(|(name, _)| name).join(", ");
            Error::invalid_request(format!("unknown signal {text:?}: expected one of {names}"))
        })
    }
}

/// A terminal's width and height.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Size {
    pub(super) cols: u16,
    pub(super) rows: u16,
}

impl Size {
    /// Wide, so that programs which fit their output to the terminal seldom cut it.
    pub(super) const INITIAL: Self = Self { cols: 200, rows: 50 };
    pub(super) const MAX_SIDE: u16 = 1000;

    pub(super) fn new(cols: u16, rows: u16) -> Result<Self, Error> {
        if [cols, rows].iter().all(|side| (1..=Self::MAX_SIDE).contains(side)) {
            return Ok(Self { cols, rows });
        }
        Err(Error::invalid_request(format!("a terminal's sides are from 1 to 1000, not {cols} by {rows}")))
    }
}
