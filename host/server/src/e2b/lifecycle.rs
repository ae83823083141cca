//! The calls that an account's key opens: create, connect, describe, list, extend and kill.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use axum::{Extension, Router};
use handler_host::Language;
use handler_host::session::Sessions;
use serde::Deserialize;
use serde_json::Value;

use super::failure::{Failure, Form};
use super::listing::{detail, list, ticket};
use super::registry::{Live, Origin};
use super::wishes::{INTERPRETER_TEMPLATE, Wishes};
use super::{API, Answer, ok, parse, shown};
use crate::{Sidecar, dify, guard, reply, token};

/// The SDKs' own default, in seconds.
const USUAL_TIMEOUT: u64 = 300;
/// The first parts of the paths of E2B's other services.
const OTHER_SERVICES: [&str; 9] = [
    "/templates",
    "/v2/templates",
    "/v3/templates",
    "/default-templates",
    "/snapshots",
    "/volumes",
    "/secrets",
    "/unstable",
    "/sandboxes/metrics",
];

/// What one account's sandboxes are made from.
struct Maker {
    sessions: Sessions,
    max_timeout: Duration,
    /// Held while a request that has an `Idempotency-Key` is answered.
    retries: tokio::sync::Mutex<()>,
}

impl Maker {
    fn timeout(&self, seconds: Option<u64>) -> Duration {
        Duration::from_secs(seconds.unwrap_or(USUAL_TIMEOUT)).min(self.max_timeout)
    }
}

type Caller = State<Arc<Sidecar>>;
type Id = Result<Path<String>, PathRejection>;

pub(crate) fn account_routes(
    sidecar: &Arc<Sidecar>,
    sessions: Sessions,
    max_timeout: Duration,
) -> Router<Arc<Sidecar>> {
    let mut routes = Router::new()
        .route("/sandboxes/{id}", get(describe).delete(kill))
        .route("/sandboxes/{id}/timeout", post(set_timeout));
    for version in ["", "/v2"] {
        routes = routes
            .route(&format!("{version}/sandboxes"), post(create).get(list))
            .route(&format!("{version}/sandboxes/{{id}}/connect"), post(connect))
            .route(&format!("{version}/sandboxes/{{id}}/{{*rest}}"), any(refuse));
    }
    for path in OTHER_SERVICES {
        routes = routes.route(path, any(refuse)).route(&format!("{path}/{{*rest}}"), any(refuse));
    }
    routes
        .method_not_allowed_fallback(refuse)
        .route_layer(Extension(Arc::new(Maker { sessions, max_timeout, retries: Default::default() })))
        .route_layer(from_fn_with_state(sidecar.clone(), gate))
}

/// The key without the prefix that older SDKs insist on, if it has that.
pub(crate) fn bare_key(headers: &HeaderMap) -> Option<&[u8]> {
    dify::key(headers)?.strip_prefix(b"e2b_")
}

async fn gate(State(sidecar): Caller, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let keys = [dify::key(headers), bare_key(headers), guard::bearer_token(headers)];
    let admitted = match keys.iter().flatten().any(|key| sidecar.token.matches(key)) {
        true => guard::buffer(&sidecar, request).await,
        false => Err(guard::unauthorized("the API key is missing or wrong")),
    };
    Failure::take_from(guard::pass(admitted, next).await).unwrap_or_else(|failure| {
        sidecar.record_refusal(API, failure.status, None);
        failure.render(Form::Rest)
    })
}

async fn refuse(method: Method, uri: Uri) -> Failure {
    let feature = uri.path().split('/').find_map(|part| match part {
        "pause" | "resume" | "paused-retention" => Some("pausing and resuming"),
        "fork" => Some("forking"),
        "snapshots" => Some("snapshots"),
        "metrics" => Some("the metrics of a sandbox"),
        "logs" => Some("the logs of a sandbox"),
        "network" => Some("changing the network of a running sandbox"),
        "templates" | "default-templates" => Some("building or managing templates and snapshots"),
        "volumes" => Some("volumes"),
        "secrets" => Some("stored secrets"),
        _ => None,
    });
    Failure::not_offered(&feature.map_or_else(|| format!("{method} {}", shown(uri.path())), str::to_owned))
}

