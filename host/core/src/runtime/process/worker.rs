//! A wrapper's process, and the host's ends of its channel and its logs.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use handler_sandbox::{self as sandbox, Event, Leader, Parent, Sandbox, Tree, Usage, async_fd};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::pipe::PipeFlags;
use tokio::io::Interest;

use super::command;
use super::imports::VariablesRead;
use super::recipe::Commands;
use crate::Start;
use crate::launch::gate::Gate;
use crate::runtime::frame::{self, Decoder, Frame, Tag};

/// It belongs to no tokio runtime, so it can wait for a call from any.
pub(super) struct Worker {
    pub(super) tree: Tree,
    /// A socket, as a write to a closed pipe would raise `SIGPIPE` in the embedding program.
    pub(super) channel: OwnedFd,
    /// Standard output and standard error. Pipes, as `/dev/stderr` cannot be opened on a socket.
    pub(super) logs: [OwnedFd; 2],
    /// A pipe that it writes its stack to when it is asked.
    pub(super) stacks: OwnedFd,
    /// Its standard input, if it is to run a whole command.
    pub(super) input: Option<File>,
    /// What it was forked from, if it was.
    pub(super) parent: Option<Weak<Parent>>,
    pub(super) readiness: Readiness,
    /// Holds what has come of its `ready` frame.
    decoder: Decoder,
    pub(super) state: State,
}

/// How far a process is with the `prepare` frame that it may get before its call.
pub(super) enum Readiness {
    Unprepared,
    /// It will answer in a moment.
    Preparing,
    /// It loads packages, which may take any time.
    Importing,
    Ready(VariablesRead),
}

#[derive(Default)]
pub(super) struct State {
    /// Whether any code can have run in it.
    pub(super) started: bool,
    /// Whether it ended or misbehaved while it waited.
    ended: bool,
    /// Why it never started, if it did not.
    failure: Option<sandbox::Error>,
    /// Whether it has served a call, and so has the source.
    pub(super) loaded: bool,
    /// What it had used at the end of its last call.
    pub(super) used: Usage,
    /// How much of that processor time was not the leader's own.
    pub(super) others_cpu: Duration,
    /// When its supervisor was last told that work begins.
    pub(super) watched: Option<Instant>,
    /// Whether its supervisor knows that it waits between calls.
    pub(super) throttled: bool,
    pub(super) gate: Option<Arc<Gate>>,
}

/// A worker for a call, and how it was come by.
pub(super) struct Taken {
    pub(super) worker: Worker,
    pub(super) start: Start,
}

impl Worker {
    /// Has `parent` fork it, or with none runs the leader's command.
    pub(super) fn spawn(
        sandbox: &Sandbox,
        parent: Option<&Arc<Parent>>,
        commands: &Commands,
    ) -> Result<Self, sandbox::Error> {
        let open = || {
            let log = || {
                let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
                rustix::io::ioctl_fionbio(&ours, true).map(|()| (ours, theirs))
            };
            let channel = rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
            let library = (parent.is_none() && commands.leader_loads_library).then(sandbox::forker_library);
            let input = commands.program.as_ref().map(|_| command::input_file());
            io::Result::Ok((input.transpose()?, channel, log()?, log()?, log()?, library.transpose()?))
        };
        let (input, channel, stdout, stderr, stacks, library) =
            open().map_err(|why| sandbox::Error::supervisor("open the call's pipes", why))?;
        // An input, which a wrapper leaves empty, two logs, the channel for requests and again for answers, and the pipe for stacks.
        let given = [&stdout.1, &stderr.1, &channel.1, &channel.1, &stacks.1].map(AsFd::as_fd);
        let slots = Vec::from_iter(
            [input.as_ref().map(AsFd::as_fd)].into_iter().chain(given.into_iter().chain(library).map(Some)),
        );
        let leader = parent.map_or(Leader::Exec(&commands.leader), |parent| Leader::Fork(parent));
        Ok(Self {
            tree: sandbox.spawn(leader, &slots)?,
            channel: channel.0,
            logs: [stdout.0, stderr.0],
            stacks: stacks.0,
            input,
            parent: parent.map(Arc::downgrade),
            readiness: Readiness::Unprepared,
            decoder: Decoder::new(0),
            state: State::default(),
        })
    }

