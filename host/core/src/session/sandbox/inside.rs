//! One running tree with a spawner: what a local session's shell, its cells and a [`super::Sandbox`] all rest on.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use handler_sandbox::{Child, Command, Spawner};
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::packages::Packages;
use crate::launch::toolbox::{self, Toolbox};
use crate::launch::{Interpreter, Needs, Program, ProgramSandbox, sizing, toolchains};
use crate::output::mask::Masker;
use crate::session::builder::{Config, Settings};
use crate::session::cell::Contexts;
use crate::{Error, Language, Policy, blocking, lock};

/// Each costs the host a few descriptors.
const MAX_PROCESSES: usize = 128;
const MAX_FILE_TASKS: usize = 32;

/// Nobody is there to page.
const PAGERS: [(&str, &str); 5] =
    [("PAGER", "cat"), ("GIT_PAGER", "cat"), ("MANPAGER", "cat"), ("SYSTEMD_PAGER", "cat"), ("AWS_PAGER", "")];

pub(in crate::session) type Variables = BTreeMap<OsString, OsString>;

/// A sandbox in which nothing runs yet.
pub(in crate::session) struct Prepared {
    pub(in crate::session) sandbox: ProgramSandbox,
    pub(in crate::session) env: Variables,
    pub(in crate::session) tools: Toolbox,
    policy: Policy,
    packages: Packages,
}

pub(in crate::session) struct Inside {
    /// That of its session, or its id.
    pub(in crate::session) name: String,
    pub(in crate::session) settings: Settings,
    pub(in crate::session) policy: Policy,
    pub(in crate::session) masker: Masker,
    pub(in crate::session) sandbox: ProgramSandbox,
    pub(in crate::session) program: Program,
    pub(in crate::session) contexts: Mutex<Contexts>,
    /// Where commands and interpreters start, unless they are told otherwise.
    pub(in crate::session) folder: PathBuf,
    pub(in crate::session) ended: CancellationToken,
    pub(super) home: PathBuf,
    pub(super) spawner: Spawner,
    pub(super) packages: Packages,
    pub(super) file_tasks: Arc<Semaphore>,
    processes: Arc<Semaphore>,
    tools: Toolbox,
    shared_env: Variables,
    /// The environment of what the spawner starts. A session that runs no cell never makes it.
    spawned_env: OnceCell<Variables>,
    /// Whether the host may still add support files.
    takes_files: Arc<tokio::sync::Mutex<bool>>,
    ending: OnceLock<String>,
}

impl Prepared {
    /// `adjust` adds to what it needs.
    pub(in crate::session) async fn new(
        config: &Config,
        policy: Policy,
        adjust: impl FnOnce(&mut Needs, &Toolbox),
    ) -> Result<Self, Error> {
        let launcher = &config.host.0.launcher;
        let mut tools = Toolbox::gather(launcher, &policy).await?;
        let (mut needs, mut ours) = (std::mem::take(&mut tools.needs), std::mem::take(&mut tools.env));
        let packages = Packages::with_cached_base(config, &policy, &mut needs).await;
        needs.terminal = true;
        adjust(&mut needs, &tools);
        ours.extend(std::env::join_paths(toolchains::path_folders()).map(|path| ("PATH".into(), path)));
        ours.extend(PAGERS.map(|(name, value)| (name.into(), value.into())));
        // Scripts take these for granted, and under `set -u` fail without them.
        ours.extend(["USER", "LOGNAME"].into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?))));
        let sandbox = ProgramSandbox::open(launcher, &policy, needs).await?;
        let env = toolbox::environment(&sandbox, &policy, ours);
        Ok(Self { sandbox, env, tools, policy, packages })
    }

    /// Starts its tree, which the `shell` leads if there is one.
    pub(in crate::session) async fn start(
        self,
        name: String,
        settings: Settings,
        shell: Option<&Command>,
        fds: &[Option<BorrowedFd<'_>>],
    ) -> Result<Arc<Inside>, Error> {
        let Self { sandbox, env, tools, policy, packages } = self;
        let (program, spawner) = sandbox.start_with_spawner(shell, fds).await?;
        let [work, home, _] = program.folders();
        let home = sandbox.aliases()[1].clone().unwrap_or(home);
        let folder = match (shell, &policy.workspace) {
            (Some(_), Some(workspace)) => std::path::absolute(workspace).unwrap_or_else(|_| workspace.clone()),
            (Some(_), None) => work,
            (None, _) => home.clone(),
        };
        Ok(Arc::new(Inside {
            name,
            settings,
            masker: Masker::new(&policy),
            policy,
            sandbox,
            program,
            contexts: Mutex::default(),
            folder,
            ended: CancellationToken::new(),
            home,
            spawner,
            packages,
            file_tasks: Arc::new(Semaphore::new(MAX_FILE_TASKS)),
            processes: Arc::new(Semaphore::new(MAX_PROCESSES)),
            tools,
            shared_env: env,
            spawned_env: OnceCell::new(),
            takes_files: Arc::new(tokio::sync::Mutex::new(true)),
            ending: OnceLock::new(),
        }))
    }
}

