//! One tree, from its start until every process of it is dead.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use super::cell::Cell;
use super::cpu::CpuLimit;
use super::eviction::Eviction;
use super::forked::{self, ForkedLeader};
use super::launch::{self, Launch, Role};
use super::members::{KILL_INTERVAL, Members, Process};
use super::namespaces::Namespaces;
use super::protocol::{self, Cause, Event, MAX_ORDER, Measures, Order, Origin, Request, Stage};
use super::throttle::Throttle;
use super::usage::{self, Meter};
use super::watcher::Watcher;
use super::{Failure, Step, sys};

pub(crate) struct Tree<'a> {
    host: BorrowedFd<'a>,
    members: &'a mut Members,
    role: Role,
    cell: Cell,
    leader: Process,
    forked: Option<ForkedLeader>,
    meter: Option<Meter>,
    measures: Measures,
    /// The processor time of the members that were reaped.
    ended_ns: u64,
    cpu_limit: Option<CpuLimit>,
    is_scratch_shared: bool,
    is_dismissed: bool,
    /// Whether it waits for a further call whenever it has no time limit.
    is_reusable: bool,
    throttle: Option<Throttle>,
    eviction: Option<Eviction>,
}

/// What a tree leaves fit for another.
pub(crate) struct Remains {
    pub(crate) watcher: bool,
    pub(crate) scratch: bool,
}

/// Tells the host that the leader is about to run. It fails if the host has given up, and then nothing may run.
fn say_ready(host: BorrowedFd, pidfd: Option<BorrowedFd>) -> Result<(), Failure> {
    let say = |fds: &[BorrowedFd]| sys::send(host, &protocol::encode(&Event::Ready), fds);
    // The kernel limits the descriptors in flight. The host can do without this one, but not without the word.
    say(pidfd.as_slice()).or_else(|_| say(&[])).step(Stage::Supervisor, "reach the host")
}

impl<'a> Tree<'a> {
    /// `fds` are the request's descriptors after the tree's socket and timer.
    pub(crate) fn start(
        watcher: &'a mut Watcher,
        Request { name, origin, slots }: Request,
        scratch: BorrowedFd,
        host: BorrowedFd<'a>,
        mut fds: impl Iterator<Item = OwnedFd>,
    ) -> Result<Self, Failure> {
        let keeper = watcher.keeper;
        let alone = |command| Some(Launch { command: Some(command), has_spawner: false });
        let (role, launch) = match origin {
            Origin::Program { command } => (Role::Program, alone(command)),
            Origin::Parent { command } => (Role::Parent, alone(command)),
            Origin::Spawner { command } => (Role::Program, Some(Launch { command, has_spawner: true })),
            Origin::Fork => (Role::Forked, None),
        };
        // A parent is no tree to the broker, which would count its children as members.
        if let Some(broker) = keeper.broker_for_roots().filter(|_| role != Role::Parent) {
            // The kernel adds this process's pid, by which the broker knows the tree's members.
            sys::send(broker, name.as_os_str().as_bytes(), &[]).step(Stage::Confine, "reach the broker")?;
        }
        let mounts = watcher.namespaces.as_ref().map(Namespaces::begin_tree).transpose()?;
        let cell = Cell::make(keeper, &name, scratch, role)?;
        watcher.members.forked = None;
        let (leader, forked) = if let Some(launch) = launch {
            let slots = launch::fill_slots(&slots, fds).step(Stage::Supervisor, "prepare the program's descriptors")?;
            say_ready(host, None)?;
            let Some(pid) = sys::fork(0).step(Stage::Supervisor, "fork")? else {
                // The program's descriptors may take this one's number.
                let Ok(host) = sys::duplicate_above(host, slots.len()) else { sys::exit(125) };
                launch::exec(keeper, &cell, role, &launch, slots).report(host.as_fd())
            };
            if let Ok(pidfd) = sys::pidfd(pid) {
                let _ = say_ready(host, Some(pidfd.as_fd()));
            }
            (Process::open_new_child(pid).step(Stage::Supervisor, "open the leader's /proc entry")?, None)
        } else {
            let ask = || {
                let mut next = || fds.next().ok_or(io::ErrorKind::InvalidData);
                let (parent, reports, theirs) = (next()?, next()?, next()?);
                forked::ask(parent.as_fd(), watcher, &cell, mounts, theirs, launch::fill_slots(&slots, fds)?)?;
                Ok(reports)
            };
            let reports = ask().step(Stage::Parent, "reach the warm parent")?;
            let (leader, forked) = forked::meet(reports, host, &mut watcher.members)?;
            say_ready(host, Some(forked.pidfd.as_fd()))?;
            forked.release();
            (leader, Some(forked))
        };
        let (members, measures) = (&mut watcher.members, Measures::default());
        Ok(Self {
            host,
            members,
            role,
            cell,
            leader,
            forked,
            meter: None,
            measures,
            ended_ns: 0,
            cpu_limit: None,
            is_scratch_shared: false,
            is_dismissed: false,
            is_reusable: false,
            throttle: None,
            eviction: None,
        })
    }

