//! What a call may do, and what a caller may ask for.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use handler_host::{
    Ceiling, Error, Grants, Limits, NetGrant, Policy, Protection, Remedy, Runtime, SandboxMode, Secret, Style,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

traits! {
    Policy: [Debug + Clone + Default + Eq + Hash];
    Grants: [Debug + Clone + Default + Eq + Hash + Serialize + DeserializeOwned];
    Limits: [Debug + Copy + Default + Eq + Hash];
    Ceiling: [Debug + Clone + Default];
    Secret: [Debug + Clone + Eq + Hash + DeserializeOwned];
    NetGrant: [Debug + Display + Clone + Eq + Hash + Serialize + DeserializeOwned];
    NetGrant: [FromStr<Err = Error> + TryFrom<String, Error = Error>];
    String: [From<NetGrant>];
    Runtime: [Debug + Display + Copy + Default + Ord + Hash + FromStr<Err = Error> + Serialize + DeserializeOwned];
    SandboxMode: [Debug + Display + Copy + Default + Ord + Hash + FromStr<Err = Error> + Serialize + DeserializeOwned];
    Style: [Debug + Display + Copy + Ord + Hash + FromStr<Err = Error> + Serialize + DeserializeOwned];
    Protection: [Debug + Display + Copy + Ord + Hash + FromStr<Err = Error> + Serialize + DeserializeOwned];
}

variants! {
    Runtime { Process, Wasi }
    Style { Handler, Plain, Lambda, Named }
    SandboxMode { Auto, Landlock, Namespaces, Off }
    Protection { Files, Network, KillTree, Memory, Hidden }
}

fields! {
    Policy {
        runtime: Runtime,
        sandbox: SandboxMode,
        require: Option<Vec<Protection>>,
        grants: Grants,
        workspace: Option<PathBuf>,
        env: BTreeMap<String, String>,
        secrets: BTreeMap<String, Secret>,
        inherit_env: bool,
        keep: bool,
        limits: Limits,
        style: Option<Style>,
        entry: Option<String>,
        typed: bool,
        build: bool,
    }
    Grants {
        read: Vec<PathBuf>,
        write: Vec<PathBuf>,
        net: Vec<NetGrant>,
    }
    Limits {
        timeout: Duration,
        memory: u64,
        processes: u32,
        scratch: u64,
        max_input: u64,
        max_output: u64,
        max_depth: u32,
        max_source: u64,
        max_plugin: u64,
        max_log: u64,
        grace: Duration,
        cpu_time: Option<Duration>,
    }
    Ceiling {
        grantable: Grants,
        max_timeout: Duration,
        max_memory: Option<u64>,
        runtimes: Vec<Runtime>,
        allow_reuse: bool,
        allow_install: bool,
        max_grace: Duration,
        allow_build: bool,
        packages: Option<Vec<String>>,
        allow_inline: bool,
        allow_scripts: bool,
        allow_sessions: bool,
    }
}

functions! {
    Policy::with_runtime(policy: Policy, runtime: Runtime) -> Policy;
    Policy::with_sandbox(policy: Policy, sandbox: SandboxMode) -> Policy;
    Policy::with_workspace(policy: Policy, folder: impl Into<PathBuf>) -> Policy;
    Policy::with_timeout(policy: Policy, timeout: Duration) -> Policy;
    Policy::with_memory(policy: Policy, bytes: u64) -> Policy;
    Policy::with_env(policy: Policy, name: impl Into<String>, value: impl Into<String>) -> Policy;
    Policy::with_secret(policy: Policy, name: impl Into<String>, value: impl Into<String>) -> Policy;
    Policy::allow_read(policy: Policy, path: impl Into<PathBuf>) -> Policy;
    Policy::allow_write(policy: Policy, folder: impl Into<PathBuf>) -> Policy;
    Policy::allow_net(policy: Policy, grant: NetGrant) -> Policy;
    Policy::with_grace(policy: Policy, grace: Duration) -> Policy;
    Policy::with_cpu_time(policy: Policy, time: Duration) -> Policy;

    Limits::for_builds() -> Limits;
    Secret::new(value: impl Into<String>) -> Secret;
    Secret::expose(secret: &Secret) -> &str;
    NetGrant::any() -> NetGrant;
    NetGrant::public() -> NetGrant;
    Runtime::as_str(runtime: Runtime) -> &'static str;
    SandboxMode::as_str(mode: SandboxMode) -> &'static str;
    Style::as_str(style: Style) -> &'static str;
    Protection::as_str(protection: Protection) -> &'static str;

    Ceiling::allows(ceiling: &Ceiling, remedy: &Remedy, policy: &Policy) -> bool;
    Ceiling::set_hosts(ceiling: &Ceiling, policy: &mut Policy, net: Vec<NetGrant>) -> Result<(), Error>;
    Ceiling::set_memory(ceiling: &Ceiling, policy: &mut Policy, bytes: u64) -> ();
}

fn variables(policy: &Policy) -> impl Iterator<Item = (&str, &str)> + Send {
    policy.variables()
}
