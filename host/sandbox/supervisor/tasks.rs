//! The messages between the host and a tree's spawner. Both are built from this file.

use std::ffi::OsString;
use std::path::PathBuf;

use super::protocol::{Command, Wire, wire_enum, wire_struct};

/// The longest [`Record`].
pub(crate) const MAX_RECORD: usize = 16 << 10;

wire_enum! {
    /// What a new process does. All but a program get one descriptor, and exit with 0 or an errno.
    Task {
        /// With `terminal`, its first descriptor becomes its controlling terminal.
        0 Program { command: Command, folder: PathBuf, terminal: bool },
        /// Writes the file's record, and then its contents.
        1 Read { path: PathBuf },
        /// Reads the contents.
        2 Write { path: PathBuf },
        3 Stat { path: PathBuf },
        4 List { path: PathBuf, depth: u64 },
        5 MakeFolder { path: PathBuf },
        6 Rename { from: PathBuf, to: PathBuf },
        7 Remove { path: PathBuf },
        /// Writes the folder's record once it is watching, and then each change.
        8 Watch { path: PathBuf, recursive: bool },
    }
}

wire_enum! {
    /// From the host to the spawner.
    Ask {
        /// Comes with the process's descriptors.
        0 Start { id: u64, task: Task },
        /// For the process and the group that it leads.
        1 Signal { id: u64, signal: u64 },
    }
}

wire_enum! {
    /// From the spawner to the host. The tree's code can forge these.
    News {
        0 Started { id: u64, pid: u64 },
        1 Failed { id: u64, errno: u64 },
        /// With the status as `wait` gives it.
        2 Exited { id: u64, status: u64 },
    }
}

wire_struct! {
    Facts {
        path: PathBuf,
        /// For a link, the mode and the rest are those of its target, if it has one.
        link: Option<PathBuf>,
        mode: u64,
        size: u64,
        owner: (u64, u64),
        /// Seconds and nanoseconds since 1970.
        modified: (u64, u64),
    }
}

wire_enum! {
    /// What a task writes, each after its length in two bytes.
    Record {
        0 File { facts: Facts },
        /// The name is relative to the watched folder, and the mask is inotify's.
        1 Change { name: OsString, mask: u64 },
    }
}
