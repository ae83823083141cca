//! Whole scripts, run in a folder that lasts.

use std::ffi::OsString;
use std::fmt::Debug;
use std::hash::Hash;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};

use handler_host::workspace::{
    Artifact, AuditLog, Installed, Report, Running, Saved, Script, ScriptLanguage, Workspace,
};
use handler_host::{Error, Hint, Host, Language, LogChunk, Outcome, OutputFile, Policy, Protection, RequestBody};
use serde::Serialize;
use serde::de::DeserializeOwned;

traits! {
    Workspace: [Debug + Clone];
    Script: [Debug];
    ScriptLanguage: [Debug + Copy + Eq + Hash + FromStr<Err = Error> + Serialize + DeserializeOwned];
    Saved: [];
    Running: [];
    Report: [Debug + Clone + Default + Serialize + DeserializeOwned];
    Artifact: [Debug + Clone + Eq + Serialize + DeserializeOwned];
    Installed: [Debug + Clone];
    AuditLog: [Debug + Clone];
}

variants! {
    ScriptLanguage { Shell, Python, Node }
}

/// Callers may build this struct themselves, so a new field is a break too.
fn installed(language: Language, interpreter: PathBuf, folder: PathBuf) -> Installed {
    Installed { language, interpreter, folder }
}

fields! {
    Report {
        id: String,
        exit_code: Option<i32>,
        error: Option<Error>,
        stdout: String,
        stderr: String,
        truncated: bool,
        changed: Vec<String>,
        changed_incomplete: bool,
        wall_ms: f64,
        protections: Vec<Protection>,
        refused_hosts: Vec<String>,
        packages: Vec<String>,
        hint: Option<String>,
        kept: Option<PathBuf>,
        audit_error: Option<String>,
        warnings: Vec<String>,
    }
    Artifact {
        path: String,
        size: u64,
        sha256: String,
        mime: String,
        text: bool,
        mismatch: Option<String>,
        registered: String,
    }
}

functions! {
    Workspace::open(host: &Host, policy: Policy) -> Result<Workspace, Error>;
    Workspace::unaudited(host: &Host, policy: Policy) -> Result<Workspace, Error>;
    Workspace::with_max_timeout(workspace: Workspace, cap: Duration) -> Workspace;
    Workspace::with_install(workspace: Workspace, allowed: bool) -> Workspace;
    Workspace::path(workspace: &Workspace) -> &Path;

    Script::new(language: ScriptLanguage, text: impl Into<String>) -> Script;
    Script::shell(text: impl Into<String>) -> Script;
    Script::python(text: impl Into<String>) -> Script;
    Script::node(text: impl Into<String>) -> Script;
    Script::path(script: Script, file: impl Into<PathBuf>) -> Script;
    Script::package(script: Script, language: Language, package: impl Into<String>) -> Script;
    Script::installed(script: Script, sets: Vec<Installed>) -> Script;
    Script::timeout(script: Script, timeout: Duration) -> Script;
    Script::deadline(script: Script, deadline: Instant) -> Script;
    Script::stdin(script: Script, input: impl Into<OwnedFd>) -> Script;
    Script::runner(script: Script, program: impl Into<PathBuf>) -> Script;
    Script::note(script: Script, note: impl Into<String>) -> Script;
    Script::merge_output(script: Script, merge: bool) -> Script;
    Script::list_changes(script: Script, list: bool) -> Script;
    Script::stream_whole_logs(script: Script, whole: bool) -> Script;
    Script::args(script: Script, args: impl IntoIterator<Item = impl Into<OsString>>) -> Script;

    ScriptLanguage::as_str(language: ScriptLanguage) -> &'static str;
    ScriptLanguage::from_extension_or_program(name: &str) -> Option<ScriptLanguage>;
    ScriptLanguage::locate_package(language: ScriptLanguage, package: &str) -> (Language, &str);
    Saved::language(saved: &Saved) -> ScriptLanguage;
    Saved::text(saved: &Saved) -> &str;
    Saved::start(saved: Saved) -> Running;
    Saved::id(saved: &Saved) -> &str;
    Running::cancel(running: &Running) -> ();

    AuditLog::new(host: &Host, policy: &Policy) -> AuditLog;
    AuditLog::with_note(log: AuditLog, note: &str) -> AuditLog;
    AuditLog::folder(log: &AuditLog) -> Option<&Path>;

    Report::word_hints(report: &mut Report, words: impl Fn(&Hint) -> String) -> ();
}

async_functions! {
    Workspace::run(workspace: &Workspace, script: Script) -> Result<Report, Error>;
    Workspace::save(workspace: &Workspace, script: Script) -> Result<Saved, Error>;
    Workspace::register_artifact(workspace: &Workspace, path: impl AsRef<Path> + Send) -> Result<Artifact, Error>;
    Workspace::artifacts(workspace: &Workspace) -> Result<Vec<Artifact>, Error>;
    Workspace::read(workspace: &Workspace, path: impl AsRef<Path> + Send, limit: u64) -> Result<OutputFile, Error>;
    Workspace::shutdown(workspace: &Workspace) -> ();

    Saved::install(saved: &mut Saved) -> Result<Vec<Installed>, Error>;
    Saved::finish(saved: Saved, result: Result<Report, Error>) -> Result<Report, Error>;
    Running::next_log(running: &mut Running) -> Option<LogChunk>;
    Running::report(running: Running) -> Result<Report, Error>;

    AuditLog::handler(log: &AuditLog, call: &RequestBody) -> Result<String, Error>;
    AuditLog::returned(log: &AuditLog, id: String, outcome: &Outcome) -> Result<(), Error>;
    AuditLog::input(log: &AuditLog, session: &str, ssh: Option<&str>, keys: &str) -> Result<(), Error>;
}

/// Only a caller who sends the future to another thread needs a path that can be sent.
async fn paths_need_not_be_send(workspace: &Workspace, path: impl AsRef<Path> + Copy) {
    let _ = workspace.register_artifact(path).await;
    let _ = workspace.read(path, 0).await;
}
