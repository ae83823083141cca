//! Sets up a [`Host`].

use std::collections::HashMap;
use std::fmt::Display;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::request::functions::Functions;
use crate::settings::Settings;
use crate::{Grants, Host, Language, NetGrant, Places, Policy, Progress, Proxy};

/// Builds a [`Host`]. Nothing is started until the first call.
#[derive(Clone)]
#[must_use]
pub struct HostBuilder {
    settings: Settings,
}

impl Default for HostBuilder {
    fn default() -> Self {
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize);
        Self {
            settings: Settings {
                policy: Arc::default(),
                concurrency: (cores * 4).max(16),
                queue: 1024,
                spares: cores.clamp(2, 8),
                max_warm_parents: 8,
                fork_node: true,
                grantable: Grants::default(),
                idle_timeout: Duration::from_secs(300),
                preload: Vec::new(),
                base_packages: Vec::new(),
                install_timeout: Duration::from_secs(600),
                build_net: Vec::new(),
                max_cache: None,
                interpreters: HashMap::new(),
                places: Places::from_env(),
                private: Vec::new(),
                user_folder: None,
                refusal: Default::default(),
                functions: Functions::default(),
                landlock_abi: None,
                resolver: Arc::new(|name| {
                    (name, 0).to_socket_addrs().into_iter().flatten().map(|found| found.ip()).collect()
                }),
                proxy: None,
                no_proxy: Vec::new(),
                proxy_resolves: false,
                progress: None,
                plugin_compiler: None,
            },
        }
    }
}

