//! Starts calls for every adapter, so that each leaves one log line and one span, and is counted once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use handler_host::workspace::Report;
use handler_host::{Call, Error, ErrorKind, Language, Outcome, Request, Runtime, Start, Usage, new_id};

use crate::Sidecar;
use crate::hints::Caller;
use crate::traces::{self, Span, Subject};

/// A handler chooses its error's type, which may be of any length.
const MAX_ERROR_TYPE: usize = 128;

/// A call in flight. Dropping it cancels the call, as when its client hangs up.
pub(crate) struct Tracked {
    pub(crate) call: Call,
    pub(crate) record: Record,
}

/// The log line, the span and the count of one call or script. Dropping it early counts that as cancelled.
pub(crate) struct Record {
    sidecar: Arc<Sidecar>,
    api: &'static str,
    id: String,
    handler: Option<String>,
    language: Language,
    labels: BTreeMap<String, String>,
    span: Span,
    started: Instant,
    written: bool,
}

impl Sidecar {
    /// Runs a call in this task, which wakes no other thread. Dropping the future cancels it.
    ///
    /// `api` names the protocol in logs and metrics, and `id` is the one that the caller chose.
    pub(crate) async fn run(
        self: &Arc<Self>,
        api: &'static str,
        handler: Option<String>,
        id: Option<String>,
        request: Request,
    ) -> Outcome {
        // Fixed here, as a call whose client hangs up gives no outcome to read it from.
        let id = id.unwrap_or_else(new_id);
        let (span, request) = Span::around(request);
        let record = self.record_with(api, handler, &id, request.language(), request.labels().clone(), span);
        record.end_call(self.host.run(request.id(id)).await)
    }

    /// Starts a call in a task of its own, so that it does not wait for its client.
    pub(crate) async fn start(
        self: &Arc<Self>,
        api: &'static str,
        handler: Option<String>,
        request: Request,
    ) -> Tracked {
        let (language, labels) = (request.language(), request.labels().clone());
        let (span, request) = Span::around(request);
        let call = self.host.submit(request).await;
        Tracked { record: self.record_with(api, handler, call.id(), language, labels, span), call }
    }

    /// For work that has no [`Request`], such as a script.
    pub(crate) fn record(
        self: &Arc<Self>,
        api: &'static str,
        handler: Option<String>,
        id: &str,
        language: Language,
    ) -> Record {
        self.record_with(api, handler, id, language, BTreeMap::new(), Span::begin(traces::current()))
    }

    /// For a cell or a command in a kept sandbox, which a label names.
    pub(crate) fn record_in(self: &Arc<Self>, api: &'static str, sandbox: &str, language: Language) -> Record {
        let labels = BTreeMap::from([("sandbox".into(), sandbox.into())]);
        self.record_with(api, None, &new_id(), language, labels, Span::begin(traces::current()))
    }

    fn record_with(
        self: &Arc<Self>,
        api: &'static str,
        handler: Option<String>,
        id: &str,
        language: Language,
        labels: BTreeMap<String, String>,
        span: Span,
    ) -> Record {
        let (id, started) = (shown_id(id).to_owned(), Instant::now());
        Record { sidecar: self.clone(), api, id, handler, language, labels, span, started, written: false }
    }

    /// Notes a request that never reached the host. The error's text stays out, as it may quote the request.
    pub(crate) fn record_refusal(&self, api: &'static str, status: StatusCode, id: Option<&str>) {
        let tenant = self.host.tenant();
        self.metrics.count_refusal(tenant, api, status);
        tracing::info!(id = id.map(shown_id), api, tenant, status = status.as_u16(), "refused");
    }
}

/// An id as logs and headers show it. One that the host refuses may be of any length.
pub(crate) fn shown_id(id: &str) -> &str {
    &id[..id.floor_char_boundary(128)]
}

/// An error's message, if it is in the host's own words. The others can hold source, input or secrets.
pub(crate) fn shown_cause(error: &Error) -> Option<&str> {
    matches!(error.kind, ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::Internal).then_some(&error.message)
}

/// Labels as the JSON that the log nests in its line, if there are any.
pub(crate) fn shown_labels(labels: &BTreeMap<String, String>) -> Option<String> {
    (!labels.is_empty()).then(|| serde_json::json!(labels).to_string())
}

impl Tracked {
    pub(crate) async fn outcome(self) -> Outcome {
        self.record.end_call(self.call.outcome().await)
    }
}

