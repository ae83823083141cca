//! Our own API.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use handler_host::{
    EnvCheck, Error, ErrorKind, HandlerDescription, Json, Language, Outcome, Request, RequestBody, Runtime,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::guard::BodyShare;
use crate::hints::{Caller, for_operator};
use crate::openapi::Outcomes;
use crate::reply::{self, NOT_FOUND, WRONG_METHOD, invalid};
use crate::runs::routes::{cancel_run, list_runs, show_run, submit_run};
use crate::sidecar::sized;
use crate::{Sidecar, events};

pub(crate) fn routes() -> Router<Arc<Sidecar>> {
    Router::new()
        .route("/v1/run", post(run))
        .route("/v1/handlers", get(list_handlers))
        .route("/v1/handlers/{name}", post(run_handler))
        .route("/v1/runs", get(list_runs).post(submit_run))
        .route("/v1/runs/{id}", get(show_run).delete(cancel_run))
        .route("/v1/check", get(check))
        .route("/v1/connect", get(crate::client::upgrade::connect))
        .route("/metrics", get(metrics))
        .route("/openapi.json", get(crate::openapi::describe))
}

/// Run a handler.
#[utoipa::path(post, path = "/v1/run", request_body = RequestBody, responses(Outcomes))]
async fn run(State(sidecar): State<Arc<Sidecar>>, headers: HeaderMap, share: BodyShare, body: Bytes) -> Response {
    let (id, name, mut request) = match sized(body.len(), || RequestBody::from_bytes(body)).await {
        Ok(body) => (body.id.clone(), body.handler.clone(), sidecar.catalog.resolve(body).await),
        Err(error) => (None, None, Err(error)),
    };
    // The route exists, so a handler that does not is a fault of the body: 400, not 404.
    if let Err(error) = &mut request {
        error.type_name.take_if(|type_name| type_name == NOT_FOUND);
    }
    answer(&sidecar, &headers, share, id, name, request).await
}

/// The options of `POST /v1/run` that a query can carry.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct RunOptions {
    /// The call's id, with which it can be cancelled.
    id: Option<String>,
    /// Where to run.
    runtime: Option<Runtime>,
    /// The time limit, cut to the operator's cap.
    timeout_ms: Option<u64>,
    /// The limit on processor time, cut to the operator's own.
    cpu_ms: Option<u64>,
    /// A key under which calls may share a process.
    reuse: Option<String>,
    /// The function to call.
    entry: Option<String>,
    /// Whether the input is checked against the handler's schema, and built into its annotated type.
    typed: Option<bool>,
}

/// Run a named handler, with the body as its input.
#[utoipa::path(
    post,
    path = "/v1/handlers/{name}",
    params(("name" = String, Path, description = "The stem of a file, or a folder, in the handlers folder."), RunOptions),
    request_body(content = Option<Value>, description = "Any JSON value; `{}` if the body is empty."),
    responses(Outcomes, (status = 404, description = "There is no such handler.", body = Outcome)),
)]
async fn run_handler(
    State(sidecar): State<Arc<Sidecar>>,
    name: Result<Path<String>, PathRejection>,
    options: Result<Query<RunOptions>, QueryRejection>,
    headers: HeaderMap,
    share: BodyShare,
    input: Bytes,
) -> Response {
    let (name, options) = match (name, options) {
        (Ok(Path(name)), Ok(Query(options))) => (name, options),
        (Err(why), _) => return reply::refusal(&sidecar, malformed(why)),
        (_, Err(why)) => return reply::refusal(&sidecar, malformed(why)),
    };
    let mut body = RequestBody::default();
    (body.id, body.runtime) = (options.id.clone(), options.runtime);
    (body.timeout_ms, body.reuse) = (options.timeout_ms, options.reuse);
    body.cpu_ms = options.cpu_ms;
    (body.entry, body.typed) = (options.entry, options.typed);
    body.handler = Some(name.clone());
    let request = named_request(&sidecar, body, input).await;
    answer(&sidecar, &headers, share, options.id, Some(name), request).await
}

/// The request for a named handler whose input is a whole HTTP body.
pub(crate) async fn named_request(sidecar: &Sidecar, body: RequestBody, input: Bytes) -> Result<Request, Error> {
    let request = sidecar.catalog.resolve(body).await?;
    if input.is_empty() {
        return Ok(request);
    }
    Ok(request.input(sized(input.len(), || Json::from_bytes(input)).await?))
}

async fn answer(
    sidecar: &Arc<Sidecar>,
    headers: &HeaderMap,
    share: BodyShare,
    id: Option<String>,
    name: Option<String>,
    request: Result<Request, Error>,
) -> Response {
    let request = match request {
        Ok(request) => share.count_output(request),
        Err(error) => {
            let error = sidecar.catalog.reader(Caller::Request, name.as_deref()).error(error);
            return reply::refusal_with_id(sidecar, error, id);
        }
    };
    if !events::are_wanted(headers) {
        return reply::outcome(sidecar.run("http", name, id, request).await).await;
    }
    let tracked = sidecar.start("http", name, request).await;
    if tracked.call.was_refused() { reply::outcome(tracked.outcome().await).await } else { events::stream(tracked) }
}

