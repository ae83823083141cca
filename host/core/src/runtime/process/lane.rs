//! The spare processes that have one set of modules loaded, and the warm parent that forks them.

use std::collections::{HashSet, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use handler_sandbox::Parent;
use serde::Deserialize;

use super::imports::{Names, VariablesRead};
use super::recipe::CallEnvironment;
use super::worker::{Readiness, Worker};
use crate::lock;

/// After this many spares in a row have died as they imported, calls import for themselves.
const MAX_FAILED_SPARES: u32 = 3;

/// What a lane's processes have loaded by the time they get a call.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Contents {
    /// What the parent holds.
    pub(super) held: HashSet<String>,
    /// What is not safe to share, and so is imported by each spare.
    pub(super) ahead: Vec<String>,
    #[serde(flatten)]
    variables: VariablesRead,
    /// The parent's own memory, which its forks start with.
    #[serde(skip)]
    memory: u64,
}

pub(super) struct Lane {
    /// What it was started for.
    pub(super) wanted: Names,
    /// What its parent was told to load.
    asked: Names,
    /// What the source that asked for it names.
    pub(super) named: Names,
    /// None where processes are started and not forked.
    pub(super) parent: Option<Arc<Parent>>,
    loaded: OnceLock<Result<Contents, Names>>,
    spares: Mutex<VecDeque<Worker>>,
    failed_spares: AtomicU32,
    used: Mutex<Instant>,
}

impl Lane {
    pub(super) fn new(wanted: Names, asked: Names, named: Names, parent: Option<Parent>) -> Arc<Self> {
        let (spares, failed_spares, used) = (Mutex::default(), AtomicU32::new(0), Mutex::new(Instant::now()));
        let parent = parent.map(Arc::new);
        Arc::new(Self { wanted, asked, named, parent, loaded: OnceLock::new(), spares, failed_spares, used })
    }

    /// Gives none while the parent loads, if it failed to, and if it must be replaced.
    pub(super) fn contents(&self) -> Option<&Contents> {
        self.loaded()?.as_ref().ok()
    }

    /// The real modules among the names that the parent was given, if it was given any others.
    ///
    /// A call can report any text, which forks could read in the parent's memory. So such a parent serves no call.
    pub(super) fn names_for_replacement(&self) -> Option<&Names> {
        self.loaded()?.as_ref().err()
    }

    fn loaded(&self) -> Option<&Result<Contents, Names>> {
        if self.loaded.get().is_none() {
            let contents = match &self.parent {
                None => Contents { ahead: self.asked.iter().cloned().collect(), ..Contents::default() },
                Some(parent) => {
                    let reported = serde_json::from_slice(parent.report()?.ok()?).ok()?;
                    Contents { memory: parent.memory().unwrap_or(0), ..reported }
                }
            };
            self.loaded.get_or_init(|| self.vet(contents));
        }
        self.loaded.get()
    }

    fn vet(&self, mut contents: Contents) -> Result<Contents, Names> {
        let is_real = |name: &&String| contents.held.contains(*name) || contents.ahead.contains(name);
        let real: Names = self.asked.iter().filter(is_real).cloned().collect();
        if real != self.asked {
            return Err(real);
        }
        // Importing what the source names brings the rest, and another source's text can show that it needs the same.
        if contents.ahead.iter().any(|name| self.named.mentions(name)) {
            contents.ahead.retain(|name| self.named.mentions(name));
        }
        Ok(contents)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| matches!(parent.report(), Some(Err(_))))
    }

    pub(super) fn is_loading(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.report().is_none())
    }

    /// Whether a further lane for this name would do no better.
    pub(super) fn covers(&self, name: &str) -> bool {
        self.wanted.contains(name) || matches!(self.loaded.get(), Some(Ok(contents)) if contents.held.contains(name))
    }

    /// Whether the parent's modules are as they would be if the call had imported them, and leave it enough memory.
    pub(super) fn suits(&self, call: &CallEnvironment) -> bool {
        let fits = |contents: &Contents| contents.memory <= call.memory / 2;
        self.contents().is_some_and(|contents| fits(contents) && !contents.variables.missed(call.variables()))
    }

    /// What a new spare should import.
    pub(super) fn ahead(&self) -> &[String] {
        let is_worth_it = self.failed_spares.load(Ordering::Relaxed) < MAX_FAILED_SPARES;
        self.contents().filter(|_| is_worth_it).map_or(&[], |contents| &contents.ahead)
    }

    pub(super) fn mark_used(&self) {
        *lock(&self.used) = Instant::now();
    }

    pub(super) fn idle_for(&self) -> Duration {
        lock(&self.used).elapsed()
    }

    /// The oldest spare that fits the call and is not still importing, after the `reserved` oldest.
    pub(super) fn take(&self, call: &CallEnvironment, reserved: usize) -> Option<Worker> {
        let mut spares = lock(&self.spares);
        self.refresh(&mut spares);
        let fits = |spare: &Worker| match &spare.readiness {
            Readiness::Importing => false,
            Readiness::Ready(variables) => !variables.missed(call.variables()),
            Readiness::Unprepared | Readiness::Preparing => true,
        };
        let index = reserved + spares.iter().skip(reserved).position(fits)?;
        spares.remove(index)
    }

    /// Drops the spares that have died, and lets `visit` see the others. Gives their number.
    pub(super) fn check_spares(&self, visit: impl FnMut(&mut Worker)) -> usize {
        let mut spares = lock(&self.spares);
        self.refresh(&mut spares);
        spares.iter_mut().for_each(visit);
        spares.len()
    }

    fn refresh(&self, spares: &mut VecDeque<Worker>) {
        spares.retain_mut(|spare| {
            let was_importing = matches!(spare.readiness, Readiness::Importing);
            let is_alive = spare.is_alive();
            match spare.readiness {
                Readiness::Importing if !is_alive => drop(self.failed_spares.fetch_add(1, Ordering::Relaxed)),
                Readiness::Ready(_) if was_importing => self.failed_spares.store(0, Ordering::Relaxed),
                _ => {}
            }
            is_alive
        });
    }

    pub(super) fn add_spare(&self, spare: Worker) {
        lock(&self.spares).push_back(spare);
    }

    pub(super) fn spare_count(&self) -> usize {
        lock(&self.spares).len()
    }
}
