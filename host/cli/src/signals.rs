//! The signals that ask a command to stop.

use std::process::ExitCode;

use handler_host::{Error, ErrorKind};
use tokio::signal::unix::{self, SignalKind};

/// A signal, by number.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Signal(u8);

impl Signal {
    const HANGUP: Self = Self(1);
    pub(crate) const INTERRUPT: Self = Self(2);
    pub(crate) const BROKEN_PIPE: Self = Self(13);
    const TERMINATE: Self = Self(15);

    /// The code that a shell gives a command that this signal ended.
    pub(crate) fn exit_code(self) -> ExitCode {
        ExitCode::from(128 + self.0)
    }
}

/// Catches Ctrl-C, TERM and HUP from its creation on, so that the command can clean up.
pub(crate) struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Needs a tokio runtime.
    pub(crate) fn catch() -> Result<Self, Error> {
        let hangup = (!is_ignored(Signal::HANGUP)).then_some(Signal::HANGUP);
        let caught = [Signal::INTERRUPT, Signal::TERMINATE].into_iter().chain(hangup).map(|signal| {
            let stream = unix::signal(SignalKind::from_raw(signal.0.into()));
            Ok((signal, stream.map_err(|why| Error::new(ErrorKind::Internal, format!("cannot catch signals: {why}")))?))
        });
        caught.collect::<Result<_, _>>().map(Self)
    }

    /// Waits for the next one. Safe to use in `select!`.
    pub(crate) async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let mut streams = self.0.iter_mut();
            let arrived = streams.find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            arrived.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}

/// Whether the parent, such as `nohup`, told this process to ignore the signal.
fn is_ignored(signal: Signal) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal.0 - 1) & 1 == 1)
}
