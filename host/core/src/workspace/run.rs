//! A script's life: saved, running, and reported.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::audit::{self, Record};
use super::changes::Snapshot;
use super::launch::Launch;
use super::packages::Packages;
use super::{Installed, Script, ScriptLanguage, Workspace};
use crate::admission::Work;
use crate::hint::Hints;
use crate::launch::Exit;
use crate::output::limits::CPU_LIMIT;
use crate::output::logs::{Live, Logs};
use crate::output::mask::Masker;
use crate::{Error, ErrorKind, Hint, LogChunk, LogStream, Outcome, Protection, Runtime, WorkKind, blocking};

/// How long a runner has to take its own sandbox down.
const RUNNER_GRACE: Duration = Duration::from_secs(2);
/// More than a pipe can hold, so that the last read ends even if a writer has escaped.
const LAST_READ: usize = 2 << 20;

/// How a script ended. Secrets are masked throughout, and all of its text is untrusted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The script's id in the audit log.
    pub id: String,
    /// The script's exit code (128 + a signal), or none if the host ended it.
    pub exit_code: Option<i32>,
    /// Why the host ended it: a timeout, a cancel or a limit.
    pub error: Option<Error>,
    /// What it printed. Bytes that are not UTF-8 become U+FFFD.
    pub stdout: String,
    /// What it printed to its standard error.
    pub stderr: String,
    /// Whether the middle of a log was left out.
    pub truncated: bool,
    /// The workspace's regular files that were created or changed while it ran, by name.
    pub changed: Vec<String>,
    /// Whether a part of the workspace was unreadable or too large to compare.
    pub changed_incomplete: bool,
    /// What may not be as it seems, one sentence each.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// How long it ran.
    pub wall_ms: f64,
    /// The protections that were really in force.
    pub protections: Vec<Protection>,
    /// The hosts that it tried to reach and that its host grants did not cover.
    pub refused_hosts: Vec<String>,
    /// Every package that it was given, as in `pandas==2.2.3` or `lodash@4.17.21`.
    pub packages: Vec<String>,
    /// How to allow the refused hosts, or to declare a package that it missed.
    pub hint: Option<String>,
    /// The folder with the script, its output and its exit code, if the policy said to keep them.
    pub kept: Option<PathBuf>,
    /// Why its ending could not be recorded, if it could not.
    pub audit_error: Option<String>,
    #[serde(skip)]
    hints: Hints,
}

impl Report {
    /// Rewrites its own hint and its error's, as [`Error::word_hint`] does.
    pub fn word_hints(&mut self, words: impl Fn(&Hint) -> String) {
        self.hints.reword(&mut self.hint, &words);
        if let Some(error) = &mut self.error {
            error.word_hint(words);
        }
    }
}

/// A script that is on record and has not run. Dropping it records it as cancelled.
#[must_use]
pub struct Saved {
    workspace: Workspace,
    id: String,
    script: Script,
    packages: Packages,
    record: Option<Record>,
}

/// A started script. Dropping it kills the script.
#[must_use = "dropping a running script kills it"]
pub struct Running {
    logs: Logs,
    cancel: CancellationToken,
    task: JoinHandle<Result<Report, Error>>,
    _cancel_on_drop: DropGuard,
}

impl Workspace {
    /// Puts a script on record, for a caller who asks for approval or wants live output. It fails if the script is
    /// empty, the settings refuse it or its packages, or the record cannot be written. Nothing is installed until it starts.
    pub async fn save(&self, script: Script) -> Result<Saved, Error> {
        self.host.check_scripts(&self.ceiling)?;
        script.validate(&self.policy.limits)?;
        Launch::check(&self.policy, &script)?;
        let packages = Packages::of(self, &script)?;
        let (workspace, id) = (self.clone(), audit::new_id());
        blocking(move || {
            let begin = |records: &Path| Record::begin(&workspace, records, &id, &script);
            let record = workspace.records.as_deref().map(begin).transpose()?;
            Ok(Saved { workspace, id, script, packages, record })
        })
        .await
    }
}

impl Saved {
    /// The script's id, by which the audit log knows it and [`Host::cancel`](crate::Host::cancel) cancels it.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The script's language.
    pub fn language(&self) -> ScriptLanguage {
        self.script.language
    }

    /// The text that will run, with any secret in it.
    pub fn text(&self) -> &str {
        &self.script.text
    }

    /// Installs its packages, for another process to run it with. No part of the promised API.
    #[doc(hidden)]
    pub async fn install(&mut self) -> Result<Vec<Installed>, Error> {
        self.packages.install(&self.workspace, &self.script).await?;
        Ok(self.packages.installed.clone())
    }

