//! One process tree: its scratch space, its limits and its end.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;

use crate::abandoned::KEPT;
use crate::gauge::Gauge;
use crate::protocol::{self, Cause, Measures, Order, SCRATCH_FOLDERS};
use crate::{Error, ErrorKind, Gate, LateGrant, Sandbox, layout, lock, owned_async_fd, socket};

/// The limits that the supervisor holds a tree to.
#[derive(Debug, Clone, Copy)]
pub struct Caps {
    /// Bytes of memory in use.
    pub memory: u64,
    /// Processes and threads.
    pub tasks: u64,
    /// Bytes of scratch space.
    pub scratch: u64,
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
    /// It passed its limit of processor time.
    Cpu,
}

/// What the supervisor says of a tree.
#[derive(Debug)]
pub enum Event {
    /// The scratch space exists and the leader is about to run. Before this, none of the tree's code has run.
    /// It may come twice.
    Started,
    /// The answer to [`Tree::measure`].
    Measured(Usage),
    /// The answer to [`Tree::grant`].
    Granted,
    /// The member with this pid, as the tree sees it, is being killed after [`Tree::evict_for_memory`].
    Evicted(u32),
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
    /// The watcher holds it too, and ends the tree when it fires.
    timer: OwnedFd,
    leader: Mutex<Option<Hold>>,
    name: String,
    sandbox: Sandbox,
    requested: Instant,
    /// Whether any event has been read.
    was_answered: AtomicBool,
}

/// A supervisor starts a tree in milliseconds, unless it has been stopped.
const START_PATIENCE: Duration = Duration::from_secs(5);
/// A tree that is given up unstarted after this long counts against its supervisor.
const SLOW_START: Duration = Duration::from_millis(500);

enum Hold {
    Pidfd(OwnedFd),
    Gauge(Gauge),
}

impl Tree {
    /// How soon after [`Self::watch`] the supervisor measures the whole tree. Of work that takes less time it may
    /// know no more than [`Self::leader_usage`] does.
    pub const FIRST_SAMPLE: Duration = protocol::BUSY_INTERVAL;

    pub(crate) fn new(sandbox: Sandbox, name: String, socket: OwnedFd) -> io::Result<Self> {
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        sandbox.0.registry.add(&name, sandbox.0.home.join(&name));
        let (requested, was_answered) = (Instant::now(), AtomicBool::new(false));
        Ok(Self { socket, timer, leader: Mutex::default(), name, sandbox, requested, was_answered })
    }

    pub(crate) fn timer(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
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
        let ([work, ..], kept) = (self.folders(), self.sandbox.0.home.with_file_name(format!("{KEPT}{}", self.name)));
        std::fs::rename(work, &kept).map(|()| kept)
    }

    /// Sets what decides on its connections, in a sandbox whose network is gated. Until then all are refused.
    pub fn set_gate(&self, gate: Arc<dyn Gate>) {
        self.sandbox.0.registry.set_gate(&self.name, gate);
    }

    /// Grants a forked tree these paths beneath the sandbox's roots, once. Each comes after its ancestors.
    ///
    /// It must get no untrusted code until [`Event::Granted`] has come and its leader has narrowed itself.
    pub fn grant(&self, grants: &[LateGrant]) -> Result<(), Error> {
        let locate = |grant: &LateGrant| {
            let mut roots =
                self.sandbox.0.spec.roots.iter().enumerate().rev().filter(|(_, root)| root.writable || !grant.writable);
            let (root, path) =
                roots.find_map(|(index, root)| Some((index, grant.real.strip_prefix(&root.real).ok()?)))?;
            let (access, identity) = (layout::access(grant.writable), grant.identity);
            Some(protocol::LateGrant { root: root as u64, path: path.into(), access, identity })
        };
        let order = grants.iter().map(locate).collect::<Option<_>>().map(|grants| Order::Grant { grants });
        let order = order.filter(|order| protocol::encode(order).len() <= protocol::MAX_ORDER);
        let order = order.ok_or_else(|| Error::new(ErrorKind::Grant, "the grants do not fit this sandbox"))?;
        self.sandbox.0.registry.set_grants(&self.name, grants);
        self.order(&order);
        Ok(())
    }

    /// Call it before writing into the scratch space, which is then never passed on to another tree.
    pub fn share_scratch(&self) {
        self.order(&Order::ShareScratch);
    }

    pub(crate) fn parent_has_loaded(&self) {
        self.order(&Order::Loaded);
    }

    /// Starts to enforce limits. Call it before the tree gets any untrusted code, and again after it has been idle.
    pub fn watch(&self, caps: Caps) {
        self.order(&Order::Watch {
            caps: protocol::Caps { memory: caps.memory, tasks: caps.tasks, scratch: caps.scratch },
        });
    }

    /// From now on the tree counts as idle whenever it has no time limit. It is then paused if it takes more than a
    /// little processor time, and goes on at the next [`Self::watch`] or [`Self::limit_time`].
    pub fn throttle_when_idle(&self) {
        self.order(&Order::Reusable);
    }

    /// From now on, passing the memory limit kills the tree's largest members, and the whole tree only if that would
    /// not be enough.
    pub fn evict_for_memory(&self) {
        self.order(&Order::Evict);
    }

