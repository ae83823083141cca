//! A session's live output, JSON lines and status as server-sent events.

use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use axum::http::{HeaderMap, HeaderName};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use handler_host::session::Event;
use handler_host::{Error, Outcome};
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;

use super::{Name, Session};
use crate::api::malformed;
use crate::reply::with_header;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Resume {
    /// As the header `Last-Event-ID`, which wins. With 0 the events start with the transcript; by default, from now.
    after: Option<u64>,
}

/// Follow a session or a mirror, which need not exist yet.
#[utoipa::path(get, path = "/v1/sessions/{name}/events", operation_id = "session_events", params(Name, Resume),
    responses(
        (status = 200, description = "The events `status`, `output`, `json` and `gap`.", body = String,
            content_type = "text/event-stream"),
        (status = 400, description = "The name or the id is malformed.", body = Outcome),
    ))]
pub(super) async fn follow(
    session: Session,
    headers: HeaderMap,
    query: Result<Query<Resume>, QueryRejection>,
) -> Response {
    let subscribed = async { session.sessions.subscribe(&session.name, resume_after(&headers, query)?).await };
    let subscription = match subscribed.await {
        Ok(subscription) => subscription,
        Err(error) => return session.refuse(error),
    };
    let events = futures_util::stream::unfold(subscription, |mut subscription| async move {
        Some((word(subscription.next().await?), subscription))
    });
    // The comment sends the headers on their way, which tells the client that it is subscribed.
    let events = futures_util::stream::iter([Ok(sse::Event::default().comment("subscribed"))]).chain(events);
    let events = events.take_until(session.sidecar.revoked.clone().cancelled_owned());
    let response = Sse::new(events).keep_alive(KeepAlive::default()).into_response();
    with_header(response, HeaderName::from_static("x-accel-buffering"), "no")
}

fn resume_after(headers: &HeaderMap, query: Result<Query<Resume>, QueryRejection>) -> Result<Option<u64>, Error> {
    let Query(Resume { after }) = query.map_err(malformed)?;
    let Some(id) = headers.get("last-event-id").filter(|id| !id.is_empty()) else { return Ok(after) };
    let id = id.to_str().ok().and_then(|id| id.parse().ok());
    id.map(Some).ok_or_else(|| malformed("Last-Event-ID is not the id of one of our events"))
}

fn word(event: Event) -> Result<sse::Event, axum::Error> {
    let named = |name: &str, id: u64| sse::Event::default().event(name).id(id.to_string());
    match event {
        Event::Output { id, text, .. } => named("output", id).json_data(json!({"text": text})),
        Event::Json { id, value, .. } => Ok(named("json", id).data(value.as_str())),
        Event::Gap { id, bytes, .. } => named("gap", id).json_data(json!({"bytes": bytes})),
        Event::Status(status) => sse::Event::default().event("status").json_data(status),
        _ => Ok(sse::Event::default().comment("")),
    }
}