    /// Sends the `prepare` frame, which an empty socket takes whole.
    pub(super) fn prepare(&mut self, payload: &str, readiness: Readiness) {
        let frame = frame::header("prepare", payload.as_bytes()) + payload;
        let sent = rustix::net::send(&self.channel, frame.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        // If the process has gone, its tree's event says why.
        self.state.ended |= sent.is_ok_and(|count| count < frame.len()) || sent == Err(rustix::io::Errno::AGAIN);
        self.readiness = readiness;
    }

    fn owes_answer(&self) -> bool {
        matches!(self.readiness, Readiness::Preparing | Readiness::Importing)
    }

    /// Takes in its news, and says whether nothing has gone wrong with it while it waited.
    pub(super) fn is_alive(&mut self) -> bool {
        if self.owes_answer() {
            self.read_answer();
        }
        while !self.state.ended {
            match self.tree.try_event() {
                None => return true,
                Some(Event::Started) => self.state.started = true,
                Some(Event::Failed(error)) => (self.state.ended, self.state.failure) = (true, Some(error)),
                Some(_) => self.state.ended = true,
            }
        }
        false
    }

    fn read_answer(&mut self) {
        let mut buffer = [0; 4096];
        while self.owes_answer() && !self.state.ended {
            let Ok((length @ 1.., _)) = rustix::net::recv(&self.channel, &mut buffer, RecvFlags::DONTWAIT) else {
                return;
            };
            let mut bytes = &buffer[..length];
            let variables = match self.decoder.feed(&mut bytes) {
                Ok(None) => continue,
                Ok(Some(Frame { tag: Tag::Ready, payload })) if bytes.is_empty() => {
                    serde_json::from_slice(&payload).ok()
                }
                Ok(Some(_)) | Err(_) => None,
            };
            if matches!(self.readiness, Readiness::Importing) && !self.tree.lift_time_limit() {
                self.state.ended = true;
            }
            match variables {
                Some(variables) => self.readiness = Readiness::Ready(variables),
                None => self.state.ended = true,
            }
        }
    }

    /// Waits for its answer to `prepare`, if it owes one. Gives false if it ends first, or takes `patience` to answer.
    pub(super) async fn wait_until_ready(&mut self, patience: Duration) -> Result<bool, sandbox::Error> {
        self.tree.answered().await?;
        let mut deadline = None;
        while self.owes_answer() {
            if !self.is_alive() {
                return self.state.failure.take().map_or(Ok(false), Err);
            }
            if self.state.started {
                deadline.get_or_insert_with(|| tokio::time::Instant::now() + patience);
            }
            if !self.owes_answer() {
                break;
            }
            let news = self.news();
            let news = match deadline {
                Some(deadline) => tokio::time::timeout_at(deadline, news).await,
                None => Ok(news.await),
            };
            let Ok(news) = news else { return Ok(false) };
            news.map_err(|why| sandbox::Error::supervisor("wait for the call's process", why))?;
        }
        Ok(true)
    }

    /// Resolves when the process has written, or its supervisor has an event.
    async fn news(&self) -> io::Result<()> {
        let channel = async_fd(self.channel.as_fd(), Interest::READABLE)?;
        let events = async_fd(self.tree.as_fd(), Interest::READABLE)?;
        let written = async {
            // Once the channel has closed it is always readable, and only the supervisor has more to say.
            if channel.readable().await?.ready().is_read_closed() {
                std::future::pending::<()>().await;
            }
            Ok(())
        };
        tokio::select! {
            written = written => written,
            event = events.readable() => event.map(drop),
        }
    }
}