impl Inside {
    /// Kills the tree. The first reason given stands.
    pub(in crate::session) fn end(&self, reason: &str) {
        self.ending.get_or_init(|| self.masker.mask(reason));
        self.program.kill();
        self.ended.cancel();
        lock(&self.contexts).clear();
    }

    /// Waits until nothing of it is left on this machine.
    pub(super) async fn remove(&self) {
        *self.takes_files.lock().await = false;
        self.sandbox.closer().close().await;
        self.packages.release().await;
    }

    pub(in crate::session) fn ending(&self) -> Option<&str> {
        self.ending.get().map(String::as_str)
    }

    pub(in crate::session) fn ended_error(&self) -> Error {
        let reason = self.ending().unwrap_or("it was stopped");
        Error::invalid_request(format!("the sandbox has ended: {reason}")).with_type("SandboxEnded")
    }

    /// Gives the settings as they are now, if they still let its caller use it.
    pub(in crate::session) fn admit(&self) -> Result<Arc<Config>, Error> {
        let config = self.settings.get();
        config.check_caller()?;
        if self.ended.is_cancelled() { Err(self.ended_error()) } else { Ok(config) }
    }

    pub(in crate::session) fn interpreter(&self, language: Language) -> Result<&Arc<Interpreter>, Error> {
        let found = self.tools.interpreters.iter().find(|(own, _)| *own == language);
        let (_, found) = found.ok_or_else(|| Error::invalid_request(format!("{language} has no interpreter")))?;
        found.as_ref().map_err(Clone::clone)
    }

    /// The path as the tree knows it.
    pub(in crate::session) fn resolve(&self, path: &str) -> Result<PathBuf, Error> {
        if path.contains('\0') {
            return Err(Error::invalid_request("the path holds a NUL character"));
        }
        let (path, [work, ..]) = (Path::new(path), self.program.folders());
        let work = self.sandbox.aliases()[0].as_ref().unwrap_or(&work);
        // A grant keeps its own name.
        let mut grants = self.policy.grants.read.iter().chain(&self.policy.grants.write).chain(&self.policy.workspace);
        let is_granted = grants.any(|grant| grant.parent().is_some() && path.starts_with(grant));
        let names = [("~", &self.home), ("/home/user", &self.home), ("/workspace", work)];
        let named = names.iter().find_map(|(name, folder)| Some(folder.join(path.strip_prefix(name).ok()?)));
        Ok(named.filter(|_| !is_granted).unwrap_or_else(|| self.folder.join(path)).components().collect())
    }

    /// Adds to the folder of support files, which the tree can only read.
    pub(in crate::session) async fn add_files(
        &self,
        write: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let (takes_files, sandbox) = (self.takes_files.clone().lock_owned().await, self.sandbox.clone());
        if !*takes_files || self.ended.is_cancelled() {
            return Err(self.ended_error());
        }
        // The work holds both, so that the folder is not removed under it.
        blocking(move || {
            let _takes_files = takes_files;
            write(&sandbox.support_dir())
                .map_err(|why| Error::unavailable(format!("cannot add files to the sandbox: {why}")).caused_by(&why))
        })
        .await
    }

    /// A place among the processes that the host has started in it.
    pub(in crate::session) fn room_for_process(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.processes.clone().try_acquire_owned().map_err(|_| {
            Error::overloaded(format!("a sandbox may have {MAX_PROCESSES} commands, interpreters and watches at once"))
        })
    }

