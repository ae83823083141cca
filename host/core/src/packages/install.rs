//! Builds one set: claims it, runs the installer under a supervisor, and commits what that made.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use super::store::{Claim, Contents, FILES, FORMAT, Record, Set};
use super::{Order, Packages, build, wasi};
use crate::language::WASI_PYTHON_VERSION;
use crate::launch::{Needs, Program, ProgramSandbox};
use crate::{Error, ErrorKind, Hint, Limits, Policy, Remedy, Runtime, SandboxMode, blocking};

/// How an installer's script marks a line of progress.
const STEP: &str = "handler-step ";
/// Its exit codes for "there is no installer", "a package must be built" and "a file has the wrong hash".
const NO_INSTALLER: i32 = 69;
const NEEDS_BUILD: i32 = 70;
const WRONG_HASH: i32 = 71;
/// The folder, beside the set's files, for what the installer is told, tells and needs meanwhile.
const WORK: &str = "work";
/// How installers say that the disk is full, in lower case. Node has no words for a quota, and gives its number.
const DISK_FULL: [&str; 3] = ["no space left on device", "disk quota exceeded", "system error -122"];
pub(super) const REASON_LINES: usize = 20;
const CLAIM_POLL: Duration = Duration::from_millis(50);

pub(super) struct Install {
    pub(super) packages: Arc<Packages>,
    pub(super) order: Order,
    /// Cancelled when no call waits any more.
    pub(super) abandoned: CancellationToken,
}

impl Install {
    pub(super) async fn run(&self) -> Result<Arc<Set>, Error> {
        let limit = self.packages.launcher.settings.install_timeout;
        let stop = self.abandoned.child_token();
        let work = self.claim_and_build(&stop);
        tokio::pin!(work);
        let result = match tokio::time::timeout(limit, &mut work).await {
            Ok(result) => result,
            Err(_) => {
                stop.cancel();
                let late = format!("it took longer than {}", humantime::format_duration(limit));
                work.await.map_err(|_| self.failure(&late).with_remedies([Remedy::Raise("install_timeout")]))
            }
        };
        if let Some(limit) = self.packages.launcher.settings.max_cache.filter(|_| result.is_ok()) {
            let store = self.order.store.clone();
            if let Ok(Err(why)) = blocking(move || Ok(store.trim(limit))).await {
                tracing::warn!(%why, "cannot keep the cache of packages within its limit");
            }
        }
        self.report(if result.is_ok() { "done" } else { "failed" }, true);
        result
    }

    pub(super) fn report(&self, step: &str, done: bool) {
        self.packages
            .launcher
            .settings
            .report_progress(format!("installing {}: {step}", self.order.wanted.names()), done);
    }

    pub(super) fn failure(&self, why: &str) -> Error {
        Error::new(ErrorKind::Dependency, format!("cannot install {}: {why}", self.order.wanted.names()))
    }

    /// Whatever it started is dead, and whatever it wrote is gone, by the time it fails.
    async fn claim_and_build(&self, stop: &CancellationToken) -> Result<Arc<Set>, Error> {
        let (order, packages) = (&self.order, &self.packages);
        let mut waited = 0;
        let claim = loop {
            let claim = order.store.claim(&order.key).map_err(|why| order.cache_error(&why));
            match (packages.find(order)?, claim) {
                (Some(set), _) => return Ok(set),
                (None, Ok(Some(claim))) => break Arc::new(claim),
                (None, claim) => drop(claim?),
            }
            waited += 1;
            if waited == 2 {
                self.report("waiting for another process to do it", false);
            }
            until(stop, tokio::time::sleep(CLAIM_POLL)).await?;
        };
        let built = self.build(&claim, stop).await;
        // Opened under the claim, so that no prune can come first.
        let set = built.and_then(|()| packages.find(order)?.ok_or_else(|| self.failure("its record cannot be read")));
        let release = move || {
            drop(claim);
            Ok(())
        };
        let _ = blocking(release).await;
        set
    }

