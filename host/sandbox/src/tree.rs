//! One process tree: its scratch space, its limits and its end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{self, Cause, Measures, Order, SCRATCH_FOLDERS};
use crate::{Error, Gate, Sandbox, socket};

/// The limits that the supervisor holds a tree to.
#[derive(Debug, Clone, Copy)]
pub struct Caps {
    /// Bytes of memory in use.
    pub memory: u64,
    /// Processes and threads.
    pub tasks: u64,
    /// Bytes of scratch space.
    pub scratch: u64,
    /// Time from now. It holds even while the host is stalled.
    pub timeout: Option<Duration>,
}

/// What a tree has used since it started.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// Processor time.
    pub cpu: Duration,
    /// The most memory seen in use, in bytes.
    pub peak_memory: u64,
}

/// Why a tree ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The leader exited. Its status is lost if its parent died first.
    Exited(Option<ExitStatus>),
    /// The host asked.
    Killed,
    /// It passed its memory limit.
    Memory,
    /// It passed its limit of processes and threads.
    Tasks,
    /// It passed its scratch limit.
    Scratch,
    /// It passed its time limit.
    Timeout,
}

/// What the supervisor says of a tree.
#[derive(Debug)]
pub enum Event {
    /// The scratch space exists and the leader is about to run. Before this, none of the tree's code has run.
    Started,
    /// The answer to [`Tree::measure`] and [`Tree::finish`].
    Measured(Usage),
    /// Every process is dead. The scratch space stays until the tree is dropped.
    Ended(End, Usage),
    /// The tree did not start, or its supervisor is gone.
    Failed(Error),
}

/// A leader and all its descendants. Dropping it kills them and removes their scratch space, in the background.
///
/// Its descriptor is readable when there is an event. An order to a tree that has ended does nothing.
pub struct Tree {
    socket: OwnedFd,
    name: String,
    sandbox: Sandbox,
}

impl Tree {
    pub(crate) fn new(sandbox: Sandbox, name: String, socket: OwnedFd) -> Self {
        sandbox.0.registry.add(&name, sandbox.0.home.join(&name));
        Self { socket, name, sandbox }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The sandbox that it runs in.
    pub fn sandbox(&self) -> &Sandbox {
        &self.sandbox
    }

    /// Its own working directory, `HOME` and `TMPDIR`. They have these names inside too, and may not exist yet.
    pub fn folders(&self) -> [PathBuf; 3] {
        SCRATCH_FOLDERS.map(|folder| self.sandbox.0.home.join(&self.name).join(folder))
    }

    /// Moves its working directory out of the scratch space, where it outlives the tree. Gives the new path.
    pub fn keep(&self) -> io::Result<PathBuf> {
        let ([work, ..], kept) = (self.folders(), self.sandbox.0.home.with_file_name(format!("kept-{}", self.name)));
        std::fs::rename(work, &kept).map(|()| kept)
    }

    /// Sets what decides on its connections, in a sandbox whose network is gated. Until then all are refused.
    pub fn set_gate(&self, gate: Arc<dyn Gate>) {
        self.sandbox.0.registry.set_gate(&self.name, gate);
    }

    /// Starts to enforce limits. Call it before the tree gets any untrusted code.
    pub fn watch(&self, caps: Caps) {
        let timeout_ms = caps.timeout.map(|timeout| u64::try_from(timeout.as_millis()).unwrap_or(u64::MAX));
        self.order(&Order::Watch {
            caps: protocol::Caps { memory: caps.memory, tasks: caps.tasks, scratch: caps.scratch, timeout_ms },
        });
    }

    /// Asks for [`Event::Measured`], and lifts the time limit.
    pub fn measure(&self) {
        self.order(&Order::Measure);
    }

    /// As [`Self::measure`], then as [`Self::kill`].
    pub fn finish(&self) {
        self.order(&Order::Finish);
    }

    /// Kills every process, which leads to [`Event::Ended`].
    pub fn kill(&self) {
        self.order(&Order::Kill);
    }

    /// Asks every process to exit, with `SIGTERM`, and the leader also with `SIGHUP`.
    pub fn terminate(&self) {
        self.order(&Order::Terminate);
    }

    fn order(&self, order: &Order) {
        // If the supervisor is gone, the next event says so.
        let _ = socket::send(self.socket.as_fd(), &protocol::encode(order), &[]);
    }

    /// The next event, if there is one now.
    pub fn try_event(&self) -> Option<Event> {
        let usage = |measures: Measures| Usage {
            cpu: Duration::from_nanos(measures.cpu_ns),
            peak_memory: measures.peak_memory,
        };
        Some(match socket::receive(self.socket.as_fd(), false) {
            Ok(protocol::Event::Ready) => Event::Started,
            Ok(protocol::Event::Measured { measures }) => Event::Measured(usage(measures)),
            Ok(protocol::Event::Ended { cause, measures }) => Event::Ended(cause.into(), usage(measures)),
            Ok(protocol::Event::Failed { stage, message }) => Event::Failed(Error::at(stage, message)),
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => return None,
            Err(why) => Event::Failed(Error::supervisor("hear from the call's supervisor", why)),
        })
    }
}

impl From<Cause> for End {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Exited { status } => Self::Exited(status.map(|status| ExitStatus::from_raw(status as i32))),
            Cause::Killed => Self::Killed,
            Cause::Memory => Self::Memory,
            Cause::Tasks => Self::Tasks,
            Cause::Scratch => Self::Scratch,
            Cause::Timeout => Self::Timeout,
        }
    }
}

impl AsFd for Tree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.sandbox.0.registry.remove(&self.name);
    }
}
