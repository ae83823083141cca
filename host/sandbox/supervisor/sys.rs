//! The system calls that `std` lacks. All of the supervisor's `unsafe` is here.
//!
//! The supervisor has one thread, so a fork may go on to run any code.
#![allow(unsafe_code)]

use std::ffi::{CString, OsStr, c_char, c_int, c_long, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

pub(crate) use super::numbers::*;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn signal(signal: c_int, handler: usize) -> usize;
    safe fn _exit(code: c_int) -> !;
    safe fn geteuid() -> u32;
    safe fn getegid() -> u32;
}

/// Makes a system call.
///
/// # Safety
/// Each argument that the call treats as a pointer must be valid for what the call does with it.
unsafe fn call<const N: usize>(number: c_long, arguments: [usize; N]) -> io::Result<usize> {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    loop {
        // SAFETY: the caller vouches for the arguments.
        let result =
            unsafe { syscall(number, argument(0), argument(1), argument(2), argument(3), argument(4), argument(5)) };
        match usize::try_from(result).map_err(|_| io::Error::last_os_error()) {
            Err(why) if why.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Makes a system call that returns a new descriptor.
///
/// # Safety
/// As for [`call`].
unsafe fn call_for_fd<const N: usize>(number: c_long, arguments: [usize; N]) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the arguments, and nothing else owns a new descriptor.
    unsafe { call(number, arguments).map(|fd| OwnedFd::from_raw_fd(fd as RawFd)) }
}

fn address<T: ?Sized>(value: &T) -> usize {
    (value as *const T).cast::<c_void>().expose_provenance()
}

fn address_mut<T: ?Sized>(value: &mut T) -> usize {
    (value as *mut T).cast::<c_void>().expose_provenance()
}

fn raw(fd: BorrowedFd) -> usize {
    fd.as_raw_fd() as usize
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

pub(crate) fn exit(code: c_int) -> ! {
    _exit(code)
}

/// Forks into new namespaces. Gives the child's pid in the parent, and none in the child.
pub(crate) fn fork(namespaces: usize) -> io::Result<Option<u32>> {
    // SAFETY: with no stack and no shared memory this is a plain fork, of a process that has one thread.
    unsafe { call(SYS_CLONE, [namespaces | SIGCHLD]).map(|pid| (pid != 0).then_some(pid as u32)) }
}

pub(crate) fn unshare(namespaces: usize) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { call(SYS_UNSHARE, [namespaces]).map(drop) }
}

pub(crate) fn join_namespace(namespace: BorrowedFd) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { call(SYS_SETNS, [raw(namespace), 0]).map(drop) }
}

/// Whether two processes are known to have one address space.
pub(crate) fn share_memory(first: u32, second: u32) -> bool {
    const KCMP_VM: usize = 1;
    // SAFETY: no pointers.
    unsafe { call(SYS_KCMP, [first as usize, second as usize, KCMP_VM]).is_ok_and(|order| order == 0) }
}

pub(crate) fn new_session() -> io::Result<()> {
    // SAFETY: no arguments.
    unsafe { call(SYS_SETSID, []).map(drop) }
}

pub(crate) fn user_and_group() -> (u32, u32) {
    (geteuid(), getegid())
}

/// A `prctl` option that takes only numbers.
pub(crate) fn prctl(option: Prctl, first: usize, second: usize) -> io::Result<()> {
    // SAFETY: none of these options takes a pointer.
    unsafe { call(SYS_PRCTL, [option as usize, first, second]).map(drop) }
}

/// Sets the permitted and effective capabilities, unless none are given, and the inheritable ones.
pub(crate) fn set_capabilities(held: Option<u32>, inheritable: u32) -> io::Result<()> {
    let mut header = CapabilityHeader::for_this_thread();
    let mut sets = [CapabilitySets::default(); 2];
    if let Some(held) = held {
        sets[0].effective = held;
        sets[0].permitted = held;
    } else {
        // SAFETY: the header names the version that takes two of these.
        unsafe { call(SYS_CAPGET, [address_mut(&mut header), address_mut(&mut sets)])? };
    }
    sets[0].inheritable = inheritable;
    // SAFETY: the header names the version that takes two of these.
    unsafe { call(SYS_CAPSET, [address_mut(&mut header), address(&sets)]).map(drop) }
}

pub(crate) fn set_limit(resource: usize, value: u64) -> io::Result<()> {
    let mut old = ResourceLimit::default();
    // SAFETY: the new limit may be null, and the old one is a `struct rlimit64`.
    unsafe { call(SYS_PRLIMIT, [0, resource, 0, address_mut(&mut old)])? };
    let new = ResourceLimit { soft: old.soft.min(value), hard: old.hard.min(value) };
    // SAFETY: the new limit is a `struct rlimit64`, and the old one may be null.
    unsafe { call(SYS_PRLIMIT, [0, resource, address(&new)]).map(drop) }
}

/// Blocks every signal, or none.
pub(crate) fn block_signals(all: bool) -> io::Result<()> {
    let set = if all { u64::MAX } else { 0 };
    // SAFETY: the kernel's signal set is 8 bytes.
    unsafe { call(SYS_SIGPROCMASK, [SIG_SETMASK, address(&set), 0, 8]).map(drop) }
}

/// Whether a blocked signal other than `SIGCHLD` waits. Says yes where it cannot tell.
pub(crate) fn has_pending_signal() -> bool {
    let mut set = 0_u64;
    // SAFETY: the kernel's signal set is 8 bytes.
    let asked = unsafe { call(SYS_SIGPENDING, [address_mut(&mut set), 8]) };
    asked.is_err() || set & !(1 << (SIGCHLD - 1)) != 0
}

/// Ignores a signal, or gives it its default action. Ignoring `SIGCHLD` has the kernel reap children.
pub(crate) fn ignore_signal(number: usize, ignore: bool) {
    // SAFETY: 0 and 1 are `SIG_DFL` and `SIG_IGN`, so no code of ours becomes a handler.
    unsafe { signal(number as c_int, usize::from(ignore)) };
}

/// A descriptor that is readable once a child has ended.
pub(crate) fn child_signals() -> io::Result<OwnedFd> {
    let set = 1_u64 << (SIGCHLD - 1);
    // SAFETY: the kernel's signal set is 8 bytes.
    unsafe { call_for_fd(SYS_SIGNALFD, [usize::MAX, address(&set), 8, O_CLOEXEC | O_NONBLOCK]) }
}

pub(crate) struct Reaped {
    pub(crate) pid: u32,
    pub(crate) status: u64,
    pub(crate) cpu_ns: u64,
    pub(crate) peak_memory: u64,
}

/// Reaps a child. Fails when there are no children, and gives none if `block` is false and all still run.
pub(crate) fn reap(block: bool) -> io::Result<Option<Reaped>> {
    let (mut status, mut usage) = (0_u32, ResourceUsage::default());
    let options = WAIT_ALL | usize::from(!block);
    // SAFETY: the status is an int, and the usage a `struct rusage`.
    let pid = unsafe { call(SYS_WAIT4, [usize::MAX, address_mut(&mut status), options, address_mut(&mut usage)])? };
    let (cpu_ns, peak_memory) = (usage.cpu_ns(), usage.peak_memory());
    Ok((pid != 0).then_some(Reaped { pid: pid as u32, status: status.into(), cpu_ns, peak_memory }))
}

/// Waits until a child has ended, and reaps it, or until one has stopped. Gives its pid, and whether it has stopped.
pub(crate) fn wait_for_end_or_stop() -> io::Result<(u32, bool)> {
    let mut status = 0_u32;
    // SAFETY: the status is an int, and the usage may be null.
    let pid = unsafe { call(SYS_WAIT4, [usize::MAX, address_mut(&mut status), WAIT_ALL | WAIT_STOPPED])? };
    Ok((pid as u32, status & 0xFF == 0x7F))
}

pub(crate) fn pidfd(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: no pointers.
    unsafe { call_for_fd(SYS_PIDFD_OPEN, [pid as usize, 0]) }
}

/// Signals the process that a pidfd or an open `/proc` entry holds, or the group that it leads.
pub(crate) fn send_signal(process: BorrowedFd, signal: usize, group: bool) -> io::Result<()> {
    let flags = if group { PIDFD_SIGNAL_PROCESS_GROUP } else { 0 };
    // SAFETY: the one pointer may be null.
    unsafe { call(SYS_PIDFD_SEND_SIGNAL, [raw(process), signal, 0, flags]).map(drop) }
}

/// Signals the group that a child leads. The child must not have been reaped.
pub(crate) fn signal_group(child: u32, signal: usize) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { call(SYS_KILL, [(-(child as isize)) as usize, signal]).map(drop) }
}

