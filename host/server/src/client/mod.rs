//! The connection of a client library: many calls at once over one socket, with their logs and host functions.

mod cells;
mod frames;
mod functions;
mod routes;
mod runs;
pub(crate) mod upgrade;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use handler_host::{Error, ErrorKind, Outcome};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader, ReadHalf};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::frames::{Header, Sender, encode};
use self::functions::reply_number;
use crate::api::malformed;
use crate::budget::Share;
use crate::guard::{time_for_more, too_large};
use crate::hints::for_operator;
use crate::reply::{status, weight};
use crate::sidecar::sized;
use crate::{Sidecar, Stream};

const PROTOCOL: u32 = 1;
/// The protocol's name in logs and metrics.
const API: &str = "client";
/// Keeps proxies from closing a quiet connection, and lets each side notice that the other has gone.
const PING_EVERY: Duration = Duration::from_secs(15);
/// The queue bounds calls, but not the refusals that wait for a client which does not read them.
const MAX_IN_FLIGHT: usize = 8192;
/// How much of a connection's work gets the allowance for small bodies that an HTTP connection's one request does.
const UNCOUNTED_WORK: usize = 4;

/// Who is at the other end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Peer {
    /// The program that started this host. It may name its own files, and may pause for as long as it likes.
    Parent,
    /// Somebody who has shown the token.
    Remote,
}

type Reader = BufReader<ReadHalf<Stream>>;

struct Connection {
    /// As it was at the start. Each piece of work takes the current one.
    sidecar: Arc<Sidecar>,
    peer: Peer,
    sender: Sender,
    in_flight: Mutex<HashMap<u64, Work>>,
    cell_order: cells::Order,
    tasks: TaskTracker,
}

/// A call, a cell or a request that has not been answered yet.
struct Work {
    cancel: CancellationToken,
    share: Arc<Share>,
    /// Where the replies go that host functions wait for, by their numbers.
    replies: HashMap<Option<u64>, oneshot::Sender<Result<Payload, Error>>>,
}

/// What the first frame of a piece of work asks for.
enum Job {
    Run(Payload),
    Cell(Box<cells::Queued>, Arc<Share>),
    Route(Payload),
}

/// A frame's JSON, with its share of the budget.
struct Payload {
    bytes: Vec<u8>,
    share: Arc<Share>,
}

/// Serves until the client leaves, which cancels all of its work, or until a drain has let that work finish.
pub(crate) async fn serve(stream: Stream, sidecar: Arc<Sidecar>, peer: Peer) {
    let (reader, writer) = tokio::io::split(stream);
    let patience = if peer == Peer::Parent { Duration::MAX } else { sidecar.options.client_timeout };
    let (sender, tasks) = (Sender::new(writer, patience), TaskTracker::new());
    let (in_flight, cell_order) = (Mutex::default(), cells::Order::default());
    let connection = Arc::new(Connection { sidecar, peer, sender, in_flight, cell_order, tasks });
    let _ends_all_work = connection.sender.broken.drop_guard_ref();
    let max_length = connection.sidecar.options.max_body;
    let hello = json!({"protocol": PROTOCOL, "version": env!("CARGO_PKG_VERSION"), "max_length": max_length});
    connection.sender.send_json("hello", 0, &hello).await;
    let mut reader = BufReader::with_capacity(64 << 10, reader);
    tokio::select! {
        () = connection.listen(&mut reader) => return,
        () = connection.drain() => {}
        () = connection.ping(), if peer == Peer::Remote => return,
        () = connection.sender.broken.cancelled() => return,
    }
    // Closing would answer a late frame with a reset, and the client would lose the outcomes that it has yet to read.
    connection.sender.end().await;
    let _ = timeout(patience, tokio::io::copy_buf(&mut reader, &mut tokio::io::sink())).await;
}

impl Connection {
    fn in_flight(&self) -> MutexGuard<'_, HashMap<u64, Work>> {
        self.in_flight.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn listen(self: &Arc<Self>, reader: &mut Reader) {
        let reading = async {
            while let Some(header) = Header::read(reader).await? {
                let payload = self.read(reader, &header).await?;
                self.receive(header, payload).await?;
            }
            io::Result::Ok(())
        };
        if let Err(why) = reading.await {
            self.sender.send_json("error", 0, &malformed(why)).await;
        }
    }

    /// A reply is counted with its call, but for those of a cell, of which many may be held at once.
    fn share_for(&self, Header { tag, id, .. }: &Header) -> Arc<Share> {
        let (in_flight, budget) = (self.in_flight(), &self.sidecar.admitted_bodies);
        match in_flight.get(id) {
            Some(_) if reply_number(tag).flatten().is_some() => budget.empty_share(),
            Some(work) => work.share.clone(),
            None if in_flight.len() < UNCOUNTED_WORK => budget.empty_share(),
            None => budget.fully_counted_share(),
        }
    }