    async fn build(&self, claim: &Arc<Claim>, stop: &CancellationToken) -> Result<(), Error> {
        let (order, cache_error) = (&self.order, |why: io::Error| self.order.cache_error(&why));
        let _turn = until(stop, self.packages.turns.acquire()).await?;
        let ours = claim.clone();
        blocking(move || Ok(ours.begin())).await?.map_err(cache_error)?;
        let work = claim.partial.join(WORK);
        self.write_task(&claim.partial.join(FILES), &work).map_err(cache_error)?;
        self.run_installer(&work, stop).await?;
        let contents = blocking(move || {
            let report = std::fs::read(work.join("contents.json"));
            Ok(report.and_then(|bytes| std::fs::remove_dir_all(&work).map(|()| bytes)))
        });
        let contents = contents.await?;
        let contents: Contents = serde_json::from_slice(&contents.map_err(cache_error)?)
            .map_err(|why| self.failure(&format!("the installer's report is not valid: {why}")))?;
        if order.wanted.runtime == Runtime::Wasi && order.rules.wasi_preparer.is_some() {
            self.report("compiling for WASI", false);
            wasi::prepare(&self.packages, order, claim, &contents, stop).await?;
        }
        let mut requested = Vec::from_iter(order.wanted.requirements.iter().map(|it| it.text()));
        if requested.is_empty() {
            requested.extend(order.wanted.lock().into_iter().flat_map(|lock| lock.names.iter().cloned()));
        }
        let target = order.target.clone();
        let (ours, record) = (claim.clone(), Record { version: FORMAT, target, requested, bytes: 0, contents });
        blocking(move || Ok(ours.commit(record))).await?.map_err(cache_error)
    }

    /// In a file, as a lock file is too long for an argument.
    fn write_task(&self, files: &Path, work: &Path) -> io::Result<()> {
        let wanted = &self.order.wanted;
        let task = serde_json::json!({
            "folder": files.to_string_lossy(),
            "work": work.to_string_lossy(),
            "report": work.join("contents.json").to_string_lossy(),
            "requirements": wanted.requirements.iter().map(|it| [&it.name, &it.detail]).collect::<Vec<_>>(),
            "lock": wanted.lock().map(|lock| &lock.task),
            "build": wanted.build,
            "wasi_python": (wanted.runtime == Runtime::Wasi).then_some(WASI_PYTHON_VERSION),
        });
        std::fs::create_dir(work)?;
        std::fs::write(work.join("task.json"), task.to_string())
    }

