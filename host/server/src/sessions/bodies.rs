//! The bodies and queries of the session routes.

use std::time::Duration;

use base64::Engine;
use handler_host::Error;
use handler_host::session::{Exec, Input};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::{IntoParams, ToSchema};

use crate::api::{malformed, parse_request};

/// An empty body counts as `{}`.
pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    let body = Some(body.trim_ascii_start()).filter(|body| !body.is_empty()).unwrap_or(b"{}");
    // serde would also take an array of the fields' values.
    if !body.starts_with(b"{") {
        return Err(malformed("the body must be a JSON object"));
    }
    parse_request(body)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = SessionAction)]
enum Action {
    #[serde(alias = "shell")]
    Terminal,
    Python,
    #[serde(alias = "node")]
    Nodejs,
    Output,
    Reset,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SessionExec)]
pub(super) struct ExecBody {
    action: Action,
    /// What `terminal`, `python` and `nodejs` run.
    code: Option<String>,
    /// How long to wait for the command's end or a question, in place of the server's waits.
    wait_ms: Option<u64>,
    /// Whether a busy session accepts the code: as the answer to a question, or else to run next.
    allow_running: Option<bool>,
}

impl ExecBody {
    pub(super) fn into_exec(self) -> Result<Exec, Error> {
        let exec = match (self.action, self.code) {
            (Action::Output | Action::Reset, Some(code)) if !code.is_empty() => {
                return Err(malformed("`output` and `reset` run no `code`"));
            }
            (Action::Output, _) => Exec::output(),
            (Action::Reset, _) => Exec::reset(),
            (_, None) => return Err(malformed("this action needs `code`")),
            (Action::Terminal, Some(code)) => Exec::terminal(code),
            (Action::Python, Some(code)) => Exec::python(code),
            (Action::Nodejs, Some(code)) => Exec::node(code),
        };
        let exec = exec.allow_running(self.allow_running.unwrap_or(false));
        Ok(self.wait_ms.map(Duration::from_millis).into_iter().fold(exec, Exec::wait))
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a signal's name or number")]
#[schema(as = SessionSignal)]
enum Signal {
    Name(String),
    Number(u8),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SessionSize)]
struct Size {
    cols: u16,
    rows: u16,
}

/// One of `data`, `data_base64`, `signal` and `resize`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SessionInput)]
pub(super) struct InputBody {
    /// Keys, as text. A line needs its `\n`.
    data: Option<String>,
    /// Keys, as bytes.
    data_base64: Option<String>,
    signal: Option<Signal>,
    resize: Option<Size>,
    /// This input's place in the order, from 1.
    seq: Option<u64>,
}

impl InputBody {
    pub(super) fn into_input(self) -> Result<(Input, Option<u64>), Error> {
        let input = match (self.data, self.data_base64, self.signal, self.resize) {
            (Some(text), None, None, None) => Input::Data(text.into()),
            (None, Some(encoded), None, None) => {
                let keys = base64::engine::general_purpose::STANDARD.decode(encoded);
                Input::Data(keys.map_err(|why| malformed(format!("`data_base64` is not base64: {why}")))?)
            }
            (None, None, Some(Signal::Name(name)), None) => Input::Signal(name.parse()?),
            (None, None, Some(Signal::Number(number)), None) => Input::Signal(number.to_string().parse()?),
            (None, None, None, Some(Size { cols, rows })) => Input::Resize { cols, rows },
            _ => return Err(malformed("an input has exactly one of `data`, `data_base64`, `signal` and `resize`")),
        };
        Ok((input, self.seq))
    }
}

/// One of `text` and `lines`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = SessionRecord)]
pub(super) struct Record {
    /// One or more lines.
    #[serde(alias = "line", alias = "data")]
    text: Option<String>,
    lines: Option<Vec<String>>,
}

impl Record {
    pub(super) fn into_text(self) -> Result<String, Error> {
        match (self.text, self.lines) {
            (Some(text), None) => Ok(text),
            (None, Some(lines)) => Ok(lines.join("\n")),
            _ => Err(malformed("a record has exactly one of `text` and `lines`")),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Range {
    /// The first line, from 0. A negative one counts from the end.
    #[serde(default)]
    #[param(required = false)]
    pub(super) offset: i64,
    /// How many lines. The default is 1,000, and the most is 1,000,000.
    limit: Option<usize>,
}

impl Range {
    pub(super) fn limit(&self) -> usize {
        self.limit.unwrap_or(1000).min(1_000_000)
    }
}
