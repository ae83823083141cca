//! The settings of the [`handler_host::Host`] as a whole.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use handler_host::{HostBuilder, Language, NetGrant, Proxy};

use super::{Program, Size, section};

section! {
    struct HostSettings {
        /// Whether any code may run. If any source sets it to false, everything that would run code is `denied`, and no
        /// flag can override that. Default: true.
        allow_exec: Option<bool>,
        /// The Python interpreter to use. Default: `python3` on `PATH`, or else `python`.
        python: Option<Program>,
        /// The Node interpreter to use. Default: `node` on `PATH`, or else `nodejs`.
        node: Option<Program>,
        /// How many calls may run at once. Default: four for each core, and at least 16. `run --lines` has its own
        /// default, which `--jobs` describes, and a private host's is 256.
        concurrency: Option<NonZeroUsize>,
        /// How many calls may wait for their turn. When the queue is full, a new call fails as `overloaded`. Default:
        /// 1024.
        queue: Option<usize>,
        /// How many sandboxed processes are started ahead of time, ready for calls. The number applies to each
        /// combination of interpreter, grants and imports. Default: one for each core, but at least 2 and at most 8.
        spares: Option<usize>,
        /// How many warm parents may hold modules that earlier calls imported. A warm parent is a running interpreter
        /// from which the processes for calls are forked. Each combination of interpreter and grants also has one that
        /// holds no such modules. Default: 8.
        max_warm_parents: Option<usize>,
        /// Whether to fork Node processes from a warm parent, where that works. Otherwise each process is started
        /// separately, ahead of its call. Default: true.
        fork_node: Option<bool>,
        /// How long warm processes are kept when no call uses them. Default: 5m.
        idle_timeout: Option<Duration>,
        /// Python modules that every warm parent imports, so that calls find them already loaded. Calls share any state
        /// that these modules create while they load.
        preload: Option<Vec<String>>,
        /// PyPI packages to install for every Python call, such as `jinja2`.
        python_packages: Option<Vec<String>>,
        /// npm packages to install for every JavaScript call, such as `lodash@4`.
        node_packages: Option<Vec<String>>,
        /// How long installing one set of packages may take. Default: 10m.
        install_timeout: Option<Duration>,
        /// The hosts that the builds of packages may connect to, written as for `net`. Default: none.
        build_net: Option<Vec<NetGrant>>,
        /// The HTTP proxy through which granted connections are made, as `http://USER:PASSWORD@HOST:PORT`. The
        /// credentials are optional. Default: none, whatever `HTTPS_PROXY` says.
        proxy: Option<Proxy>,
        /// The hosts that are reached without the proxy, written as for `net`. They still need a grant. Default: only
        /// this machine's loopback.
        no_proxy: Option<Vec<NetGrant>>,
        /// Whether every granted name goes to the proxy with no look-up on this machine, even under `public`. Set it
        /// only if the proxy itself refuses private addresses. Default: false.
        proxy_resolves: Option<bool>,
        /// How large the cached sets of packages may be together. After an install, the least recently used sets are
        /// removed until the rest fit, but none that is in use. Default: no limit.
        max_cache: Option<Size>,
        /// The folder where WASI engines, packages and details of interpreters are cached. Default:
        /// `$XDG_CACHE_HOME/handler`.
        cache_dir: Option<PathBuf>,
        /// The newest Landlock ABI version to use. Set it to see how a machine with an older kernel behaves. With 0,
        /// Landlock is treated as missing.
        landlock_abi: Option<u32>,
    }
}

/// The settings that are named for one language.
pub(crate) struct LanguageSettings<'a> {
    pub(crate) language: Language,
    pub(crate) interpreter: &'a mut Option<Program>,
    pub(crate) packages: &'a mut Option<Vec<String>>,
}

impl HostSettings {
    /// Says which settings belong to which language, so that other code can loop over them.
    pub(crate) fn by_language(&mut self) -> impl Iterator<Item = LanguageSettings<'_>> {
        [
            (Language::Python, &mut self.python, &mut self.python_packages),
            (Language::Node, &mut self.node, &mut self.node_packages),
        ]
        .into_iter()
        .map(|(language, interpreter, packages)| LanguageSettings { language, interpreter, packages })
    }

    pub(super) fn apply(&self, builder: HostBuilder) -> HostBuilder {
        let settings = self.clone();
        let builder = settings.python.into_iter().fold(builder, |builder, Program(path)| builder.python(path));
        let builder = settings.node.into_iter().fold(builder, |builder, Program(path)| builder.node(path));
        let builder = settings.concurrency.map(NonZeroUsize::get).into_iter().fold(builder, HostBuilder::concurrency);
        let builder = settings.queue.into_iter().fold(builder, HostBuilder::queue);
        let builder = settings.spares.into_iter().fold(builder, HostBuilder::spares);
        let builder = settings.max_warm_parents.into_iter().fold(builder, HostBuilder::max_warm_parents);
        let builder = settings.fork_node.into_iter().fold(builder, HostBuilder::fork_node);
        let builder = settings.idle_timeout.into_iter().fold(builder, HostBuilder::idle_timeout);
        let builder = settings.landlock_abi.into_iter().fold(builder, HostBuilder::max_landlock_abi);
        let builder = settings.build_net.into_iter().flatten().fold(builder, HostBuilder::allow_build_net);
        let builder = settings.proxy.into_iter().fold(builder, HostBuilder::proxy);
        let builder = settings.no_proxy.into_iter().flatten().fold(builder, HostBuilder::no_proxy);
        let builder = settings.proxy_resolves.into_iter().fold(builder, HostBuilder::proxy_resolves);
        let builder = settings.max_cache.into_iter().fold(builder, |builder, Size(bytes)| builder.max_cache(bytes));
        let mut builder = settings.install_timeout.into_iter().fold(builder, HostBuilder::install_timeout);
        for LanguageSettings { language, packages, .. } in self.clone().by_language() {
            for package in packages.take().unwrap_or_default() {
                builder = builder.base_package(language, package);
            }
        }
        settings.preload.into_iter().flatten().fold(builder, HostBuilder::preload)
    }
}
