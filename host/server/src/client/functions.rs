//! The client's own functions, which a handler or a cell calls.

use std::sync::Arc;

use handler_host::{Error, Json};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::{Connection, Payload, Work};
use crate::api::malformed;
use crate::budget::Share;
use crate::sidecar::sized;

const MAX_FUNCTIONS: usize = 1024;

/// What a `call` frame holds.
#[derive(Serialize)]
pub(super) struct FunctionCall {
    pub(super) name: String,
    pub(super) input: Json,
    /// Only a cell's have one, as a handler makes one call at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) number: Option<u64>,
    /// Counts the input until it is sent.
    #[serde(skip)]
    pub(super) _share: Option<Arc<Share>>,
}

/// A call, and where its reply goes.
pub(super) type Question = (FunctionCall, oneshot::Sender<Result<Payload, Error>>);

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply {
    Output(Json),
    Error(String),
}

pub(super) fn check_names(names: &[String]) -> Result<(), Error> {
    if names.len() > MAX_FUNCTIONS {
        return Err(malformed(format!("a request may have {MAX_FUNCTIONS} `functions`")));
    }
    Ok(())
}

/// Whether this is the tag of a reply, and if so its number. That is in the header, so that a reply which is too long
/// to be read still fails the right call.
pub(super) fn reply_number(tag: &str) -> Option<Option<u64>> {
    match tag.strip_prefix("reply")? {
        "" => Some(None),
        rest => rest.strip_prefix(':')?.parse().ok().map(Some),
    }
}

impl Connection {
    pub(super) async fn pass_on(&self, id: u64, (call, reply): Question) {
        let frame = super::encode(&call);
        if let Some(work) = self.in_flight().get_mut(&id) {
            work.replies.retain(|_, waiting| !waiting.is_closed());
            work.replies.insert(call.number, reply);
        }
        self.sender.send("call", id, &frame).await;
    }

    /// A reply may cross the last frame on its way, and then finds nothing.
    pub(super) fn take_reply(
        &self,
        id: u64,
        number: Option<u64>,
        payload: Result<Payload, Error>,
    ) -> std::io::Result<()> {
        let mut in_flight = self.in_flight();
        let Some(Work { replies, .. }) = in_flight.get_mut(&id) else { return Ok(()) };
        match replies.remove(&number) {
            Some(waiting) => drop(waiting.send(payload)),
            None if number.is_none() && !replies.is_empty() => {
                return Err(std::io::Error::other("a cell's call is answered with the tag `reply:NUMBER`"));
            }
            None => {}
        }
        Ok(())
    }
}

pub(super) async fn ask(calls: mpsc::Sender<Question>, call: FunctionCall) -> Result<Json, String> {
    const GONE: &str = "the caller has gone";
    let (reply, replied) = oneshot::channel();
    calls.send((call, reply)).await.map_err(|_| GONE)?;
    let refused = |error: Error| format!("the function's result was refused: {}", error.message);
    let Payload { bytes, share: _share } = replied.await.map_err(|_| GONE)?.map_err(refused)?;
    match sized(bytes.len(), move || serde_json::from_slice(&bytes)).await {
        Ok(Reply::Output(output)) => Ok(output),
        Ok(Reply::Error(message)) => Err(message),
        Err(why) => Err(format!("the caller's reply is not valid: {why}")),
    }
}
