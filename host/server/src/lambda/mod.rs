//! AWS Lambda's Invoke API, for named handlers.

mod functions;
mod signature;

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use base64::prelude::{BASE64_STANDARD, Engine};
use handler_host::{Error, ErrorKind, Json, Outcome, RequestBody};
use serde_json::json;

use self::functions::{Qualified, VERSION};
use self::signature::Claim;
pub(crate) use self::signature::{is_signed, key_id};
use crate::api::{malformed, named_request};
use crate::guard::{BodyShare, Buffered};
use crate::reply::{self, with_header};
use crate::runs::{self, Refusal};
use crate::sidecar::sized;
use crate::{Sidecar, guard};

const API: &str = "lambda";
const LOG_TAIL: usize = 4096;
const MAX_CLIENT_CONTEXT: usize = 3583;

const ERROR_TYPE: HeaderName = HeaderName::from_static("x-amzn-errortype");
const EXECUTED_VERSION: HeaderName = HeaderName::from_static("x-amz-executed-version");
const FUNCTION_ERROR: HeaderName = HeaderName::from_static("x-amz-function-error");
const LOG_RESULT: HeaderName = HeaderName::from_static("x-amz-log-result");
const REQUEST_ID: HeaderName = HeaderName::from_static("x-amzn-requestid");

pub(crate) fn routes() -> Router<Arc<Sidecar>> {
    // Some releases of n8n put a second slash between the endpoint and the path.
    let routes = ["/2015-03-31/functions", "//2015-03-31/functions"].into_iter().fold(Router::new(), |router, root| {
        router
            .route(root, get(functions::list))
            .route(&format!("{root}/"), get(functions::list))
            .route(&format!("{root}/{{name}}"), get(functions::get))
            .route(&format!("{root}/{{name}}/configuration"), get(functions::get_configuration))
            .route(&format!("{root}/{{name}}/invocations"), post(invoke))
    });
    routes.method_not_allowed_fallback(wrong_method)
}

async fn wrong_method(State(sidecar): State<Arc<Sidecar>>, method: Method, uri: Uri) -> Response {
    unknown_operation(&sidecar, StatusCode::METHOD_NOT_ALLOWED, &method, &uri)
}

/// In words that an AWS SDK shows. A bare status would send its user looking for a fault in the key.
pub(crate) fn unknown_operation(sidecar: &Sidecar, status: StatusCode, method: &Method, uri: &Uri) -> Response {
    sidecar.record_refusal(API, status, None);
    let known = "Invoke, ListFunctions, GetFunction and GetFunctionConfiguration";
    let message = format!("{method} {} is none of the AWS operations that this server has: {known}", uri.path());
    let body = json!({"Type": "User", "message": message});
    with_header(reply::json(status, &body), ERROR_TYPE, "UnknownOperationException")
}

pub(crate) async fn gate(State(sidecar): State<Arc<Sidecar>>, request: Request, next: Next) -> Response {
    let admitted = if guard::has_bearer(&sidecar, request.headers()) {
        guard::buffer(&sidecar, request).await
    } else {
        check_signature(&sidecar, request).await
    };
    guard::pass(admitted, next).await.unwrap_or_else(|error| refusal(&sidecar, &error))
}

async fn check_signature(sidecar: &Sidecar, request: Request) -> Result<Buffered, Error> {
    let (head, body) = request.into_parts();
    let claim = Claim::from_headers(&head.headers)?;
    let (body, _counted) = guard::read_unverified(sidecar, body).await?;
    let token = sidecar.token.clone();
    let length = body.len();
    let verify = move || claim.verify(&head, &body, &token).map(|()| Request::from_parts(head, body.into()));
    let request = sized(length, verify).await?;
    let share = sidecar.admitted_bodies.empty_share();
    share.cover(length as u64)?;
    Ok((request, share))
}

enum Invocation {
    RequestResponse,
    Event,
    DryRun,
}

impl Invocation {
    fn from_headers(headers: &HeaderMap) -> Result<Self, Error> {
        match headers.get("x-amz-invocation-type").map(|value| value.as_bytes()) {
            None | Some(b"RequestResponse") => Ok(Self::RequestResponse),
            Some(b"Event") => Ok(Self::Event),
            Some(b"DryRun") => Ok(Self::DryRun),
            Some(_) => Err(malformed("X-Amz-Invocation-Type must be RequestResponse, Event or DryRun")),
        }
    }
}

async fn invoke(
    State(sidecar): State<Arc<Sidecar>>,
    function: Result<Path<String>, PathRejection>,
    query: Result<Query<Qualified>, QueryRejection>,
    headers: HeaderMap,
    share: BodyShare,
    event: Bytes,
) -> Response {
    let translated = async {
        let (name, invocation) = (functions::name(function, query)?, Invocation::from_headers(&headers)?);
        let mut body = RequestBody::default();
        (body.handler, body.return_files) = (Some(name.clone()), Some(false));
        // Lambda passes it to synchronous calls alone.
        let client = client_context(&headers)?.filter(|_| matches!(invocation, Invocation::RequestResponse));
        // Parsing copies a payload that is shared, so only one that will be stored is kept.
        let stored = (matches!(invocation, Invocation::Event) && sidecar.runs.has_store()).then(|| event.clone());
        let request = named_request(&sidecar, body, event).await?;
        Ok((client.into_iter().fold(request, handler_host::Request::client_context), name, invocation, stored))
    };
    let (request, name, invocation, stored) = match translated.await {
        Ok(translated) => translated,
        Err(error) => return refusal(&sidecar, &error),
    };
    let outcome = match invocation {
        Invocation::DryRun => return StatusCode::NO_CONTENT.into_response(),
        Invocation::RequestResponse => sidecar.run(API, Some(name), None, share.count_output(request)).await,
        Invocation::Event if let Some(payload) = stored => {
            return match runs::submit_event(&sidecar, name, request, payload, share.0).await {
                Ok(id) => with_header(StatusCode::ACCEPTED.into_response(), REQUEST_ID, &id),
                Err(Refusal::Request(error)) => refusal(&sidecar, &error),
                Err(Refusal::Admission(outcome)) => {
                    let id = outcome.id.clone();
                    with_header(answer(*outcome, false), REQUEST_ID, &id)
                }
            };
        }
        Invocation::Event => {
            // Nobody waits for it, and nobody gets its output.
            let tracked = sidecar.start(API, Some(name), request.exclude_queue_time(true)).await;
            if !tracked.call.was_refused() {
                let accepted = with_header(StatusCode::ACCEPTED.into_response(), REQUEST_ID, tracked.call.id());
                sidecar.tasks.spawn(async move {
                    let _counted = share;
                    tracked.outcome().await;
                });
                return accepted;
            }
            tracked.outcome().await
        }
    };
    let id = outcome.id.clone();
    with_header(answer(outcome, headers.get("x-amz-log-type").is_some_and(|value| value == "Tail")), REQUEST_ID, &id)
}

