//! Enforces limits without cgroups, by sampling what a tree uses.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::cell::Cell;
use super::cpu::{Count, Unwaited};
use super::descriptors::{self, Held};
use super::members::{Members, Process};
use super::protocol::{BUSY_INTERVAL, Caps, Cause, Measures};
use super::space::Space;
use super::status::{RESIDENT, field};
use super::sys;

const IDLE_INTERVAL: Duration = Duration::from_millis(40);
/// A parent that has loaded runs nothing but its loop, and any threads that its modules started.
const PARENT_INTERVAL: Duration = Duration::from_secs(1);
const DESCRIPTORS_INTERVAL: Duration = Duration::from_millis(15);

pub(crate) struct Meter {
    pub(crate) caps: Caps,
    pub(crate) next_sample: Instant,
    /// How far past its memory limit the last sample found the tree.
    pub(crate) excess_memory: u64,
    interval: Duration,
    space: Space,
    next_descriptors: Instant,
    /// Whether the tree has run since `held` was measured.
    descriptors_may_differ: bool,
    held: Held,
    unwaited: Unwaited,
}

/// Memory in use: the process's own, and what it shares through tmpfs, memory files and shared maps.
#[derive(Default, Clone, Copy)]
struct Memory {
    private: u64,
    shared: u64,
}

impl Memory {
    fn add(&mut self, text: &str, [private, swapped, shared]: [&str; 3]) {
        let bytes = |name| field(text, name).unwrap_or(0) * 1024;
        self.private += bytes(private) + bytes(swapped);
        self.shared += bytes(shared);
    }

    /// A mapped file in memory shows up both in `shared` and in `in_files`, so only the larger counts.
    fn total(self, in_files: u64, buffers: u64) -> u64 {
        self.private + self.shared.max(in_files) + buffers
    }
}

const PROPORTIONAL: [&str; 3] = ["Pss_Anon:", "SwapPss:", "Pss_Shmem:"];

impl Meter {
    pub(crate) fn new(caps: Caps) -> Self {
        let now = Instant::now();
        Self {
            caps,
            next_sample: now + BUSY_INTERVAL,
            excess_memory: 0,
            interval: BUSY_INTERVAL,
            space: Space::new(),
            next_descriptors: now + DESCRIPTORS_INTERVAL,
            descriptors_may_differ: true,
            held: Held::default(),
            unwaited: Unwaited::default(),
        }
    }

    /// Has the next sample come soon, as work is about to begin. It never puts one off.
    pub(crate) fn hurry(&mut self, caps: Caps) {
        (self.caps, self.interval) = (caps, BUSY_INTERVAL);
        self.next_sample = self.next_sample.min(Instant::now() + BUSY_INTERVAL);
    }

    /// Measures the whole tree, and names the limit that it has passed. `ended_ns` is the time of reaped members.
    pub(crate) fn sample(
        &mut self,
        members: &Members,
        cell: &Cell,
        ended_ns: u64,
        measures: &mut Measures,
    ) -> Option<Cause> {
        let started = Instant::now();
        let (mut memory, mut tasks, mut cpu) = (Memory::default(), 0, Count::new(members, ended_ns));
        members.walk(|process, status| {
            tasks += field(status, "Threads:").unwrap_or(1);
            memory.add(&with_memory(process, status.into(), "status", RESIDENT[0]), RESIDENT);
            cpu.add(process, status);
            tasks <= self.caps.tasks
        });
        let cpu_ns = cpu.total_ns(&mut self.unwaited);
        let busy = cpu_ns != measures.cpu_ns;
        measures.cpu_ns = measures.cpu_ns.max(cpu_ns);
        if tasks > self.caps.tasks {
            return Some(Cause::Tasks);
        }
        // Sampling keeps to a small share of a core, and slows down while the tree sleeps.
        let wanted = if busy { started.elapsed() * 30 } else { self.interval * 2 };
        self.interval = match members.loaded_parent {
            Some(_) => PARENT_INTERVAL,
            None => wanted.clamp(BUSY_INTERVAL, IDLE_INTERVAL),
        };
        self.descriptors_may_differ |= busy;
        let is_urgent = self.space.may_be_past(self.caps.scratch.saturating_sub(self.held.on_disk), busy, cell);
        if is_urgent || (self.descriptors_may_differ && started >= self.next_descriptors) {
            let began = Instant::now();
            (self.held, self.descriptors_may_differ) = (descriptors::measure(members, cell), false);
            self.next_descriptors =
                Instant::now() + (began.elapsed() * 8).clamp(DESCRIPTORS_INTERVAL, Duration::from_secs(1));
        }
        let room = self.caps.scratch.checked_sub(self.held.on_disk);
        if room.is_none_or(|room| self.space.is_past(room, is_urgent, members, cell)) {
            return Some(Cause::Scratch);
        }
        let in_tmpfs: u64 = cell.in_memory.iter().filter_map(|root| sys::tmpfs_bytes(root.as_fd()).ok()).sum();
        let (in_files, buffers) = (in_tmpfs + self.held.memory_files, self.held.buffers);
        // Forked processes share pages, which the quick figures count once for each of them. The second look
        // discounts a fork or an exit in the middle of the first.
        for _ in 0..2 {
            if memory.total(in_files, buffers) <= self.caps.memory {
                break;
            }
            memory = Memory::default();
            members.walk(|process, status| {
                if process.borrows_memory(status) {
                    return true;
                }
                match with_memory(process, process.read("smaps_rollup"), "smaps_rollup", PROPORTIONAL[0]) {
                    exact if exact.contains(PROPORTIONAL[0]) => memory.add(&exact, PROPORTIONAL),
                    _ => memory.add(&with_memory(process, process.read("status"), "status", RESIDENT[0]), RESIDENT),
                }
                true
            });
        }
        measures.peak_memory = measures.peak_memory.max(memory.total(in_files, buffers));
        self.next_sample = Instant::now() + self.interval;
        self.excess_memory = memory.total(in_files, buffers).saturating_sub(self.caps.memory);
        (self.excess_memory > 0).then_some(Cause::Memory)
    }

    /// Whether the files that a call leaves are past the limit. They may all have come since the last sample.
    pub(crate) fn leaves_too_much(&mut self, cell: &Cell) -> bool {
        self.space.ends_past(self.caps.scratch, cell)
    }
}

/// Adds the leader's own figures, which is quick enough for the end of every call. Gives its memory in use.
pub(crate) fn measure_leader(leader: &Process, measures: &mut Measures) -> u64 {
    let (status, mut memory) = (leader.read("status"), Memory::default());
    memory.add(&status, RESIDENT);
    measures.cpu_ns = measures.cpu_ns.max(sys::cpu_ns(leader.pid).unwrap_or(0));
    measures.peak_memory = measures.peak_memory.max(field(&status, "VmHWM:").unwrap_or(0) * 1024);
    memory.total(0, 0)
}

/// A process whose first thread has exited shows its memory only through the other threads.
fn with_memory(process: &Process, text: String, file: &str, mark: &str) -> String {
    if text.contains(mark) {
        return text;
    }
    let mut of_threads = process.threads().map(|thread| process.read(&format!("task/{thread}/{file}")));
    of_threads.find(|text| text.contains(mark)).unwrap_or(text)
}
