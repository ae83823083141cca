//! A `request` frame: any other route of our own API, such as those of sessions.

use axum::body::Body;
use axum::http::{Request, header};
use handler_host::{Error, ErrorKind, Json};
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::{Connection, Payload};
use crate::api::malformed;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Route {
    method: String,
    /// With its query.
    path: String,
    body: Option<Json>,
}

impl Connection {
    pub(super) async fn route(&self, id: u64, payload: Payload, cancel: &CancellationToken) {
        let cancelled = || Err(Error::new(ErrorKind::Cancelled, "the request was cancelled"));
        match cancel.run_until_cancelled(self.respond(payload)).await.unwrap_or_else(cancelled) {
            Ok(response) => self.send_last("response", id, &response).await,
            Err(error) => self.finish(id, self.refusal(error, None)).await,
        }
    }

    async fn respond(&self, payload: Payload) -> Result<Vec<u8>, Error> {
        let invalid = |why: &dyn std::fmt::Display| malformed(format!("the request is not valid: {why}"));
        let Payload { bytes, share } = payload;
        let Route { method, path, body } = serde_json::from_slice(&bytes).map_err(|why| invalid(&why))?;
        drop(bytes);
        if !path.starts_with("/v1/") {
            return Err(invalid(&"its path must start with /v1/"));
        }
        let request = Request::builder().method(&*method).uri(path).extension(share);
        let request = request.header(header::AUTHORIZATION, format!("Bearer {}", self.sidecar.token.expose()));
        let body = body.map_or_else(Body::empty, |json| json.as_str().to_owned().into());
        let request = request.body(body).map_err(|why| invalid(&why))?;
        let stopped = || Error::new(ErrorKind::Unavailable, "the server has stopped");
        let (head, body) = self.sidecar.accounts.upgrade().ok_or_else(stopped)?.answer(request).await.into_parts();
        if head.headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind != "application/json") {
            return Err(invalid(&"its route does not answer with JSON"));
        }
        let failed = |why| Error::new(ErrorKind::Internal, format!("cannot read the response: {why}"));
        let body = body.collect().await.map_err(failed)?.to_bytes();
        let start = format!(r#"{{"status":{},"body":"#, head.status.as_u16());
        Ok([start.as_bytes(), if body.is_empty() { b"null" } else { &body }, b"}"].concat())
    }
}
