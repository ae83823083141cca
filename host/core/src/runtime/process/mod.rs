//! The process runtime: the machine's own interpreters, confined by the kernel and kept warm.

mod call;
mod call_folders;
mod check;
mod command;
mod exchange;
mod imports;
mod lane;
mod mounts;
mod pool;
mod pools;
mod recipe;
mod router;
mod serve;
mod stack;
mod worker;

use std::sync::Arc;

pub(crate) use self::call_folders::Split;
use self::pools::Pools;
use self::recipe::Recipe;
use self::serve::Unserved;
use super::job::{Ending, Job};
use crate::launch::Launcher;
use crate::launch::confine::{self, Confinement};
use crate::packages::Set;
use crate::policy::granted::Granted;
use crate::{Error, Grants, Language, Load, Policy};

pub(crate) struct ProcessRuntime {
    pools: Arc<Pools>,
}

impl ProcessRuntime {
    pub(crate) fn new(launcher: Arc<Launcher>) -> Self {
        Self { pools: Pools::new(launcher) }
    }

    /// A call's grants as a pool that other calls share can give them, if it can. This blocks.
    pub(crate) fn split_grants(&self, policy: &Policy, grantable: Option<&Grants>, granted: &Granted) -> Option<Split> {
        serve::split_grants(&self.pools, policy, grantable, granted)
    }

    pub(crate) async fn run(&self, job: &mut Job, split: Option<Split>) -> Ending {
        serve::serve(&self.pools, job, split).await.unwrap_or_else(Ending::from)
    }

    pub(crate) async fn warm(
        &self,
        language: Language,
        policy: &Policy,
        packages: Option<Arc<Set>>,
    ) -> Result<(), Error> {
        let granted = Granted::look_up(policy).await?;
        let recipe = Recipe::new(language, policy, Confinement::new(policy, granted), packages);
        loop {
            let pool = self.pools.get(&recipe, policy, true).await?;
            pool.expect_calls();
            if self.pools.launcher.settings.spares == 0 {
                return Ok(());
            }
            let base = pool.base().map_err(confine::explain)?;
            match serve::wait_for_parent(&pool, &base).await {
                Ok(()) => {
                    pool.top_up(&base, true);
                    return Ok(());
                }
                Err(Unserved::Final(error)) => return Err(error),
                Err(Unserved::Sandbox(error)) => {
                    pool.mark_broken();
                    if !self.pools.launcher.confiner.rules_out_namespaces(&error) {
                        return Err(confine::explain(error));
                    }
                }
                // The pool has stopped forking, and its next base lane has no parent to wait for.
                Err(Unserved::LaneLost | Unserved::NeedsOwnSandbox | Unserved::Unfit) => {}
            }
        }
    }

    pub(crate) fn count(&self, load: &mut Load) {
        self.pools.count(load);
    }

    /// Lets go of every pool, whose sandboxes the launcher then closes.
    pub(crate) fn shutdown(&self) {
        self.pools.close();
    }
}
