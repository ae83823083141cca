//! Reads what a leader has used from here, which is quicker than asking its watcher.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::status::{RESIDENT, field};
use crate::{Usage, sys};

pub(crate) struct Gauge {
    pid: u32,
    status: File,
}

impl Gauge {
    /// Gives none if the process has gone, or if this `/proc` hides it.
    pub(crate) fn open(pidfd: &OwnedFd) -> Option<Self> {
        let about = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
        let pid = u32::try_from(field(&about, "Pid:")?).ok()?;
        let status = File::open(format!("/proc/{pid}/status")).ok()?;
        // If it lives now, the number was still its own a moment ago.
        let exit = rustix::event::poll(&mut [PollFd::new(&pidfd.as_fd(), PollFlags::IN)], Some(&Timespec::default()));
        (exit == Ok(0)).then_some(Self { pid, status })
    }

    /// The leader's own figures and its memory in use, unless it has exited.
    pub(crate) fn read(&self) -> Option<(Usage, u64)> {
        // In this order: the status can be read only while the number names the same process.
        let cpu = sys::processor_time(self.pid).ok()?;
        let mut buffer = [0; 4096];
        let length = self.status.read_at(&mut buffer, 0).ok()?;
        let status = String::from_utf8_lossy(&buffer[..length]);
        // The lines on memory stand together, and this is the first that counts.
        let memory = &status[status.find("\nVmHWM:")?..];
        let bytes = |name| Some(field(memory, name)? * 1024);
        let in_use = RESIDENT.into_iter().map(bytes).sum::<Option<u64>>()?;
        Some((Usage { cpu, peak_memory: bytes("VmHWM:")? }, in_use))
    }
}
