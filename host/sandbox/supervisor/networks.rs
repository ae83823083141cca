//! Network namespaces. Making and destroying one costs as much as the rest of a call, and most calls never use theirs,
//! so one in which no packet has moved and no socket is left goes on to a later tree.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::status::field;
use crate::sys;

/// A queue of unused namespaces, which all of a keeper's watchers share.
pub(crate) struct Networks {
    front: OwnedFd,
    back: OwnedFd,
}

impl Networks {
    pub(crate) fn new() -> io::Result<Self> {
        sys::socket_pair(sys::O_NONBLOCK).map(|(front, back)| Self { front, back })
    }

    /// Moves this process into a network that has only a loopback, and that no other process is in.
    pub(crate) fn enter(&self) -> io::Result<()> {
        match sys::receive(self.front.as_fd(), 1).and_then(|(_, fds)| fds.into_iter().next()) {
            Some(unused) => sys::join_namespace(unused.as_fd()),
            None => sys::unshare(sys::NEW_NETWORK).and_then(|()| sys::raise_loopback()),
        }
    }

    /// Passes this process's network on if it was never used. Call it only once the whole tree is dead.
    pub(crate) fn leave(&self) {
        let read = |name| fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default();
        let is_unused = field(&read("dev"), "lo:") == Some(0) && field(&read("sockstat"), "sockets: used") == Some(0);
        if is_unused && let Ok(network) = File::open("/proc/self/ns/net") {
            let _ = sys::send(self.back.as_fd(), b"n", &[network.as_fd()]);
        }
    }
}