/// The processor time of all of a process's threads.
pub(crate) fn cpu_ns(pid: u32) -> io::Result<u64> {
    let clock = (!(pid as i32) << 3) | 2;
    let mut time = TimeSpec::default();
    // SAFETY: the time is a `struct timespec`.
    unsafe { call(SYS_CLOCK_GETTIME, [clock as usize, address_mut(&mut time)])? };
    Ok(time.seconds * 1_000_000_000 + time.nanoseconds)
}

/// Whether a timer has yet to fire. Says yes where it cannot tell.
pub(crate) fn is_timer_set(timer: BorrowedFd) -> bool {
    let mut setting = [TimeSpec::default(), TimeSpec::default()];
    // SAFETY: a `struct itimerspec` is an interval and then the time that is left.
    let asked = unsafe { call(SYS_TIMERFD_GETTIME, [raw(timer), address_mut(&mut setting)]) };
    asked.is_err() || (setting[1].seconds, setting[1].nanoseconds) != (0, 0)
}

/// Waits until one of the descriptors is readable or closed, and says which are.
pub(crate) fn poll<const N: usize>(fds: [Option<BorrowedFd>; N], timeout: Option<Duration>) -> [bool; N] {
    poll_for(fds.map(|fd| (fd, POLLIN)), timeout)
}

