//! A host's pools and reusable processes: bounded in number, and expired when idle by a thread of their own.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use super::confine::Confiner;
use super::interpreter::Interpreters;
use super::pool::{Pool, Recipe};
use super::worker::Worker;
use crate::builder::Settings;
use crate::job::Job;
use crate::{Error, Load, Policy, lock};

const MAX_POOLS: usize = 8;

struct Entry {
    recipe: Recipe,
    pool: Arc<OnceCell<Arc<Pool>>>,
    used: Instant,
}

/// A process that has served a call with a `reuse` key, and what a further call must share with that one.
struct Reusable {
    worker: Worker,
    pool: Arc<Pool>,
    key: String,
    source: bytes::Bytes,
    path: Option<std::path::PathBuf>,
    policy: Arc<Policy>,
    functions: Vec<String>,
    used: Instant,
}

/// Work that would otherwise delay an outcome: dropping a spent process, and starting the next.
struct Chore(Arc<Pool>, Option<Worker>);

pub(super) struct Pools {
    pub(super) confiner: Confiner,
    pub(super) interpreters: Interpreters,
    /// Both lists have the least recently used first.
    entries: Mutex<Vec<Entry>>,
    reusable: Mutex<Vec<Reusable>>,
    upkeep: OnceLock<mpsc::Sender<Chore>>,
}

impl Pools {
    pub(super) fn new(settings: Arc<Settings>) -> Arc<Self> {
        Arc::new(Self {
            confiner: Confiner::new(settings),
            interpreters: Interpreters::default(),
            entries: Mutex::default(),
            reusable: Mutex::default(),
            upkeep: OnceLock::new(),
        })
    }

    /// The pool for a recipe. Calls that come while it starts share it.
    pub(super) async fn get(self: &Arc<Self>, recipe: &Recipe, policy: &Policy) -> Result<Arc<Pool>, Error> {
        let cell = {
            let mut entries = lock(&self.entries);
            let found = entries.iter().position(|entry| entry.recipe == *recipe).map(|index| entries.remove(index));
            let sound = found.filter(|entry| entry.pool.get().is_none_or(|pool| pool.is_sound()));
            let entry =
                sound.unwrap_or_else(|| Entry { recipe: recipe.clone(), pool: Arc::default(), used: Instant::now() });
            if entries.len() >= MAX_POOLS {
                entries.remove(0);
            }
            let cell = entry.pool.clone();
            entries.push(Entry { used: Instant::now(), ..entry });
            cell
        };
        let start = || async {
            let (pools, recipe) = (self.clone(), recipe.clone());
            let expected = policy.grants == self.confiner.settings.policy.grants;
            self.upkeep();
            super::blocking(move || Pool::start(recipe, expected, &pools.confiner, &pools.interpreters).map(Arc::new))
                .await
        };
        cell.get_or_try_init(start).await.cloned()
    }

    /// An idle process that this call may share.
    pub(super) fn take_reusable(&self, pool: &Arc<Pool>, job: &Job) -> Option<Worker> {
        let (request, key) = (&job.request, job.request.reuse.as_ref()?);
        let matches = |idle: &Reusable| {
            Arc::ptr_eq(&idle.pool, pool)
                && (&idle.key, &idle.path, &idle.functions) == (key, &request.path, &request.functions)
                && idle.source == request.source
                && idle.policy == job.policy
        };
        let mut reusable = lock(&self.reusable);
        loop {
            let index = reusable.iter().rposition(matches)?;
            let mut worker = reusable.remove(index).worker;
            if worker.is_alive() {
                return Some(worker);
            }
        }
    }

    pub(super) fn keep_reusable(&self, worker: Worker, pool: Arc<Pool>, key: String, job: &Job) {
        let mut reusable = lock(&self.reusable);
        if reusable.len() >= self.confiner.settings.concurrency {
            reusable.remove(0);
        }
        let (source, path, functions) =
            (job.request.source.clone(), job.request.path.clone(), job.request.functions.clone());
        reusable.push(Reusable {
            worker,
            pool,
            key,
            source,
            path,
            policy: job.policy.clone(),
            functions,
            used: Instant::now(),
        });
    }

    /// Drops a spent process, if there is one, and tops up its pool, both in the background.
    pub(super) fn tend(self: &Arc<Self>, pool: Arc<Pool>, spent: Option<Worker>) {
        if self.confiner.settings.spares > 0 {
            let _ = self.upkeep().send(Chore(pool, spent));
        }
    }

    fn upkeep(self: &Arc<Self>) -> &mpsc::Sender<Chore> {
        self.upkeep.get_or_init(|| {
            let (chores, inbox) = mpsc::channel();
            let (pools, idle) = (Arc::downgrade(self), self.confiner.settings.idle_timeout);
            // Without the thread, a chore is dropped where it is sent: calls still work, only colder.
            let _ =
                std::thread::Builder::new().name("handler-upkeep".into()).spawn(move || keep_up(&pools, &inbox, idle));
            chores
        })
    }

    fn expire(&self, idle: Duration) {
        lock(&self.reusable).retain(|reusable| reusable.used.elapsed() < idle && reusable.pool.is_sound());
        lock(&self.entries).retain(|entry| entry.used.elapsed() < idle);
    }

    pub(super) fn count(&self, load: &mut Load) {
        for pool in lock(&self.entries).iter().filter_map(|entry| entry.pool.get()) {
            load.pools += 1;
            load.spare_processes += pool.spare_count();
        }
        load.reusable_processes = lock(&self.reusable).len();
    }

    pub(super) async fn close(&self) {
        self.expire(Duration::ZERO);
        self.confiner.close().await;
    }
}

/// Returns when the pools are dropped.
fn keep_up(pools: &Weak<Pools>, inbox: &mpsc::Receiver<Chore>, idle: Duration) {
    let period = (idle / 4).clamp(Duration::from_millis(10), Duration::from_secs(10));
    let mut swept = Instant::now();
    loop {
        match inbox.recv_timeout(period) {
            Ok(Chore(pool, spent)) => {
                drop(spent);
                pool.top_up();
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
