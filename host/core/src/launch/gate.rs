//! Decides, from a call's host grants, which names it can look up and where it can connect.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::sync::Mutex;

use super::proxied::Proxied;
use crate::policy::net_grant::{Hosts, is_beneath, is_localhost, is_name, is_public};
use crate::settings::{Resolver, Settings};
use crate::{Grants, NetGrant, lock};

const MAX_REFUSED: usize = 64;
const MAX_REMEMBERED: usize = 4096;
const LOCALHOST: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub(crate) struct Gate {
    grants: Vec<NetGrant>,
    resolver: Resolver,
    /// The granted names that each address was given for.
    names: Mutex<HashMap<IpAddr, BTreeSet<String>>>,
    refused: Mutex<Vec<String>>,
    pub(super) proxied: Option<Proxied>,
}

pub(super) fn covers_name(hosts: &Hosts, name: &str) -> bool {
    match hosts {
        Hosts::Any | Hosts::Public => true,
        Hosts::Name(granted) => granted == name,
        Hosts::Beneath(parent) => is_beneath(name, parent),
        Hosts::Address(_) => false,
    }
}

enum Route<'a> {
    Direct,
    /// With what to ask the proxy for.
    Through(&'a Proxied, String),
    Refused,
}

impl Gate {
    fn new(grants: Vec<NetGrant>, resolver: Resolver) -> Self {
        Self { grants, resolver, names: Mutex::default(), refused: Mutex::default(), proxied: None }
    }

    pub(crate) fn for_grants(grants: &Grants, settings: &Settings) -> Self {
        let through = |proxy| Proxied::new(proxy, settings.no_proxy.clone(), settings.proxy_resolves, grants);
        Self {
            proxied: settings.proxy.clone().map(through),
            ..Self::new(grants.net.clone(), settings.resolver.clone())
        }
    }

    /// How an allowed connection is made.
    fn route(&self, to: SocketAddr) -> Route<'_> {
        // The proxy's loopback is not the one that was granted.
        let Some(proxied) = self.proxied.as_ref().filter(|_| !to.ip().is_loopback() && !to.ip().is_unspecified())
        else {
            return Route::Direct;
        };
        if let Some(stand_in) = proxied.stand_in_at(to.ip()) {
            let target = proxied.target(&stand_in, to.port(), &self.grants);
            return target.map_or(Route::Refused, |target| Route::Through(proxied, target));
        }
        let given_for = lock(&self.names).get(&to.ip()).cloned().unwrap_or_default();
        let is_excepted = |hosts: &Hosts| match hosts {
            Hosts::Any => true,
            Hosts::Public => is_public(to.ip()),
            Hosts::Address(address) => *address == to.ip(),
            // The call may have found the name in `/etc/hosts`, without asking.
            Hosts::Name(name) if given_for.is_empty() => self.addresses(name).contains(&to.ip()),
            Hosts::Name(_) | Hosts::Beneath(_) => given_for.iter().any(|name| covers_name(hosts, name)),
        };
        if proxied.exceptions.iter().any(|exception| exception.has_port(to.port()) && is_excepted(&exception.hosts)) {
            return Route::Direct;
        }
        Route::Through(proxied, to.to_string())
    }

    /// What was refused since the last time, each spelled as the grant that would allow it.
    pub(crate) fn take_refused(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.refused))
    }

    fn refuse(&self, host: String) {
        let mut refused = lock(&self.refused);
        if refused.len() < MAX_REFUSED && !refused.contains(&host) {
            refused.push(host);
        }
    }

    fn addresses(&self, name: &str) -> Vec<IpAddr> {
        if is_localhost(name) {
            LOCALHOST.into()
        } else {
            (self.resolver)(name).iter().map(IpAddr::to_canonical).collect()
        }
    }
}

/// Whoever controls a name chooses its address, so a name alone never leads inside the network.
fn name_may_lead_to(name: &str, address: IpAddr) -> bool {
    is_public(address) || (is_localhost(name) && LOCALHOST.contains(&address))
}

