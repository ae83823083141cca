//! Brings a tree back within its memory limit by killing its largest members, so that the others can go on.

use std::cmp::Reverse;

use super::members::Members;
use super::status::{RESIDENT, field};
use super::sys;

/// Smaller members, such as a spawner, are left alone.
const LEAST: u64 = 4 << 20;
/// A tree that keeps passing its limit is killed after all.
const MAX_ROUNDS: u32 = 64;
/// Few enough that the reports of every round fit in the host's socket unread.
const MAX_REPORTS: usize = 3;

#[derive(Default)]
pub(crate) struct Eviction {
    rounds: u32,
}

impl Eviction {
    /// Kills members that hold at least `excess` bytes, or none if there are not enough. `report` comes before a kill.
    pub(crate) fn free(&mut self, excess: u64, members: &Members, leader: u32, report: impl Fn(u32)) -> bool {
        self.rounds += 1;
        let mut sizes = Vec::new();
        members.walk(|process, status| {
            let size: u64 = RESIDENT.iter().map(|name| field(status, name).unwrap_or(0) * 1024).sum();
            if size >= LEAST && process.pid != leader && !process.borrows_memory(status) {
                sizes.push((Reverse(size), process.pid));
            }
            true
        });
        sizes.sort_unstable();
        let (mut freed, mut chosen) = (0, Vec::new());
        for (Reverse(size), pid) in sizes {
            if freed < excess {
                freed += size;
                chosen.push(pid);
            }
        }
        if freed < excess || self.rounds > MAX_ROUNDS {
            return false;
        }
        chosen.iter().take(MAX_REPORTS).for_each(|pid| report(*pid));
        members.walk(|process, _| {
            if chosen.contains(&process.pid) {
                process.signal(sys::SIGKILL, false);
            }
            true
        });
        true
    }
}
