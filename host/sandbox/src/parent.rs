//! A warm parent: a confined program that loads once, and then forks the leaders of other trees.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::time::Duration;

use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::Interest;

use crate::embedded::FORKER;
use crate::protocol::Origin;
use crate::{Caps, Command, End, Error, ErrorKind, Event, Sandbox, Tree, owned_async_fd, socket};

const MAX_REPORT: usize = 256 << 10;
const LOG_TAIL: usize = 4096;

/// Dropping it kills the parent. Its leaders live on, but their exit status is then lost.
pub struct Parent {
    tree: Tree,
    requests: OwnedFd,
    log: File,
    loaded: OnceLock<Result<Vec<u8>, Error>>,
}

impl Parent {
    /// Starts a program that has the forker library on descriptor 4, and that serves descriptor 3 with it.
    ///
    /// It is held to `caps`, and killed unless it has loaded within `patience`.
    pub fn start(sandbox: &Sandbox, command: &Command, caps: Caps, patience: Duration) -> Result<Self, Error> {
        let open = || {
            let log = File::from(rustix::fs::memfd_create("parent-log", MemfdFlags::CLOEXEC)?);
            io::Result::Ok((socket::pair()?, log, FORKER.file()?))
        };
        let ((requests, theirs), log, forker) =
            open().map_err(|why| Error::supervisor("start the warm parent", why))?;
        // The last keeps the interpreter's own descriptors clear of the six that a leader is given.
        let slots = [None, None, Some(log.as_fd()), Some(theirs.as_fd()), Some(forker), None];
        let tree = sandbox.request_tree(Origin::Parent { command: command.into() }, &[], &slots)?;
        tree.watch(caps);
        tree.limit_time(patience);
        Ok(Self { tree, requests, log, loaded: OnceLock::new() })
    }

    pub(crate) fn requests(&self) -> BorrowedFd<'_> {
        self.requests.as_fd()
    }

    /// What the parent said once it had loaded, or why it failed. Gives none while it loads.
    pub fn report(&self) -> Option<Result<&[u8], &Error>> {
        if self.loaded.get().is_none() {
            let mut report = vec![0; MAX_REPORT];
            // It stays in the socket, which therefore wakes everyone who waits.
            match rustix::net::recv(&self.requests, &mut report[..], RecvFlags::PEEK | RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => return None,
                Ok((length @ 1.., _)) => self.loaded.get_or_init(|| {
                    self.tree.lift_time_limit();
                    self.tree.parent_has_loaded();
                    Ok(report[..length].to_vec())
                }),
                _ => self.loaded.get_or_init(|| Err(self.failure())),
            };
        }
        self.loaded.get().map(|loaded| loaded.as_deref())
    }

    /// Its memory in use, once it has loaded.
    pub fn memory(&self) -> Option<u64> {
        // The event that brings a hold on the process.
        while matches!(self.tree.try_event(), Some(Event::Started)) {}
        self.tree.leader_usage().map(|(_, in_use)| in_use)
    }

    /// Waits for [`Self::report`].
    pub async fn loaded(&self) -> Result<&[u8], Error> {
        let failed = |why| Error::supervisor("wait for the warm parent", why);
        if self.loaded.get().is_none() {
            self.tree.answered().await?;
        }
        loop {
            if let Some(report) = self.report() {
                return report.map_err(Error::clone);
            }
            let socket = self.requests.try_clone().and_then(|socket| owned_async_fd(socket, Interest::READABLE));
            socket.map_err(failed)?.readable().await.map_err(failed)?.clear_ready();
        }
    }

    /// The parent's socket has closed, so its watcher has the reason or is about to.
    fn failure(&self) -> Error {
        self.tree.kill();
        let why = loop {
            match self.tree.wait_for_event(Duration::from_secs(1)) {
                Some(Event::Started | Event::Measured(_) | Event::Granted | Event::Evicted(_)) => {}
                Some(Event::Failed(error)) => return error,
                Some(Event::Ended(End::Memory, _)) => break "it passed the memory limit as it loaded".into(),
                Some(Event::Ended(End::Tasks, _)) => break "it passed the limit of processes as it loaded".into(),
                Some(Event::Ended(End::Scratch, _)) => break "it passed the scratch limit as it loaded".into(),
                Some(Event::Ended(End::Timeout | End::Cpu, _)) => break "it took too long to load".into(),
                Some(Event::Ended(End::Exited(_) | End::Killed, _)) | None => break self.log_tail(),
            }
        };
        Error::new(ErrorKind::Parent, if why.is_empty() { "it ended as it loaded".into() } else { why })
    }

    /// The end of what the parent has written to its standard error.
    fn log_tail(&self) -> String {
        let mut tail = [0; LOG_TAIL];
        let start = self.log.metadata().map_or(0, |log| log.len().saturating_sub(LOG_TAIL as u64));
        let length = self.log.read_at(&mut tail, start).unwrap_or(0);
        String::from_utf8_lossy(&tail[..length]).trim().to_owned()
    }
}
