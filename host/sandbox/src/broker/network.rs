//! The gate: the broker checks each address, connects by itself, and puts that socket in the place of the caller's.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::{Answer, Caller, Registry, dns};
use crate::sys;

const DNS_PORT: u16 = 53;
/// How many threads of the host one tree can keep busy with connections and look-ups.
const MAX_THREADS: usize = 128;

/// Decides where one tree may connect. Its methods run on threads of their own, and may block.
pub trait Gate: Send + Sync {
    /// The addresses that the tree is told for a name: none if the name is refused or does not exist.
    fn resolve(&self, name: &str) -> Vec<IpAddr>;
    /// Whether the tree may connect there.
    fn allows(&self, address: SocketAddr) -> bool;
    /// Hears of a connection that failed for want of a grant.
    fn refused(&self, address: SocketAddr);
}

struct CountedThread(Arc<AtomicUsize>);

impl Drop for CountedThread {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(super) fn connect(caller: Caller, registry: &Registry) {
    let Some((gate, threads)) = registry.member(caller.pid()).and_then(|member| Some((member.gate?, member.threads)))
    else {
        return caller.answer(Err(Errno::ACCESS.into()));
    };
    let (busy, counted) = (threads.fetch_add(1, Ordering::Relaxed), CountedThread(threads));
    let (caller, private_network) = (Arc::new(caller), registry.private_network);
    let waiting = caller.clone();
    let work = move || {
        let _counted = counted;
        serve(&waiting, &*gate, private_network);
    };
    if busy >= MAX_THREADS || std::thread::Builder::new().name("handler-connect".into()).spawn(work).is_err() {
        caller.answer(Err(Errno::NOBUFS.into()));
    }
}

fn serve(caller: &Caller, gate: &dyn Gate, private_network: bool) {
    let done = match destination(caller) {
        // Whichever name server the tree believes in, the gate answers.
        Ok(address) if address.port() == DNS_PORT => match name_server(caller) {
            Ok(stream) => {
                caller.answer(Ok(Answer::Done));
                return dns::serve(stream, gate);
            }
            Err(why) => Err(why),
        },
        Ok(address) => {
            let plain = SocketAddr::new(address.ip().to_canonical(), address.port());
            if gate.allows(plain) {
                connect_outside(caller, address)
            } else {
                let own = (private_network && plain.ip().is_loopback()).then(|| connect_inside(caller, address));
                let done = own.unwrap_or_else(|| Err(Errno::ACCESS.into()));
                done.inspect_err(|why| {
                    if Errno::from_io_error(why) != Some(Errno::INPROGRESS) {
                        gate.refused(plain);
                    }
                })
            }
        }
        Err(why) => Err(why),
    };
    caller.answer(done.map(|()| Answer::Done));
}

fn destination(caller: &Caller) -> io::Result<SocketAddr> {
    let bytes = caller.bytes(1, usize::try_from(caller.int(2)).map_err(|_| Errno::INVAL)?.min(128))?;
    let (&[family_low, family_high, port_high, port_low], rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
    let address = match i32::from(u16::from_le_bytes([family_low, family_high])) {
        libc::AF_INET => rest.first_chunk::<4>().copied().map(IpAddr::from),
        libc::AF_INET6 => rest.get(4..).and_then(<[u8]>::first_chunk::<16>).copied().map(IpAddr::from),
        _ => return Err(Errno::AFNOSUPPORT.into()),
    };
    Ok(SocketAddr::new(address.ok_or(Errno::INVAL)?, u16::from_be_bytes([port_high, port_low])))
}

fn name_server(caller: &Caller) -> io::Result<UnixStream> {
    let (fd, (ours, theirs)) = (caller.int(0), UnixStream::pair()?);
    let flags = caller.flags(fd)?;
    theirs.set_nonblocking(flags.contains(OFlags::NONBLOCK))?;
    caller.replace(fd, theirs.as_fd(), flags).map(|()| ours)
}

fn tcp_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

fn connect_outside(caller: &Caller, address: SocketAddr) -> io::Result<()> {
    let (fd, socket) = (caller.int(0), tcp_socket(address)?);
    let flags = caller.flags(fd)?;
    if let Ok(old) = caller.borrow(fd) {
        if rustix::net::getpeername(&old).is_ok() {
            return Err(Errno::ISCONN.into());
        }
        sockopt::set_tcp_nodelay(&socket, sockopt::tcp_nodelay(&old)?)?;
        sockopt::set_socket_keepalive(&socket, sockopt::socket_keepalive(&old)?)?;
        for direction in [Timeout::Recv, Timeout::Send] {
            sockopt::set_socket_timeout(&socket, direction, sockopt::socket_timeout(&old, direction)?)?;
        }
    }
    let mut connected = rustix::net::connect(&socket, &address);
    if !flags.contains(OFlags::NONBLOCK) {
        while connected == Err(Errno::INPROGRESS) {
            caller.still_waits()?;
            if !wait_until_writable(&socket).is_empty() {
                // The second call gives the result of the first.
                connected = rustix::net::connect(&socket, &address);
            }
        }
        rustix::io::ioctl_fionbio(&socket, false)?;
    }
    if matches!(connected, Ok(()) | Err(Errno::INPROGRESS)) {
        caller.replace(fd, socket.as_fd(), flags)?;
    }
    Ok(connected?)
}

fn wait_until_writable(socket: &OwnedFd) -> PollFlags {
    let mut fds = [PollFd::new(socket, PollFlags::OUT)];
    let _ = rustix::event::poll(&mut fds, Some(&Timespec { tv_sec: 0, tv_nsec: 100_000_000 }));
    fds[0].revents()
}

/// The caller's socket, if it belongs to the tree's own network and not to the host's.
fn own_socket(caller: &Caller) -> io::Result<OwnedFd> {
    let (socket, hosts) = (caller.borrow(caller.int(0))?, tcp_socket(([127, 0, 0, 1], 0).into())?);
    if sys::network_of(socket.as_fd())? == sys::network_of(hosts.as_fd())? {
        return Err(Errno::ACCESS.into());
    }
    Ok(socket)
}

/// Connects to the tree's own loopback.
fn connect_inside(caller: &Caller, address: SocketAddr) -> io::Result<()> {
    let socket = own_socket(caller)?;
    match rustix::net::connect(&socket, &address) {
        Err(Errno::INPROGRESS) if wait_until_writable(&socket).contains(PollFlags::ERR) => {
            Err(Errno::CONNREFUSED.into())
        }
        connected => Ok(connected?),
    }
}

/// A socket of the host's network must never accept connections.
pub(super) fn listen(caller: &Caller) -> io::Result<()> {
    Ok(rustix::net::listen(own_socket(caller)?, caller.int(1))?)
}
