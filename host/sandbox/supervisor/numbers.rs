//! Linux's numbers and structures, for the system calls of the supervisor and the forker.

use core::ffi::{c_int, c_long};

#[cfg(not(all(target_os = "linux", target_endian = "little", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("handler runs on Linux, on x86-64 or AArch64");

const fn by_machine(x86_64: c_long, aarch64: c_long) -> c_long {
    if cfg!(target_arch = "x86_64") { x86_64 } else { aarch64 }
}

pub(crate) const SYS_CAPGET: c_long = by_machine(125, 90);
pub(crate) const SYS_CAPSET: c_long = by_machine(126, 91);
pub(crate) const SYS_CHDIR: c_long = by_machine(80, 49);
pub(crate) const SYS_CLOCK_GETTIME: c_long = by_machine(228, 113);
pub(crate) const SYS_CLONE: c_long = by_machine(56, 220);
pub(crate) const SYS_DUP3: c_long = by_machine(292, 24);
pub(crate) const SYS_EPOLL_CREATE1: c_long = by_machine(291, 20);
pub(crate) const SYS_EPOLL_CTL: c_long = by_machine(233, 21);
pub(crate) const SYS_EPOLL_PWAIT: c_long = by_machine(281, 22);
pub(crate) const SYS_EXECVE: c_long = by_machine(59, 221);
pub(crate) const SYS_FCNTL: c_long = by_machine(72, 25);
pub(crate) const SYS_FLISTXATTR: c_long = by_machine(196, 13);
pub(crate) const SYS_FSTATFS: c_long = by_machine(138, 44);
pub(crate) const SYS_GETDENTS: c_long = by_machine(217, 61);
pub(crate) const SYS_GETPID: c_long = by_machine(39, 172);
pub(crate) const SYS_INOTIFY_ADD_WATCH: c_long = by_machine(254, 27);
pub(crate) const SYS_INOTIFY_INIT1: c_long = by_machine(294, 26);
pub(crate) const SYS_IOCTL: c_long = by_machine(16, 29);
pub(crate) const SYS_KCMP: c_long = by_machine(312, 272);
pub(crate) const SYS_KILL: c_long = by_machine(62, 129);
pub(crate) const SYS_MKDIRAT: c_long = by_machine(258, 34);
pub(crate) const SYS_MOUNT: c_long = by_machine(165, 40);
pub(crate) const SYS_OPENAT: c_long = by_machine(257, 56);
pub(crate) const SYS_PIVOT_ROOT: c_long = by_machine(155, 41);
pub(crate) const SYS_PPOLL: c_long = by_machine(271, 73);
pub(crate) const SYS_PRCTL: c_long = by_machine(157, 167);
pub(crate) const SYS_PRLIMIT: c_long = by_machine(302, 261);
pub(crate) const SYS_RECVFROM: c_long = by_machine(45, 207);
pub(crate) const SYS_RECVMSG: c_long = by_machine(47, 212);
pub(crate) const SYS_RENAMEAT: c_long = by_machine(264, 38);
pub(crate) const SYS_SECCOMP: c_long = by_machine(317, 277);
pub(crate) const SYS_SENDMSG: c_long = by_machine(46, 211);
pub(crate) const SYS_SENDTO: c_long = by_machine(44, 206);
pub(crate) const SYS_SETNS: c_long = by_machine(308, 268);
pub(crate) const SYS_SETSID: c_long = by_machine(112, 157);
pub(crate) const SYS_SHUTDOWN: c_long = by_machine(48, 210);
pub(crate) const SYS_SIGNALFD: c_long = by_machine(289, 74);
pub(crate) const SYS_SIGPENDING: c_long = by_machine(127, 136);
pub(crate) const SYS_SIGPROCMASK: c_long = by_machine(14, 135);
pub(crate) const SYS_SOCKET: c_long = by_machine(41, 198);
pub(crate) const SYS_SOCKETPAIR: c_long = by_machine(53, 199);
pub(crate) const SYS_STATX: c_long = by_machine(332, 291);
pub(crate) const SYS_TIMER_CREATE: c_long = by_machine(222, 107);
pub(crate) const SYS_TIMER_DELETE: c_long = by_machine(226, 111);
pub(crate) const SYS_TIMER_SETTIME: c_long = by_machine(223, 110);
pub(crate) const SYS_TIMERFD_GETTIME: c_long = by_machine(287, 87);
pub(crate) const SYS_UMOUNT: c_long = by_machine(166, 39);
pub(crate) const SYS_UNLINKAT: c_long = by_machine(263, 35);
pub(crate) const SYS_UNSHARE: c_long = by_machine(272, 97);
pub(crate) const SYS_WAIT4: c_long = by_machine(61, 260);
pub(crate) const SYS_WAITID: c_long = by_machine(247, 95);
pub(crate) const SYS_PIDFD_SEND_SIGNAL: c_long = 424;
pub(crate) const SYS_OPEN_TREE: c_long = 428;
pub(crate) const SYS_MOVE_MOUNT: c_long = 429;
pub(crate) const SYS_PIDFD_OPEN: c_long = 434;
pub(crate) const SYS_CLOSE_RANGE: c_long = 436;
pub(crate) const SYS_OPENAT2: c_long = 437;
pub(crate) const SYS_MOUNT_SETATTR: c_long = 442;
pub(crate) const SYS_LANDLOCK_CREATE_RULESET: c_long = 444;
pub(crate) const SYS_LANDLOCK_ADD_RULE: c_long = 445;
pub(crate) const SYS_LANDLOCK_RESTRICT_SELF: c_long = 446;

