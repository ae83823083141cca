//! The lines of the audit log for code that is no script: a session's commands and keys, and handlers.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::{VERSION, file, new_id};
use crate::output::mask::Masker;
use crate::workspace::{create_private_folder, now};
use crate::{Error, Host, Outcome, Policy, RequestBody, blocking};

/// How long a line may take, with the wait for the lines before it.
const PATIENCE: Duration = Duration::from_secs(10);

/// Records a session's commands, and handlers' sources, in the log that a workspace's scripts are in. The policy's
/// secrets are masked. Cloning is cheap.
#[derive(Clone)]
pub struct AuditLog {
    host: Host,
    folder: Option<PathBuf>,
    workspace: Option<PathBuf>,
    masker: Masker,
    note: Option<String>,
    /// Held while a line is written, so that a disk that hangs holds one thread.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl AuditLog {
    /// The log of the policy's workspace, in the host's data folder. Policies that have no workspace share one log.
    /// Nothing is written until the first line.
    pub fn new(host: &Host, policy: &Policy) -> Self {
        let workspace = policy.workspace.as_ref().map(|named| named.canonicalize().unwrap_or_else(|_| named.clone()));
        let data = host.places().data.as_ref().and_then(|data| std::path::absolute(data).ok());
        let folder = data.map(|data| super::folder(&data, workspace.as_deref()));
        Self { host: host.clone(), folder, workspace, masker: Masker::new(policy), note: None, turn: Arc::default() }
    }

    /// Adds a remark to each line, such as who is asking.
    #[must_use]
    pub fn with_note(mut self, note: &str) -> Self {
        self.note = Some(self.masker.mask(note));
        self
    }

    /// The folder of the workspace's records, if the host has a data folder.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Records the language, source, input and packages of a call that is about to run. Gives the line's id.
    pub async fn handler(&self, call: &RequestBody) -> Result<String, Error> {
        self.host.check_execution()?;
        let mask = |text: &String| self.masker.mask(text);
        let mut fields = json!({
            "language": call.language.as_ref().map(mask),
            "source": call.source.as_ref().map(mask),
            "input": call.input.as_ref().map(|input| self.masker.mask(input.as_str())),
            "with": call.packages.iter().flatten().map(mask).collect::<Vec<_>>(),
        });
        if let Some(entry) = &call.entry {
            fields["entry"] = mask(entry).into();
        }
        if let Some(modules) = &call.modules {
            fields["modules"] = modules.iter().map(|(path, text)| (mask(path), mask(text))).collect();
        }
        if let Some(build) = call.build {
            fields["build"] = build.into();
        }
        self.write("handler", new_id(), fields).await
    }

    /// Records how the call with this line's id ended.
    pub async fn returned(&self, id: String, outcome: &Outcome) -> Result<(), Error> {
        let ending = outcome.error.as_ref().map_or("ok", |error| error.kind.as_str());
        self.write("returned", id, json!({"ending": ending})).await.map(drop)
    }

    /// Records keys that are about to be typed into a session, which runs on the SSH target `ssh` or here.
    pub async fn input(&self, session: &str, ssh: Option<&str>, keys: &str) -> Result<(), Error> {
        let fields = json!({"session": session, "ssh": ssh, "keys": self.masker.mask(keys)});
        self.write("input", new_id(), fields).await.map(drop)
    }

    /// Gives the line's id.
    pub(crate) async fn command(
        &self,
        session: &str,
        ssh: Option<&str>,
        language: &str,
        code: &str,
    ) -> Result<String, Error> {
        let fields = json!({"session": session, "ssh": ssh, "language": language, "code": self.masker.mask(code)});
        self.write("command", new_id(), fields).await
    }

    pub(crate) async fn cell(&self, session: &str, language: &str, code: &str, with: &[String]) -> Result<(), Error> {
        let with = Vec::from_iter(with.iter().map(|name| self.masker.mask(name)));
        let fields = json!({"session": session, "language": language, "code": self.masker.mask(code), "with": with});
        self.write("cell", new_id(), fields).await.map(drop)
    }

    pub(crate) async fn refused(&self, id: String, state: &str) -> Result<(), Error> {
        self.write("refused", id, json!({"state": state})).await.map(drop)
    }

    async fn write(&self, event: &str, id: String, mut line: Value) -> Result<String, Error> {
        let Some(folder) = &self.folder else {
            return Err(Error::unavailable("there is no data folder for the audit records, as HOME is not set"));
        };
        line["version"] = VERSION.into();
        line["event"] = event.into();
        line["id"] = id.as_str().into();
        line["time"] = now().into();
        line["workspace"] = json!(self.workspace.as_ref().map(|path| path.to_string_lossy()));
        line["note"] = json!(self.note);
        let failed = |why: io::Error| {
            Error::unavailable(format!("cannot keep the audit record in {}: {why}", folder.display())).caused_by(&why)
        };
        let write = async {
            let (turn, folder) = (self.turn.clone().lock_owned().await, folder.clone());
            let append = move || {
                let _turn = turn;
                Ok(create_private_folder(&folder).and_then(|()| file::append(&folder, &line)))
            };
            blocking(append).await?.map_err(failed)
        };
        let stalled = |_| failed(io::Error::other("the disk does not answer, or another process holds the log"));
        tokio::time::timeout(PATIENCE, write).await.map_err(stalled)?.map(|_| id)
    }
}

impl std::fmt::Debug for AuditLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AuditLog").field("folder", &self.folder).finish_non_exhaustive()
    }
}
