//! A sandbox for one interpreter and one set of grants, with its lanes of spare processes.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use handler_sandbox::{self as sandbox, Caps, LateGrant, Parent, Sandbox};

use super::imports::Names;
use super::lane::Lane;
use super::mounts::MountTable;
use super::recipe::{Commands, Recipe};
use super::router::Router;
use super::worker::{Readiness, Worker};
use crate::launch::{Launcher, Needs};
use crate::{Error, Limits, lock};

/// How long a parent or a spare may take over its imports.
const LOAD_TIME: Duration = Duration::from_secs(60);
/// A parent gets the limits of its pool's first call, but never too little for a bare interpreter.
const LEAST_CAPS: Caps = Caps { memory: 64 << 20, tasks: 16, scratch: 16 << 20 };
/// After this many forked processes in a row have failed to prove themselves, the pool starts its processes.
const MAX_FAILED_FORKS: u32 = 3;
/// A failure to fork may have come from a passing overload, so forking is tried again after this long.
const FORK_RETRY: Duration = Duration::from_secs(60);

/// Why a pool starts its processes.
struct NoFork {
    why: String,
    /// None if the reason lasts.
    until: Option<Instant>,
}

pub(super) struct Pool {
    pub(super) recipe: Recipe,
    pub(super) sandbox: Sandbox,
    pub(super) commands: Commands,
    caps: Caps,
    /// The lane of calls that need no other, once the pool has warmed up.
    base: Mutex<Option<Arc<Lane>>>,
    pub(super) router: Mutex<Router>,
    /// Only where calls get folders of their own.
    mounts: Option<Mutex<MountTable>>,
    cannot_fork: Mutex<Option<NoFork>>,
    failed_forks: AtomicU32,
    wanted_spares: usize,
    /// A pool warms up from its second call, so that grants which are used once cost no more than one process.
    calls: AtomicU64,
    broken: AtomicBool,
}

impl Pool {
    /// Starts the sandbox. It blocks. `expected` says that more than one call is likely.
    pub(super) fn start(recipe: Recipe, limits: &Limits, expected: bool, launcher: &Launcher) -> Result<Self, Error> {
        let Launcher { settings, confiner, interpreters } = launcher;
        let confinement = &recipe.confinement;
        let writable = confinement.granted.paths.iter().filter(|grant| grant.writable);
        interpreters.writable.add(writable.map(|grant| &grant.real), confinement.mode, settings);
        let description = recipe.language.interpreter();
        let interpreter = description.map(|_| interpreters.get(recipe.language, launcher)).transpose()?;
        let needs = interpreter.as_ref().map_or_else(Needs::default, |interpreter| Needs {
            readable: (interpreter.readable.iter().cloned())
                .chain(recipe.packages.as_ref().map(|set| set.folder().to_owned()))
                .collect(),
            support_files: interpreter.wrapper.clone(),
            ..Needs::default()
        });
        let mounts = (!confinement.roots.is_empty()).then(MountTable::open).transpose();
        let mounts = mounts.map_err(|why| Error::unavailable(format!("cannot list the mounts: {why}")))?;
        let sandbox = confiner.start(confinement, needs)?;
        let (commands, why_not_fork) = match description.zip(interpreter) {
            Some((description, interpreter)) => (
                recipe.commands(description, &interpreter, sandbox.support_dir(), settings),
                recipe.why_not_fork(description, &interpreter, settings),
            ),
            None => (recipe.commands_without_wrapper()?, Some("it has no wrapper".into())),
        };
        let caps = Caps {
            memory: limits.memory.max(settings.policy.limits.memory).max(LEAST_CAPS.memory),
            tasks: u64::from(limits.processes).max(LEAST_CAPS.tasks),
            scratch: limits.scratch.max(LEAST_CAPS.scratch),
        };
        Ok(Self {
            cannot_fork: Mutex::new(why_not_fork.map(|why| NoFork { why, until: None })),
            mounts: mounts.filter(|_| sandbox.layers().namespaces).map(Mutex::new),
            calls: AtomicU64::new(u64::from(expected || !commands.preload.is_empty())),
            base: Mutex::default(),
            router: Mutex::default(),
            failed_forks: AtomicU32::new(0),
            wanted_spares: settings.spares,
            broken: AtomicBool::new(false),
            recipe,
            sandbox,
            commands,
            caps,
        })
    }

