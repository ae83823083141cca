//! The service `process.Process`: commands and terminals.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Extension, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use handler_host::Language;
use handler_host::session::{Command, Signal};
use serde::Deserialize;
use serde_json::json;

use super::connect::{self, Incoming, Pace, only_message};
use super::failure::Failure;
use super::registry::{Live, lock};
use super::running::{Config, Running};
use super::{Answer, ok, parse, shown};
use crate::guard::BodyShare;

pub(super) const STREAM_INPUT: &str = "/process.Process/StreamInput";
const MAX_TAG: usize = 256;
/// How long a kill waits for the process to be gone.
const KILL_TIME: Duration = Duration::from_secs(5);

pub(super) fn routes() -> Router {
    Router::new()
        .route("/process.Process/Start", post(start))
        .route("/process.Process/Connect", post(reconnect))
        .route("/process.Process/List", post(list))
        .route("/process.Process/SendInput", post(send_input))
        .route(STREAM_INPUT, post(stream_input))
        .route("/process.Process/CloseStdin", post(close_stdin))
        .route("/process.Process/SendSignal", post(send_signal))
        .route("/process.Process/Update", post(resize))
}

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

/// A request about one running process. Each method reads the members that it needs.
#[derive(Deserialize)]
struct About {
    process: Selector,
    input: Option<Input>,
    signal: Option<String>,
    pty: Option<Terminal>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Streamed {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

impl Selector {
    fn find(&self, live: &Live) -> Result<Arc<Running>, Failure> {
        let is_it = |running: &&Arc<Running>| match self {
            Self::Pid(pid) => running.process.pid() == *pid,
            Self::Tag(tag) => running.tag.as_ref() == Some(tag),
        };
        lock(&live.commands).iter().find(is_it).cloned().ok_or_else(|| match self {
            Self::Pid(pid) => Failure::not_found(format!("no command with the pid {pid} is running")),
            Self::Tag(tag) => Failure::not_found(format!("no command with the tag {:?} is running", shown(tag))),
        })
    }
}

impl Input {
    async fn write_to(self, running: &Running) -> Result<(), Failure> {
        let text = match self {
            Self::Pty(_) if !running.has_terminal => return Err(Failure::invalid("the command has no terminal")),
            Self::Stdin(text) | Self::Pty(text) => text,
        };
        let bytes = BASE64_STANDARD.decode(text).map_err(|_| Failure::invalid("the input is not base64"))?;
        Ok(running.process.write(&bytes).await?)
    }
}

/// The SDKs ask for a login shell. The machine's `/etc/profile` would reset `PATH`, or be reported as unreadable, so
/// Bash is told to read no profile where the sandbox can see that one.
pub(super) async fn command_for(live: &Live, config: &Config) -> Command {
    let mut command = Command::new(&config.cmd);
    let mut options = config.args.iter().take_while(|word| word.starts_with('-'));
    if config.cmd == "/bin/bash" && options.any(|word| word == "-l") {
        let look = async || !live.sandbox.stat("/etc/profile").await.is_err_and(|it| Failure::from(it).is_not_found());
        if *live.sees_system_profile.get_or_init(look).await {
            command = command.arg("--noprofile");
        }
    }
    let command = config.args.iter().fold(command, Command::arg);
    let command = config.envs.iter().fold(command, |command, (name, value)| command.env(name, value));
    config.cwd.iter().fold(command, Command::folder)
}

async fn start(Extension(live): Extension<Arc<Live>>, headers: HeaderMap, body: Bytes) -> Answer {
    let (pace, Start { process: config, pty, tag, stdin }) = (Pace::of(&headers)?, only_message(body).await?);
    if tag.as_ref().is_some_and(|tag| tag.len() > MAX_TAG) {
        return Err(Failure::invalid(format!("a tag has at most {MAX_TAG} bytes")));
    }
    let command = command_for(&live, &config).await.stdin(stdin.unwrap_or(true));
    let command = pty.iter().fold(command, |command, Terminal { size }| command.terminal(size.cols, size.rows));
    let process = live.sandbox.spawn(command).await.map_err(|error| {
        let mut failure = Failure::from(error);
        // As E2B reports a missing program or folder.
        if failure.is_not_found() {
            failure.status = StatusCode::BAD_REQUEST;
        }
        failure
    })?;
    let (running, record) = (Running::new(process, config, tag, pty.is_some()), live.record(Language::Shell));
    let response = running.listen(pace)?;
    running.keep(live, pace.deadline, record);
    Ok(response)
}

async fn reconnect(live: Extension<Arc<Live>>, headers: HeaderMap, body: Bytes) -> Answer {
    only_message::<About>(body).await?.process.find(&live)?.listen(Pace::of(&headers)?)
}

async fn list(live: Extension<Arc<Live>>) -> Answer {
    let describe = |it: &Arc<Running>| json!({"pid": it.process.pid(), "config": it.config, "tag": it.tag});
    let commands = lock(&live.commands).clone();
    ok(&json!({"processes": Vec::from_iter(commands.iter().map(describe))}))
}

async fn send_input(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let About { process, input, .. } = parse(body).await?;
    let running = process.find(&live)?;
    input.ok_or_else(|| Failure::invalid("the request has no input"))?.write_to(&running).await?;
    ok(&json!({}))
}

async fn stream_input(live: Extension<Arc<Live>>, share: BodyShare, headers: HeaderMap, body: Body) -> Answer {
    let (owner, pace) = (live.owner(), Pace::of(&headers)?);
    let pass_on = async {
        let (mut messages, mut running) = (Incoming::new(body, &owner, &share), None);
        while let Some(message) = messages.next().await? {
            match (message, &running) {
                (Streamed::Start { process }, _) => running = Some(process.find(&live)?),
                (Streamed::Data { input }, Some(running)) => input.write_to(running).await?,
                (Streamed::Data { .. }, None) => {
                    return Err(Failure::invalid("input came before its process was named"));
                }
                (Streamed::Keepalive {}, _) => {}
            }
        }
        Ok(connect::respond([connect::frame(&json!({})), connect::last_frame(None)].concat()))
    };
    tokio::select! {
        answer = pass_on => answer,
        () = live.sandbox.ended() => Err(Failure::no_sandbox(live.sandbox.ending())),
        () = tokio::time::sleep_until(pace.deadline) => Err(Pace::expired()),
    }
}

async fn close_stdin(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let running = parse::<About>(body).await?.process.find(&live)?;
    if running.has_terminal {
        return Err(Failure::invalid("a terminal's input cannot be closed: send it Ctrl-D"));
    }
    running.process.close_stdin();
    ok(&json!({}))
}

async fn send_signal(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let About { process, signal, .. } = parse(body).await?;
    let running = process.find(&live)?;
    match signal.as_deref() {
        Some("SIGNAL_SIGTERM") => running.process.signal(Signal::TERM),
        Some("SIGNAL_SIGKILL") => {
            running.process.signal(Signal::KILL);
            // So that the client's next call does not find it.
            if tokio::time::timeout(KILL_TIME, running.process.wait()).await.is_ok() {
                running.unlist(&live);
            }
        }
        _ => return Err(Failure::invalid("the signal must be SIGNAL_SIGTERM or SIGNAL_SIGKILL")),
    }
    ok(&json!({}))
}

async fn resize(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let About { process, pty, .. } = parse(body).await?;
    let running = process.find(&live)?;
    pty.map(|Terminal { size }| running.process.resize(size.cols, size.rows)).transpose()?;
    ok(&json!({}))
}
