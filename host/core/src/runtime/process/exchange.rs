//! Writes a call to a worker and drains everything that comes back, all at once, so that no pipe can fill and stall.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::pin;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use handler_sandbox::{Event, Tree, async_fd, unread_by_peer};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::worker::Worker;
use crate::launch::exit::next_event;
use crate::output::limits::too_large;
use crate::output::logs::Logs;
use crate::runtime::frame::{self, Decoder, Frame, Tag};
use crate::runtime::job::Job;
use crate::{Error, LogStream};

const READ_SIZE: usize = 64 << 10;
/// Enough reads to empty the largest pipe that a process can ask for, and few enough that no writer can prolong it.
const LAST_READS: usize = 32;

/// Why the exchange stopped.
pub(super) enum Stop {
    /// The handler's `result` or `error` frame.
    Answered(Frame),
    /// The tree ended or failed.
    Tree(Event),
    /// The call was interrupted, or sent what is no frame.
    Fault(Error),
}

pub(super) struct Exchange<'a> {
    job: &'a Job,
    pub(super) events: Events<'a>,
    pub(super) channel: Channel<'a>,
    logs: [LogPipe<'a>; 2],
    /// The `error` frame of a script, which goes on to exit.
    pub(super) script_error: Option<Frame>,
    /// The payload of the last `imports` frame.
    pub(super) imports: Option<Vec<u8>>,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(worker: &'a Worker, job: &'a Job) -> io::Result<Self> {
        let log = |stream: LogStream| {
            let fd = async_fd(worker.logs[stream as usize].as_fd(), Interest::READABLE)?;
            let is_result = stream == LogStream::Stdout && worker.input.is_some() && !job.request.script;
            io::Result::Ok(LogPipe { fd, stream, logs: &job.logs, result: is_result.then(Vec::new), is_open: true })
        };
        let channel = Channel {
            fd: async_fd(worker.channel.as_fd(), Interest::READABLE | Interest::WRITABLE)?,
            outgoing: VecDeque::new(),
            sent: 0,
            decoder: Decoder::new(job.policy.limits.max_output),
            frames: VecDeque::new(),
            is_open: true,
            announced: 0,
            ends_after_sending: false,
            has_answered: false,
            was_left_unread: false,
        };
        let (events, logs) =
            (Events::new(&worker.tree, worker.state.started)?, [log(LogStream::Stdout)?, log(LogStream::Stderr)?]);
        Ok(Self { job, events, channel, logs, script_error: None, imports: None })
    }

    /// Goes on until the handler answers, the tree ends, or `interrupted` resolves. Never until a pipe closes.
    pub(super) async fn run(&mut self, interrupted: impl Future<Output = Error>) -> Stop {
        let job = self.job;
        let mut interrupted = pin!(interrupted);
        let mut host_function: Option<BoxFuture<String>> = None;
        loop {
            tokio::task::coop::consume_budget().await;
            if let Err(error) = self.check_printed() {
                return Stop::Fault(error);
            }
            let [stdout, stderr] = &mut self.logs;
            let either_log = async {
                tokio::select! { () = stdout.pump() => {}, () = stderr.pump() => {} }
            };
            tokio::select! {
                biased;
                error = &mut interrupted => return Stop::Fault(error),
                // One host function at a time bounds what a handler can make the host hold.
                arrival = self.channel.next(), if host_function.is_none() => match arrival {
                    Ok(Arrival::Header { length }) => {
                        let mut reserving = pin!(job.reserve(length));
                        let reserved = match (&mut reserving).now_or_never() {
                            Some(reserved) => reserved,
                            None => {
                                // What was printed before the result must not wait with it.
                                self.drain_logs();
                                reserving.await
                            }
                        };
                        if let Err(error) = reserved {
                            return Stop::Fault(error);
                        }
                    }
                    Ok(Arrival::Frame(frame)) => match self.sort(frame) {
                        Some(Frame { tag: Tag::Call, payload }) => {
                            host_function = Some(async move { job.functions.answer(&payload).await }.boxed());
                        }
                        Some(frame) => return Stop::Answered(frame),
                        None => {}
                    },
                    Err(error) => return Stop::Fault(error),
                },
                Some(reply) = OptionFuture::from(host_function.as_mut()) => {
                    host_function = None;
                    self.channel.queue("reply", reply.into_bytes());
                }
                event = self.events.next() => match event {
                    Event::Started => {}
                    event => return self.last_words(event),
                },
                () = either_log => {}
            }
        }
    }

    /// Keeps back the frames that end nothing, which for a script is all of them, as only its exit ends it.
    fn sort(&mut self, frame: Frame) -> Option<Frame> {
        match frame.tag {
            Tag::Call => return Some(frame),
            Tag::Result | Tag::Error if !self.job.request.script => return Some(frame),
            Tag::Result => self.script_error = None,
            Tag::Error => self.script_error = Some(frame),
            Tag::Imports => self.imports = Some(frame.payload),
            Tag::Warnings => frame::warnings(&frame.payload, &self.job.logs),
            Tag::Ready => {}
        }
        None
    }

    /// A process that exits may have answered just before.
    fn last_words(&mut self, event: Event) -> Stop {
        if !matches!(event, Event::Ended(handler_sandbox::End::Exited(_), _)) {
            return Stop::Tree(event);
        }
        let fault =
            std::iter::from_fn(|| Some(self.channel.read())).find(|read| *read != Ok(true)).and_then(Result::err);
        while let Some(frame) = self.channel.frames.pop_front() {
            if let Some(frame) = self.sort(frame).filter(|frame| frame.tag != Tag::Call) {
                self.events.put_back(event);
                return Stop::Answered(frame);
            }
        }
        let Some(error) = fault else { return Stop::Tree(event) };
        self.events.put_back(event);
        Stop::Fault(error)
    }

    /// Takes in what the logs hold now.
    pub(super) fn drain_logs(&mut self) {
        for LogPipe { fd, stream, logs, result, .. } in &mut self.logs {
            let _ = (0..LAST_READS).all(|_| read_log(*fd.get_ref(), *stream, logs, result).unwrap_or(false));
        }
    }

    fn check_printed(&self) -> Result<(), Error> {
        let (length, limit) =
            (self.logs[0].result.as_ref().map_or(0, Vec::len) as u64, self.job.policy.limits.max_output);
        if length > limit { Err(too_large("the start of the result", length, limit)) } else { Ok(()) }
    }

    /// All that a command has printed as its result. Whatever follows is a log. Gives none for other handlers.
    pub(super) fn take_printed(&mut self) -> Option<Result<Vec<u8>, Error>> {
        self.logs[0].result.as_ref()?;
        self.drain_logs();
        let checked = self.check_printed();
        self.logs[0].result.take().map(|printed| checked.map(|()| printed))
    }
}

