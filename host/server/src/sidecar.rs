//! What every route shares.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::Duration;

use handler_host::{Error, Host};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::accounts::{Account, Accounts};
use crate::budget::Budget;
use crate::e2b::Registry;
use crate::metrics::Metrics;
use crate::{Catalog, Runs, Token};

/// The server's own limits and switches.
#[derive(Debug, Clone)]
pub struct Options {
    /// The largest request body, in bytes.
    pub max_body: u64,
    /// How much the bodies of all requests and unread responses may add up to, in bytes. One alone always fits.
    pub max_total_body: u64,
    /// How many connections may be open. Further ones wait to be accepted.
    pub max_connections: usize,
    /// How long a client may take over its headers, or stall while it sends or reads a body.
    pub client_timeout: Duration,
    /// How long calls in flight may go on once the server is told to stop.
    pub drain_timeout: Duration,
    /// Whether the `preload` of a Dify request runs before its code.
    pub dify_preload: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            // The default input limit, in base64, and the default source limit.
            max_body: 96 << 20,
            max_total_body: 1 << 30,
            max_connections: 4096,
            client_timeout: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(20),
            dify_preload: false,
        }
    }
}

/// The server as the holder of one token sees it, which its routes get with `State<Arc<Sidecar>>`. A reload replaces it.
#[derive(Clone)]
pub struct Sidecar {
    /// Runs the calls, as that caller.
    pub host: Host,
    /// Turns request bodies into requests.
    pub catalog: Catalog,
    pub(crate) token: Token,
    /// Cancelled once the token is no longer good.
    pub(crate) revoked: CancellationToken,
    /// For the bodies of requests that have shown the token, and for the responses to them.
    pub(crate) admitted_bodies: Arc<Budget>,
    // All callers share the rest.
    /// Cancelled once the server is told to stop. A response that has no end of its own should end then.
    pub draining: CancellationToken,
    pub(crate) accounts: Weak<Accounts>,
    pub(crate) options: Options,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) runs: Arc<Runs>,
    pub(crate) sandboxes: Arc<Registry>,
    /// Connections, and calls that outlive their request. The drain waits for them.
    pub(crate) tasks: TaskTracker,
    /// For bodies whose signature is not checked yet. Apart, so that strangers cannot use up the other.
    pub(crate) unverified_bodies: Arc<Budget>,
}

impl Sidecar {
    /// The operator's first.
    pub(crate) fn new(operator: &Account, accounts: Weak<Accounts>, options: Options, runs: Arc<Runs>) -> Self {
        Self {
            host: operator.tools.host.clone(),
            catalog: operator.tools.catalog.clone(),
            token: operator.token.clone(),
            revoked: CancellationToken::new(),
            draining: CancellationToken::new(),
            accounts,
            admitted_bodies: Budget::new(options.max_total_body.max(options.max_body)),
            unverified_bodies: Budget::new(options.max_body.saturating_mul(2)),
            options,
            runs,
            sandboxes: Arc::default(),
            metrics: Arc::new(Metrics::new()),
            tasks: TaskTracker::new(),
        }
    }

    /// Starts the stored runs that an earlier server left queued.
    pub(crate) async fn resume_runs(&self) {
        let accounts = self.accounts.clone();
        self.runs.resume(move |tenant| accounts.upgrade()?.sidecar(tenant)).await;
    }

    /// This caller's sidecar after any reload. One whose token was revoked stays as it is, and admits nothing.
    pub(crate) fn current(self: &Arc<Self>) -> Arc<Self> {
        let current = self.accounts.upgrade().and_then(|accounts| accounts.sidecar(self.host.tenant()));
        current.filter(|_| !self.revoked.is_cancelled()).unwrap_or_else(|| self.clone())
    }

    /// Counts bytes that a protocol keeps for some `time` after it has sent them. Fails if no room comes free.
    pub(crate) async fn count_kept(&self, bytes: usize, time: Duration) -> Result<(), Error> {
        let share = self.admitted_bodies.empty_share();
        share.wait_to_cover(bytes as u64).await?;
        if !share.is_empty() {
            tokio::spawn(async move {
                tokio::time::sleep(time).await;
                drop(share);
            });
        }
        Ok(())
    }
}

/// Does work that grows with `bytes`: in place if it is small, else where it holds up no other connection.
pub(crate) async fn sized<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes < 1 << 20 { work() } else { off_thread(work).await }
}

/// Does work that can block, as any use of a file can, where it holds up no other connection. If no thread can be had, it
/// does the work in place.
pub(crate) async fn off_thread<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(work: F) -> T {
    let (give, take) = std::sync::mpsc::sync_channel(1);
    let run = move || take.recv().ok().map(|work: F| work());
    // Tokio panics, and drops the task, if it has no thread for it and the system refuses it one.
    let task = catch_unwind(AssertUnwindSafe(|| tokio::task::spawn_blocking(run)));
    let task = match (give.send(work), task) {
        (Err(unsent), _) => return (unsent.0)(),
        (Ok(()), Ok(task)) => task,
        (Ok(()), Err(panic)) => std::panic::resume_unwind(panic),
    };
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(Some(done)) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task too.
        Ok(None) | Err(Err(_)) => std::future::pending().await,
    }
}