    /// Ends the tree once it has taken this much more processor time, counted from the supervisor's next sample.
    ///
    /// Call it before each [`Self::limit_time`]. It holds for as long as that limit does.
    pub fn limit_cpu(&self, time: Duration) {
        self.order(&Order::LimitCpu { ns: u64::try_from(time.as_nanos()).unwrap_or(u64::MAX) });
    }

    /// Ends the tree after this long, even while the host is stalled.
    pub fn limit_time(&self, timeout: Duration) {
        // Zero would stop the timer, and the kernel takes any longer time as "never".
        self.set_timer(timeout.clamp(Duration::from_nanos(1), Duration::from_secs(i32::MAX as u64)));
    }

    /// Lifts the time limit, and says whether it had yet to pass.
    pub fn lift_time_limit(&self) -> bool {
        self.set_timer(Duration::ZERO).is_some_and(|left| left != Timespec::default())
    }

    /// Gives the time that was left on it.
    fn set_timer(&self, time: Duration) -> Option<Timespec> {
        let setting = Itimerspec { it_interval: Timespec::default(), it_value: time.try_into().ok()? };
        Some(rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting).ok()?.it_value)
    }

    /// What the leader alone has used, and its memory in use now, without a word to the supervisor.
    ///
    /// Gives none before [`Event::Started`] has been read, after the leader's exit, and where `/proc` hides it.
    pub fn leader_usage(&self) -> Option<(Usage, u64)> {
        self.prepare_to_measure();
        match lock(&self.leader).as_ref()? {
            Hold::Gauge(gauge) => gauge.read(),
            Hold::Pidfd(_) => None,
        }
    }

    /// Does the slow part of the first [`Self::leader_usage`] now.
    pub fn prepare_to_measure(&self) {
        let mut leader = lock(&self.leader);
        if let Some(Hold::Pidfd(pidfd)) = &*leader {
            *leader = Gauge::open(pidfd).map(Hold::Gauge);
        }
    }

    /// Asks for [`Event::Measured`].
    pub fn measure(&self) {
        self.order(&Order::Measure);
    }

    /// Has every process killed and the scratch space removed now, as a drop does. No event follows.
    pub fn discard(&self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }

    /// Kills every process, which leads to [`Event::Ended`].
    pub fn kill(&self) {
        self.order(&Order::Kill);
    }

    /// Asks every process to exit, with `SIGTERM`, and the leader also with `SIGHUP`.
    pub fn terminate(&self) {
        self.order(&Order::Terminate);
    }

    /// Sends every process `SIGTERM`. The tree then ends with its last process, and not with its leader.
    pub fn dismiss(&self) {
        self.order(&Order::Dismiss);
    }

    /// Sends the leader `SIGURG`, which a process ignores unless it has asked for it.
    pub fn ask_for_stack(&self) {
        self.order(&Order::AskForStack);
    }

    fn order(&self, order: &Order) {
        // If the supervisor is gone, the next event says so.
        let sent = socket::send(self.socket.as_fd(), &protocol::encode(order), &[], false);
        if matches!(order, Order::Kill) && sent.is_err_and(|why| why.kind() == std::io::ErrorKind::WouldBlock) {
            // The end of the orders kills too, and needs no room in the socket.
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        }
    }

    /// Waits until the first event has come, and leaves it unread. Fails if the supervisor does not answer.
    pub async fn answered(&self) -> Result<(), Error> {
        if self.has_answer() {
            return Ok(());
        }
        let failed = |why| Error::supervisor("hear from the supervisor", why);
        let socket = self.socket.try_clone().and_then(|socket| owned_async_fd(socket, Interest::READABLE));
        let socket = socket.map_err(failed)?;
        let _ = tokio::time::timeout_at((self.requested + START_PATIENCE).into(), socket.readable()).await;
        if self.has_answer() { Ok(()) } else { Err(failed(io::Error::other("it has stopped answering"))) }
    }

    fn has_answer(&self) -> bool {
        let is_readable = || {
            rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
        };
        // Again at the end, as another thread may just have read the event.
        self.was_answered.load(Ordering::SeqCst) || is_readable() || self.was_answered.load(Ordering::SeqCst)
    }

    /// Blocks for the next event.
    pub(crate) fn wait_for_event(&self, patience: Duration) -> Option<Event> {
        let patience = Timespec::try_from(patience).ok();
        let _ = rustix::event::poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], patience.as_ref());
        self.try_event()
    }

    /// The next event, if there is one now.
    pub fn try_event(&self) -> Option<Event> {
        let usage = |measures: Measures| Usage {
            cpu: Duration::from_nanos(measures.cpu_ns),
            peak_memory: measures.peak_memory,
        };
        let received = socket::receive(self.socket.as_fd(), false).map(|(event, pidfd)| {
            if let Some(pidfd) = pidfd {
                *lock(&self.leader) = Some(Hold::Pidfd(pidfd));
            }
            if !self.was_answered.swap(true, Ordering::SeqCst) {
                self.sandbox.0.missed_starts.store(0, Ordering::Relaxed);
            }
            event
        });
        Some(match received {
            Ok(protocol::Event::Ready) => Event::Started,
            Ok(protocol::Event::Granted) => Event::Granted,
            Ok(protocol::Event::Evicted { pid }) => Event::Evicted(pid as u32),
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
            Cause::Cpu => Self::Cpu,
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
        if self.requested.elapsed() >= SLOW_START && !self.has_answer() {
            self.sandbox.0.missed_starts.fetch_add(1, Ordering::Relaxed);
        }
    }
}
