//! The lines of JSON with which `/execute` answers.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::Write;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use handler_host::session::Display;
use handler_host::{Error, ErrorKind, Json};
use serde::Serialize;
use serde_json::json;

use crate::hints::for_operator;
use crate::reply::with_hint;
use crate::sidecar::sized;

/// Often enough for the usual proxies. It is no shorter, as each line starts the Python SDK's timeout anew.
const KEEPALIVE: Duration = Duration::from_secs(50);
/// The MIME types that have a member of their own in a result.
const MEMBERS: [(&str, &str); 11] = [
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
    ("application/vnd.handler.columns+json", "data"),
    ("application/vnd.e2b.chart+json", "chart"),
];

pub(super) fn respond(lines: impl Stream<Item = String> + Send + 'static) -> Response {
    let lines = stream::unfold(lines.boxed(), |mut lines| async {
        let text = tokio::time::timeout(KEEPALIVE, lines.next()).await.unwrap_or_else(|_| Some(keepalive()))?;
        Some((Ok::<_, Infallible>(text), lines))
    });
    let headers = [("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")];
    (headers, Body::from_stream(lines)).into_response()
}

/// It is all ASCII, since the Python SDK also ends a line at U+2028 and its kin.
fn line(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).unwrap_or_else(|why| {
        json!({"type": "error", "name": "Internal", "value": why.to_string(), "traceback": ""}).to_string()
    });
    if text.is_ascii() {
        return text + "\n";
    }
    let mut ascii = String::with_capacity(text.len() * 2);
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii() => ascii.push(byte.into()),
            _ => drop(write!(ascii, "\\u{unit:04x}")),
        }
    }
    ascii + "\n"
}

pub(super) fn keepalive() -> String {
    line(&json!({"type": "keepalive"}))
}

pub(super) fn count(count: u64) -> String {
    line(&json!({"type": "number_of_executions", "execution_count": count}))
}

pub(super) fn output(stream: &str, text: &str) -> String {
    let nanoseconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    line(&json!({"type": stream, "text": text, "timestamp": nanoseconds}))
}

pub(super) fn end() -> String {
    line(&json!({"type": "end_of_execution"}))
}

#[derive(Serialize)]
struct Shown<'a> {
    r#type: &'static str,
    is_main_result: bool,
    text: Option<&'a str>,
    #[serde(flatten)]
    members: BTreeMap<&'static str, &'a Json>,
    extra: BTreeMap<&'a str, &'a Json>,
}

pub(super) async fn result(display: Display, is_main_result: bool) -> String {
    sized(display.forms().map(|(_, data)| data.as_str().len()).sum(), move || {
        let (text, mut members, mut extra) = (display.string("text/plain"), BTreeMap::new(), BTreeMap::new());
        for (kind, data) in display.forms().filter(|(kind, _)| *kind != "text/plain") {
            match MEMBERS.iter().find(|(known, _)| *known == kind) {
                Some((_, member)) => members.insert(*member, data),
                None => extra.insert(kind, data),
            };
        }
        line(&Shown { r#type: "result", is_main_result, text: text.as_deref().map(unquoted), members, extra })
    })
    .await
}

/// E2B gives a string's text without its quotes.
fn unquoted(text: &str) -> &str {
    ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

pub(super) fn error(name: &str, value: &str, traceback: &str) -> String {
    line(&json!({"type": "error", "name": name, "value": value, "traceback": traceback}))
}

/// An exception keeps its exact name and message, which programs compare. Its hint and the `note` follow its traceback.
pub(super) fn failure(failure: &Error, note: Option<&str>) -> String {
    let mut failure = failure.clone();
    let capital = |word: &str| word[..1].to_uppercase() + &word[1..];
    let of_kind = || failure.kind.as_str().split('_').map(capital).collect::<String>();
    let (name, value) = match (failure.kind, &failure.type_name) {
        (ErrorKind::Exception, Some(name)) => (name.clone(), failure.message.clone()),
        _ => (of_kind(), with_hint(&failure.message, &failure)),
    };
    failure.word_hint(for_operator);
    let hint = failure.hint.filter(|_| failure.kind == ErrorKind::Exception).map(|hint| format!("hint: {hint}"));
    let traceback = failure.traceback.unwrap_or_else(|| format!("{name}: {value}"));
    let parts = [Some(traceback.trim_end()), hint.as_deref(), note];
    error(&name, &value, &Vec::from_iter(parts.into_iter().flatten()).join("\n"))
}
