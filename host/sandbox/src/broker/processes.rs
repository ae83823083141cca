//! Calls aimed at another process. Without a pid namespace, they may aim only at the caller's own tree.

use std::io;

use libc::c_long;
use rustix::io::Errno;

use super::registry::family;
use super::{Caller, Registry};

/// Calls that change how a process is scheduled, and which argument is its pid.
pub(crate) const PROCESS_CALLS: &[(c_long, usize)] = &[
    (libc::SYS_setpriority, 1),
    (libc::SYS_ioprio_set, 1),
    (libc::SYS_sched_setaffinity, 0),
    (libc::SYS_sched_setattr, 0),
    (libc::SYS_sched_setparam, 0),
    (libc::SYS_sched_setscheduler, 0),
];

/// Calls that signal the process in their first argument. Landlock covers them from ABI 6.
pub(crate) const SIGNAL_CALLS: &[c_long] =
    &[libc::SYS_kill, libc::SYS_tkill, libc::SYS_tgkill, libc::SYS_rt_sigqueueinfo, libc::SYS_rt_tgsigqueueinfo];

pub(super) fn check(caller: &Caller, registry: &Registry) -> io::Result<()> {
    let argument = PROCESS_CALLS.iter().find(|(call, _)| *call == caller.number()).map_or(0, |(_, pid)| *pid);
    let target = match caller.int(argument) {
        -1 => return Err(Errno::PERM.into()),
        // A group lies within one session, and so within one tree.
        group @ ..0 if caller.number() == libc::SYS_kill => {
            member_of_group(group.saturating_neg()).ok_or(Errno::SRCH)?
        }
        target => target,
    };
    let (process, _) = family(target).ok_or(Errno::SRCH)?;
    let is_itself = family(caller.pid()).is_some_and(|(own, _)| own == process);
    let is_kin = || match (registry.member(caller.pid()), registry.member(target)) {
        (Some(own), Some(other)) => own.scratch == other.scratch && !other.is_root,
        _ => false,
    };
    if is_itself || is_kin() { Ok(()) } else { Err(Errno::PERM.into()) }
}

fn member_of_group(group: i32) -> Option<i32> {
    let is_member = |pid: &i32| {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        let stat = String::from_utf8_lossy(&stat);
        stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(2)?.parse().ok()) == Some(group)
    };
    let all = std::fs::read_dir("/proc").ok()?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    [group].into_iter().chain(all).find(is_member)
}
