//! The host, how it is built, and the functions that need none.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use handler_host::{
    Call, Ceiling, Check, EnvCheck, Error, HandlerDescription, Hint, Host, HostBuilder, Json, Language, Load, NetGrant,
    Outcome, PackageSet, Places, Policy, Progress, Protection, Proxy, Request, RunningCall, Runtime, Tenant, WorkKind,
    act_as_supervisor, env_check, execute, execute_blocking, run_plugin_compiler, standalone_wrapper,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

traits! {
    Host: [Debug + Clone + Default];
    HostBuilder: [Debug + Clone + Default];
    Progress: [Debug + Clone + Eq];
    Places: [Debug + Clone + Eq];
    Load: [Debug + Copy + Default + Eq];
    RunningCall: [Debug + Clone + Serialize];
    EnvCheck: [Debug + Clone + Serialize + DeserializeOwned];
    Check: [Debug + Clone + Serialize + DeserializeOwned];
    PackageSet: [Debug + Clone + Eq];
    WorkKind: [Debug + Copy + Eq + Serialize];
    Tenant: [Debug + Clone + Eq];
    HandlerDescription: [Debug + Clone + Default + Eq + Serialize + DeserializeOwned];
    Proxy: [Debug + Display + Clone + Eq + FromStr<Err = Error>];
}

fields! {
    Progress {
        message: String,
        done: bool,
    }
    Places {
        config: Option<PathBuf>,
        cache: Option<PathBuf>,
        data: Option<PathBuf>,
        temp: PathBuf,
    }
    Load {
        slots: usize,
        running: usize,
        queued: usize,
        pools: usize,
        spare_processes: usize,
        reusable_processes: usize,
        warm_parents: usize,
    }
    RunningCall {
        id: String,
        handler: Option<String>,
        language: Language,
        runtime: Runtime,
        queued: bool,
        elapsed_ms: u64,
        tenant: Option<String>,
        kind: WorkKind,
    }
    EnvCheck {
        ok: bool,
        checks: Vec<Check>,
        protections: Vec<Protection>,
    }
    Check {
        name: String,
        ok: bool,
        detail: String,
        hint: Option<String>,
    }
    PackageSet {
        id: String,
        target: String,
        requested: Vec<String>,
        resolved: BTreeMap<String, String>,
        installer: String,
        bytes: u64,
        last_used: SystemTime,
        in_use: bool,
    }
    HandlerDescription {
        name: String,
        description: Option<String>,
        input_schema: Option<Json>,
        output_schema: Option<Json>,
        warnings: Vec<String>,
    }
}

