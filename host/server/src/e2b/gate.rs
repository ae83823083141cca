//! What a call into a sandbox passes: that sandbox's tokens, and its owner's limits on bodies.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Query, Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::failure::{Failure, Form};
use super::registry::{Live, Registry};
use super::{API, code, commands, filesystem, shown, transfer, watch};
use crate::{Sidecar, Token, guard};

const ID: &str = "e2b-sandbox-id";
/// Those of files and commands, and of code.
const PORTS: [&str; 2] = ["49983", "49999"];

/// The query of `/files`.
#[derive(Deserialize)]
pub(super) struct FileQuery {
    #[serde(default)]
    pub(super) path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<u64>,
}

impl FileQuery {
    pub(super) fn of(uri: &Uri) -> Result<Self, Failure> {
        Query::try_from_uri(uri).map(|Query(query)| query).map_err(|why| Failure::invalid(why.to_string()))
    }
}

/// A signed link has no header, and older SDKs name the sandbox in one when they connect with an account's key.
pub(crate) fn is_for_sandbox(uri: &Uri, headers: &HeaderMap) -> bool {
    let is_for_account = || uri.path().trim_start_matches("/v2").starts_with("/sandboxes");
    uri.path() == transfer::PATH || headers.contains_key(ID) && !is_for_account()
}

/// `shared` is any account's.
pub(crate) fn sandbox_router(shared: Arc<Sidecar>) -> Router {
    let unknown = async |method: Method, uri: Uri| Failure::not_offered(&format!("{method} {}", shown(uri.path())));
    Router::new()
        .route("/health", get(async || StatusCode::NO_CONTENT))
        .route(transfer::PATH, get(transfer::download).post(transfer::upload))
        .merge(filesystem::routes())
        .merge(watch::routes())
        .merge(commands::routes())
        .merge(code::routes())
        .fallback(unknown)
        .method_not_allowed_fallback(unknown)
        .layer(from_fn_with_state(shared, gate))
        .layer(from_fn(crate::traces::layer))
        // The gate has applied the operator's limit.
        .layer(DefaultBodyLimit::disable())
}

async fn gate(State(shared): State<Arc<Sidecar>>, request: Request, next: Next) -> Response {
    let form = Form::of(request.uri().path(), request.headers());
    let (sidecar, answered) = match open(&shared.sandboxes, &request) {
        Ok(live) => (live.owner(), pass(live, request, next).await),
        Err(failure) => (shared, Err(failure)),
    };
    answered.unwrap_or_else(|failure| {
        // These two are how a sandbox says whether a file or a process exists.
        if !matches!(failure.status, StatusCode::NOT_FOUND | StatusCode::CONFLICT) {
            sidecar.record_refusal(API, failure.status, None);
        }
        failure.render(form)
    })
}

async fn pass(live: Arc<Live>, mut request: Request, next: Next) -> Result<Response, Failure> {
    check_port_and_user(&request)?;
    let owner = live.owner();
    request.extensions_mut().insert(live.clone());
    let admitted = match request.uri().path() {
        // Its body lasts as long as its client has input, so the route counts each message.
        commands::STREAM_INPUT => Ok((request, owner.admitted_bodies.empty_share())),
        _ => tokio::select! {
            biased;
            buffered = guard::buffer(&owner, request) => buffered,
            () = live.sandbox.ended() => return Err(Failure::no_sandbox(live.sandbox.ending())),
        },
    };
    Failure::take_from(guard::pass(admitted, next).await)
}

fn open(registry: &Registry, request: &Request) -> Result<Arc<Live>, Failure> {
    let headers = request.headers();
    let Some(id) = headers.get(ID) else { return open_link(registry, request) };
    let id = id.to_str().unwrap_or_default();
    let ending = || registry.ending(id, headers.get("x-access-token")?.as_bytes());
    let live = registry.get(id).ok_or_else(|| Failure::no_sandbox(ending().as_deref()))?;
    let shows = |name: &str, token: &Token| headers.get(name).is_some_and(|offered| token.matches(offered.as_bytes()));
    let is_for_contexts = request.uri().path().split('/').nth(1) == Some("contexts");
    if shows("x-access-token", &live.access_token)
        || is_for_contexts && shows("e2b-traffic-access-token", &live.traffic_token)
    {
        return Ok(live);
    }
    Err(Failure::new(StatusCode::UNAUTHORIZED, "the sandbox's access token is missing or wrong"))
}

/// A link does not name its sandbox, so that is the one whose token gives its signature.
fn open_link(registry: &Registry, request: &Request) -> Result<Arc<Live>, Failure> {
    let refusal = |message: &str| Failure::new(StatusCode::UNAUTHORIZED, message);
    let FileQuery { path, username, signature, signature_expiration: expiry } = FileQuery::of(request.uri())?;
    let offered = signature.and_then(|text| BASE64_STANDARD_NO_PAD.decode(text.strip_prefix("v1_")?).ok());
    let offered = offered.ok_or_else(|| refusal("the link has no valid signature"))?;
    // The signed text is ambiguous about a colon in the user's name.
    check_user(&username)?;
    let operation = if request.method().is_safe() { "read" } else { "write" };
    let start = Sha256::new_with_prefix(format!("{path}:{operation}:{username}:"));
    let end = expiry.map(|time| format!(":{time}")).unwrap_or_default();
    let has_signed = |live: &Arc<Live>| {
        let expected = start.clone().chain_update(live.access_token.expose()).chain_update(&end).finalize();
        bool::from(expected[..].ct_eq(&offered))
    };
    let live = registry.all().into_iter().find(has_signed);
    let live = live.ok_or_else(|| refusal("the link's signature is wrong, or its sandbox has ended"))?;
    if expiry.is_some_and(|time| time < UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()) {
        return Err(refusal("the link has expired"));
    }
    Ok(live)
}

fn check_port_and_user(request: &Request) -> Result<(), Failure> {
    let headers = request.headers();
    if headers.get("e2b-sandbox-port").is_some_and(|port| PORTS.iter().all(|ours| port != ours)) {
        return Err(Failure::not_offered("public ports"));
    }
    if request.uri().path() == transfer::PATH {
        return check_user(&FileQuery::of(request.uri())?.username);
    }
    let basic = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Basic "));
    let Some(basic) = basic else { return Ok(()) };
    let pair = BASE64_STANDARD.decode(basic).map_err(|_| Failure::invalid("the user's name is not base64"))?;
    check_user(String::from_utf8_lossy(&pair).split(':').next().unwrap_or_default())
}

fn check_user(name: &str) -> Result<(), Failure> {
    if matches!(name, "" | "user") {
        return Ok(());
    }
    Err(Failure::invalid(format!("this server does not offer the user {:?}: a sandbox has only \"user\"", shown(name))))
}
