//! A sandbox for one interpreter and one set of grants, with its warm parent and its spare processes.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use handler_sandbox::{self as sandbox, Command, Leader, Sandbox};

use super::confine::{Confinement, Confiner, Needs};
use super::interpreter::Interpreters;
use super::system;
use super::worker::{SLOTS, Worker};
use crate::granted::Granted;
use crate::packages::{self, Set};
use crate::{Error, Language, Policy, lock};

/// Variables that an interpreter or its libraries read only as they load, by how their names start.
#[rustfmt::skip]
const READ_AT_START: &[&str] = &[
    "PYTHON", "NODE_", "UV_THREADPOOL_", "LD_", "MALLOC_", "LANG", "LC_", "TZ", "OPENSSL_", "SSL_CERT_", "OMP_",
    "OPENBLAS_", "MKL_",
];

/// All that a process is made of before it meets a call.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Recipe {
    language: Language,
    pub(super) confinement: Confinement,
    /// Never a secret: a warm parent sees these.
    env: Vec<(String, String)>,
    /// Held for as long as the pool lives, so that the set is not pruned.
    packages: Option<Arc<Set>>,
    /// The argument that has a warm process import them.
    package_imports: Option<String>,
}

fn is_read_at_start(name: &str) -> bool {
    READ_AT_START.iter().any(|start| name.starts_with(start))
}

impl Recipe {
    pub(super) fn new(language: Language, policy: &Policy, granted: Granted) -> Self {
        let env = policy.env.iter().filter(|(name, _)| is_read_at_start(name));
        let env = env.map(|(name, value)| (name.clone(), value.clone())).collect();
        Self { language, confinement: Confinement::new(policy, granted), env, packages: None, package_imports: None }
    }

    pub(super) fn with_packages(self, packages: Option<Arc<Set>>, source: &[u8], policy: &Policy) -> Self {
        let imports =
            packages.as_ref().and_then(|set| packages::preload_argument(set, source, policy, is_read_at_start));
        Self { packages, package_imports: imports, ..self }
    }
}

pub(super) struct Pool {
    pub(super) recipe: Recipe,
    pub(super) sandbox: Sandbox,
    /// Starts a process that a call is waiting for.
    on_demand: Command,
    /// Starts a process ahead of its call, which has time to warm itself up.
    ahead: Command,
    parent: Option<Command>,
    parent_started: OnceLock<Result<(), sandbox::Error>>,
    /// Whether the parent has yet to get past importing packages, which may be slow, hang or crash.
    parent_unproven: AtomicBool,
    spares: Mutex<VecDeque<Worker>>,
    wanted_spares: usize,
    /// A pool warms up from its second call, so that grants which are used once cost no more than one process.
    calls: AtomicU64,
    broken: AtomicBool,
}

