//! Accepts a run: first it takes a place in the queue, then it is stored, and only then is its caller told.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use handler_host::{Error, ErrorKind, Language, Outcome, Request, Runtime, Secret, new_id};

use super::body::{self, Parsed};
use super::drive::{Attempt, Run};
use super::live::{Claim, Phase};
use super::record::{Key, Record, RunState, now, token_mark};
use crate::budget::Share;
use crate::hints::Caller;
use crate::reply::{NOT_FOUND, invalid};
use crate::sidecar::sized;
use crate::{Sidecar, traces};

pub(super) const HTTP: &str = "http";
pub(super) const LAMBDA: &str = "lambda";

/// Why a run was not accepted. Nothing of it is stored.
pub(crate) enum Refusal {
    /// It never reached the host, or the store would not take it.
    Request(Error),
    /// Admission turned it away, which is logged already.
    Admission(Box<Outcome>),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Request(error)
    }
}

struct Offer {
    claim: Claim,
    record: Record,
    request: Request,
    body: Bytes,
    secrets: BTreeMap<String, Secret>,
    share: Arc<Share>,
}

/// Submits the body of `POST /v1/runs`, unless that has been done before. Gives the run's id and state.
pub(super) async fn submit(
    sidecar: &Arc<Sidecar>,
    bytes: Bytes,
    share: Arc<Share>,
) -> Result<(String, RunState), (Option<String>, Refusal)> {
    let copy = bytes.clone();
    let parsed = sized(bytes.len(), move || body::parse(&copy)).await.map_err(|error| (None, error.into()))?;
    let id = parsed.body.id.clone().unwrap_or_else(new_id);
    match submit_parsed(sidecar, &id, parsed, bytes, share).await {
        Ok(state) => Ok((id, state)),
        Err(refusal) => Err((Some(id), refusal)),
    }
}

async fn submit_parsed(
    sidecar: &Arc<Sidecar>,
    id: &str,
    Parsed { body, labels, digest }: Parsed,
    bytes: Bytes,
    share: Arc<Share>,
) -> Result<RunState, Refusal> {
    let (store, key) = (sidecar.runs.store()?, Key::new(sidecar.host.tenant(), id));
    let claim = loop {
        let claim = sidecar.runs.live.claim(&key);
        if let Err(other) = &claim {
            other.wait_for(|phase| !matches!(phase, Phase::Offered)).await;
        }
        match (store.find(&key).await?.filter(|record| record.submitted), claim) {
            (Some(earlier), _) if earlier.digest.as_ref() == Some(&digest) => return Ok(earlier.state()),
            (Some(_), _) => {
                let error = invalid("IdInUse", format!("the id {id:?} belongs to a run that had another body"));
                return Err(error.with_hint("give each run an id of its own").into());
            }
            (None, Ok(claim)) => break claim,
            // The other was refused.
            (None, Err(_)) => {}
        }
    };
    let (handler, runtime, secrets) = (body.handler.clone(), body.runtime, body.secrets.clone().unwrap_or_default());
    let request = sidecar.catalog.resolve(body).await.map_err(|mut error| {
        // The route exists, so a handler that does not is a fault of the body: 400, not 404.
        error.type_name.take_if(|type_name| type_name == NOT_FOUND);
        sidecar.catalog.reader(Caller::Request, handler.as_deref()).error(error)
    })?;
    let record = Record { labels, digest: Some(digest), ..describe(sidecar, key, HTTP, handler, runtime, &request) };
    accept(sidecar, Offer { claim, record, request, body: bytes, secrets, share }).await?;
    Ok(RunState::Queued)
}

/// Submits Lambda's `Event` invocation, whose `request` was made from this handler and payload. Gives the run's id.
pub(crate) async fn submit_event(
    sidecar: &Arc<Sidecar>,
    handler: String,
    request: Request,
    payload: Bytes,
    share: Arc<Share>,
) -> Result<String, Refusal> {
    let key = Key::new(sidecar.host.tenant(), &new_id());
    let claim = sidecar.runs.live.claim(&key).map_err(|_| Error::new(ErrorKind::Internal, "a new id is in use"))?;
    let (id, record) = (key.id.clone(), describe(sidecar, key, LAMBDA, Some(handler), None, &request));
    accept(sidecar, Offer { claim, record, request, body: payload, secrets: BTreeMap::new(), share }).await?;
    Ok(id)
}

fn describe(
    sidecar: &Sidecar,
    key: Key,
    api: &str,
    handler: Option<String>,
    runtime: Option<Runtime>,
    request: &Request,
) -> Record {
    let runtime = match request.language() {
        Language::Wasm => Runtime::Wasi,
        _ => runtime.unwrap_or(sidecar.catalog.policy(handler.as_deref()).runtime),
    };
    let (api, language, runtime) = (api.into(), request.language().as_str().into(), runtime.as_str().into());
    let token = token_mark(sidecar, &key);
    let trace = request.trace_context().cloned().or_else(traces::current);
    Record { created: now(), token, trace, key, submitted: true, api, handler, language, runtime, ..Record::default() }
}

/// In a task, so that a client that hangs up cannot leave a stored run that nothing drives.
async fn accept(sidecar: &Arc<Sidecar>, offer: Offer) -> Result<(), Refusal> {
    let task = sidecar.tasks.spawn(queue_and_store(sidecar.clone(), offer));
    task.await.map_err(|why| Error::new(ErrorKind::Internal, format!("the run's task failed: {why}")))?
}

async fn queue_and_store(sidecar: Arc<Sidecar>, offer: Offer) -> Result<(), Refusal> {
    let Offer { claim, record, request, body, secrets, share } = offer;
    let store = sidecar.runs.store()?;
    let (stored_body, secret_body) = if secrets.is_empty() { (Some(body), None) } else { (None, Some(body)) };
    let (runs, draining) = (sidecar.runs.clone(), sidecar.draining.clone());
    let mut run = Run { runs, draining, claim, record, secret_body, secrets, share };
    let attempt = match Attempt::start(&sidecar, &run, request).await {
        Ok(attempt) => attempt,
        Err(refused) => return Err(Refusal::Admission(Box::new(refused.outcome().await))),
    };
    match store.add(run.record.clone(), stored_body).await {
        Ok(created) => run.record.created = created,
        Err(error) => {
            attempt.abandon().await;
            return Err(error.into());
        }
    }
    run.claim.live.phase.send_replace(Phase::Stored);
    sidecar.tasks.spawn(run.follow(attempt));
    Ok(())
}
