//! The routes under `/v1/sessions`.

mod bodies;
pub(crate) mod cells;
mod events;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use handler_host::session::{Lines, Reply, Sessions, Start, Status};
use handler_host::{Error, ErrorKind, Outcome};
use serde::Serialize;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use utoipa::{IntoParams, OpenApi, ToSchema};

use self::bodies::{ExecBody, InputBody, Range, Record, parse};
use crate::Sidecar;
use crate::api::malformed;
use crate::reply::{self, NOT_FOUND, invalid};

/// How long stopping a session may take.
const STOP_TIME: Duration = Duration::from_secs(5);

#[derive(OpenApi)]
#[openapi(paths(list, start, status, stop, exec, cells::cells, input, lines, append, clear, events::follow))]
pub(crate) struct Description;

/// One account's sessions.
#[derive(Clone)]
pub(crate) struct SessionRoutes {
    pub(crate) sessions: Sessions,
    /// The `exec` calls and cells in flight.
    pub(crate) waiting: TaskTracker,
}

impl SessionRoutes {
    /// Once `ending` is cancelled, the commands that callers are waiting for may finish, and the sessions then stop.
    pub(crate) fn new(sessions: Sessions, sidecar: &Sidecar, ending: &CancellationToken) -> Self {
        let shared = Self { sessions, waiting: TaskTracker::new() };
        let Self { sessions, waiting } = shared.clone();
        let (ending, patience) = (ending.clone(), sidecar.options.drain_timeout.saturating_sub(STOP_TIME));
        sidecar.tasks.spawn(async move {
            ending.cancelled().await;
            waiting.close();
            let _ = tokio::time::timeout(patience, waiting.wait()).await;
            sessions.shutdown().await;
        });
        shared
    }

    /// Gives the sessions, with the settings of `new`.
    pub(crate) fn reconfigure(&self, new: &Sessions) -> Sessions {
        self.sessions.reconfigure(new);
        self.sessions.clone()
    }

    pub(crate) fn routes(&self) -> Router<Arc<Sidecar>> {
        let routes = Router::new()
            .route("/v1/sessions", get(list))
            .route("/v1/sessions/{name}", get(status).put(start).delete(stop))
            .route("/v1/sessions/{name}/exec", post(exec))
            .route("/v1/sessions/{name}/cells", post(cells::cells))
            .route("/v1/sessions/{name}/input", post(input))
            .route("/v1/sessions/{name}/lines", get(lines).post(append).delete(clear))
            .route("/v1/sessions/{name}/events", get(events::follow));
        routes.layer(Extension(self.clone()))
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
struct Name {
    /// The session's name or number: 1 to 64 letters, digits, `.`, `_` and `-`.
    #[expect(dead_code, reason = "it only describes the path")]
    name: String,
}

/// The session that a request's path names.
struct Session {
    name: String,
    sessions: Sessions,
    waiting: TaskTracker,
    sidecar: Arc<Sidecar>,
}

impl FromRequestParts<Arc<Sidecar>> for Session {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, sidecar: &Arc<Sidecar>) -> Result<Self, Response> {
        let name = Path::from_request_parts(parts, sidecar).await;
        let Path(name) = name.map_err(|why| reply::refusal(sidecar, malformed(why)))?;
        let shared = Extension::from_request_parts(parts, sidecar).await;
        let Extension(SessionRoutes { sessions, waiting }) = shared.map_err(IntoResponse::into_response)?;
        if !sidecar.catalog.ceiling().allow_sessions {
            return Err(reply::refusal(sidecar, Error::new(ErrorKind::Denied, "this caller may not use sessions")));
        }
        Ok(Self { name, sessions, waiting, sidecar: sidecar.clone() })
    }
}

impl Session {
    fn refuse(&self, mut error: Error) -> Response {
        // Its status would be 200, which here promises a reply.
        if error.kind == ErrorKind::Cancelled {
            error.kind = ErrorKind::Unavailable;
        }
        reply::refusal(&self.sidecar, error)
    }

    fn answer(&self, result: Result<Option<impl Serialize>, Error>) -> Response {
        match result {
            Ok(Some(value)) => reply::json(StatusCode::OK, &value),
            Ok(None) => self.refuse(invalid(NOT_FOUND, format!("there is no session named {:?}", self.name))),
            Err(error) => self.refuse(error),
        }
    }

    /// Answers a change to the transcript with its new length.
    async fn changed(&self, result: Result<(), Error>) -> Response {
        match result {
            Ok(()) => self.answer(self.sessions.lines(&self.name, 0, 0).await),
            Err(error) => self.refuse(error),
        }
    }
}

#[derive(Serialize, ToSchema)]
struct SessionList {
    sessions: Vec<Status>,
}

/// List the sessions, alive and ended.
#[utoipa::path(get, path = "/v1/sessions", operation_id = "list_sessions",
    responses((status = 200, description = "By name.", body = SessionList)))]