functions! {
    Host::new() -> Host;
    Host::builder() -> HostBuilder;
    Host::policy(host: &Host) -> &Policy;
    Host::places(host: &Host) -> &Places;
    Host::start(host: &Host, request: Request) -> Call;
    Host::run_blocking(host: &Host, request: Request) -> Outcome;
    Host::cancel(host: &Host, id: &str) -> bool;
    Host::calls(host: &Host) -> Vec<RunningCall>;
    Host::load(host: &Host) -> Load;
    Host::package_sets(host: &Host) -> Result<Vec<PackageSet>, Error>;
    Host::prune_package_sets(host: &Host, unused_for: Duration) -> Result<Vec<PackageSet>, Error>;
    Host::check_scripts(host: &Host, ceiling: &Ceiling) -> Result<(), Error>;
    Host::for_tenant(host: &Host, tenant: Tenant) -> Host;
    Host::with_policy(host: &Host, policy: Policy) -> Host;
    Host::tenant(host: &Host) -> Option<&str>;
    Host::revoke(host: &Host) -> ();
    Host::set_refusal(host: &Host, reason: Option<String>) -> ();

    HostBuilder::policy(builder: HostBuilder, policy: Policy) -> HostBuilder;
    HostBuilder::concurrency(builder: HostBuilder, calls: usize) -> HostBuilder;
    HostBuilder::queue(builder: HostBuilder, calls: usize) -> HostBuilder;
    HostBuilder::spares(builder: HostBuilder, processes: usize) -> HostBuilder;
    HostBuilder::idle_timeout(builder: HostBuilder, timeout: Duration) -> HostBuilder;
    HostBuilder::preload(builder: HostBuilder, module: impl Into<String>) -> HostBuilder;
    HostBuilder::base_package(builder: HostBuilder, language: Language, package: impl Into<String>) -> HostBuilder;
    HostBuilder::install_timeout(builder: HostBuilder, timeout: Duration) -> HostBuilder;
    HostBuilder::python(builder: HostBuilder, program: impl Into<PathBuf>) -> HostBuilder;
    HostBuilder::node(builder: HostBuilder, program: impl Into<PathBuf>) -> HostBuilder;
    HostBuilder::places(builder: HostBuilder, places: Places) -> HostBuilder;
    HostBuilder::private_path(builder: HostBuilder, path: impl Into<PathBuf>) -> HostBuilder;
    HostBuilder::refuse_execution(builder: HostBuilder, reason: impl Into<String>) -> HostBuilder;
    HostBuilder::max_landlock_abi(builder: HostBuilder, version: u32) -> HostBuilder;
    HostBuilder::function[
        I: DeserializeOwned, O: Serialize, E: Display, F: Future<Output = Result<O, E>> + Send + 'static
    ](
        builder: HostBuilder,
        name: impl Into<String>,
        function: impl Fn(I) -> F + Send + Sync + 'static
    ) -> HostBuilder;
    HostBuilder::resolver(
        builder: HostBuilder,
        resolver: impl Fn(&str) -> Vec<IpAddr> + Send + Sync + 'static
    ) -> HostBuilder;
    HostBuilder::on_progress(builder: HostBuilder, listener: impl Fn(&Progress) + Send + Sync + 'static) -> HostBuilder;
    HostBuilder::build(builder: HostBuilder) -> Host;
    HostBuilder::max_warm_parents(builder: HostBuilder, parents: usize) -> HostBuilder;
    HostBuilder::fork_node(builder: HostBuilder, fork: bool) -> HostBuilder;
    HostBuilder::grantable_root(builder: HostBuilder, folder: impl Into<PathBuf>) -> HostBuilder;
    HostBuilder::allow_build_net(builder: HostBuilder, grant: NetGrant) -> HostBuilder;
    HostBuilder::max_cache(builder: HostBuilder, bytes: u64) -> HostBuilder;
    HostBuilder::user_folder(builder: HostBuilder, folder: impl Into<PathBuf>) -> HostBuilder;
    HostBuilder::proxy(builder: HostBuilder, proxy: Proxy) -> HostBuilder;
    HostBuilder::no_proxy(builder: HostBuilder, hosts: NetGrant) -> HostBuilder;
    HostBuilder::proxy_resolves(builder: HostBuilder, resolves: bool) -> HostBuilder;
    HostBuilder::plugin_compiler(
        builder: HostBuilder,
        program: impl Into<PathBuf>,
        args: impl IntoIterator<Item = impl Into<OsString>>
    ) -> HostBuilder;

    Places::from_env() -> Places;
    execute_blocking[I: Serialize + ?Sized](language: &str, source: &str, input: &I) -> Result<Value, Error>;
    act_as_supervisor() -> ();
    run_plugin_compiler() -> std::io::Result<()>;
    standalone_wrapper(language: Language) -> Result<String, Error>;

    Tenant::new(name: &str) -> Result<Tenant, Error>;
    Tenant::concurrency(tenant: Tenant, calls: usize) -> Tenant;
    Tenant::queue(tenant: Tenant, calls: usize) -> Tenant;

    HandlerDescription::unloaded(request: &Request) -> HandlerDescription;

    EnvCheck::word_hints(check: &mut EnvCheck, words: impl Fn(&Hint) -> String) -> ();

    Proxy::expose(proxy: &Proxy) -> String;
    Proxy::is_revealed_by(proxy: &Proxy, value: &OsStr) -> bool;
}

async_functions! {
    Host::run(host: &Host, request: Request) -> Outcome;
    Host::call[I: Serialize + Sync + ?Sized, O: DeserializeOwned](
        host: &Host,
        request: Request,
        input: &I
    ) -> Result<O, Error>;
    Host::warm(host: &Host, language: Language, runtime: Runtime) -> Result<(), Error>;
    Host::install(host: &Host, request: Request) -> Result<(), Error>;
    Host::env_check(host: &Host, languages: &[&str]) -> EnvCheck;
    Host::env_check_under(host: &Host, languages: &[&str], policy: &Policy) -> EnvCheck;
    Host::shutdown(host: &Host) -> ();
    Host::describe(host: &Host, request: Request) -> Result<HandlerDescription, Error>;
    Host::submit(host: &Host, request: Request) -> Call;

    execute[I: Serialize + Sync + ?Sized](language: &str, source: &str, input: &I) -> Result<Value, Error>;
    env_check(languages: &[&str]) -> EnvCheck;
}

/// Only a caller who sends the future to another thread needs an input that threads can share.
async fn inputs_need_not_be_sync<I: Serialize + ?Sized, O: DeserializeOwned>(host: &Host, request: Request, input: &I) {
    let _ = host.call::<I, O>(request, input).await;
    let _ = execute::<I>("python", "", input).await;
}

variants! {
    WorkKind { Call, Script, Cell }
}