/// A tree's events.
pub(super) struct Events<'a> {
    fd: AsyncFd<BorrowedFd<'a>>,
    tree: &'a Tree,
    held: Option<Event>,
    /// Whether any code can have run in the tree.
    pub(super) started: bool,
}

impl<'a> Events<'a> {
    pub(super) fn new(tree: &'a Tree, started: bool) -> io::Result<Self> {
        Ok(Self { fd: async_fd(tree.as_fd(), Interest::READABLE)?, tree, held: None, started })
    }

    pub(super) fn now(&mut self) -> Option<Event> {
        let event = self.held.take().or_else(|| self.tree.try_event());
        self.started |= matches!(event, Some(Event::Started));
        event
    }

    pub(super) async fn next(&mut self) -> Event {
        let event = match self.held.take() {
            Some(event) => event,
            None => next_event(&self.fd, self.tree).await,
        };
        self.started |= matches!(event, Event::Started);
        event
    }

    pub(super) fn put_back(&mut self, event: Event) {
        self.held = Some(event);
    }
}

/// The frames to and from the wrapper.
pub(super) struct Channel<'a> {
    fd: AsyncFd<BorrowedFd<'a>>,
    outgoing: VecDeque<Cow<'a, [u8]>>,
    /// How much of the first outgoing piece is already sent.
    sent: usize,
    pub(super) decoder: Decoder,
    frames: VecDeque<Frame>,
    is_open: bool,
    /// The longest frame whose header has been passed on.
    announced: u64,
    ends_after_sending: bool,
    /// Whether the wrapper has sent anything.
    has_answered: bool,
    /// Whether the wrapper went before it had read all that was for it.
    was_left_unread: bool,
}

enum Arrival {
    /// A frame has begun that is longer than any before. The rest of it is still the sender's to hold.
    Header {
        length: u64,
    },
    Frame(Frame),
}

impl<'a> Channel<'a> {
    pub(super) fn queue(&mut self, tag: &str, payload: impl Into<Cow<'a, [u8]>>) {
        let payload = payload.into();
        self.outgoing.extend([frame::header(tag, &payload).into_bytes().into(), payload]);
    }

    /// Queues bytes that are no frame, and then the end of the stream.
    pub(super) fn queue_last(&mut self, bytes: Vec<u8>) {
        self.outgoing.push_back(bytes.into());
        self.ends_after_sending = true;
    }

