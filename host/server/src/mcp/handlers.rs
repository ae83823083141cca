//! `run_handler`, and the named handlers as tools.

use std::collections::BTreeMap;

use handler_host::{Call, Error, Json, Outcome, RequestBody};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::answer::{self, Answer, LastLine, listing};
use super::schemas::{WHOLE_INPUT, takes_no_object};
use super::tools::Tools;
use crate::hints::Caller;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RunHandler {
    language: String,
    source: String,
    #[serde(default, deserialize_with = "present")]
    input: Option<Value>,
    packages: Option<Vec<String>>,
    modules: Option<BTreeMap<String, String>>,
    entry: Option<String>,
    typed: Option<bool>,
    build: Option<bool>,
}

/// Keeps an input of `null` apart from no input.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    Value::deserialize(deserializer).map(Some)
}

impl Tools {
    pub(super) async fn run_handler(&self, arguments: RunHandler, last_line: &LastLine) -> Result<Answer, Error> {
        let input = arguments.input.map(Json::from);
        let body = || {
            let mut body = RequestBody::default();
            (body.language, body.source) = (Some(arguments.language.clone()), Some(arguments.source.clone()));
            (body.input, body.packages) = (input.clone(), arguments.packages.clone());
            (body.modules, body.entry) = (arguments.modules.clone(), arguments.entry.clone());
            (body.typed, body.build) = (arguments.typed, arguments.build);
            body
        };
        self.run(body(), Some(body()), last_line).await
    }

    pub(super) async fn run_named(
        &self,
        name: String,
        mut input: Value,
        last_line: &LastLine,
    ) -> Result<Answer, Error> {
        if input.as_object().is_some_and(|arguments| arguments.len() == 1 && arguments.contains_key(WHOLE_INPUT)) {
            let schema = self.catalog.describe(&self.host, &name).await.input_schema.and_then(|it| it.parse().ok());
            if schema.as_ref().is_some_and(takes_no_object) {
                input = input[WHOLE_INPUT].take();
            }
        }
        let mut body = RequestBody::default();
        (body.handler, body.input) = (Some(name), Some(input.into()));
        // Its source is the operator's own, and needs no record.
        self.run(body, None, last_line).await
    }

    async fn run(
        &self,
        body: RequestBody,
        to_record: Option<RequestBody>,
        last_line: &LastLine,
    ) -> Result<Answer, Error> {
        let follow = async |call: &mut Call| {
            while let Some(chunk) = call.next_log().await {
                last_line.note(&chunk);
            }
        };
        let (name, request) = (body.handler.clone(), self.catalog.resolve(body).await);
        let reader = self.catalog.reader(Caller::HandlerTool, name.as_deref());
        let request = request.map_err(|error| reader.error(error))?;
        let recorded = match to_record {
            Some(call) => Some(self.audit.handler(&call).await.map_err(|error| reader.error(error))?),
            None => None,
        };
        let outcome = if let Some(sidecar) = &self.sidecar {
            let mut tracked = sidecar.start("mcp", name.clone(), request).await;
            follow(&mut tracked.call).await;
            tracked.outcome().await
        } else {
            let mut call = self.host.submit(request).await;
            follow(&mut call).await;
            reader.outcome(call.outcome().await)
        };
        if let Some(id) = recorded
            && let Err(error) = self.audit.returned(id, &outcome).await
        {
            tracing::error!(cause = error.message, "cannot complete the audit record");
        }
        Ok(word(outcome))
    }
}

fn word(outcome: Outcome) -> Answer {
    let result = outcome.output.as_ref().map_or("null", Json::as_str);
    let mut text = outcome.error.as_ref().map_or_else(|| result.to_owned(), answer::describe);
    let names: Vec<_> = outcome.files.iter().map(|file| file.path.clone()).collect();
    text += &listing("files made in the call's scratch folder", &names);
    text += &listing("warnings", &outcome.warnings);
    text += &answer::refusals(&outcome.refused_hosts);
    for (name, log) in [("stdout", &outcome.stdout), ("stderr", &outcome.stderr)] {
        text.extend((!log.is_empty()).then(|| format!("\n{name}:\n{}", log.trim_end_matches('\n'))));
    }
    // Some clients show structured content in place of the text, so it is given only where it says as much.
    let is_all = outcome.ok && text == result && !has_long_number(result);
    let structured = is_all.then(|| serde_json::from_str(result).ok()).flatten().filter(Value::is_object);
    let mut answer = Answer { text, structured, is_error: !outcome.ok, images: Vec::new() };
    outcome.files.into_iter().for_each(|file| answer.show(file));
    answer
}

/// Whether the JSON may hold an integer that 64 bits would round.
fn has_long_number(json: &str) -> bool {
    let mut starts = json.split(|character: char| !character.is_ascii_digit() && character != '.');
    starts.any(|number| number.split('.').next().is_some_and(|whole| whole.len() > 18))
}
