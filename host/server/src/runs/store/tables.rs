//! The stored format, and the statements that keep its tables in step.

use bytes::Bytes;
use handler_host::{Error, TraceContext};
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Result, Row, params};

use crate::budget::Share;
use crate::runs::record::{End, Key, Record};

pub(super) const VERSION: i64 = 1;

/// Times are microseconds since 1970, and the operator's tenant is the empty text. `tags` has a row for each thing that a
/// record can be found by. `sizes` sums the `size` of each tenant's ended runs.
pub(super) const SCHEMA: &str = "
CREATE TABLE runs (
    created INTEGER PRIMARY KEY, tenant TEXT NOT NULL, id TEXT NOT NULL, submitted INTEGER NOT NULL, api TEXT NOT NULL,
    handler TEXT, language TEXT NOT NULL, runtime TEXT NOT NULL, labels TEXT NOT NULL, digest BLOB,
    started INTEGER, ended INTEGER, error_kind TEXT, size INTEGER, token BLOB, trace TEXT
) STRICT;
CREATE INDEX runs_by_id ON runs (tenant, id, submitted);
CREATE INDEX runs_by_tenant ON runs (tenant);
CREATE INDEX runs_by_end ON runs (tenant, ended) WHERE ended IS NOT NULL;
CREATE TABLE requests (created INTEGER PRIMARY KEY, text BLOB NOT NULL) STRICT;
CREATE TABLE outcomes (created INTEGER PRIMARY KEY, text BLOB NOT NULL) STRICT;
CREATE TABLE tags (
    tag TEXT NOT NULL, created INTEGER NOT NULL, tenant TEXT NOT NULL, PRIMARY KEY (tag, created)
) STRICT, WITHOUT ROWID;
CREATE INDEX tags_by_tenant ON tags (tenant, tag, created);
CREATE TABLE sizes (tenant TEXT PRIMARY KEY, size INTEGER NOT NULL) STRICT, WITHOUT ROWID;
";

/// The tag of the runs that are queued or running.
pub(super) const UNFINISHED: &str = "unfinished";

pub(super) fn handler_tag(name: &str) -> String {
    format!("handler {name}")
}

pub(super) fn label_tag(key: &str, value: &str) -> String {
    format!("label {key}={value}")
}

/// The tags that a record keeps for life.
fn tags(record: &Record) -> impl Iterator<Item = String> {
    let labels = record.labels.iter().map(|(key, value)| label_tag(key, value));
    labels.chain(record.handler.as_deref().map(handler_tag))
}

/// A little more than a record takes in the file, with its entries in the indexes.
fn size(record: &Record) -> i64 {
    let tenant = record.key.tenant.len();
    let tags: usize = tags(record).map(|tag| 3 * (tag.len() + tenant + 24)).sum();
    (256 + 4 * tenant + 3 * record.key.id.len() + tags) as i64
}

fn record(row: &Row) -> Result<Record> {
    let labels = serde_json::from_str(&row.get::<_, String>(8)?);
    Ok(Record {
        created: row.get(0)?,
        key: Key { tenant: row.get(1)?, id: row.get(2)? },
        submitted: row.get(3)?,
        api: row.get(4)?,
        handler: row.get(5)?,
        language: row.get(6)?,
        runtime: row.get(7)?,
        labels: labels.map_err(|why| rusqlite::Error::FromSqlConversionFailure(8, Type::Text, why.into()))?,
        digest: row.get(9)?,
        token: row.get("token")?,
        trace: row.get::<_, Option<String>>("trace")?.as_deref().and_then(trace_from_text),
        started: row.get(10)?,
        ended: row.get(11)?,
        error_kind: row.get(12)?,
    })
}

fn trace_as_text(trace: &TraceContext) -> String {
    format!("{} {}", trace.traceparent(), trace.tracestate().unwrap_or_default())
}

fn trace_from_text(text: &str) -> Option<TraceContext> {
    let (parent, state) = text.split_once(' ')?;
    parent.parse::<TraceContext>().ok()?.with_tracestate(state).ok()
}

pub(super) fn get(db: &Connection, created: i64) -> Result<Record> {
    db.prepare_cached("SELECT * FROM runs WHERE created = ?")?.query_row([created], record)
}

pub(super) fn find(db: &Connection, key: &Key) -> Result<Option<Record>> {
    let sql = "SELECT * FROM runs WHERE tenant = ? AND id = ? ORDER BY submitted DESC, created DESC LIMIT 1";
    db.prepare_cached(sql)?.query_row([&key.tenant, &key.id], record).optional()
}

pub(super) fn unfinished(db: &Connection) -> Result<Vec<Record>> {
    let sql = "SELECT * FROM runs WHERE created IN (SELECT created FROM tags WHERE tag = ?) ORDER BY created";
    db.prepare(sql)?.query_map([UNFINISHED], record)?.collect()
}