    /// Ends the stream of requests.
    pub(super) fn hang_up(&self) {
        let _ = rustix::net::shutdown(self.fd.get_ref(), rustix::net::Shutdown::Write);
    }

    /// Sends what the socket takes now, and says whether that was all.
    pub(super) fn flush(&mut self) -> bool {
        while !self.outgoing.is_empty() {
            let mut pieces: Vec<_> = self.outgoing.iter().map(|piece| IoSlice::new(piece)).collect();
            pieces[0].advance(self.sent);
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::sendmsg(self.fd.get_ref(), &pieces, &mut SendAncillaryBuffer::default(), flags) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN) => return false,
                // The process has gone, and the tree's end will say why.
                Err(_) => {
                    self.outgoing.clear();
                    self.was_left_unread = true;
                }
            }
            while let Some(piece) = self.outgoing.pop_front_if(|piece| piece.len() <= self.sent) {
                self.sent -= piece.len();
            }
        }
        if std::mem::take(&mut self.ends_after_sending) {
            self.hang_up();
        }
        true
    }

    /// Whether the wrapper may have read the whole request, before which it runs none of the call's code.
    pub(super) fn may_have_started(&self, is_dead: bool) -> bool {
        let socket = *self.fd.get_ref();
        // Closing a socket that holds unread bytes resets its peer, and only then discards them.
        let is_reset = || rustix::net::sockopt::socket_error(socket) == Ok(Err(Errno::CONNRESET));
        let never_read = || is_dead && (unread_by_peer(socket).is_ok_and(|bytes| bytes > 0) || is_reset());
        self.has_answered || (self.outgoing.is_empty() && !self.was_left_unread && !never_read())
    }

    /// Reads once, and says whether there may be more.
    fn read(&mut self) -> Result<bool, Error> {
        let mut buffer = [MaybeUninit::uninit(); READ_SIZE];
        let mut bytes: &[u8] = match rustix::net::recv(self.fd.get_ref(), &mut buffer, RecvFlags::DONTWAIT) {
            Ok(((bytes, _), _)) => bytes,
            Err(Errno::AGAIN) => return Ok(false),
            // The process left a request unread. What it wrote before that is still there.
            Err(Errno::CONNRESET) => {
                self.was_left_unread = true;
                return Ok(true);
            }
            Err(_) => &[],
        };
        self.is_open = !bytes.is_empty();
        self.has_answered |= self.is_open;
        while let Some(frame) = self.decoder.feed(&mut bytes)? {
            self.frames.push_back(frame);
        }
        Ok(self.is_open)
    }

    /// Sends all that is queued, then gives what comes next. If the stream ends, it waits for ever.
    async fn next(&mut self) -> Result<Arrival, Error> {
        let broken = |why| Error::internal(format!("cannot wait for the call: {why}"));
        // Readiness is cleared before each attempt, and attempts go on until one would block.
        while !self.flush() {
            self.fd.writable().await.map_err(broken)?.clear_ready();
        }
        loop {
            if let Some(frame) = self.frames.pop_front() {
                return Ok(Arrival::Frame(frame));
            }
            if self.decoder.open_length() > self.announced {
                self.announced = self.decoder.open_length();
                return Ok(Arrival::Header { length: self.announced });
            }
            if !self.is_open {
                return std::future::pending().await;
            }
            if !self.read()? && self.is_open {
                self.fd.readable().await.map_err(broken)?.clear_ready();
            }
        }
    }
}

struct LogPipe<'a> {
    fd: AsyncFd<BorrowedFd<'a>>,
    stream: LogStream,
    logs: &'a Logs,
    /// What has come, if that is a command's result and no log.
    result: Option<Vec<u8>>,
    is_open: bool,
}

impl LogPipe<'_> {
    /// Moves one piece to the call's logs. If the pipe has closed, it waits for ever.
    async fn pump(&mut self) {
        self.logs.room().await;
        let read = |fd: &BorrowedFd| read_log(*fd, self.stream, self.logs, &mut self.result);
        self.is_open = self.is_open && self.fd.async_io(Interest::READABLE, read).await.unwrap_or(false);
        if !self.is_open {
            std::future::pending().await
        }
    }
}

/// Reads once, and says whether the pipe is still open.
fn read_log(pipe: BorrowedFd, stream: LogStream, logs: &Logs, result: &mut Option<Vec<u8>>) -> io::Result<bool> {
    let mut buffer = [MaybeUninit::uninit(); READ_SIZE];
    let (bytes, _) = rustix::io::read(pipe, &mut buffer)?;
    match result {
        Some(result) => result.extend_from_slice(bytes),
        None => logs.write(stream, bytes),
    }
    Ok(!bytes.is_empty())
}
