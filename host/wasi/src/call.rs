//! What goes into a call and what comes out of it.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::Bytes;

use crate::Mount;

/// One call of a [`Program`](crate::Program).
pub struct GuestCall {
    /// The call's id, for a plugin.
    pub id: String,
    /// The `source` frame, for an interpreter. Empty for a plugin.
    pub source: Bytes,
    /// The `run` frame, for an interpreter.
    pub settings: String,
    /// JSON.
    pub input: Bytes,
    /// A plugin's environment variables. An interpreter's are in its settings.
    pub env: Vec<(String, String)>,
    /// Whether a plugin turns NaN into `null`.
    pub nan_null: bool,
    /// The name of the mount that relative paths start from.
    pub working_dir: Option<String>,
    /// What a plugin's remaining time counts down to. Stopping the guest is up to the caller.
    pub deadline: Instant,
    /// The limit on the guest's processor time, without that of host functions.
    pub cpu_time: Option<Duration>,
    /// The limit on the guest's memories and tables together.
    pub memory_bytes: u64,
    /// The limit on the result, and on a host function's argument.
    pub max_output: u64,
    /// The guest's way to the outside.
    pub embedder: Arc<dyn Embedder>,
}

/// One of the two logs.
#[derive(Debug, Clone, Copy)]
pub enum Stream {
    /// The standard output.
    Stdout,
    /// The standard error.
    Stderr,
}

/// All that a guest can reach.
#[async_trait::async_trait]
pub trait Embedder: Send + Sync {
    /// Adds to a log.
    fn log(&self, stream: Stream, bytes: &[u8]);

    /// Takes the payload of a `warnings` frame.
    fn warn(&self, warnings: &[u8]);

    /// Waits until the logs can take more.
    async fn log_room(&self);

    /// Answers a `call` frame with a `reply` frame.
    async fn answer(&self, call: &[u8]) -> String;

    /// The guest's files. Asked for only when the guest first names a path, on a thread that may block.
    fn mounts(&self) -> io::Result<Vec<Mount>>;
}

/// How a call ended. Whatever came from the guest is unchecked.
#[derive(Debug)]
pub enum Ending {
    /// A `result` frame.
    Result(Vec<u8>),
    /// An `error` frame.
    Error(Vec<u8>),
    /// The guest exited with this code.
    Exited(i32),
    /// The guest trapped.
    Trapped {
        /// The kind of trap.
        cause: String,
        /// The guest's stack.
        backtrace: Option<String>,
    },
    /// The guest asked for more memory than its limit.
    MemoryLimit,
    /// The guest took more processor time than its limit.
    CpuLimit,
    /// Something that the guest sent is past [`Call::max_output`].
    OutputLimit {
        /// What it is, in words.
        what: &'static str,
        /// How long it is, at least.
        length: u64,
    },
    /// The caller stopped the guest.
    Stopped,
    /// This call needs something that the runtime or the machine lacks.
    Unavailable(String),
    /// The system refused a thread that the guest needs.
    NoThread,
}

/// An ending travels out of the guest as an error.
impl std::error::Error for Ending {}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(frame) => f.write_str(&String::from_utf8_lossy(frame)),
            Self::Result(_) => f.write_str("the guest gave its result"),
            other => write!(f, "{other:?}"),
        }
    }
}

/// All that is known of a finished call.
pub struct Report {
    /// How it ended.
    pub ending: Ending,
    /// What a WASI command wrote to its standard output, which is its result if it exited with 0.
    pub command_output: Option<Vec<u8>>,
    /// The processor time that the guest's threads took.
    pub cpu: Option<Duration>,
    /// The size that its memories and tables reached.
    pub peak_memory: u64,
}
