//! Counts a tree's processor time, and holds one call to a limit on it.

use super::members::{Members, Process};
use super::status::field;
use super::sys;

/// `/proc` counts time in hundredths of a second on every machine.
const TICK_NS: u64 = 10_000_000;

/// One call's share of a tree's time, which may also hold a rehearsal and earlier calls.
pub(crate) struct CpuLimit {
    allowed_ns: u64,
    /// The tree's time at the call's first sample. A call that ends before that costs the watcher no sample.
    first_ns: Option<u64>,
}

impl CpuLimit {
    pub(crate) fn new(allowed_ns: u64) -> Self {
        Self { allowed_ns, first_ns: None }
    }

    /// The first figure that it is given is where the count starts.
    pub(crate) fn is_passed(&mut self, tree_ns: u64) -> bool {
        tree_ns.saturating_sub(*self.first_ns.get_or_insert(tree_ns)) > self.allowed_ns
    }
}

/// One sample of a tree's time. Add each process after its parent, or one that is reaped meanwhile could count twice.
pub(crate) struct Count {
    total_ns: u64,
    /// The processes that ignore `SIGCHLD`, and their children.
    ignoring: Vec<u32>,
    children: Vec<Child>,
}

struct Child {
    pid: u32,
    parent: u32,
    cpu_ns: u64,
}

/// The children of processes that ignore `SIGCHLD`. The kernel adds their time to nobody's: see getrusage(2).
#[derive(Default)]
pub(crate) struct Unwaited {
    living: Vec<Child>,
    /// What those that have gone had used when they were last seen.
    gone_ns: u64,
}

impl Count {
    /// `ended_ns` is the time of the members that the watcher knows to be reaped.
    pub(crate) fn new(members: &Members, ended_ns: u64) -> Self {
        // A holder reaps the orphans. It reaps the leader too, and that is the only end that it reports.
        let holder = members.forked.as_ref().filter(|forked| forked.is_holder);
        let total_ns = ended_ns.max(holder.map_or(0, |holder| of_reaped_children(&holder.process)));
        Self { total_ns, ignoring: Vec::new(), children: Vec::new() }
    }

    pub(crate) fn add(&mut self, process: &Process, status: &str) {
        let (pid, cpu_ns) = (process.pid, of_reaped_children(process) + sys::cpu_ns(process.pid).unwrap_or(0));
        self.total_ns += cpu_ns;
        if let Some(&parent) = self.ignoring.iter().find(|parent| field(status, "PPid:") == Some(u64::from(**parent))) {
            self.children.push(Child { pid, parent, cpu_ns });
        }
        if ignores_children(status) {
            self.ignoring.push(pid);
        }
    }

    pub(crate) fn total_ns(self, unwaited: &mut Unwaited) -> u64 {
        for child in std::mem::replace(&mut unwaited.living, self.children) {
            // If its parent has gone too, another process may have reaped it, and then has its time.
            if self.ignoring.contains(&child.parent) && Process::open(child.pid).is_err() {
                unwaited.gone_ns += child.cpu_ns;
            }
        }
        self.total_ns + unwaited.gone_ns
    }
}

fn ignores_children(status: &str) -> bool {
    let mask = status.split_once("\nSigIgn:").and_then(|(_, rest)| rest.split_ascii_whitespace().next());
    mask.and_then(|mask| u64::from_str_radix(mask, 16).ok()).is_some_and(|mask| mask & (1 << (sys::SIGCHLD - 1)) != 0)
}

fn of_reaped_children(process: &Process) -> u64 {
    let stat = process.read("stat");
    let fields = stat.rsplit_once(") ").map_or("", |(_, fields)| fields).split(' ');
    fields.skip(13).take(2).filter_map(|ticks| ticks.parse::<u64>().ok()).sum::<u64>() * TICK_NS
}
