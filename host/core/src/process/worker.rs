//! A wrapper's process, and the host's ends of its channel and its logs.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use handler_sandbox::{self as sandbox, Event, Leader, Sandbox, Tree, Usage};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::pipe::PipeFlags;

use super::gate::Gate;

/// An empty input, two logs, and the channel twice: for requests and for answers.
pub(super) const SLOTS: usize = 5;

/// It belongs to no tokio runtime, so it can wait for a call from any.
pub(super) struct Worker {
    pub(super) tree: Tree,
    /// A socket, as a write to a closed pipe would raise `SIGPIPE` in the embedding program.
    pub(super) channel: OwnedFd,
    /// Standard output and standard error. Pipes, as `/dev/stderr` cannot be opened on a socket.
    pub(super) logs: [OwnedFd; 2],
    pub(super) state: State,
}

#[derive(Default)]
pub(super) struct State {
    /// Whether any code can have run in it.
    pub(super) started: bool,
    /// Whether it ended while it waited.
    ended: bool,
    /// Whether it has served a call, and so has the source.
    pub(super) loaded: bool,
    /// What it had used at the end of its last call.
    pub(super) used: Usage,
    /// How much of that processor time was not the leader's own.
    pub(super) others_cpu: Duration,
    /// When its supervisor was last told that work begins.
    pub(super) watched: Option<Instant>,
    pub(super) gate: Option<Arc<Gate>>,
}

impl Worker {
    pub(super) fn spawn(sandbox: &Sandbox, leader: Leader) -> Result<Self, sandbox::Error> {
        let open = || {
            let log = || {
                let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
                rustix::io::ioctl_fionbio(&ours, true).map(|()| (ours, theirs))
            };
            let channel = rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            io::Result::Ok((channel, log()?, log()?))
        };
        let (channel, stdout, stderr) =
            open().map_err(|why| sandbox::Error::supervisor("open the call's pipes", why))?;
        let slots: [_; SLOTS] = [None, Some(&stdout.1), Some(&stderr.1), Some(&channel.1), Some(&channel.1)];
        let tree = sandbox.spawn(leader, &slots.map(|slot| slot.map(AsFd::as_fd)))?;
        Ok(Self { tree, channel: channel.0, logs: [stdout.0, stderr.0], state: State::default() })
    }

    /// Whether nothing has gone wrong with it while it waited.
    pub(super) fn is_alive(&mut self) -> bool {
        while !self.state.ended {
            match self.tree.try_event() {
                None => return true,
                Some(Event::Started) => self.state.started = true,
                Some(_) => self.state.ended = true,
            }
        }
        false
    }

    /// Does ahead of time what its call would otherwise wait for.
    pub(super) fn prepare(&mut self) {
        if self.is_alive() {
            self.tree.prepare_to_measure();
        }
    }
}
