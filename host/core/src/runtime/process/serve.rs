//! Finds a call its process: a pool, a lane and a spare, with another try for each that turns out unfit.

use std::sync::Arc;
use std::time::Duration;

use handler_sandbox::{self as sandbox, ErrorKind};

use super::call::{self, Served};
use super::call_folders::{self, CallFolders, Split};
use super::lane::Lane;
use super::pool::Pool;
use super::pools::Pools;
use super::recipe::{CallEnvironment, Recipe};
use super::router::SourceKey;
use super::worker::{Taken, Worker};
use crate::launch::confine::{self, Confinement};
use crate::launch::shortage::unless_starved;
use crate::policy::granted::{Granted, GrantedPath};
use crate::runtime::job::{Ending, Job};
use crate::{Error, Grants, Policy, Start, lock};

/// A call may lose its parent, then find that namespaces are refused, that forks fail, and that its folder has moved.
const ATTEMPTS: usize = 6;
/// How long a fork may take to prove that it works, and a started interpreter to get ready.
const FORK_PATIENCE: Duration = Duration::from_secs(2);
const START_PATIENCE: Duration = Duration::from_secs(10);

/// Why none of a call's code has run.
pub(super) enum Unserved {
    Sandbox(sandbox::Error),
    /// The call needs a sandbox made for exactly its grants.
    NeedsOwnSandbox,
    /// The process that was made ahead died or hung.
    Unfit,
    /// The lane that it was to use has gone.
    LaneLost,
    /// No further try would help.
    Final(Error),
}

impl From<sandbox::Error> for Unserved {
    fn from(error: sandbox::Error) -> Self {
        Self::Sandbox(error)
    }
}

/// One try at serving a call.
struct Attempt<'a> {
    pools: &'a Arc<Pools>,
    pool: Arc<Pool>,
    job: &'a Job,
    folders: CallFolders,
    /// Whether it may use a process that was made ahead.
    may_be_warm: bool,
}

pub(super) async fn serve(pools: &Arc<Pools>, job: &mut Job, mut split: Option<Split>) -> Result<Ending, Error> {
    let policy = job.policy.clone();
    pools.launcher.settings.check_proxy(&policy)?;
    let mut may_be_warm = true;
    let mut last_error = Error::internal("no process could be made for the call");
    for _ in 0..ATTEMPTS {
        let is_shared = split.is_some();
        let (confinement, folders) = match split.clone() {
            Some(Split { fixed, roots, own }) => (Confinement { roots, ..Confinement::new(&policy, fixed) }, own),
            None => (Confinement::new(&policy, job.granted.clone()), CallFolders::default()),
        };
        let recipe = Recipe::new(job.request.language, &policy, confinement, job.packages.clone());
        if is_shared && recipe.names_files_at_start() {
            split = None;
            continue;
        }
        let pool = match job.untimed(unless_starved(pools.get(&recipe, &policy, is_shared))).await?? {
            // What is wrong may be a root's fault, and not that of the grants.
            Err(error) if error.kind != crate::ErrorKind::Timeout && split.take().is_some() => continue,
            pool => pool?,
        };
        let protections = confine::protections(pool.sandbox.layers(), &policy)?;
        let error = match (Attempt { pools, pool: pool.clone(), job, folders, may_be_warm }).run().await {
            Ok(ending) => return Ok(Ending { protections, ..ending }),
            Err(Unserved::Final(error)) => return Err(error),
            Err(Unserved::Sandbox(error)) => error,
            Err(Unserved::LaneLost) => continue,
            Err(Unserved::NeedsOwnSandbox) => {
                split = None;
                continue;
            }
            Err(Unserved::Unfit) => {
                (split, may_be_warm) = (None, false);
                continue;
            }
        };
        if error.kind == ErrorKind::Exhausted {
            // The pool is sound, and a new one would need more of what is short.
            return Err(confine::explain(error));
        }
        pool.mark_broken();
        let is_gone = matches!(error.kind, ErrorKind::Parent | ErrorKind::Supervisor);
        let may_go_on = is_gone || split.take().is_some() || pools.launcher.confiner.rules_out_namespaces(&error);
        last_error = confine::explain(error);
        if !may_go_on {
            break;
        }
    }
    Err(last_error)
}