#[derive(Clone, Copy)]
pub(crate) enum Prctl {
    Dumpable = 4,
    DropBoundingCapability = 24,
    Subreaper = 36,
    NoNewPrivileges = 38,
    AmbientCapability = 47,
}

pub(crate) const AMBIENT_RAISE: usize = 2;
pub(crate) const CAP_SYS_CHROOT: usize = 18;
pub(crate) const CAP_SYS_ADMIN: usize = 21;

pub(crate) const NEW_MOUNTS: usize = 0x0002_0000;
pub(crate) const NEW_IPC: usize = 0x0800_0000;
pub(crate) const NEW_USERS: usize = 0x1000_0000;
pub(crate) const NEW_PIDS: usize = 0x2000_0000;
pub(crate) const NEW_NETWORK: usize = 0x4000_0000;

pub(crate) const EPERM: c_int = 1;
pub(crate) const ENOENT: c_int = 2;
pub(crate) const EINTR: c_int = 4;
pub(crate) const ENXIO: c_int = 6;
pub(crate) const ENOTDIR: c_int = 20;
pub(crate) const EISDIR: c_int = 21;
pub(crate) const EINVAL: c_int = 22;
pub(crate) const EMFILE: c_int = 24;
pub(crate) const ENOSPC: c_int = 28;
pub(crate) const ENAMETOOLONG: c_int = 36;
pub(crate) const ENOSYS: c_int = 38;
pub(crate) const ELOOP: c_int = 40;
pub(crate) const EOVERFLOW: c_int = 75;
pub(crate) const EOPNOTSUPP: c_int = 95;

pub(crate) const SIGHUP: usize = 1;
pub(crate) const SIGABRT: c_int = 6;
pub(crate) const SIGKILL: usize = 9;
pub(crate) const SIGTERM: usize = 15;
pub(crate) const SIGCHLD: usize = 17;
pub(crate) const SIGCONT: usize = 18;
pub(crate) const SIGSTOP: usize = 19;
pub(crate) const SIGURG: usize = 23;
pub(crate) const SIG_SETMASK: usize = 2;
pub(crate) const WAIT_STOPPED: usize = 2;
pub(crate) const WAIT_ALL: usize = 0x4000_0000;
pub(crate) const WEXITED: usize = 4;
pub(crate) const P_ALL: usize = 0;
pub(crate) const P_PIDFD: usize = 3;
pub(crate) const CLD_EXITED: c_int = 1;
pub(crate) const PIDFD_SIGNAL_PROCESS_GROUP: usize = 4;

pub(crate) const RLIMIT_FSIZE: usize = 1;
pub(crate) const RLIMIT_CORE: usize = 4;

pub(crate) const O_RDONLY: usize = 0;
pub(crate) const O_RDWR: usize = 2;
pub(crate) const O_CREAT: usize = 0o100;
pub(crate) const O_NONBLOCK: usize = 0o4000;
pub(crate) const O_DIRECTORY: usize = by_machine(0o20_0000, 0o4_0000) as usize;
pub(crate) const O_NOFOLLOW: usize = by_machine(0o40_0000, 0o10_0000) as usize;
pub(crate) const O_CLOEXEC: usize = 0o200_0000;
pub(crate) const O_PATH: usize = 0o1000_0000;
pub(crate) const F_GETFD: usize = 1;
pub(crate) const F_DUPFD_CLOEXEC: usize = 1030;
pub(crate) const AT_FDCWD: usize = -100_isize as usize;
pub(crate) const AT_REMOVEDIR: usize = 0x200;
pub(crate) const AT_EMPTY_PATH: usize = 0x1000;
pub(crate) const AT_RECURSIVE: usize = 0x8000;
pub(crate) const RESOLVE_NO_SYMLINKS: u64 = 4;

