//! `handler serve --private`: a host for one program, which has no port and no token and ends when that program does.

use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Duration;

use handler_host::{Error, Limits, NetGrant};
use handler_server::{McpAccess, Runs, Server, Token};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, getppid, pidfd_open};
use tracing::level_filters::LevelFilter;

use super::{accounts, daemon};
use crate::commands::session::settings::{own_sessions, sessions_builder};
use crate::exit::invalid;
use crate::settings::{Pause, Settings, Size};
use crate::signals::Signals;

const ANY_TIME: Duration = Duration::from_secs(365 * 86_400);
const ANY_SIZE: u64 = 1 << 50;
/// The caller bounds its own calls, and one that waits for a host function keeps its slot.
const SLOTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub(super) fn main(mut settings: Settings, stores_runs: bool) -> Result<ExitCode, Error> {
    let socket = take_stdin().map_err(|why| {
        invalid(format!("--private needs a Unix socket as its stdin: {why}"))
            .with_hint("let one of the clients start it, or leave --private out")
    })?;
    trust_the_caller(&mut settings);
    // Nobody reads its stderr until it has ended.
    settings.sections.serve.log_level = Some(LevelFilter::OFF);
    daemon::run(&settings, serve(&settings, socket, stores_runs))
}

/// Leaves nothing in its place that a child could inherit.
fn take_stdin() -> std::io::Result<UnixStream> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr()?;
    socket.set_nonblocking(true)?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    Ok(socket)
}

/// The caller is the operator, so it may ask for all that flags could give, unless the settings bound that.
fn trust_the_caller(settings: &mut Settings) {
    let grantable = &mut settings.sections.grantable;
    grantable.read.get_or_insert(vec!["/".into()]);
    grantable.write.get_or_insert(vec!["/".into()]);
    grantable.net.get_or_insert(vec![NetGrant::any()]);
    grantable.install.get_or_insert(true);
    grantable.build.get_or_insert(true);
    grantable.max_timeout.get_or_insert(ANY_TIME);
    grantable.max_grace.get_or_insert(Pause(ANY_TIME));
    grantable.max_memory.get_or_insert(Size(ANY_SIZE));
    settings.sections.serve.allow_reuse.get_or_insert(true);
    settings.host.concurrency.get_or_insert(SLOTS);
}

async fn serve(settings: &Settings, socket: UnixStream, stores_runs: bool) -> Result<(), Error> {
    let mut signals = Signals::catch()?;
    let policy = settings.policy(Limits::default())?;
    let (options, catalog) = (settings.sections.serve.options(&policy), super::catalog(settings, &policy)?);
    let host = daemon::host(settings, policy, []);
    let sessions = own_sessions(sessions_builder(settings, host.clone())?, &host, "client-sessions");
    let operator = accounts::operator(settings, Token::generate()?, &host, catalog, sessions)?;
    let socket = tokio::net::UnixStream::from_std(socket).map_err(|why| invalid(format!("cannot use stdin: {why}")))?;
    let stop = async {
        tokio::select! { _ = signals.next() => {}, () = parent_ended() => {} }
    };
    let history = settings.sections.serve.history();
    let runs = if stores_runs { Runs::open(host.places().data.as_deref(), history) } else { Runs::without_store() };
    Server::new(operator, Vec::new(), options, McpAccess::default(), runs).run_private(socket, stop).await;
    Ok(())
}

/// The socket does not tell, if the parent has forked a child that still holds it.
async fn parent_ended() {
    let parent = getppid();
    if let Some(watched) = parent.and_then(|parent| pidfd_open(parent, PidfdFlags::empty()).ok()) {
        let wait = move || rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&watched, PollFlags::IN)], None));
        if getppid() != parent || matches!(tokio::task::spawn_blocking(wait).await, Ok(Ok(_))) {
            return;
        }
    }
    std::future::pending().await
}
