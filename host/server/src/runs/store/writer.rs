//! The thread that writes. Changes that arrive together share one commit, and so one wait for the disk.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use bytes::Bytes;
use handler_host::{Error, ErrorKind};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::{disk_full, failed, retention, tables};
use crate::runs::History;
use crate::runs::record::{End, Record};

const LARGEST_BATCH: usize = 512;
/// How long a change that nobody waits for may wait for company.
const GATHERING: Duration = Duration::from_millis(100);
/// How many such changes may wait.
const LARGEST_BACKLOG: usize = 10_000;
/// The room on the disk that new records leave for the runs that were already accepted.
const RESERVE: u64 = 8 << 20;
/// Smaller outcomes are tried on any disk, as the files often have room within them.
const LARGE_OUTCOME: u64 = 64 << 10;
const PRUNE_AFTER_WRITE: Duration = Duration::from_millis(250);
const PRUNE_WHEN_IDLE: Duration = Duration::from_secs(60);

pub(super) enum Change {
    Add {
        record: Box<Record>,
        request: Option<Bytes>,
    },
    Start {
        created: i64,
        time: i64,
    },
    Finish {
        created: i64,
        end: End,
    },
    /// Is done once all before it are.
    Nothing,
}

struct Job {
    change: Change,
    reply: Option<oneshot::Sender<Result<i64, Error>>>,
}

/// Counts the changes that nobody waits for.
#[derive(Default)]
struct Backlog {
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

pub(super) struct Writer {
    jobs: Sender<Job>,
    backlog: Arc<Backlog>,
}

impl Writer {
    pub(super) fn spawn(db: Connection, folder: PathBuf, history: History) -> std::io::Result<Self> {
        let ((jobs, received), backlog) = (channel(), Arc::<Backlog>::default());
        let thread = Thread { db, folder, history, backlog: backlog.clone() };
        std::thread::Builder::new().name("runs".into()).spawn(move || thread.run(&received))?;
        Ok(Self { jobs, backlog })
    }

    /// Resolves once the change is on the disk, with the `created` of its record.
    pub(super) async fn write(&self, change: Change) -> Result<i64, Error> {
        let (reply, written) = oneshot::channel();
        let _ = self.jobs.send(Job { change, reply: Some(reply) });
        written.await.map_err(|_| Error::new(ErrorKind::Internal, "the thread that stores runs has ended"))?
    }

    pub(super) fn write_later(&self, change: Change) {
        if self.backlog.waiting.load(Ordering::Relaxed) >= LARGEST_BACKLOG {
            self.backlog.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        self.backlog.waiting.fetch_add(1, Ordering::Relaxed);
        let _ = self.jobs.send(Job { change, reply: None });
    }
}

impl Change {
    fn apply(&self, db: &Connection) -> rusqlite::Result<i64> {
        match self {
            Self::Add { record, request } => tables::add(db, record, request.as_deref()),
            Self::Start { created, time } => tables::start(db, *created, *time).map(|()| *created),
            Self::Finish { created, end } => tables::finish(db, *created, end).map(|()| *created),
            Self::Nothing => Ok(0),
        }
    }

    /// Takes its bytes from the disk's free room, or fails. They are written twice: to the log, and then to the database.
    /// A write that failed half way would leave the disk full of log.
    fn take_room(&self, free: &mut u64) -> Result<(), Error> {
        let (bytes, to_leave) = match self {
            Self::Add { request, .. } => (request.as_ref().map_or(0, Bytes::len) as u64, RESERVE),
            Self::Finish { end, .. } if end.outcome.len() as u64 > LARGE_OUTCOME => (end.outcome.len() as u64, 0),
            _ => return Ok(()),
        };
        *free = free.checked_sub(2 * bytes).filter(|left| *left >= to_leave).ok_or_else(disk_full)?;
        Ok(())
    }
}

struct Thread {
    db: Connection,
    folder: PathBuf,
    history: History,
    backlog: Arc<Backlog>,
}

impl Thread {
    fn run(mut self, jobs: &Receiver<Job>) {
        let (mut prune_at, mut prune_failed) = (Instant::now(), false);
        loop {
            match jobs.recv_timeout(prune_at.saturating_duration_since(Instant::now())) {
                Ok(first) => {
                    self.write(gather(first, jobs));
                    prune_at = prune_at.min(Instant::now() + PRUNE_AFTER_WRITE);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if Instant::now() < prune_at {
                continue;
            }
            let pruned = retention::prune(&mut self.db, self.history);
            if let (Err(why), false) = (&pruned, prune_failed) {
                tracing::warn!(%why, "cannot remove old runs");
            }
            prune_failed = pruned.is_err();
            let pause = self.history.max_age.clamp(PRUNE_AFTER_WRITE, PRUNE_WHEN_IDLE);
            prune_at = Instant::now() + if matches!(pruned, Ok(true)) { Duration::ZERO } else { pause };
            let dropped = self.backlog.dropped.swap(0, Ordering::Relaxed);
            if dropped > 0 {
                tracing::warn!(dropped, "the disk is full or slow, so some calls are not in the history");
            }
        }
    }

    fn write(&mut self, jobs: Vec<Job>) {
        let (mut free, mut batch) = (self.free_room(), Vec::new());
        for job in jobs {
            match job.change.take_room(&mut free) {
                Ok(()) => batch.push(job),
                Err(error) => self.answer(job, Err(error)),
            }
        }
        if let Ok(results) = self.commit(&batch) {
            for (job, created) in batch.into_iter().zip(results) {
                self.answer(job, Ok(created));
            }
            return;
        }
        // Emptying the log may make room. Then each is tried alone, so that one cannot fail the others.
        let _ = self.db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
        for job in batch {
            let result = self.commit(std::slice::from_ref(&job));
            self.answer(job, result.map(|results| results[0]).map_err(|why| failed("write", &why)));
        }
    }

    fn commit(&mut self, jobs: &[Job]) -> rusqlite::Result<Vec<i64>> {
        let changes = self.db.transaction()?;
        let results = jobs.iter().map(|job| job.change.apply(&changes)).collect::<rusqlite::Result<_>>()?;
        changes.commit()?;
        Ok(results)
    }

    fn answer(&self, job: Job, result: Result<i64, Error>) {
        if let Some(reply) = job.reply {
            let _ = reply.send(result);
            return;
        }
        self.backlog.waiting.fetch_sub(1, Ordering::Relaxed);
        self.backlog.dropped.fetch_add(result.is_err().into(), Ordering::Relaxed);
    }

    /// Where a file system does not say, the write itself will.
    fn free_room(&self) -> u64 {
        let disk = rustix::fs::statvfs(&self.folder).ok().filter(|disk| disk.f_blocks > 0);
        disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }
}

fn gather(first: Job, jobs: &Receiver<Job>) -> Vec<Job> {
    let (until, mut is_awaited) = (Instant::now() + GATHERING, first.reply.is_some());
    let mut batch = vec![first];
    while batch.len() < LARGEST_BATCH {
        let patience = if is_awaited { Duration::ZERO } else { until.saturating_duration_since(Instant::now()) };
        let Ok(job) = jobs.recv_timeout(patience) else { break };
        is_awaited |= job.reply.is_some();
        batch.push(job);
    }
    batch
}
