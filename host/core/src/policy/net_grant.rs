//! One entry of `--net`: its spelling, and which hosts it covers.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// Hosts that a call may connect to: `any`, `public`, or `HOST[:PORT]`, where the host is a name, `*.` and a
/// name, or an address. Parse one from its text.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NetGrant {
    pub(crate) hosts: Hosts,
    pub(crate) port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Hosts {
    Any,
    Public,
    Name(String),
    /// Every name beneath this one, but not itself.
    Beneath(String),
    Address(IpAddr),
}

impl NetGrant {
    /// The whole network, this machine's own services included.
    pub fn any() -> Self {
        Self { hosts: Hosts::Any, port: None }
    }

    /// Every public address: not loopback, private or link-local ones.
    pub fn public() -> Self {
        Self { hosts: Hosts::Public, port: None }
    }

    pub(crate) fn has_port(&self, port: u16) -> bool {
        self.port.is_none_or(|own| own == port)
    }

    /// Whether this grant allows everything that `other` does.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        let hosts = match (&self.hosts, &other.hosts) {
            (Hosts::Any, _) => true,
            // A name reaches a private address only through a grant of that address, or as `localhost`.
            (Hosts::Public, Hosts::Name(name) | Hosts::Beneath(name)) => !is_localhost(name),
            (Hosts::Public, Hosts::Address(address)) => is_public(*address),
            (Hosts::Beneath(parent), Hosts::Name(name)) => is_beneath(name, parent),
            (Hosts::Beneath(parent), Hosts::Beneath(name)) => name == parent || is_beneath(name, parent),
            (ours, theirs) => ours == theirs,
        };
        hosts && (self.port.is_none() || self.port == other.port)
    }
}

/// Those of the `wanted` grants that no `allowed` one includes, apart from `public`.
pub(super) fn through_public<'a>(wanted: &[NetGrant], allowed: impl Iterator<Item = &'a NetGrant>) -> Vec<NetGrant> {
    let others = Vec::from_iter(allowed.filter(|grant| grant.hosts != Hosts::Public));
    wanted.iter().filter(|grant| !others.iter().any(|other| other.includes(grant))).cloned().collect()
}

pub(crate) fn is_localhost(name: &str) -> bool {
    name == "localhost" || is_beneath(name, "localhost")
}

pub(crate) fn is_beneath(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent).is_some_and(|rest| rest.ends_with('.'))
}

/// Whether an address belongs to the Internet at large, by the IANA special-purpose registries.
pub(crate) fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !matches!(
            address.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                // Azure's service for its machines' agents, which is inside every network there.
                | [168, 63, 129, 16]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 0, 0 | 2, _]
                | [192, 88, 99, _]
                | [192, 168, ..]
                | [198, 18 | 19, ..]
                | [198, 51, 100, _]
                | [203, 0, 113, _]
        ),
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 lead to the IPv4 address that they hold.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(IpAddr::V4((u32::from(high) << 16 | u32::from(low)).into()))
            }
            [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => false,
            [first, ..] => first & 0xe000 == 0x2000,
        },
    }
}

impl FromStr for NetGrant {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why: &str| {
            Error::invalid_request(format!("{text:?} is not a network grant: {why}"))
                .with_hint("write any, public, or a host such as api.example.com, *.example.com or 10.0.0.5:8080")
        };
        if text.contains('/') {
            return Err(invalid("give a host, not a URL or a range"));
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                let port = port.parse().ok().filter(|port| *port != 0);
                (host, Some(port.ok_or_else(|| invalid("the port must be from 1 to 65535"))?))
            }
            _ => (text, None),
        };
        let unbracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        if let Ok(address) = unbracketed.parse::<IpAddr>() {
            return Ok(Self { hosts: Hosts::Address(address.to_canonical()), port });
        }
        let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        let hosts = match (name.as_str(), name.strip_prefix("*.")) {
            ("any", _) if port.is_some() => return Err(invalid("`any` takes no port")),
            ("any", _) => Hosts::Any,
            ("public", _) => Hosts::Public,
            (_, Some(parent)) if is_name(parent) => Hosts::Beneath(parent.to_owned()),
            (_, None) if is_name(&name) => Hosts::Name(name),
            _ => return Err(invalid("the host is neither an ASCII name nor an address")),
        };
        Ok(Self { hosts, port })
    }
}

pub(crate) fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // Resolvers read `127.1` and `0x7f000001` as addresses.
    let last = name.rsplit('.').next().unwrap_or_default();
    let numeric = last.bytes().all(|byte| byte.is_ascii_digit()) || last.starts_with("0x");
    name.len() <= 253 && name.split('.').all(is_label) && !numeric
}

impl fmt::Display for NetGrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("any")?,
            Hosts::Public => f.write_str("public")?,
            Hosts::Name(name) => f.write_str(name)?,
            Hosts::Beneath(name) => write!(f, "*.{name}")?,
            Hosts::Address(IpAddr::V6(address)) => write!(f, "[{address}]")?,
            Hosts::Address(address) => write!(f, "{address}")?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl TryFrom<String> for NetGrant {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<NetGrant> for String {
    fn from(grant: NetGrant) -> Self {
        grant.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn includes(ours: &str, theirs: &str) -> bool {
        ours.parse::<NetGrant>().unwrap().includes(&theirs.parse().unwrap())
    }

    #[test]
    fn a_grant_includes_only_narrower_ones() {
        for (wide, narrow) in [
            ("any", "public"),
            ("public", "api.example.com:443"),
            ("*.example.com", "A.B.Example.com."),
            ("*.example.com", "*.a.example.com"),
            ("example.com", "example.com:443"),
            ("::1", "[::1]:80"),
        ] {
            assert!(includes(wide, narrow), "{wide} includes {narrow}");
            assert!(!includes(narrow, wide), "{narrow} does not include {wide}");
        }
        for (ours, theirs) in [
            ("*.example.com", "example.com"),
            ("*.example.com", "badexample.com"),
            ("public", "localhost"),
            ("public", "10.0.0.5"),
            ("example.com:443", "example.com:80"),
        ] {
            assert!(!includes(ours, theirs), "{ours} does not include {theirs}");
        }
    }

    #[test]
    fn malformed_grants_are_refused() {
        for text in ["", "*", "a..b", "https://a.b", "10.0.0.0/8", "a.b:0", "a.b:x", "any:80", "127.1", "a.*.b", "é.fr"]
        {
            assert!(text.parse::<NetGrant>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn special_addresses_are_not_public() {
        let special = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 168.63.129.16 \
                       169.254.0.9 172.31.0.1 192.168.1.1 198.18.0.1 224.0.0.1 \
                       255.255.255.255 :: ::1 fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:7f00:1::";
        for address in special.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in ["93.184.216.34", "172.32.0.1", "100.128.0.1", "2606:2800::1", "64:ff9b::5db8:d822"] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
