//! A tree's limits, and how it ended.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use handler_sandbox::{Caps, End, Event, Tree};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Error, ErrorKind, Limits, Remedy};

pub(crate) fn caps(limits: &Limits) -> Caps {
    Caps { memory: limits.memory, tasks: limits.processes.into(), scratch: limits.scratch }
}

/// The exit code, with 128 added to a signal, and the exit in words.
pub(crate) fn describe_exit(status: Option<ExitStatus>) -> (Option<i32>, String) {
    match status.map(|status| (status.code(), status.signal())) {
        Some((Some(code), _)) => (Some(code), format!("exited with code {code}")),
        Some((_, Some(signal))) => (Some(128 + signal), format!("was killed by signal {signal}")),
        _ => (None, "exited".into()),
    }
}

/// The error for a tree that its supervisor ended, unless the reason was its deadline.
pub(crate) fn limit_error(end: End, limits: &Limits) -> Error {
    match end {
        End::Memory => crate::output::limits::memory_error(limits),
        End::Cpu => crate::output::limits::cpu_error(limits),
        End::Scratch => crate::output::limits::scratch_error(limits.scratch),
        End::Tasks => Error::new(
            ErrorKind::Exited,
            format!("the call had more than its {} processes and threads", limits.processes),
        )
        .with_type("ProcessLimit")
        .with_remedies([Remedy::Raise("max_processes")]),
        End::Exited(_) | End::Killed | End::Timeout => Error::cancelled(),
    }
}

pub(crate) async fn next_event(fd: &AsyncFd<impl std::os::fd::AsRawFd>, tree: &Tree) -> Event {
    let event = fd.async_io(Interest::READABLE, |_| tree.try_event().ok_or(io::ErrorKind::WouldBlock.into())).await;
    event.unwrap_or_else(|why| Event::Failed(handler_sandbox::Error::supervisor("wait for the supervisor", why)))
}
