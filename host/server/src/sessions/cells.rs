//! A session's cells.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use handler_host::session::{Cell, CellEvent, CellReply, RunningCell};
use handler_host::{Error, Language, Outcome};
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use super::bodies::parse;
use super::{Name, Session};
use crate::api::malformed;
use crate::hints::for_operator;
use crate::reply::{self, with_header};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SessionCell)]
pub(crate) struct CellBody {
    /// What to run. Without it, the request waits for the last cell in this language.
    code: Option<String>,
    /// `python`, which is the default, `node` or `typescript`.
    language: Option<String>,
    /// How long to wait for the cell's end, in place of the server's wait. The cell goes on after that.
    pub(crate) wait_ms: Option<u64>,
    /// How long the cell may run before it is interrupted. The server's cap on a call's time limit is the default.
    pub(crate) timeout_ms: Option<u64>,
    /// Variables for this cell only.
    env: Option<BTreeMap<String, String>>,
    /// Packages to add to the session first.
    packages: Option<Vec<String>>,
    /// Without `code`, whether to interrupt the last cell in this language.
    interrupt: Option<bool>,
}

impl CellBody {
    fn language(&self) -> Result<Language, Error> {
        self.language.as_deref().map_or(Ok(Language::Python), str::parse)
    }

    pub(crate) fn into_cell(self) -> Result<Cell, Error> {
        if self.interrupt == Some(true) {
            return Err(malformed("`interrupt` stops the running cell, and takes no `code`"));
        }
        let mut cell = Cell::new(self.language()?, self.code.ok_or_else(|| malformed("a cell needs `code`"))?);
        for (name, value) in self.env.into_iter().flatten() {
            cell = cell.env(name, value);
        }
        cell = self.packages.into_iter().flatten().fold(cell, Cell::package);
        cell = self.wait_ms.map(Duration::from_millis).into_iter().fold(cell, Cell::wait);
        Ok(self.timeout_ms.map(Duration::from_millis).into_iter().fold(cell, Cell::timeout))
    }
}

/// Puts a hint in the words of our own API.
pub(crate) fn worded(mut reply: CellReply) -> CellReply {
    if let Some(error) = &mut reply.error {
        error.word_hint(for_operator);
    }
    reply
}

/// Run a cell in a session's kept interpreter, wait for the last one, or interrupt it. Code starts the session if need be.
#[utoipa::path(post, path = "/v1/sessions/{name}/cells", operation_id = "session_cell", params(Name),
    request_body = CellBody,
    responses(
        (status = 200, description = "`state` says why the call returned. A stream has the events `stdout`, `stderr` and \
            `display`, and last `reply`.", content((CellReply = "application/json"), (String = "text/event-stream"))),
        (status = 404, description = "There is no cell to wait for.", body = Outcome),
        (status = "default", description = "Nothing was run.", body = Outcome),
    ))]
pub(super) async fn cells(session: Session, headers: HeaderMap, body: Bytes) -> Response {
    answer(&session, &headers, &body).await.unwrap_or_else(|error| session.refuse(error))
}

async fn answer(session: &Session, headers: &HeaderMap, body: &[u8]) -> Result<Response, Error> {
    let (Session { sessions, name, .. }, waiting) = (session, session.waiting.token());
    let body: CellBody = parse(body)?;
    if crate::events::are_wanted(headers) {
        return Ok(stream(session, sessions.start_cell(name, body.into_cell()?).await?, waiting));
    }
    let reply = match body {
        CellBody { code: Some(_), .. } => sessions.cell(name, body.into_cell()?).await?,
        CellBody { timeout_ms: None, env: None, packages: None, interrupt, wait_ms, .. } => match interrupt {
            Some(true) => sessions.interrupt_cell(name, body.language()?).await?,
            _ => sessions.wait_for_cell(name, body.language()?, wait_ms.map(Duration::from_millis)).await?,
        },
        _ => return Err(malformed("`timeout_ms`, `env` and `packages` need `code`")),
    };
    Ok(reply::json(StatusCode::OK, &worded(reply)))
}

/// A client that hangs up interrupts the cell. `held` lasts as long as the stream.
fn stream(session: &Session, running: RunningCell, held: impl Send + 'static) -> Response {
    let named = |name: &str| sse::Event::default().event(name);
    let events = futures_util::stream::unfold(Some((running, held)), move |state| async move {
        let (running, held) = state?;
        let event = match running.next().await {
            Some(CellEvent::Stdout(text)) => named("stdout").json_data(json!({"text": text})),
            Some(CellEvent::Stderr(text)) => named("stderr").json_data(json!({"text": text})),
            Some(CellEvent::Display(display)) => named("display").json_data(display),
            Some(_) => Ok(sse::Event::default().comment("")),
            None => return Some((named("reply").json_data(worded(running.reply().await)), None)),
        };
        Some((event, Some((running, held))))
    });
    let events = events.take_until(session.sidecar.revoked.clone().cancelled_owned());
    let response = Sse::new(events).keep_alive(KeepAlive::default()).into_response();
    with_header(response, HeaderName::from_static("x-accel-buffering"), "no")
}
