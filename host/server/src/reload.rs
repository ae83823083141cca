//! Applies new settings to a running server.

use std::sync::{Arc, Mutex, PoisonError};

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use handler_host::{Error, Outcome};
use serde::Serialize;
use utoipa::ToSchema;

use crate::accounts::Accounts;
use crate::api::malformed;
use crate::sidecar::off_thread;
use crate::{Account, Sidecar, reply};

pub(crate) const PATH: &str = "/v1/reload";

/// All that a reload applies.
pub struct Configuration {
    /// Its token must be the one that the server started with.
    pub operator: Account,
    /// Each has a token of its own, and a host that acts for it.
    pub tenants: Vec<Account>,
    /// Why nothing may run, if that is so.
    pub refusal: Option<String>,
    /// The settings that have changed since the start, and that only a restart applies.
    pub needs_restart: Vec<String>,
}

/// Reads the settings again. It may block, and must change nothing.
pub(crate) type Loader = Box<dyn Fn() -> Result<Configuration, Error> + Send>;

/// The lock also keeps reloads in order.
#[derive(Default)]
pub(crate) struct Reload(pub(crate) Mutex<Option<Loader>>);

#[derive(Serialize, ToSchema)]
pub(crate) struct Reloaded {
    /// How many tenants there are now.
    tenants: usize,
    /// The settings that have changed since the start, and that only a restart applies.
    needs_restart: Vec<String>,
}

impl Accounts {
    /// It goes on if its future is dropped.
    pub(crate) async fn reload(self: Arc<Self>) -> Result<Reloaded, Error> {
        off_thread(move || {
            let loader = self.reload.0.lock().unwrap_or_else(PoisonError::into_inner);
            let load = loader.as_ref().ok_or_else(|| malformed("this host does not reload its settings"))?;
            let Configuration { operator, tenants, refusal, needs_restart } = load().inspect_err(|error| {
                tracing::error!(cause = error.message, hint = error.hint, "cannot reload, so the settings stay");
            })?;
            let reloaded = Reloaded { tenants: tenants.len(), needs_restart };
            self.operator().host.set_refusal(refusal);
            self.replace(Some(operator), tenants);
            match reloaded.needs_restart.join(", ") {
                keys if keys.is_empty() => tracing::info!(tenants = reloaded.tenants, "reloaded"),
                keys => tracing::warn!(tenants = reloaded.tenants, needs_restart = keys, "reloaded"),
            }
            Ok(reloaded)
        })
        .await
    }
}

/// Read the settings again. Only the operator may.
#[utoipa::path(
    post,
    path = "/v1/reload",
    responses(
        (status = 200, description = "The new settings apply.", body = Reloaded),
        (status = 400, description = "They were refused, and the old ones stay.", body = Outcome),
    ),
)]
pub(crate) async fn reload(State(sidecar): State<Arc<Sidecar>>) -> Response {
    let Some(accounts) = sidecar.accounts.upgrade() else {
        return reply::refusal(&sidecar, malformed("it has stopped"));
    };
    match accounts.reload().await {
        Ok(reloaded) => reply::json(StatusCode::OK, &reloaded),
        Err(mut error) => {
            error.kind = handler_host::ErrorKind::InvalidRequest;
            reply::refusal(&sidecar, error)
        }
    }
}
