//! A `cell` frame: one cell in a session, with its output and its host functions.

use std::collections::HashMap;
use std::future::ready;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, PoisonError};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use handler_host::session::{Cell, CellEvent, CellReply, RunningCell};
use handler_host::{Ceiling, Error, ErrorKind, Json, new_id};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, OwnedMutexGuard, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::frames::encode;
use super::functions::{FunctionCall, Question, ask, check_names};
use super::{Connection, Peer};
use crate::api::{malformed, parse_request};
use crate::budget::Share;
use crate::guard::check_still_valid;
use crate::sessions::cells::{CellBody, worded};
use crate::sidecar::sized;

/// Sessions end with this process, and only a client can tell that its earlier cells ran in another.
static INSTANCE: LazyLock<String> = LazyLock::new(new_id);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Frame {
    session: String,
    cell: CellBody,
    #[serde(default)]
    functions: Vec<String>,
    /// Whether output and displays are sent as they come.
    #[serde(default)]
    logs: bool,
}

#[derive(Serialize)]
struct Response {
    status: u16,
    body: CellReply,
    instance: &'static str,
}

type Turn = BoxFuture<'static, OwnedMutexGuard<()>>;

/// Hands a connection's cells to each session in the order of their frames, though each has a task of its own.
#[derive(Default)]
pub(super) struct Order {
    /// By the hash of the session's name, whose length has not been checked yet.
    queues: std::sync::Mutex<HashMap<u64, Arc<Mutex<()>>>>,
}

impl Order {
    fn join(&self, session: &str) -> Turn {
        let mut queues = self.queues.lock().unwrap_or_else(PoisonError::into_inner);
        queues.retain(|_, queue| Arc::strong_count(queue) > 1);
        let key = queues.hasher().hash_one(session);
        let mut waiting = tokio::task::unconstrained(queues.entry(key).or_default().clone().lock_owned()).boxed();
        // The first poll takes the place in the queue.
        match (&mut waiting).now_or_never() {
            Some(turn) => ready(turn).boxed(),
            None => waiting,
        }
    }
}

/// A cell that has its place in the [`Order`].
pub(super) struct Queued {
    frame: Frame,
    turn: Turn,
}

struct Started {
    running: RunningCell,
    logs: bool,
    /// Has a drain wait for the cell.
    _waiting: TaskTrackerToken,
}

impl Connection {
    pub(super) async fn queue_cell(&self, bytes: Vec<u8>) -> Result<Queued, Error> {
        let frame: Frame = sized(bytes.len(), move || parse_request(&bytes)).await?;
        Ok(Queued { turn: self.cell_order.join(&frame.session), frame })
    }

    pub(super) async fn cell(&self, id: u64, queued: Queued, share: Arc<Share>, cancel: &CancellationToken) {
        let (calls, mut called) = mpsc::channel(1);
        let cancelled = || Err(Error::new(ErrorKind::Cancelled, "the cell was interrupted before it ran"));
        let started = cancel.run_until_cancelled(self.start_cell(queued, &calls)).await.unwrap_or_else(cancelled);
        let Started { running, logs, _waiting } = match started {
            Ok(started) => started,
            Err(error) => return self.finish(id, self.refusal(error, None)).await,
        };
        let mut is_interrupted = false;
        loop {
            tokio::select! {
                biased;
                _ = self.sidecar.revoked.run_until_cancelled(cancel.cancelled()), if !is_interrupted => {
                    running.interrupt();
                    is_interrupted = true;
                }
                event = running.next() => match event {
                    Some(event) if logs => self.send_event(id, event, &share).await,
                    Some(_) => {}
                    None => break,
                },
                Some(question) = called.recv() => self.pass_on(id, question).await,
            }
        }
        let body = worded(running.reply().await);
        let response = sized(weight(&body), move || encode(&Response { status: 200, body, instance: &INSTANCE })).await;
        // The cell has run, and a refusal would say that it had not.
        share.charge(response.len() as u64);
        self.send_last("response", id, &response).await;
    }

    async fn start_cell(&self, queued: Queued, calls: &mpsc::Sender<Question>) -> Result<Started, Error> {
        let Frame { session, cell: body, functions, logs } = queued.frame;
        let _turn = queued.turn.await;
        if body.wait_ms.is_some() {
            return Err(malformed("a `cell` frame waits for the cell's end, and takes no `wait_ms`"));
        }
        let routes = self.sidecar.accounts.upgrade().and_then(|accounts| accounts.sessions(self.sidecar.host.tenant()));
        // A tenant's sessions outlast its token.
        check_still_valid(&self.sidecar)?;
        let routes = routes.ok_or_else(|| Error::new(ErrorKind::Unavailable, "this caller is no longer served"))?;
        let is_unbounded = self.peer == Peer::Parent && body.timeout_ms.is_none();
        let mut cell = self.offer(body.into_cell()?, functions, calls)?;
        if is_unbounded {
            // The default is the cap, and a private host has none. It gets that of a server.
            cell = cell.timeout(Ceiling::default().max_timeout.max(routes.sessions.policy().limits.timeout));
        }
        let _waiting = routes.waiting.token();
        Ok(Started { running: routes.sessions.start_cell(&session, cell).await?, logs, _waiting })
    }

    /// Gives the cell functions that ask the client. Many calls may be open, so each has a number and its own share.
    fn offer(&self, cell: Cell, names: Vec<String>, calls: &mpsc::Sender<Question>) -> Result<Cell, Error> {
        check_names(&names)?;
        let count = Arc::new(AtomicU64::new(1));
        let add = |cell: Cell, name: String| {
            let (calls, count, budget) = (calls.clone(), count.clone(), self.sidecar.admitted_bodies.clone());
            cell.function(name.clone(), move |input: Json| {
                let (calls, name, share) = (calls.clone(), name.clone(), budget.empty_share());
                let number = Some(count.fetch_add(1, Ordering::Relaxed));
                async move {
                    let room = share.cover(input.as_str().len() as u64);
                    room.map_err(|error| format!("the function's input was refused: {}", error.message))?;
                    ask(calls, FunctionCall { name, input, number, _share: Some(share) }).await
                }
            })
        };
        Ok(names.into_iter().fold(cell, add))
    }

    async fn send_event(&self, id: u64, event: CellEvent, share: &Share) {
        let (tag, payload) = match event {
            CellEvent::Stdout(text) => ("stdout", encode(&text)),
            CellEvent::Stderr(text) => ("stderr", encode(&text)),
            CellEvent::Display(display) => ("display", encode(&display)),
            // So that the frames are exactly the reply's displays.
            CellEvent::Result(result) if result.forms().any(|(kind, _)| kind != "text/plain") => {
                ("display", encode(&result))
            }
            _ => return,
        };
        share.charge(payload.len() as u64);
        self.sender.send(tag, id, &payload).await;
    }
}

/// About how many bytes a reply takes.
fn weight(reply: &CellReply) -> usize {
    let data = reply.displays.iter().flat_map(|display| display.forms().map(|(_, data)| data)).chain(&reply.value);
    data.map(|json| json.as_str().len()).sum::<usize>() + reply.stdout.len() + reply.stderr.len()
}
