//! The operator and the tenants. Each has routes of its own, and a request's token chooses among them.
//!
//! A route therefore knows nothing of tenants: all that it can reach is its own caller's.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::HeaderMap;
use axum::middleware::from_fn_with_state;
use axum::response::Response;
use axum::routing::{get, post};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use tokio_util::sync::CancellationToken;

use crate::mcp::McpRoute;
use crate::reload::{self, Reload};
use crate::sessions::SessionRoutes;
use crate::{McpAccess, Options, Runs, Sidecar, Token, Tools, api, dify, e2b, guard, lambda, token};

/// The holder of one token: the operator, or the tenant that its host acts for.
pub struct Account {
    pub(crate) token: Token,
    pub(crate) tools: Tools,
    max_sandbox_timeout: Duration,
}

impl Account {
    /// The tools bring its host, catalog and sessions.
    pub fn new(token: Token, tools: Tools) -> Self {
        Self { token, tools, max_sandbox_timeout: Duration::from_secs(86_400) }
    }

    /// Sets the longest timeout that its E2B sandboxes may be given. The default is a day.
    #[must_use]
    pub fn with_max_sandbox_timeout(mut self, timeout: Duration) -> Self {
        self.max_sandbox_timeout = timeout;
        self
    }
}

/// An account as it is being served.
struct Served {
    sidecar: Arc<Sidecar>,
    router: Router,
    kept: Kept,
}

/// What an account keeps through a reload.
#[derive(Clone)]
struct Kept {
    sessions: SessionRoutes,
    mcp: McpRoute,
    /// Cancelled by a drain, or once the tenant is gone.
    ending: CancellationToken,
}

struct Table {
    operator: Arc<Served>,
    tenants: HashMap<String, Arc<Served>>,
    /// By digest, so that the time of a search says nothing of any token.
    by_token: HashMap<token::Digest, Arc<Served>>,
}

pub(crate) struct Accounts {
    table: RwLock<Arc<Table>>,
    mcp_access: McpAccess,
    /// For the requests that a sandbox's own tokens open, whoever owns it.
    in_sandboxes: Router,
    pub(crate) reload: Reload,
}

impl Accounts {
    pub(crate) fn new(operator: Account, options: Options, mcp_access: McpAccess, runs: Arc<Runs>) -> Arc<Self> {
        Arc::new_cyclic(|accounts| {
            let first = Sidecar::new(&operator, accounts.clone(), options, runs);
            let operator = Served::new(operator, &first, None, &mcp_access);
            let table = Table { operator, tenants: HashMap::new(), by_token: HashMap::new() };
            let in_sandboxes = e2b::sandbox_router(Arc::new(first));
            Self { table: RwLock::new(Arc::new(table)), mcp_access, in_sandboxes, reload: Reload::default() }
        })
    }

    fn table(&self) -> Arc<Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(crate) fn operator(&self) -> Arc<Sidecar> {
        self.table().operator.sidecar.clone()
    }

    /// The current one of a tenant, or of the operator.
    pub(crate) fn sidecar(&self, tenant: Option<&str>) -> Option<Arc<Sidecar>> {
        let table = self.table();
        tenant.map_or(Some(&table.operator), |name| table.tenants.get(name)).map(|served| served.sidecar.clone())
    }

    /// The sessions of a tenant, or of the operator.
    pub(crate) fn sessions(&self, tenant: Option<&str>) -> Option<SessionRoutes> {
        let table = self.table();
        tenant.map_or(Some(&table.operator), |name| table.tenants.get(name)).map(|served| served.kept.sessions.clone())
    }

    /// Serves these in place of the present ones. Only one caller at a time may do so.
    pub(crate) fn replace(&self, operator: Option<Account>, tenants: Vec<Account>) {
        let old = self.table();
        let serve = |account, before| Served::new(account, &old.operator.sidecar, before, &self.mcp_access);
        let operator = operator.map_or_else(|| old.operator.clone(), |account| serve(account, Some(&*old.operator)));
        let mut new = Table { operator, tenants: HashMap::new(), by_token: HashMap::new() };
        for account in tenants {
            let name = account.tools.host.tenant().unwrap_or_default().to_owned();
            let served = serve(account, old.tenants.get(&name).map(Arc::as_ref));
            new.by_token.insert(served.sidecar.token.digest(), served.clone());
            new.tenants.insert(name, served);
        }
        let new = Arc::new(new);
        *self.table.write().unwrap_or_else(PoisonError::into_inner) = new.clone();
        for (name, before) in &old.tenants {
            let now = new.tenants.get(name);
            if now.is_none_or(|now| now.sidecar.token.digest() != before.sidecar.token.digest()) {
                before.sidecar.host.revoke();
                before.sidecar.revoked.cancel();
            }
            if now.is_none() {
                before.kept.ending.cancel();
            }
        }
    }

