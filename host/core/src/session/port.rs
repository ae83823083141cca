//! The host's end of a pseudo-terminal or a pipe.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::calls::Size;

pub(super) struct Port(AsyncFd<OwnedFd>);

impl Port {
    fn new(fd: OwnedFd, interest: Interest) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        handler_sandbox::owned_async_fd(fd, interest).map(Self)
    }

    /// A terminal's master, and its slave.
    pub(super) fn terminal(size: Size) -> io::Result<(Self, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        let mut modes = termios::tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let master = Self::new(master, Interest::READABLE | Interest::WRITABLE)?;
        master.resize(size)?;
        Ok((master, slave))
    }

    /// A pipe to read from, and its other end.
    pub(super) fn reader() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = io::pipe()?;
        Ok((Self::new(ours.into(), Interest::READABLE)?, theirs.into()))
    }

    /// A pipe to write to, and its other end.
    pub(super) fn writer() -> io::Result<(Self, OwnedFd)> {
        let (theirs, ours) = io::pipe()?;
        Ok((Self::new(ours.into(), Interest::WRITABLE)?, theirs.into()))
    }

    pub(super) fn resize(&self, size: Size) -> io::Result<()> {
        Ok(termios::tcsetwinsize(
            &self.0,
            Winsize { ws_col: size.cols, ws_row: size.rows, ws_xpixel: 0, ws_ypixel: 0 },
        )?)
    }

    /// Appends some output within the vector's capacity, or says that there will be no more. Safe in `select!`.
    pub(super) async fn read(&self, output: &mut Vec<u8>) -> bool {
        // Linux reports the end of a terminal as an error.
        self.0.async_io(Interest::READABLE, |_| self.read_now(output)).await.is_ok_and(|length| length > 0)
    }

    fn read_now(&self, output: &mut Vec<u8>) -> io::Result<usize> {
        Ok(rustix::io::retry_on_intr(|| rustix::io::read(&self.0, spare_capacity(output)))?)
    }

    /// All that has been written so far. A writer that goes on cannot hold this up.
    pub(super) fn drain(&self) -> Vec<u8> {
        // A terminal counts only a part of what it holds.
        let most = rustix::io::ioctl_fionread(&self.0).map_or(0, |waiting| waiting as usize) + (128 << 10);
        let mut output = Vec::new();
        while output.len() < most {
            output.reserve(4096);
            if !self.read_now(&mut output).is_ok_and(|length| length > 0) {
                break;
            }
        }
        output
    }

    /// Says whether all of it was taken.
    pub(super) async fn write(&self, mut rest: &[u8]) -> bool {
        while !rest.is_empty() {
            let Ok(mut ready) = self.0.writable().await else { return false };
            // A terminal that has closed stays ready, and takes nothing.
            if ready.ready().is_write_closed() {
                return false;
            }
            match ready.try_io(|fd| Ok(rustix::io::write(fd, rest)?)) {
                Ok(Ok(length)) => rest = &rest[length..],
                Ok(Err(why)) if why.kind() != io::ErrorKind::Interrupted => return false,
                _ => {}
            }
        }
        true
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
