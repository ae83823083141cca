//! What a request passes before any route sees it: the token, and the limits on its body.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::Response;
use handler_host::{Error, ErrorKind};
use http_body_util::BodyExt;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout};

use crate::Sidecar;
use crate::reply::{self, TOO_LARGE, TOO_SLOW, UNAUTHORIZED, invalid};

/// The slowest that a body may arrive once `client_timeout` has passed, in bytes a second.
const SLOWEST: u64 = 64 << 10;
/// How much of an unverified body is outside the shared budget, so that strangers cannot lock small calls out.
const UNCOUNTED: usize = 64 << 10;

/// Guards our own API, and the routes mounted beside it.
pub(crate) async fn bearer(State(sidecar): State<Arc<Sidecar>>, request: Request, next: Next) -> Response {
    let admitted = if has_bearer(&sidecar, request.headers()) {
        buffer(&sidecar, request).await
    } else {
        Err(unauthorized("the token is missing or wrong").with_hint("send the header `Authorization: Bearer TOKEN`"))
    };
    match admitted {
        Ok(request) => next.run(request).await,
        Err(error) => reply::refusal(&sidecar, error),
    }
}

pub(crate) fn has_bearer(sidecar: &Sidecar, headers: &HeaderMap) -> bool {
    const SCHEME: &[u8] = b"bearer ";
    let parts = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(SCHEME.len()));
    parts
        .is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case(SCHEME) && sidecar.token.matches(token.trim_ascii()))
}

pub(crate) fn unauthorized(message: impl Into<String>) -> Error {
    let mut error = Error::new(ErrorKind::Denied, message);
    error.type_name = Some(UNAUTHORIZED.into());
    error
}

/// The request of a client that has shown the token, with its whole body in memory.
pub(crate) async fn buffer(sidecar: &Sidecar, request: Request) -> Result<Request, Error> {
    let (head, body) = request.into_parts();
    let room = body.size_hint().lower().min(sidecar.options.max_body);
    Ok(Request::from_parts(head, read(sidecar, body, room as usize, |_| Ok(())).await?.into()))
}

/// The body of a client whose signature covers it. Until the permit is dropped, it counts against a shared budget.
pub(crate) async fn read_unverified(
    sidecar: &Sidecar,
    body: Body,
) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>), Error> {
    let mut held: Option<SemaphorePermit<'_>> = None;
    let charge = |length: usize| {
        let owed = length.saturating_sub(UNCOUNTED + held.as_ref().map_or(0, SemaphorePermit::num_permits));
        let more = u32::try_from(owed).ok().and_then(|owed| sidecar.unverified_bytes.try_acquire_many(owed).ok());
        let more =
            more.ok_or_else(|| Error::new(ErrorKind::Overloaded, "too many large bodies are arriving at once"))?;
        match &mut held {
            Some(held) => held.merge(more),
            None => held = Some(more),
        }
        Ok(())
    };
    let bytes = read(sidecar, body, 0, charge).await?;
    Ok((bytes, held))
}

/// Reads a body within the limits. `may_grow_to` is asked before each piece is kept.
async fn read(
    sidecar: &Sidecar,
    mut body: Body,
    room: usize,
    mut may_grow_to: impl FnMut(usize) -> Result<(), Error>,
) -> Result<Vec<u8>, Error> {
    let (limit, patience) = (sidecar.options.max_body, sidecar.options.client_timeout);
    let too_large = || {
        invalid(TOO_LARGE, format!("the body is past the limit of {limit} bytes"))
            .with_hint("the operator can raise max_body under [serve] in the settings")
    };
    if body.size_hint().lower() > limit {
        return Err(too_large());
    }
    let (mut bytes, started) = (Vec::with_capacity(room), Instant::now());
    loop {
        let allowed = patience.saturating_add(Duration::from_millis(bytes.len() as u64 * 1000 / SLOWEST));
        let frame = match timeout(patience.min(allowed.saturating_sub(started.elapsed())), body.frame()).await {
            Err(_) => return Err(invalid(TOO_SLOW, "the body arrived too slowly")),
            Ok(None) => return Ok(bytes),
            Ok(Some(Err(why))) => {
                return Err(Error::new(ErrorKind::InvalidRequest, format!("cannot read the body: {why}")));
            }
            Ok(Some(Ok(frame))) => frame,
        };
        let Some(data) = frame.data_ref() else { continue };
        if (bytes.len() + data.len()) as u64 > limit {
            return Err(too_large());
        }
        may_grow_to(bytes.len() + data.len())?;
        bytes.extend_from_slice(data);
    }
}