    /// Starts a program in the tree. `env` is laid over the sandbox's own.
    pub(in crate::session) async fn spawn(
        self: &Arc<Self>,
        (argv, env): (Vec<OsString>, Variables),
        folder: &Path,
        terminal: bool,
        fds: &[BorrowedFd<'_>],
    ) -> Result<Child, Error> {
        let mut all = self.spawned_env.get_or_try_init(|| self.prepare_to_spawn()).await?.clone();
        all.insert("PWD".into(), folder.into());
        all.extend(env);
        let command = Command { argv, env: all.into_iter().collect() };
        match self.spawner.spawn(&command, folder, terminal, fds).await {
            Ok(child) => Ok(child),
            Err(why) => {
                let program = command.argv.first().map(|name| name.to_string_lossy()).unwrap_or_default();
                Err(self.explain(&format!("run {program} in {}", folder.display()), why).await)
            }
        }
    }

    async fn prepare_to_spawn(self: &Arc<Self>) -> Result<Variables, Error> {
        self.program.evict_for_memory();
        let (mut env, [.., tmp]) = (self.shared_env.clone(), self.program.folders());
        let mut own = vec![("HOME", self.home.clone()), ("TMPDIR", tmp)];
        own.extend(
            self.tools
                .has_identity
                .then(|| ("GIT_CONFIG_SYSTEM", self.sandbox.support_dir().join(toolbox::GIT_CONFIG))),
        );
        for (name, path) in own {
            env.entry(name.into()).or_insert_with(|| path.into());
        }
        sizing::apply(&mut env, self.policy.limits.memory);
        // A launcher such as pyenv's is slow, and might choose another interpreter than the packages are for.
        let interpreters =
            self.tools.interpreters.iter().filter_map(|(_, found)| found.as_ref().ok()?.program.parent());
        let own = interpreters.filter(|folder| !["/bin", "/usr/bin"].map(Path::new).contains(folder));
        prepend(&mut env, "PATH", own.map(Path::to_owned));
        self.show_packages(&mut env).await?;
        self.offer_installs(&mut env).await?;
        Ok(env)
    }

    /// The error for what the spawner, or a process of its, could not do.
    pub(in crate::session) async fn explain(&self, doing: &str, why: io::Error) -> Error {
        use io::ErrorKind::{
            AlreadyExists, FileTooLarge, IsADirectory, NotADirectory, NotConnected, NotFound, PermissionDenied,
            QuotaExceeded, ReadOnlyFilesystem, StorageFull, TimedOut,
        };
        let message = self.masker.mask(&format!("cannot {doing}: {why}"));
        match why.kind() {
            NotConnected | TimedOut => self.lost().await,
            NotFound => Error::invalid_request(message).with_type("NotFound"),
            AlreadyExists => Error::invalid_request(message).with_type("AlreadyExists"),
            IsADirectory => Error::invalid_request(message).with_type("IsADirectory"),
            NotADirectory => Error::invalid_request(message).with_type("NotADirectory"),
            PermissionDenied | ReadOnlyFilesystem => Error::denied(message).with_type("PermissionDenied"),
            StorageFull | QuotaExceeded | FileTooLarge => {
                Error::new(crate::ErrorKind::OutputLimit, message).with_type("StorageFull")
            }
            _ => Error::invalid_request(message).caused_by(&why),
        }
    }

    /// The error once the spawner has stopped answering. Usually the whole tree has ended, and that is soon known.
    pub(in crate::session) async fn lost(&self) -> Error {
        if tokio::time::timeout(std::time::Duration::from_secs(5), self.ended.cancelled()).await.is_err() {
            self.end("its code killed or stopped the process that runs its cells and commands");
        }
        self.ended_error()
    }
}

/// Puts folders first on a search path. One whose name holds the separator is left out.
pub(super) fn prepend(env: &mut Variables, variable: &str, folders: impl IntoIterator<Item = PathBuf>) {
    let known = env.get(&OsString::from(variable)).filter(|path| !path.is_empty()).into_iter();
    let folders = folders.into_iter().filter(|folder| std::env::join_paths([folder]).is_ok());
    let joined = std::env::join_paths(folders.chain(known.flat_map(std::env::split_paths)));
    env.extend(joined.map(|path| (variable.into(), path)));
}

pub(in crate::session) fn check_variables(env: &BTreeMap<String, String>) -> Result<(), Error> {
    Policy { env: env.clone(), ..Policy::default() }.validate()
}
