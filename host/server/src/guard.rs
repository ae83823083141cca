//! What a request passes before any route sees it: the token, and the limits on its body.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use handler_host::{Error, ErrorKind};
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout};

use crate::budget::Share;
use crate::counted_body::CountedBody;
use crate::reply::{self, TOO_LARGE, TOO_SLOW, UNAUTHORIZED, invalid};
use crate::{Sidecar, lambda};

/// The slowest that a body may arrive once `client_timeout` has passed, in bytes a second.
const SLOWEST: u64 = 64 << 10;

/// The routes that concern the whole server.
const FOR_OPERATOR: [&str; 2] = ["/metrics", crate::reload::PATH];

/// What a route that runs a call takes: its request's share of the budget, for the call's output to count in too.
pub(crate) type BodyShare = Extension<Arc<Share>>;

/// A request whose whole body is in memory, and counted.
pub(crate) type Buffered = (Request, Arc<Share>);

/// Guards our own API, and the routes mounted beside it.
pub(crate) async fn bearer(State(sidecar): State<Arc<Sidecar>>, request: Request, next: Next) -> Response {
    let admitted = if has_bearer(&sidecar, request.headers()) {
        match sidecar.host.tenant().is_some() && FOR_OPERATOR.contains(&request.uri().path()) {
            true => Err(Error::new(ErrorKind::Denied, "this route is the operator's")),
            false => buffer(&sidecar, request).await,
        }
    } else if lambda::is_signed(request.headers()) {
        return lambda::unknown_operation(&sidecar, StatusCode::FORBIDDEN, request.method(), request.uri());
    } else {
        Err(unauthorized("the token is missing or wrong").with_hint("send the header `Authorization: Bearer TOKEN`"))
    };
    pass(admitted, next).await.unwrap_or_else(|error| reply::refusal(&sidecar, error))
}

/// Runs the route. The share lasts until a large response has been written, or its client has gone.
pub(crate) async fn pass(admitted: Result<Buffered, Error>, next: Next) -> Result<Response, Error> {
    let (mut request, share) = admitted?;
    let only_reads = request.method().is_safe();
    request.extensions_mut().insert(share.clone());
    let response = next.run(request).await;
    let length = response.body().size_hint().exact();
    match length {
        Some(length) if only_reads => share.cover(length)?,
        // The route has acted, and a refusal would say that it had not.
        Some(length) => share.charge(length),
        None => {}
    }
    // The request's share is then free before its client hears, so that client's next request has the room.
    let is_small = length.is_some_and(|length| share.is_free(length));
    Ok(if is_small { response } else { response.map(|body| CountedBody::wrap(body, share)) })
}

pub(crate) fn bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    const SCHEME: &[u8] = b"bearer ";
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME).then(|| token.trim_ascii())
}

pub(crate) fn has_bearer(sidecar: &Sidecar, headers: &HeaderMap) -> bool {
    bearer_token(headers).is_some_and(|token| sidecar.token.matches(token))
}

pub(crate) fn unauthorized(message: impl Into<String>) -> Error {
    let mut error = Error::new(ErrorKind::Denied, message);
    error.type_name = Some(UNAUTHORIZED.into());
    error
}

/// The request of a client that has shown the token, with its whole body in memory.
pub(crate) async fn buffer(sidecar: &Sidecar, request: Request) -> Result<Buffered, Error> {
    let (head, body) = request.into_parts();
    // A request that came in a frame is counted already.
    let share = head.extensions.get::<Arc<Share>>().cloned().unwrap_or_else(|| sidecar.admitted_bodies.empty_share());
    let announced = body.size_hint().lower();
    let bytes = read(sidecar, body, announced, &share).await?;
    Ok((Request::from_parts(head, bytes.into()), share))
}

/// The body of a client whose signature covers it. Only the bytes that have arrived count, as anyone can announce more.
pub(crate) async fn read_unverified(sidecar: &Sidecar, body: Body) -> Result<(Vec<u8>, Arc<Share>), Error> {
    let share = sidecar.unverified_bodies.empty_share();
    Ok((read(sidecar, body, 0, &share).await?, share))
}

pub(crate) fn too_large(limit: u64) -> Error {
    invalid(TOO_LARGE, format!("the body is past the limit of {limit} bytes"))
        .with_hint("the operator can raise max_body under [serve] in the settings")
}

/// How long to wait for more of a body, of which this many bytes have arrived since it started.
pub(crate) fn time_for_more(sidecar: &Sidecar, arrived: u64, started: Instant) -> Duration {
    let patience = sidecar.options.client_timeout;
    let allowed = patience.saturating_add(Duration::from_millis(arrived.saturating_mul(1000) / SLOWEST));
    patience.min(allowed.saturating_sub(started.elapsed()))
}

/// Fails if the token was revoked after the request had shown it.
pub(crate) fn check_still_valid(sidecar: &Sidecar) -> Result<(), Error> {
    if sidecar.revoked.is_cancelled() { Err(unauthorized("the token was revoked")) } else { Ok(()) }
}

/// Reads a body within the limits, having first made room for `room` bytes.
async fn read(sidecar: &Sidecar, mut body: Body, room: u64, share: &Share) -> Result<Vec<u8>, Error> {
    let limit = sidecar.options.max_body;
    if body.size_hint().lower() > limit {
        return Err(too_large(limit));
    }
    share.cover(room)?;
    let (mut bytes, started) = (Vec::with_capacity(room as usize), Instant::now());
    loop {
        let frame = match timeout(time_for_more(sidecar, bytes.len() as u64, started), body.frame()).await {
            Err(_) => return Err(invalid(TOO_SLOW, "the body arrived too slowly")),
            Ok(None) => return check_still_valid(sidecar).map(|()| bytes),
            Ok(Some(Err(why))) => {
                return Err(Error::new(ErrorKind::InvalidRequest, format!("cannot read the body: {why}")));
            }
            Ok(Some(Ok(frame))) => frame,
        };
        let Some(data) = frame.data_ref() else { continue };
        if (bytes.len() + data.len()) as u64 > limit {
            return Err(too_large(limit));
        }
        share.cover((bytes.len() + data.len()) as u64)?;
        bytes.extend_from_slice(data);
    }
}
