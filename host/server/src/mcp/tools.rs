//! The tools: their list, and the way from a name to its work.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use handler_host::session::Sessions;
use handler_host::workspace::{AuditLog, ScriptLanguage, Workspace};
use handler_host::{Error, ErrorKind, Host, Policy, SandboxMode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::answer::{Answer, LastLine};
use super::pages::Pages;
use super::schemas::as_tool;
use crate::hints::{Caller, for_operator};
use crate::{Catalog, Sidecar};

/// As `tools/list` gives them, but for the limits in braces.
const DEFINITIONS: &str = include_str!("tools.json");

/// What the MCP tools work with.
pub struct Tools {
    pub(crate) host: Host,
    pub(crate) catalog: Catalog,
    pub(crate) sessions: Sessions,
    /// Counts and logs the handlers' calls, on a server.
    pub(crate) sidecar: Option<Arc<Sidecar>>,
    pub(super) pages: Arc<Pages>,
    pub(super) max_wait: Duration,
    pub(super) audit: AuditLog,
    pub(super) ssh_targets: Vec<String>,
    script_policy: Policy,
    note_on_packages: String,
    note_on_cells: String,
    workspace: OnceCell<Workspace>,
    kept: Arc<Kept>,
}

/// What the tools that a reload makes share with those before them.
#[derive(Default)]
struct Kept {
    /// The folder that was made for want of a workspace.
    made_folder: OnceCell<PathBuf>,
    /// Scripts may still run in the workspaces of earlier tools.
    opened: Mutex<Vec<Workspace>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Nothing {}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}

fn warn_of_no_handlers(error: &Error) {
    tracing::warn!(cause = error.message, "no named tools");
}

fn parse<T: DeserializeOwned>(mut arguments: Value) -> Result<T, Error> {
    // JSON Schema takes 100.0 for an integer, and some models' clients write every number so.
    for (_, value) in arguments.as_object_mut().into_iter().flatten().filter(|(name, _)| *name != "input") {
        if let Some(whole) = value.as_f64().filter(|number| number.fract() == 0.0 && (0.0..1e15).contains(number)) {
            *value = (whole as u64).into();
        }
    }
    T::deserialize(&arguments).map_err(|why| {
        // Serde does not name the member whose value is wrong, but that one fails alike on its own.
        let why = why.to_string();
        let fails_alone = |(name, value): &(&String, &Value)| {
            T::deserialize(json!({*name: value})).is_err_and(|alone| alone.to_string() == why)
        };
        match arguments.as_object().into_iter().flatten().find(fails_alone).filter(|_| !why.contains(" field `")) {
            Some((name, _)) => invalid(format!("the argument `{name}` is not valid: {why}")),
            None => invalid(format!("the arguments are not valid: {why}")),
        }
    })
}

impl Tools {
    /// If `script_policy` names no workspace, the first script gets a new folder in the temporary folder.
    pub fn new(host: Host, catalog: Catalog, sessions: Sessions, script_policy: Policy) -> Self {
        let (pages, max_wait) = (Arc::new(Pages::new(30_000)), Duration::from_secs(45));
        Self {
            audit: AuditLog::new(&host, &script_policy).with_note("over MCP"),
            ssh_targets: Vec::new(),
            host,
            catalog,
            sessions,
            sidecar: None,
            pages,
            max_wait,
            script_policy,
            note_on_packages: String::new(),
            note_on_cells: String::new(),
            workspace: OnceCell::new(),
            kept: Arc::default(),
        }
    }

    /// Sets how many characters a result shows. The least is 1,000.
    #[must_use]
    pub fn with_max_text(self, characters: usize) -> Self {
        Self { pages: Arc::new(Pages::new(characters)), ..self }
    }

    /// Sets how long `code_execution` may wait for a command, and `run_cell` for a cell.
    #[must_use]
    pub fn with_max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait, ..self }
    }

    /// Sets what the tools that run Python and JavaScript say of packages.
    #[must_use]
    pub fn with_note_on_packages(self, note_on_packages: String) -> Self {
        Self { note_on_packages, ..self }
    }

    /// Sets what `run_cell` says of packages.
    #[must_use]
    pub fn with_note_on_cells(self, note_on_cells: String) -> Self {
        Self { note_on_cells, ..self }
    }

    /// Sets the SSH targets on which `code_execution` may start a session. By default there are none.
    #[must_use]
    pub fn with_ssh_targets(self, ssh_targets: Vec<String>) -> Self {
        Self { ssh_targets, ..self }
    }

    /// These tools, with the workspace and the long results of those that they replace.
    pub(super) fn succeeding(self, old: &Self) -> Self {
        let pages = if old.pages.limit == self.pages.limit { old.pages.clone() } else { self.pages };
        Self { pages, kept: old.kept.clone(), ..self }
    }

    pub(super) fn has_workspace(&self) -> bool {
        let exists = self.script_policy.workspace.is_some() || self.kept.made_folder.initialized();
        exists && self.catalog.ceiling().allow_scripts
    }

    pub(super) async fn workspace(&self) -> Result<&Workspace, Error> {
        if !self.catalog.ceiling().allow_scripts {
            self.host.check_scripts(self.catalog.ceiling())?;
        }
        let open = async || {
            let mut policy = self.script_policy.clone();
            if policy.workspace.is_none() {
                policy.workspace =
                    Some(self.kept.made_folder.get_or_try_init(async || self.make_folder()).await?.clone());
            }
            let workspace = Workspace::open(&self.host, policy)?.with_ceiling(self.catalog.ceiling().clone());
            self.kept.opened.lock().unwrap_or_else(PoisonError::into_inner).push(workspace.clone());
            Ok(workspace)
        };
        self.workspace.get_or_try_init(open).await
    }

    fn make_folder(&self) -> Result<PathBuf, Error> {
        let mut folder = tempfile::Builder::new();
        folder.prefix("workspace-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let failed = |why| Error::new(ErrorKind::Unavailable, format!("cannot make a workspace: {why}"));
        // It stays, as the artifacts are in it.
        let folder = folder.tempdir_in(&self.host.places().temp).map_err(failed)?.keep();
        tracing::info!(path = %folder.display(), tenant = self.host.tenant(), "made a workspace");
        Ok(folder)
    }

    pub(super) async fn stop_scripts(&self) {
        let opened = self.kept.opened.lock().unwrap_or_else(PoisonError::into_inner).clone();
        futures_util::future::join_all(opened.iter().map(Workspace::shutdown)).await;
    }

    /// Whether this caller could use a built-in tool at all.
    fn is_offered(&self, tool: &Value) -> bool {
        let ceiling = self.catalog.ceiling();
        match tool["name"].as_str().unwrap_or_default() {
            "run_shell" | "run_python" | "run_node" | "register_artifact" | "list_artifacts" => ceiling.allow_scripts,
            "run_cell" | "code_execution" | "input" => ceiling.allow_sessions,
            "run_handler" => ceiling.allow_inline,
            _ => true,
        }
    }

    pub(super) fn instructions(&self) -> String {
        let policy = &self.script_policy;
        let mut text = "These tools run code on a Linux machine. Scripts start in the workspace".to_owned();
        text.extend(policy.workspace.as_ref().map(|folder| format!(", {}", folder.display())));
        text += ", and its files last. Call register_artifact on each file that is meant for the user.";
        if policy.sandbox != SandboxMode::Off {
            let hosts: Vec<_> = policy.grants.net.iter().map(ToString::to_string).collect();
            let network = if hosts.is_empty() { "none".into() } else { hosts.join(", ") };
            text += &format!(" A sandbox keeps code from other folders, unless granted. Network access: {network}.");
        }
        text
    }

    fn built_in(&self) -> Vec<Value> {
        let timeout = self.script_policy.limits.timeout;
        let definitions = DEFINITIONS
            .replace("{timeout}", &timeout.as_secs_f64().to_string())
            .replace("{cap}", &self.catalog.ceiling().max_timeout.max(timeout).as_secs_f64().to_string())
            .replace("{wait}", &self.max_wait.as_secs_f64().to_string())
            .replace("{wait_ms}", &self.max_wait.as_millis().to_string());
        let mut tools: Vec<Value> = serde_json::from_str(&definitions).expect("tools.json is a JSON array");
        for tool in tools.iter_mut().filter(|tool| tool.pointer("/inputSchema/properties/packages").is_some()) {
            let description = format!("{} {}", tool["description"].as_str().unwrap_or_default(), self.note_on_packages);
            tool["description"] = description.trim_end().into();
            // A model is not offered what it would be denied.
            if let (Value::Object(arguments), false) =
                (&mut tool["inputSchema"]["properties"], self.catalog.ceiling().allow_install)
            {
                arguments.remove("packages");
            }
            if let (Value::Object(arguments), false) =
                (&mut tool["inputSchema"]["properties"], self.catalog.ceiling().allow_build)
            {
                arguments.remove("build");
            }
        }
        if let Some(tool) = tools.iter_mut().find(|tool| tool["name"] == "run_cell") {
            let description = format!("{} {}", tool["description"].as_str().unwrap_or_default(), self.note_on_cells);
            tool["description"] = description.trim_end().into();
        }
        if let Some(tool) = tools.iter_mut().find(|tool| tool["name"] == "code_execution") {
            match &mut tool["inputSchema"]["properties"] {
                Value::Object(arguments) if self.ssh_targets.is_empty() => drop(arguments.remove("ssh")),
                arguments => arguments["ssh"]["enum"] = json!(self.ssh_targets),
            }
        }
        tools
    }

    /// The names of these handlers' tools. One that has a built-in tool's name gets a prefix.
    fn tool_names<'a>(&self, handlers: impl Iterator<Item = &'a String>) -> Vec<String> {
        let mut taken: Vec<String> =
            self.built_in().iter().filter_map(|tool| Some(tool["name"].as_str()?.into())).collect();
        let name_tool = |handler: &String| {
            // What every client accepts in a name.
            let mut tool = handler.replace(|other: char| !other.is_ascii_alphanumeric() && other != '-', "_");
            while taken.contains(&tool) {
                tool.insert_str(0, "handler_");
            }
            taken.push(tool.clone());
            tool
        };
        handlers.map(name_tool).collect()
    }

    /// The named handler that has this tool.
    async fn handler_of(&self, tool: &str) -> Option<String> {
        let mut handlers = self.catalog.handlers().await.inspect_err(warn_of_no_handlers).ok()?;
        let index = self.tool_names(handlers.iter().map(|(name, _)| name)).iter().position(|name| name == tool)?;
        Some(handlers.swap_remove(index).0)
    }

    pub(super) async fn list(&self) -> Vec<Value> {
        let handlers = self.catalog.describe_all(&self.host).await.inspect_err(warn_of_no_handlers).unwrap_or_default();
        let names = self.tool_names(handlers.iter().map(|(_, handler)| &handler.name));
        let named = names.iter().zip(&handlers).map(|(tool, (_, handler))| as_tool(tool, handler));
        self.built_in().into_iter().filter(|tool| self.is_offered(tool)).chain(named).collect()
    }

    /// Gives nothing if there is no such tool.
    pub(super) async fn call(&self, tool: &str, arguments: Value, last_line: &LastLine) -> Option<Answer> {
        let failed = |error| Some(self.catalog.reader(Caller::Fixed, None).error(error).into());
        let answer = self.dispatch(tool, arguments, last_line).await.unwrap_or_else(failed)?;
        // Structured content cannot be paged, and the text holds the same.
        let is_promised = tool == "register_artifact";
        let structured = answer.structured.filter(|value| is_promised || self.pages.fits(&value.to_string()));
        Some(Answer { text: self.pages.cut(answer.text), structured, ..answer })
    }

    async fn dispatch(&self, tool: &str, arguments: Value, last_line: &LastLine) -> Result<Option<Answer>, Error> {
        Ok(Some(match tool {
            "run_shell" => self.run_script(ScriptLanguage::Shell, parse(arguments)?, last_line).await?,
            "run_python" => self.run_script(ScriptLanguage::Python, parse(arguments)?, last_line).await?,
            "run_node" => self.run_script(ScriptLanguage::Node, parse(arguments)?, last_line).await?,
            "run_handler" => self.run_handler(parse(arguments)?, last_line).await?,
            "register_artifact" => self.register_artifact(parse(arguments)?).await?,
            "list_artifacts" => {
                let Nothing {} = parse(arguments)?;
                self.list_artifacts().await?
            }
            "run_cell" => self.run_cell(parse(arguments)?).await?,
            "code_execution" => self.code_execution(parse(arguments)?).await?,
            "input" => self.input(parse(arguments)?).await?,
            "read_output" => Answer::text(self.pages.read(parse(arguments)?)?),
            "env_check" => {
                let Nothing {} = parse(arguments)?;
                let mut found = self.host.env_check(&[]).await;
                found.word_hints(for_operator);
                Answer::json(json!(found))
            }
            other => match self.handler_of(other).await {
                Some(handler) => self.run_named(handler, arguments, last_line).await?,
                None => return Ok(None),
            },
        }))
    }
}