pub(super) fn split_grants(
    pools: &Pools,
    policy: &Policy,
    grantable: Option<&Grants>,
    granted: &Granted,
) -> Option<Split> {
    let settings = &pools.launcher.settings;
    if granted.paths.is_empty() || settings.spares == 0 {
        return None;
    }
    let own_roots = [&settings.policy.grants, &settings.grantable].into_iter().chain(grantable);
    let roots = own_roots.flat_map(|grants| {
        grants.read.iter().map(|path| (path, false)).chain(grants.write.iter().map(|path| (path, true)))
    });
    let mut roots: Vec<_> = roots.chain(settings.policy.workspace.iter().map(|path| (path, true))).collect();
    roots.sort();
    roots.dedup();
    let roots: Vec<_> =
        roots.into_iter().filter_map(|(path, writable)| GrantedPath::existing(path, writable)).collect();
    let mut private = settings.private_paths();
    private.push(sandbox::scratch_root(&settings.places.temp).ok()?);
    let split = call_folders::split(granted, &roots, &private)?;
    if split.own.workspace.as_deref().is_some_and(|folder| !call_folders::can_enter(folder)) {
        return None;
    }
    let writable = split.own.grants.iter().filter(|grant| grant.writable).map(|grant| &grant.real);
    // An interpreter that calls can change must be looked at anew.
    (!pools.launcher.interpreters.writable.add(writable, policy.sandbox, settings)).then_some(split)
}

impl Attempt<'_> {
    async fn run(self) -> Result<Ending, Unserved> {
        let Self { pools, pool, job, .. } = &self;
        if !pool.can_grant(&self.folders.grants) {
            return Err(Unserved::NeedsOwnSandbox);
        }
        let running = pools.count_running();
        let (Taken { mut worker, start }, route) = match pools.take_reusable(pool, job) {
            Some(worker) => (Taken { worker, start: Start::Reused }, None),
            None => self.take_fresh().await?,
        };
        // If the parent ended now, nobody would report the call's exit code.
        let _parent = worker.parent.as_ref().and_then(std::sync::Weak::upgrade);
        let learn =
            route.is_some() && !job.request.language.is_command() && pools.launcher.settings.max_warm_parents > 0;
        let served = call::serve(&mut worker, pool, job, &self.folders, learn, &pools.launcher.settings).await;
        let Served { ending, reusable, lost_supervisor, imported } = match (served, &route) {
            (Err(Unserved::Sandbox(error)), Some((_, lane))) => return Err(self.blame(lane, error)),
            (served, _) => served?,
        };
        drop(running);
        if worker.state.started {
            pools.launcher.confiner.note_started(pool.sandbox.layers());
        }
        // A tree that has lost its supervisor dies with its pool.
        if lost_supervisor {
            pool.mark_broken();
        }
        if let Some((key, lane)) = route.as_ref().filter(|_| learn) {
            let wish = lock(&pool.router).learn(*key, lane, &imported);
            if let Some(wish) = wish {
                pools.add_lane(pool, wish);
            }
        }
        let spent = if reusable {
            pools.keep_reusable(worker, pool.clone(), job);
            None
        } else {
            Some(worker)
        };
        pools.replenish(pool, route.map(|(_, lane)| lane), spent);
        Ok(Ending { start: Some(start), ..ending })
    }

    /// A process that no call has touched, with the lane that it came from if it is a warm one.
    async fn take_fresh(&self) -> Result<(Taken, Option<(SourceKey, Arc<Lane>)>), Unserved> {
        let (pool, job) = (&self.pool, self.job);
        let needs_fork = !pool.recipe.confinement.roots.is_empty();
        if needs_fork && pool.why_not_fork().is_some() {
            return Err(Unserved::NeedsOwnSandbox);
        }
        if !(pool.count_call() && self.may_be_warm) {
            let worker = pool.spawn_now(None)?;
            job.bounded(worker.tree.answered()).await.map_err(Unserved::Final)??;
            return Ok((Taken { worker, start: Start::Cold }, None));
        }
        let base = pool.base()?;
        let mut start = if base.contents().is_some() { Start::Warm } else { Start::Cold };
        job.bounded(wait_for_parent(pool, &base)).await.map_err(Unserved::Final)??;
        let has_own_folder = self.folders.workspace.is_some() || !job.request.files.is_empty();
        let call = CallEnvironment::new(&job.policy, &job.request.source, has_own_folder);
        let (key, lane) = pool.vetted_router().choose(&job.request, &call, &base);
        let lane = lane.unwrap_or(base);
        if needs_fork && lane.parent.is_none() {
            return Err(Unserved::NeedsOwnSandbox);
        }
        lane.mark_used();
        // A parent forks in order, so without a spare a quiet tenant would wait behind all of a busy one's calls.
        let reserved = usize::from(job.has_busy_tenant && self.pools.launcher.settings.spares > 1);
        let mut worker = match lane.take(&call, reserved) {
            Some(spare) => spare,
            None => {
                start = if lane.parent.is_some() { start } else { Start::Cold };
                pool.spawn_now(Some(&lane))?
            }
        };
        // Otherwise the next spare starts after this call, so that the two do not compete for a core.
        if lane.spare_count() <= reserved {
            self.pools.replenish(pool, Some(lane.clone()), None);
        }
        match job.bounded(unless_starved(prove(pool, &mut worker))).await.flatten().map_err(Unserved::Final)? {
            Ok(true) => Ok((Taken { worker, start }, Some((key, lane)))),
            Ok(false) => Err(Unserved::Unfit),
            Err(error) => Err(self.blame(&lane, error)),
        }
    }

    /// A learned lane can lose its parent with no harm to the rest of the pool.
    fn blame(&self, lane: &Arc<Lane>, error: sandbox::Error) -> Unserved {
        if error.kind != ErrorKind::Parent || lane.wanted.is_empty() {
            return error.into();
        }
        lock(&self.pool.router).retain(|other| !Arc::ptr_eq(other, lane));
        Unserved::LaneLost
    }
}