#[derive(Serialize, ToSchema)]
struct Handlers {
    handlers: Vec<NamedHandler>,
}

#[derive(Serialize, ToSchema)]
struct NamedHandler {
    name: String,
    language: Language,
    /// What the handler says of itself.
    description: Option<String>,
    /// The JSON Schema of its input, if it declares one and can be loaded.
    #[schema(value_type = Option<Value>)]
    input_schema: Option<Json>,
    /// The JSON Schema of its result, likewise.
    #[schema(value_type = Option<Value>)]
    output_schema: Option<Json>,
}

/// List the named handlers.
#[utoipa::path(get, path = "/v1/handlers", responses((status = 200, description = "By name.", body = Handlers)))]
async fn list_handlers(State(sidecar): State<Arc<Sidecar>>) -> Response {
    match sidecar.catalog.describe_all(&sidecar.host).await {
        Ok(found) => {
            let listed = |(language, found)| {
                let HandlerDescription { name, description, input_schema, output_schema, .. } = found;
                NamedHandler { name, language, description, input_schema, output_schema }
            };
            let handlers = found.into_iter().map(listed).collect();
            reply::json(StatusCode::OK, &Handlers { handlers })
        }
        Err(error) => reply::refusal(&sidecar, error),
    }
}

/// Check that calls can run.
#[utoipa::path(
    get,
    path = "/v1/check",
    params(
        ("language" = Option<Vec<String>>, Query, description = "By default, Python and Node."),
        ("runtime" = Option<Runtime>, Query, description = "By default, the server's."),
    ),
    responses(
        (status = 200, description = "Every check passed.", body = EnvCheck),
        (status = 400, description = "The language or runtime is unknown.", body = Outcome),
        (status = 503, description = "Something is missing.", body = EnvCheck),
    ),
)]
async fn check(
    State(sidecar): State<Arc<Sidecar>>,
    query: Result<Query<Vec<(String, String)>>, QueryRejection>,
) -> Response {
    let (mut languages, mut policy) = (Vec::new(), sidecar.host.policy().clone());
    let parsed = query.map_err(malformed).and_then(|Query(pairs)| {
        for (name, value) in pairs {
            match name.as_str() {
                "language" => {
                    for language in value.split(',') {
                        languages.push(language.parse::<Language>()?.as_str());
                    }
                }
                "runtime" => policy.runtime = value.parse()?,
                _ => return Err(malformed(format!("unknown parameter {name:?}: expected `language` or `runtime`"))),
            }
        }
        Ok(())
    });
    if let Err(error) = parsed {
        return reply::refusal(&sidecar, error);
    }
    let mut found = sidecar.host.env_check_under(&languages, &policy).await;
    found.word_hints(for_operator);
    reply::json(if found.ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, &found)
}

/// Prometheus metrics.
#[utoipa::path(
    get,
    path = "/metrics",
    responses((status = 200, description = "OpenMetrics.", body = String, content_type = "application/openmetrics-text")),
)]
async fn metrics(State(sidecar): State<Arc<Sidecar>>) -> Response {
    match sidecar.metrics.encode(sidecar.host.load(), &sidecar.host.calls()) {
        Ok(text) => ([(header::CONTENT_TYPE, crate::metrics::CONTENT_TYPE)], text).into_response(),
        Err(why) => reply::refusal(&sidecar, Error::new(ErrorKind::Internal, format!("cannot write metrics: {why}"))),
    }
}

/// Liveness. It needs no token.
#[utoipa::path(
    get,
    path = "/healthz",
    security(()),
    responses((status = 200, description = "The string `ok`.", body = String, content_type = "application/json")),
)]
pub(crate) async fn live() -> Response {
    reply::json_text(StatusCode::OK, r#""ok""#)
}

pub(crate) async fn no_such_route(State(sidecar): State<Arc<Sidecar>>, method: Method, uri: Uri) -> Response {
    let error = invalid(NOT_FOUND, format!("there is no route {method} {}", uri.path()));
    reply::refusal(&sidecar, error.with_hint("GET /openapi.json lists the routes"))
}

pub(crate) async fn wrong_method(State(sidecar): State<Arc<Sidecar>>, method: Method, uri: Uri) -> Response {
    let error = invalid(WRONG_METHOD, format!("the route {} does not take {method}", uri.path()));
    reply::refusal(&sidecar, error.with_hint("the Allow header lists its methods"))
}

/// The error names the field that is wrong.
pub(crate) fn parse_request<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let invalid = |why: &dyn std::fmt::Display| malformed(format!("the request is not valid: {why}"));
    let mut reader = serde_json::Deserializer::from_slice(json);
    let request = serde_path_to_error::deserialize(&mut reader).map_err(|why| invalid(&why))?;
    reader.end().map(|()| request).map_err(|why| invalid(&why))
}

pub(crate) fn malformed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidRequest, why.to_string())
}