    /// A payload that does not fit is passed over, so that only its own work fails.
    async fn read(&self, reader: &mut Reader, header: &Header) -> io::Result<Result<Payload, Error>> {
        let (limit, length, share) = (self.sidecar.options.max_body, header.length, self.share_for(header));
        let room = if length > limit { Err(too_large(limit)) } else { share.cover(length) };
        let mut bytes = room.map(|()| Vec::with_capacity(length as usize));
        let (mut arrived, started) = (0, Instant::now());
        while arrived < length {
            let patience = match self.peer {
                Peer::Parent => Duration::MAX,
                Peer::Remote => time_for_more(&self.sidecar, arrived, started),
            };
            let late = |_| io::Error::new(io::ErrorKind::TimedOut, "a frame arrived too slowly");
            let piece = timeout(patience, reader.fill_buf()).await.map_err(late)??;
            let count = (piece.len() as u64).min(length - arrived) as usize;
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if let Ok(bytes) = &mut bytes {
                bytes.extend_from_slice(&piece[..count]);
            }
            reader.consume(count);
            arrived += count as u64;
        }
        Ok(bytes.map(|bytes| Payload { bytes, share }))
    }

    async fn receive(self: &Arc<Self>, header: Header, payload: Result<Payload, Error>) -> io::Result<()> {
        let Header { tag, id, .. } = header;
        // It may cross the outcome on its way, and then finds nothing.
        if tag == "cancel" {
            self.in_flight().get(&id).inspect(|work| work.cancel.cancel());
            return Ok(());
        }
        if let Some(number) = reply_number(&tag) {
            return self.take_reply(id, number, payload);
        }
        if id == 0 || self.in_flight().contains_key(&id) {
            return Err(io::Error::other(format!("the id {id} is in use")));
        }
        if let Err(error) = self.start(&tag, id, payload).await {
            self.finish(id, self.refusal(error, None)).await;
        }
        Ok(())
    }

    fn admit(&self, tag: &str) -> Result<(), Error> {
        if !matches!(tag, "run" | "cell" | "request") {
            let version = env!("CARGO_PKG_VERSION");
            Err(malformed(format!("this host, version {version}, does not know the frame {tag:?}")))
        } else if self.sidecar.draining.is_cancelled() {
            let mut error = Error::new(ErrorKind::Unavailable, "the server is stopping");
            error.retryable = true;
            Err(error)
        } else if self.in_flight().len() >= MAX_IN_FLIGHT {
            Err(Error::new(ErrorKind::Overloaded, format!("a connection may have {MAX_IN_FLIGHT} calls in flight")))
        } else {
            Ok(())
        }
    }

    async fn start(self: &Arc<Self>, tag: &str, id: u64, payload: Result<Payload, Error>) -> Result<(), Error> {
        let payload = self.admit(tag).and(payload)?;
        let share = payload.share.clone();
        let job = match tag {
            "run" => Job::Run(payload),
            "cell" => Job::Cell(Box::new(self.queue_cell(payload.bytes).await?), payload.share),
            _ => Job::Route(payload),
        };
        let (connection, cancel) = (self.clone(), CancellationToken::new());
        self.in_flight().insert(id, Work { cancel: cancel.clone(), share, replies: HashMap::new() });
        self.tasks.spawn(async move {
            let work = async {
                match job {
                    Job::Run(payload) => connection.run(id, payload, &cancel).await,
                    Job::Cell(queued, share) => connection.cell(id, *queued, share, &cancel).await,
                    Job::Route(payload) => connection.route(id, payload, &cancel).await,
                }
            };
            connection.sender.broken.run_until_cancelled(work).await;
        });
        Ok(())
    }

    fn refusal(&self, mut error: Error, call_id: Option<String>) -> Outcome {
        error.word_hint(for_operator);
        let status = status(&error);
        let mut outcome = Outcome::refused(error, self.sidecar.host.policy().runtime);
        outcome.id = call_id.unwrap_or(outcome.id);
        self.sidecar.record_refusal(API, status, Some(&outcome.id));
        outcome
    }

    async fn finish(&self, id: u64, outcome: Outcome) {
        let payload = sized(weight(&outcome), move || encode(&outcome)).await;
        self.send_last("outcome", id, &payload).await;
    }

    async fn send_last(&self, tag: &str, id: u64, payload: &[u8]) {
        self.sender.send(tag, id, payload).await;
        self.in_flight().remove(&id);
    }

    async fn drain(&self) {
        self.sidecar.revoked.run_until_cancelled(self.sidecar.draining.cancelled()).await;
        self.sender.send("draining", 0, b"").await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn ping(&self) {
        loop {
            sleep(PING_EVERY).await;
            self.sender.send("ping", 0, b"").await;
        }
    }
}