impl handler_sandbox::Gate for Gate {
    fn resolve(&self, name: &str) -> Vec<IpAddr> {
        if !is_name(name) {
            return Vec::new();
        }
        // The look-up itself would carry data out.
        if !self.grants.iter().any(|grant| covers_name(&grant.hosts, name)) {
            self.refuse(name.to_owned());
            return Vec::new();
        }
        let mut found = None;
        let look_up = || found.insert(self.addresses(name)).clone();
        if let Some(stand_in) = self.proxied.as_ref().and_then(|proxied| proxied.resolve(name, look_up)) {
            return vec![stand_in];
        }
        let is_granted = |address: IpAddr| self.grants.iter().any(|grant| grant.hosts == Hosts::Address(address));
        let (mut usable, inside): (Vec<_>, Vec<_>) = found
            .unwrap_or_else(|| self.addresses(name))
            .into_iter()
            .partition(|address| name_may_lead_to(name, *address) || is_granted(*address));
        if let (None, Some(address)) = (usable.first(), inside.first()) {
            self.refuse(NetGrant { hosts: Hosts::Address(*address), port: None }.to_string());
        }
        // Behind the gate a resolver cannot see which family has a route, and puts IPv6 first. Some clients, such as
        // Node 18, try only the first address.
        if usable.first().is_some_and(IpAddr::is_ipv4) {
            usable.retain(IpAddr::is_ipv4);
        }
        let mut names = lock(&self.names);
        if names.values().map(BTreeSet::len).sum::<usize>() > MAX_REMEMBERED {
            names.clear();
        }
        for address in &usable {
            names.entry(*address).or_default().insert(name.to_owned());
        }
        usable
    }

    fn allows(&self, to: SocketAddr) -> bool {
        if let Some(proxied) = &self.proxied
            && let Some(stand_in) = proxied.stand_in_at(to.ip())
        {
            return proxied.target(&stand_in, to.port(), &self.grants).is_some();
        }
        let (address, given_for) = (to.ip(), lock(&self.names).get(&to.ip()).cloned().unwrap_or_default());
        let grants = || self.grants.iter().filter(|grant| grant.has_port(to.port()));
        let at_once = |grant: &NetGrant| match &grant.hosts {
            Hosts::Address(granted) => *granted == address,
            Hosts::Public => is_public(address),
            hosts => given_for.iter().any(|name| covers_name(hosts, name) && name_may_lead_to(name, address)),
        };
        // The call may have found the name in `/etc/hosts`, without asking.
        let by_look_up = |grant: &NetGrant| matches!(&grant.hosts, Hosts::Name(name) if name_may_lead_to(name, address) && self.addresses(name).contains(&address));
        grants().any(at_once) || grants().any(by_look_up)
    }

    fn refused(&self, to: SocketAddr) {
        let name = lock(&self.names).get(&to.ip()).and_then(|names| names.first().cloned());
        let stand_in = self.proxied.as_ref().and_then(|proxied| proxied.stand_in_at(to.ip()));
        let name = stand_in.map(|stand_in| stand_in.name).or(name.filter(|name| name_may_lead_to(name, to.ip())));
        let hosts = name.map_or(Hosts::Address(to.ip()), Hosts::Name);
        self.refuse(NetGrant { hosts, port: Some(to.port()) }.to_string());
    }

