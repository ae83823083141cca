//! The routes beneath `/v1/runs`.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use handler_host::{Error, ErrorKind, Outcome, RequestBody, RunningCall};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::live::Phase;
use super::record::{Key, RunRecord, RunState, microseconds};
use super::store::Filter;
use super::submit::{self, Refusal};
use crate::Sidecar;
use crate::api::malformed;
use crate::guard::BodyShare;
use crate::reply::{self, CALL_ID, NOT_FOUND, invalid, with_header};
use crate::sidecar::sized;

const LONGEST_WAIT: Duration = Duration::from_secs(60);
const USUAL_PAGE: usize = 100;
const LARGEST_PAGE: usize = 1000;
const MOST_LABELS: usize = 32;

type Pairs = Result<Query<Vec<(String, String)>>, QueryRejection>;

#[derive(Serialize, ToSchema)]
struct Accepted {
    id: String,
    state: RunState,
}

/// Submit a run, which outlives the connection.
#[utoipa::path(
    post,
    path = "/v1/runs",
    request_body = RequestBody,
    responses(
        (status = 202, description = "The run is stored, now or by an earlier request with this id and body.", body = Accepted),
        (status = 400, description = "`invalid_request`, or the id belongs to a run that had another body.", body = Outcome),
        (status = 403, description = "`denied`: the request is wider than the server's policy.", body = Outcome),
        (status = 429, description = "`overloaded`: the queue or the disk is full.", body = Outcome),
        (status = 503, description = "`unavailable`: the server has no store, or is stopping.", body = Outcome),
    ),
)]
pub(crate) async fn submit_run(State(sidecar): State<Arc<Sidecar>>, share: BodyShare, body: Bytes) -> Response {
    match submit::submit(&sidecar, body, share.0).await {
        Ok((id, state)) => {
            let accepted = Accepted { id, state };
            with_header(reply::json(StatusCode::ACCEPTED, &accepted), CALL_ID, &accepted.id)
        }
        Err((id, Refusal::Request(error))) => reply::refusal_with_id(&sidecar, error, id),
        Err((_, Refusal::Admission(outcome))) => reply::outcome(*outcome).await,
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct ShowOptions {
    /// How long to wait for the run to be done. The server lowers it to 60 s.
    wait_ms: Option<u64>,
    /// For the operator alone: the tenant whose run it is.
    tenant: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct RunWithOutcome {
    #[serde(flatten)]
    record: RunRecord,
    /// Null until a submitted run is done.
    outcome: Option<Outcome>,
}

/// Get a run's state, and its outcome once it is done.
#[utoipa::path(
    get,
    path = "/v1/runs/{id}",
    params(("id" = String, Path, description = "The run's id."), ShowOptions),
    responses(
        (status = 200, description = "The run, however it ended.", body = RunWithOutcome),
        (status = 404, description = "No stored run has this id.", body = Outcome),
        (status = 503, description = "The server has no store.", body = Outcome),
    ),
)]
pub(crate) async fn show_run(
    State(sidecar): State<Arc<Sidecar>>,
    id: Result<Path<String>, PathRejection>,
    options: Result<Query<ShowOptions>, QueryRejection>,
    share: BodyShare,
) -> Response {
    let shown = async {
        let (Path(id), Query(options)) = (id.map_err(malformed)?, options.map_err(malformed)?);
        let (key, store) = (key(&sidecar, options.tenant, &id)?, sidecar.runs.store()?);
        let live = sidecar.runs.live.get(&key);
        if let (Some(live), Some(wait)) = (&live, options.wait_ms) {
            let ended = live.wait_for(|phase| matches!(phase, Phase::Unwritten(_) | Phase::Released));
            let wait = Duration::from_millis(wait).min(LONGEST_WAIT);
            let _ = tokio::time::timeout(wait, sidecar.draining.run_until_cancelled(ended)).await;
            crate::guard::check_still_valid(&sidecar)?;
        }
        let phase = live.map(|live| live.phase());
        let found = store.find_with_outcome(&key, share.0.clone()).await?;
        let (mut record, mut outcome) =
            found.ok_or_else(|| invalid(NOT_FOUND, format!("no stored run has the id {id:?}")))?;
        if let (Some(Phase::Unwritten(end)), RunState::Running) = (phase, record.state()) {
            share.cover(end.outcome.len() as u64)?;
            record.end(&end);
            outcome = Some(end.outcome);
        }
        let shown = RunWithOutcome { record: record.into(), outcome: None };
        let Some(outcome) = outcome else { return Ok(reply::json(StatusCode::OK, &shown)) };
        // The stored text takes the place of the null, and is not parsed again.
        let text = serde_json::to_vec(&shown).map_err(|why| Error::new(ErrorKind::Internal, why.to_string()))?;
        let join = move |outcome: &[u8]| [&text[..text.len() - "null}".len()], outcome, b"}"].concat();
        Ok(reply::json_text(StatusCode::OK, sized(outcome.len(), move || join(&outcome)).await))
    };
    shown.await.unwrap_or_else(|error| reply::refusal(&sidecar, error))
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Runs {
    /// With `state`: a page of the history, newest first.
    History {
        runs: Vec<RunRecord>,
        /// The `cursor` of the next page, or null on the last.
        #[schema(required)]
        next: Option<String>,
    },
    /// Without `state`: the work in flight, oldest first.
    InFlight { runs: Vec<RunningCall> },
}

/// List the calls in flight, or with `state` the history.
#[utoipa::path(
    get,
    path = "/v1/runs",
    params(
        ("state" = Option<String>, Query, description = "`queued`, `running`, `done` or `all`. The other parameters need it."),
        ("handler" = Option<String>, Query, description = "The name of a handler."),
        ("label" = Option<Vec<String>>, Query, description = "`KEY=VALUE`. A record must have each."),
        ("since" = Option<String>, Query, description = "Created at or after this time, in UTC and RFC 3339."),
        ("until" = Option<String>, Query, description = "Created before this time."),
        ("limit" = Option<u32>, Query, description = "The size of a page: 100 by default, and 1,000 at most."),
        ("cursor" = Option<String>, Query, description = "The `next` of the page before."),
        ("tenant" = Option<String>, Query, description = "For the operator alone: a tenant, or empty for its own runs."),
    ),
    responses(
        (status = 200, description = "The runs.", body = Runs),
        (status = 400, description = "A parameter is not valid.", body = Outcome),
        (status = 503, description = "The server has no store.", body = Outcome),
    ),
)]
pub(crate) async fn list_runs(State(sidecar): State<Arc<Sidecar>>, query: Pairs) -> Response {
    let pairs = query.map_or_else(|_| Vec::new(), |Query(pairs)| pairs);
    if pairs.iter().all(|(name, _)| name != "state") {
        return reply::json(StatusCode::OK, &Runs::InFlight { runs: sidecar.host.calls() });
    }
    let listed = async {
        let filter = filter(&sidecar, pairs)?;
        let page = sidecar.runs.store()?.page(filter).await?;
        let runs = page.records.into_iter().map(RunRecord::from).collect();
        Ok(reply::json(StatusCode::OK, &Runs::History { runs, next: page.next.map(|time| time.to_string()) }))
    };
    listed.await.unwrap_or_else(|error| reply::refusal(&sidecar, error))
}

