//! What a request for a sandbox asks for, as a policy. A wish that cannot be kept is refused, and never passed over.

use std::collections::BTreeMap;

use handler_host::session::{SandboxOptions, Sessions};
use handler_host::{NetGrant, Policy};
use serde::Deserialize;
use serde_json::Value;

use super::failure::Failure;
use super::shown;
use crate::Catalog;

const BASE_TEMPLATE: &str = "base";
pub(super) const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";
/// How the SDKs spell every address.
const ALL_TRAFFIC: [&str; 2] = ["0.0.0.0/0", "::/0"];
const MAX_METADATA: usize = 32 << 10;
const MAX_VARIABLES: usize = 128 << 10;
const MAX_HOSTS: usize = 256;
/// Every sandbox has tokens and shares the machine's cores, and the rest has a meaning only with `autoPause`.
const WITHOUT_EFFECT: [&str; 5] = ["secure", "cpuCount", "autoResume", "autoPauseMemory", "pausedRetentionSeconds"];

#[derive(Deserialize)]
pub(super) struct Wishes {
    #[serde(rename = "templateID")]
    template: Option<String>,
    pub(super) timeout: Option<u64>,
    pub(super) metadata: Option<BTreeMap<String, String>>,
    #[serde(rename = "envVars")]
    env: Option<BTreeMap<String, String>>,
    #[serde(rename = "memoryMB")]
    memory: Option<u64>,
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Wishes {
    pub(super) fn template(&self) -> &str {
        self.template.as_deref().unwrap_or(BASE_TEMPLATE)
    }

    pub(super) fn options(&self, catalog: &Catalog, sessions: &Sessions) -> Result<SandboxOptions, Failure> {
        refuse_others("", self.others.iter().filter(|(name, _)| !WITHOUT_EFFECT.contains(&name.as_str())))?;
        check_size("metadata", &self.metadata, MAX_METADATA)?;
        check_size("envVars", &self.env, MAX_VARIABLES)?;
        let mut policy = match (catalog.templates().get(self.template()), self.template()) {
            (Some(policy), _) => policy.clone(),
            (None, BASE_TEMPLATE | INTERPRETER_TEMPLATE) => sessions.policy(),
            (None, "mcp-gateway") => return Err(Failure::not_offered("the MCP gateway")),
            (None, name) => {
                let listed = catalog.templates().keys().map(String::as_str);
                let known = Vec::from_iter([BASE_TEMPLATE, INTERPRETER_TEMPLATE].into_iter().chain(listed)).join(", ");
                let name = shown(name);
                return Err(Failure::not_found(format!("there is no template {name:?}: this key may use {known}")));
            }
        };
        let is_closed = self.allow_internet_access == Some(false);
        self.network.as_ref().unwrap_or(&Network::default()).apply(is_closed, catalog, &mut policy)?;
        match self.memory {
            Some(0) => return Err(Failure::invalid("memoryMB must be above 0")),
            Some(megabytes) => catalog.ceiling().set_memory(&mut policy, megabytes.saturating_mul(1 << 20)),
            None => {}
        }
        let options = SandboxOptions::default().policy(policy);
        Ok(self.env.iter().flatten().fold(options, |options, (name, value)| options.env(name, value)))
    }
}

impl Network {
    fn apply(&self, is_closed: bool, catalog: &Catalog, policy: &mut Policy) -> Result<(), Failure> {
        // This only says who may use public ports, and older SDKs always send it.
        refuse_others("network.", self.others.iter().filter(|(name, _)| *name != "allowPublicTraffic"))?;
        let [allowed, denied] = [&self.allow_out, &self.deny_out].map(|list| list.as_deref().unwrap_or_default());
        if allowed.len() > MAX_HOSTS {
            return Err(Failure::invalid(format!("allowOut may have {MAX_HOSTS} entries")));
        }
        let is_all = |entry: &String| ALL_TRAFFIC.contains(&entry.as_str());
        let is_closed = is_closed || denied.iter().any(is_all);
        if is_closed || !allowed.is_empty() {
            let mut hosts = if allowed.iter().any(is_all) { policy.grants.net.clone() } else { Vec::new() };
            for entry in allowed.iter().filter(|entry| !is_all(entry)) {
                hosts.push(host(entry)?);
            }
            catalog.ceiling().set_hosts(policy, hosts)?;
        }
        // A policy lists what is allowed, and can make no exception to that.
        if !is_closed && !denied.is_empty() && !policy.grants.net.is_empty() {
            return Err(Failure::not_offered(
                "denying single hosts: put 0.0.0.0/0 in denyOut, and list the hosts that are needed in allowOut",
            ));
        }
        Ok(())
    }
}

/// A range of one address is that address.
fn host(entry: &str) -> Result<NetGrant, Failure> {
    let whole = if entry.contains(':') { "/128" } else { "/32" };
    let entry = &entry[..entry.floor_char_boundary(512)];
    Ok(entry.strip_suffix(whole).unwrap_or(entry).parse()?)
}

fn refuse_others<'a>(prefix: &str, mut others: impl Iterator<Item = (&'a String, &'a Value)>) -> Result<(), Failure> {
    let asks_for_something = |value: &Value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(members) => !members.is_empty(),
        _ => true,
    };
    let Some((name, _)) = others.find(|(_, value)| asks_for_something(value)) else { return Ok(()) };
    let feature = match name.as_str() {
        "autoPause" => "pausing and resuming",
        "mcp" => "the MCP gateway",
        "volumeMounts" => "volumes",
        "exposeLocalhostPorts" | "maskRequestHost" | "httpsPorts" => "public ports",
        _ => "this option",
    };
    Err(Failure::not_offered(&format!("{feature} ({prefix}{})", shown(name))))
}

fn check_size(name: &str, pairs: &Option<BTreeMap<String, String>>, limit: usize) -> Result<(), Failure> {
    // Each pair costs the host something, however short it is.
    let size: usize = pairs.iter().flatten().map(|(key, value)| 32 + key.len() + value.len()).sum();
    if size > limit { Err(Failure::invalid(format!("{name} is larger than {} KiB", limit >> 10))) } else { Ok(()) }
}
