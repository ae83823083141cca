//! The submitted runs that this server has yet to bring to a stored end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::record::{End, Key};

#[derive(Default)]
pub(super) struct LiveRuns(Mutex<HashMap<Key, Arc<Live>>>);

pub(super) struct Live {
    pub(super) phase: watch::Sender<Phase>,
    /// Its caller has cancelled it.
    pub(super) cancel: CancellationToken,
}

#[derive(Clone)]
pub(super) enum Phase {
    /// It is being submitted, and may yet be refused.
    Offered,
    Stored,
    /// The store has it as running, so no later server will start it.
    Started,
    /// It ran, and the store could not take its end yet.
    Unwritten(End),
    /// It ended without starting, and the store could not take that yet. A restart would start it, so it is not done.
    StillQueued,
    /// The store has all that there is to know.
    Released,
}

/// The sole right to a run's id. Dropping it wakes those who wait for the run.
pub(super) struct Claim {
    runs: Arc<LiveRuns>,
    pub(super) key: Key,
    pub(super) live: Arc<Live>,
}

impl LiveRuns {
    pub(super) fn get(&self, key: &Key) -> Option<Arc<Live>> {
        self.all().get(key).cloned()
    }

    /// Fails with the run that has this id.
    pub(super) fn claim(self: &Arc<Self>, key: &Key) -> Result<Claim, Arc<Live>> {
        match self.all().entry(key.clone()) {
            Entry::Occupied(other) => Err(other.get().clone()),
            Entry::Vacant(place) => {
                let live = Live { phase: watch::Sender::new(Phase::Offered), cancel: CancellationToken::new() };
                Ok(Claim { runs: self.clone(), key: key.clone(), live: place.insert(Arc::new(live)).clone() })
            }
        }
    }

    fn all(&self) -> MutexGuard<'_, HashMap<Key, Arc<Live>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Live {
    pub(super) fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    pub(super) async fn wait_for(&self, wanted: impl Fn(&Phase) -> bool) -> Phase {
        self.phase.subscribe().wait_for(wanted).await.map_or(Phase::Released, |phase| phase.clone())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.runs.all().remove(&self.key);
        self.live.phase.send_replace(Phase::Released);
    }
}
