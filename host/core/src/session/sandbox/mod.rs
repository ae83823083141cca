//! A sandbox that is kept: its processes, files and interpreters last from one call to the next.

mod files;
mod inside;
mod installs;
mod packages;
mod process;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use self::files::{FileChange, FileChangeKind, FileEntry, FileKind, FileReader, FileWatch};
pub(super) use self::inside::{Inside, Prepared, Variables, check_variables};
pub use self::process::{Command, Process, ProcessExit};
use super::builder::Settings;
use super::{Cell, Context, RunningCell};
use crate::{Error, Language, Policy, Protection};

/// What a [`Sandbox`] starts with.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct SandboxOptions {
    policy: Option<Policy>,
    env: BTreeMap<String, String>,
    lifetime: Option<Duration>,
}

impl SandboxOptions {
    /// Sets its policy, in place of [that of sessions](super::Sessions::policy). No ceiling is applied to it.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.policy = Some(policy);
        self
    }

    /// Sets a variable for its commands and cells.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Has it killed after this long. By default it lives until it is killed or dropped.
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.lifetime = Some(lifetime);
        self
    }
}

/// A sandbox with no shell, in which you start commands, work on files and run cells.
///
/// Under the namespaces layer it has its own `/home/user`, `/workspace` and `/tmp`. Clones share it, and dropping the
/// last one kills it in the background. Once it has ended, its methods fail with the type `SandboxEnded`.
#[derive(Clone)]
pub struct Sandbox {
    inside: Arc<Inside>,
    life: Arc<Life>,
}

struct Life {
    /// Each new value starts the time anew.
    lifetime: watch::Sender<Duration>,
    stop: CancellationToken,
    gone: CancellationToken,
    _stop_on_drop: DropGuard,
}

impl Sandbox {
    /// `place` is given up when nothing of it is left.
    pub(super) async fn start(
        settings: Settings,
        options: SandboxOptions,
        stop: CancellationToken,
        place: TaskTrackerToken,
    ) -> Result<Self, Error> {
        let config = settings.get();
        let mut policy = options.policy.unwrap_or_else(|| config.policy.clone());
        check_variables(&options.env)?;
        policy.env.extend(options.env);
        let aliases = ["/workspace", "/home/user"].map(|path| Some(path.into()));
        let prepared = Prepared::new(&config, policy, |needs, _| needs.aliases = aliases).await?;
        let inside = prepared.start(crate::new_id(), settings, None, &[]).await?;
        let (lifetime, mut lifetimes) = watch::channel(options.lifetime.unwrap_or(Duration::MAX));
        let gone = CancellationToken::new();
        let life = Life { lifetime, stop: stop.clone(), gone: gone.clone(), _stop_on_drop: stop.clone().drop_guard() };
        let sandbox = Self { inside: inside.clone(), life: Arc::new(life) };
        tokio::spawn(async move {
            let _gone = gone.drop_guard();
            let expiry = async {
                loop {
                    let lifetime = *lifetimes.borrow_and_update();
                    if !matches!(tokio::time::timeout(lifetime, lifetimes.changed()).await, Ok(Ok(()))) {
                        return;
                    }
                }
            };
            let reason = tokio::select! {
                biased;
                () = stop.cancelled() => "it was killed".to_owned(),
                () = expiry => "its time ran out".to_owned(),
                exit = inside.program.wait() => exit.map_or_else(|error| error.message, |_| "its first process was killed".into()),
            };
            inside.end(&reason);
            inside.remove().await;
            drop(place);
        });
        Ok(sandbox)
    }

    /// A random name, by which the audit log knows it.
    pub fn id(&self) -> &str {
        &self.inside.name
    }

    /// Its policy.
    pub fn policy(&self) -> &Policy {
        &self.inside.policy
    }

    /// The protections in force.
    pub fn protections(&self) -> &[Protection] {
        &self.inside.sandbox.protections
    }

    /// Its `HOME`, in which commands start and from which relative paths are taken.
    ///
    /// That is `/home/user`, unless there are no namespaces or a grant covers that path. It is then a scratch folder,
    /// for which `/home/user` still stands in the paths that you give to these methods. So does `/workspace` for another.
    pub fn home(&self) -> &Path {
        &self.inside.home
    }

    /// Has it killed once this much more time has passed.
    pub fn set_lifetime(&self, lifetime: Duration) {
        self.life.lifetime.send_replace(lifetime);
    }

    /// Why it has ended, if it has.
    pub fn ending(&self) -> Option<&str> {
        self.inside.ending()
    }

    /// Waits until it has ended, and none of its processes or files is left.
    pub async fn ended(&self) {
        self.life.gone.cancelled().await;
    }

    /// Kills it, and waits as [`Self::ended`] does.
    pub async fn kill(&self) {
        self.life.stop.cancel();
        self.ended().await;
    }

    /// Starts a cell in its language's default context. See [`Context::start_cell`].
    pub async fn start_cell(&self, cell: Cell) -> Result<RunningCell, Error> {
        self.default_context(cell.language())?.start_cell(cell).await
    }

    /// The context that cells in this language use unless they are given another. It is made on first use.
    pub fn default_context(&self, language: Language) -> Result<Context, Error> {
        Context::default_of(&self.inside, language)
    }

    /// Makes a further context, which starts in `folder` or else at home. A sandbox has at most 16.
    pub async fn new_context(&self, language: Language, folder: Option<&str>) -> Result<Context, Error> {
        Context::create(&self.inside, language, folder).await
    }

    /// Its contexts, oldest first.
    pub fn contexts(&self) -> Vec<Context> {
        Context::all_of(&self.inside)
    }
}

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sandbox").field("id", &self.id()).field("ending", &self.ending()).finish_non_exhaustive()
    }
}