    async fn run_installer(&self, work: &Path, stop: &CancellationToken) -> Result<(), Error> {
        let (writer, reader) = pipe::pipe().map_err(no_pipe)?;
        let (requests, theirs) = UnixStream::pair().map_err(no_pipe)?;
        let (_sandbox, program) = self.start(work, writer, theirs).await?;
        let (mut said, mut is_disk_full) = (Vec::new(), false);
        let listen = async {
            let mut lines = BufReader::new(reader).split(b'\n');
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line[..line.len().min(1000)]);
                is_disk_full |= DISK_FULL.iter().any(|words| line.to_lowercase().contains(words));
                match without_credentials(line.trim_end()) {
                    line if line.is_empty() => {}
                    line if line.starts_with(STEP) => self.report(&line[STEP.len()..], false),
                    line => said.push(line),
                }
                said.drain(..said.len().saturating_sub(REASON_LINES));
            }
        };
        let installed = async { Ok(until(stop, async { tokio::join!(program.wait(), listen) }).await?.0) };
        // A build notices the stop by itself, so that it has ended before its folder goes.
        let built = async { build::serve(self, requests, stop).await.inspect_err(|_| program.kill()) };
        let exit = match tokio::join!(installed, built) {
            (Ok(exit), Ok(())) => exit,
            (_, Err(error)) | (Err(error), _) => {
                program.kill();
                let _ = program.wait().await;
                return Err(error);
            }
        };
        match exit.map_err(|error| self.failure(&error.message))? {
            0 => Ok(()),
            NO_INSTALLER => {
                let message = self.failure(&said.join("\n")).message;
                Err(Error::unavailable(message).with_hint(self.order.rules.no_installer_hint))
            }
            _ if is_disk_full => Err(Error::disk_full(self.failure(&said.join("\n")).message)),
            NEEDS_BUILD => {
                let failure = self.failure(&said.join("\n"));
                Err(match self.order.wanted.runtime {
                    Runtime::Process => {
                        failure.explain(Hint::new("a package has no wheel for this Python", [Remedy::Build]))
                    }
                    Runtime::Wasi => failure
                        .explain(Hint::new(
                            "a package has no wheel, and the WASI runtime builds none",
                            [Remedy::UseProcess],
                        ))
                        .explain(Hint::new("a process can have it", [Remedy::Build])),
                })
            }
            WRONG_HASH => Err(self.failure(&said.join("\n")).with_hint(
                "a download does not have the hash that is listed for it; find out why before you change the hash",
            )),
            code if said.is_empty() => Err(self.failure(&format!("the installer exited with code {code}"))),
            _ => Err(Error { hint: self.order.rules.failure_hint.map(Into::into), ..self.failure(&said.join("\n")) }),
        }
    }

    /// An installer is trusted: it needs the user's settings and the network. It runs in `/`, as it would obey
    /// files that anybody can leave in or above a temporary folder.
    async fn start(
        &self,
        work: &Path,
        log: pipe::Sender,
        requests: UnixStream,
    ) -> Result<(ProgramSandbox, Program), Error> {
        let order = &self.order;
        let interpreter = self.packages.launcher.interpreter(order.wanted.language).await?;
        let mut policy = Policy::default().with_sandbox(SandboxMode::Off).with_workspace("/");
        (policy.inherit_env, policy.limits) = (true, Limits::for_builds());
        policy.limits.scratch = u64::MAX / 2;
        let support_files = order.rules.installer.iter().map(|file| (file.name.into(), file.text.into())).collect();
        let needs = Needs { support_files, ..Needs::default() };
        let sandbox = ProgramSandbox::open(&self.packages.launcher, &policy, needs).await?;

        let mut env = sandbox.environment(None);
        crate::launch::proxied::tell_installer(&mut env, &self.packages.launcher.settings);
        env.retain(|name, _| !name.as_encoded_bytes().starts_with(b"PYTHON") && name != "TMPDIR");
        let path = env.remove(&OsString::from("PATH")).unwrap_or_default();
        let path = std::env::join_paths(std::env::split_paths(&path).filter(|folder| folder.is_absolute()));
        env.insert("PATH".into(), path.unwrap_or_default());
        let script = sandbox.support_dir().join(order.rules.installer[0].name);
        let argv = vec![interpreter.program.clone().into(), script.into(), work.join("task.json").into()];
        let log = log.into_blocking_fd().map_err(no_pipe)?;
        let fds = [None, Some(log.as_fd()), Some(log.as_fd()), Some(requests.as_fd())];
        let program = sandbox.start(argv, env, &fds, None).await?;
        Ok((sandbox, program))
    }
}

pub(super) fn no_pipe(why: io::Error) -> Error {
    Error::internal(format!("cannot open a pipe: {why}")).caused_by(&why)
}

pub(super) async fn until<T>(stop: &CancellationToken, work: impl Future<Output = T>) -> Result<T, Error> {
    stop.run_until_cancelled(work).await.ok_or_else(Error::cancelled)
}

/// A registry's address may hold the operator's password, and an installer's words go to the caller.
fn without_credentials(line: &str) -> String {
    let mut pieces = line.split("://");
    let mut clean = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let authority = &piece[..piece.find(['/', ' ']).unwrap_or(piece.len())];
        clean += "://";
        clean += &authority.rfind('@').map_or(piece.to_owned(), |at| format!("***{}", &piece[at..]));
    }
    clean
}