fn filter(sidecar: &Sidecar, pairs: Vec<(String, String)>) -> Result<Filter, Error> {
    let tenant = sidecar.host.tenant().map(str::to_owned);
    let mut filter = Filter { tenant, until: i64::MAX, limit: USUAL_PAGE, ..Filter::default() };
    let mut seen = Vec::new();
    for (name, value) in pairs {
        let expected = |what: &str| malformed(format!("`{name}` is {what}, not {value:?}"));
        let time = || {
            let time = humantime::parse_rfc3339_weak(&value);
            time.map(microseconds).map_err(|_| expected("a time in UTC, such as 2026-03-01T09:30:00Z"))
        };
        match &*name {
            _ if seen.contains(&name) => return Err(malformed(format!("`{name}` is given twice"))),
            "state" => {
                filter.state = match &*value {
                    "queued" => Some(RunState::Queued),
                    "running" => Some(RunState::Running),
                    "done" => Some(RunState::Done),
                    "all" => None,
                    _ => return Err(expected("queued, running, done or all")),
                }
            }
            "handler" => filter.handler = Some(value),
            "label" if filter.labels.len() == MOST_LABELS => {
                return Err(malformed(format!("`label` is given more than {MOST_LABELS} times")));
            }
            "label" => {
                let (key, value) = value.split_once('=').ok_or_else(|| expected("KEY=VALUE"))?;
                filter.labels.push((key.into(), value.into()));
                continue;
            }
            "since" => filter.since = time()?,
            "until" => filter.until = filter.until.min(time()?),
            "cursor" => {
                let cursor = value.parse().ok().filter(|cursor: &i64| *cursor >= 0);
                filter.until = filter.until.min(cursor.ok_or_else(|| expected("the `next` of an earlier page"))?);
            }
            "limit" => {
                let limit = value.parse().ok().filter(|limit: &usize| *limit > 0);
                filter.limit = limit.ok_or_else(|| expected("a number above 0"))?.min(LARGEST_PAGE);
            }
            "tenant" => filter.tenant = Some(other_tenant(sidecar, value)?),
            _ => {
                let known = "state, handler, label, since, until, limit, cursor or tenant";
                return Err(malformed(format!("unknown parameter {name:?}: expected {known}")));
            }
        }
        seen.push(name);
    }
    Ok(filter)
}

