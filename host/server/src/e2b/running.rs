//! A command that outlives the stream that started it. Its output goes to whoever listens at the time, and is not kept.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use handler_host::session::{Process, ProcessExit, Signal};
use handler_host::{Error, ErrorKind, LogStream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::connect::{Item, Pace, frame};
use super::failure::Failure;
use super::registry::{Live, lock};
use crate::calls::Record;

const MAX_LISTENERS: usize = 16;

/// A command as its client described it.
#[derive(Deserialize, Serialize)]
pub(super) struct Config {
    pub(super) cmd: String,
    #[serde(default)]
    pub(super) args: Vec<String>,
    #[serde(default)]
    pub(super) envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cwd: Option<String>,
}

pub(super) struct Running {
    pub(super) process: Process,
    pub(super) config: Config,
    pub(super) tag: Option<String>,
    pub(super) has_terminal: bool,
    /// None once the last event has gone out.
    listeners: Mutex<Option<Vec<mpsc::Sender<Item>>>>,
}

impl Running {
    pub(super) fn new(process: Process, config: Config, tag: Option<String>, has_terminal: bool) -> Arc<Self> {
        Arc::new(Self { process, config, tag, has_terminal, listeners: Mutex::new(Some(Vec::new())) })
    }

    /// The stream of its events from now on.
    pub(super) fn listen(&self, pace: Pace) -> Result<Response, Failure> {
        let mut listeners = lock(&self.listeners);
        let listeners = listeners.as_mut().ok_or_else(|| Failure::not_found("the process has ended"))?;
        listeners.retain(|listener| !listener.is_closed());
        if listeners.len() >= MAX_LISTENERS {
            let message = format!("{MAX_LISTENERS} clients may be connected to one process");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        let (sender, mut events) = mpsc::channel(2);
        listeners.push(sender);
        let events = futures_util::stream::poll_fn(move |context| events.poll_recv(context));
        let start = json!({"event": {"start": {"pid": self.process.pid()}}});
        Ok(pace.answer(&start, events, &json!({"event": {"keepalive": {}}})))
    }

    /// Lists it and passes on its events until it ends. At the `deadline` it is killed, whether anybody listens or not.
    pub(super) fn keep(self: Arc<Self>, live: Arc<Live>, deadline: Instant, record: Record) {
        lock(&live.commands).push(self.clone());
        tokio::spawn(async move {
            let exit = async {
                let (exit, timed_out) = match timeout_at(deadline, self.process.wait()).await {
                    Ok(exit) => (exit, false),
                    Err(_) => {
                        self.process.signal(Signal::KILL);
                        (self.process.wait().await, true)
                    }
                };
                self.unlist(&live);
                let late = timed_out.then(|| Error::new(ErrorKind::Timeout, "the command's time limit has passed"));
                record.end(late.or_else(|| error_of(&exit)).as_ref());
                exit
            };
            let (exit, ()) = tokio::join!(exit, self.pass_on_output());
            let last = exit.map(|exit| end_event(&exit)).map_err(Failure::from);
            let listeners = lock(&self.listeners).take();
            tell(&listeners.unwrap_or_default(), last).await;
        });
    }

    pub(super) fn unlist(self: &Arc<Self>, live: &Live) {
        lock(&live.commands).retain(|other| !Arc::ptr_eq(other, self));
    }

    async fn pass_on_output(&self) {
        while let Some(chunk) = self.process.next_output().await {
            let mut listeners = lock(&self.listeners).clone().unwrap_or_default();
            listeners.retain(|listener| !listener.is_closed());
            if listeners.is_empty() {
                continue;
            }
            let name = match chunk.stream {
                _ if self.has_terminal => "pty",
                LogStream::Stdout => "stdout",
                LogStream::Stderr => "stderr",
            };
            let event = json!({"event": {"data": {name: BASE64_STANDARD.encode(&chunk.bytes)}}});
            tell(&listeners, Ok(frame(&event))).await;
        }
    }
}

/// A slow listener slows the command, so that none misses anything. The server drops one that stalls.
async fn tell(listeners: &[mpsc::Sender<Item>], item: Item) {
    futures_util::future::join_all(listeners.iter().map(|listener| listener.send(item.clone()))).await;
}

/// Why a command counts as failed, if it does.
pub(super) fn error_of(exit: &Result<ProcessExit, Error>) -> Option<Error> {
    match exit {
        Ok(ProcessExit { code: 0, .. }) => None,
        Ok(ProcessExit { error: Some(error), .. }) => Some(error.clone()),
        Ok(exit) => Some(Error::new(ErrorKind::Exited, status(exit))),
        Err(ended) => Some(Error::new(ErrorKind::Cancelled, ended.message.clone())),
    }
}

fn status(exit: &ProcessExit) -> String {
    exit.signal.map_or_else(|| format!("exit status {}", exit.code), |signal| format!("killed by signal {signal}"))
}

fn end_event(exit: &ProcessExit) -> bytes::Bytes {
    // E2B gives -1 for any signal.
    let code = if exit.signal.is_some() { -1 } else { exit.code };
    let mut end = json!({"exitCode": code, "exited": exit.signal.is_none(), "status": status(exit)});
    if let Some(error) = error_of(&Ok(exit.clone())) {
        end["error"] = crate::reply::with_hint(&error.message, &error).into();
    }
    frame(&json!({"event": {"end": end}}))
}
