//! Starts confined programs: which interpreter, in which sandbox, with which network.

pub(crate) mod confine;
pub(crate) mod exit;
mod folders;
pub(crate) mod gate;
pub(crate) mod interpreter;
pub(crate) mod lacks;
mod probe;
pub(crate) mod program;
pub(crate) mod proxied;
pub(crate) mod shortage;
pub(crate) mod sizing;
pub(crate) mod system;
pub(crate) mod toolbox;
pub(crate) mod toolchains;
mod tunnel;
mod writable;

use std::sync::Arc;
use std::time::Duration;

use self::confine::Confiner;
pub(crate) use self::confine::Needs;
use self::interpreter::Interpreters;
pub(crate) use self::interpreter::{Interpreter, on_path};
pub(crate) use self::program::{Exit, Program, ProgramSandbox};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Language, Policy, Remedy, blocking};

/// A launcher such as a pyenv shim needs a moment on its first run, however short the call's time limit is.
const LEAST_PROBE_TIME: Duration = Duration::from_secs(2);

/// Adds the way out that needs neither an interpreter, a temp dir nor the kernel's help.
fn or_wasi(remedy: Remedy) -> impl Iterator<Item = Remedy> {
    [remedy].into_iter().chain(cfg!(feature = "wasi").then_some(Remedy::UseWasi))
}

/// What a host has learned of this machine's sandboxes and interpreters. Everything that it starts goes through here.
pub(crate) struct Launcher {
    pub(crate) settings: Arc<Settings>,
    pub(crate) confiner: Confiner,
    pub(crate) interpreters: Interpreters,
}

impl Launcher {
    pub(crate) fn new(settings: Arc<Settings>) -> Arc<Self> {
        Arc::new(Self { confiner: Confiner::new(settings.clone()), interpreters: Interpreters::default(), settings })
    }

    /// Call this before [`Self::interpreter`] for a policy other than the host's own.
    pub(crate) fn expect_writes(&self, policy: &Policy) {
        self.interpreters.writable.add_policy(policy, &self.settings);
    }

    /// The interpreter that calls in this language use.
    pub(crate) async fn interpreter(self: &Arc<Self>, language: Language) -> Result<Arc<Interpreter>, Error> {
        let launcher = self.clone();
        blocking(move || launcher.interpreters.get(language, &launcher)).await
    }

    /// As [`Self::interpreter`], for work that has this time limit.
    pub(crate) async fn interpreter_within(
        self: &Arc<Self>,
        language: Language,
        limit: Duration,
    ) -> Result<Arc<Interpreter>, Error> {
        self.unless_probe_hangs(language, limit, self.interpreter(language)).await
    }

    /// Gives up on `work` if the language's launcher is still silent after `limit`. The probe goes on for later calls.
    pub(crate) async fn unless_probe_hangs<T>(
        &self,
        language: Language,
        limit: Duration,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let (language, limit) = (language.runs_as(), limit.max(LEAST_PROBE_TIME));
        let silent = async {
            loop {
                tokio::time::sleep(limit).await;
                if let Some(launcher) = self.interpreters.silent_launcher(language) {
                    return launcher;
                }
            }
        };
        tokio::select! {
            biased;
            done = work => done,
            launcher = silent => {
                let limit = humantime::format_duration(limit);
                let message = format!("{} did not start an interpreter within {limit}", launcher.display());
                let remedy = Remedy::Set { key: language.as_str(), to: "the path of the interpreter itself" };
                Err(Error::new(ErrorKind::Timeout, message).with_remedies([remedy]))
            }
        }
    }
}