    /// Hands a request to the routes of the account that it claims to be from. Those check the claim.
    pub(crate) fn answer<B>(&self, request: Request<B>) -> impl Future<Output = Response> + Send + use<B>
    where
        B: axum::body::HttpBody<Data = bytes::Bytes, Error: Into<axum::BoxError>> + Send + 'static,
    {
        let table = self.table();
        let router = match e2b::is_for_sandbox(request.uri(), request.headers()) {
            true => self.in_sandboxes.clone(),
            false => table.tenant_of(request.headers()).unwrap_or(&table.operator).router.clone(),
        };
        let response = TowerToHyperService::new(router).call(request);
        async {
            let Ok(response) = response.await;
            response
        }
    }
}

impl Table {
    fn tenant_of(&self, headers: &HeaderMap) -> Option<&Arc<Served>> {
        if self.tenants.is_empty() {
            return None;
        }
        let mut tokens =
            guard::bearer_token(headers).into_iter().chain(dify::key(headers)).chain(e2b::bare_key(headers));
        let by_token = tokens.find_map(|offered| self.by_token.get(&token::digest(offered)));
        by_token.or_else(|| self.tenants.get(lambda::key_id(headers)?))
    }
}

impl Served {
    fn new(account: Account, shared: &Sidecar, before: Option<&Self>, mcp_access: &McpAccess) -> Arc<Self> {
        let Account { token, mut tools, max_sandbox_timeout } = account;
        let same_token = before.filter(|before| before.sidecar.token.digest() == token.digest());
        let revoked = same_token.map_or_else(CancellationToken::new, |before| before.sidecar.revoked.clone());
        let (host, catalog) = (tools.host.clone(), tools.catalog.clone());
        let admitted_bodies = match before {
            Some(before) => before.sidecar.admitted_bodies.clone(),
            None if host.tenant().is_some() => shared.admitted_bodies.part(),
            None => shared.admitted_bodies.clone(),
        };
        let sidecar = Arc::new(Sidecar { host, catalog, token, revoked, admitted_bodies, ..shared.clone() });
        tools.sidecar = Some(sidecar.clone());
        if let Some(Self { kept, .. }) = before {
            tools.sessions = kept.sessions.reconfigure(&tools.sessions);
        }
        let e2b = e2b::account_routes(&sidecar, tools.sessions.clone(), max_sandbox_timeout);
        let kept = match before {
            Some(Self { kept, .. }) => {
                kept.mcp.replace_tools(tools);
                kept.clone()
            }
            None => {
                let ending = sidecar.draining.child_token();
                let sessions = SessionRoutes::new(tools.sessions.clone(), &sidecar, &ending);
                Kept { sessions, mcp: McpRoute::new(tools, mcp_access.clone(), &sidecar, &ending), ending }
            }
        };
        Arc::new(Self { router: router(&sidecar, &kept, e2b), sidecar, kept })
    }
}

fn router(sidecar: &Arc<Sidecar>, kept: &Kept, e2b: Router<Arc<Sidecar>>) -> Router {
    api::routes()
        .route(reload::PATH, post(reload::reload))
        .merge(kept.sessions.routes())
        .merge(kept.mcp.routes())
        .fallback(api::no_such_route)
        .method_not_allowed_fallback(api::wrong_method)
        .layer(from_fn_with_state(sidecar.clone(), guard::bearer))
        .merge(dify::routes().route_layer(from_fn_with_state(sidecar.clone(), dify::gate)))
        .merge(lambda::routes().route_layer(from_fn_with_state(sidecar.clone(), lambda::gate)))
        .merge(e2b)
        .route("/healthz", get(api::live))
        .route("/health", get(api::live))
        .layer(axum::middleware::from_fn(crate::traces::layer))
        // The gates have applied the operator's limit.
        .layer(DefaultBodyLimit::disable())
        .with_state(sidecar.clone())
}
