//! The outbound proxy's address and credentials.

use std::ffi::OsStr;
use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::policy::net_grant::is_name;
use crate::{Error, lock};

/// The proxies of all hosts in this process, since they all inherit from its one environment.
static IN_USE: Mutex<Vec<Proxy>> = Mutex::new(Vec::new());

/// An HTTP proxy, for [`HostBuilder::proxy`](crate::HostBuilder::proxy). It prints without its credentials.
///
/// ```
/// let proxy: handler_host::Proxy = "http://ada:p%40ss@proxy.internal:3128".parse()?;
/// assert_eq!(proxy.to_string(), "http://proxy.internal:3128");
/// # Ok::<(), handler_host::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Proxy {
    /// `HOST:PORT`.
    pub(crate) address: String,
    credentials: Option<Credentials>,
}

#[derive(Clone, PartialEq, Eq)]
struct Credentials {
    user: Vec<u8>,
    password: Vec<u8>,
}

impl Proxy {
    /// What follows `Basic` in the `Proxy-Authorization` header.
    pub(crate) fn basic_token(&self) -> Option<String> {
        let Credentials { user, password } = self.credentials.as_ref()?;
        Some(BASE64_STANDARD.encode([&user[..], b":", &password[..]].concat()))
    }

    /// The URL with its credentials.
    pub fn expose(&self) -> String {
        let Some(Credentials { user, password }) = &self.credentials else { return self.to_string() };
        let (user, password) = (percent_encode(user, NON_ALPHANUMERIC), percent_encode(password, NON_ALPHANUMERIC));
        format!("http://{user}:{password}@{}", self.address)
    }

    /// Whether an environment variable with this value would give the credentials away.
    pub fn is_revealed_by(&self, value: &OsStr) -> bool {
        let Some(Credentials { user, password }) = &self.credentials else { return false };
        // Some proxies take a key in the place of the user.
        let secret = if password.is_empty() { user } else { password };
        let in_urls = if password.is_empty() {
            vec![[&user[..], b"@"].concat(), [&user[..], b":@"].concat()]
        } else {
            vec![[&user[..], b":", &password[..]].concat()]
        };
        let forms = Vec::from_iter(in_urls.into_iter().chain(self.basic_token().map(String::into_bytes)));
        let raw = value.as_encoded_bytes();
        let decoded = Vec::from_iter(percent_encoding::percent_decode(raw));
        [raw, &decoded[..]]
            .into_iter()
            .any(|text| text == &secret[..] || forms.iter().any(|form| memchr::memmem::find(text, form).is_some()))
    }

    /// Whether this is a URL of the same proxy, with any credentials. Clients also take one with a port and no scheme.
    pub(crate) fn is_named_by(&self, value: &OsStr) -> bool {
        let text = value.to_string_lossy();
        let scheme = if text.contains(':') && !text.contains("://") { "http://" } else { "" };
        format!("{scheme}{text}").parse::<Self>().is_ok_and(|named| named.address == self.address)
    }

    /// Keeps its credentials out of what calls inherit, from now on.
    pub(crate) fn withhold(&self) {
        let mut in_use = lock(&IN_USE);
        if !in_use.contains(self) {
            in_use.push(self.clone());
        }
    }
}

/// Whether a call that inherits the host's variables may have one with this value. Behind the gate, one that merely
/// names the proxy is left out too: a client would try to connect there by itself, and be refused.
pub(crate) fn may_inherit(value: &OsStr, is_gated: bool) -> bool {
    !lock(&IN_USE).iter().any(|proxy| proxy.is_revealed_by(value) || (is_gated && proxy.is_named_by(value)))
}

impl FromStr for Proxy {
    type Err = Error;

    /// Parses `http://[USER[:PASSWORD]@]HOST[:PORT]`. An error never quotes the text, as any part may be the password.
    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why: &str| {
            Error::invalid_request(format!("the proxy's URL is not valid: {why}"))
                .with_hint("write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, and percent-encode the password")
        };
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(invalid("it must start with http://, as proxies that need TLS or SOCKS are not supported"));
        }
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        if rest.contains(['/', '?', '#']) {
            return Err(invalid("it has a path, a query or a fragment"));
        }
        let (login, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (host, port) = address.rsplit_once(':').filter(|_| !address.ends_with(']')).unwrap_or((address, "80"));
        let port = port.parse::<u16>().ok().filter(|port| *port != 0);
        let port = port.ok_or_else(|| invalid("the port must be from 1 to 65535"))?;
        let in_brackets = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_address =
            host.parse::<Ipv4Addr>().is_ok() || in_brackets.is_some_and(|it| it.parse::<Ipv6Addr>().is_ok());
        if !is_address && !is_name(host.strip_suffix('.').unwrap_or(host)) {
            return Err(invalid("the host is neither an ASCII name nor an address"));
        }
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let [user, password] = [user, password].map(|part| Vec::from_iter(percent_decode_str(part)));
        if user.contains(&b':') {
            return Err(invalid("Basic credentials cannot have a colon in the user's name"));
        }
        let credentials = (!user.is_empty() || !password.is_empty()).then_some(Credentials { user, password });
        Ok(Self { address: format!("{}:{port}", host.to_ascii_lowercase()), credentials })
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http://{}", self.address)
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Proxy({self})")
    }
}