    /// Starts it on the current tokio runtime.
    pub fn start(mut self) -> Running {
        let logs = Logs::new(&self.workspace.policy, if self.script.whole_logs { Live::Whole } else { Live::Kept });
        let (cancel, tasks) = (self.workspace.stopping.child_token(), self.workspace.tasks.clone());
        let (their_logs, their_cancel) = (logs.clone(), cancel.clone());
        let task = tasks.spawn(async move {
            let result = self.execute(&their_logs, &their_cancel).await.map_err(Error::without_wasi_remedy);
            their_logs.close();
            self.finish(result).await
        });
        Running { logs, _cancel_on_drop: cancel.clone().drop_guard(), cancel, task }
    }

    /// Records an ending that came about elsewhere, such as a refusal or a run in another process, and gives it back.
    pub async fn finish(self, mut result: Result<Report, Error>) -> Result<Report, Error> {
        let masker = Masker::new(&self.workspace.policy);
        match &mut result {
            Ok(report) => {
                report.packages = self.packages.versions();
                (report.hint, report.hints) = (None, Hints(self.hints(report).await));
                report.hints.edit(&mut report.hint, |text| masker.mask(text));
                report.id = self.id;
                if let Some(error) = &mut report.error {
                    masker.mask_error(error);
                }
                let names = report.changed.iter_mut().chain(&mut report.refused_hosts).chain(&mut report.packages);
                for name in names.chain(&mut report.warnings) {
                    *name = masker.mask(name);
                }
            }
            Err(error) => masker.mask_error(error),
        }
        let Some(mut record) = self.record else { return result };
        blocking(move || {
            let ended = record.end(&result);
            result.map(|report| match ended {
                Ok(kept) => Report { kept, ..report },
                Err(why) => Report { audit_error: Some(why.to_string()), ..report },
            })
        })
        .await
    }

    async fn hints(&self, report: &Report) -> Vec<Hint> {
        if !report.refused_hosts.is_empty() {
            return vec![crate::runtime::hints::for_refused_hosts(&report.refused_hosts)];
        }
        let log = if self.script.merge_output { &report.stdout } else { &report.stderr };
        if report.exit_code.is_none_or(|code| code == 0) {
            return Vec::new();
        }
        self.packages.hints(&self.workspace, &self.script, log).await.unwrap_or_default()
    }

    async fn execute(&mut self, logs: &Logs, cancel: &CancellationToken) -> Result<Report, Error> {
        let (workspace, script, packages) = (&self.workspace, &mut self.script, &mut self.packages);
        let usual = workspace.policy.limits.timeout;
        let limit = script.timeout.map_or(usual, |asked| workspace.ceiling.cut_timeout(asked, usual));
        let callers_deadline = script.deadline;
        let until_deadline =
            || callers_deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        if cancel.is_cancelled() {
            return Err(cancelled());
        }
        let mut ticket = workspace.host.0.admission.admit(Work {
            kind: WorkKind::Script,
            tenant: workspace.host.1.tenant.as_ref(),
            id: &self.id,
            handler: None,
            language: script.language.into(),
            runtime: Runtime::Process,
            ceiling: Some(&workspace.ceiling),
            cancel,
        })?;

        let saved = self.record.as_ref().filter(|record| !record.masked).map(|record| record.path.as_path());
        let prepare = async {
            let installed = tokio::time::timeout(until_deadline(), packages.install(workspace, script)).await;
            installed.map_err(|_| too_late())??;
            let queued = Instant::now();
            let slot = tokio::time::timeout(limit.min(until_deadline()), ticket.wait_for_slot()).await;
            slot.map_err(|_| Error::overloaded("other work held every slot until the deadline"))??;
            let waited = queued.elapsed();
            let launch = Launch::prepare(workspace, script, saved, packages).await?;
            let root = script.list_changes.then(|| workspace.folder()).transpose()?;
            let before = blocking(move || Ok(root.map(|root| (Snapshot::take(&root), root)))).await?;
            Ok::<_, Error>((waited, launch, before))
        };
        let (waited, launch, before) = cancel.run_until_cancelled(prepare).await.ok_or_else(cancelled)??;

        let time = TimeLimit {
            grace: workspace.policy.limits.grace,
            whole: limit.min(until_deadline()),
            left: limit.saturating_sub(waited).min(until_deadline()),
        };
        let mut report = supervise(launch, script, time, logs, cancel).await?;
        if let Some((before, root)) = before {
            let changes = blocking(move || Ok(before.changes(&root))).await.unwrap_or_default();
            (report.changed, report.changed_incomplete) = (changes.names, !changes.complete);
            report.warnings.extend(changes.warning);
        }
        Ok(report)
    }
}

struct TimeLimit {
    whole: Duration,
    /// What the wait in the queue has left of it.
    left: Duration,
    grace: Duration,
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the script was cancelled")
}

