//! The messages between the host and the supervisor. Both are built from this file.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

/// The folder, within a sandbox's home, of its read-only support files.
pub(crate) const SUPPORT: &str = "support";
/// The folders of each tree's scratch space: its working directory, `HOME` and `TMPDIR`.
pub(crate) const SCRATCH_FOLDERS: [&str; 3] = ["work", "home", "tmp"];
/// The longest order to a watcher.
pub(crate) const MAX_ORDER: usize = 32 << 10;
/// How long a watcher waits before it first measures a whole tree, and at least between later samples.
pub(crate) const BUSY_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

pub(crate) fn encode(message: &impl Wire) -> Vec<u8> {
    let mut out = Vec::new();
    message.put(&mut out);
    out
}

pub(crate) fn decode<T: Wire>(mut bytes: &[u8]) -> Option<T> {
    T::take(&mut bytes)
}

impl Wire for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self.to_le_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?))
    }
}

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(*bytes.split_off_first()? != 0)
    }
}

impl Wire for OsString {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        out.extend(self.as_bytes());
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let length = usize::try_from(u64::take(bytes)?).ok()?;
        Some(Self::from_vec(bytes.split_off(..length)?.to_vec()))
    }
}

impl Wire for PathBuf {
    fn put(&self, out: &mut Vec<u8>) {
        self.as_os_str().to_owned().put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        OsString::take(bytes).map(Self::from)
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        OsString::from(self).put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        OsString::take(bytes)?.into_string().ok()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        if bool::take(bytes)? { T::take(bytes).map(Some) } else { Some(None) }
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        for item in self {
            item.put(out);
        }
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..u64::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::take(bytes)?, B::take(bytes)?))
    }
}

macro_rules! wire_struct {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $kind:ty,)+ }) => {
        $(#[$meta])*
        pub(crate) struct $name { $($(#[$doc])* pub(crate) $field: $kind,)+ }

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)+
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(bytes)?,)+ })
            }
        }
    };
}

macro_rules! wire_enum {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$doc:meta])* $tag:literal $variant:ident $({ $($field:ident: $kind:ty),+ })?,)+
    }) => {
        $(#[$meta])*
        pub(crate) enum $name { $($(#[$doc])* $variant $({ $($field: $kind),+ })?,)+ }

        impl Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),+ })? => {
                        out.push($tag);
                        $($($field.put(out);)+)?
                    })+
                }
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                match bytes.split_off_first()? {
                    $($tag => Some(Self::$variant $({ $($field: Wire::take(bytes)?),+ })?),)+
                    _ => None,
                }
            }
        }
    };
}

pub(crate) use {wire_enum, wire_struct};

wire_enum! {
    /// What a tree may do beneath a path.
    #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    Access {
        0 Write,
        1 Device,
        2 Read,
        /// Covered with an empty mount. Only for namespaces.
        3 Hidden,
    }
}

wire_struct! {
    /// A sandbox. It comes first, on a socket of its own, with the broker's socket if there is a broker.
    Setup {
        namespaces: bool,
        private_network: bool,
        /// 0 for no Landlock.
        landlock_abi: u64,
        /// The seccomp program; none when nothing is confined.
        filter: Option<OsString>,
        /// The folder to create for this sandbox, within the scratch root.
        home: PathBuf,
        support_files: Vec<(PathBuf, OsString)>,
        /// Paths without links, each after its ancestors.
        paths: Vec<(PathBuf, Access)>,
        /// The folders beneath which a forked tree may be granted more once its call comes. Each after its ancestors.
        roots: Vec<(PathBuf, Access)>,
        /// The links that lead to those paths and roots, and their targets.
        links: Vec<(PathBuf, PathBuf)>,
        workspace: Option<PathBuf>,
        max_file_size: Option<u64>,
        /// Whether trees get terminals: a controlling one, and new ones of their own.
        terminal: bool,
        /// Whether the broker must be told which process is the root of each tree.
        announces_roots: bool,
        /// Whether the broker needs a process that makes sockets in the trees' networks.
        makes_sockets: bool,
        /// Further paths at which each tree finds folders of its scratch space, by their names there.
        aliases: Vec<(PathBuf, PathBuf)>,
    }
}

wire_struct! {
    Command {
        argv: Vec<OsString>,
        env: Vec<(OsString, OsString)>,
    }
}

