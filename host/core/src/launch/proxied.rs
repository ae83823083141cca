//! The part of a gate that sends granted connections through the proxy.
//!
//! The gate sees only the address of a connection, and a proxy filters by name. So a call that looks up a name is told
//! a stand-in address, which leads back to that name alone.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::gate::{Gate, covers_name};
use super::system;
use super::tunnel::{self, Failure};
use crate::policy::net_grant::{Hosts, is_localhost, is_public};
use crate::settings::Settings;
use crate::settings::proxy::may_inherit;
use crate::{Grants, NetGrant, Policy, Proxy, SandboxMode, lock};

/// 198.18.0.0/16 is set aside for benchmarks (RFC 2544), so no real server is hidden.
const FIRST_STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
const MAX_STAND_INS: usize = 4096;
const MAX_PROBLEMS: usize = 8;
/// A call that ends after a shorter wait than this was not held up by the proxy.
const LONG_WAIT: Duration = Duration::from_millis(250);

pub(super) struct Proxied {
    proxy: Proxy,
    pub(super) exceptions: Vec<NetGrant>,
    /// Whether names are left to the proxy, with no look-up here.
    resolves: bool,
    /// The grants whose names the proxy may look up for itself.
    by_name: Vec<NetGrant>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stand_ins: VecDeque<StandIn>,
    last_number: u16,
    /// The targets that the proxy is being asked for, and since when.
    waiting: Vec<(String, Instant)>,
    problems: Vec<String>,
}

#[derive(Clone)]
pub(super) struct StandIn {
    address: IpAddr,
    pub(super) name: String,
    /// The public addresses that the name has here.
    pub(super) found: Vec<IpAddr>,
}

impl Proxied {
    pub(super) fn new(proxy: Proxy, exceptions: Vec<NetGrant>, resolves: bool, grants: &Grants) -> Self {
        // Under `public` the code chooses any name, even one that only the proxy finds, inside its own network.
        let is_operators = |grant: &NetGrant| grant.hosts != Hosts::Public && !grants.through_public.contains(grant);
        let by_name = grants.net.iter().filter(|grant| resolves || is_operators(grant)).cloned().collect();
        Self { proxy, exceptions, resolves, by_name, state: Mutex::default() }
    }

    /// The stand-in for a granted name. With none, the call is told its real addresses, under the usual checks.
    pub(super) fn resolve(&self, name: &str, look_up: impl FnOnce() -> Vec<IpAddr>) -> Option<IpAddr> {
        if is_localhost(name) || self.exceptions.iter().any(|hosts| covers_name(&hosts.hosts, name)) {
            return None;
        }
        let found = if self.resolves { Vec::new() } else { look_up() };
        if !self.by_name.iter().any(|grant| covers_name(&grant.hosts, name)) {
            if found.is_empty() {
                self.note(format!(
                    "{name} has no address on the host's machine, and `public` does not let the proxy look it up; \
                     the operator can grant the name, or set `proxy_resolves`"
                ));
            }
            return None;
        }
        // The proxy could choose any of them.
        found.iter().all(|address| is_public(*address)).then(|| self.stand_in_for(name, found))
    }

    fn stand_in_for(&self, name: &str, found: Vec<IpAddr>) -> IpAddr {
        let mut state = lock(&self.state);
        if let Some(known) = state.stand_ins.iter_mut().find(|known| known.name == name) {
            known.found = found;
            return known.address;
        }
        if state.stand_ins.len() >= MAX_STAND_INS {
            state.stand_ins.pop_front();
        }
        state.last_number = state.last_number.wrapping_add(1);
        let address = Ipv4Addr::from_bits(FIRST_STAND_IN.to_bits() + u32::from(state.last_number)).into();
        state.stand_ins.push_back(StandIn { address, name: name.into(), found });
        address
    }

    pub(super) fn stand_in_at(&self, address: IpAddr) -> Option<StandIn> {
        lock(&self.state).stand_ins.iter().find(|known| known.address == address).cloned()
    }