    /// Watches the tree until it must die, and kills it.
    pub(crate) fn run(mut self, timer: BorrowedFd) -> Remains {
        let mut cause = self.watch(timer);
        if self.is_dismissed && matches!(cause, Cause::Exited { .. }) {
            self.wait_for_members(timer);
        }
        if let Some(root) = &self.members.forked {
            // Most trees are their leader alone, and searching for more costs as much as a small call.
            self.leader.kill();
            sys::poll([Some(root.pidfd.as_fd())], Some(KILL_INTERVAL));
        }
        let all_dead = self.members.kill_all();
        self.count_reaped();
        if matches!(cause, Cause::Exited { .. }) && self.leaves_too_much() {
            cause = Cause::Scratch;
        }
        if matches!(cause, Cause::Exited { .. }) && self.is_past_cpu_limit() {
            cause = Cause::Cpu;
        }
        if self.role == Role::Parent {
            // Its children outlive it, and become this process's.
            sys::ignore_signal(sys::SIGCHLD, true);
            self.members.reap();
        }
        self.tell(&Event::Ended { cause, measures: self.measures });
        // The host may still want the files.
        while let Some((order, _)) = sys::receive(self.host, MAX_ORDER) {
            self.is_scratch_shared |= matches!(protocol::decode(&order), Some(Order::ShareScratch));
        }
        let watcher = all_dead && self.role != Role::Parent;
        Remains { watcher, scratch: watcher && self.role == Role::Forked && !self.is_scratch_shared }
    }

    fn tell(&self, event: &Event) {
        let _ = sys::send(self.host, &protocol::encode(event), &[]);
    }

    /// Returns when the tree must die. The host sets and stops the timer, without waking this process.
    fn watch(&mut self, timer: BorrowedFd) -> Cause {
        loop {
            let wait = self.meter.as_ref().map(|meter| meter.next_sample.saturating_duration_since(Instant::now()));
            let forked_end = self.forked.as_ref().map(ForkedLeader::news);
            let fds = [Some(self.host), Some(self.members.child_signals()), forked_end, Some(timer)];
            let [order, child, forked_end, late] = sys::poll(fds, wait);
            let cause = (order.then(|| self.obey()).flatten())
                .or_else(|| child.then(|| self.reap()).flatten())
                .or_else(|| forked_end.then(|| self.read_report()).flatten())
                .or_else(|| late.then(|| self.end_for(Cause::Timeout)))
                .or_else(|| self.check_limits(timer));
            if let Some(cause) = cause {
                return cause;
            }
        }
    }

    /// Lets the others finish after the leader has, until the host or a limit says otherwise.
    fn wait_for_members(&mut self, timer: BorrowedFd) {
        loop {
            self.members.reap();
            let mut any = false;
            self.members.walk(|_, status| {
                any = !status.contains("State:\tZ");
                !any
            });
            if !any
                || sys::poll([Some(self.host), Some(timer)], Some(KILL_INTERVAL)) != [false; 2]
                || self.check_limits(timer).is_some()
            {
                return;
            }
        }
    }

    fn obey(&mut self) -> Option<Cause> {
        let Some(order) = sys::receive(self.host, MAX_ORDER).and_then(|(message, _)| protocol::decode(&message)) else {
            return Some(Cause::Killed);
        };
        match order {
            Order::Watch { caps } => {
                self.throttle = None;
                self.meter.get_or_insert_with(|| Meter::new(caps)).hurry(caps);
            }
            Order::Reusable => self.is_reusable = true,
            Order::LimitCpu { ns } => self.cpu_limit = Some(CpuLimit::new(ns)),
            Order::Evict => self.eviction = self.eviction.take().or(Some(Eviction::default())),
            Order::Measure => {
                if let Some(cause) = self.end_cpu_limit() {
                    return Some(cause);
                }
                let in_use = usage::measure_leader(&self.leader, &mut self.measures);
                if self.meter.as_ref().is_some_and(|meter| in_use > meter.caps.memory) && self.sample().is_some() {
                    return Some(Cause::Memory);
                }
                if self.leaves_too_much() {
                    return Some(Cause::Scratch);
                }
                self.tell(&Event::Measured { measures: self.measures });
            }
            Order::Kill => return Some(self.end_for(Cause::Killed)),
            Order::Terminate => {
                // An interactive shell ignores TERM but obeys HUP, and a stopped job must run to act on either.
                self.members.signal_all(&[sys::SIGTERM, sys::SIGCONT]);
                self.leader.signal(sys::SIGHUP, false);
            }
            Order::Dismiss => {
                self.is_dismissed = true;
                self.members.signal_all(&[sys::SIGTERM, sys::SIGCONT]);
            }
            Order::AskForStack => self.leader.signal(sys::SIGURG, false),
            Order::Grant { grants } => match self.cell.grant(&grants) {
                Ok(()) => self.tell(&Event::Granted),
                Err(failure) => {
                    failure.send(self.host);
                    return Some(Cause::Killed);
                }
            },
            Order::ShareScratch => self.is_scratch_shared = true,
            // It is a child that has not been reaped, so the pid is still its own.
            Order::Loaded => self.members.loaded_parent = Process::open(self.leader.pid).ok(),
        }
        None
    }

