//! Third-party packages: which a call wants, and the cached set that holds them.

mod allowed;
mod build;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod hints;
mod install;
pub(crate) mod local;
mod manifests;
mod metadata;
mod store;
mod wanted;
mod wasi;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub(crate) use self::hints::for_missing_module;
use self::install::Install;
pub(crate) use self::manifests::Manifests;
pub(crate) use self::metadata::declared_options;
pub use self::store::PackageSet;
use self::store::Store;
pub(crate) use self::store::{Set, check_private};
pub(crate) use self::wanted::Wanted;
pub(crate) use self::wasi::Preparer;
use crate::language::PackageRules;
use crate::launch::Launcher;
use crate::{Error, Language, Remedy, Runtime, lock};

const INSTALLS_AT_ONCE: usize = 4;

/// A set as the cache knows it.
#[derive(Clone)]
struct Order {
    rules: &'static PackageRules,
    wanted: Wanted,
    target: String,
    key: String,
    store: Store,
}

impl Order {
    fn cache_error(&self, why: &io::Error) -> Error {
        cache_error(&self.store, why)
    }
}

/// `identity` is all about the interpreter that decides which files fit.
fn key(wanted: &Wanted, identity: &str, build: bool) -> String {
    let mut content = format!("{}\n{}\n{identity}\n{}", store::FORMAT, std::env::consts::ARCH, wanted.list());
    // A set that has neither keeps the key that it has always had.
    content.extend(wanted.lock().map(|lock| format!("\nlock {}", lock.digest)));
    content.extend(build.then_some("\nbuild"));
    crate::hex(&Sha256::digest(content)[..store::KEY_LENGTH / 2])
}

fn cache_error(store: &Store, why: &io::Error) -> Error {
    Error::unavailable(format!("cannot use the cache {}: {why}", store.0.display()))
        .with_remedies([Remedy::Set { key: "cache_dir", to: "a folder that only the host's user can write to" }])
        .caused_by(why)
}

/// An install that calls wait for. It is killed when the last of them leaves.
struct Pending {
    result: watch::Receiver<Option<Result<Arc<Set>, Error>>>,
    _abandon: DropGuard,
}

/// One host's share of the cache.
pub(crate) struct Packages {
    launcher: Arc<Launcher>,
    preparer: Arc<dyn Preparer>,
    /// Both by key.
    open: Mutex<HashMap<String, Weak<Set>>>,
    pending: Mutex<HashMap<String, Weak<Pending>>>,
    turns: Semaphore,
    installs: TaskTracker,
    closing: CancellationToken,
}

impl Packages {
    pub(crate) fn new(launcher: Arc<Launcher>, preparer: Arc<dyn Preparer>) -> Arc<Self> {
        Arc::new(Self {
            launcher,
            preparer,
            open: Mutex::default(),
            pending: Mutex::default(),
            turns: Semaphore::new(INSTALLS_AT_ONCE),
            installs: TaskTracker::new(),
            closing: CancellationToken::new(),
        })
    }

    /// Calls share one value for a set, by which they find its warm processes.
    fn find(&self, order: &Order) -> Result<Option<Arc<Set>>, Error> {
        let mut open = lock(&self.open);
        if let Some(set) = open.get(&order.key).and_then(Weak::upgrade).filter(|set| set.exists()) {
            return Ok(Some(set));
        }
        let set = order.store.open(&order.key, order.rules).map_err(|why| order.cache_error(&why))?.map(Arc::new);
        open.retain(|_, set| set.strong_count() > 0);
        open.extend(set.as_ref().map(|set| (order.key.clone(), Arc::downgrade(set))));
        Ok(set)
    }

