//! Addresses and sockets: TCP or Unix.

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use handler_host::{Error, ErrorKind};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};
use tokio_util::either::Either;

/// Room for a burst of connections. The kernel cuts it to `somaxconn`.
const BACKLOG: u32 = 4096;

/// A connection of either kind.
pub type Stream = Either<TcpStream, UnixStream>;

/// Where a server listens: `HOST:PORT` or `unix:PATH`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Address {
    /// A TCP port.
    Tcp(SocketAddr),
    /// A Unix socket, by its absolute path.
    Unix(PathBuf),
}

impl Address {
    /// Opens a connection.
    pub async fn connect(&self) -> io::Result<Stream> {
        match self {
            Self::Tcp(address) => TcpStream::connect(address).await.map(without_delay),
            Self::Unix(path) => UnixStream::connect(path).await.map(Either::Right),
        }
    }

    /// The address that a client on this machine should use.
    pub(crate) fn reachable(&self) -> Self {
        match *self {
            Self::Tcp(SocketAddr::V4(any)) if any.ip().is_unspecified() => {
                Self::Tcp((Ipv4Addr::LOCALHOST, any.port()).into())
            }
            Self::Tcp(SocketAddr::V6(any)) if any.ip().is_unspecified() => {
                Self::Tcp((Ipv6Addr::LOCALHOST, any.port()).into())
            }
            _ => self.clone(),
        }
    }
}

impl Default for Address {
    /// Loopback, on the port that Dify expects.
    fn default() -> Self {
        Self::Tcp((Ipv4Addr::LOCALHOST, 8194).into())
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let address = match text.strip_prefix("unix:") {
            Some(path) => std::path::absolute(path).map(Self::Unix),
            None => text.to_socket_addrs().and_then(|found| {
                found.min_by_key(SocketAddr::is_ipv6).map(Self::Tcp).ok_or(io::ErrorKind::NotFound.into())
            }),
        };
        address.map_err(|why| {
            Error::new(ErrorKind::InvalidRequest, format!("{text:?} is not HOST:PORT or unix:PATH: {why}"))
                .with_hint("write 127.0.0.1:8194, 0.0.0.0:8194 or unix:/run/handler.sock")
        })
    }
}

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// A bound socket. Dropping it removes a Unix socket's file.
#[derive(Debug)]
pub struct Listener {
    socket: Either<TcpListener, UnixListener>,
    address: Address,
}

impl Listener {
    /// Starts to listen, on the current tokio runtime. With port 0 the kernel picks one.
    pub async fn bind(address: &Address) -> Result<Self, Error> {
        let bound = match address {
            Address::Tcp(address) => bind_tcp(*address),
            Address::Unix(path) => bind_unix(path).await,
        };
        bound.map_err(|why| {
            Error::new(ErrorKind::Unavailable, format!("cannot listen on {address}: {why}"))
                .with_hint("choose another address with --listen")
        })
    }

    /// Where it really listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) async fn accept(&self) -> io::Result<Stream> {
        Ok(match &self.socket {
            Either::Left(tcp) => without_delay(tcp.accept().await?.0),
            Either::Right(unix) => Either::Right(unix.accept().await?.0),
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            let _ = std::fs::remove_file(path);
        }
    }
}

fn without_delay(stream: TcpStream) -> Stream {
    // This fails only on a connection that is already gone, which its first read reports.
    let _ = stream.set_nodelay(true);
    Either::Left(stream)
}

fn bind_tcp(address: SocketAddr) -> io::Result<Listener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let socket = socket.listen(BACKLOG)?;
    Ok(Listener { address: Address::Tcp(socket.local_addr()?), socket: Either::Left(socket) })
}

async fn bind_unix(path: &Path) -> io::Result<Listener> {
    // A server that was killed leaves its socket behind. Any other file there is not ours to remove.
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket())
        && UnixStream::connect(path).await.is_err_and(|why| why.kind() == io::ErrorKind::ConnectionRefused)
    {
        std::fs::remove_file(path)?;
    }
    Ok(Listener { socket: Either::Right(UnixListener::bind(path)?), address: Address::Unix(path.into()) })
}
