//! `GET /v1/connect`, which turns an HTTP connection into a client's.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use handler_host::Outcome;

use super::PROTOCOL;
use crate::Sidecar;
use crate::api::malformed;
use crate::reply;

/// Marks a response after which the connection is this caller's.
#[derive(Clone)]
pub(crate) struct Upgraded(pub(crate) Arc<Sidecar>);

/// Switch to the connection protocol, which carries many calls at once and their host functions.
#[utoipa::path(
    get,
    path = "/v1/connect",
    params(("Upgrade" = String, Header, description = "`handler/1`.")),
    responses(
        (status = 101, description = "Frames follow, starting with the host's `hello`."),
        (status = 400, description = "The `Upgrade` header is missing, or names no version that the host speaks.", body = Outcome),
    ),
)]
pub(crate) async fn connect(State(sidecar): State<Arc<Sidecar>>, headers: HeaderMap) -> Response {
    let ours = format!("handler/{PROTOCOL}");
    let offered = headers.get(header::UPGRADE).and_then(|value| value.to_str().ok());
    let error = match offered {
        Some(list) if list.split(',').any(|name| name.trim().eq_ignore_ascii_case(&ours)) => {
            let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, &ours)];
            return (StatusCode::SWITCHING_PROTOCOLS, headers, axum::Extension(Upgraded(sidecar))).into_response();
        }
        Some(_) => malformed(format!("this host, version {}, speaks only {ours}", env!("CARGO_PKG_VERSION")))
            .with_hint("upgrade the host, or use a client of its version"),
        None => malformed(format!("this route needs the header `Upgrade: {ours}`"))
            .with_hint("a proxy in between must pass on the Upgrade and Connection headers"),
    };
    reply::refusal(&sidecar, error)
}
