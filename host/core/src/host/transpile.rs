//! Turns TypeScript into JavaScript: the source before its call, and each module when the call's wrapper asks.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::helpers::{Client, TRANSPILER};
use super::transpiled::Key;
use crate::error::size;
use crate::output::mask::Masker;
use crate::runtime::job::Job;
use crate::{Error, ErrorKind, Host, Language, Policy, Remedy, Request, blocking};

/// The host function that wrappers call.
const FUNCTION: &str = "handler:transpile";
/// How long the source may take, however short the call's time limit is.
const LEAST_TIME: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
struct Module {
    text: String,
    /// Whether its imports and exports become those of CommonJS.
    commonjs: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Answer {
    Code { code: String },
    Problem(Problem),
}

/// What is wrong with a text.
#[derive(Serialize, Deserialize)]
struct Problem {
    message: String,
    line: u32,
    hint: Option<String>,
}

/// Whether the source is TypeScript, or has modules that could be.
pub(super) fn may_be_needed(request: &Request) -> bool {
    request.language == Language::TypeScript
        || (request.is_project() && request.language == Language::TypeScript.runs_as())
}

impl Host {
    /// The JavaScript of a TypeScript cell.
    pub(crate) async fn transpile_cell(&self, code: &str, policy: &Policy) -> Result<String, Error> {
        match Client::in_process(self, policy).ask(code.as_bytes(), json!({"commonjs": false, "isCell": true})).await? {
            Answer::Code { code } => Ok(code),
            Answer::Problem(Problem { message, line, hint }) => {
                let traceback = Some(format!("line {line}\nSyntaxError: {message}\n"));
                let error = Error::new(ErrorKind::Exception, message).with_type("SyntaxError");
                Err(Error { line: Some(line), traceback, hint, ..error })
            }
        }
    }

    pub(super) async fn prepare_typescript(&self, job: &mut Job) -> Result<(), Error> {
        let client = Client::of(self, job).await?;
        if job.request.language == Language::TypeScript {
            let (source, commonjs) = (job.request.source.clone(), job.request.file_name().ends_with(".cts"));
            let limit = job.policy.limits.timeout.max(LEAST_TIME);
            let late = |_| {
                let message = format!("transpiling the source took more than {}", humantime::format_duration(limit));
                Error::new(ErrorKind::Timeout, message)
            };
            let answer = job.untimed(tokio::time::timeout(limit, client.transpile(&source, commonjs))).await?;
            match answer.map_err(late)?? {
                Ok(code) => job.transpiled = Some(code),
                Err(problem) => return Err(syntax_error(problem, job)),
            }
        }
        job.functions.register(FUNCTION.into(), move |Module { text, commonjs }| {
            let client = client.clone();
            async move {
                match client.transpile(text.as_bytes(), commonjs).await {
                    Ok(Ok(code)) => Ok(Answer::Code { code: String::from_utf8_lossy(&code).into_owned() }),
                    Ok(Err(problem)) => Ok(Answer::Problem(problem)),
                    Err(error) => Err(client.fail(error)),
                }
            }
        });
        Ok(())
    }
}

impl Client {
    async fn ask(&self, text: &[u8], mut options: serde_json::Value) -> Result<Answer, Error> {
        options["text"] = String::from_utf8_lossy(text).into();
        self.run(TRANSPILER, "transpile TypeScript", options).await.map_err(|error| match error.kind {
            ErrorKind::InvalidRequest => Error::new(ErrorKind::Load, error.message),
            _ => error,
        })
    }

    async fn transpile(&self, text: &[u8], commonjs: bool) -> Result<Result<Bytes, Problem>, Error> {
        let limit = self.policy.limits.max_source;
        if text.len() as u64 > limit {
            let message = format!("a TypeScript module is {} bytes, past the limit of {}", text.len(), size(limit));
            return Err(Error::new(ErrorKind::Load, message).with_remedies([Remedy::Raise("max_source")]));
        }
        let (key, host) = (Key::of(text, commonjs), self.host.clone());
        if let Some(code) = host.0.transpiled.in_memory(&key) {
            return Ok(Ok(code));
        }
        if let Some(code) = blocking(move || Ok(host.0.transpiled.on_disk(&key))).await? {
            return Ok(Ok(code));
        }
        let (host, code) = match self.ask(text, json!({"commonjs": commonjs})).await? {
            Answer::Code { code } => (self.host.clone(), Bytes::from(code)),
            Answer::Problem(problem) => return Ok(Err(problem)),
        };
        blocking(move || {
            host.0.transpiled.keep(&key, &code);
            Ok(Ok(code))
        })
        .await
    }
}

fn syntax_error(Problem { message, line, hint }: Problem, job: &Job) -> Error {
    let traceback = format!("{}:{line}\n{}\n\nSyntaxError: {message}\n", job.filename(), own_line(job, line));
    let error = Error::new(ErrorKind::Load, message).with_type("SyntaxError");
    Error { line: Some(line), traceback: Some(traceback), hint, ..error }
}

/// Secrets go before the cut, which could leave a part of one that no longer matches.
fn own_line(job: &Job, number: u32) -> String {
    let source = String::from_utf8_lossy(&job.request.source).replace("\r\n", "\n");
    let line = source.split(['\n', '\r']).nth((number as usize).saturating_sub(1)).unwrap_or_default();
    Masker::new(&job.policy).mask(line).chars().take(500).collect()
}

/// A traceback starts with the line that failed, which the wrapper knows only without its types.
pub(super) fn quote_own_line(error: &mut Error, job: &Job) {
    let (Some(line), Some(traceback), Some(_)) = (error.line, &mut error.traceback, &job.transpiled) else { return };
    let heading = format!("{}:{line}\n", job.filename());
    if let Some((_, rest)) = traceback.strip_prefix(&heading).and_then(|quoted| quoted.split_once('\n')) {
        *traceback = format!("{heading}{}\n{rest}", own_line(job, line));
    }
}
