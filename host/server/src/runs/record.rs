//! What is known of one run, apart from its request and its outcome.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use handler_host::{Error, ErrorKind, Outcome, TraceContext};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Sidecar, token};

/// Ids are unique only within a tenant.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// Empty for the operator.
    pub(super) tenant: String,
    pub(super) id: String,
}

impl Key {
    pub(super) fn new(tenant: Option<&str>, id: &str) -> Self {
        Self { tenant: tenant.unwrap_or_default().into(), id: id.into() }
    }

    pub(super) fn tenant(&self) -> Option<&str> {
        Some(&*self.tenant).filter(|name| !name.is_empty())
    }
}

/// How far a run has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunState {
    Queued,
    Running,
    Done,
}

/// Its times are in microseconds since 1970.
#[derive(Debug, Clone, Default)]
pub(super) struct Record {
    /// No two stored records have the same, so it also stands for the record.
    pub(super) created: i64,
    pub(super) key: Key,
    pub(super) submitted: bool,
    pub(super) api: String,
    pub(super) handler: Option<String>,
    pub(super) language: String,
    /// Empty unless it was submitted.
    pub(super) runtime: String,
    pub(super) labels: BTreeMap<String, String>,
    /// Tells a repeated request from another with the same id.
    pub(super) digest: Option<Vec<u8>>,
    /// Stands for the tenant's token with which it was submitted.
    pub(super) token: Option<Vec<u8>>,
    /// The trace that it was submitted in, until it ends.
    pub(super) trace: Option<TraceContext>,
    pub(super) started: Option<i64>,
    pub(super) ended: Option<i64>,
    pub(super) error_kind: Option<String>,
}

/// The operator has none, as its token may be a new one at each start.
pub(super) fn token_mark(sidecar: &Sidecar, key: &Key) -> Option<Vec<u8>> {
    key.tenant().map(|_| token::digest(format!("{} {}", key.id, sidecar.token.expose()).as_bytes()).to_vec())
}

impl Record {
    pub(super) fn state(&self) -> RunState {
        match (self.started, self.ended) {
            (_, Some(_)) => RunState::Done,
            (Some(_), None) => RunState::Running,
            (None, None) => RunState::Queued,
        }
    }

    pub(super) fn end(&mut self, end: &End) {
        (self.ended, self.error_kind) = (Some(end.time), end.error_kind.map(|kind| kind.as_str().into()));
    }

    /// The outcome of a run that the host did not bring to an end.
    pub(super) fn failure(&self, error: Error) -> Outcome {
        let mut outcome = Outcome::refused(error, self.runtime.parse().unwrap_or_default());
        (outcome.id, outcome.started) = (self.key.id.clone(), self.started.is_some());
        outcome
    }
}

/// How a submitted run ended.
#[derive(Debug, Clone)]
pub(super) struct End {
    pub(super) time: i64,
    pub(super) error_kind: Option<ErrorKind>,
    /// As JSON.
    pub(super) outcome: Bytes,
}

/// A run, as a client sees it.
#[derive(Serialize, ToSchema)]
pub(crate) struct RunRecord {
    id: String,
    state: RunState,
    /// Null for the operator.
    tenant: Option<String>,
    /// The protocol that it came by.
    api: String,
    /// False for another call that the server recorded, which has no outcome.
    submitted: bool,
    handler: Option<String>,
    language: String,
    labels: BTreeMap<String, String>,
    /// When it was accepted, in RFC 3339.
    created_at: String,
    /// When it got its slot.
    started_at: Option<String>,
    ended_at: Option<String>,
    /// Null until it is done.
    ok: Option<bool>,
    error_kind: Option<String>,
}

impl From<Record> for RunRecord {
    fn from(record: Record) -> Self {
        Self {
            state: record.state(),
            tenant: record.key.tenant().map(str::to_owned),
            id: record.key.id,
            api: record.api,
            submitted: record.submitted,
            handler: record.handler,
            language: record.language,
            labels: record.labels,
            created_at: shown(record.created),
            started_at: record.started.map(shown),
            ended_at: record.ended.map(shown),
            ok: record.ended.map(|_| record.error_kind.is_none()),
            error_kind: record.error_kind,
        }
    }
}

fn shown(time: i64) -> String {
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_micros(time.max(0) as u64)).to_string()
}

pub(super) fn microseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}

pub(super) fn now() -> i64 {
    microseconds(SystemTime::now())
}
