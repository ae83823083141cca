//! E2B's API, as its SDKs speak it.
//!
//! An account's key opens the calls that make, list and kill sandboxes. All else carries a sandbox's own tokens.

mod bash_cell;
mod code;
mod code_lines;
mod commands;
mod connect;
mod failure;
mod filesystem;
mod gate;
mod lifecycle;
mod listing;
mod registry;
mod running;
mod transfer;
mod watch;
mod wishes;

use axum::body::Bytes;
use axum::http::StatusCode;
use axum::response::Response;
use serde::de::DeserializeOwned;

use self::failure::Failure;
pub(crate) use self::gate::{is_for_sandbox, sandbox_router};
pub(crate) use self::lifecycle::{account_routes, bare_key};
pub(crate) use self::registry::Registry;
use crate::api::parse_request;
use crate::reply;
use crate::sidecar::sized;

const API: &str = "e2b";

type Answer = Result<Response, Failure>;

/// An empty body counts as an empty object.
async fn parse<T: DeserializeOwned + Send + 'static>(body: Bytes) -> Result<T, Failure> {
    let read = |body: &[u8]| {
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        parse_request(if text.is_empty() { b"{}" } else { text })
    };
    let parsed = sized(body.len(), move || read(&body)).await;
    parsed.map_err(|error| Failure::invalid(error.message))
}

fn ok(value: &impl serde::Serialize) -> Answer {
    Ok(reply::json(StatusCode::OK, value))
}

/// A caller's text, cut for a message.
fn shown(text: &str) -> &str {
    &text[..text.floor_char_boundary(128)]
}
