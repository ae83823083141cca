//! The host's side of a spawner, which starts further processes inside a running tree.
//!
//! The tree's code can stop it or speak for it. Nothing that it says is trusted beyond that tree's own results.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::net::RecvFlags;
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::tasks::{Ask, News, Task};
use crate::{Command, lock, owned_async_fd, protocol, socket};

/// A spawner answers in a millisecond, unless it has been stopped.
const PATIENCE: Duration = Duration::from_secs(20);

/// Starts processes inside one tree. Clones share it.
#[derive(Clone)]
pub struct Spawner(Arc<Shared>);

struct Shared {
    socket: AsyncFd<OwnedFd>,
    last_id: AtomicU64,
    /// None once the spawner is gone.
    children: Mutex<Option<HashMap<u64, watch::Sender<Life>>>>,
    runtime: tokio::runtime::Handle,
}

#[derive(Clone, Copy, Default)]
struct Life {
    /// Its pid, or the errno of its failure to start.
    start: Option<Result<u32, i32>>,
    status: Option<ExitStatus>,
}

/// A process that a spawner started. Dropping it while it runs kills it, and the group that it leads.
pub struct Child {
    spawner: Spawner,
    id: u64,
    life: watch::Receiver<Life>,
}

fn gone() -> io::Error {
    io::ErrorKind::NotConnected.into()
}

impl Spawner {
    /// Gives the socket too that is the last slot of [`crate::Leader::WithSpawner`]. Close it once the tree has started.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = socket::pair()?;
        let spawner = Self(Arc::new(Shared {
            socket: owned_async_fd(ours, Interest::READABLE | Interest::WRITABLE)?,
            last_id: AtomicU64::new(0),
            children: Mutex::new(Some(HashMap::new())),
            runtime: tokio::runtime::Handle::current(),
        }));
        tokio::spawn(spawner.clone().listen());
        Ok((spawner, theirs))
    }

    /// Ends with the spawner, and so at the latest with its tree.
    async fn listen(self) {
        let mut buffer = [0; 64];
        loop {
            let receive = |socket: &OwnedFd| Ok(rustix::net::recv(socket, &mut buffer, RecvFlags::DONTWAIT)?.0);
            let length = self.0.socket.async_io(Interest::READABLE, receive).await.unwrap_or(0);
            let mut children = lock(&self.0.children);
            let (Some(news), Some(known)) = (protocol::decode(&buffer[..length]), &*children) else {
                *children = None;
                return;
            };
            let (News::Started { id, .. } | News::Failed { id, .. } | News::Exited { id, .. }) = news;
            let Some(life) = known.get(&id) else { continue };
            life.send_modify(|life| match news {
                News::Started { pid, .. } => life.start = Some(Ok(pid as u32)),
                News::Failed { errno, .. } => life.start = Some(Err(errno as i32)),
                News::Exited { status, .. } => life.status = Some(ExitStatus::from_raw(status as i32)),
            });
        }
    }

    /// Runs a program in a session of its own, with `fds` as its first descriptors. With `terminal`, the first of them
    /// controls it.
    ///
    /// The error is the program's own, `NotConnected` if the spawner is gone, or `TimedOut` if it does not answer.
    pub async fn spawn(
        &self,
        command: &Command,
        folder: &Path,
        terminal: bool,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<Child> {
        self.start(Task::Program { command: command.into(), folder: folder.into(), terminal }, fds).await
    }

    pub(crate) async fn start(&self, task: Task, fds: &[BorrowedFd<'_>]) -> io::Result<Child> {
        let (id, (sender, life)) = (self.0.last_id.fetch_add(1, Ordering::Relaxed), watch::channel(Life::default()));
        lock(&self.0.children).as_mut().ok_or_else(gone)?.insert(id, sender);
        let mut child = Child { spawner: self.clone(), id, life };
        let started = async {
            self.ask(&Ask::Start { id, task }, fds).await?;
            child.life.wait_for(|life| life.start.is_some()).await.ok().and_then(|life| life.start).ok_or_else(gone)
        };
        tokio::time::timeout(PATIENCE, started).await??.map_err(io::Error::from_raw_os_error)?;
        Ok(child)
    }

    async fn ask(&self, ask: &Ask, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let message = protocol::encode(ask);
        let send = |socket: &OwnedFd| socket::send(socket.as_fd(), &message, fds, false);
        self.0.socket.async_io(Interest::WRITABLE, send).await.map_err(|why| match why.raw_os_error() {
            Some(libc::EMSGSIZE) => io::Error::from_raw_os_error(libc::E2BIG),
            Some(libc::EPIPE | libc::ECONNRESET) => gone(),
            _ => why,
        })
    }
}

impl Child {
    /// Its pid, as the tree sees it.
    pub fn pid(&self) -> u32 {
        self.life.borrow().start.and_then(Result::ok).unwrap_or(0)
    }

    /// Waits for its exit. Gives nothing if the spawner goes first, as it does when the tree ends.
    pub async fn wait(&self) -> Option<ExitStatus> {
        self.life.clone().wait_for(|life| life.status.is_some()).await.ok()?.status
    }

    /// Signals it and the group that it leads, unless it has exited.
    pub fn signal(&self, signal: Signal) {
        let (spawner, ask) = (&self.spawner, Ask::Signal { id: self.id, signal: signal.as_raw() as u64 });
        let sent = socket::send(spawner.0.socket.as_fd(), &protocol::encode(&ask), &[], false);
        if sent.is_err_and(|why| why.kind() == io::ErrorKind::WouldBlock) {
            let own = spawner.clone();
            spawner.0.runtime.spawn(async move { tokio::time::timeout(PATIENCE, own.ask(&ask, &[])).await.is_ok() });
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.life.borrow().status.is_none() {
            self.signal(Signal::KILL);
        }
        if let Some(children) = &mut *lock(&self.spawner.0.children) {
            children.remove(&self.id);
        }
    }
}
