//! The gate: the broker checks each address, connects by itself, and puts that socket in the place of the caller's.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::loopback::Loopback;
use super::notes::{Notes, State};
use super::registry::Member;
use super::{Answer, Caller, Registry, dns, unix};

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
    /// Makes an allowed connection through a proxy, or gives none if the broker is to connect directly.
    ///
    /// The tree gets the error's errno. `is_wanted` says whether it still waits.
    fn tunnel(&self, address: SocketAddr, is_wanted: &dyn Fn() -> bool) -> Option<io::Result<TcpStream>>;
}

struct CountedThread(Arc<AtomicUsize>);

impl Drop for CountedThread {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

enum Address {
    Internet(SocketAddr),
    /// A path, which is empty for an abstract name.
    Unix(Vec<u8>),
}

/// Serves `connect`, `bind` or `listen` on a thread of its own. `maker` is where to ask for sockets, if anywhere.
pub(super) fn serve(caller: Caller, registry: &Arc<Registry>, maker: Option<Arc<OwnedFd>>) {
    let Some(member) = registry.member(caller.pid()) else { return caller.answer(Err(Errno::ACCESS.into())) };
    let (busy, counted) = (member.threads.fetch_add(1, Ordering::Relaxed), CountedThread(member.threads.clone()));
    let (caller, registry) = (Arc::new(caller), registry.clone());
    let waiting = caller.clone();
    let work = move || {
        let _counted = counted;
        let loopback = Loopback { caller: &waiting, notes: &member.notes, maker: maker.as_deref() };
        Request { caller: &waiting, registry: &registry, member: &member, loopback }.serve();
    };
    if busy >= MAX_THREADS || std::thread::Builder::new().name("handler-connect".into()).spawn(work).is_err() {
        caller.answer(Err(Errno::NOBUFS.into()));
    }
}

struct Request<'a> {
    caller: &'a Caller,
    registry: &'a Registry,
    member: &'a Member,
    loopback: Loopback<'a>,
}

impl Request<'_> {
    fn serve(&self) {
        let caller = self.caller;
        let done = match caller.number() {
            libc::SYS_listen => self.listen(),
            libc::SYS_bind => match address(caller) {
                Ok(Address::Internet(address)) => return caller.answer(self.loopback.bind(address)),
                // A socket that is only bound reaches nothing, so it does no harm if the arguments change meanwhile.
                _ => return caller.answer(Ok(Answer::GoOn)),
            },
            _ => match (address(caller), &self.member.gate) {
                (Err(why), _) => Err(why),
                (Ok(Address::Unix(path)), _) => unix::connect(caller, self.registry, self.member, &path),
                (Ok(Address::Internet(_)), None) => Err(Errno::ACCESS.into()),
                // Whichever name server the tree believes in, the gate answers.
                (Ok(Address::Internet(address)), Some(gate)) if address.port() == DNS_PORT => {
                    return self.answer_queries(&**gate);
                }
                (Ok(Address::Internet(address)), Some(gate)) => self.connect(&**gate, address),
            },
        };
        caller.answer(done.map(|()| Answer::Done));
    }

    fn listen(&self) -> io::Result<()> {
        match unix::socket_of(self.caller) {
            Some(socket) => unix::listen(&socket, self.caller.int(1)),
            None if self.registry.private_network => self.loopback.listen(),
            None => Err(Errno::ACCESS.into()),
        }
    }

    fn answer_queries(&self, gate: &dyn Gate) {
        let pair = UnixStream::pair();
        match pair.and_then(|(ours, theirs)| self.caller.replace_socket(theirs.as_fd()).map(|()| ours)) {
            Ok(stream) => {
                self.caller.answer(Ok(Answer::Done));
                dns::serve(stream, gate);
            }
            Err(why) => self.caller.answer(Err(why)),
        }
    }

    fn connect(&self, gate: &dyn Gate, address: SocketAddr) -> io::Result<()> {
        let (caller, notes) = (self.caller, &*self.member.notes);
        let plain = SocketAddr::new(address.ip().to_canonical(), address.port());
        let is_allowed = gate.allows(plain);
        let is_own = self.registry.private_network && plain.ip().is_loopback();
        if !is_allowed && !is_own {
            gate.refused(plain);
            return Err(Errno::ACCESS.into());
        }
        require_unconnected(caller, notes)?;
        if !is_allowed {
            return self.loopback.connect(address).inspect_err(|why| {
                if Errno::from_io_error(why) != Some(Errno::INPROGRESS) {
                    gate.refused(plain);
                }
            });
        }
        // Even a caller that does not block waits for this, as it must have no part in the talk with the proxy.
        if let Some(tunnel) = gate.tunnel(plain, &|| caller.still_waits().is_ok()) {
            let socket = OwnedFd::from(tunnel?);
            notes.copy_options(caller, &socket)?;
            return notes.replace(caller, &socket, State::Connected);
        }
        let socket = tcp_socket(family_of(address))?;
        notes.copy_options(caller, &socket)?;
        hand_over(caller, notes, &socket, address, rustix::net::connect(&socket, &address))
    }
}

