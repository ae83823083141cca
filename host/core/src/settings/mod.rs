//! What a host was built with, which all of its parts share.

pub(crate) mod proxy;

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use self::proxy::Proxy;
use crate::lock;
use crate::request::functions::Functions;
use crate::{Error, Grants, Language, NetGrant, Places, Policy, Remedy};

/// A slow step that is no part of any call's time, such as assembling an engine.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub message: String,
    /// Whether the work has ended, well or badly.
    pub done: bool,
}

pub(crate) type Resolver = Arc<dyn Fn(&str) -> Vec<IpAddr> + Send + Sync>;
pub(crate) type ProgressListener = Arc<dyn Fn(&Progress) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) policy: Arc<Policy>,
    pub(crate) concurrency: usize,
    pub(crate) queue: usize,
    pub(crate) spares: usize,
    pub(crate) max_warm_parents: usize,
    pub(crate) fork_node: bool,
    pub(crate) grantable: Grants,
    pub(crate) idle_timeout: Duration,
    pub(crate) preload: Vec<String>,
    pub(crate) base_packages: Vec<(Language, String)>,
    pub(crate) install_timeout: Duration,
    /// The hosts that packages' builds may reach.
    pub(crate) build_net: Vec<NetGrant>,
    /// How large the cached sets of packages may be together.
    pub(crate) max_cache: Option<u64>,
    /// The interpreters that the operator named.
    pub(crate) interpreters: HashMap<Language, PathBuf>,
    pub(crate) places: Places,
    pub(crate) private: Vec<PathBuf>,
    pub(crate) user_folder: Option<PathBuf>,
    pub(crate) refusal: Refusal,
    pub(crate) functions: Functions,
    pub(crate) landlock_abi: Option<u32>,
    pub(crate) resolver: Resolver,
    pub(crate) proxy: Option<Proxy>,
    /// The hosts that are reached without the proxy.
    pub(crate) no_proxy: Vec<NetGrant>,
    /// Whether names are left to the proxy, with no look-up here.
    pub(crate) proxy_resolves: bool,
    pub(crate) progress: Option<ProgressListener>,
    #[cfg_attr(not(feature = "wasi"), allow(dead_code))]
    pub(crate) plugin_compiler: Option<(PathBuf, Vec<std::ffi::OsString>)>,
}

/// Why nothing may run. It can change while the host lives, and a clone does not change with it.
#[derive(Default)]
pub(crate) struct Refusal(std::sync::Mutex<Option<String>>);

impl Refusal {
    pub(crate) fn set(&self, reason: Option<String>) {
        *lock(&self.0) = reason;
    }
}

impl Clone for Refusal {
    fn clone(&self) -> Self {
        Self(lock(&self.0).clone().into())
    }
}

impl Settings {
    /// Fails if the settings refuse all execution.
    pub(crate) fn check_execution(&self) -> Result<(), Error> {
        lock(&self.refusal.0).as_ref().map_or(Ok(()), |reason| Err(Error::denied(reason)))
    }

    /// Fails if a process under this policy would be granted a way around the proxy.
    pub(crate) fn check_proxy(&self, policy: &Policy) -> Result<(), Error> {
        if self.proxy.is_none() || !policy.grants.net.contains(&NetGrant::any()) {
            return Ok(());
        }
        Err(Error::denied("the network grant `any` would bypass the proxy")
            .with_remedies([Remedy::advice("grant `public`, or the hosts that are needed, in its place")]))
    }

    pub(crate) fn report_progress(&self, message: impl Into<String>, done: bool) {
        if let Some(listener) = &self.progress {
            listener(&Progress { message: message.into(), done });
        }
    }

    /// The paths that no grant may expose, without links. The scratch folders' root is one more.
    pub(crate) fn private_paths(&self) -> Vec<PathBuf> {
        let Places { config, cache, data, .. } = &self.places;
        let paths = [config, cache, data].into_iter().flatten().chain(&self.private);
        paths.filter_map(|path| crate::policy::ceiling::resolve(path)).collect()
    }

    /// Whether no call could be granted this path. Only namespaces `can_hide` a private path within a grant. This blocks.
    pub(crate) fn refuses_grant(&self, path: &std::path::Path, writable: bool, can_hide: bool) -> bool {
        let real = crate::policy::ceiling::resolve(path).unwrap_or_else(|| path.into());
        let mut private = self.private_paths().into_iter().chain(handler_sandbox::scratch_root(&self.places.temp).ok());
        handler_sandbox::leads_to_kernel(&real, writable)
            || private.any(|private| real.starts_with(&private) || (!can_hide && private.starts_with(&real)))
    }
}