impl Pool {
    /// Starts the sandbox. It blocks. `expected` says that more than one call is likely.
    pub(super) fn start(
        recipe: Recipe,
        expected: bool,
        confiner: &Confiner,
        interpreters: &Interpreters,
    ) -> Result<Self, Error> {
        let (settings, confinement) = (&confiner.settings, &recipe.confinement);
        let writable = confinement.granted.paths.iter().filter(|grant| grant.writable);
        interpreters.writable.add(writable.map(|grant| &grant.real), confinement.mode, settings);
        let interpreter = interpreters.get(recipe.language, settings)?;
        let needs = Needs {
            readable: (interpreter.readable.iter().cloned())
                .chain(recipe.packages.as_ref().map(|set| set.folder().to_owned()))
                .collect(),
            support_files: interpreter.wrapper.clone(),
            terminal: false,
        };
        let sandbox = confiner.start(confinement, needs)?;

        let mut env = system::environment(confinement.inherit_env, confinement.network, interpreter.program.parent());
        let own = interpreter.env.iter().chain(recipe.env.iter().map(|(name, value)| (name, value)));
        env.extend(own.map(|(name, value)| (name.into(), value.into())));
        let given = |name: &str| Some(env.get(&OsString::from(name))?.to_str()?.to_owned());
        let search_path = recipe.packages.as_ref().map(|set| set.search_path(given));
        env.extend(search_path.map(|(name, value)| (name.into(), value.into())));
        let imports = recipe.package_imports.as_slice();
        let command = |flags: &[&str], file: &str, arguments: &[String]| {
            let program = [interpreter.program.clone().into()].into_iter().chain(flags.iter().map(OsString::from));
            let argv =
                program.chain([sandbox.support_dir().join(file).into()]).chain(arguments.iter().map(OsString::from));
            Command { argv: argv.collect(), env: env.clone().into_iter().collect() }
        };
        let (on_demand, ahead, parent) = if recipe.language == Language::Python {
            // Unbuffered, so that logs survive a kill, and with no `__pycache__` among the call's files.
            let flags = ["-u", "-B", "-X", "utf8"];
            let direct = command(&flags, "_handler_main.pyc", &[]);
            let parent = (interpreter.forks && settings.spares > 0).then(|| {
                command(
                    &flags,
                    "_handler_parent.pyc",
                    &[&[sandbox.fork_plan(SLOTS)], imports, &settings.preload].concat(),
                )
            });
            (direct.clone(), direct, parent)
        } else {
            let flags = handler_wrappers::NODE_ARGS;
            (command(flags, "main.cjs", &[]), command(flags, "main.cjs", &[&["--warm".into()], imports].concat()), None)
        };
        let preloads = parent.is_some() && !settings.preload.is_empty();
        Ok(Self {
            on_demand,
            ahead,
            parent_unproven: AtomicBool::new(parent.is_some() && !imports.is_empty()),
            parent,
            parent_started: OnceLock::new(),
            spares: Mutex::default(),
            wanted_spares: settings.spares,
            calls: AtomicU64::new(u64::from(expected || preloads)),
            broken: AtomicBool::new(false),
            recipe,
            sandbox,
        })
    }

    pub(super) fn is_sound(&self) -> bool {
        !self.broken.load(Ordering::Relaxed) && self.sandbox.is_intact()
    }

    /// Has the pool replaced. The calls that run in it go on.
    pub(super) fn condemn(&self) {
        self.broken.store(true, Ordering::Relaxed);
    }

    pub(super) fn spare_count(&self) -> usize {
        lock(&self.spares).len()
    }

    /// A process that no call has touched: the oldest spare, or else a new one.
    pub(super) fn take(&self) -> Result<Worker, sandbox::Error> {
        let warm = self.calls.fetch_add(1, Ordering::Relaxed) > 0;
        if self.parent_unproven.load(Ordering::Relaxed) {
            let mut spares = lock(&self.spares);
            spares.retain_mut(Worker::is_alive);
            if !spares.iter().any(|spare| spare.state.started) {
                drop(spares);
                return self.spawn(false, &self.on_demand);
            }
            self.parent_unproven.store(false, Ordering::Relaxed);
        }
        loop {
            let Some(mut spare) = lock(&self.spares).pop_front() else { return self.spawn(warm, &self.on_demand) };
            if spare.is_alive() {
                return Ok(spare);
            }
        }
    }

    /// Skips the wait for a second call.
    pub(super) fn expect_calls(&self) {
        self.calls.fetch_max(2, Ordering::Relaxed);
    }

    /// Starts spares up to the wanted number. A failure is left for the next call to meet and report.
    pub(super) fn top_up(&self) {
        // The next call then has no more to do than send and receive.
        if let Some(next) = lock(&self.spares).front_mut() {
            next.prepare();
        }
        let missing = self.wanted_spares.saturating_sub(self.spare_count());
        for _ in (0..missing).take_while(|_| self.calls.load(Ordering::Relaxed) > 1 && self.is_sound()) {
            let Ok(spare) = self.spawn(true, &self.ahead) else { return };
            lock(&self.spares).push_back(spare);
        }
    }

    fn spawn(&self, warm: bool, command: &Command) -> Result<Worker, sandbox::Error> {
        let Some(parent) = self.parent.as_ref().filter(|_| warm) else {
            return Worker::spawn(&self.sandbox, Leader::Exec(command));
        };
        self.parent_started
            .get_or_init(|| self.sandbox.start_parent(parent))
            .clone()
            .inspect_err(|_| self.condemn())?;
        Worker::spawn(&self.sandbox, Leader::Fork)
    }
}
