//! The foreground job of a local terminal, seen from outside its sandbox through `/proc`.

use std::fs::{self, File};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::process::{Pid, PidfdFlags};
use rustix::termios::LocalModes;

use super::Signal;
use super::question::{Listening, Probe};

/// The device number of `/dev/tty`.
const OWN_TERMINAL: u64 = 5 << 8;

#[derive(Clone, Copy)]
enum Call {
    Read,
    Poll,
    Select,
    Epoll,
}

/// The system calls in which a program waits for input.
#[cfg(target_arch = "x86_64")]
const CALLS: &[(&[u64], Call)] =
    &[(&[0, 19], Call::Read), (&[7, 271], Call::Poll), (&[23, 270], Call::Select), (&[232, 281, 441], Call::Epoll)];
#[cfg(not(target_arch = "x86_64"))]
const CALLS: &[(&[u64], Call)] =
    &[(&[63, 65], Call::Read), (&[73], Call::Poll), (&[72], Call::Select), (&[22, 441], Call::Epoll)];

pub(super) struct Foreground {
    /// The terminal's device number.
    device: u64,
    group: i32,
    modes: LocalModes,
}

impl Foreground {
    pub(super) fn of(master: BorrowedFd<'_>, device: u64) -> Option<Self> {
        let group = rustix::termios::tcgetpgrp(master).ok()?.as_raw_nonzero().get();
        let modes = rustix::termios::tcgetattr(master).ok()?.local_modes;
        Some(Self { device, group, modes })
    }

    /// Signals each member through a pidfd, so that a number which has been reused meanwhile gets nothing.
    pub(super) fn signal(&self, signal: Signal) {
        let held = |pid| Some((pid, rustix::process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?));
        let members: Vec<_> = self.members().filter_map(held).filter(|(pid, _)| self.includes(*pid)).collect();
        for (_, member) in members {
            let _ = rustix::process::pidfd_send_signal(member, signal.1);
        }
    }

    pub(super) fn probe(&self) -> Probe {
        let threads = |pid| fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let listening = self.members().flat_map(threads).map(|thread| self.listening(&thread.path())).max();
        Probe {
            listening: listening.unwrap_or_default(),
            gathers_lines: self.modes.contains(LocalModes::ICANON),
            raw: !self.modes.contains(LocalModes::ICANON | LocalModes::ECHO),
        }
    }

    fn members(&self) -> impl Iterator<Item = i32> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(|pid| self.includes(*pid))
    }

    fn includes(&self, pid: i32) -> bool {
        let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        // The program's name comes first, in brackets, and may hold anything.
        let fields = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default());
        let field = |at| fields.split_whitespace().nth(at)?.parse::<i64>().ok();
        field(2) == Some(self.group.into()) && field(4) == Some(self.device as i64)
    }

    fn listening(&self, thread: &Path) -> Listening {
        match self.inspect(thread) {
            Ok(listening) => listening,
            Err(_) if thread.exists() => Listening::Unknown,
            Err(_) => Listening::No,
        }
    }

    fn inspect(&self, thread: &Path) -> std::io::Result<Listening> {
        let line = fs::read_to_string(thread.join("syscall"))?;
        let number = |word: &str| word.strip_prefix("0x").map_or(word.parse(), |hex| u64::from_str_radix(hex, 16)).ok();
        let mut words = line.split_whitespace().map(number);
        let [Some(call), Some(first), Some(second)] = [(); 3].map(|()| words.next().flatten()) else {
            return Ok(Listening::No);
        };
        let Some((_, call)) = CALLS.iter().find(|(numbers, _)| numbers.contains(&call)) else {
            return Ok(Listening::No);
        };
        let memory = |address, length: u64| {
            let mut bytes = vec![0; length as usize];
            File::open(thread.join("mem"))?.read_exact_at(&mut bytes, address).map(|()| bytes)
        };
        let descriptors: Vec<u64> = match call {
            Call::Read => vec![first],
            Call::Poll => {
                let entries = memory(first, second.min(1024) * 8)?;
                let for_reading = entries.as_chunks::<8>().0.iter().filter(|entry| entry[4] & 1 != 0);
                for_reading.map(|entry| u64::from_le_bytes(*entry) & 0xffff_ffff).collect()
            }
            Call::Select if second == 0 => Vec::new(),
            Call::Select => {
                let count = first.min(1024);
                let set = memory(second, count.div_ceil(8))?;
                (0..count).filter(|fd| set[*fd as usize / 8] >> (fd % 8) & 1 != 0).collect()
            }
            Call::Epoll => {
                let watched = fs::read_to_string(thread.join(format!("fdinfo/{first}")))?;
                let for_reading = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
                    ["tfd:", fd, "events:", events, ..] if u32::from_str_radix(events, 16).ok()? & 1 != 0 => {
                        fd.parse().ok()
                    }
                    _ => None,
                };
                watched.lines().take(1024).filter_map(for_reading).collect()
            }
        };
        let is_terminal = |fd: &u64| {
            fs::metadata(thread.join(format!("fd/{fd}"))).is_ok_and(|file| {
                file.file_type().is_char_device() && [self.device, OWN_TERMINAL].contains(&file.rdev())
            })
        };
        Ok(match call {
            _ if !descriptors.iter().any(is_terminal) => Listening::No,
            Call::Read => Listening::Reading,
            _ => Listening::Watching,
        })
    }
}
