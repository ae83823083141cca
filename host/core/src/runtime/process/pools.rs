//! A host's pools and reusable processes: bounded in number, and expired when idle by a thread of their own.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use super::lane::Lane;
use super::pool::Pool;
use super::recipe::Recipe;
use super::router::Wish;
use super::worker::Worker;
use crate::launch::Launcher;
use crate::policy::granted::Granted;
use crate::request::modules::Modules;
use crate::runtime::job::Job;
use crate::runtime::watch::Snapshot;
use crate::{Error, Load, Policy, Style, lock};

const MAX_POOLS: usize = 8;
/// Loading a parent takes a core, so only a few load at once, and at the bound one is replaced only now and then.
const MAX_LOADING: usize = 2;
const REPLACE_INTERVAL: Duration = Duration::from_secs(1);
/// A lane that has had a call within this time is merged into its successor, or else is not replaced.
const IN_USE: Duration = Duration::from_secs(10);

struct Entry {
    recipe: Recipe,
    pool: Arc<OnceCell<Arc<Pool>>>,
    used: Instant,
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.get() {
            pool.mark_broken();
            pool.drop_lanes();
        }
    }
}

/// A process that has served a call with a `reuse` key.
struct Reusable {
    worker: Worker,
    pool: Arc<Pool>,
    loaded: Loaded,
    used: Instant,
}

/// What a further call must share with the one that a process has served.
#[derive(PartialEq)]
struct Loaded {
    tenant: Option<Arc<str>>,
    key: String,
    path: Option<std::path::PathBuf>,
    functions: Vec<String>,
    options: (Option<Style>, Option<String>, Option<bool>),
    snapshot: Option<Arc<Snapshot>>,
    source: bytes::Bytes,
    modules: Modules,
    policy: Arc<Policy>,
    granted: Granted,
}

impl Loaded {
    fn by(job: &Job) -> Option<Self> {
        let request = &job.request;
        Some(Self {
            key: request.reuse.clone()?,
            tenant: job.tenant.clone(),
            path: request.path.clone(),
            functions: request.functions.clone(),
            options: (request.style, request.entry.clone(), request.typed),
            snapshot: job.snapshot.clone(),
            source: job.code().clone(),
            modules: request.modules.clone(),
            policy: job.policy.clone(),
            granted: job.granted.clone(),
        })
    }
}

/// Work that would otherwise delay an outcome: dropping a spent process, and starting the next.
struct Chore {
    pool: Arc<Pool>,
    lane: Option<Arc<Lane>>,
    spent: Option<Worker>,
}

/// Counts a call among those that run, until it is dropped.
pub(super) struct Running<'a>(&'a AtomicUsize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) struct Pools {
    pub(super) launcher: Arc<Launcher>,
    /// Both lists have the least recently used first.
    entries: Mutex<Vec<Entry>>,
    reusable: Mutex<Vec<Reusable>>,
    upkeep: OnceLock<mpsc::Sender<Chore>>,
    running: AtomicUsize,
    /// When a lane last took another's place.
    replaced: Mutex<Option<Instant>>,
}

impl Pools {
    pub(super) fn new(launcher: Arc<Launcher>) -> Arc<Self> {
        Arc::new(Self {
            launcher,
            entries: Mutex::default(),
            reusable: Mutex::default(),
            upkeep: OnceLock::new(),
            running: AtomicUsize::new(0),
            replaced: Mutex::default(),
        })
    }

    /// The pool for a recipe. Calls that come while it starts share it. `expected` says that more will follow.
    pub(super) async fn get(
        self: &Arc<Self>,
        recipe: &Recipe,
        policy: &Policy,
        expected: bool,
    ) -> Result<Arc<Pool>, Error> {
        let cell = {
            let mut entries = lock(&self.entries);
            let found = entries.iter().position(|entry| entry.recipe == *recipe).map(|index| entries.remove(index));
            let sound = found.filter(|entry| entry.pool.get().is_none_or(|pool| pool.is_sound()));
            let mut entry =
                sound.unwrap_or_else(|| Entry { recipe: recipe.clone(), pool: Arc::default(), used: Instant::now() });
            if entries.len() >= MAX_POOLS {
                entries.remove(0);
            }
            let cell = entry.pool.clone();
            entry.used = Instant::now();
            entries.push(entry);
            cell
        };
        let start = || async {
            self.drop_stranded();
            let (pools, recipe, limits) = (self.clone(), recipe.clone(), policy.limits);
            let expected = expected || policy.grants == self.launcher.settings.policy.grants;
            self.upkeep();
            crate::blocking(move || Pool::start(recipe, &limits, expected, &pools.launcher).map(Arc::new)).await
        };
        if let Some(pool) = cell.get() {
            return Ok(pool.clone());
        }
        self.launcher
            .unless_probe_hangs(recipe.language, policy.limits.timeout, cell.get_or_try_init(start))
            .await
            .cloned()
    }

    /// No call can reach the reusable processes of a pool that has been replaced, and they would keep its sandbox alive.
    fn drop_stranded(&self) {
        lock(&self.reusable).retain(|reusable| !reusable.pool.is_broken());
    }

    /// An idle process that this call may share.
    pub(super) fn take_reusable(&self, pool: &Arc<Pool>, job: &Job) -> Option<Worker> {
        let wanted = Loaded::by(job)?;
        let matches = |idle: &Reusable| Arc::ptr_eq(&idle.pool, pool) && idle.loaded == wanted;
        let mut reusable = lock(&self.reusable);
        loop {
            let index = reusable.iter().rposition(matches)?;
            let mut worker = reusable.remove(index).worker;
            if worker.is_alive() {
                return Some(worker);
            }
        }
    }

