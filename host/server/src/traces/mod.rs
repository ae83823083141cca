//! Distributed traces: the context that a call comes with, and the span that is exported for it.

mod export;
mod incoming;
mod otlp;
mod settings;

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use handler_host::{Language, Request, Runtime, Start, TraceContext};

pub use self::export::SpanExport;
pub(crate) use self::incoming::{current, from_headers, layer, within};
use self::otlp::KeyValue;
use crate::calls::Ending;

/// A call's part in a trace. It is empty if the call is in none.
#[derive(Default)]
pub(crate) struct Span {
    /// What the handler gets: our own span if that is exported, or else the caller's.
    context: Option<TraceContext>,
    exported: Option<Beginning>,
}

struct Beginning {
    parent_id: Option<u64>,
    time: SystemTime,
    instant: Instant,
}

/// What a span says of its call, besides how that ended.
pub(crate) struct Subject<'a> {
    pub(crate) id: &'a str,
    pub(crate) api: &'static str,
    pub(crate) tenant: Option<&'a str>,
    pub(crate) handler: Option<&'a str>,
    pub(crate) language: Language,
    pub(crate) labels: &'a BTreeMap<String, String>,
}

impl Span {
    pub(crate) fn begin(parent: Option<TraceContext>) -> Self {
        let own = export::queue().and_then(|queue| {
            let own = TraceContext::new_span(parent.as_ref());
            queue.sampler.takes(parent.as_ref(), own.trace_id()).then_some(own)
        });
        let parent_id = parent.as_ref().map(TraceContext::span_id);
        let exported = own.as_ref().map(|_| Beginning { parent_id, time: SystemTime::now(), instant: Instant::now() });
        Self { context: own.or(parent), exported }
    }

    /// Begins a call's span, and has the request pass it to the handler. The request's own parent wins over a header.
    pub(crate) fn around(request: Request) -> (Self, Request) {
        let span = Self::begin(request.trace_context().cloned().or_else(current));
        let request = span.context.iter().cloned().fold(request, Request::trace);
        (span, request)
    }

    /// As logs show it.
    pub(crate) fn trace_id(&self) -> Option<String> {
        self.context.as_ref().map(|context| format!("{:032x}", context.trace_id()))
    }

    /// Hands the span to the exporter, if it is to be exported. It never waits.
    pub(crate) fn end(&self, subject: &Subject, ending: &Ending) {
        let (Some(context), Some(began), Some(queue)) = (&self.context, &self.exported, export::queue()) else {
            return;
        };
        let start = began.time.duration_since(UNIX_EPOCH).unwrap_or_default();
        queue.push(otlp::Span {
            trace_id: context.trace_id().to_be_bytes().into(),
            span_id: context.span_id().to_be_bytes().into(),
            trace_state: context.tracestate().unwrap_or_default().into(),
            parent_span_id: began.parent_id.map(|id| id.to_be_bytes().into()).unwrap_or_default(),
            name: format!("call {}", subject.handler.filter(|it| !it.is_empty()).unwrap_or(subject.language.as_str())),
            kind: otlp::SERVER,
            start_time_unix_nano: start.as_nanos() as u64,
            end_time_unix_nano: (start + began.instant.elapsed()).as_nanos() as u64,
            attributes: attributes(subject, ending),
            status: ending.kind.map(|kind| otlp::Status { message: kind.as_str().into(), code: otlp::ERROR }),
        });
    }
}

fn attributes(subject: &Subject, ending: &Ending) -> Vec<KeyValue> {
    let texts = [
        ("handler.id", Some(subject.id)),
        ("handler.api", Some(subject.api)),
        ("handler.tenant", subject.tenant),
        ("handler.name", subject.handler),
        ("handler.language", Some(subject.language.as_str())),
        ("handler.runtime", ending.runtime.map(Runtime::as_str)),
        ("handler.outcome", Some(ending.outcome())),
        ("handler.start", ending.usage.start.map(Start::as_str)),
        ("error.type", ending.kind.map(|kind| ending.error_type.unwrap_or(kind.as_str()))),
    ];
    let times = [("handler.queue_ms", ending.usage.queue_ms), ("handler.cpu_ms", ending.usage.cpu_ms)];
    let texts = texts.into_iter().filter_map(|(key, text)| Some(KeyValue::text(key, text?)));
    let times = times.into_iter().filter_map(|(key, time)| Some(KeyValue::number(key, time?)));
    let memory = ending.usage.peak_memory_bytes.map(|bytes| KeyValue::integer("handler.peak_memory_bytes", bytes));
    let labels = subject.labels.iter().map(|(key, value)| KeyValue::text(format!("handler.label.{key}"), value));
    texts.chain(times).chain(memory).chain(labels).collect()
}
