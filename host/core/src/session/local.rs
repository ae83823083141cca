//! A shell on this machine: Bash on a pseudo-terminal, under the policy and supervisor of a handler.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use handler_sandbox::Command;
use handler_wrappers::{SESSION_FILES, SESSION_LOCAL_SETUP};
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::Signal;
use super::calls::Size;
use super::drive::{Ending, Terminal};
use super::foreground::Foreground;
use super::port::Port;
use super::question::Probe;
use super::run::Run;
use super::sandbox::{Inside, Prepared, Variables};
use crate::launch::on_path;
use crate::{Error, ErrorKind, Protection, SandboxMode};

/// Leaves time to kill within five seconds.
const GRACE: Duration = Duration::from_millis(4500);

pub(super) struct Local {
    inside: Arc<Inside>,
    master: Port,
    device: u64,
    requests: Mutex<pipe::Sender>,
    reports: Mutex<BufReader<pipe::Receiver>>,
}

impl Local {
    pub(super) async fn start(run: &Run) -> Result<Self, Error> {
        let policy = &run.config.policy;
        let bash = on_path("bash").or_else(|| ["/bin/bash"].map(PathBuf::from).into_iter().find(|path| path.exists()));
        let bash = bash.ok_or_else(|| Error::unavailable("a session needs Bash, and there is none on PATH"))?;
        let offline = policy.grants.net.is_empty() && policy.sandbox != SandboxMode::Off;
        let prepared = Prepared::new(&run.config, policy.clone(), |needs, tools| {
            let files = SESSION_FILES.iter().map(|file| (file.name, file.text));
            let files = files.chain([("setup.sh", SESSION_LOCAL_SETUP)]);
            needs.support_files.extend(files.map(|(name, text)| (name.to_owned(), text.into())));
            needs.readable.extend(tools.crates.clone().filter(|_| offline));
        });
        let prepared = prepared.await?;

        let mut ours =
            Variables::from([("TERM".into(), "xterm-256color".into()), ("SHELL".into(), bash.clone().into())]);
        for (language, interpreter) in &prepared.tools.interpreters {
            let variable = format!("HANDLER_SESSION_{}", language.as_str().to_uppercase());
            ours.extend(interpreter.iter().map(|it| (variable.as_str().into(), it.program.clone().into())));
        }
        if let Some(crates) = prepared.tools.crates.clone().filter(|_| offline) {
            ours.insert("HANDLER_SESSION_CRATES".into(), crates.into());
            ours.insert("CARGO_NET_OFFLINE".into(), "true".into());
        }
        let mut env = prepared.env.clone();
        env.extend(ours.into_iter().filter(|(name, _)| !policy.variables().any(|(given, _)| name == given)));
        env.insert("HANDLER_SESSION".into(), run.token.clone().into());
        let start_up = prepared.sandbox.support_dir().join("shell.sh");
        let argv = vec![bash.into(), "--noprofile".into(), "--rcfile".into(), start_up.into(), "-i".into()];
        Self::spawn(run, prepared, &Command { argv, env: env.into_iter().collect() }).await
    }

    async fn spawn(run: &Run, prepared: Prepared, shell: &Command) -> Result<Self, Error> {
        let failed = |why: io::Error| Error::unavailable(format!("cannot open a terminal: {why}"));
        let (master, slave) = Port::terminal(Size::INITIAL).map_err(failed)?;
        let device = rustix::fs::fstat(&slave).map_err(|why| failed(why.into()))?.st_rdev;
        let new_pipe = || pipe_with(PipeFlags::CLOEXEC).map_err(|why| failed(why.into()));
        let ((their_requests, requests), (reports, their_reports)) = (new_pipe()?, new_pipe()?);
        let fds = [&slave, &slave, &slave, &their_requests, &their_reports].map(|fd| Some(fd.as_fd()));
        let local = Self {
            master,
            device,
            requests: Mutex::new(pipe::Sender::from_owned_fd(requests).map_err(failed)?),
            reports: Mutex::new(BufReader::new(pipe::Receiver::from_owned_fd(reports).map_err(failed)?)),
            inside: prepared.start(run.name.clone(), run.settings.clone(), Some(shell), &fds).await?,
        };
        run.state().inside = Some(local.inside.clone());
        Ok(local)
    }

    /// Looks at the foreground job on a blocking thread, since that reads all of `/proc`.
    async fn with_foreground<T: Send + Default + 'static>(
        &self,
        work: impl FnOnce(Foreground) -> T + Send + 'static,
    ) -> T {
        let Some(foreground) = Foreground::of(self.master.as_fd(), self.device) else { return T::default() };
        tokio::task::spawn_blocking(|| work(foreground)).await.unwrap_or_default()
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.inside.end("the session was stopped");
    }
}

impl Terminal for Local {
    fn protections(&self) -> Vec<Protection> {
        self.inside.sandbox.protections.clone()
    }

    fn take_refused_hosts(&self) -> Vec<String> {
        self.inside.program.take_refused_hosts()
    }

    async fn read(&self, output: &mut Vec<u8>) -> bool {
        self.master.read(output).await
    }

    async fn report(&self) -> Option<String> {
        let (mut reports, mut line) = (self.reports.lock().await, Vec::new());
        let length = (&mut *reports).take(4096).read_until(b'\n', &mut line).await.ok()?;
        (length > 0).then(|| String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
    }

    async fn write(&self, keys: Bytes) {
        self.master.write(&keys).await;
    }

    async fn request(&self, request: Bytes) {
        let _ = self.requests.lock().await.write_all(&request).await;
    }

    async fn signal(&self, signal: Signal) {
        self.with_foreground(move |foreground| foreground.signal(signal)).await;
    }

    async fn resize(&self, size: Size) {
        let _ = self.master.resize(size);
    }

    async fn probe(&self) -> Probe {
        self.with_foreground(|foreground| foreground.probe()).await
    }

    async fn wait(&self, stop: &CancellationToken) -> Ending {
        let exit = match stop.run_until_cancelled(self.inside.program.wait()).await {
            Some(exit) => exit,
            None => self.inside.program.terminate(GRACE).await,
        };
        let reason = match &exit {
            _ if stop.is_cancelled() => "the session was stopped".into(),
            Ok(code) => format!("the session's shell exited with code {code}"),
            Err(error) => error.message.clone(),
        };
        let earlier = self.inside.ending().map(str::to_owned);
        self.inside.end(&reason);
        match exit {
            Ok(code) => Ending { exit_code: Some(code), reason: None },
            // We killed it, or a limit did.
            Err(error) => {
                let killed =
                    matches!(error.kind, ErrorKind::Cancelled | ErrorKind::MemoryLimit | ErrorKind::OutputLimit);
                Ending {
                    exit_code: killed.then_some(137),
                    reason: earlier.or(Some(format!("{}: {}", error.kind, error.message))),
                }
            }
        }
    }
}