    pub(super) fn is_sound(&self) -> bool {
        !self.is_broken() && self.sandbox.is_intact()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Ordering::Relaxed)
    }

    /// Has the pool replaced. The calls that run in it go on.
    pub(super) fn mark_broken(&self) {
        self.broken.store(true, Ordering::Relaxed);
    }

    /// Counts a call, and says whether it should get a warm process.
    pub(super) fn count_call(&self) -> bool {
        self.calls.fetch_add(1, Ordering::Relaxed) > 0 && self.wanted_spares > 0
    }

    /// Skips the wait for a second call.
    pub(super) fn expect_calls(&self) {
        self.calls.fetch_max(2, Ordering::Relaxed);
    }

    /// Whether the sandbox would show a call these paths as the host sees them now.
    pub(super) fn can_grant(&self, grants: &[LateGrant]) -> bool {
        self.mounts.as_ref().is_none_or(|mounts| !grants.iter().any(|grant| lock(mounts).is_stale(&grant.real)))
    }

    /// Why its processes are started ahead, unless they are forked.
    pub(super) fn why_not_fork(&self) -> Option<String> {
        lock(&self.cannot_fork).as_ref().map(|reason| reason.why.clone())
    }

    /// For a while, processes are started ahead.
    pub(super) fn stop_forking(&self, why: &str) {
        let reason = NoFork { why: why.into(), until: Some(Instant::now() + FORK_RETRY) };
        if lock(&self.cannot_fork).replace(reason).is_none() {
            tracing::warn!(language = %self.recipe.language, cause = why, "cannot fork, so processes start ahead");
            self.drop_lanes();
        }
    }

    pub(super) fn retry_forking_if_due(&self) {
        let is_due = |reason: &mut NoFork| reason.until.is_some_and(|until| until <= Instant::now());
        if lock(&self.cannot_fork).take_if(is_due).is_some() {
            self.failed_forks.store(0, Ordering::Relaxed);
            self.drop_lanes();
        }
    }

    /// Takes note of whether a forked process answered when it was asked to.
    pub(super) fn note_fork(&self, answered: bool) {
        if answered {
            self.failed_forks.store(0, Ordering::Relaxed);
        } else if self.failed_forks.fetch_add(1, Ordering::Relaxed) + 1 >= MAX_FAILED_FORKS {
            self.stop_forking("its forks do not answer");
        }
    }

    /// The base lane, whose parent may still be loading.
    pub(super) fn base(&self) -> Result<Arc<Lane>, sandbox::Error> {
        let mut base = lock(&self.base);
        match &*base {
            Some(lane) => Ok(lane.clone()),
            None => Ok(base.insert(self.new_lane(Names::default(), Names::default())?).clone()),
        }
    }

    pub(super) fn new_lane(&self, wanted: Names, named: Names) -> Result<Arc<Lane>, sandbox::Error> {
        self.lane_with(wanted.clone(), wanted, named)
    }

    fn lane_with(&self, wanted: Names, asked: Names, named: Names) -> Result<Arc<Lane>, sandbox::Error> {
        let start = || Parent::start(&self.sandbox, &self.commands.parent(&asked), self.caps, LOAD_TIME);
        let parent = self.why_not_fork().is_none().then(start).transpose()?;
        Ok(Lane::new(wanted, asked, named, parent))
    }

    /// The router, once each lane whose parent was given names that it did not load has been replaced.
    pub(super) fn vetted_router(&self) -> MutexGuard<'_, Router> {
        let mut router = lock(&self.router);
        while let Some(old) = router.lanes().iter().find(|lane| lane.names_for_replacement().is_some()).cloned() {
            router.retain(|lane| !Arc::ptr_eq(lane, &old));
            let real = old.names_for_replacement().cloned().unwrap_or_default();
            if let Ok(lane) = self.lane_with(old.wanted.clone(), real, old.named.clone()) {
                router.add(lane);
            }
        }
        router
    }

    pub(super) fn lanes(&self) -> Vec<Arc<Lane>> {
        let base = lock(&self.base).clone();
        base.into_iter().chain(lock(&self.router).lanes().iter().cloned()).collect()
    }

    /// Ends its parents and spares, though calls and reusable processes may keep the sandbox.
    pub(super) fn drop_lanes(&self) {
        *lock(&self.base) = None;
        lock(&self.router).retain(|_| false);
    }

    /// A process for a call that is waiting: forked if the lane has a parent, and else started.
    pub(super) fn spawn_now(&self, lane: Option<&Lane>) -> Result<Worker, sandbox::Error> {
        let parent = lane.and_then(|lane| lane.parent.as_ref());
        let mut worker = Worker::spawn(&self.sandbox, parent, &self.commands)?;
        if parent.is_some() && self.needs_proof() {
            worker.prepare(&self.commands.prepare(&[], false), Readiness::Preparing);
        }
        Ok(worker)
    }

    /// A lock that another thread of the parent held at the fork would hang the child.
    fn needs_proof(&self) -> bool {
        self.recipe.language.interpreter().is_some_and(|interpreter| interpreter.parent.has_threads)
    }

    /// Starts a lane's spares up to the wanted number. A failure is left for the next call to meet and report.
    ///
    /// A rehearsal makes a call quicker but adds to the work, so it is only for a host that `is_idle`.
    pub(super) fn top_up(&self, lane: &Lane, is_idle: bool) {
        let is_idle = is_idle && self.commands.program.is_none();
        let rehearse = |spare: &mut Worker| spare.prepare(&self.commands.prepare(&[], true), Readiness::Preparing);
        let spares = lane.check_spares(|spare| {
            if is_idle && matches!(spare.readiness, Readiness::Unprepared) {
                rehearse(spare);
            }
            spare.tree.prepare_to_measure();
        });
        if self.calls.load(Ordering::Relaxed) < 2 || lane.contents().is_none() || !self.is_sound() {
            return;
        }
        // Without namespaces, a spare can reach every call's folder until its own call comes.
        let is_exposed = !self.recipe.confinement.roots.is_empty() && self.sandbox.layers().landlock_alone();
        let ahead = if is_exposed { &[] } else { lane.ahead() };
        for _ in spares..self.wanted_spares {
            let Ok(mut spare) = Worker::spawn(&self.sandbox, lane.parent.as_ref(), &self.commands) else {
                return;
            };
            if !ahead.is_empty() {
                spare.tree.watch(self.caps);
                spare.tree.limit_time(LOAD_TIME);
                spare.prepare(&self.commands.prepare(ahead, is_idle), Readiness::Importing);
            } else if is_idle || self.needs_proof() {
                spare.prepare(&self.commands.prepare(&[], is_idle), Readiness::Preparing);
            }
            lane.add_spare(spare);
        }
    }
}
