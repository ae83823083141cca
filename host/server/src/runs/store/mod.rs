//! The SQLite database in the data folder. One thread writes to it, and a second connection reads.

mod open;
mod page;
mod retention;
mod tables;
mod writer;

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use handler_host::{Error, ErrorKind};
use rusqlite::{Connection, ErrorCode};
use tokio::sync::Mutex;

pub(super) use self::page::{Filter, Page};
use self::writer::{Change, Writer};
use super::History;
use super::record::{End, Key, Record};
use crate::budget::Share;
use crate::sidecar::off_thread;

pub(super) const OWN_FOLDER: &str = "the operator can give this server a folder of its own with --data";

pub(super) struct Store {
    writer: Writer,
    reader: Arc<Mutex<Connection>>,
}

impl Store {
    pub(super) fn open(folder: &Path, history: History) -> Result<Self, Error> {
        let (writing, reading) = open::connections(folder)?;
        let writer = Writer::spawn(writing, folder.into(), history).map_err(unopened)?;
        Ok(Self { writer, reader: Arc::new(Mutex::new(reading)) })
    }

    /// Stores a queued run durably. Gives its `created`, which may have moved on to be unique.
    pub(super) async fn add(&self, record: Record, request: Option<Bytes>) -> Result<i64, Error> {
        self.writer.write(Change::Add { record: record.into(), request }).await
    }

    /// Stores the record of an ended call soon, or drops it if the disk is far behind.
    pub(super) fn add_later(&self, record: Record) {
        self.writer.write_later(Change::Add { record: record.into(), request: None });
    }

    /// Marks a run as running, durably, and forgets its request.
    pub(super) async fn start(&self, created: i64, time: i64) -> Result<(), Error> {
        self.writer.write(Change::Start { created, time }).await.map(drop)
    }

    pub(super) async fn finish(&self, created: i64, end: End) -> Result<(), Error> {
        self.writer.write(Change::Finish { created, end }).await.map(drop)
    }

    pub(super) async fn flush(&self) {
        let _ = self.writer.write(Change::Nothing).await;
    }

    /// The submitted run with this id, or else the latest recorded call.
    pub(super) async fn find(&self, key: &Key) -> Result<Option<Record>, Error> {
        let key = key.clone();
        self.read(move |db| tables::find(db, &key)).await
    }

    /// As [`Self::find`], with the outcome's JSON, which is counted in `share` before it is read.
    pub(super) async fn find_with_outcome(
        &self,
        key: &Key,
        share: Arc<Share>,
    ) -> Result<Option<(Record, Option<Bytes>)>, Error> {
        let key = key.clone();
        let find = move |db: &Connection| {
            let Some(record) = tables::find(db, &key)? else { return Ok(Ok(None)) };
            Ok(tables::counted_text(db, "outcomes", record.created, &share)?.map(|outcome| Some((record, outcome))))
        };
        self.read(find).await?
    }

    /// The body of a queued run, which is counted in `share` before it is read. One that had secrets has none.
    pub(super) async fn request(&self, created: i64, share: Arc<Share>) -> Result<Option<Bytes>, Error> {
        self.read(move |db| tables::counted_text(db, "requests", created, &share)).await?
    }

    /// The queued and running runs, oldest first.
    pub(super) async fn unfinished(&self) -> Result<Vec<Record>, Error> {
        self.read(tables::unfinished).await
    }

    pub(super) async fn page(&self, filter: Filter) -> Result<Page, Error> {
        self.read(move |db| page::read(db, &filter)).await
    }

    /// The work sees the store as it is at one moment.
    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let mut db = self.reader.clone().lock_owned().await;
        let read = move || -> rusqlite::Result<T> {
            let snapshot = db.transaction()?;
            work(&snapshot)
        };
        off_thread(read).await.map_err(|why| failed("read", &why))
    }
}

pub(super) fn unopened(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the server has no store for runs: {why}"))
}

fn disk_full() -> Error {
    Error::new(ErrorKind::Overloaded, "cannot write the store of runs: the disk is full")
        .with_hint("retry once the operator has made room in the data folder")
}

fn failed(verb: &str, why: &rusqlite::Error) -> Error {
    let kind = match why.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => return disk_full(),
        Some(ErrorCode::OutOfMemory | ErrorCode::DatabaseBusy) => ErrorKind::Overloaded,
        _ => ErrorKind::Internal,
    };
    Error::new(kind, format!("cannot {verb} the store of runs: {why}"))
}