fn client_context(headers: &HeaderMap) -> Result<Option<Json>, Error> {
    let Some(header) = headers.get("x-amz-client-context").filter(|header| !header.is_empty()) else { return Ok(None) };
    let json = BASE64_STANDARD.decode(header.as_bytes()).ok().and_then(|bytes| Json::from_bytes(bytes).ok());
    let object = json.filter(|json| header.len() <= MAX_CLIENT_CONTEXT && json.as_str().starts_with('{'));
    let invalid = || {
        malformed(format!("the client context must be a JSON object, as at most {MAX_CLIENT_CONTEXT} bytes of base64"))
    };
    object.map(Some).ok_or_else(invalid)
}

fn answer(outcome: Outcome, with_logs: bool) -> Response {
    let logs = with_logs.then(|| log_tail(&outcome));
    let id = outcome.id.clone();
    let mut response = match outcome.into_result() {
        Ok(output) => reply::json_text(StatusCode::OK, Bytes::from_owner(Payload(output))),
        Err(error) if reply::status(&error) != StatusCode::OK => return service_error(&error),
        Err(error) => {
            with_header(reply::json(StatusCode::OK, &function_error(&error, &id)), FUNCTION_ERROR, "Unhandled")
        }
    };
    if let Some(logs) = logs {
        response = with_header(response, LOG_RESULT, &logs);
    }
    with_header(response, EXECUTED_VERSION, VERSION)
}

/// Lends a result's text to the response, so that it is not copied.
struct Payload(Json);

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        self.0.as_str().as_bytes()
    }
}

fn log_tail(outcome: &Outcome) -> String {
    fn tail(text: &str, length: usize) -> &str {
        &text[text.ceil_char_boundary(text.len().saturating_sub(length))..]
    }
    let stderr = tail(&outcome.stderr, LOG_TAIL);
    BASE64_STANDARD.encode([tail(&outcome.stdout, LOG_TAIL - stderr.len()), stderr].concat())
}

fn function_error(error: &Error, id: &str) -> serde_json::Value {
    // Lambda's own names where it has them, since retry rules match on these.
    let error_type = match (error.kind, &error.type_name) {
        (ErrorKind::Exception, Some(name)) => name,
        (ErrorKind::Load, Some(name)) if name.ends_with("Error") => "Runtime.UserCodeSyntaxError",
        (ErrorKind::Load, _) => "Runtime.HandlerNotFound",
        (ErrorKind::InvalidOutput, _) => "Runtime.MarshalError",
        (ErrorKind::Exited, _) => "Runtime.ExitError",
        (ErrorKind::MemoryLimit, _) => "Runtime.OutOfMemory",
        (ErrorKind::OutputLimit, _) => "Function.ResponseSizeTooLarge",
        (ErrorKind::Timeout, _) => "Sandbox.Timedout",
        (kind, _) => kind.as_str(),
    };
    let stack: Vec<_> = error.traceback.iter().flat_map(|traceback| traceback.lines()).collect();
    json!({
        "errorMessage": error.message,
        "errorType": error_type,
        "requestId": id,
        "stackTrace": stack,
        "errorKind": error.kind,
        "hint": error.hint,
    })
}

fn refusal(sidecar: &Sidecar, error: &Error) -> Response {
    let response = service_error(error);
    sidecar.record_refusal(API, response.status(), None);
    response
}

fn service_error(error: &Error) -> Response {
    let status = reply::status(error);
    let exception = match status {
        StatusCode::BAD_REQUEST => "InvalidRequestContentException",
        StatusCode::UNAUTHORIZED => "InvalidSignatureException",
        StatusCode::FORBIDDEN => "AccessDeniedException",
        StatusCode::NOT_FOUND => "ResourceNotFoundException",
        StatusCode::REQUEST_TIMEOUT => "RequestTimeoutException",
        StatusCode::PAYLOAD_TOO_LARGE => "RequestTooLargeException",
        StatusCode::TOO_MANY_REQUESTS => "TooManyRequestsException",
        _ => "ServiceException",
    };
    // AWS answers a signature that is missing or wrong with 403.
    let status = if status == StatusCode::UNAUTHORIZED { StatusCode::FORBIDDEN } else { status };
    let side = if status.is_server_error() { "Service" } else { "User" };
    let body = json!({"Type": side, "message": reply::with_hint(&error.message, error)});
    with_header(reply::json(status, &body), ERROR_TYPE, exception)
}

#[cfg(test)]
mod tests;