pub(crate) const MS_RDONLY: usize = 1;
pub(crate) const MS_NOSUID: usize = 2;
pub(crate) const MS_NODEV: usize = 4;
pub(crate) const MS_NOEXEC: usize = 8;
pub(crate) const MS_REC: usize = 0x4000;
pub(crate) const MS_PRIVATE: usize = 0x4_0000;
pub(crate) const MNT_DETACH: usize = 2;
pub(crate) const MOUNT_RDONLY: u64 = 1;
pub(crate) const MOUNT_NOSUID: u64 = 2;
pub(crate) const MOUNT_NODEV: u64 = 4;
pub(crate) const OPEN_TREE_CLONE: usize = 1;
pub(crate) const MOVE_MOUNT_BOTH_EMPTY: usize = 0x44;

pub(crate) const IN_MOVED_TO: u32 = 0x80;
pub(crate) const IN_CREATE: u32 = 0x100;
pub(crate) const IN_Q_OVERFLOW: u32 = 0x4000;
pub(crate) const IN_IGNORED: u32 = 0x8000;
pub(crate) const IN_ONLYDIR: u32 = 0x100_0000;
pub(crate) const IN_ISDIR: u32 = 0x4000_0000;
/// `IN_MODIFY`, `IN_ATTRIB`, both halves of a move, `IN_CREATE` and `IN_DELETE`.
pub(crate) const IN_CHANGES: u32 = 0x3C6;

pub(crate) const POLLIN: i16 = 1;
pub(crate) const EPOLL_CTL_ADD: usize = 1;
pub(crate) const EPOLL_CTL_DEL: usize = 2;
pub(crate) const AF_UNIX: usize = 1;
pub(crate) const AF_INET: usize = 2;
pub(crate) const AF_NETLINK: usize = 16;
pub(crate) const NETLINK_SOCK_DIAG: usize = 4;
pub(crate) const SOCK_STREAM: usize = 1;
pub(crate) const SOCK_DGRAM: usize = 2;
pub(crate) const SOCK_SEQPACKET: usize = 5;
pub(crate) const SHUT_RD: usize = 0;
pub(crate) const MSG_CTRUNC: c_int = 0x8;
pub(crate) const MSG_TRUNC: c_int = 0x20;
pub(crate) const MSG_NOSIGNAL: usize = 0x4000;
pub(crate) const MSG_CMSG_CLOEXEC: usize = 0x4000_0000;
pub(crate) const SIOCSIFFLAGS: usize = 0x8914;
pub(crate) const IFF_UP: u16 = 1;
pub(crate) const FS_IOC_GETFLAGS: usize = 0x8008_6601;
pub(crate) const TIOCSCTTY: usize = 0x540E;

pub(crate) const SECCOMP_SET_MODE_FILTER: usize = 1;
pub(crate) const SECCOMP_NEW_LISTENER: usize = 1 << 3;
pub(crate) const SECCOMP_WAIT_KILLABLE: usize = 1 << 5;

pub(crate) const LANDLOCK_RULE_PATH_BENEATH: usize = 1;
pub(crate) const LANDLOCK_RESTRICT_SELF_TSYNC: usize = 1 << 3;

/// `struct landlock_path_beneath_attr`.
#[repr(C, packed)]
pub(crate) struct PathBeneath {
    pub(crate) rights: u64,
    pub(crate) path: c_int,
}

/// `struct iovec`.
#[repr(C)]
pub(crate) struct IoVector {
    pub(crate) base: usize,
    pub(crate) length: usize,
}

/// `struct msghdr`.
#[repr(C)]
pub(crate) struct MessageHeader {
    name: usize,
    name_length: u32,
    vectors: usize,
    vector_count: usize,
    control: usize,
    control_length: usize,
    pub(crate) flags: c_int,
}

impl MessageHeader {
    /// For a connected socket, with the addresses of one [`IoVector`] and of a [`RightsMessage`].
    pub(crate) fn new(vector: usize, control: usize, control_length: usize) -> Self {
        Self { name: 0, name_length: 0, vectors: vector, vector_count: 1, control, control_length, flags: 0 }
    }
}

