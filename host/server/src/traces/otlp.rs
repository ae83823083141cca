//! The parts of OTLP's messages that we use, with the names and numbers that `opentelemetry-proto` gives them.
//!
//! The `opentelemetry-otlp` crate would bring four more crates, and its HTTP exporter needs the SDK for metrics too.

use prost::Message;

/// `SPAN_KIND_SERVER`
pub(super) const SERVER: i32 = 2;
/// `STATUS_CODE_ERROR`
pub(super) const ERROR: i32 = 2;

/// The body of a request to `/v1/traces`.
pub(super) fn encode(resource: &[KeyValue], spans: Vec<Span>) -> Vec<u8> {
    let scope = InstrumentationScope { name: "handler".into(), version: env!("CARGO_PKG_VERSION").into() };
    let resource_spans = ResourceSpans {
        resource: Some(Resource { attributes: resource.to_vec() }),
        scope_spans: vec![ScopeSpans { scope: Some(scope), spans }],
    };
    ExportTraceServiceRequest { resource_spans: vec![resource_spans] }.encode_to_vec()
}

/// How many spans a receiver left out, by the body of its answer of success.
pub(super) fn rejected_spans(answer: &[u8]) -> i64 {
    let partial_success = ExportTraceServiceResponse::decode(answer).ok().and_then(|answer| answer.partial_success);
    partial_success.map_or(0, |it| it.rejected_spans)
}

#[derive(Message)]
struct ExportTraceServiceResponse {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<ExportTracePartialSuccess>,
}

#[derive(Message)]
struct ExportTracePartialSuccess {
    #[prost(int64, tag = "1")]
    rejected_spans: i64,
}

#[derive(Message)]
struct ExportTraceServiceRequest {
    #[prost(message, repeated, tag = "1")]
    resource_spans: Vec<ResourceSpans>,
}

#[derive(Message)]
struct ResourceSpans {
    #[prost(message, optional, tag = "1")]
    resource: Option<Resource>,
    #[prost(message, repeated, tag = "2")]
    scope_spans: Vec<ScopeSpans>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct ScopeSpans {
    #[prost(message, optional, tag = "1")]
    scope: Option<InstrumentationScope>,
    #[prost(message, repeated, tag = "2")]
    spans: Vec<Span>,
}

#[derive(Message)]
struct InstrumentationScope {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
}

#[derive(Message)]
pub(super) struct Span {
    #[prost(bytes = "vec", tag = "1")]
    pub(super) trace_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub(super) span_id: Vec<u8>,
    #[prost(string, tag = "3")]
    pub(super) trace_state: String,
    #[prost(bytes = "vec", tag = "4")]
    pub(super) parent_span_id: Vec<u8>,
    #[prost(string, tag = "5")]
    pub(super) name: String,
    #[prost(int32, tag = "6")]
    pub(super) kind: i32,
    #[prost(fixed64, tag = "7")]
    pub(super) start_time_unix_nano: u64,
    #[prost(fixed64, tag = "8")]
    pub(super) end_time_unix_nano: u64,
    #[prost(message, repeated, tag = "9")]
    pub(super) attributes: Vec<KeyValue>,
    #[prost(message, optional, tag = "15")]
    pub(super) status: Option<Status>,
}

#[derive(Message)]
pub(super) struct Status {
    #[prost(string, tag = "2")]
    pub(super) message: String,
    #[prost(int32, tag = "3")]
    pub(super) code: i32,
}

#[derive(Clone, Message)]
pub(super) struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, optional, tag = "2")]
    value: Option<AnyValue>,
}

/// Exactly one of these is set.
#[derive(Clone, Message)]
struct AnyValue {
    #[prost(string, optional, tag = "1")]
    string_value: Option<String>,
    #[prost(int64, optional, tag = "3")]
    int_value: Option<i64>,
    #[prost(double, optional, tag = "4")]
    double_value: Option<f64>,
}

impl KeyValue {
    pub(super) fn text(key: impl Into<String>, text: &str) -> Self {
        Self { key: key.into(), value: Some(AnyValue { string_value: Some(text.into()), ..AnyValue::default() }) }
    }

    pub(super) fn integer(key: &str, integer: u64) -> Self {
        let int_value = Some(i64::try_from(integer).unwrap_or(i64::MAX));
        Self { key: key.into(), value: Some(AnyValue { int_value, ..AnyValue::default() }) }
    }

    pub(super) fn number(key: &str, number: f64) -> Self {
        Self { key: key.into(), value: Some(AnyValue { double_value: Some(number), ..AnyValue::default() }) }
    }
}