async fn create(State(sidecar): Caller, maker: Extension<Arc<Maker>>, headers: HeaderMap, body: Bytes) -> Answer {
    let retry = headers.get("idempotency-key").map(|key| (token::digest(key.as_bytes()), token::digest(&body)));
    let mut _turn = None;
    if let Some((key, _)) = retry {
        _turn = Some(maker.retries.lock().await);
        let has_key = |live: &Arc<Live>| live.origin.retry.is_some_and(|(own, _)| own == key);
        match sidecar.sandboxes.all().into_iter().find(|live| live.belongs_to(&sidecar) && has_key(live)) {
            Some(live) if live.origin.retry == retry => return Ok(reply::json(StatusCode::CREATED, &ticket(&live))),
            Some(_) => return Err(Failure::new(StatusCode::CONFLICT, "the idempotency key is another request's")),
            None => {}
        }
    }
    let wishes: Wishes = parse(body).await?;
    let sandbox = maker.sessions.sandbox(wishes.options(&sidecar.catalog, &maker.sessions)?).await?;
    if wishes.template() == INTERPRETER_TEMPLATE
        && let Ok(context) = sandbox.default_context(Language::Python)
    {
        // If this fails, the first cell tries again and says why.
        tokio::spawn(async move { context.warm().await });
    }
    let (timeout, template) = (maker.timeout(wishes.timeout), wishes.template().to_owned());
    let origin = Origin { template, metadata: wishes.metadata.unwrap_or_default(), retry };
    let live = sidecar.sandboxes.add(&sidecar, sandbox, origin, timeout)?;
    Ok(reply::json(StatusCode::CREATED, &ticket(&live)))
}

/// Another account's sandbox looks like one that never was.
fn find(sidecar: &Sidecar, id: Id) -> Result<Arc<Live>, Failure> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let found = sidecar.sandboxes.get(&id).filter(|live| live.belongs_to(sidecar));
    found.ok_or_else(|| Failure::not_found(format!("the sandbox {:?} was not found", shown(&id))))
}

/// A caller who has lost the right to sessions may still see and kill its sandboxes, but not keep them alive.
fn find_to_extend(sidecar: &Sidecar, id: Id) -> Result<Arc<Live>, Failure> {
    match sidecar.catalog.ceiling().allow_sessions {
        true => find(sidecar, id),
        false => Err(Failure::new(StatusCode::FORBIDDEN, "this caller may not use sessions")),
    }
}

async fn describe(State(sidecar): Caller, id: Id) -> Answer {
    ok(&detail(&*find(&sidecar, id)?))
}

async fn kill(State(sidecar): Caller, id: Id) -> Answer {
    find(&sidecar, id)?.sandbox.kill().await;
    Ok(StatusCode::NO_CONTENT.into_response())
}

#[derive(Deserialize)]
struct Connecting {
    timeout: Option<u64>,
    #[serde(rename = "memoryMB")]
    memory: Option<Value>,
}

async fn connect(State(sidecar): Caller, maker: Extension<Arc<Maker>>, id: Id, body: Bytes) -> Answer {
    let (live, Connecting { timeout, memory }) = (find_to_extend(&sidecar, id)?, parse(body).await?);
    if memory.is_some() {
        return Err(Failure::not_offered("changing the memory of a running sandbox"));
    }
    live.set_timeout(maker.timeout(timeout), false);
    ok(&ticket(&live))
}

#[derive(Deserialize)]
struct Timeout {
    timeout: u64,
}

async fn set_timeout(State(sidecar): Caller, maker: Extension<Arc<Maker>>, id: Id, body: Bytes) -> Answer {
    let (live, Timeout { timeout }) = (find_to_extend(&sidecar, id)?, parse(body).await?);
    live.set_timeout(maker.timeout(Some(timeout)), true);
    Ok(StatusCode::NO_CONTENT.into_response())
}
