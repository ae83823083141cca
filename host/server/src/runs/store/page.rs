//! Reads a page of the history, with an amount of work that does not grow with the history.
//!
//! Each filter is a tag, whose records are indexed by time. The search leaps from one tag's next record to the other's
//! until all agree, so the rarest filter sets the pace.

use rusqlite::{Connection, OptionalExtension, Result, params};

use super::tables::{self, UNFINISHED};
use crate::runs::record::{Record, RunState};

/// Filters that are each common but never meet would otherwise walk the whole history.
const MOST_LOOKUPS: usize = 10_000;
/// Labels can make records large.
const MOST_LABEL_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(in crate::runs) struct Filter {
    /// None for everyone's records, and empty for the operator's.
    pub(crate) tenant: Option<String>,
    pub(crate) state: Option<RunState>,
    pub(crate) handler: Option<String>,
    pub(crate) labels: Vec<(String, String)>,
    pub(crate) since: i64,
    pub(crate) until: i64,
    pub(crate) limit: usize,
}

pub(in crate::runs) struct Page {
    pub(crate) records: Vec<Record>,
    /// The `until` of the next page.
    pub(crate) next: Option<i64>,
}

pub(super) fn read(db: &Connection, filter: &Filter) -> Result<Page> {
    let mut tags: Vec<_> = filter.labels.iter().map(|(key, value)| Some(tables::label_tag(key, value))).collect();
    tags.extend(filter.handler.as_deref().map(|name| Some(tables::handler_tag(name))));
    if matches!(filter.state, Some(RunState::Queued | RunState::Running)) {
        tags.insert(0, Some(UNFINISHED.into()));
    }
    if tags.is_empty() {
        tags.push(None);
    }
    let (mut records, mut label_bytes) = (Vec::new(), 0);
    // Nothing newer than the candidate is left to find, and this many tags in a row have it.
    let (mut candidate, mut agreed) = (filter.until - 1, 0);
    for tag in tags.iter().cycle().take(MOST_LOOKUPS) {
        let found = newest(db, filter.tenant.as_deref(), tag.as_deref(), candidate)?;
        let Some(found) = found.filter(|found| *found >= filter.since) else { return Ok(Page { records, next: None }) };
        agreed = if found == candidate { agreed + 1 } else { 1 };
        candidate = found;
        if agreed < tags.len() {
            continue;
        }
        let record = tables::get(db, candidate)?;
        if filter.state.is_none_or(|state| state == record.state()) {
            if records.len() == filter.limit || label_bytes > MOST_LABEL_BYTES {
                break;
            }
            label_bytes += record.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
            records.push(record);
        }
        (candidate, agreed) = (candidate - 1, 0);
    }
    Ok(Page { records, next: Some(candidate + 1) })
}

/// The newest record up to this time. A tenant's search stays in its own part of the index, so that not even a cursor tells
/// of another's records.
fn newest(db: &Connection, tenant: Option<&str>, tag: Option<&str>, time: i64) -> Result<Option<i64>> {
    let sql = match (tenant, tag) {
        (None, None) => "SELECT created FROM runs WHERE created <= ?3 ORDER BY created DESC LIMIT 1",
        (Some(_), None) => {
            "SELECT created FROM runs INDEXED BY runs_by_tenant
             WHERE tenant = ?1 AND created <= ?3 ORDER BY created DESC LIMIT 1"
        }
        (None, Some(_)) => "SELECT created FROM tags WHERE tag = ?2 AND created <= ?3 ORDER BY created DESC LIMIT 1",
        (Some(_), Some(_)) => {
            "SELECT created FROM tags INDEXED BY tags_by_tenant
             WHERE tenant = ?1 AND tag = ?2 AND created <= ?3 ORDER BY created DESC LIMIT 1"
        }
    };
    db.prepare_cached(sql)?.query_row(params![tenant, tag, time], |row| row.get(0)).optional()
}
