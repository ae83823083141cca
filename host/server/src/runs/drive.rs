//! Takes a stored run to its end. The store has it as running before any of its code runs, so it never runs twice.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use handler_host::{Error, ErrorKind, Outcome, Request, RequestBody, Secret};
use tokio_util::sync::CancellationToken;

use super::Runs;
use super::live::{Claim, Phase};
use super::record::{End, Record, now, token_mark};
use super::submit::{HTTP, LAMBDA};
use crate::Sidecar;
use crate::api::named_request;
use crate::budget::Share;
use crate::calls::{Ending, Tracked};
use crate::hints::Caller;
use crate::reply::{NOT_FOUND, weight};
use crate::sidecar::sized;
use crate::traces::{Span, Subject};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Run {
    pub(super) runs: Arc<Runs>,
    pub(super) draining: CancellationToken,
    pub(super) claim: Claim,
    pub(super) record: Record,
    /// A body that has secrets is only ever in memory.
    pub(super) secret_body: Option<Bytes>,
    pub(super) secrets: BTreeMap<String, Secret>,
    pub(super) share: Arc<Share>,
}

/// One stay of a run in the host's queue.
pub(super) struct Attempt {
    tracked: Tracked,
    gate: Arc<Gate>,
}

/// Lies between a run's slot and its start.
#[derive(Default)]
struct Gate {
    /// Whether the run came to the gate before a drain closed it.
    entered: OnceLock<bool>,
    /// Opens the gate, or ends the call.
    verdict: tokio::sync::SetOnce<Result<(), Error>>,
    reached: CancellationToken,
}

impl Attempt {
    /// Fails with a call that admission refused.
    pub(super) async fn start(sidecar: &Arc<Sidecar>, run: &Run, request: Request) -> Result<Self, Box<Tracked>> {
        let gate = Arc::new(Gate::default());
        let (at_gate, draining) = (gate.clone(), run.draining.clone());
        let request = request.id(&*run.record.key.id).exclude_queue_time(true).before_start(move || {
            let (gate, is_open) = (at_gate.clone(), !draining.is_cancelled());
            async move {
                if !*gate.entered.get_or_init(|| is_open) {
                    return Err(Error::new(ErrorKind::Cancelled, "the server is stopping"));
                }
                gate.reached.cancel();
                gate.verdict.wait().await.clone()
            }
        });
        // Half, so that an outcome is never so large that the history drops it as it arrives.
        let (share, limit) = (run.share.clone(), run.runs.history.max_size / 2);
        let request = request.reserve_output(move |length| {
            let share = share.clone();
            async move { if length > limit { Err(too_large(length, limit)) } else { share.wait_to_cover(length).await } }
        });
        let request = run.record.trace.iter().cloned().fold(request, Request::trace);
        let tracked = sidecar.start(run.api(), run.record.handler.clone(), request).await;
        if tracked.call.was_refused() { Err(Box::new(tracked)) } else { Ok(Self { tracked, gate }) }
    }

    pub(super) async fn abandon(self) {
        let Tracked { call, record } = self.tracked;
        record.withdraw();
        call.canceller().cancel();
        call.outcome().await;
    }
}

/// What comes of trying to put a stored run in the queue.
enum Queueing {
    Queued(Box<Attempt>),
    Ended(Box<Outcome>),
    /// The host has no room for it now.
    Later,
}

