//! PID 1's duties. They fall to a parent of the server, since reaping every child in the server itself would take
//! the exit statuses that the library waits for.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use handler_host::{Error, ErrorKind};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use tokio::signal::unix::{SignalKind, signal};

use crate::signals::Signals;

/// Runs this command again as a child, tells it when to stop, and reaps orphans until it ends. One that
/// `reloads` also gets SIGUSR1.
pub(crate) async fn supervise(reloads: bool) -> Result<ExitCode, Error> {
    let failed = |why| Error::new(ErrorKind::Internal, format!("cannot start the server beneath PID 1: {why}"));
    let (mut stops, mut exits) = (Signals::catch()?, signal(SignalKind::child()).map_err(failed)?);
    let mut reload = super::reload::catch_signal()?;
    let mut words = std::env::args_os();
    let name = words.next().unwrap_or_default();
    let program = std::env::current_exe().unwrap_or_else(|_| name.into());
    // In a group of its own, or Ctrl-C would reach it twice and cut the drain short.
    let server = Pid::from_child(&Command::new(program).args(words).process_group(0).spawn().map_err(failed)?);
    loop {
        tokio::select! {
            _ = stops.next() => { let _ = kill_process(server, Signal::TERM); }
            _ = reload.recv(), if reloads => { let _ = kill_process(server, Signal::USR1); }
            _ = exits.recv() => {}
        }
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG) {
            if child == server {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                return Ok(ExitCode::from(code.unwrap_or(1) as u8));
            }
        }
    }
}