/// The address that `connect` or `bind` was given.
fn address(caller: &Caller) -> io::Result<Address> {
    let bytes = caller.bytes(1, usize::try_from(caller.int(2)).map_err(|_| Errno::INVAL)?.min(128))?;
    let (family, rest) = bytes.split_first_chunk().ok_or(Errno::INVAL)?;
    let address = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_UNIX => return Ok(Address::Unix(rest.iter().copied().take_while(|byte| *byte != 0).collect())),
        libc::AF_INET => rest.get(2..).and_then(<[u8]>::first_chunk::<4>).copied().map(IpAddr::from),
        libc::AF_INET6 => rest.get(6..).and_then(<[u8]>::first_chunk::<16>).copied().map(IpAddr::from),
        _ => return Err(Errno::AFNOSUPPORT.into()),
    };
    let (address, port) = address.zip(rest.first_chunk()).ok_or(Errno::INVAL)?;
    Ok(Address::Internet(SocketAddr::new(address, u16::from_be_bytes(*port))))
}

/// Some programs call `connect` again to learn how the first call went. That must not start a second connection.
fn require_unconnected(caller: &Caller, notes: &Notes) -> io::Result<()> {
    const SYN_SENT: &str = "02";
    let inode = caller.socket()?;
    let copy = caller.borrow(caller.int(0)).ok();
    if copy.as_ref().is_some_and(|socket| rustix::net::getpeername(socket).is_ok()) {
        return Err(Errno::ISCONN.into());
    }
    let refusal = match (notes.state(inode), copy) {
        (None | Some(State::Bound(_)), _) => return Ok(()),
        (Some(State::Connected | State::Listening), _) => Errno::ISCONN,
        (Some(State::Connecting), Some(socket)) => match sockopt::socket_error(&socket)? {
            Err(why) => why,
            // Its failure was read before, so this is a new attempt.
            Ok(()) if poll(&socket, PollFlags::OUT, 0).contains(PollFlags::HUP) => return Ok(()),
            Ok(()) => Errno::ALREADY,
        },
        (Some(State::Connecting), None) => match listed_state(caller, inode).as_deref() {
            Some(SYN_SENT) => Errno::ALREADY,
            Some(_) => Errno::ISCONN,
            // Only the socket knows why it failed, and this is by far the likeliest reason.
            None => Errno::CONNREFUSED,
        },
    };
    Err(refusal.into())
}

/// A TCP socket's state in the kernel's lists for the host's network and the caller's. A closed one is in neither.
fn listed_state(caller: &Caller, inode: u64) -> Option<String> {
    let (inode, processes) = (inode.to_string(), ["thread-self".to_owned(), caller.pid().to_string()]);
    let lists = processes.iter().flat_map(|process| ["tcp", "tcp6"].map(|list| format!("/proc/{process}/net/{list}")));
    lists.filter_map(|path| std::fs::read_to_string(path).ok()).find_map(|text| {
        let line = text.lines().find(|line| line.split_ascii_whitespace().nth(9) == Some(&inode))?;
        line.split_ascii_whitespace().nth(3).map(String::from)
    })
}

pub(super) fn family_of(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

pub(super) fn tcp_socket(family: AddressFamily) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

/// Waits for a connection for as long as the caller's socket would, and gives the caller the new socket.
pub(super) fn hand_over(
    caller: &Caller,
    notes: &Notes,
    socket: &OwnedFd,
    address: SocketAddr,
    mut connected: Result<(), Errno>,
) -> io::Result<()> {
    if caller.blocks()? {
        let (began, timeout) = (Instant::now(), sockopt::socket_timeout(socket, Timeout::Send)?);
        while connected == Err(Errno::INPROGRESS) && timeout.is_none_or(|timeout| began.elapsed() < timeout) {
            caller.still_waits()?;
            if !wait_for(socket, PollFlags::OUT).is_empty() {
                // The second call gives the result of the first.
                connected = rustix::net::connect(socket, &address);
            }
        }
    }
    match connected {
        Ok(()) => notes.replace(caller, socket, State::Connected)?,
        Err(Errno::INPROGRESS) => notes.replace(caller, socket, State::Connecting)?,
        Err(_) => {}
    }
    Ok(connected?)
}

/// Waits a moment, and gives the events that came.
pub(super) fn wait_for(socket: &OwnedFd, events: PollFlags) -> PollFlags {
    poll(socket, events, 100)
}

fn poll(socket: &OwnedFd, events: PollFlags, milliseconds: i64) -> PollFlags {
    let mut fds = [PollFd::new(socket, events)];
    let _ = rustix::event::poll(&mut fds, Some(&Timespec { tv_sec: 0, tv_nsec: milliseconds * 1_000_000 }));
    fds[0].revents()
}