/// A run's text in `requests` or `outcomes`. The inner error says that the budget has no room for it.
pub(super) fn counted_text(
    db: &Connection,
    table: &'static str,
    created: i64,
    share: &Share,
) -> Result<std::result::Result<Option<Bytes>, Error>> {
    let select = |what: &str| db.prepare_cached(&format!("SELECT {what} FROM {table} WHERE created = ?"));
    let length: Option<i64> = select("length(text)")?.query_row([created], |row| row.get(0)).optional()?;
    let Some(length) = length else { return Ok(Ok(None)) };
    if let Err(error) = share.cover(length as u64) {
        return Ok(Err(error));
    }
    let text: Vec<u8> = select("text")?.query_row([created], |row| row.get(0))?;
    Ok(Ok(Some(text.into())))
}

/// Gives the record's `created`, moved on to a microsecond that no other has.
pub(super) fn add(db: &Connection, record: &Record, request: Option<&[u8]>) -> Result<i64> {
    let Record { key: Key { tenant, id }, submitted, api, handler, language, runtime, digest, started, ended, .. } =
        record;
    let labels =
        serde_json::to_string(&record.labels).map_err(|why| rusqlite::Error::ToSqlConversionFailure(why.into()))?;
    let (mut created, kind, size) = (record.created, &record.error_kind, ended.map(|_| size(record)));
    let mut insert = db.prepare_cached(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
    )?;
    loop {
        let row = params![
            created,
            tenant,
            id,
            submitted,
            api,
            handler,
            language,
            runtime,
            labels,
            digest,
            started,
            ended,
            kind,
            size,
            record.token,
            record.trace.as_ref().map(trace_as_text)
        ];
        if insert.execute(row)? == 1 {
            break;
        }
        created += 1;
    }
    for tag in tags(record).chain(ended.is_none().then(|| UNFINISHED.into())) {
        db.prepare_cached("INSERT OR IGNORE INTO tags VALUES (?, ?, ?)")?.execute(params![tag, created, tenant])?;
    }
    if let Some(request) = request {
        db.prepare_cached("INSERT INTO requests VALUES (?, ?)")?.execute(params![created, request])?;
    }
    if let Some(size) = size {
        count(db, tenant, size)?;
    }
    Ok(created)
}

pub(super) fn start(db: &Connection, created: i64, time: i64) -> Result<()> {
    db.prepare_cached("UPDATE runs SET started = ? WHERE created = ?")?.execute([time, created])?;
    forget_request(db, created)
}

pub(super) fn finish(db: &Connection, created: i64, end: &End) -> Result<()> {
    let record = get(db, created)?;
    let (kind, size) = (end.error_kind.map(|kind| kind.as_str()), size(&record) + end.outcome.len() as i64);
    let sql = "UPDATE runs SET ended = ?, error_kind = ?, size = ?, trace = NULL WHERE created = ?";
    db.prepare_cached(sql)?.execute(params![end.time, kind, size, created])?;
    forget_request(db, created)?;
    untag(db, UNFINISHED, created)?;
    db.prepare_cached("INSERT INTO outcomes VALUES (?, ?)")?.execute(params![created, &end.outcome[..]])?;
    count(db, &record.key.tenant, size)
}

/// Removes an ended run, and gives its size.
pub(super) fn remove(db: &Connection, created: i64) -> Result<i64> {
    let record = get(db, created)?;
    for tag in tags(&record) {
        untag(db, &tag, created)?;
    }
    let size: i64 =
        db.prepare_cached("SELECT size FROM runs WHERE created = ?")?.query_row([created], |row| row.get(0))?;
    db.prepare_cached("DELETE FROM outcomes WHERE created = ?")?.execute([created])?;
    db.prepare_cached("DELETE FROM runs WHERE created = ?")?.execute([created])?;
    count(db, &record.key.tenant, -size)?;
    Ok(size)
}

fn forget_request(db: &Connection, created: i64) -> Result<()> {
    db.prepare_cached("DELETE FROM requests WHERE created = ?")?.execute([created]).map(drop)
}

fn untag(db: &Connection, tag: &str, created: i64) -> Result<()> {
    db.prepare_cached("DELETE FROM tags WHERE tag = ? AND created = ?")?.execute(params![tag, created]).map(drop)
}

fn count(db: &Connection, tenant: &str, size: i64) -> Result<()> {
    let sql = "INSERT INTO sizes VALUES (?1, ?2) ON CONFLICT DO UPDATE SET size = size + ?2";
    db.prepare_cached(sql)?.execute(params![tenant, size]).map(drop)
}
