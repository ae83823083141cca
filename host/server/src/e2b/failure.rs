//! Refusals, in each of the forms that the SDKs read.

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use handler_host::Error;
use serde_json::{Value, json};

use super::connect;
use crate::reply;

/// A route returns this, and its gate gives it the form that the request calls for.
#[derive(Debug, Clone)]
pub(super) struct Failure {
    pub(super) status: StatusCode,
    message: String,
}

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// JSON with a numeric code.
    Rest,
    Text,
    /// Connect's JSON, whose code is a word.
    Unary,
    /// The last message of a Connect stream.
    Stream,
}

impl Form {
    /// For a request to a sandbox.
    pub(super) fn of(path: &str, headers: &HeaderMap) -> Self {
        let kind = headers.get(header::CONTENT_TYPE);
        match path.split(['/', '.']).nth(1) {
            _ if kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/connect+")) => Self::Stream,
            Some("process" | "filesystem") => Self::Unary,
            Some("execute" | "contexts") => Self::Text,
            _ => Self::Rest,
        }
    }
}

impl Failure {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(super) fn not_offered(what: &str) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("this server does not offer {what}"))
    }

    /// The SDKs know a dead sandbox by this status and the words "was not found".
    pub(super) fn no_sandbox(ending: Option<&str>) -> Self {
        let reason = ending.map(|reason| format!(", because it has ended: {reason}")).unwrap_or_default();
        Self::new(StatusCode::BAD_GATEWAY, format!("The sandbox was not found{reason}"))
    }

    pub(super) fn is_not_found(&self) -> bool {
        self.status == StatusCode::NOT_FOUND
    }

    pub(super) fn for_connect(&self) -> Value {
        let code = match self.status.as_u16() {
            400 | 413 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            408 | 504 => "deadline_exceeded",
            409 => "already_exists",
            422 => "out_of_range",
            429 | 507 => "resource_exhausted",
            405 | 501 => "unimplemented",
            502 | 503 => "unavailable",
            _ => "internal",
        };
        json!({"code": code, "message": self.message})
    }

    pub(super) fn render(self, form: Form) -> Response {
        match form {
            Form::Rest => reply::json(self.status, &json!({"code": self.status.as_u16(), "message": self.message})),
            Form::Text => (self.status, self.message).into_response(),
            Form::Unary => reply::json(self.status, &self.for_connect()),
            Form::Stream => connect::respond(connect::last_frame(Some(&self))),
        }
    }

    /// The one that a route or its guard gave, if any.
    pub(super) fn take_from(answered: Result<Response, Error>) -> Result<Response, Self> {
        let mut response = answered?;
        response.extensions_mut().remove().map_or(Ok(response), Err)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match (error.type_name.as_deref(), reply::status(&error)) {
            (Some("SandboxEnded"), _) => return Self::no_sandbox(error.message.split_once(": ").map(|(_, why)| why)),
            (Some("AlreadyExists"), _) => StatusCode::CONFLICT,
            (Some("StorageFull"), _) => StatusCode::INSUFFICIENT_STORAGE,
            (_, StatusCode::OK) => StatusCode::UNPROCESSABLE_ENTITY,
            (_, status) => status,
        };
        Self::new(status, reply::with_hint(&error.message, &error))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}
