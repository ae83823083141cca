//! The supervisor: a small program that the host embeds and starts once for each sandbox.
//!
//! It runs as three kinds of process. The janitor outlives the rest and cleans up. Its child, the keeper, owns what
//! the sandbox's trees share. The keeper forks watchers, each of which looks after one tree at a time. Each learns
//! of the host's end from the end of a socket. It is built with `rustc` alone, so it uses no crate.
//!
//! The library also has it as a module, for `act_as_supervisor`. Its files therefore reach each other through `super`.

#[allow(unreachable_pub, reason = "the library exports these")]
mod abandoned;
mod cell;
mod cpu;
mod descriptors;
mod eviction;
mod files;
mod folders;
mod forked;
#[allow(dead_code, reason = "the forker uses the rest")]
mod forking;
mod idle;
mod janitor;
mod keeper;
mod landlock;
mod launch;
mod members;
mod mounts;
mod namespaces;
#[allow(dead_code, reason = "the forker uses the rest")]
mod numbers;
mod protocol;
mod roots;
mod scratch;
mod socket_maker;
mod sockets;
mod space;
mod spawner;
mod status;
pub(crate) mod sys;
mod tasks;
mod throttle;
mod tree;
mod usage;
mod watcher;

use std::fmt::Display;
use std::io;
use std::os::fd::BorrowedFd;

use protocol::{Event, Stage};

/// A step of the set-up that failed.
pub(crate) struct Failure {
    stage: Stage,
    message: String,
}

impl Failure {
    /// Tells the host.
    fn send(self, socket: BorrowedFd) {
        let _ = sys::send(socket, &protocol::encode(&Event::Failed { stage: self.stage, message: self.message }), &[]);
    }

    /// Tells the host, and ends this process.
    fn report(self, socket: BorrowedFd) -> ! {
        self.send(socket);
        sys::exit(125)
    }
}

trait Step<T> {
    /// Names the step that this result came from.
    fn step(self, stage: Stage, doing: impl Display) -> Result<T, Failure>;
}

impl<T> Step<T> for io::Result<T> {
    fn step(self, stage: Stage, doing: impl Display) -> Result<T, Failure> {
        self.map_err(|why| Failure { stage: stage.blamed_for(&why), message: format!("cannot {doing}: {why}") })
    }
}

pub(crate) fn main() -> ! {
    janitor::run()
}