wire_enum! {
    /// Where a tree's first process comes from.
    Origin {
        0 Program { command: Command },
        /// A program that goes on to fork the leaders of other trees.
        1 Parent { command: Command },
        2 Fork,
        /// A spawner, whose socket is the last slot, and the program if there is one. Otherwise the spawner leads.
        3 Spawner { command: Option<Command> },
    }
}

wire_struct! {
    /// From the host to the keeper: start a tree.
    ///
    /// It comes with the tree's socket and the timer that ends it. For a fork, the parent's socket and a socket pair
    /// for reports follow. Last is a descriptor for each slot that is true; the others get `/dev/null`.
    Request {
        name: PathBuf,
        origin: Origin,
        slots: Vec<bool>,
    }
}

wire_struct! {
    /// A file or folder beneath one of the sandbox's roots, for one tree.
    LateGrant {
        root: u64,
        /// Relative to the root, without links.
        path: PathBuf,
        access: Access,
        /// The device and inode that the host checked.
        identity: (u64, u64),
    }
}

wire_struct! {
    #[derive(Clone, Copy)]
    Caps {
        memory: u64,
        tasks: u64,
        scratch: u64,
    }
}

wire_enum! {
    /// From the host to a watcher. Closing the socket kills the tree and removes its scratch space.
    Order {
        0 Watch { caps: Caps },
        /// Answers with `Measured`.
        1 Measure,
        2 Kill,
        3 Terminate,
        /// Answers with `Granted`, or fails. Each grant comes after its ancestors.
        4 Grant { grants: Vec<LateGrant> },
        /// The tree's leader, a parent, has loaded. What it forks from now on belongs to other trees.
        5 Loaded,
        /// The host writes into the scratch space, and may still do so after the tree has died.
        6 ShareScratch,
        /// As `Terminate`, but with no `SIGHUP`, and the tree lasts for as long as any member does.
        7 Dismiss,
        8 AskForStack,
        /// From now on the tree is idle whenever it has no time limit, and then gets little processor time.
        9 Reusable,
        /// A call begins, and may take this much processor time for as long as the tree has a time limit.
        10 LimitCpu { ns: u64 },
        /// From now on, passing the memory limit kills the largest members but the leader, if that is enough.
        11 Evict,
    }
}

wire_struct! {
    #[derive(Debug, Clone, Copy, Default)]
    Measures {
        cpu_ns: u64,
        peak_memory: u64,
    }
}

wire_enum! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    Stage {
        0 Scratch,
        1 Namespaces,
        2 Grant,
        3 Confine,
        4 Program,
        /// The parent did not fork the leader.
        5 Parent,
        6 Supervisor,
        /// Any step, for want of descriptors, disk space, memory or processes.
        7 Exhausted,
    }
}

impl Stage {
    /// The stage to blame when a step of this one fails so.
    pub(crate) fn blamed_for(self, why: &std::io::Error) -> Self {
        // `EAGAIN`, `ENOMEM`, `ENFILE`, `EMFILE` and `ETOOMANYREFS`.
        let is_short = matches!(why.raw_os_error(), Some(11 | 12 | 23 | 24 | 109));
        // `ENOSPC` and `EDQUOT`. For namespaces, the first means that they are turned off.
        let is_disk_full = self == Self::Scratch && matches!(why.raw_os_error(), Some(28 | 122));
        if is_short || is_disk_full { Self::Exhausted } else { self }
    }
}

wire_enum! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    Cause {
        /// With the status as `wait` gives it, unless the leader's parent died first.
        0 Exited { status: Option<u64> },
        1 Killed,
        2 Memory,
        3 Tasks,
        4 Scratch,
        5 Timeout,
        6 Cpu,
    }
}

wire_enum! {
    /// From the supervisor to the host.
    #[derive(Debug)]
    Event {
        /// From the keeper, the sandbox can start trees. From a watcher, the leader is about to run.
        /// A watcher adds the leader's pidfd, or says it again with that once there is one.
        0 Ready,
        1 Failed { stage: Stage, message: String },
        2 Measured { measures: Measures },
        /// Every process of the tree is dead.
        3 Ended { cause: Cause, measures: Measures },
        4 Granted,
        /// This member is about to be killed for its memory. The tree goes on.
        5 Evicted { pid: u64 },
    }
}