    fn join_or_start(self: &Arc<Self>, order: Order) -> Arc<Pending> {
        let mut pending = lock(&self.pending);
        pending.retain(|_, install| install.upgrade().is_some_and(|install| install.result.borrow().is_none()));
        if let Some(install) = pending.get(&order.key).and_then(Weak::upgrade) {
            return install;
        }
        let (abandoned, (done, result)) = (self.closing.child_token(), watch::channel(None));
        let shared = Arc::new(Pending { result, _abandon: abandoned.clone().drop_guard() });
        pending.insert(order.key.clone(), Arc::downgrade(&shared));
        let install = Install { packages: self.clone(), order, abandoned };
        self.installs.spawn(async move { done.send(Some(install.run().await)).is_ok() });
        shared
    }

    pub(crate) fn is_installing(&self) -> bool {
        !self.installs.is_empty()
    }

    /// Kills the installs, and waits until they have cleaned up.
    pub(crate) async fn close(&self) {
        self.closing.cancel();
        self.installs.close();
        self.installs.wait().await;
    }

    /// The sets in the cache, most recently used first. It blocks.
    pub(crate) fn list(&self) -> Result<Vec<PackageSet>, Error> {
        let store = self.store()?;
        store.list().map_err(|why| cache_error(&store, &why))
    }

    /// Removes the sets that nothing has used for this long, and gives them. It blocks.
    pub(crate) fn prune(&self, unused_for: Duration) -> Result<Vec<PackageSet>, Error> {
        let store = self.store()?;
        store.prune(unused_for).map_err(|why| cache_error(&store, &why))
    }

    /// The set that holds what is wanted, installed if need be.
    ///
    /// A program needs [`Set::folder`] among its readable paths, and [`Set::search_path`] in its environment.
    pub(crate) async fn provide(self: &Arc<Self>, wanted: Wanted) -> Result<Arc<Set>, Error> {
        let rules = &wanted.language.require_interpreter()?.packages;
        let (target, identity) = self.target(wanted.language, rules, wanted.runtime).await?;
        let order = Order { rules, target, key: key(&wanted, &identity, wanted.build), wanted, store: self.store()? };
        if let Some(set) = self.find(&order)? {
            return Ok(set);
        }
        if !order.wanted.may_install {
            // The operator may have installed it ahead, with or without builds.
            let other = Order { key: key(&order.wanted, &identity, !order.wanted.build), ..order };
            return self.find(&other)?.ok_or_else(|| other.wanted.refusal(Remedy::InstallAhead));
        }
        self.launcher.settings.check_execution()?;
        let pending = self.join_or_start(order);
        let result = pending.result.clone().wait_for(Option::is_some).await.ok().and_then(|result| result.clone());
        result.unwrap_or_else(|| Err(Error::internal("the install's task failed")))
    }

    /// As [`Self::provide`], but it installs nothing.
    pub(crate) async fn cached(self: &Arc<Self>, wanted: Wanted) -> Option<Arc<Set>> {
        self.provide(Wanted { may_install: false, ..wanted }).await.ok()
    }

    /// What a set is installed for: in words, and as all that decides which files fit.
    async fn target(
        &self,
        language: Language,
        rules: &PackageRules,
        runtime: Runtime,
    ) -> Result<(String, String), Error> {
        if runtime == Runtime::Wasi {
            return Ok((rules.wasi_target.into(), rules.wasi_target.into()));
        }
        let interpreter = self.launcher.interpreter(language).await?;
        let target = interpreter.version.split('.').take(rules.version_parts).collect::<Vec<_>>().join(".");
        Ok((target.clone(), format!("{target} {}", interpreter.abi)))
    }

    fn store(&self) -> Result<Store, Error> {
        let cache = self.launcher.settings.places.cache.as_ref().ok_or_else(|| {
            Error::unavailable("packages need a cache folder, and HOME is not set")
                .with_remedies([Remedy::Set { key: "cache_dir", to: "a folder" }])
        })?;
        if cache.to_str().is_none_or(|name| name.contains(':')) {
            let why = format!("{} cannot be on a search path, which takes only UTF-8 without `:`", cache.display());
            return Err(Error::unavailable(why).with_remedies([Remedy::Set { key: "cache_dir", to: "another folder" }]));
        }
        Ok(Store(cache.join("packages")))
    }
}