impl Run {
    fn api(&self) -> &'static str {
        if self.record.api == LAMBDA { LAMBDA } else { HTTP }
    }

    /// Sees a run that is in the queue through to its end, or leaves it queued for the next server.
    pub(super) async fn follow(mut self, mut attempt: Attempt) {
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(outcome) = self.watch(attempt).await {
                return self.finish(outcome).await;
            }
            self.pause(&mut pause).await;
            match self.requeue().await {
                Some(next) => attempt = next,
                None => return,
            }
        }
    }

    /// Gives no outcome if the run is still queued in the store, and may be tried again.
    async fn watch(&mut self, Attempt { tracked, gate }: Attempt) -> Option<Outcome> {
        let Tracked { call, record } = tracked;
        let (canceller, live) = (call.canceller(), self.claim.live.clone());
        let (mut is_unmarked, mut is_cancelled, mut is_draining) = (false, false, false);
        let mut ending = std::pin::pin!(call.outcome());
        let mut outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut ending => break outcome,
                () = live.cancel.cancelled(), if !is_cancelled => {
                    is_cancelled = true;
                    canceller.cancel();
                }
                () = gate.reached.cancelled(), if !is_cancelled && !gate.verdict.initialized() => {
                    let marked = self.mark_running().await;
                    if let Err(error) = &marked {
                        let (id, tenant) = (&self.record.key.id, self.record.key.tenant());
                        tracing::warn!(id, tenant, cause = error.message, "cannot store a start, so the run stays queued");
                        is_unmarked = true;
                    }
                    let _ = gate.verdict.set(marked);
                }
                () = self.draining.cancelled(), if !is_draining => {
                    is_draining = true;
                    if !*gate.entered.get_or_init(|| false) {
                        canceller.cancel();
                    }
                }
            }
        };
        // If its start could not be stored, the call has that error, and the next attempt ends it as cancelled.
        if live.cancel.is_cancelled() && !is_unmarked {
            return Some(record.end_call(outcome));
        }
        let kind = outcome.error.as_ref().map(|error| error.kind);
        let is_cut_off = self.draining.is_cancelled() && kind == Some(ErrorKind::Cancelled);
        if is_unmarked || (is_cut_off && self.record.started.is_none()) {
            record.withdraw();
            return None;
        }
        if is_cut_off {
            outcome.error = Some(cut_off());
        }
        Some(record.end_call(outcome))
    }

    /// The outcome of a run that ends with no call, and so has no other line, span or count.
    pub(super) fn fail(&self, error: Error) -> Outcome {
        let outcome = self.record.failure(error);
        let Record { key, handler, language, labels, trace, created, .. } = &self.record;
        if let (Some(operator), Ok(language)) = (self.runs.sidecar(None), language.parse()) {
            let (tenant, handler) = (key.tenant(), handler.as_deref());
            let subject = Subject { id: &key.id, api: self.api(), tenant, handler, language, labels };
            let elapsed = Duration::from_micros((now() - created).max(0) as u64);
            operator.record_ending(&subject, &Span::begin(trace.clone()), Ending::from(&outcome), elapsed);
        }
        outcome
    }

    async fn mark_running(&mut self) -> Result<(), Error> {
        let time = now();
        self.runs.store()?.start(self.record.created, time).await?;
        self.record.started = Some(time);
        self.claim.live.phase.send_replace(Phase::Started);
        Ok(())
    }

    /// Puts a stored run in the queue as soon as there is room. Gives nothing if the run has ended instead, or if the
    /// server is stopping.
    pub(super) async fn requeue(&mut self) -> Option<Attempt> {
        let mut pause = FIRST_PAUSE;
        let outcome = loop {
            if self.claim.live.cancel.is_cancelled() {
                break self.fail(Error::new(ErrorKind::Cancelled, "the call was cancelled"));
            }
            if self.draining.is_cancelled() {
                tracing::info!(id = self.record.key.id, tenant = self.record.key.tenant(), "left queued");
                return None;
            }
            match self.try_to_queue().await {
                Queueing::Queued(attempt) => return Some(*attempt),
                Queueing::Ended(outcome) => break *outcome,
                Queueing::Later => self.pause(&mut pause).await,
            }
        };
        self.finish(outcome).await;
        None
    }

    async fn try_to_queue(&self) -> Queueing {
        let ended = |error| Queueing::Ended(Box::new(self.fail(error)));
        let Some(sidecar) = self.runs.sidecar(self.record.key.tenant()) else {
            return ended(Error::new(ErrorKind::Denied, "the run's tenant is no longer in the server's settings"));
        };
        if self.record.token != token_mark(&sidecar, &self.record.key) {
            return ended(Error::new(ErrorKind::Denied, "the token that submitted the run was revoked"));
        }
        let request = match self.resolve(&sidecar).await {
            Ok(request) => request,
            Err(error) if error.kind == ErrorKind::Overloaded => return Queueing::Later,
            Err(mut error) => {
                error.type_name.take_if(|type_name| type_name == NOT_FOUND);
                return ended(
                    sidecar.catalog.reader(Caller::of(self.api()), self.record.handler.as_deref()).error(error),
                );
            }
        };
        let Tracked { call, record } = match Attempt::start(&sidecar, self, request).await {
            Ok(attempt) => return Queueing::Queued(Box::new(attempt)),
            Err(refused) => *refused,
        };
        let refusal = call.outcome().await;
        let is_full = refusal.error.as_ref().is_some_and(|error| error.kind == ErrorKind::Overloaded);
        // An ordinary call may have taken its id while it waited.
        let is_id_taken = || sidecar.host.calls().iter().any(|call| call.id == self.record.key.id);
        if is_full || self.draining.is_cancelled() || is_id_taken() {
            record.withdraw();
            Queueing::Later
        } else {
            Queueing::Ended(Box::new(record.end_call(refusal)))
        }
    }

    /// Makes the request again, under the settings that hold now.
    async fn resolve(&self, sidecar: &Sidecar) -> Result<Request, Error> {
        let bytes = match &self.secret_body {
            Some(bytes) => bytes.clone(),
            None => {
                self.runs.store()?.request(self.record.created, self.share.clone()).await?.ok_or_else(lost_secrets)?
            }
        };
        if self.api() == HTTP {
            return sidecar.catalog.resolve(sized(bytes.len(), || RequestBody::from_bytes(bytes)).await?).await;
        }
        let mut body = RequestBody::default();
        (body.handler, body.return_files) = (self.record.handler.clone(), Some(false));
        named_request(sidecar, body, bytes).await
    }

    /// Waits longer each time, but not past a cancel or a drain.
    async fn pause(&self, pause: &mut Duration) {
        tokio::select! {
            () = tokio::time::sleep(*pause) => *pause = LONGEST_PAUSE.min(*pause * 2),
            () = self.claim.live.cancel.cancelled() => {}
            () = self.draining.cancelled() => {}
        }
    }

    /// Stores the outcome. While that fails, it stays in memory.
    pub(super) async fn finish(&mut self, mut outcome: Outcome) {
        let Ok(store) = self.runs.store() else { return };
        let mut secrets = std::mem::take(&mut self.secrets);
        if let Some(sidecar) = self.runs.sidecar(self.record.key.tenant()) {
            let own = &sidecar.catalog.policy(self.record.handler.as_deref()).secrets;
            // No variable's name has a `=`, so none of the request's is replaced.
            secrets.extend(own.iter().map(|(name, secret)| (format!("={name}"), secret.clone())));
        }
        let end = sized(weight(&outcome), move || {
            outcome.redact(secrets);
            let error_kind = outcome.error.as_ref().map(|error| error.kind);
            serde_json::to_vec(&outcome).map(|json| End { time: now(), error_kind, outcome: json.into() })
        });
        let (id, tenant) = (&self.record.key.id, self.record.key.tenant());
        let end = match end.await {
            Ok(end) => end,
            Err(why) => return tracing::error!(id, tenant, %why, "an outcome has no JSON form"),
        };
        let mut pause = FIRST_PAUSE;
        loop {
            let is_last_try = self.draining.is_cancelled();
            let Err(error) = store.finish(self.record.created, end.clone()).await else { return };
            let phase = if self.record.started.is_some() { Phase::Unwritten(end.clone()) } else { Phase::StillQueued };
            if matches!(self.claim.live.phase.send_replace(phase), Phase::Stored | Phase::Started) {
                tracing::warn!(id, tenant, cause = error.message, "cannot store an outcome");
            }
            if is_last_try {
                return;
            }
            self.draining.run_until_cancelled(tokio::time::sleep(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

fn interrupted(message: &str) -> Error {
    let mut error = Error::new(ErrorKind::Unavailable, message).with_hint("to run it again, submit it under a new id");
    (error.type_name, error.retryable) = (Some("Interrupted".into()), true);
    error
}

pub(super) fn cut_off() -> Error {
    interrupted("the server stopped after the run had started, and before its outcome was stored")
}

fn lost_secrets() -> Error {
    interrupted("the server stopped while the run was queued, and its secrets were never stored")
}

fn too_large(length: u64, limit: u64) -> Error {
    Error::new(
        ErrorKind::OutputLimit,
        format!("{length} bytes of output are past the limit of {limit} for a stored run"),
    )
    .with_hint("the operator can raise history_max_size under [serve] in the settings")
}