    /// What to ask the proxy for, if these grants allow that port of the name.
    pub(super) fn target(&self, stand_in: &StandIn, port: u16, grants: &[NetGrant]) -> Option<String> {
        let covers = |grant: &NetGrant| grant.has_port(port) && covers_name(&grant.hosts, &stand_in.name);
        if self.by_name.iter().any(covers) {
            return Some(format!("{}:{port}", stand_in.name));
        }
        let is_granted = |address: IpAddr| {
            grants.iter().any(|grant| covers(grant) || (grant.has_port(port) && grant.hosts == Hosts::Address(address)))
        };
        let address = stand_in.found.iter().copied().find(|address| is_granted(*address))?;
        Some(SocketAddr::new(address, port).to_string())
    }

    pub(super) fn connect(&self, target: String, is_wanted: &dyn Fn() -> bool) -> io::Result<TcpStream> {
        let wait = (target, Instant::now());
        lock(&self.state).waiting.push(wait.clone());
        let opened = tunnel::open(&self.proxy, &wait.0, is_wanted);
        match &opened {
            Ok(_) => {}
            Err(Failure::Abandoned) if wait.1.elapsed() < LONG_WAIT => {}
            Err(failure) => {
                // The log has no target, which is the call's own text and may hold a secret.
                if self.note(failure.describe(&self.proxy, &wait.0)) {
                    tracing::warn!(cause = failure.cause(&self.proxy), "a connection through the proxy failed");
                }
            }
        }
        lock(&self.state).waiting.retain(|other| *other != wait);
        opened.map_err(|failure| failure.errno().into())
    }

    /// Says whether it was kept, which a repeat is not.
    fn note(&self, problem: String) -> bool {
        let mut state = lock(&self.state);
        let is_kept = state.problems.len() < MAX_PROBLEMS && !state.problems.contains(&problem);
        state.problems.extend(is_kept.then_some(problem));
        is_kept
    }

    fn take_problems(&self) -> Vec<String> {
        let waiting = std::mem::take(&mut lock(&self.state).waiting);
        for (target, _) in waiting.iter().filter(|(_, since)| since.elapsed() >= LONG_WAIT) {
            self.note(Failure::Abandoned.describe(&self.proxy, target));
        }
        std::mem::take(&mut lock(&self.state).problems)
    }
}

/// Why the proxy did not serve a call or a program since the last time, in sentences without their full stops.
pub(crate) fn problems(gate: Option<&Gate>, policy: &Policy, settings: &Settings) -> Vec<String> {
    if settings.proxy.is_some() && policy.sandbox == SandboxMode::Off {
        return vec!["the sandbox is off, so the code's connections do not go through the proxy".into()];
    }
    gate.and_then(|gate| gate.proxied.as_ref()).map(Proxied::take_problems).unwrap_or_default()
}

/// Tells an installer of the proxy, unless its environment already names another. It is trusted, and has no gate.
pub(crate) fn tell_installer(env: &mut BTreeMap<OsString, OsString>, settings: &Settings) {
    // A registry may take the same account as the proxy. Without its variable, packages would come from another.
    env.extend(system::inherited().filter(|(_, value)| !may_inherit(value, false)));
    let Some(proxy) = &settings.proxy else { return };
    let value = |name: &str| env.get(&OsString::from(name)).filter(|value| !value.is_empty());
    let names_another = |name: &&str| value(name).is_some_and(|value| !proxy.is_named_by(value));
    let mut ours = vec![["http_proxy", "HTTP_PROXY"], ["https_proxy", "HTTPS_PROXY"]];
    ours.retain(|names| !names.iter().any(names_another));
    let mut direct = vec!["localhost".to_owned(), "127.0.0.1".into(), "::1".into()];
    direct.extend(value("no_proxy").or(value("NO_PROXY")).map(|own| own.to_string_lossy().into_owned()));
    direct.extend(settings.no_proxy.iter().filter_map(|hosts| match &hosts.hosts {
        Hosts::Name(name) => Some(name.clone()),
        Hosts::Beneath(name) => Some(format!(".{name}")),
        Hosts::Address(address) => Some(address.to_string()),
        Hosts::Any | Hosts::Public => None,
    }));
    env.extend(ours.into_iter().flatten().map(|name| (name.into(), proxy.expose().into())));
    env.extend(["no_proxy", "NO_PROXY"].map(|name| (name.into(), direct.join(",").into())));
}
