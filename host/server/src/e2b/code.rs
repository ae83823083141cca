//! The code interpreter's routes: `/execute` and its contexts.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use axum::routing::{delete, post};
use axum::{Extension, Router};
use futures_util::stream;
use handler_host::Language;
use handler_host::session::{Cell, CellEvent, CellReply, Context, RunningCell};
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::Failure;
use super::registry::Live;
use super::{Answer, bash_cell, code_lines as lines, ok, parse, shown};
use crate::calls::Record;

const STATE_IS_GONE: &str = "The state is lost: the variables, imports and functions of earlier cells are gone.";

pub(super) fn routes() -> Router {
    Router::new()
        .route("/execute", post(execute))
        .route("/contexts", post(create).get(list))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
}

#[derive(Deserialize)]
struct Execute {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

fn language(name: Option<&str>) -> Result<Language, Failure> {
    match shown(name.unwrap_or_default()).trim().to_lowercase().as_str() {
        "" | "python" => Ok(Language::Python),
        "javascript" | "js" => Ok(Language::Node),
        "typescript" | "ts" => Ok(Language::TypeScript),
        "bash" => Ok(Language::Shell),
        other => {
            Err(Failure::not_offered(&format!("the language {other:?}: use python, javascript, typescript or bash")))
        }
    }
}

fn find(live: &Live, id: &str) -> Result<Context, Failure> {
    let found = live.sandbox.contexts().into_iter().find(|context| context.id() == id);
    found.ok_or_else(|| Failure::not_found(format!("the context {:?} was not found", shown(id))))
}

async fn execute(Extension(live): Extension<Arc<Live>>, body: Bytes) -> Answer {
    let Execute { code, context_id, language: name, env_vars } = parse(body).await?;
    let env = env_vars.unwrap_or_default();
    let (language, context) = match (context_id, language(name.as_deref())?) {
        (Some(_), _) if name.is_some() => return Err(Failure::invalid("give a context or a language, and not both")),
        (Some(id), _) => find(&live, &id).map(|context| (context.language(), context))?,
        (None, Language::Shell) => return bash_cell::run(&live, code, env).await,
        (None, language) => (language, live.sandbox.default_context(language)?),
    };
    let cell = Cell::new(language, code).structured(true);
    let running = context.start_cell(env.into_iter().fold(cell, |cell, (name, value)| cell.env(name, value))).await?;
    let execution = Execution { record: live.record(language), running };
    Ok(lines::respond(stream::unfold(Some(execution), |execution| async { Some(execution?.advance().await) })))
}

/// A cell whose events are being sent. A client that hangs up drops it, which interrupts the cell.
struct Execution {
    running: RunningCell,
    record: Record,
}

impl Execution {
    /// The next lines, and itself unless those are the last.
    async fn advance(self) -> (String, Option<Self>) {
        let text = match self.running.next().await {
            Some(CellEvent::Started(count)) => lines::count(count),
            Some(CellEvent::Stdout(text)) => lines::output("stdout", &text),
            Some(CellEvent::Stderr(text)) => lines::output("stderr", &text),
            Some(CellEvent::Display(display)) => lines::result(display, false).await,
            Some(CellEvent::Result(display)) => lines::result(display, true).await,
            Some(_) => lines::keepalive(),
            None => return (self.finish().await, None),
        };
        (text, Some(self))
    }

    async fn finish(self) -> String {
        let CellReply { error, state_lost, truncated, mut warnings, refused_hosts, .. } = self.running.reply().await;
        self.record.end(error.as_ref());
        if truncated {
            warnings.push("some of the cell's output was left out for its size.".into());
        }
        if !refused_hosts.is_empty() {
            warnings.push(format!("the sandbox may not connect to {}.", refused_hosts.join(", ")));
        }
        let warn = |warning: &String| lines::output("stderr", &format!("warning: {warning}\n"));
        let mut text: String = warnings.iter().map(warn).collect();
        match (&error, state_lost) {
            (Some(error), is_lost) => text += &lines::failure(error, is_lost.then_some(STATE_IS_GONE)),
            (None, true) => text += &lines::error("StateLost", STATE_IS_GONE, STATE_IS_GONE),
            (None, false) => {}
        }
        text + &lines::end()
    }
}

fn describe(context: &Context) -> Value {
    let language = if context.language() == Language::Node { "javascript" } else { context.language().as_str() };
    json!({"id": context.id(), "language": language, "cwd": context.folder().to_string_lossy()})
}

async fn create(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let NewContext { language: name, cwd } = parse(body).await?;
    match language(name.as_deref())? {
        Language::Shell => Err(Failure::not_offered("contexts for bash: each of its cells runs in a new shell")),
        language => ok(&describe(&live.sandbox.new_context(language, cwd.as_deref()).await?)),
    }
}

async fn list(live: Extension<Arc<Live>>) -> Answer {
    ok(&Vec::from_iter(live.sandbox.contexts().iter().map(describe)))
}

type Id = Result<Path<String>, PathRejection>;

async fn restart(live: Extension<Arc<Live>>, id: Id) -> Answer {
    find(&live, &id.map(|Path(id)| id).unwrap_or_default())?.restart().await;
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn remove(live: Extension<Arc<Live>>, id: Id) -> Answer {
    find(&live, &id.map(|Path(id)| id).unwrap_or_default())?.close().await;
    Ok(StatusCode::NO_CONTENT.into_response())
}
