//! Takes a script through its record, its approval and its run, for `exec` and `agent`.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use handler_host::workspace::{Report, Saved, Script, ScriptLanguage, Workspace};
use handler_host::{Error, ErrorKind, Host, LogStream, Policy};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::ask::{self, Answer};
use super::other_user::OtherUser;
use crate::blocking_file::BlockingFile;
use crate::print;
use crate::settings::{Program, Settings};
use crate::signals::{Signal, Signals};

/// A script, and how its streams are wired.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) language: ScriptLanguage,
    pub(crate) text: String,
    /// The absolute name of its file, if it has one.
    pub(crate) path: Option<PathBuf>,
    pub(crate) args: Vec<OsString>,
    /// As `--with` names them.
    pub(crate) packages: Vec<String>,
    pub(crate) passes_stdin: bool,
    pub(crate) merge_output: bool,
    pub(crate) list_changes: bool,
    /// Whether a model wrote it, and will read the hints.
    pub(crate) by_model: bool,
}

impl Job {
    /// The script, but for its standard input.
    pub(super) fn script(&self, runner: Option<&Path>) -> Script {
        let script = Script::new(self.language, &*self.text).args(&self.args).stream_whole_logs(true);
        let script = self.path.iter().fold(script, Script::path);
        let located = self.packages.iter().map(|package| self.language.locate_package(package));
        let script = located.fold(script, |script, (language, name)| script.package(language, name));
        runner.into_iter().fold(script, Script::runner).merge_output(self.merge_output).list_changes(self.list_changes)
    }
}

/// Where a script's output is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Echo {
    /// On the stream that the script wrote to.
    Through,
    Stderr,
}

/// Why there is no report.
pub(crate) enum Stopped {
    /// None of it ran, but another script might: this one is malformed, lacks its packages, or got the person's "no".
    Unfit(Error),
    /// None of it ran, and no other would. The person's "quit" is `cancelled`.
    Failed(Error),
    Signal(Signal),
}

impl From<Error> for Stopped {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(crate) struct Executor {
    pub(crate) host: Host,
    workspace: Workspace,
    ask: bool,
    runner: Option<PathBuf>,
    user: Option<OtherUser>,
}

impl Executor {
    pub(crate) fn new(settings: &Settings, mut policy: Policy) -> Result<Self, Error> {
        let own = &settings.sections.exec;
        policy.workspace.get_or_insert_with(|| std::env::current_dir().unwrap_or_else(|_| ".".into()));
        let host = settings.host_builder_with_data(policy.clone(), own.data.as_deref()).spares(0);
        let host = policy.workspace.iter().fold(host, handler_host::HostBuilder::user_folder).build();
        let (mut ceiling, set) = (handler_host::Ceiling::default(), settings.ceiling());
        (ceiling.allow_install, ceiling.packages) = (set.allow_install, set.packages);
        let workspace = Workspace::open(&host, policy)?.with_ceiling(ceiling);
        let runner = own.runner.clone().map(|Program(path)| path);
        let user = own.user.as_deref().map(|name| OtherUser::new(name, settings, &host, runner.as_deref()));
        Ok(Self { user: user.transpose()?, ask: own.ask.unwrap_or(false), host, workspace, runner })
    }

    pub(crate) async fn run(&self, job: Job, echo: Echo, signals: &mut Signals) -> Result<Report, Stopped> {
        let mut script = job.script(self.runner.as_deref());
        match &self.user {
            Some(user) => script = script.note(format!("as the user {}", user.name)),
            None if job.passes_stdin => script = script.stdin(super::stdin_pipe()?),
            None => {}
        }
        let saved = self.workspace.save(script).await;
        let mut saved = saved.map_err(|error| sort(error, &[ErrorKind::InvalidRequest, ErrorKind::Denied]))?;
        if self.ask
            && let Err(stopped) = self.approve(&saved, &job, signals).await
        {
            let error =
                if let Stopped::Unfit(error) | Stopped::Failed(error) = &stopped { error.clone() } else { quit() };
            let _ = saved.finish(Err(error)).await;
            return Err(stopped);
        }

        let output = Output { echo, stop: watch::Sender::new(None), mid_line: Cell::new(false) };
        let mut work = std::pin::pin!(async {
            match &self.user {
                Some(user) => {
                    let result = user.run(job, &mut saved, &output).await;
                    saved.finish(result).await
                }
                None => run_here(saved, &output).await,
            }
        });
        let result = loop {
            tokio::select! {
                result = &mut work => break result,
                signal = signals.next() => drop(output.stop.send_replace(Some(signal))),
            }
        };
        if let Some(signal) = *output.stop.borrow() {
            return Err(Stopped::Signal(signal));
        }
        // A message of ours may follow, and should start its own line.
        let is_followed = |report: &Report| {
            echo == Echo::Stderr || report.error.is_some() || report.hint.is_some() || report.kept.is_some()
        };
        if output.mid_line.get() && result.as_ref().is_ok_and(is_followed) {
            print::to_stderr("\n");
        }
        result.map_err(|error| sort(error, &[ErrorKind::Dependency]))
    }

