//! An event as one line of JSON. The library's own format is the same, but cannot nest a call's labels.

use std::fmt;

use serde::Serialize;
use serde_json::value::RawValue;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// The field whose text is JSON already.
const NESTED: &str = "labels";

pub(super) struct JsonLine;

impl<S, N> FormatEvent<S, N> for JsonLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut line: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut members = Members(Vec::with_capacity(512));
        members.add("level", event.metadata().level().as_str());
        event.record(&mut members);
        line.write_str(r#"{"timestamp":""#)?;
        SystemTime.format_time(&mut line)?;
        writeln!(line, "\"{}}}", String::from_utf8_lossy(&members.0))
    }
}

/// Members of a JSON object, each after a comma.
struct Members(Vec<u8>);

impl Members {
    fn add(&mut self, name: &str, value: impl Serialize) {
        // Neither text nor a number can fail to be written to memory.
        self.0.push(b',');
        let _ = serde_json::to_writer(&mut self.0, name);
        self.0.push(b':');
        let _ = serde_json::to_writer(&mut self.0, &value);
    }
}

impl Visit for Members {
    fn record_str(&mut self, field: &Field, value: &str) {
        match (field.name() == NESTED).then(|| serde_json::from_str::<&RawValue>(value)) {
            Some(Ok(json)) => self.add(NESTED, json),
            _ => self.add(field.name(), value),
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field.name(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field.name(), format_args!("{value:?}"));
    }
}