/// Cancel a call in flight, or a submitted run.
#[utoipa::path(
    delete,
    path = "/v1/runs/{id}",
    params(
        ("id" = String, Path, description = "The call's id."),
        ("tenant" = Option<String>, Query, description = "For the operator alone: the tenant whose call it is."),
    ),
    responses(
        (status = 204, description = "The call ends with a `cancelled` outcome."),
        (status = 404, description = "No call in flight has this id.", body = Outcome),
    ),
)]
pub(crate) async fn cancel_run(
    State(sidecar): State<Arc<Sidecar>>,
    id: Result<Path<String>, PathRejection>,
    query: Pairs,
) -> Response {
    let cancelled = async {
        let (Path(id), Query(pairs)) = (id.map_err(malformed)?, query.map_err(malformed)?);
        let tenant = pairs.into_iter().find(|(name, _)| name == "tenant").map(|(_, value)| value);
        if cancel(&sidecar, &key(&sidecar, tenant, &id)?).await? {
            return Ok(StatusCode::NO_CONTENT.into_response());
        }
        Err(invalid(NOT_FOUND, format!("no call in flight has the id {id:?}")))
    };
    cancelled.await.unwrap_or_else(|error| reply::refusal(&sidecar, error))
}

async fn cancel(sidecar: &Arc<Sidecar>, key: &Key) -> Result<bool, Error> {
    if let Some(live) = sidecar.runs.live.get(key)
        && let Phase::Stored | Phase::Started | Phase::StillQueued =
            live.wait_for(|phase| !matches!(phase, Phase::Offered)).await
    {
        live.cancel.cancel();
        // Until the store knows, a restart would start the run after all.
        if let Phase::StillQueued = live.wait_for(|phase| !matches!(phase, Phase::Stored)).await {
            let message = "the cancel cannot be stored yet, so the run would start if the server restarted now";
            return Err(Error::new(ErrorKind::Overloaded, message).with_hint("wait until its state is `done`"));
        }
        return Ok(true);
    }
    let owner =
        if key.tenant() == sidecar.host.tenant() { Some(sidecar.clone()) } else { sidecar.runs.sidecar(key.tenant()) };
    Ok(owner.is_some_and(|owner| owner.host.cancel(&key.id)))
}

/// The caller's own run of this id, or that of the tenant that it names.
fn key(sidecar: &Sidecar, tenant: Option<String>, id: &str) -> Result<Key, Error> {
    let named = tenant.map(|name| other_tenant(sidecar, name)).transpose()?;
    Ok(Key::new(named.as_deref().or(sidecar.host.tenant()), id))
}

fn other_tenant(sidecar: &Sidecar, name: String) -> Result<String, Error> {
    match sidecar.host.tenant() {
        None => Ok(name),
        Some(_) => Err(Error::new(ErrorKind::Denied, "only the operator may name a `tenant`")),
    }
}