/// Waits until `fd` is readable. Fails if the other end of `socket` closes first.
pub(crate) fn wait_unless_closed(fd: BorrowedFd, socket: BorrowedFd) -> io::Result<()> {
    let [readable, _] = poll_for([(Some(fd), POLLIN), (Some(socket), 0)], None);
    if readable { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
}

fn poll_for<const N: usize>(fds: [(Option<BorrowedFd>, i16); N], timeout: Option<Duration>) -> [bool; N] {
    let mut entries =
        fds.map(|(fd, events)| PollEntry { fd: fd.map_or(-1, |fd| fd.as_raw_fd()), events, returned_events: 0 });
    let mut time = timeout.map(|time| TimeSpec { seconds: time.as_secs(), nanoseconds: time.subsec_nanos().into() });
    // SAFETY: the entries are `struct pollfd`, and the time is null or a `struct timespec`.
    let _ = unsafe { call(SYS_PPOLL, [address_mut(&mut entries), N, time.as_mut().map_or(0, address_mut)]) };
    entries.map(|entry| entry.returned_events != 0)
}

pub(crate) fn socket_pair(flags: usize) -> io::Result<(OwnedFd, OwnedFd)> {
    let mut fds = [0 as RawFd; 2];
    // SAFETY: the call fills in two new descriptors, which nothing else owns.
    unsafe {
        call(SYS_SOCKETPAIR, [AF_UNIX, SOCK_SEQPACKET | O_CLOEXEC | flags, 0, address_mut(&mut fds)])?;
        Ok((OwnedFd::from_raw_fd(fds[0]), OwnedFd::from_raw_fd(fds[1])))
    }
}

pub(crate) fn stream_socket(family: usize) -> io::Result<OwnedFd> {
    // SAFETY: no pointers.
    unsafe { call_for_fd(SYS_SOCKET, [family, SOCK_STREAM | O_CLOEXEC | O_NONBLOCK, 0]) }
}

/// A socket on which the kernel lists the sockets of this process's network.
pub(crate) fn socket_diagnostics() -> io::Result<OwnedFd> {
    // SAFETY: no pointers.
    unsafe { call_for_fd(SYS_SOCKET, [AF_NETLINK, SOCK_DGRAM | O_CLOEXEC, NETLINK_SOCK_DIAG]) }
}

/// Makes every later send to this socket fail. What was sent before can still be read.
pub(crate) fn stop_receiving(socket: BorrowedFd) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { call(SYS_SHUTDOWN, [raw(socket), SHUT_RD]).map(drop) }
}