    fn reap(&mut self) -> Option<Cause> {
        self.members.reap();
        let status = self.members.reaped.iter().find(|child| child.pid == self.leader.pid).map(|child| child.status);
        self.count_reaped();
        status.map(|status| Cause::Exited { status: Some(status) })
    }

    fn count_reaped(&mut self) {
        for child in std::mem::take(&mut self.members.reaped) {
            self.count_ended(child.cpu_ns, child.peak_memory);
        }
    }

    fn count_ended(&mut self, cpu_ns: u64, peak_memory: u64) {
        self.ended_ns += cpu_ns;
        self.measures.cpu_ns = self.measures.cpu_ns.max(self.ended_ns);
        self.measures.peak_memory = self.measures.peak_memory.max(peak_memory);
    }

    fn read_report(&mut self) -> Option<Cause> {
        let Some(forked) = self.forked.as_mut().filter(|forked| forked.reports.is_some()) else {
            return Some(Cause::Exited { status: None });
        };
        let ended = forked.read_end()?;
        self.count_ended(ended.cpu_ns, ended.peak_memory);
        Some(Cause::Exited { status: Some(ended.status) })
    }

    /// Takes the leader's figures while it still has them.
    fn end_for(&mut self, cause: Cause) -> Cause {
        usage::measure_leader(&self.leader, &mut self.measures);
        cause
    }

    fn leaves_too_much(&mut self) -> bool {
        self.meter.as_mut().is_some_and(|meter| meter.leaves_too_much(&self.cell))
    }

    fn check_limits(&mut self, timer: BorrowedFd) -> Option<Cause> {
        self.meter.as_ref().filter(|meter| Instant::now() >= meter.next_sample)?;
        self.sample().or_else(|| self.check_cpu_limit(timer)).or_else(|| self.throttle_if_idle(timer))
    }

    fn is_past_cpu_limit(&mut self) -> bool {
        self.cpu_limit.as_mut().is_some_and(|limit| limit.is_passed(self.measures.cpu_ns))
    }

    fn check_cpu_limit(&mut self, timer: BorrowedFd) -> Option<Cause> {
        // The host gives a call's limit before it sets the timer. So with no order waiting, this is the running call's.
        let is_past = self.is_past_cpu_limit()
            && sys::is_timer_set(timer)
            && sys::poll([Some(self.host)], Some(Duration::ZERO)) == [false];
        is_past.then_some(Cause::Cpu)
    }

    /// Judges a call that has answered by all the time that it took, and not by its last sample.
    fn end_cpu_limit(&mut self) -> Option<Cause> {
        self.cpu_limit.as_ref()?;
        let cause = self.sample().or_else(|| self.is_past_cpu_limit().then_some(Cause::Cpu));
        self.cpu_limit = None;
        cause
    }

    fn throttle_if_idle(&mut self, timer: BorrowedFd) -> Option<Cause> {
        if !self.is_reusable || sys::is_timer_set(timer) {
            self.throttle = None;
            return None;
        }
        let cpu_ns = self.measures.cpu_ns;
        let obeys = self.throttle.get_or_insert_with(|| Throttle::new(cpu_ns)).apply(cpu_ns, self.members);
        (!obeys).then_some(Cause::Killed)
    }

    fn sample(&mut self) -> Option<Cause> {
        let meter = self.meter.as_mut()?;
        let report = |pid: u32| drop(sys::send(self.host, &protocol::encode(&Event::Evicted { pid: pid.into() }), &[]));
        // A second look, since what the first one counted may have died before it could be chosen.
        for _ in 0..2 {
            let cause = meter.sample(self.members, &self.cell, self.ended_ns, &mut self.measures)?;
            let Some(eviction) = self.eviction.as_mut().filter(|_| cause == Cause::Memory) else { return Some(cause) };
            if eviction.free(meter.excess_memory, self.members, self.leader.pid, report) {
                return None;
            }
        }
        Some(Cause::Memory)
    }
}
