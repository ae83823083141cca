//! The settings that make up a call's [`Policy`].

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use handler_host::{Error, NetGrant, Policy, Protection, Runtime, SandboxMode, Secret};

use super::{Size, Variable, section};
use crate::exit::invalid;
use crate::print;

section! {
    struct PolicySettings {
        /// Where Python and JavaScript run: `process` or `wasi`. Default: `process`.
        runtime: Option<Runtime>,
        /// Which layers confine a process: `auto`, `landlock`, `namespaces` or `off`. Default: `auto`.
        sandbox: Option<SandboxMode>,
        /// The protections without which a call is `unavailable`, from `files`, `network`, `kill_tree`, `memory` and
        /// `hidden`. Default: the first three, or none with the sandbox off.
        require: Option<Vec<Protection>>,
        /// A writable folder that is the working directory.
        workspace: Option<PathBuf>,
        /// Whether a call sees the host's environment variables. Default: false.
        inherit_env: Option<bool>,
        /// Files and folders that a call may read.
        read: Option<Vec<PathBuf>>,
        /// Folders that a call may read and write.
        write: Option<Vec<PathBuf>>,
        /// What a call may connect to: `any`, `public` or `HOST[:PORT]`.
        net: Option<Vec<NetGrant>>,
        /// Environment variables to set or pass on. A table of names and values works too.
        env: Option<Vec<Variable>>,
        /// Names of environment variables to pass on, and to mask in logs and errors.
        secret: Option<Vec<String>>,
        /// Whether scratch folders outlive their calls. Default: false.
        keep: Option<bool>,
        /// The time limit of a call. Default: 60s.
        timeout: Option<Duration>,
        /// The memory limit of a call's whole process tree. Default: 512MiB; 8GiB for sessions and scripts.
        memory: Option<Size>,
        /// The most processes and threads of a call. Default: 256; 4096 for sessions and scripts.
        max_processes: Option<NonZeroU32>,
        /// The most space on disk in the scratch folder. Default: 1GiB.
        max_scratch: Option<Size>,
        /// The largest input. Default: 64MiB.
        max_input: Option<Size>,
        /// The largest result. Default: 64MiB.
        max_output: Option<Size>,
        /// The deepest nesting of the input and the result. Default: 256, which is also the most for a result of
        /// Python or JavaScript.
        max_depth: Option<NonZeroU32>,
        /// The largest Python or JavaScript source. Default: 4MiB.
        max_source: Option<Size>,
        /// The largest WebAssembly plugin. Default: 64MiB.
        max_plugin: Option<Size>,
        /// How much of each log is kept; past it, the head and the tail are. Default: 1MiB.
        max_log: Option<Size>,
    }
}

impl PolicySettings {
    /// The keys that [`Self::tighten`] heeds.
    pub(super) fn can_tighten(key: &str) -> bool {
        matches!(key, "timeout" | "memory" | "require") || key.starts_with("max_")
    }

    /// Lays these settings over a policy. A list of grants adds to it, but an empty one clears it.
    pub(super) fn apply(&self, policy: &mut Policy) -> Result<(), Error> {
        fn add<T: Clone>(list: &mut Vec<T>, more: &Option<Vec<T>>) {
            match more.as_deref() {
                Some([]) => list.clear(),
                more => list.extend_from_slice(more.unwrap_or_default()),
            }
        }
        policy.runtime = self.runtime.unwrap_or(policy.runtime);
        policy.sandbox = self.sandbox.unwrap_or(policy.sandbox);
        policy.require = self.require.clone().or(policy.require.take());
        policy.workspace = self.workspace.clone().or(policy.workspace.take());
        policy.inherit_env = self.inherit_env.unwrap_or(policy.inherit_env);
        policy.keep = self.keep.unwrap_or(policy.keep);
        add(&mut policy.grants.read, &self.read);
        add(&mut policy.grants.write, &self.write);
        add(&mut policy.grants.net, &self.net);
        self.set_limits(policy, |_, _| true);
        self.set_variables(policy)
    }

    /// Lowers limits and adds required protections, and nothing else. Gives the limits that it would not raise.
    pub(super) fn tighten(&self, policy: &mut Policy) -> Vec<&'static str> {
        if let Some(more) = &self.require {
            let usual = [Protection::Files, Protection::Network, Protection::KillTree];
            let confined = policy.sandbox != SandboxMode::Off;
            policy.require.get_or_insert_with(|| if confined { usual.into() } else { Vec::new() }).extend(more);
        }
        let mut refused = Vec::new();
        self.set_limits(policy, |key, is_raise| {
            refused.extend(is_raise.then_some(key));
            !is_raise
        });
        refused
    }

    fn set_limits(&self, policy: &mut Policy, mut allow: impl FnMut(&'static str, bool) -> bool) {
        macro_rules! set {
            ($($limit:ident = $key:ident by $convert:expr;)+) => {$(
                if let Some(value) = self.$key.map($convert) && allow(stringify!($key), value > policy.limits.$limit) {
                    policy.limits.$limit = value;
                }
            )+};
        }
        let bytes = |Size(bytes)| bytes;
        set! {
            timeout = timeout by std::convert::identity;
            memory = memory by bytes;
            processes = max_processes by NonZeroU32::get;
            scratch = max_scratch by bytes;
            max_input = max_input by bytes;
            max_output = max_output by bytes;
            max_depth = max_depth by NonZeroU32::get;
            max_source = max_source by bytes;
            max_plugin = max_plugin by bytes;
            max_log = max_log by bytes;
        }
    }

    fn set_variables(&self, policy: &mut Policy) -> Result<(), Error> {
        if self.env.as_ref().is_some_and(Vec::is_empty) {
            policy.env.clear();
        }
        if self.secret.as_ref().is_some_and(Vec::is_empty) {
            policy.secrets.clear();
        }
        for Variable { name, value } in self.env.iter().flatten() {
            match if value.is_some() { value.clone() } else { own_variable(name)? } {
                // A name that a lower layer made a secret stays one.
                Some(value) if policy.secrets.contains_key(name) => {
                    policy.secrets.insert(name.clone(), Secret::new(value));
                }
                Some(value) => drop(policy.env.insert(name.clone(), value)),
                None => print::warning(&format!("the variable {name} is not set, so it is not passed on")),
            }
        }
        for name in self.secret.iter().flatten() {
            if let Some((name, _)) = name.split_once('=') {
                return Err(invalid(format!("the secret {name} is given with its value, which others could read"))
                    .with_hint(format!("set the environment variable, and pass only its name: --secret {name}")));
            }
            let value = own_variable(name)?.ok_or_else(|| {
                invalid(format!("the secret {name} is not set")).with_hint("set the environment variable of that name")
            })?;
            policy.env.remove(name);
            policy.secrets.insert(name.clone(), Secret::new(value));
        }
        Ok(())
    }
}

fn own_variable(name: &str) -> Result<Option<String>, Error> {
    let value = std::env::var_os(name).map(|value| value.into_string());
    value.transpose().map_err(|_| invalid(format!("the value of the variable {name} is not UTF-8")))
}
