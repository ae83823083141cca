//! Shells, interpreters and sandboxes that keep their state between calls. A shell may also be reached over SSH.
//!
//! ```
//! use handler_host::Host;
//! use handler_host::session::{Cell, Exec, Sessions};
//!
//! # #[tokio::main] async fn main() -> Result<(), handler_host::Error> {
//! let sessions = Sessions::builder(Host::new()).transcripts(None).build();
//! sessions.exec("work", Exec::terminal("answer=42")).await?;
//! let reply = sessions.exec("work", Exec::terminal("echo $answer")).await?;
//! assert_eq!((reply.output.as_str(), reply.exit_code), ("42\n", Some(0)));
//!
//! sessions.cell("work", Cell::python("prices = [3, 4]")).await?;
//! let reply = sessions.cell("work", Cell::python("sum(prices)")).await?;
//! assert_eq!(reply.text.as_deref(), Some("7"));
//! sessions.shutdown().await;
//! # Ok(()) }
//! ```

mod audit;
mod builder;
mod calls;
mod cell;
mod drive;
mod events;
mod foreground;
mod local;
mod long_lines;
mod manager;
mod ordering;
mod port;
mod protocol;
mod question;
mod record;
mod replies;
mod run;
mod sandbox;
#[cfg(feature = "ssh")]
mod ssh;
mod stream;
mod text;
mod transcript;
mod wait;

pub use builder::{SessionsBuilder, Waits};
pub use calls::{Exec, Input, Signal, Start};
pub use cell::{Cell, CellEvent, CellReply, Context, Display, RunningCell};
pub use events::{Event, Subscription};
pub use manager::Sessions;
pub use replies::{ExecState, Lines, Reply, State, Status};
pub use sandbox::{
    Command, FileChange, FileChangeKind, FileEntry, FileKind, FileReader, FileWatch, Process, ProcessExit, Sandbox,
    SandboxOptions,
};
#[cfg(feature = "ssh")]
pub use ssh::SshTarget;
#[cfg(any(test, fuzzing))]
pub(crate) use transcript::fuzz;