pub(crate) fn send(socket: BorrowedFd, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
    let mut rights = RightsMessage::holding(fds.len());
    for (index, fd) in fds.iter().enumerate() {
        rights.fds[index] = fd.as_raw_fd();
    }
    let vector = IoVector { base: address(bytes), length: bytes.len() };
    let header = MessageHeader::new(address(&vector), address(&rights), if fds.is_empty() { 0 } else { rights.length });
    // SAFETY: the header's parts outlive the call.
    unsafe { call(SYS_SENDMSG, [raw(socket), address(&header), MSG_NOSIGNAL]).map(drop) }
}

/// The next message and its descriptors, or none at the end of the stream.
pub(crate) fn receive(socket: BorrowedFd, most: usize) -> Option<(Vec<u8>, Vec<OwnedFd>)> {
    let mut bytes = Vec::<u8>::with_capacity(most);
    let mut rights = RightsMessage::default();
    let vector = IoVector { base: address_mut(bytes.spare_capacity_mut()), length: most };
    let mut header = MessageHeader::new(address(&vector), address_mut(&mut rights), size_of::<RightsMessage>());
    // SAFETY: the header's parts outlive the call. The kernel has written as many bytes as it returns, and the
    // descriptors that it lists are new.
    unsafe {
        let mut attempt = || call(SYS_RECVMSG, [raw(socket), address_mut(&mut header), MSG_CMSG_CLOEXEC]);
        // A peer that closes with messages unread resets the socket once, but its own last ones are still there.
        let length = match attempt() {
            Err(why) if why.kind() == io::ErrorKind::ConnectionReset => attempt().ok()?,
            received => received.ok()?,
        };
        bytes.set_len(length);
        let fds = rights.fds[..rights.count()].iter().map(|fd| OwnedFd::from_raw_fd(*fd)).collect();
        (length > 0).then_some((bytes, fds))
    }
}

/// Takes the socket that came as the standard input, and closes whatever else the host leaked. Call it once, first.
pub(crate) fn take_inherited() -> io::Result<OwnedFd> {
    // SAFETY: at the start of `main`, nothing owns any descriptor above 2.
    unsafe {
        call(SYS_CLOSE_RANGE, [3, u32::MAX as usize, 0])?;
        let socket = call_for_fd(SYS_FCNTL, [0, F_DUPFD_CLOEXEC, 3])?;
        call(SYS_DUP3, [1, 0, 0])?;
        Ok(socket)
    }
}

/// Closes every other descriptor. The caller must never again use or drop one that it had.
pub(crate) fn close_all_but(kept: BorrowedFd) -> io::Result<()> {
    // SAFETY: no pointers, and the descriptors' owners are in frames to which the caller never returns.
    unsafe {
        if let Some(below) = raw(kept).checked_sub(1) {
            call(SYS_CLOSE_RANGE, [0, below, 0])?;
        }
        call(SYS_CLOSE_RANGE, [raw(kept) + 1, u32::MAX as usize, 0]).map(drop)
    }
}

pub(crate) fn inotify() -> io::Result<OwnedFd> {
    // SAFETY: no pointers.
    unsafe { call_for_fd(SYS_INOTIFY_INIT1, [O_CLOEXEC]) }
}

/// Gives the number by which events name the folder.
pub(crate) fn watch_folder(inotify: BorrowedFd, path: &Path) -> io::Result<u32> {
    let (path, mask) = (c_string(path)?, (IN_CHANGES | IN_ONLYDIR) as usize);
    // SAFETY: the path ends in a NUL.
    unsafe { call(SYS_INOTIFY_ADD_WATCH, [raw(inotify), address(&*path), mask]).map(|number| number as u32) }
}

/// A copy of a descriptor that is out of the way of the first `count`.
pub(crate) fn duplicate_above(fd: BorrowedFd, count: usize) -> io::Result<OwnedFd> {
    // SAFETY: no pointers.
    unsafe { call_for_fd(SYS_FCNTL, [raw(fd), F_DUPFD_CLOEXEC, count]) }
}

