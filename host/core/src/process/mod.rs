//! The process runtime: the machine's own interpreters, confined by the kernel and kept warm.

mod call;
mod check;
mod confine;
mod exchange;
mod gate;
mod interpreter;
mod planted;
mod pool;
mod pools;
mod program;
mod system;
mod worker;

use std::sync::Arc;

use handler_sandbox as sandbox;

pub(crate) use self::confine::Needs;
pub(crate) use self::interpreter::{Interpreter, on_path};
use self::pool::{Pool, Recipe};
use self::pools::Pools;
pub(crate) use self::program::{Enclosure, Exit, Program};
use crate::builder::Settings;
use crate::granted::Granted;
use crate::job::{Ending, Job};
use crate::packages::Set;
use crate::{Error, Language, Load, Policy};

/// Ends a hint with the way out that needs neither an interpreter, a temp dir nor the kernel's help.
const OR_WASI: &str = if cfg!(feature = "wasi") { "; or use --runtime wasi" } else { "" };
/// A pool may have lost its parent, and its successor may then find that namespaces are refused.
const ATTEMPTS: usize = 3;

pub(crate) struct ProcessRuntime {
    pools: Arc<Pools>,
}

impl ProcessRuntime {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        Self { pools: Pools::new(settings) }
    }

    pub(crate) async fn run(&self, job: &mut Job) -> Ending {
        self.try_run(job).await.unwrap_or_else(Ending::from)
    }

    async fn try_run(&self, job: &mut Job) -> Result<Ending, Error> {
        let policy = job.policy.clone();
        let recipe = Recipe::new(job.request.language, &policy, job.granted.clone());
        let recipe = recipe.with_packages(job.packages.clone(), &job.request.source, &policy);
        let mut attempt = 0;
        loop {
            attempt += 1;
            let pool = job.excuse(self.pools.get(&recipe, &policy)).await??;
            let protections = confine::protections(pool.sandbox.layers(), &policy)?;
            let error = match self.run_in(&pool, job).await {
                Ok(ending) => return Ok(Ending { protections, ..ending }),
                Err(error) => error,
            };
            if error.kind == sandbox::ErrorKind::Exhausted {
                // The pool is sound, and a new one would need more of what is short.
                return Err(confine::explain(error));
            }
            pool.condemn();
            let said = pool.sandbox.parent_log();
            if error.kind == sandbox::ErrorKind::Parent && !said.is_empty() && attempt > 1 {
                return Err(Error::unavailable(format!("the warm parent failed:\n{said}"))
                    .with_hint("check the preloaded modules"));
            }
            let is_gone = matches!(error.kind, sandbox::ErrorKind::Parent | sandbox::ErrorKind::Supervisor);
            if attempt == ATTEMPTS || !(is_gone || self.pools.confiner.rules_out_namespaces(&error)) {
                return Err(confine::explain(error));
            }
        }
    }

    /// Fails only if none of the call's code has run.
    async fn run_in(&self, pool: &Arc<Pool>, job: &Job) -> Result<Ending, sandbox::Error> {
        let mut worker = match self.pools.take_reusable(pool, job) {
            Some(worker) => worker,
            None => {
                let worker = pool.take()?;
                // Otherwise the next spare starts after this call, so that the two do not compete for a core.
                if pool.spare_count() == 0 {
                    self.pools.tend(pool.clone(), None);
                }
                worker
            }
        };
        let served = call::serve(&mut worker, pool, job, &self.pools.confiner.settings).await?;
        if worker.state.started {
            self.pools.confiner.note_started(pool.sandbox.layers());
        }
        // A tree that has lost its supervisor dies with its pool.
        if served.lost_supervisor {
            pool.condemn();
        }
        match job.request.reuse.clone().filter(|_| served.reusable) {
            Some(key) => self.pools.keep_reusable(worker, pool.clone(), key, job),
            None => self.pools.tend(pool.clone(), Some(worker)),
        }
        Ok(served.ending)
    }

    /// Call this before [`Self::interpreter`] for a policy other than the host's own.
    pub(crate) fn expect_writes(&self, policy: &Policy) {
        self.pools.interpreters.writable.add_policy(policy, &self.pools.confiner.settings);
    }

    /// The interpreter that calls in Python or Node use.
    pub(crate) async fn interpreter(&self, language: Language) -> Result<Arc<Interpreter>, Error> {
        let pools = self.pools.clone();
        blocking(move || pools.interpreters.get(language, &pools.confiner.settings)).await
    }

    pub(crate) async fn warm(
        &self,
        language: Language,
        policy: &Policy,
        packages: Option<Arc<Set>>,
    ) -> Result<(), Error> {
        let recipe = Recipe::new(language, policy, Granted::resolve(policy)?).with_packages(packages, b"", policy);
        let pool = self.pools.get(&recipe, policy).await?;
        pool.expect_calls();
        pool.top_up();
        Ok(())
    }

    pub(crate) fn count(&self, load: &mut Load) {
        self.pools.count(load);
    }

    pub(crate) async fn shutdown(&self) {
        self.pools.close().await;
    }
}

/// Runs blocking work off the caller's runtime threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|why| Error::internal(format!("a background task failed: {why}")))?
}
