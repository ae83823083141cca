//! The server's life: the loop that accepts connections, and the drain.

use std::sync::{Arc, PoisonError};
use std::time::Duration;

use handler_host::Error;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::accounts::Accounts;
use crate::client::{self, Peer};
use crate::{Account, Configuration, Listener, McpAccess, Options, Runs, Stream, connection};

/// How long the outcomes of the calls that a drain has killed may take to reach their clients.
const LAST_REPLIES: Duration = Duration::from_secs(2);
/// The pause after a failed accept, as when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The HTTP server: our own API, Dify's, Lambda's and E2B's.
pub struct Server {
    accounts: Arc<Accounts>,
}

impl Server {
    /// A server that is not listening yet. It needs a tokio runtime.
    pub fn new(
        operator: Account,
        tenants: Vec<Account>,
        options: Options,
        mcp_access: McpAccess,
        runs: Arc<Runs>,
    ) -> Self {
        let accounts = Accounts::new(operator, options, mcp_access, runs);
        accounts.replace(None, tenants);
        Self { accounts }
    }

    /// Lets it reload. `load` reads the settings again. It may block, and must change nothing.
    #[must_use]
    pub fn with_reload(self, load: impl Fn() -> Result<Configuration, Error> + Send + 'static) -> Self {
        *self.accounts.reload.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Box::new(load));
        self
    }

    /// Gives a function that starts a reload, whose result goes to the log.
    pub fn reloader(&self) -> impl Fn() + Send + 'static {
        let accounts = self.accounts.clone();
        move || drop(tokio::spawn(accounts.clone().reload()))
    }

    /// Serves until `stop` resolves, lets calls finish until the drain's time is up or `stop` resolves again, then
    /// shuts the host down.
    pub async fn run(self, listener: Listener, mut stop: impl AsyncFnMut()) {
        let sidecar = self.accounts.operator();
        sidecar.resume_runs().await;
        // As a task, so that a new connection is served on the thread that accepted it.
        let accepting = AbortOnDropHandle::new(tokio::spawn(accept(listener, self.accounts.clone())));
        stop().await;
        accepting.abort();
        let _ = accepting.await;
        tracing::info!(calls = sidecar.host.calls().len(), "draining");
        sidecar.draining.cancel();
        sidecar.tasks.close();
        tokio::select! {
            _ = timeout(sidecar.options.drain_timeout, sidecar.tasks.wait()) => {}
            () = stop() => {}
        }
        let cancelled = sidecar.host.calls().len();
        sidecar.host.shutdown().await;
        let _ = timeout(LAST_REPLIES, sidecar.tasks.wait()).await;
        let _ = timeout(LAST_REPLIES, sidecar.runs.flush()).await;
        tracing::info!(cancelled, "stopped");
    }

    /// Serves the program that started this one, until it closes the socket or `stop` resolves. All work ends with it.
    pub async fn run_private(self, socket: UnixStream, stop: impl Future<Output = ()>) {
        let sidecar = self.accounts.operator();
        sidecar.resume_runs().await;
        // As a task, so that a call starts on the thread that read it.
        let serving = client::serve(Stream::Right(socket), sidecar.clone(), Peer::Parent);
        tokio::select! {
            _ = AbortOnDropHandle::new(tokio::spawn(serving)) => {}
            () = stop => {}
        }
        sidecar.draining.cancel();
        sidecar.tasks.close();
        tokio::join!(sidecar.host.shutdown(), sidecar.tasks.wait());
        sidecar.runs.flush().await;
    }
}

async fn accept(listener: Listener, accounts: Arc<Accounts>) {
    let sidecar = accounts.operator();
    let room = Arc::new(Semaphore::new(sidecar.options.max_connections.clamp(1, Semaphore::MAX_PERMITS)));
    while let Ok(place) = room.clone().acquire_owned().await {
        match listener.accept().await {
            Ok(stream) => {
                let (accounts, shared) = (accounts.clone(), sidecar.clone());
                sidecar.tasks.spawn(async move {
                    shared.metrics.connections.inc();
                    connection::serve(stream, &accounts, &shared).await;
                    shared.metrics.connections.dec();
                    drop(place);
                });
            }
            Err(why) if why.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(why) => {
                tracing::warn!(%why, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