/// Runs a program with these as its first descriptors. On failure the caller must exit without using any of those.
pub(crate) fn exec(argv: &[CString], env: &[CString], fds: &[OwnedFd]) -> io::Error {
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (argv, env) = (pointers(argv), pointers(env));
    // SAFETY: the descriptors that are replaced are never used again, and both lists end in a null pointer.
    let failed = unsafe {
        let mut slots = fds.iter().enumerate();
        let placed = slots.try_for_each(|(slot, fd)| call(SYS_DUP3, [fd.as_raw_fd() as usize, slot, 0]).map(drop));
        placed.and_then(|()| call(SYS_EXECVE, [argv[0].expose_provenance(), address(&argv[..]), address(&env[..])]))
    };
    failed.err().unwrap_or_else(|| io::ErrorKind::Other.into())
}

/// Opens a path, failing if any part of it is a link. Without a folder, the path is absolute.
pub(crate) fn open(folder: Option<BorrowedFd>, path: impl AsRef<OsStr>, flags: usize) -> io::Result<OwnedFd> {
    let whole = c_string(&path)?;
    let how = OpenHow { flags: (flags | O_CLOEXEC) as u64, mode: 0, resolve: RESOLVE_NO_SYMLINKS };
    // SAFETY: the path ends in a NUL, and `how` is a `struct open_how`.
    let opened = unsafe {
        call_for_fd(SYS_OPENAT2, [folder.map_or(AT_FDCWD, raw), address(&*whole), address(&how), size_of_val(&how)])
    };
    match opened {
        // Some service managers and container runtimes refuse that call.
        Err(why) if matches!(why.raw_os_error(), Some(ENOSYS | EPERM)) => open_by_parts(folder, path.as_ref(), flags),
        opened => opened,
    }
}

/// Opens one name at a time, each within the folder that the last one gave.
pub(crate) fn open_by_parts(folder: Option<BorrowedFd>, path: &OsStr, flags: usize) -> io::Result<OwnedFd> {
    let mut names = Path::new(path).iter();
    let last = names.next_back().unwrap_or_default();
    let mut reached: Option<OwnedFd> = None;
    for name in names {
        reached = Some(open_name(reached.as_ref().map(AsFd::as_fd).or(folder), name, O_PATH | O_DIRECTORY)?);
    }
    let file = File::from(open_name(reached.as_ref().map(AsFd::as_fd).or(folder), last, flags)?);
    // With `O_PATH`, the link itself was opened.
    if flags & O_PATH != 0 && file.metadata()?.is_symlink() {
        return Err(io::Error::from_raw_os_error(ELOOP));
    }
    Ok(file.into())
}

fn open_name(folder: Option<BorrowedFd>, name: &OsStr, flags: usize) -> io::Result<OwnedFd> {
    let name = c_string(name)?;
    // SAFETY: the name ends in a NUL.
    unsafe { call_for_fd(SYS_OPENAT, [folder.map_or(AT_FDCWD, raw), address(&*name), flags | O_NOFOLLOW | O_CLOEXEC]) }
}

pub(crate) fn make_folder(folder: BorrowedFd, name: impl AsRef<OsStr>) -> io::Result<()> {
    let name = c_string(name)?;
    // SAFETY: the name ends in a NUL.
    unsafe { call(SYS_MKDIRAT, [raw(folder), address(&*name), 0o700]).map(drop) }
}

pub(crate) fn remove(folder: BorrowedFd, name: impl AsRef<OsStr>, is_folder: bool) -> io::Result<()> {
    let name = c_string(name)?;
    // SAFETY: the name ends in a NUL.
    unsafe { call(SYS_UNLINKAT, [raw(folder), address(&*name), if is_folder { AT_REMOVEDIR } else { 0 }]).map(drop) }
}

pub(crate) fn rename(folder: BorrowedFd, from: impl AsRef<OsStr>, to: impl AsRef<OsStr>) -> io::Result<()> {
    let (from, to) = (c_string(from)?, c_string(to)?);
    // SAFETY: both names end in a NUL.
    unsafe { call(SYS_RENAMEAT, [raw(folder), address(&*from), raw(folder), address(&*to)]).map(drop) }
}

