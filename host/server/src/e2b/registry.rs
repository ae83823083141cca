//! The live sandboxes of every account. A call into one names no account, so there is one table for the server.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use handler_host::session::Sandbox;
use handler_host::{Error, Language};
use tokio::sync::OnceCell;

use super::API;
use super::running::Running;
use super::watch::Watcher;
use crate::calls::Record;
use crate::token::Digest;
use crate::{Sidecar, Token};

/// Dates stay within what RFC 3339 can write.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 86_400);
const MAX_ENDED: usize = 256;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub(crate) struct Registry {
    by_id: Mutex<HashMap<String, Arc<Live>>>,
    started: AtomicU64,
    /// The latest that have ended, oldest first.
    ended: Mutex<VecDeque<Ended>>,
}

struct Ended {
    id: String,
    access_token: Token,
    reason: String,
}

/// What its creator said of a sandbox.
pub(super) struct Origin {
    pub(super) template: String,
    pub(super) metadata: BTreeMap<String, String>,
    /// The digests of its `Idempotency-Key` and of its request.
    pub(super) retry: Option<(Digest, Digest)>,
}

pub(super) struct Live {
    pub(super) sandbox: Sandbox,
    pub(super) origin: Origin,
    /// Counts up in the order of creation.
    pub(super) number: u64,
    pub(super) started: SystemTime,
    /// Opens files, commands and code.
    pub(super) access_token: Token,
    /// Opens contexts, for which the SDKs send nothing else.
    pub(super) traffic_token: Token,
    pub(super) commands: Mutex<Vec<Arc<Running>>>,
    pub(super) watchers: Mutex<HashMap<String, Arc<Watcher>>>,
    pub(super) sees_system_profile: OnceCell<bool>,
    ends: Mutex<SystemTime>,
    owner: Arc<Sidecar>,
}

impl Live {
    /// Its account, as it is after any reload.
    pub(super) fn owner(&self) -> Arc<Sidecar> {
        self.owner.current()
    }

    pub(super) fn record(&self, language: Language) -> Record {
        self.owner().record_in(API, self.sandbox.id(), language)
    }

    pub(super) fn ends(&self) -> SystemTime {
        *lock(&self.ends)
    }

    pub(super) fn set_timeout(&self, timeout: Duration, may_shorten: bool) {
        let (mut ends, new) = (lock(&self.ends), SystemTime::now() + timeout.min(LONGEST));
        if may_shorten || new > *ends {
            *ends = new;
            self.sandbox.set_lifetime(timeout);
        }
    }

    fn is_open(&self) -> bool {
        self.sandbox.ending().is_none() && !self.owner.revoked.is_cancelled()
    }

    pub(super) fn belongs_to(&self, caller: &Sidecar) -> bool {
        self.owner.host.tenant() == caller.host.tenant()
    }
}

impl Registry {
    /// Keeps a sandbox until it ends. A drain ends it, and so does the revoking of its owner's token.
    pub(super) fn add(
        &self,
        owner: &Arc<Sidecar>,
        sandbox: Sandbox,
        origin: Origin,
        timeout: Duration,
    ) -> Result<Arc<Live>, Error> {
        let started = SystemTime::now();
        let live = Arc::new(Live {
            sandbox,
            origin,
            number: self.started.fetch_add(1, Ordering::Relaxed),
            started,
            access_token: Token::generate()?,
            traffic_token: Token::generate()?,
            commands: Mutex::default(),
            watchers: Mutex::default(),
            sees_system_profile: OnceCell::new(),
            ends: Mutex::new(started),
            owner: owner.clone(),
        });
        live.set_timeout(timeout, true);
        lock(&self.by_id).insert(live.sandbox.id().into(), live.clone());
        let (sandbox, tenant, template) = (live.sandbox.id(), owner.host.tenant(), &live.origin.template);
        tracing::info!(sandbox, api = API, tenant, template, "sandbox started");
        owner.metrics.sandboxes.inc();
        owner.tasks.spawn(look_after(live.clone()));
        Ok(live)
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<Live>> {
        lock(&self.by_id).get(id).filter(|live| live.is_open()).cloned()
    }

    /// Why a sandbox has ended, for whoever has its token.
    pub(super) fn ending(&self, id: &str, token: &[u8]) -> Option<String> {
        if let Some(live) = lock(&self.by_id).get(id) {
            return live.sandbox.ending().filter(|_| live.access_token.matches(token)).map(str::to_owned);
        }
        lock(&self.ended).iter().find(|it| it.id == id && it.access_token.matches(token)).map(|it| it.reason.clone())
    }

    fn remove(&self, live: &Live, reason: Option<&str>) {
        let (id, reason) = (live.sandbox.id(), reason.unwrap_or_default().to_owned());
        let (mut by_id, mut ended) = (lock(&self.by_id), lock(&self.ended));
        if ended.len() >= MAX_ENDED {
            ended.pop_front();
        }
        ended.push_back(Ended { id: id.into(), access_token: live.access_token.clone(), reason });
        by_id.remove(id);
    }

    pub(super) fn all(&self) -> Vec<Arc<Live>> {
        lock(&self.by_id).values().filter(|live| live.is_open()).cloned().collect()
    }
}

async fn look_after(live: Arc<Live>) {
    let Live { sandbox, owner, .. } = &*live;
    let ours = tokio::select! {
        biased;
        () = sandbox.ended() => None,
        () = owner.revoked.cancelled() => Some("its owner's token was revoked"),
        () = owner.draining.cancelled() => Some("the server stopped"),
    };
    sandbox.kill().await;
    let (tenant, reason) = (owner.host.tenant(), ours.or(sandbox.ending()));
    owner.sandboxes.remove(&live, reason);
    owner.metrics.sandboxes.dec();
    let wall_ms = live.started.elapsed().unwrap_or_default().as_millis() as u64;
    tracing::info!(sandbox = sandbox.id(), api = API, tenant, reason, wall_ms, "sandbox ended");
}
