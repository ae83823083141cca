//! The process that starts one tree, holds it to its limits, kills it and removes its scratch space.
//!
//! Under namespaces it is the tree's pid 1. Otherwise it is the tree's subreaper.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use crate::cell::Cell;
use crate::keeper::Keeper;
use crate::launch::{self, Role};
use crate::members::{Forked, Members, Process};
use crate::networks::Networks;
use crate::protocol::{self, Cause, Command, Event, Measures, NAMESPACES, Order, Stage};
use crate::sys::{self, Prctl};
use crate::usage::{self, Meter};
use crate::{Failure, Step, folders};

struct Watcher {
    host: OwnedFd,
    cell: Cell,
    members: Members,
    leader: Process,
    /// Where a forked leader's own parent reports its end.
    reports: Option<OwnedFd>,
    /// Readable once a forked leader has exited, in case nobody is left to report that.
    leader_exit: Option<OwnedFd>,
    meter: Option<Meter>,
    measures: Measures,
    /// The processor time of the members that were reaped here.
    ended_ns: u64,
}

pub(crate) fn run(
    keeper: &Keeper,
    name: &Path,
    command: Option<Command>,
    slots: Vec<Option<OwnedFd>>,
    host: OwnedFd,
    timer: OwnedFd,
) -> ! {
    let clean_up = || folders::remove(keeper.home.as_fd(), name.as_os_str());
    let mut watcher = match Watcher::start(keeper, name, command, slots, host.as_fd()) {
        Ok(watcher) => watcher,
        Err(failure) => {
            clean_up();
            failure.report(host.as_fd())
        }
    };
    let cause = watcher.watch(timer.as_fd());
    let all_dead = watcher.members.kill_all();
    watcher.count_reaped();
    watcher.tell(&Event::Ended { cause, measures: watcher.measures });
    keeper.networks.iter().filter(|_| all_dead).for_each(Networks::leave);
    // The host may still want the files.
    while sys::receive(host.as_fd(), 64).is_some() {}
    clean_up();
    sys::exit(0)
}

impl Watcher {
    fn start(
        keeper: &Keeper,
        name: &Path,
        command: Option<Command>,
        slots: Vec<Option<OwnedFd>>,
        host: BorrowedFd,
    ) -> Result<Self, Failure> {
        sys::ignore_signal(sys::SIGCHLD, false);
        sys::prctl(Prctl::Subreaper, 1, 0).step(Stage::Supervisor, "become a subreaper")?;
        let host = sys::duplicate_above(host, slots.len()).step(Stage::Supervisor, "keep the host's socket")?;
        if let Some(broker) = &keeper.broker {
            // The kernel adds this process's pid, by which the broker knows the tree's members.
            sys::send(broker.as_fd(), name.as_os_str().as_bytes(), &[]).step(Stage::Confine, "reach the broker")?;
        }
        // Made outside the tree's network, in which it would count as use.
        let pair = sys::socket_pair(0).step(Stage::Supervisor, "open a socket")?;
        let cell = Cell::make(keeper, name, Role::Leader)?;
        let mut members = Members::of_this_process().step(Stage::Supervisor, "list children through /proc")?;
        let say_ready = |pidfd: &[BorrowedFd]| sys::send(host.as_fd(), &protocol::encode(&Event::Ready), pidfd);
        // The kernel limits the descriptors in flight. The host can do without this one, but not without the word.
        let ready = |pidfd: &[BorrowedFd]| drop(say_ready(pidfd).or_else(|_| say_ready(&[])));
        command.iter().for_each(|_| ready(&[]));
        let (leader, reports, leader_exit) = match command {
            Some(command) => match sys::fork(0).step(Stage::Supervisor, "fork")? {
                None => launch::exec(keeper, &cell, Role::Leader, &command, slots).report(host.as_fd()),
                Some(pid) => {
                    drop(slots);
                    sys::pidfd(pid).iter().for_each(|pidfd| ready(&[pidfd.as_fd()]));
                    (Process::open(pid).step(Stage::Supervisor, "open the leader's /proc entry")?, None, None)
                }
            },
            None => {
                let reports = ask_parent(keeper, &cell, slots, pair).step(Stage::Parent, "reach the warm parent")?;
                let (leader, leader_exit) = meet_leader(reports.as_fd(), host.as_fd(), &mut members)?;
                ready(&[leader_exit.as_fd()]);
                let _ = sys::send(reports.as_fd(), b"go", &[]);
                (leader, Some(reports), Some(leader_exit))
            }
        };
        let measures = Measures::default();
        Ok(Self { host, cell, members, leader, reports, leader_exit, meter: None, measures, ended_ns: 0 })
    }

    fn tell(&self, event: &Event) {
        let _ = sys::send(self.host.as_fd(), &protocol::encode(event), &[]);
    }

    /// Returns when the tree must die. The host sets and stops the timer, without waking this process.
    fn watch(&mut self, timer: BorrowedFd) -> Cause {
        loop {
            let wait = self.meter.as_ref().map(|meter| meter.next_sample.saturating_duration_since(Instant::now()));
            let forked_end = self.reports.as_ref().or(self.leader_exit.as_ref()).map(AsFd::as_fd);
            let fds = [Some(self.host.as_fd()), Some(self.members.child_signals()), forked_end, Some(timer)];
            let [order, child, forked_end, late] = sys::poll(fds, wait);
            let cause = (order.then(|| self.obey()).flatten())
                .or_else(|| child.then(|| self.reap()).flatten())
                .or_else(|| forked_end.then(|| self.read_report()).flatten())
                .or_else(|| late.then(|| self.end_for(Cause::Timeout)))
                .or_else(|| self.check_limits());
            if let Some(cause) = cause {
                return cause;
            }
        }
    }

