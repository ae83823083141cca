//! One attempt at the `run_handler` activity.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use handler_host::{Error, ErrorKind, Host, Outcome, Request, RequestBody};
use temporalio_common::protos::coresdk::activity_result::ActivityExecutionResult;
use temporalio_common::protos::coresdk::activity_task::{ActivityCancelReason, Start};
use temporalio_common::protos::coresdk::{ActivityHeartbeat, ActivityTaskCompletion};
use temporalio_sdk_core::Worker;
use tokio_util::sync::CancellationToken;

use super::payload;
use crate::Catalog;
use crate::calls::{Ending, shown_cause, shown_id, shown_labels};
use crate::hints::Caller;
use crate::traces::{Span, Subject};

const NAME: &str = "run_handler";
/// The longest time between heartbeats. A cancel arrives only as the answer to one.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);

/// What all attempts share.
pub(super) struct Activities {
    pub(super) worker: Worker,
    pub(super) host: Host,
    pub(super) catalog: Catalog,
    pub(super) max_payload: usize,
    /// Cancelled when a drain's time is up.
    pub(super) abandon: CancellationToken,
}

/// Temporal's order to end an attempt.
#[derive(Default)]
pub(super) struct Recall {
    given: CancellationToken,
    reason: OnceLock<ActivityCancelReason>,
}

impl Recall {
    pub(super) fn give(&self, reason: ActivityCancelReason) {
        let _ = self.reason.set(reason);
        self.given.cancel();
    }
}

impl Activities {
    /// Runs a task and reports how it ended.
    pub(super) async fn attempt(&self, token: &[u8], mut task: Start, recall: &Recall) {
        let body = match task.activity_type.as_str() {
            NAME => payload::body(std::mem::take(&mut task.input)),
            other => Err(Error::new(ErrorKind::InvalidRequest, format!("this worker serves {NAME}, not {other:?}"))
                .with_hint("give it a task queue of its own")),
        };
        let handler = body.as_ref().ok().and_then(|body| body.handler.clone());
        let (mut span, mut language, mut labels) = (Span::default(), None, BTreeMap::new());
        let outcome = match async { self.request(body?, &task).await }.await {
            Ok(mut request) => {
                (language, labels) = (Some(request.language()), request.labels().clone());
                (span, request) = Span::around(request);
                self.run(request, token, &task, &recall.given).await
            }
            Err(error) => Outcome::refused(error, self.host.policy().runtime),
        };
        let mut outcome = self.catalog.reader(Caller::Request, handler.as_deref()).outcome(outcome);
        payload::enforce_limit(&mut outcome, self.max_payload);
        log(&task, handler.as_deref(), language, &labels, &span, &outcome);
        if let Some(language) = language {
            let (id, handler) = (shown_id(&outcome.id), handler.as_deref());
            let subject = Subject { id, api: "temporal", tenant: None, handler, language, labels: &labels };
            span.end(&subject, &Ending::from(&outcome));
        }
        let was_cancelled = outcome.error.as_ref().is_some_and(|error| error.kind == ErrorKind::Cancelled);
        let result = match recall.reason.get() {
            _ if !was_cancelled => payload::result(outcome, self.max_payload),
            Some(ActivityCancelReason::Paused) => self.hand_back(outcome, "the activity was paused"),
            Some(ActivityCancelReason::Reset) => self.hand_back(outcome, "the activity was reset"),
            Some(_) => ActivityExecutionResult::cancel_from_details(None),
            None => self.hand_back(outcome, "the worker stopped"),
        };
        let completion = ActivityTaskCompletion { task_token: token.into(), result: Some(result) };
        if self.worker.complete_activity_task(completion).await.is_err() {
            // The error quotes the result.
            tracing::error!(activity_id = task.activity_id, "the SDK refused an activity's completion");
        }
    }

