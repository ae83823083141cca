//! A `run` frame: one call, with its logs and its host functions.

use std::path::PathBuf;

use handler_host::{Error, ErrorKind, LogStream, Request, RequestBody};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::functions::{FunctionCall, Question, ask, check_names};
use super::{API, Connection, Payload, Peer};
use crate::Catalog;
use crate::api::parse_request;
use crate::hints::Caller;
use crate::sidecar::{off_thread, sized};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    request: RequestBody,
    /// A file or folder, in place of the request's source.
    path: Option<PathBuf>,
    /// Whether the logs are sent as they are written.
    #[serde(default)]
    logs: bool,
}

impl Connection {
    pub(super) async fn run(&self, id: u64, payload: Payload, cancel: &CancellationToken) {
        let Payload { bytes, share } = payload;
        let Run { request: mut body, path, logs } = match sized(bytes.len(), move || parse_request(&bytes)).await {
            Ok(run) => run,
            Err(error) => return self.finish(id, self.refusal(error, None)).await,
        };
        let (call_id, name, functions) = (body.id.clone(), body.handler.clone(), body.functions.take());
        let (sidecar, (calls, mut called)) = (self.sidecar.current(), mpsc::channel(1));
        let request = self
            .resolve(&sidecar.catalog, body, path)
            .await
            .and_then(|it| offer(it, functions.unwrap_or_default(), &calls));
        let request = match request {
            Ok(request) => share.count_output(request),
            Err(error) => {
                let error = sidecar.catalog.reader(Caller::Request, name.as_deref()).error(error);
                return self.finish(id, self.refusal(error, call_id)).await;
            }
        };

        let mut tracked = sidecar.start(API, name, request).await;
        let mut is_cancelled = false;
        loop {
            tokio::select! {
                biased;
                () = cancel.cancelled(), if !is_cancelled => {
                    tracked.call.canceller().cancel();
                    is_cancelled = true;
                }
                chunk = tracked.call.next_log() => match chunk {
                    Some(chunk) if logs => {
                        let tag = match chunk.stream {
                            LogStream::Stdout => "stdout",
                            LogStream::Stderr => "stderr",
                        };
                        self.sender.send_json(tag, id, &chunk.text()).await;
                    }
                    Some(_) => {}
                    None => break,
                },
                Some(call) = called.recv() => self.pass_on(id, call).await,
            }
        }
        self.finish(id, tracked.outcome().await).await;
    }

    async fn resolve(&self, catalog: &Catalog, body: RequestBody, path: Option<PathBuf>) -> Result<Request, Error> {
        let Some(path) = path else { return catalog.resolve(body).await };
        if self.peer != Peer::Parent {
            return Err(Error::new(ErrorKind::Denied, "only a private host takes a `path`")
                .with_hint("send the files as `source` and `modules`"));
        }
        let catalog = catalog.clone();
        off_thread(move || catalog.at_path(body, &path)).await
    }
}

/// Gives the request functions that ask the client. The host runs one at a time, so a reply needs no number.
fn offer(request: Request, names: Vec<String>, calls: &mpsc::Sender<Question>) -> Result<Request, Error> {
    check_names(&names)?;
    let add = |request: Request, name: String| {
        let calls = calls.clone();
        request.function(name.clone(), move |input| {
            ask(calls.clone(), FunctionCall { name: name.clone(), input, number: None, _share: None })
        })
    };
    Ok(names.into_iter().fold(request, add))
}