    fn obey(&mut self) -> Option<Cause> {
        let Some(order) = sys::receive(self.host.as_fd(), 64).and_then(|(message, _)| protocol::decode(&message))
        else {
            return Some(Cause::Killed);
        };
        match order {
            Order::Watch { caps } => {
                self.meter.get_or_insert_with(|| Meter::new(caps)).hurry(caps);
                None
            }
            Order::Measure => {
                let in_use = usage::measure_leader(&self.leader, &mut self.measures);
                if self.meter.as_ref().is_some_and(|meter| in_use > meter.caps.memory) && self.sample().is_some() {
                    return Some(Cause::Memory);
                }
                self.tell(&Event::Measured { measures: self.measures });
                None
            }
            Order::Kill => Some(self.end_for(Cause::Killed)),
            Order::Terminate => {
                // An interactive shell ignores TERM but obeys HUP, and a stopped job must run to act on either.
                self.members.signal_all(&[sys::SIGTERM, sys::SIGCONT]);
                self.leader.signal(sys::SIGHUP, false);
                None
            }
        }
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
        let Some(reports) = self.reports.take() else { return Some(Cause::Exited { status: None }) };
        // If the parent has died, the leader lives on, and `leader_exit` takes over.
        let [status, cpu_ns, peak_memory] = numbers(&sys::receive(reports.as_fd(), 128)?.0, "ended")?;
        self.count_ended(cpu_ns, peak_memory);
        Some(Cause::Exited { status: Some(status) })
    }

    /// Takes the leader's figures while it still has them.
    fn end_for(&mut self, cause: Cause) -> Cause {
        usage::measure_leader(&self.leader, &mut self.measures);
        cause
    }

    fn check_limits(&mut self) -> Option<Cause> {
        self.meter.as_ref().filter(|meter| Instant::now() >= meter.next_sample)?;
        self.sample()
    }

    fn sample(&mut self) -> Option<Cause> {
        self.meter.as_mut()?.sample(&self.members, &self.cell, self.ended_ns, &mut self.measures)
    }
}

/// Sends the parent what a leader needs, in the order that the fork plan expects. Gives the socket for its reports.
fn ask_parent(
    keeper: &Keeper,
    cell: &Cell,
    slots: Vec<Option<OwnedFd>>,
    (reports, theirs): (OwnedFd, OwnedFd),
) -> io::Result<OwnedFd> {
    let parent = keeper.parent.as_ref().ok_or(io::ErrorKind::NotConnected)?;
    let mut owned = launch::fill_slots(slots)?;
    if keeper.setup.namespaces {
        for name in NAMESPACES.iter().filter(|name| **name != "net" || keeper.setup.private_network) {
            owned.push(File::open(format!("/proc/self/ns/{name}"))?.into());
        }
    }
    let fds = [theirs.as_fd()].into_iter().chain(owned.iter().map(AsFd::as_fd));
    let fds = fds.chain(cell.ruleset.as_ref().map(AsFd::as_fd)).chain(keeper.broker.as_ref().map(AsFd::as_fd));
    let fields: Vec<&[u8]> =
        [&cell.name].into_iter().chain(&cell.folders).map(|path| path.as_os_str().as_bytes()).collect();
    sys::send(parent.as_fd(), &fields.join(&0), &fds.collect::<Vec<_>>())?;
    Ok(reports)
}

/// Takes hold of a forked leader. It waits for the answer, so its pid is still its own and it never runs unwatched.
fn meet_leader(reports: BorrowedFd, host: BorrowedFd, members: &mut Members) -> Result<(Process, OwnedFd), Failure> {
    // The parent may be loading for a long time, but orders must wait in the socket: watch only for its closing.
    sys::wait_unless_closed(reports, host).step(Stage::Parent, "wait for the warm parent")?;
    let message = sys::receive(reports, 1024).map(|(message, _)| message).unwrap_or_default();
    if let Some(why) = message.strip_prefix(b"failed ") {
        return Err(Failure { stage: Stage::Confine, message: String::from_utf8_lossy(why).into_owned() });
    }
    if let Some([code]) = numbers(&message, "unforked") {
        return Err(io::Error::from_raw_os_error(code as i32)).step(Stage::Confine, "fork the warm parent");
    }
    let mut meet = || {
        let [leader, holder] = numbers(&message, "started").ok_or(io::ErrorKind::UnexpectedEof)?.map(|pid| pid as u32);
        let root = if holder == 0 { leader } else { holder };
        members.forked =
            Some(Forked { process: Process::open(root)?, pidfd: sys::pidfd(root)?, is_holder: holder != 0 });
        Ok((Process::open(leader)?, sys::pidfd(leader)?))
    };
    meet().step(Stage::Parent, "get a process from the warm parent")
}

/// The numbers after a report's first word.
fn numbers<const N: usize>(message: &[u8], word: &str) -> Option<[u64; N]> {
    let numbers = std::str::from_utf8(message).ok()?.strip_prefix(word)?.split_ascii_whitespace();
    numbers.map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
}