fn too_late() -> Error {
    Error::new(ErrorKind::Timeout, "the deadline passed before the script could start")
}

fn timed_out(limit: Duration, script: &Script) -> Error {
    let shown = humantime::format_duration(Duration::from_millis(limit.as_millis() as u64));
    let error = Error::new(ErrorKind::Timeout, format!("the script timed out after {shown}"));
    // A longer limit would not move the caller's own deadline.
    if script.deadline.is_some_and(|at| at <= Instant::now()) {
        error
    } else {
        error.with_remedies([crate::Remedy::MoreTime(limit)])
    }
}

async fn supervise(
    launch: Launch,
    script: &Script,
    TimeLimit { whole, left, grace }: TimeLimit,
    logs: &Logs,
    cancel: &CancellationToken,
) -> Result<Report, Error> {
    if left.is_zero() {
        return Err(too_late());
    }
    let Launch { sandbox, argv, env, stdin } = launch;
    let ((their_stdout, mut stdout), (their_stderr, mut stderr)) = (output_pipe()?, output_pipe()?);
    let errors = if script.merge_output { &their_stdout } else { &their_stderr };
    let fds = [stdin.as_ref().map(AsFd::as_fd), Some(their_stdout.as_fd()), Some(errors.as_fd())];
    let grace = if script.runner.is_some() { grace.max(RUNNER_GRACE) } else { grace };
    let started = Instant::now();
    let program = sandbox.start(argv, env, &fds, Some(left.saturating_add(grace))).await?;
    drop((stdin, their_stdout, their_stderr));

    let watch = async {
        let why = tokio::select! {
            biased;
            exit = program.wait() => return exit,
            () = cancel.cancelled() => cancelled(),
            () = tokio::time::sleep(left) => timed_out(whole, script),
        };
        let _ = match (grace.is_zero(), &script.runner) {
            (true, _) => program.kill_after(grace).await,
            (false, Some(_)) => program.terminate(grace).await,
            (false, None) => program.dismiss(grace).await,
        };
        Err(why)
    };
    let relays = async {
        tokio::join!(relay(&mut stdout, LogStream::Stdout, logs), relay(&mut stderr, LogStream::Stderr, logs));
        std::future::pending().await
    };
    let exit: Exit = tokio::select! { exit = watch => exit, never = relays => never };
    let wall_ms = started.elapsed().as_micros() as f64 / 1000.0;
    read_rest(&stdout, LogStream::Stdout, logs);
    read_rest(&stderr, LogStream::Stderr, logs);

    let mut printed = Outcome::new(String::new(), Runtime::Process, Ok(None));
    logs.finish(&mut printed);
    let is_late = |error: &Error| error.kind == ErrorKind::Timeout && error.type_name.as_deref() != Some(CPU_LIMIT);
    Ok(Report {
        exit_code: exit.as_ref().ok().copied(),
        error: exit.err().map(|error| if is_late(&error) { timed_out(whole, script) } else { error }),
        stdout: printed.stdout,
        stderr: printed.stderr,
        truncated: printed.truncated,
        wall_ms,
        protections: sandbox.protections.clone(),
        refused_hosts: program.take_refused_hosts(),
        warnings: sandbox.take_proxy_problems(&program).iter().map(|problem| format!("{problem}.")).collect(),
        ..Report::default()
    })
}

fn output_pipe() -> Result<(OwnedFd, pipe::Receiver), Error> {
    let open =
        || io::pipe().and_then(|(ours, theirs)| Ok((theirs.into(), pipe::Receiver::from_owned_fd(ours.into())?)));
    open().map_err(|why| Error::unavailable(format!("cannot make a pipe: {why}")))
}

async fn relay(pipe: &mut pipe::Receiver, stream: LogStream, logs: &Logs) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
        logs.write(stream, &buffer[..length]);
        logs.room().await;
    }
}

fn read_rest(pipe: &pipe::Receiver, stream: LogStream, logs: &Logs) {
    let (mut buffer, mut total) = (vec![0; 1 << 16], 0);
    while total < LAST_READ
        && let Ok(length @ 1..) = rustix::io::read(pipe, &mut buffer[..])
    {
        logs.write(stream, &buffer[..length]);
        total += length;
    }
}

impl Running {
    /// The next piece of output, or none once the script has ended. Safe to use in `select!`.
    pub async fn next_log(&mut self) -> Option<LogChunk> {
        self.logs.next().await
    }

    /// Kills the script. Its report says `cancelled`, unless it had already ended.
    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Waits until the script has ended and that is on record. An error means that none of it ran.
    pub async fn report(self) -> Result<Report, Error> {
        self.logs.stop_live();
        self.task.await.unwrap_or_else(|why| Err(Error::internal(format!("the script's task failed: {why}"))))
    }
}