/// `struct cmsghdr` for `SCM_RIGHTS`, with its descriptors.
#[repr(C)]
#[derive(Default)]
pub(crate) struct RightsMessage {
    pub(crate) length: usize,
    level: c_int,
    kind: c_int,
    pub(crate) fds: [c_int; 32],
}

impl RightsMessage {
    const HEADER: usize = core::mem::offset_of!(Self, fds);

    /// With room for the first `count` of `fds`.
    pub(crate) fn holding(count: usize) -> Self {
        const SOL_SOCKET: c_int = 1;
        const SCM_RIGHTS: c_int = 1;
        Self { length: Self::HEADER + size_of::<c_int>() * count, level: SOL_SOCKET, kind: SCM_RIGHTS, fds: [0; 32] }
    }

    pub(crate) fn count(&self) -> usize {
        self.length.saturating_sub(Self::HEADER) / size_of::<c_int>()
    }
}

/// `struct timeval`.
#[repr(C)]
#[derive(Default)]
struct TimeValue {
    seconds: u64,
    microseconds: u64,
}

/// `struct rusage`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct ResourceUsage {
    user_time: TimeValue,
    system_time: TimeValue,
    peak_kibibytes: u64,
    rest: [u64; 13],
}

impl ResourceUsage {
    pub(crate) fn cpu_ns(&self) -> u64 {
        let nanoseconds = |time: &TimeValue| time.seconds * 1_000_000_000 + time.microseconds * 1000;
        nanoseconds(&self.user_time) + nanoseconds(&self.system_time)
    }

    pub(crate) fn peak_memory(&self) -> u64 {
        self.peak_kibibytes * 1024
    }
}

/// `struct timespec`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct TimeSpec {
    pub(crate) seconds: u64,
    pub(crate) nanoseconds: u64,
}

/// `struct sigevent`. With the rest left zero, it asks for a plain signal.
#[repr(C)]
#[derive(Default)]
pub(crate) struct SignalEvent {
    pub(crate) value: usize,
    pub(crate) signal: c_int,
    pub(crate) rest: [c_int; 13],
}

/// `struct __user_cap_header_struct`.
#[repr(C)]
pub(crate) struct CapabilityHeader {
    version: u32,
    pid: c_int,
}

impl CapabilityHeader {
    /// For the calling thread, in the version that takes two [`CapabilitySets`].
    pub(crate) fn for_this_thread() -> Self {
        const VERSION_3: u32 = 0x2008_0522;
        Self { version: VERSION_3, pid: 0 }
    }
}

/// `struct __user_cap_data_struct`. The first of a pair is for capabilities 0 to 31, and the second for the rest.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct CapabilitySets {
    pub(crate) effective: u32,
    pub(crate) permitted: u32,
    pub(crate) inheritable: u32,
}

/// `struct rlimit64`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct ResourceLimit {
    pub(crate) soft: u64,
    pub(crate) hard: u64,
}

/// `struct pollfd`.
#[repr(C)]
pub(crate) struct PollEntry {
    pub(crate) fd: c_int,
    pub(crate) events: i16,
    pub(crate) returned_events: i16,
}

/// `struct open_how`.
#[repr(C)]
pub(crate) struct OpenHow {
    pub(crate) flags: u64,
    pub(crate) mode: u64,
    pub(crate) resolve: u64,
}

/// `struct statfs`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct FileSystemStatus {
    kind: u64,
    pub(crate) block_size: u64,
    pub(crate) blocks: u64,
    pub(crate) free_blocks: u64,
    available_blocks: u64,
    pub(crate) files: u64,
    pub(crate) free_files: u64,
    rest: [u64; 8],
}

/// `struct mount_attr`.
#[repr(C)]
#[derive(Default)]
pub(crate) struct MountAttributes {
    pub(crate) set: u64,
    pub(crate) clear: u64,
    pub(crate) propagation: u64,
    pub(crate) user_namespace: u64,
}

/// `struct ifreq`, with the flags as the member of its union.
#[repr(C, align(8))]
pub(crate) struct InterfaceFlags {
    pub(crate) name: [u8; 16],
    pub(crate) flags: u16,
    pub(crate) rest: [u8; 22],
}

/// `struct landlock_ruleset_attr`: what a ruleset withholds unless a rule grants it.
#[repr(C)]
pub(crate) struct RulesetAttributes {
    pub(crate) file_rights: u64,
    pub(crate) network_rights: u64,
    pub(crate) scopes: u64,
}

/// `struct sock_fprog`.
#[repr(C)]
pub(crate) struct FilterProgram {
    pub(crate) instruction_count: u16,
    pub(crate) instructions: usize,
}