    fn tunnel(&self, to: SocketAddr, is_wanted: &dyn Fn() -> bool) -> Option<io::Result<TcpStream>> {
        match self.route(to) {
            Route::Direct => None,
            Route::Through(proxied, target) => Some(proxied.connect(target, is_wanted)),
            Route::Refused => Some(Err(rustix::io::Errno::ACCESS.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use handler_sandbox::Gate as _;

    use super::*;

    /// These tests make no connection: the addresses are only compared.
    fn gate(grants: &[&str]) -> Gate {
        let resolver = |name: &str| match name {
            "api.example.com" => vec![[93, 184, 216, 34].into()],
            "inside.example.com" => vec![[10, 0, 0, 5].into()],
            "mapped.example.com" => vec!["::ffff:169.254.0.9".parse().unwrap()],
            "four.example.com" => vec![[93, 184, 216, 34].into(), "2606:2800::1".parse().unwrap()],
            "six.example.com" => vec!["2606:2800::1".parse().unwrap(), [93, 184, 216, 34].into()],
            _ => panic!("{name} must not be looked up"),
        };
        Gate::new(grants.iter().map(|grant| grant.parse().unwrap()).collect(), Arc::new(resolver))
    }

    fn at(address: &str) -> SocketAddr {
        address.parse().unwrap()
    }

    #[test]
    fn a_name_opens_its_own_addresses_and_port() {
        let gate = gate(&["*.example.com:443"]);
        assert!(!gate.allows(at("93.184.216.34:443")));
        assert_eq!(gate.resolve("api.example.com"), [at("93.184.216.34:0").ip()]);
        assert!(gate.allows(at("93.184.216.34:443")));
        assert!(!gate.allows(at("93.184.216.34:80")) && !gate.allows(at("93.184.216.35:443")));
        gate.refused(at("93.184.216.34:80"));
        assert!(gate.resolve("other.test").is_empty());
        assert_eq!(gate.take_refused(), ["api.example.com:80", "other.test"]);
    }

    #[test]
    fn a_private_address_needs_its_own_grant() {
        for grant in ["*.example.com", "public"] {
            let gate = gate(&[grant]);
            assert!(gate.resolve("inside.example.com").is_empty() && gate.resolve("mapped.example.com").is_empty());
            assert!(!gate.allows(at("10.0.0.5:80")) && !gate.allows(at("127.0.0.1:80")));
            assert_eq!(gate.take_refused(), ["10.0.0.5", "169.254.0.9"]);
        }
        let gate = gate(&["inside.example.com", "10.0.0.5:80"]);
        assert_eq!(gate.resolve("inside.example.com").len(), 1);
        assert!(gate.allows(at("10.0.0.5:80")) && !gate.allows(at("10.0.0.5:22")));
    }

    #[test]
    fn ipv6_is_offered_only_where_the_host_prefers_it() {
        let gate = gate(&["*.example.com"]);
        assert_eq!(gate.resolve("four.example.com"), [at("93.184.216.34:0").ip()]);
        assert_eq!(gate.resolve("six.example.com"), [at("[2606:2800::1]:0").ip(), at("93.184.216.34:0").ip()]);
    }

    /// `through_public` are the caller's grants that only `public` allowed. No connection is made here either.
    fn with_proxy(grants: &[&str], through_public: &[&str], no_proxy: &[&str]) -> Gate {
        let parse = |list: &[&str]| Vec::from_iter(list.iter().map(|grant| grant.parse::<NetGrant>().unwrap()));
        let grants = Grants { net: parse(grants), through_public: parse(through_public), ..Grants::default() };
        let resolver = |name: &str| match name {
            "api.example.com" | "cdn.example.com" => vec![[93, 184, 216, 34].into()],
            "inside.example.com" => vec![[10, 0, 0, 5].into()],
            "both.example.com" => vec![[10, 0, 0, 5].into(), [93, 184, 216, 34].into()],
            _ => Vec::new(),
        };
        let proxied = Proxied::new("http://127.0.0.1:1".parse().unwrap(), parse(no_proxy), false, &grants);
        Gate { proxied: Some(proxied), ..Gate::new(grants.net, Arc::new(resolver)) }
    }

    fn way_to(gate: &Gate, name: &str, port: u16) -> String {
        let to = gate.resolve(name).first().map(|address| SocketAddr::new(*address, port));
        match to.filter(|to| gate.allows(*to)).map(|to| gate.route(to)) {
            None | Some(Route::Refused) => "refused".into(),
            Some(Route::Direct) => "direct".into(),
            Some(Route::Through(_, target)) => target,
        }
    }

    #[test]
    fn a_proxy_gets_a_granted_name_unless_it_is_known_to_lead_inside() {
        let gate = with_proxy(&["*.example.com:443"], &[], &[]);
        for name in ["api.example.com", "cdn.example.com", "unknown.example.com"] {
            assert_eq!(way_to(&gate, name, 443), format!("{name}:443"));
            assert_eq!(way_to(&gate, name, 80), "refused");
        }
        assert_eq!(way_to(&gate, "inside.example.com", 443), "refused");
        assert_eq!(way_to(&gate, "both.example.com", 443), "93.184.216.34:443");
    }

    #[test]
    fn under_public_a_proxy_gets_only_checked_addresses() {
        for gate in [with_proxy(&["public"], &[], &[]), with_proxy(&["*.example.com"], &["*.example.com"], &[])] {
            assert_eq!(way_to(&gate, "api.example.com", 443), "93.184.216.34:443");
            assert_eq!(way_to(&gate, "unknown.example.com", 443), "refused");
            assert_eq!(way_to(&gate, "inside.example.com", 443), "refused");
        }
        let gate = with_proxy(&["public", "*.example.com:443"], &[], &[]);
        assert_eq!(way_to(&gate, "api.example.com", 80), "93.184.216.34:80");
        assert_eq!(way_to(&gate, "unknown.example.com", 80), "refused");
    }

    #[test]
    fn an_exception_is_direct_and_grants_nothing() {
        let no_proxy = ["inside.example.com:5432", "api.example.com"];
        let gate = with_proxy(&["inside.example.com", "10.0.0.5", "cdn.example.com"], &[], &no_proxy);
        assert_eq!(way_to(&gate, "inside.example.com", 5432), "direct");
        assert_eq!(way_to(&gate, "inside.example.com", 443), "10.0.0.5:443");
        assert_eq!(way_to(&gate, "cdn.example.com", 443), "cdn.example.com:443");
        assert_eq!(way_to(&gate, "api.example.com", 443), "refused");
    }

    #[test]
    fn public_never_reaches_this_machine_by_name() {
        let gate = gate(&["public"]);
        gate.resolve("a.localhost");
        assert!(gate.allows(at("93.184.216.34:80")) && !gate.allows(at("127.0.0.1:80")));
    }
}