    async fn approve(&self, saved: &Saved, job: &Job, signals: &mut Signals) -> Result<(), Stopped> {
        let Job { args, packages, .. } = job;
        let mut how = format!("in {}", self.workspace.path().display());
        how.extend((!packages.is_empty()).then(|| format!(" with {}", packages.join(", "))));
        how.extend(self.user.as_ref().map(|user| format!(" as {}", user.name)));
        how.extend(self.runner.as_ref().map(|runner| format!(" through {}", runner.display())));
        how.extend((!args.is_empty()).then(|| format!(", with the arguments {args:?}")));
        let answer = tokio::select! {
            answer = ask::ask(saved.language(), saved.text(), &how) => answer?,
            signal = signals.next() => return Err(Stopped::Signal(signal)),
        };
        match answer {
            Answer::Yes => Ok(()),
            Answer::Quit => Err(quit().into()),
            Answer::No => {
                Err(Stopped::Unfit(Error::new(ErrorKind::Denied, "the person at the terminal declined the script")))
            }
        }
    }

    pub(crate) async fn shutdown(&self) {
        self.workspace.shutdown().await;
        self.host.shutdown().await;
    }
}

fn sort(error: Error, of_the_script: &[ErrorKind]) -> Stopped {
    if of_the_script.contains(&error.kind) { Stopped::Unfit(error) } else { Stopped::Failed(error) }
}

fn quit() -> Error {
    Error::new(ErrorKind::Cancelled, "the person at the terminal quit")
}

async fn run_here(saved: Saved, output: &Output) -> Result<Report, Error> {
    let mut running = saved.start();
    let relay = async {
        while let Some(chunk) = running.next_log().await {
            output.write(chunk.stream, chunk.bytes).await;
        }
    };
    tokio::select! {
        () = relay => {}
        () = output.stopped() => running.cancel(),
    }
    running.report().await
}

/// Shows a script's output, and knows when the script should stop: at a signal, or when nobody reads.
pub(super) struct Output {
    echo: Echo,
    stop: watch::Sender<Option<Signal>>,
    /// Whether what went to stderr, or to the same place, ended without a line feed.
    mid_line: Cell<bool>,
}

impl Output {
    pub(super) async fn stopped(&self) {
        let _ = self.stop.subscribe().wait_for(Option::is_some).await;
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stop.borrow().is_some()
    }

    /// Writes on another thread, so that a stalled pipe holds up neither signals nor time limits.
    pub(super) async fn write(&self, stream: LogStream, bytes: Vec<u8>) {
        let to_stdout = stream == LogStream::Stdout && self.echo == Echo::Through;
        if !to_stdout || super::same_file(io::stdout(), io::stderr()) {
            self.mid_line.set(!bytes.ends_with(b"\n"));
        }
        let written = tokio::task::spawn_blocking(move || {
            let mut target =
                if to_stdout { BlockingFile::copy_of(io::stdout()) } else { BlockingFile::copy_of(io::stderr()) }?;
            if target.0.is_terminal() {
                return target.write_all(print::harmless_log(&String::from_utf8_lossy(&bytes)).as_bytes());
            }
            target.write_all(&bytes)
        });
        if let (Ok(Err(why)), true) = (written.await, to_stdout) {
            print::lost_output(why);
            self.stop.send_replace(Some(Signal::BROKEN_PIPE));
        }
    }
}