/// How many entries a folder that was just opened has, besides `.` and `..`. Gives none for more than a few.
pub(crate) fn count_entries(folder: BorrowedFd) -> Option<usize> {
    const LENGTH_FIELD: usize = 16;
    let (mut buffer, mut count) = ([0_u8; 512], 0_usize);
    while count < 16 {
        // SAFETY: the kernel writes no more than the buffer's length.
        let length = unsafe { call(SYS_GETDENTS, [raw(folder), address_mut(&mut buffer), buffer.len()]).ok()? };
        if length == 0 {
            return count.checked_sub(2);
        }
        let mut records = &buffer[..length];
        while let Some(size) = records.get(LENGTH_FIELD..).and_then(<[u8]>::first_chunk) {
            records = records.get(usize::from(u16::from_ne_bytes(*size)).max(1)..)?;
            count += 1;
        }
    }
    None
}

/// Whether a file has extended attributes, besides SELinux's label. Says yes where it cannot tell.
pub(crate) fn has_attributes(file: BorrowedFd) -> bool {
    let mut names = [0_u8; 32];
    // SAFETY: the kernel writes no more than the buffer's length.
    match unsafe { call(SYS_FLISTXATTR, [raw(file), address_mut(&mut names), names.len()]) } {
        Ok(length) => !matches!(&names[..length], b"" | b"security.selinux\0"),
        Err(why) => why.raw_os_error() != Some(EOPNOTSUPP),
    }
}

/// The flags that `lsattr` shows.
pub(crate) fn file_flags(file: BorrowedFd) -> io::Result<u32> {
    let mut flags = 0_u64;
    // SAFETY: this request writes at most a long.
    unsafe { call(SYS_IOCTL, [raw(file), FS_IOC_GETFLAGS, address_mut(&mut flags)])? };
    Ok(flags as u32)
}

fn file_system_status(folder: BorrowedFd) -> io::Result<FileSystemStatus> {
    let mut status = FileSystemStatus::default();
    // SAFETY: the status is a `struct statfs`.
    unsafe { call(SYS_FSTATFS, [raw(folder), address_mut(&mut status)])? };
    Ok(status)
}

/// The memory that a tmpfs holds: its contents, and an estimate for each file's own record.
pub(crate) fn tmpfs_bytes(root: BorrowedFd) -> io::Result<u64> {
    let status = file_system_status(root)?;
    Ok((status.blocks - status.free_blocks) * status.block_size + (status.files - status.free_files) * 1024)
}

/// The space in use on the file system that holds a folder.
pub(crate) fn disk_bytes(folder: BorrowedFd) -> io::Result<u64> {
    file_system_status(folder).map(|status| status.blocks.saturating_sub(status.free_blocks) * status.block_size)
}

pub(crate) fn mount(kind: &str, target: impl AsRef<OsStr>, flags: usize, options: &str) -> io::Result<()> {
    let (kind, target, options) = (c_string(kind)?, c_string(target)?, c_string(options)?);
    let arguments = [address(&*kind), address(&*target), address(&*kind), flags, address(&*options)];
    // SAFETY: each string ends in a NUL.
    unsafe { call(SYS_MOUNT, arguments).map(drop) }
}

/// A detached copy of the mounts at and beneath an open path.
pub(crate) fn clone_mounts(path: BorrowedFd) -> io::Result<OwnedFd> {
    let flags = OPEN_TREE_CLONE | O_CLOEXEC | AT_EMPTY_PATH | AT_RECURSIVE;
    // SAFETY: the empty string ends in a NUL.
    unsafe { call_for_fd(SYS_OPEN_TREE, [raw(path), address(c""), flags]) }
}

pub(crate) fn restrict_mount(mount: BorrowedFd, attributes: u64, recursive: bool) -> io::Result<()> {
    let flags = AT_EMPTY_PATH | if recursive { AT_RECURSIVE } else { 0 };
    let change = MountAttributes { set: attributes, ..MountAttributes::default() };
    // SAFETY: the empty string ends in a NUL, and `change` is a `struct mount_attr`.
    unsafe {
        call(SYS_MOUNT_SETATTR, [raw(mount), address(c""), flags, address(&change), size_of_val(&change)]).map(drop)
    }
}

