//! The streams of Connect RPC, in its JSON form. A frame is a flag, a length of four bytes, and a message.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, BytesMut};
use futures_util::{Stream, StreamExt, stream};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::failure::Failure;
use super::parse;
use crate::budget::Share;
use crate::{Sidecar, guard};

const HEAD: usize = 5;
const MESSAGE: u8 = 0;
const END: u8 = 2;
/// As good as no limit.
const NEVER: Duration = Duration::from_secs(10 * 365 * 86_400);

/// A frame to send, or the failure that ends its stream.
pub(super) type Item = Result<Bytes, Failure>;

fn flagged(flag: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    [&[flag][..], &(text.len() as u32).to_be_bytes(), text.as_bytes()].concat().into()
}

pub(super) fn frame(message: &Value) -> Bytes {
    flagged(MESSAGE, message)
}

pub(super) fn last_frame(failure: Option<&Failure>) -> Bytes {
    flagged(END, &failure.map_or_else(|| json!({}), |failure| json!({"error": failure.for_connect()})))
}

pub(super) fn respond(body: impl Into<Body>) -> Response {
    let headers = [(header::CONTENT_TYPE.as_str(), "application/connect+json"), ("x-accel-buffering", "no")];
    (headers, body.into()).into_response()
}

/// The length of the frame that these bytes start, once its head is there.
fn frame_length(bytes: &[u8]) -> Result<Option<usize>, Failure> {
    match bytes.first_chunk::<HEAD>() {
        Some([MESSAGE, length @ ..]) => Ok(Some(HEAD + u32::from_be_bytes(*length) as usize)),
        Some(_) => Err(Failure::invalid("the body is not a stream of uncompressed Connect messages")),
        None => Ok(None),
    }
}

/// The request of a call that answers with a stream.
pub(super) async fn only_message<T: DeserializeOwned + Send + 'static>(body: Bytes) -> Result<T, Failure> {
    if frame_length(&body)? != Some(body.len()) {
        return Err(Failure::invalid("the body must be exactly one Connect message"));
    }
    parse(body.slice(HEAD..)).await
}

/// The messages of a client's stream, as they arrive.
pub(super) struct Incoming<'a> {
    body: Body,
    unread: BytesMut,
    owner: &'a Sidecar,
    share: &'a Share,
}

impl<'a> Incoming<'a> {
    pub(super) fn new(body: Body, owner: &'a Sidecar, share: &'a Share) -> Self {
        Self { body, unread: BytesMut::new(), owner, share }
    }

    pub(super) async fn next<T: DeserializeOwned + Send + 'static>(&mut self) -> Result<Option<T>, Failure> {
        let (limit, mut started) = (self.owner.options.max_body, None);
        loop {
            match frame_length(&self.unread)? {
                Some(length) if length as u64 > limit => return Err(guard::too_large(limit).into()),
                Some(length) if length <= self.unread.len() => {
                    let mut message = self.unread.split_to(length);
                    message.advance(HEAD);
                    return parse(message.freeze()).await.map(Some);
                }
                _ => {}
            }
            // A client may pause between messages, but not within one.
            let patience = match self.unread.len() as u64 {
                0 => NEVER,
                arrived => guard::time_for_more(self.owner, arrived, *started.get_or_insert_with(Instant::now)),
            };
            let too_slow = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "a message arrived too slowly");
            match timeout(patience, self.body.frame()).await.map_err(too_slow)? {
                Some(Ok(frame)) => self.unread.extend_from_slice(&frame.into_data().unwrap_or_default()),
                Some(Err(why)) => return Err(Failure::invalid(format!("cannot read the body: {why}"))),
                None if self.unread.is_empty() => return Ok(None),
                None => return Err(Failure::invalid("the body ends within a message")),
            }
            self.share.cover(self.unread.len() as u64)?;
        }
    }
}

/// When a client's stream must end, and how long it may be silent.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) deadline: Instant,
    keepalive: Duration,
}

impl Pace {
    pub(super) fn of(headers: &HeaderMap) -> Result<Self, Failure> {
        let number = |name: &str| {
            let parsed = headers.get(name).map(|value| value.to_str().ok()?.parse::<u64>().ok());
            parsed.map(|number| number.ok_or_else(|| Failure::invalid(format!("{name} is not a number")))).transpose()
        };
        let limit = number("connect-timeout-ms")?.filter(|limit| *limit > 0).map_or(NEVER, Duration::from_millis);
        let keepalive = Duration::from_secs(number("keepalive-ping-interval")?.unwrap_or(50).clamp(1, 3600));
        // Older SDKs also give a silent socket just that long, and would then raise their HTTP library's own error.
        let keepalive = keepalive.min((limit / 2).max(Duration::from_millis(10)));
        Ok(Self { deadline: Instant::now() + limit.min(NEVER), keepalive })
    }

    pub(super) fn expired() -> Failure {
        Failure::new(StatusCode::GATEWAY_TIMEOUT, "the call's time limit has passed")
    }

    /// Answers with `first` and then the `items`, and fills their silences with `keepalive`.
    pub(super) fn answer(
        self,
        first: &Value,
        items: impl Stream<Item = Item> + Send + 'static,
        keepalive: &Value,
    ) -> Response {
        let rest = stream::unfold(Some((items.boxed(), frame(keepalive))), move |state| async move {
            let (mut items, keepalive) = state?;
            let item = match timeout_at(self.deadline.min(Instant::now() + self.keepalive), items.next()).await {
                _ if Instant::now() >= self.deadline => Some(Err(Self::expired())),
                Ok(item) => item,
                Err(_) => Some(Ok(keepalive.clone())),
            };
            Some(match item.transpose() {
                Ok(Some(frame)) => (frame, Some((items, keepalive))),
                ending => (last_frame(ending.err().as_ref()), None),
            })
        });
        respond(Body::from_stream(stream::iter([frame(first)]).chain(rest).map(Ok::<_, Infallible>)))
    }
}