async fn list(Extension(shared): Extension<SessionRoutes>) -> Response {
    reply::json(StatusCode::OK, &SessionList { sessions: shared.sessions.list() })
}

/// Start a session, or leave one that is running or has finished alone.
#[utoipa::path(put, path = "/v1/sessions/{name}", operation_id = "start_session", params(Name),
    request_body = Option<Start>,
    responses(
        (status = 200, description = "It is running or done.", body = Status),
        (status = "default", description = "It could not start.", body = Outcome),
    ))]
async fn start(session: Session, body: Bytes) -> Response {
    session.answer(async { session.sessions.start(&session.name, parse(&body)?).await.map(Some) }.await)
}

/// A session's status.
#[utoipa::path(get, path = "/v1/sessions/{name}", operation_id = "session_status", params(Name),
    responses(
        (status = 200, description = "The status.", body = Status),
        (status = 404, description = "There is no such session.", body = Outcome),
    ))]
async fn status(session: Session) -> Response {
    session.answer(Ok(session.sessions.status(&session.name)))
}

/// Stop a session and everything that it started. Its transcript stays.
#[utoipa::path(delete, path = "/v1/sessions/{name}", operation_id = "stop_session", params(Name),
    responses(
        (status = 200, description = "It is done.", body = Status),
        (status = 404, description = "There is no such session.", body = Outcome),
    ))]
async fn stop(session: Session) -> Response {
    session.answer(Ok(session.sessions.stop(&session.name).await))
}

/// Run code in a session, read its output, or reset it. Code and a reset start the session if need be.
#[utoipa::path(post, path = "/v1/sessions/{name}/exec", operation_id = "session_exec", params(Name),
    request_body = ExecBody,
    responses(
        (status = 200, description = "`state` says why the call returned.", body = Reply),
        (status = 404, description = "`output` was asked of a session that never existed.", body = Outcome),
        (status = "default", description = "Nothing was run.", body = Outcome),
    ))]
async fn exec(session: Session, body: Bytes) -> Response {
    let _waiting = session.waiting.token();
    let exec = parse(&body).and_then(ExecBody::into_exec);
    session.answer(async { session.sessions.exec(&session.name, exec?).await.map(Some) }.await)
}

/// Send keys, a signal or a new size to a session's terminal.
#[utoipa::path(post, path = "/v1/sessions/{name}/input", operation_id = "session_input", params(Name),
    request_body = InputBody,
    responses(
        (status = 200, description = "It was applied, is waiting for its turn, or was a duplicate.", body = Status),
        (status = 429, description = "The buffer is full.", body = Outcome),
        (status = "default", description = "It was refused.", body = Outcome),
    ))]
async fn input(session: Session, body: Bytes) -> Response {
    let input = parse(&body).and_then(InputBody::into_input);
    session.answer(input.and_then(|(input, number)| session.sessions.input(&session.name, input, number)))
}

/// Read non-blank lines of a transcript.
#[utoipa::path(get, path = "/v1/sessions/{name}/lines", operation_id = "session_lines", params(Name, Range),
    responses(
        (status = 200, description = "The lines, as plain text.", body = Lines),
        (status = 404, description = "There is no such transcript.", body = Outcome),
    ))]
async fn lines(session: Session, range: Result<Query<Range>, QueryRejection>) -> Response {
    match range {
        Ok(Query(range)) => session.answer(session.sessions.lines(&session.name, range.offset, range.limit()).await),
        Err(why) => session.refuse(malformed(why)),
    }
}

/// Append to a transcript without publishing.
#[utoipa::path(post, path = "/v1/sessions/{name}/lines", operation_id = "append_session_lines", params(Name),
    request_body = Record,
    responses(
        (status = 200, description = "It is stored. `total` is the new number of lines.", body = Lines),
        (status = "default", description = "It was not stored.", body = Outcome),
    ))]
async fn append(session: Session, body: Bytes) -> Response {
    let text = parse(&body).and_then(Record::into_text);
    session.changed(async { session.sessions.append(&session.name, &text?).await }.await).await
}

/// Clear a transcript. Its session goes on.
#[utoipa::path(delete, path = "/v1/sessions/{name}/lines", operation_id = "clear_session_lines", params(Name),
    responses(
        (status = 200, description = "It was cleared.", body = Lines),
        (status = 404, description = "There is no such transcript.", body = Outcome),
    ))]
async fn clear(session: Session) -> Response {
    session.changed(session.sessions.clear(&session.name).await).await
}