pub(crate) fn attach_mount(mount: BorrowedFd, target: BorrowedFd) -> io::Result<()> {
    let arguments = [raw(mount), address(c""), raw(target), address(c""), MOVE_MOUNT_BOTH_EMPTY];
    // SAFETY: the empty strings end in a NUL.
    unsafe { call(SYS_MOVE_MOUNT, arguments).map(drop) }
}

/// Makes the working directory the root, and lets go of the old one.
pub(crate) fn pivot_here() -> io::Result<()> {
    // SAFETY: the strings end in a NUL.
    unsafe {
        call(SYS_PIVOT_ROOT, [address(c"."), address(c".")])?;
        call(SYS_UMOUNT, [address(c"."), MNT_DETACH]).map(drop)
    }
}

pub(crate) fn raise_loopback() -> io::Result<()> {
    let mut request = InterfaceFlags { name: [0; 16], flags: IFF_UP, rest: [0; 22] };
    request.name[..2].copy_from_slice(b"lo");
    // SAFETY: the request is a `struct ifreq`.
    unsafe {
        let socket = call_for_fd(SYS_SOCKET, [AF_INET, SOCK_DGRAM | O_CLOEXEC, 0])?;
        call(SYS_IOCTL, [socket.as_raw_fd() as usize, SIOCSIFFLAGS, address(&request)]).map(drop)
    }
}

pub(crate) fn take_terminal(terminal: BorrowedFd) -> io::Result<()> {
    // SAFETY: this request takes a number.
    unsafe { call(SYS_IOCTL, [raw(terminal), TIOCSCTTY, 0]).map(drop) }
}

pub(crate) fn landlock_ruleset(attributes: &RulesetAttributes) -> io::Result<OwnedFd> {
    // SAFETY: this is a `struct landlock_ruleset_attr`. Older kernels accept the fields that they lack as zeros.
    unsafe { call_for_fd(SYS_LANDLOCK_CREATE_RULESET, [address(attributes), size_of_val(attributes), 0]) }
}

pub(crate) fn landlock_allow(ruleset: BorrowedFd, path: BorrowedFd, rights: u64) -> io::Result<()> {
    let rule = PathBeneath { rights, path: path.as_raw_fd() };
    // SAFETY: this type of rule takes this structure.
    unsafe { call(SYS_LANDLOCK_ADD_RULE, [raw(ruleset), LANDLOCK_RULE_PATH_BENEATH, address(&rule), 0]).map(drop) }
}

pub(crate) fn landlock_enforce(ruleset: BorrowedFd) -> io::Result<()> {
    // SAFETY: no pointers.
    unsafe { call(SYS_LANDLOCK_RESTRICT_SELF, [raw(ruleset), 0]).map(drop) }
}

/// Installs a seccomp program, and gives the descriptor on which its notifications arrive if `listen` is set.
pub(crate) fn install_filter(program: &[u8], listen: bool) -> io::Result<Option<OwnedFd>> {
    const INSTRUCTION_SIZE: usize = 8;
    let instruction_count = u16::try_from(program.len() / INSTRUCTION_SIZE).map_err(io::Error::other)?;
    let header = FilterProgram { instruction_count, instructions: address(program) };
    let install = |flags: usize| [SECCOMP_SET_MODE_FILTER, flags, address(&header)];
    // SAFETY: the header is a `struct sock_fprog`, and the program outlives the call.
    unsafe {
        if !listen {
            return call(SYS_SECCOMP, install(0)).map(|_| None);
        }
        // Since Linux 5.19, a signal cannot interrupt a call that the broker has begun to serve.
        call_for_fd(SYS_SECCOMP, install(SECCOMP_NEW_LISTENER | SECCOMP_WAIT_KILLABLE))
            .or_else(|_| call_for_fd(SYS_SECCOMP, install(SECCOMP_NEW_LISTENER)))
            .map(Some)
    }
}
