//! What calls must have in common to share a pool, and the commands that start that pool's processes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use handler_sandbox::Command;
use serde_json::json;

use super::command;
use super::imports::{self, Names};
use crate::language::{ForkFacts, Interpreted, Invocation};
use crate::launch::confine::Confinement;
use crate::launch::interpreter::Interpreter;
use crate::launch::{sizing, system};
use crate::packages::Set;
use crate::settings::Settings;
use crate::{Error, Language, Policy};

/// Variables that an interpreter or its libraries read only as they load, by how their names start.
#[rustfmt::skip]
const READ_AT_START: &[&str] = &[
    "PYTHON", "NODE_", "UV_THREADPOOL_", "LD_", "MALLOC_", "LANG", "LC_", "TZ", "OPENSSL_", "SSL_CERT_", "OMP_",
    "OPENBLAS_", "MKL_", "MPL",
];

/// All that a process is made of before it meets a call.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Recipe {
    pub(super) language: Language,
    pub(super) confinement: Confinement,
    /// Never a secret: a warm parent sees these.
    env: Vec<(String, String)>,
    /// The memory that its runtimes plan for.
    memory: u64,
    /// Held for as long as the pool lives, so that the set is not pruned.
    pub(super) packages: Option<Arc<Set>>,
}

fn is_read_at_start(name: &str) -> bool {
    READ_AT_START.iter().any(|start| name.starts_with(start))
}

/// What a call brings that a process made ahead of it did not have.
pub(super) struct CallEnvironment<'a> {
    policy: &'a Policy,
    /// The variables that its source seems to set, perhaps before it imports what reads them.
    assigned: Vec<&'a str>,
    /// Whether its working directory, or what is in that, is its own.
    has_own_folder: bool,
    pub(super) memory: u64,
}

impl<'a> CallEnvironment<'a> {
    pub(super) fn new(policy: &'a Policy, source: &'a [u8], has_own_folder: bool) -> Self {
        Self { policy, assigned: imports::assigned_variables(source), has_own_folder, memory: policy.limits.memory }
    }

    /// A wrapper reports a look at the working directory as a read of `PWD`.
    pub(super) fn variables(&self) -> impl Iterator<Item = &str> {
        let plain = self.policy.env.keys().filter(|name| !is_read_at_start(name));
        let given = plain.chain(self.policy.secrets.keys()).map(String::as_str);
        given.chain(self.assigned.iter().copied()).chain(self.has_own_folder.then_some("PWD"))
    }
}

impl Recipe {
    pub(super) fn new(
        language: Language,
        policy: &Policy,
        confinement: Confinement,
        packages: Option<Arc<Set>>,
    ) -> Self {
        let env = policy.env.iter().filter(|(name, _)| is_read_at_start(name));
        let env = env.map(|(name, value)| (name.clone(), value.clone())).collect();
        Self { language: language.runs_as(), confinement, env, memory: sizing::round(policy.limits.memory), packages }
    }

    /// Whether a variable could have the interpreter read a file of the caller's choosing as it starts.
    pub(super) fn names_files_at_start(&self) -> bool {
        self.env.iter().any(|(name, value)| name != "TZ" && value.contains('/'))
    }

    /// Why this pool's processes must be started and not forked, if they must.
    pub(super) fn why_not_fork(
        &self,
        description: &Interpreted,
        interpreter: &Interpreter,
        settings: &Settings,
    ) -> Option<String> {
        let env = self.environment(interpreter);
        (description.parent.why_not_fork)(&ForkFacts {
            can_fork: interpreter.forks,
            version: &interpreter.version,
            fork_node: settings.fork_node,
            packages: self.packages.as_ref().map(|set| set.folder()),
            variable: &|name| Some(env.get(&OsString::from(name))?.to_string_lossy().into_owned()),
        })
    }

    fn environment(&self, interpreter: &Interpreter) -> BTreeMap<OsString, OsString> {
        let Confinement { inherit_env, network, .. } = self.confinement;
        let mut env = system::environment(inherit_env, network, interpreter.program.parent());
        let own = interpreter.env.iter().chain(self.env.iter().map(|(name, value)| (name, value)));
        env.extend(own.map(|(name, value)| (name.into(), value.into())));
        sizing::apply(&mut env, self.memory);
        env
    }

    /// For a language whose handlers are whole commands. It blocks.
    pub(super) fn commands_without_wrapper(&self) -> Result<Commands, Error> {
        let mut env = system::environment(self.confinement.inherit_env, self.confinement.network, None);
        sizing::apply(&mut env, self.memory);
        let leader = command::leader(env);
        Ok(Commands {
            program: Some(command::program(self.language)?),
            parent: leader.clone(),
            leader,
            leader_loads_library: false,
            preload: Vec::new(),
            packages: None,
            path_files: false,
        })
    }

    pub(super) fn commands(
        &self,
        description: &Interpreted,
        interpreter: &Interpreter,
        support_dir: PathBuf,
        settings: &Settings,
    ) -> Commands {
        let bare_env = self.environment(interpreter);
        let given = |name: &str| Some(bare_env.get(&OsString::from(name))?.to_str()?.to_owned());
        let mut env = bare_env.clone();
        env.extend(
            self.packages.as_ref().map(|set| set.search_path(given)).map(|(name, path)| (name.into(), path.into())),
        );
        let command = |invocation: &Invocation, env: &BTreeMap<OsString, OsString>| {
            let mut argv = vec![interpreter.program.clone().into()];
            argv.extend(invocation.flags.concat().into_iter().map(OsString::from));
            argv.push(support_dir.join(invocation.file).into());
            argv.extend(invocation.arguments.iter().map(OsString::from));
            Command { argv, env: env.clone().into_iter().collect() }
        };
        let parent = &description.parent;
        Commands {
            program: None,
            leader: command(&description.leader, &env),
            leader_loads_library: description.stacks.needs_library,
            parent: command(&parent.invocation, if parent.adds_packages { &bare_env } else { &env }),
            preload: if parent.takes_preload { settings.preload.clone() } else { Vec::new() },
            packages: self.packages.as_ref().map(|set| set.folder().to_string_lossy().into_owned()),
            path_files: self.packages.as_ref().is_some_and(|set| set.has_startup_files),
        }
    }
}

/// How a pool's processes are started.
pub(super) struct Commands {
    /// What runs the handler, if that is a whole command. Its processes then take no frames.
    pub(super) program: Option<PathBuf>,
    /// A process that serves a call.
    pub(super) leader: Command,
    pub(super) leader_loads_library: bool,
    parent: Command,
    /// The modules that the operator has every parent import.
    pub(super) preload: Vec<String>,
    packages: Option<String>,
    path_files: bool,
}

impl Commands {
    /// A parent that holds as many of `wanted` as are safe to share.
    pub(super) fn parent(&self, wanted: &Names) -> Command {
        let mut command = self.parent.clone();
        command
            .argv
            .push(json!({"preload": self.preload, "wanted": wanted, "packages": self.packages}).to_string().into());
        command
    }

    /// The payload of a `prepare` frame.
    pub(super) fn prepare(&self, import: &[String], rehearse: bool) -> String {
        json!({"rehearse": rehearse, "import": import, "packages": self.packages, "path_files": self.path_files})
            .to_string()
    }
}