    /// A failure to retry. Temporal refuses a cancel that the workflow did not ask for, and waits out the attempt.
    fn hand_back(&self, mut outcome: Outcome, why: &str) -> ActivityExecutionResult {
        outcome.error = Some(Error::new(ErrorKind::Overloaded, format!("{why} before the call ended")));
        payload::result(outcome, self.max_payload)
    }

    async fn request(&self, body: RequestBody, task: &Start) -> Result<Request, Error> {
        // The host would refuse the id for good, though the attempt that holds it is about to be cancelled.
        if task.attempt > 1 && body.id.as_ref().is_some_and(|id| self.host.calls().iter().any(|call| call.id == *id)) {
            return Err(Error::new(ErrorKind::Overloaded, "an earlier attempt with this id has not ended yet"));
        }
        let deadline = time_left(task).and_then(|left| Instant::now().checked_add(left));
        Ok(deadline.into_iter().fold(self.catalog.resolve(body).await?, Request::deadline))
    }

    /// Heartbeats until the call has ended, so a cancel is reported only once its processes are gone.
    async fn run(&self, request: Request, token: &[u8], task: &Start, cancel: &CancellationToken) -> Outcome {
        let pause = timeout(task.heartbeat_timeout).map_or(HEARTBEAT, |timeout| HEARTBEAT.min(timeout / 4));
        let call = self.host.submit(request).await;
        let canceller = call.canceller();
        let mut outcome = std::pin::pin!(call.outcome());
        let mut cancelled = false;
        loop {
            tokio::select! {
                outcome = &mut outcome => return outcome,
                () = tokio::time::sleep(pause) => {
                    let heartbeat = ActivityHeartbeat { task_token: token.into(), details: Vec::new() };
                    self.worker.record_activity_heartbeat(heartbeat);
                }
                _ = self.abandon.run_until_cancelled(cancel.cancelled()), if !cancelled => {
                    canceller.cancel();
                    cancelled = true;
                }
            }
        }
    }
}

/// Temporal writes "no timeout" as zero.
fn timeout(field: Option<impl TryInto<Duration>>) -> Option<Duration> {
    field?.try_into().ok().filter(|timeout| !timeout.is_zero())
}

/// Until the earlier of the attempt's and the activity's deadline. It uses no clock but Temporal's, as ours may be off.
fn time_left(task: &Start) -> Option<Duration> {
    let [scheduled, started] = [task.scheduled_time, task.started_time].map(|time| SystemTime::try_from(time?).ok());
    let spent = started.zip(scheduled).and_then(|(started, scheduled)| started.duration_since(scheduled).ok());
    let of_activity = timeout(task.schedule_to_close_timeout).map(|all| all.saturating_sub(spent.unwrap_or_default()));
    of_activity.into_iter().chain(timeout(task.start_to_close_timeout)).min()
}

fn log(
    task: &Start,
    handler: Option<&str>,
    language: Option<handler_host::Language>,
    labels: &BTreeMap<String, String>,
    span: &Span,
    outcome: &Outcome,
) {
    let error = outcome.error.as_ref();
    tracing::info!(
        id = shown_id(&outcome.id),
        api = "temporal",
        workflow_id = task.workflow_execution.as_ref().map(|execution| execution.workflow_id.as_str()),
        activity_id = task.activity_id,
        attempt = task.attempt,
        handler = handler.map(shown_id),
        language = language.map(|language| language.as_str()),
        runtime = outcome.runtime.as_str(),
        outcome = error.map_or("ok", |error| error.kind.as_str()),
        error_type = Ending::from(outcome).error_type,
        start = outcome.usage.start.map(|start| start.as_str()),
        wall_ms = outcome.usage.wall_ms,
        queue_ms = outcome.usage.queue_ms,
        cpu_ms = outcome.usage.cpu_ms,
        peak_memory_bytes = outcome.usage.peak_memory_bytes,
        labels = shown_labels(labels),
        trace_id = span.trace_id(),
        cause = error.and_then(shown_cause),
        "call"
    );
}