    pub(super) fn keep_reusable(&self, mut worker: Worker, pool: Arc<Pool>, job: &Job) {
        let Some(loaded) = Loaded::by(job) else { return };
        if !std::mem::replace(&mut worker.state.throttled, true) {
            worker.tree.throttle_when_idle();
        }
        let mut reusable = lock(&self.reusable);
        if pool.is_broken() {
            return;
        }
        if reusable.len() >= self.launcher.settings.concurrency {
            reusable.remove(0);
        }
        reusable.push(Reusable { worker, pool, loaded, used: Instant::now() });
    }

    pub(super) fn count_running(&self) -> Running<'_> {
        self.running.fetch_add(1, Ordering::Relaxed);
        Running(&self.running)
    }

    /// Drops a spent process and tops up a lane, both in the background.
    pub(super) fn replenish(self: &Arc<Self>, pool: &Arc<Pool>, lane: Option<Arc<Lane>>, spent: Option<Worker>) {
        if self.launcher.settings.spares > 0 && (lane.is_some() || spent.is_some()) {
            let _ = self.upkeep().send(Chore { pool: pool.clone(), lane, spent });
        }
    }

    fn pools(&self) -> Vec<Arc<Pool>> {
        lock(&self.entries).iter().filter_map(|entry| entry.pool.get().cloned()).collect()
    }

    /// Starts a lane in the background, if the host's bound leaves room for it or another can make way.
    pub(super) fn add_lane(&self, pool: &Arc<Pool>, Wish { mut wanted, named, is_pressing }: Wish) {
        let mut replaced = lock(&self.replaced);
        let mut lanes = Vec::new();
        for owner in self.pools() {
            lanes.extend(lock(&owner.router).lanes().iter().map(|lane| (owner.clone(), lane.clone())));
        }
        let is_there = lanes.iter().any(|(owner, lane)| Arc::ptr_eq(owner, pool) && lane.wanted == wanted);
        if is_there || !pool.is_sound() || lanes.iter().filter(|(_, lane)| lane.is_loading()).count() >= MAX_LOADING {
            return;
        }
        if lanes.len() >= self.launcher.settings.max_warm_parents {
            if !is_pressing || replaced.is_some_and(|at| at.elapsed() < REPLACE_INTERVAL) {
                return;
            }
            // Merging gives fewer and larger parents, where replacing would go round in circles.
            let can_merge = |owner: &Arc<Pool>, lane: &Lane| {
                Arc::ptr_eq(owner, pool) && lane.contents().is_some_and(|contents| contents.ahead.is_empty())
            };
            let can_go = lanes.iter().filter(|(owner, lane)| lane.idle_for() >= IN_USE || can_merge(owner, lane));
            let Some((owner, old)) = can_go.max_by_key(|(_, lane)| lane.idle_for()) else { return };
            if old.idle_for() < IN_USE {
                wanted = wanted.iter().chain(old.wanted.iter()).cloned().collect();
            }
            lock(&owner.router).retain(|lane| !Arc::ptr_eq(lane, old));
            *replaced = Some(Instant::now());
        }
        if let Ok(lane) = pool.new_lane(wanted, named) {
            lock(&pool.router).add(lane);
        }
    }

    fn upkeep(self: &Arc<Self>) -> &mpsc::Sender<Chore> {
        self.upkeep.get_or_init(|| {
            let (chores, inbox) = mpsc::channel();
            let (pools, idle) = (Arc::downgrade(self), self.launcher.settings.idle_timeout);
            // Without the thread, a chore is dropped where it is sent: calls still work, only colder.
            let _ =
                std::thread::Builder::new().name("handler-upkeep".into()).spawn(move || keep_up(&pools, &inbox, idle));
            chores
        })
    }

    fn expire(&self, idle: Duration) {
        lock(&self.entries).retain(|entry| entry.used.elapsed() < idle);
        lock(&self.reusable).retain(|reusable| reusable.used.elapsed() < idle && reusable.pool.is_sound());
        for pool in self.pools() {
            pool.retry_forking_if_due();
            if pool.vetted_router().lanes().iter().any(|lane| lane.idle_for() >= idle) {
                lock(&pool.router).retain(|lane| lane.idle_for() < idle);
            }
            // What has loaded since the last call is still under its time limit, until this finds it ready.
            for lane in pool.lanes().iter().filter(|lane| lane.contents().is_some()) {
                lane.check_spares(|_| {});
            }
        }
    }

    pub(super) fn count(&self, load: &mut Load) {
        for pool in self.pools() {
            load.pools += 1;
            for lane in pool.lanes() {
                load.warm_parents += usize::from(lane.parent.is_some());
                load.spare_processes += lane.spare_count();
            }
        }
        load.reusable_processes = lock(&self.reusable).len();
    }

    pub(super) fn close(&self) {
        self.expire(Duration::ZERO);
    }
}

/// Returns when the pools are dropped.
fn keep_up(pools: &Weak<Pools>, inbox: &mpsc::Receiver<Chore>, idle: Duration) {
    let period = (idle / 4).clamp(Duration::from_millis(10), Duration::from_secs(10));
    let mut swept = Instant::now();
    loop {
        match inbox.recv_timeout(period) {
            Ok(Chore { pool, lane, spent }) => {
                drop(spent);
                if let (Some(lane), Some(pools)) = (lane, pools.upgrade()) {
                    pool.top_up(&lane, pools.running.load(Ordering::Relaxed) == 0);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if let Some(pools) = pools.upgrade().filter(|_| swept.elapsed() >= period) {
            pools.expire(idle);
            swept = Instant::now();
        }
    }
}
