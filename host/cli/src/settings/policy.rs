//! The settings that make up a call's [`Policy`].

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use handler_host::{Error, NetGrant, Policy, Protection, Runtime, SandboxMode, Secret, Style};

use super::{Pause, Size, Variable, section};
use crate::exit::invalid;
use crate::print;

section! {
    struct PolicySettings {
        /// How Python and JavaScript run: `process` (a sandboxed interpreter) or `wasi` (WebAssembly). Default:
        /// `process`.
        runtime: Option<Runtime>,
        /// How a handler is called, unless its request or its source says: `handler`, `plain`, `lambda` or `named`.
        /// Default: `handler`, or `lambda` for a source that has only `lambda_handler`.
        style: Option<Style>,
        /// The function to call, unless the request or the handler's own files name one. Default: the style's.
        entry: Option<String>,
        /// Whether to check each input against its handler's schema and build its annotated type, unless the request or
        /// the handler's own files say. Default: false.
        typed: Option<bool>,
        /// Whether packages that have no wheel, or have an install script, are built. Their code runs in a sandbox of
        /// its own. Default: false.
        build: Option<bool>,
        /// How a process is sandboxed: `auto` (with every layer that the machine offers), `landlock`, `namespaces` or
        /// `off`. Default: `auto`.
        sandbox: Option<SandboxMode>,
        /// The protections that the sandbox must give. If one is missing, the call fails as `unavailable`. Choose from
        /// `files`, `network`, `kill_tree`, `memory` and `hidden`. Default: the first three, or none if the sandbox is
        /// off.
        require: Option<Vec<Protection>>,
        /// The folder that the code runs in. The code may read and write there.
        workspace: Option<PathBuf>,
        /// Whether to pass your environment variables on to a call, except `HANDLER_*` and `OTEL_*_HEADERS`.
        /// Default: false.
        inherit_env: Option<bool>,
        /// Files and folders that a call may read.
        read: Option<Vec<PathBuf>>,
        /// Folders that a call may read and write.
        write: Option<Vec<PathBuf>>,
        /// The hosts that a call may connect to, each written as `HOST[:PORT]`. Use `public` for every public address,
        /// or `any` for the whole network.
        net: Option<Vec<NetGrant>>,
        /// Environment variables for a call. `NAME=VALUE` sets one, and `NAME` alone passes yours on. You can also
        /// write a table of names and values.
        env: Option<Vec<Variable>>,
        /// The names of environment variables to pass on to a call. Their values are masked in logs and errors.
        secret: Option<Vec<String>>,
        /// Whether to keep a call's scratch folder after the call ends. Default: false.
        keep: Option<bool>,
        /// How long a call or script may run. Default: 60s.
        timeout: Option<Duration>,
        /// How much processor time the threads and child processes of a call or script may use together. Waiting uses
        /// none. A request can lower it with `cpu_ms`. Default: no limit.
        cpu_time: Option<Duration>,
        /// How long a call or script that is cancelled or times out has between SIGTERM and the kill. Default: 0, which
        /// kills it at once.
        grace: Option<Pause>,
        /// How much memory a call and all its child processes may use together. Default: 512MiB, or 8GiB for sessions
        /// and scripts.
        memory: Option<Size>,
        /// How many processes and threads a call may have at once. Default: 256, or 4096 for sessions and scripts.
        max_processes: Option<NonZeroU32>,
        /// How much disk space a call may use in its scratch folder. Default: 1GiB.
        max_scratch: Option<Size>,
        /// The largest input that a call accepts. Default: 64MiB.
        max_input: Option<Size>,
        /// The largest result that a call may return. Default: 64MiB.
        max_output: Option<Size>,
        /// How deeply arrays and objects may be nested in the input and the result. A Python or JavaScript result can
        /// never be deeper than 256. Default: 256.
        max_depth: Option<NonZeroU32>,
        /// The size limit of a source, of each module that a request sends, and of a script. Default: 4MiB.
        max_source: Option<Size>,
        /// The size limit of a WebAssembly plugin. Default: 64MiB.
        max_plugin: Option<Size>,
        /// How much of stdout, and of stderr, is kept. The middle of a longer log is left out. Default: 1MiB.
        max_log: Option<Size>,
    }
}

impl PolicySettings {
    /// The keys that [`Self::tighten`] heeds.
    pub(super) fn can_tighten(key: &str) -> bool {
        matches!(key, "timeout" | "cpu_time" | "grace" | "memory" | "require")
            || (key.starts_with("max_") && key != "max_cache")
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
        policy.style = self.style.or(policy.style);
        policy.entry = self.entry.clone().or(policy.entry.take());
        policy.typed = self.typed.unwrap_or(policy.typed);
        policy.build = self.build.unwrap_or(policy.build);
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
        // No limit is the highest, where an `Option` has it as the lowest.
        if let Some(time) = self.cpu_time
            && allow("cpu_time", policy.limits.cpu_time.is_some_and(|now| time > now))
        {
            policy.limits.cpu_time = Some(time);
        }
        let bytes = |Size(bytes)| bytes;
        set! {
            timeout = timeout by std::convert::identity;
            grace = grace by |Pause(time)| time;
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
