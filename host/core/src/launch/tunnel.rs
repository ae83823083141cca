//! Asks an HTTP proxy for a tunnel (RFC 9110, section 9.3.6).

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::Proxy;

/// How long the proxy has to take the connection and to answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// How often to see whether the tunnel is still wanted.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_HEAD: usize = 32 << 10;

pub(super) enum Failure {
    Unreachable(io::Error),
    Status(u16),
    Closed,
    NotHttp,
    Silent,
    /// The code stopped waiting, or was stopped.
    Abandoned,
}

impl Failure {
    /// What `connect` fails with in the sandbox.
    pub(super) fn errno(&self) -> Errno {
        if matches!(self, Self::Silent | Self::Abandoned) { Errno::TIMEDOUT } else { Errno::CONNREFUSED }
    }

    pub(super) fn describe(&self, proxy: &Proxy, target: &str) -> String {
        format!("no connection was made to {target}, as {}", self.cause(proxy))
    }

    /// The proxy's own words are left out, as they may repeat the request with its credentials.
    pub(super) fn cause(&self, proxy: &Proxy) -> String {
        let cause = match self {
            Self::Unreachable(why) => format!("cannot be reached: {why}"),
            Self::Status(407) if proxy.basic_token().is_some() => "refused the host's credentials (407)".into(),
            Self::Status(407) => "wants credentials, and the host's `proxy` setting has none (407)".into(),
            // Some proxies, tinyproxy among them, say this of a wrong password.
            Self::Status(401) => "refused the host's credentials (401)".into(),
            Self::Status(403) => "does not allow that host or port (403)".into(),
            Self::Status(status @ 500..) => format!("could not connect there ({status})"),
            Self::Status(status) => format!("answered CONNECT with the status {status}"),
            Self::Closed => "closed the connection without an answer".into(),
            Self::NotHttp => "gave an answer that is not HTTP".into(),
            Self::Silent => format!("did not answer within {} s", PATIENCE.as_secs()),
            Self::Abandoned => "had not answered yet".into(),
        };
        format!("the proxy {proxy} {cause}")
    }
}

/// A connection on which the next byte each way is the target's. `target` is a checked name or an address, and a port.
pub(super) fn open(proxy: &Proxy, target: &str, is_wanted: &dyn Fn() -> bool) -> Result<TcpStream, Failure> {
    let deadline = Instant::now() + PATIENCE;
    let stream = connect(proxy, deadline).map_err(Failure::Unreachable)?;
    let set_timeouts = |read, write| {
        stream.set_read_timeout(read).and_then(|()| stream.set_write_timeout(write)).map_err(Failure::Unreachable)
    };
    set_timeouts(Some(LOOK_INTERVAL), Some(PATIENCE))?;
    let login = proxy.basic_token().map(|token| format!("Proxy-Authorization: Basic {token}\r\n")).unwrap_or_default();
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n");
    (&stream).write_all(request.as_bytes()).map_err(|_| Failure::Closed)?;
    loop {
        match status_of(&read_head(&stream, deadline, is_wanted)?).ok_or(Failure::NotHttp)? {
            100..200 => {}
            200..300 => break,
            status => return Err(Failure::Status(status)),
        }
    }
    // The socket becomes the call's, which has asked for no timeouts.
    set_timeouts(None, None)?;
    Ok(stream)
}

fn connect(proxy: &Proxy, deadline: Instant) -> io::Result<TcpStream> {
    let addresses = Vec::from_iter(proxy.address.to_socket_addrs()?);
    let mut failure = io::Error::other("its name has no address");
    for (tried, address) in addresses.iter().enumerate() {
        // An address that never answers must leave time for the others.
        let share = deadline.saturating_duration_since(Instant::now()) / (addresses.len() - tried) as u32;
        match TcpStream::connect_timeout(address, share.max(LOOK_INTERVAL)) {
            Ok(stream) => return Ok(stream),
            Err(why) => failure = why,
        }
    }
    Err(failure)
}

/// Reads a byte at a time, as what follows the head belongs to the call.
fn read_head(mut stream: &TcpStream, deadline: Instant, is_wanted: &dyn Fn() -> bool) -> Result<Vec<u8>, Failure> {
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if head.len() >= MAX_HEAD || !b"HTTP/1.".starts_with(&head[..head.len().min(7)]) {
            return Err(Failure::NotHttp);
        }
        if Instant::now() >= deadline {
            return Err(Failure::Silent);
        }
        match stream.read(&mut byte) {
            Ok(1) => head.extend(byte),
            Err(why) if matches!(why.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                if !is_wanted() {
                    return Err(Failure::Abandoned);
                }
            }
            Ok(_) | Err(_) => return Err(Failure::Closed),
        }
    }
    Ok(head)
}

fn status_of(head: &[u8]) -> Option<u16> {
    let status = head.split(u8::is_ascii_whitespace).nth(1)?;
    str::from_utf8(status).ok()?.parse().ok().filter(|status| (100..600).contains(status))
}