/// Waits until a pool's base lane can give processes. If its parent fails, the pool stops forking.
pub(super) async fn wait_for_parent(pool: &Pool, base: &Lane) -> Result<(), Unserved> {
    let Some(parent) = &base.parent else { return Ok(()) };
    // Such a parent loads nothing of the operator's, and waits for ever for a thread that it was refused.
    let needs_threads = pool.recipe.language.interpreter().is_some_and(|it| it.out_of_threads.is_some());
    let patience = if needs_threads { START_PATIENCE } else { Duration::MAX };
    let loaded = unless_starved(tokio::time::timeout(patience, parent.loaded())).await;
    let why = match loaded.inspect_err(|_| pool.drop_lanes()).map_err(Unserved::Final)? {
        Ok(Ok(_)) if base.contents().is_some() => return Ok(()),
        Ok(Ok(_)) => "its report is not valid".to_owned(),
        Ok(Err(error)) if error.kind == ErrorKind::Parent => error.message,
        Ok(Err(error)) => {
            pool.drop_lanes();
            return Err(error.into());
        }
        Err(_) => "it took too long to load".to_owned(),
    };
    if pool.commands.preload.is_empty() {
        pool.stop_forking(&why);
        return Err(Unserved::LaneLost);
    }
    pool.mark_broken();
    let error = Error::unavailable(format!("the warm parent failed:\n{why}"));
    Err(Unserved::Final(error.with_hint("check the preloaded modules")))
}

/// Waits until a process that was made ahead is ready, and says whether it is.
pub(super) async fn prove(pool: &Pool, worker: &mut Worker) -> Result<bool, sandbox::Error> {
    let is_forked = worker.parent.is_some();
    let answered = worker.wait_until_ready(if is_forked { FORK_PATIENCE } else { START_PATIENCE }).await?;
    if is_forked {
        pool.note_fork(answered);
    }
    Ok(answered)
}
