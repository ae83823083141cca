//! Runs that outlive their connection, and the history of what ran.

mod body;
mod drive;
mod live;
mod record;
mod resume;
pub(crate) mod routes;
mod store;
mod submit;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use handler_host::{Error, ErrorKind, Language};

use self::live::LiveRuns;
use self::record::{Key, Record, now};
use self::store::Store;
pub(crate) use self::submit::{Refusal, submit_event};
use crate::Sidecar;

/// What the history keeps, and for how long.
#[derive(Debug, Clone, Copy)]
pub struct History {
    /// Whether calls that were not submitted are recorded too.
    pub record_calls: bool,
    /// How long a record is kept after its run has ended.
    pub max_age: Duration,
    /// How much the records and outcomes of ended runs may add up to, in bytes.
    pub max_size: u64,
}

impl Default for History {
    fn default() -> Self {
        Self { record_calls: false, max_age: Duration::from_secs(7 * 86_400), max_size: 1 << 30 }
    }
}

type FindSidecar = Box<dyn Fn(Option<&str>) -> Option<Arc<Sidecar>> + Send + Sync>;

/// The submitted runs and the history of a server, for all of its tenants.
pub struct Runs {
    /// The store, or why there is none.
    store: Result<Store, Error>,
    history: History,
    live: Arc<LiveRuns>,
    find_sidecar: OnceLock<FindSidecar>,
}

/// What the history keeps of a call that was not submitted.
pub(crate) struct EndedCall<'a> {
    pub(crate) tenant: Option<&'a str>,
    pub(crate) api: &'static str,
    pub(crate) id: &'a str,
    pub(crate) handler: Option<&'a str>,
    pub(crate) language: Language,
    pub(crate) labels: &'a BTreeMap<String, String>,
    /// None for success, and `cancelled` if its client hung up.
    pub(crate) error_kind: Option<ErrorKind>,
    pub(crate) elapsed: Duration,
    pub(crate) queue_ms: Option<f64>,
}

impl Runs {
    /// Opens the store in a data folder. If that fails, submitted runs are refused with the reason.
    pub fn open(folder: Option<&Path>, history: History) -> Arc<Self> {
        let folder = folder
            .ok_or_else(|| store::unopened("there is no data folder, as HOME is not set").with_hint(store::OWN_FOLDER));
        let store = folder.and_then(|folder| Store::open(folder, history));
        if let Err(error) = &store {
            tracing::warn!(cause = error.message, "submitted runs will be refused");
        }
        Self::new(store, history)
    }

    /// For a private host that was given no data folder. It touches no file.
    pub fn without_store() -> Arc<Self> {
        let error = store::unopened("a private host has one only if it is started with --data");
        Self::new(Err(error.with_hint("give it a data folder, or use a shared server")), History::default())
    }

    fn new(store: Result<Store, Error>, history: History) -> Arc<Self> {
        Arc::new(Self { store, history, live: Arc::default(), find_sidecar: OnceLock::new() })
    }

    pub(crate) fn has_store(&self) -> bool {
        self.store.is_ok()
    }

    fn store(&self) -> Result<&Store, Error> {
        self.store.as_ref().map_err(Error::clone)
    }

    /// The current sidecar of a tenant, or of the operator.
    fn sidecar(&self, tenant: Option<&str>) -> Option<Arc<Sidecar>> {
        self.find_sidecar.get().and_then(|find| find(tenant))
    }

    /// Adds a call to the history, if the settings ask for that. It does not wait for the disk.
    pub(crate) fn record_call(&self, call: EndedCall) {
        /// A call that was refused for its labels may have any amount of them.
        const MAX_LABEL_BYTES: usize = 64 << 10;
        let (true, Ok(store)) = (self.history.record_calls, &self.store) else { return };
        let key = Key::new(call.tenant, call.id);
        // A submitted run has a record of its own.
        if self.live.get(&key).is_some() {
            return;
        }
        let label_bytes: usize = call.labels.iter().map(|(name, value)| name.len() + value.len() + 1).sum();
        let ended = now();
        let created = ended.saturating_sub(call.elapsed.as_micros() as i64);
        store.add_later(Record {
            key,
            submitted: false,
            api: call.api.into(),
            handler: call.handler.map(str::to_owned),
            language: call.language.as_str().into(),
            labels: if label_bytes <= MAX_LABEL_BYTES { call.labels.clone() } else { BTreeMap::new() },
            created,
            started: call.queue_ms.map(|waited| ended.min(created + (waited * 1000.0) as i64)),
            ended: Some(ended),
            error_kind: call.error_kind.map(|kind| kind.as_str().into()),
            ..Record::default()
        });
    }

    /// Waits until all that was handed to the store is written.
    pub(crate) async fn flush(&self) {
        if let Ok(store) = &self.store {
            store.flush().await;
        }
    }
}
