//! Dify's sandbox API. A request is a whole program, and its stdout is the result.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use handler_host::{Error, ErrorKind, Language, Outcome, RequestBody};
use serde::{Deserialize, Serialize};

use crate::api::{malformed, parse_request};
use crate::guard::BodyShare;
use crate::sidecar::sized;
use crate::{Sidecar, guard, reply};

const API: &str = "dify";
/// What Dify's sandbox has imported by the time that a node runs.
const IMPORTED: [(Language, &str); 5] = [
    (Language::Python, "os"),
    (Language::Python, "sys"),
    (Language::Python, "traceback"),
    (Language::Python, "ctypes"),
    (Language::Node, "fs"),
];
const LIST_PACKAGES: &str = include_str!("list_packages.py");
const LIST_NODE_PACKAGES: &str = include_str!("list_packages.js");

pub(crate) fn routes() -> Router<Arc<Sidecar>> {
    Router::new().route("/v1/sandbox/run", post(run)).route("/v1/sandbox/dependencies", get(dependencies))
}

pub(crate) fn key(headers: &HeaderMap) -> Option<&[u8]> {
    Some(headers.get("x-api-key")?.as_bytes())
}

pub(crate) async fn gate(State(sidecar): State<Arc<Sidecar>>, request: Request, next: Next) -> Response {
    let has_key = key(request.headers()).is_some_and(|key| sidecar.token.matches(key));
    if !has_key && !guard::has_bearer(&sidecar, request.headers()) {
        sidecar.record_refusal(API, StatusCode::UNAUTHORIZED, None);
        return StatusCode::UNAUTHORIZED.into_response();
    }
    guard::pass(guard::buffer(&sidecar, request).await, next).await.unwrap_or_else(|error| refusal(&sidecar, &error))
}

#[derive(Deserialize)]
struct Program {
    language: String,
    code: String,
    preload: Option<String>,
    enable_network: Option<bool>,
}

#[derive(Serialize)]
struct Envelope<T> {
    code: i32,
    message: String,
    data: Option<T>,
}

#[derive(Serialize)]
struct Ran {
    stdout: String,
    stderr: String,
    /// Any text here fails the node.
    error: String,
    exit_code: i32,
}

async fn run(State(sidecar): State<Arc<Sidecar>>, share: BodyShare, body: Bytes) -> Response {
    let program = sized(body.len(), move || parse_request(&body)).await;
    let request = match program.and_then(|program| translate(&sidecar, program)) {
        Ok(request) => share.count_output(request),
        Err(error) => return refusal(&sidecar, &error),
    };
    let outcome = sidecar.run(API, None, None, request).await;
    if let Some(error) = outcome.error.as_ref().filter(|error| reply::status(error) != StatusCode::OK) {
        return failure(error);
    }
    let max_output = sidecar.catalog.policy(None).limits.max_output;
    sized(reply::weight(&outcome), move || success(describe(outcome, max_output))).await
}

fn translate(sidecar: &Sidecar, program: Program) -> Result<handler_host::Request, Error> {
    let mut policy = sidecar.catalog.policy(None).clone();
    // The source holds the inputs, and stdout holds the result, so those limits apply to them.
    policy.limits.max_source = policy.limits.max_source.saturating_add(policy.limits.max_input);
    policy.limits.max_log = policy.limits.max_output;
    // Dify always asks for the network. It gets what the operator granted, which may be nothing.
    if program.enable_network != Some(true) {
        policy.grants.net.clear();
    }
    let mut body = RequestBody::default();
    let language = language(&program.language)?;
    body.language = Some(language.as_str().into());
    body.source = Some(match program.preload.filter(|preload| sidecar.options.dify_preload && !preload.is_empty()) {
        Some(preload) => preload + "\n" + &program.code,
        None => program.code,
    });
    body.return_files = Some(false);
    let imported =
        IMPORTED.iter().filter(|(of, name)| *of == language && body.source.iter().any(|source| source.contains(name)));
    let imported = Vec::from_iter(imported.map(|(_, name)| *name));
    let request = sidecar.catalog.inline_under(body, &policy)?.script(true);
    Ok(imported.into_iter().fold(request, handler_host::Request::already_imported))
}

fn language(name: &str) -> Result<Language, Error> {
    match name.parse() {
        Ok(language @ (Language::Python | Language::Node)) => Ok(language),
        _ => Err(malformed(format!("unsupported language {name:?}: expected python3 or nodejs"))),
    }
}

fn describe(outcome: Outcome, max_output: u64) -> Ran {
    // A log that was cut is its limit long, plus a note. `truncated` alone could stand for stderr.
    if outcome.ok && outcome.truncated && outcome.stdout.len() as u64 > max_output {
        let error = format!(
            "output_limit: the program printed more than {max_output} bytes (hint: only the operator can raise the `max_output` setting)"
        );
        return Ran { stdout: String::new(), stderr: outcome.stderr, error, exit_code: -1 };
    }
    let error = match (&outcome.error, outcome.exit_code) {
        (None, _) => String::new(),
        (Some(error), Some(code)) => {
            // An exception's traceback is on stderr already.
            let cause = if outcome.stderr.trim().is_empty() { error.to_string() } else { outcome.stderr.clone() };
            reply::with_hint(format_args!("exit code {code}\n{}", cause.trim_end()), error)
        }
        (Some(error), None) => reply::with_hint(format_args!("{}: {error}", error.kind), error),
    };
    Ran { stdout: outcome.stdout, stderr: outcome.stderr, error, exit_code: outcome.exit_code.unwrap_or(-1) }
}

#[derive(Deserialize)]
struct Wanted {
    language: String,
}

/// Lists the packages as a call sees them.
async fn dependencies(State(sidecar): State<Arc<Sidecar>>, query: Result<Query<Wanted>, QueryRejection>) -> Response {
    let request = match query.map_err(malformed).and_then(|wanted| language(&wanted.language)) {
        Ok(Language::Python) => handler_host::Request::new(Language::Python, LIST_PACKAGES),
        Ok(language) => handler_host::Request::new(language, LIST_NODE_PACKAGES),
        Err(error) => return refusal(&sidecar, &error),
    };
    sidecar.run(API, None, None, request).await.into_result().map_or_else(|error| failure(&error), success)
}

fn success(data: impl Serialize) -> Response {
    reply::json(StatusCode::OK, &Envelope { code: 0, message: "success".into(), data: Some(data) })
}

fn refusal(sidecar: &Sidecar, error: &Error) -> Response {
    sidecar.record_refusal(API, reply::status(error), None);
    failure(error)
}

fn failure(error: &Error) -> Response {
    let (status, code) = match error.kind {
        ErrorKind::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, 503),
        ErrorKind::InvalidRequest => (reply::status(error), reply::status(error).as_u16()),
        // Dify shows its user the message only if the status is 200.
        _ => (StatusCode::OK, 500),
    };
    let message = reply::with_hint(&error.message, error);
    let response = reply::json(status, &Envelope::<()> { code: -i32::from(code), message, data: None });
    match error.kind {
        ErrorKind::Overloaded => reply::with_header(response, axum::http::header::RETRY_AFTER, "1"),
        _ => response,
    }
}