impl HostBuilder {
    /// Sets the policy of requests that bring none. The default grants nothing.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.settings.policy = Arc::new(policy);
        self
    }

    /// Sets how many calls run at once. The default is four for each core, and at least 16.
    pub fn concurrency(mut self, calls: usize) -> Self {
        self.settings.concurrency = calls.clamp(1, 1 << 20);
        self
    }

    /// Sets how many more calls may wait; past that, a call is `overloaded`. The default is 1,024.
    pub fn queue(mut self, calls: usize) -> Self {
        self.settings.queue = calls;
        self
    }

    /// Sets how many confined processes wait ready for each interpreter, set of grants and set of imports. The default is
    /// one for each core, from 2 to 8. With 0 each call starts its interpreter, which suits a host that makes one call.
    pub fn spares(mut self, processes: usize) -> Self {
        self.settings.spares = processes;
        self
    }

    /// Sets how many warm parents may hold the modules that calls were seen to import. Each interpreter and set of
    /// grants also has one that holds none. The default is 8. With 0, each call imports its modules for itself.
    pub fn max_warm_parents(mut self, parents: usize) -> Self {
        self.settings.max_warm_parents = parents;
        self
    }

    /// Sets whether Node processes are forked from a warm parent, where that works, or are each started ahead of their
    /// calls. The default is to fork.
    pub fn fork_node(mut self, fork: bool) -> Self {
        self.settings.fork_node = fork;
        self
    }

    /// Names a folder beneath which calls get folders of their own, so that such calls can share warm processes.
    ///
    /// It grants nothing. The host's own grants, and those that a [`crate::Ceiling`] allows, count as such roots too.
    pub fn grantable_root(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.grantable.write.push(folder.into());
        self
    }

    /// Sets how long unused processes are kept. The default is 5 minutes.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.settings.idle_timeout = timeout;
        self
    }

    /// Imports a Python module in every warm parent, so that calls find it loaded. They share whatever it makes as it
    /// loads, such as a random generator.
    pub fn preload(mut self, module: impl Into<String>) -> Self {
        self.settings.preload.push(module.into());
        self
    }

    /// Gives every call in this language a package, written as for [`crate::Request::package`].
    pub fn base_package(mut self, language: Language, package: impl Into<String>) -> Self {
        self.settings.base_packages.push((language.runs_as(), package.into()));
        self
    }

    /// Sets how long installing one set of packages may take. It is no part of a call's time. The default is 10 minutes.
    pub fn install_timeout(mut self, timeout: Duration) -> Self {
        self.settings.install_timeout = timeout;
        self
    }

    /// Lets the builds of packages connect to a host. By default they have no network.
    pub fn allow_build_net(mut self, grant: NetGrant) -> Self {
        self.settings.build_net.push(grant);
        self
    }

    /// Sets how many bytes the cached sets of packages may take together. After an install, the least recently used
    /// ones are removed until the rest fit, but none that is in use. By default there is no limit.
    pub fn max_cache(mut self, bytes: u64) -> Self {
        self.settings.max_cache = Some(bytes);
        self
    }

    /// Sets the Python interpreter. The default is `python3`, then `python`, on `PATH`.
    pub fn python(mut self, program: impl Into<PathBuf>) -> Self {
        self.settings.interpreters.insert(Language::Python, program.into());
        self
    }

    /// Sets the Node interpreter. The default is `node` on `PATH`.
    pub fn node(mut self, program: impl Into<PathBuf>) -> Self {
        self.settings.interpreters.insert(Language::Node, program.into());
        self
    }

    /// Sets the host's own folders. The default is [`Places::from_env`].
    pub fn places(mut self, places: Places) -> Self {
        self.settings.places = places;
        self
    }

    /// Keeps one more file or folder from every handler. A grant that covers it hides it, or else is refused.
    pub fn private_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings.private.push(path.into());
        self
    }

    /// Says where the person who makes the calls is working. It grants nothing, but the hint for a failed import may
    /// then name a module that lies there. Leave it unset for callers who should learn nothing of this machine.
    pub fn user_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.settings.user_folder = Some(folder.into());
        self
    }

    /// Makes every form of execution `denied`, with this reason.
    pub fn refuse_execution(self, reason: impl Into<String>) -> Self {
        self.settings.refusal.set(Some(reason.into()));
        self
    }

    /// Uses Landlock as a kernel with this ABI version would offer it, to see how an older machine behaves.
    /// With 0, Landlock is missing.
    pub fn max_landlock_abi(mut self, version: u32) -> Self {
        self.settings.landlock_abi = Some(version);
        self
    }

    /// Registers a function that handlers reach with `context.call(name, value)`, where their request allows it.
    ///
    /// The future is dropped when the call times out or is cancelled. An error is raised in the handler.
    pub fn function<I, O, E, F>(
        mut self,
        name: impl Into<String>,
        function: impl Fn(I) -> F + Send + Sync + 'static,
    ) -> Self
    where
        I: DeserializeOwned,
        O: Serialize,
        E: Display,
        F: Future<Output = Result<O, E>> + Send + 'static,
    {
        self.settings.functions.register(name.into(), function);
        self
    }

    /// Sets how the names that calls with host grants look up become addresses. It may block, and gives none for an
    /// unknown name. The default is the system's resolver.
    pub fn resolver(mut self, resolver: impl Fn(&str) -> Vec<IpAddr> + Send + Sync + 'static) -> Self {
        self.settings.resolver = Arc::new(resolver);
        self
    }

    /// Makes granted connections through an HTTP proxy, with `CONNECT`. Those to this machine's loopback stay direct,
    /// and the grant [`NetGrant::any`] is `denied`. By default there is no proxy, whatever `HTTPS_PROXY` says.
    ///
    /// A granted name or wildcard is sent by name, so only the proxy can keep it from leading to a private address.
    pub fn proxy(mut self, proxy: Proxy) -> Self {
        proxy.withhold();
        self.settings.proxy = Some(proxy);
        self
    }

    /// Connects to these hosts without the proxy. It grants nothing.
    pub fn no_proxy(mut self, hosts: NetGrant) -> Self {
        self.settings.no_proxy.push(hosts);
        self
    }

    /// Sets whether every granted name goes to the proxy with no look-up here, even under [`NetGrant::public`]. Turn it
    /// on only if the proxy itself refuses private addresses. The default is false.
    pub fn proxy_resolves(mut self, resolves: bool) -> Self {
        self.settings.proxy_resolves = resolves;
        self
    }

    /// Calls `listener` as slow preparations start, advance and end.
    pub fn on_progress(mut self, listener: impl Fn(&Progress) + Send + Sync + 'static) -> Self {
        self.settings.progress = Some(Arc::new(listener));
        self
    }

    /// Compiles plugins by running `program` with `args`, which must lead it to call
    /// [`run_plugin_compiler`](crate::run_plugin_compiler). Name your own program, so that the versions match.
    ///
    /// By default the compiler is a fork of this process. A fork is limited but not confined, and if another thread
    /// holds a lock that it needs, it waits until its time limit.
    pub fn plugin_compiler(
        mut self,
        program: impl Into<PathBuf>,
        args: impl IntoIterator<Item = impl Into<std::ffi::OsString>>,
    ) -> Self {
        self.settings.plugin_compiler = Some((program.into(), args.into_iter().map(Into::into).collect()));
        self
    }

    /// The host.
    pub fn build(self) -> Host {
        Host::from_settings(self.settings)
    }
}

impl std::fmt::Debug for HostBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostBuilder").finish_non_exhaustive()
    }
}