/// What the log, the span and the metrics say of how work ended.
#[derive(Default)]
pub(crate) struct Ending<'a> {
    /// None for success.
    pub(crate) kind: Option<ErrorKind>,
    pub(crate) error_type: Option<&'a str>,
    cause: Option<&'a str>,
    pub(crate) runtime: Option<Runtime>,
    pub(crate) usage: Usage,
    hung_up: bool,
}

impl<'a> Ending<'a> {
    fn of(error: Option<&'a Error>, runtime: Runtime) -> Self {
        let (kind, cause) = (error.map(|error| error.kind), error.and_then(shown_cause));
        // The host has masked it already, so the cut leaves no part of a secret.
        let error_type = error.and_then(|error| error.type_name.as_deref());
        let error_type = error_type.map(|name| &name[..name.floor_char_boundary(MAX_ERROR_TYPE)]);
        Self { kind, error_type, cause, runtime: Some(runtime), ..Self::default() }
    }

    pub(crate) fn outcome(&self) -> &'static str {
        self.kind.map_or("ok", ErrorKind::as_str)
    }
}

impl<'a> From<&'a Outcome> for Ending<'a> {
    fn from(outcome: &'a Outcome) -> Self {
        Self { usage: outcome.usage, ..Self::of(outcome.error.as_ref(), outcome.runtime) }
    }
}

impl Record {
    /// Gives the outcome back with its hint in the protocol's words.
    pub(crate) fn end_call(mut self, outcome: Outcome) -> Outcome {
        self.write(Ending::from(&outcome));
        self.sidecar.catalog.reader(Caller::of(self.api), self.handler.as_deref()).outcome(outcome)
    }

    pub(crate) fn end_script(mut self, report: &Result<Report, Error>) {
        let mut ending =
            Ending::of(report.as_ref().map_or_else(Some, |report| report.error.as_ref()), Runtime::Process);
        if report.as_ref().is_ok_and(|report| report.exit_code.is_some_and(|code| code != 0)) {
            ending.kind.get_or_insert(ErrorKind::Exited);
        }
        self.write(ending);
    }

    pub(crate) fn end(mut self, error: Option<&Error>) {
        self.write(Ending::of(error, Runtime::Process));
    }

    /// Leaves no line, span or count, for a call that has not ended after all.
    pub(crate) fn withdraw(mut self) {
        self.written = true;
    }

    fn write(&mut self, ending: Ending) {
        self.written = true;
        let Self { sidecar, api, id, handler, language, labels, .. } = &*self;
        let (tenant, handler) = (sidecar.host.tenant(), handler.as_deref());
        let subject = Subject { id, api, tenant, handler, language: *language, labels };
        sidecar.record_ending(&subject, &self.span, ending, self.started.elapsed());
    }
}

impl Sidecar {
    /// Writes the line, the span and the count. The subject may be any tenant's, even one that is gone.
    pub(crate) fn record_ending(&self, subject: &Subject, span: &Span, ending: Ending, elapsed: Duration) {
        let Subject { id, api, tenant, handler, language, labels } = *subject;
        let Ending { error_type, cause, runtime, usage, hung_up, .. } = ending;
        let Usage { start, queue_ms, cpu_ms, peak_memory_bytes, .. } = usage;
        let outcome = ending.outcome();
        self.metrics.count_call(tenant, api, language, outcome, elapsed);
        if let Some(start) = start {
            self.metrics.count_start(tenant, language, start);
        }
        span.end(subject, &ending);
        self.runs.record_call(crate::runs::EndedCall {
            tenant,
            api,
            id,
            handler,
            language,
            labels,
            error_kind: ending.kind,
            elapsed,
            queue_ms,
        });
        tracing::info!(
            id,
            api,
            tenant,
            handler,
            language = language.as_str(),
            runtime = runtime.map(Runtime::as_str),
            outcome,
            error_type,
            start = start.map(Start::as_str),
            wall_ms = elapsed.as_micros() as f64 / 1000.0,
            queue_ms,
            cpu_ms,
            peak_memory_bytes,
            labels = shown_labels(labels),
            trace_id = span.trace_id(),
            hung_up = hung_up.then_some(true),
            cause,
            "call"
        );
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if !self.written {
            self.write(Ending { kind: Some(ErrorKind::Cancelled), hung_up: true, ..Ending::default() });
        }
    }
}
