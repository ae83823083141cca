//! Messages with descriptors, between the host and the supervisor.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::protocol::{self, Event};

pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn send(socket: BorrowedFd, message: &[u8], fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(24))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !rights.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors"));
    }
    let mut send = || rustix::net::sendmsg(socket, &[IoSlice::new(message)], &mut rights, SendFlags::NOSIGNAL);
    Ok(rustix::io::retry_on_intr(&mut send).map(drop)?)
}

/// The next event. Fails with `WouldBlock` if there is none yet and `wait` is false.
pub(crate) fn receive(socket: BorrowedFd, wait: bool) -> io::Result<Event> {
    let (mut buffer, flags) = ([0; 8192], if wait { RecvFlags::empty() } else { RecvFlags::DONTWAIT });
    loop {
        match rustix::net::recv(socket, &mut buffer[..], flags) {
            // A supervisor that exits with orders unread resets the socket, but its last words are still there.
            Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
            Err(why) => return Err(why.into()),
            Ok((length, _)) => {
                return protocol::decode(&buffer[..length]).ok_or_else(|| io::Error::other("it has ended"));
            }
        }
    }
}
