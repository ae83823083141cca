//! Checks a call's input against the schema that its wrapper finds, and words the place that does not fit.

use std::fmt::Write;

use serde::Deserialize;
use serde_json::{Value, json};

use super::helpers::{Client, VALIDATOR};
use crate::output::mask::Masker;
use crate::runtime::job::Job;
use crate::{Error, ErrorKind, Host, Json};

/// The host functions that wrappers call: to have the input checked, and to say what their own check found.
const CHECK: &str = "handler:check";
const REFUSE: &str = "handler:refuse";
const MAX_SHOWN: usize = 1000;

#[derive(Deserialize)]
struct Mismatch {
    /// The keys and indexes that lead to it.
    path: Vec<Value>,
    message: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Verdict {
    Mismatch(Mismatch),
    Unusable { unusable: String },
}

impl Host {
    pub(super) async fn prepare_typed(&self, job: &mut Job) -> Result<(), Error> {
        let (client, input) = (Client::of(self, job).await?, job.request.input.clone());
        let refuser = client.clone();
        job.functions.register(REFUSE.into(), move |mismatch: Mismatch| {
            std::future::ready(Err::<(), _>(refuser.fail(refuser.refusal(mismatch))))
        });
        job.functions.register(CHECK.into(), move |schema: Json| {
            let (client, input) = (client.clone(), input.clone());
            async move { client.check(&schema, input).await.map_err(|error| client.fail(error)) }
        });
        Ok(())
    }
}

impl Client {
    async fn check(&self, schema: &Json, input: Option<Json>) -> Result<(), Error> {
        let task = json!({"schema": schema.as_str(), "value": input.as_ref().map_or("{}", Json::as_str)});
        match self.run(VALIDATOR, "check a typed input", task).await? {
            None => Ok(()),
            Some(Verdict::Mismatch(mismatch)) => Err(self.refusal(mismatch)),
            Some(Verdict::Unusable { unusable }) => Err(Error::new(
                ErrorKind::Load,
                format!("the handler's schema cannot be used: {}", self.shown(&unusable)),
            )),
        }
    }

    fn refusal(&self, Mismatch { path, message }: Mismatch) -> Error {
        let at = if path.is_empty() { String::new() } else { format!(" at {}", self.shown(&place(&path))) };
        let message = format!("the input does not fit the handler's schema{at}: {}", self.shown(&message));
        Error::invalid_request(message).with_type("InputMismatch")
    }

    /// Secrets go before the cut, which could leave a part of one that no longer matches.
    fn shown(&self, text: &str) -> String {
        Masker::new(&self.policy).mask(text).chars().take(MAX_SHOWN).collect()
    }
}

/// As in `lines[1].price`.
fn place(path: &[Value]) -> String {
    let is_plain = |key: &&str| !key.is_empty() && key.chars().all(|it| it.is_alphanumeric() || it == '_');
    let mut text = String::new();
    for step in path {
        let _ = match step.as_str().filter(is_plain) {
            Some(key) if text.is_empty() => write!(text, "{key}"),
            Some(key) => write!(text, ".{key}"),
            None => write!(text, "[{step}]"),
        };
    }
    text
}
