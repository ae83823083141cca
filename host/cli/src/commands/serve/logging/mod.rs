//! The server's log: JSON lines on stderr. A thread of its own writes them in batches, so that a call pays for no
//! system call, and a reader that stalls loses lines but holds up nothing.

mod line;

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use handler_host::{Error, ErrorKind};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The most that waits for a stalled reader.
const BACKLOG: usize = 8 << 20;
const BATCH_TIME: Duration = Duration::from_millis(20);
/// How long the last lines may take when the server ends.
const LAST_LINES: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: Vec::new(), dropped: 0, writing: false });
static CHANGED: Condvar = Condvar::new();

struct Queue {
    lines: Vec<u8>,
    dropped: u64,
    writing: bool,
}

/// Dropping it waits briefly for the last lines to be written.
pub(crate) struct Logs;

pub(crate) fn start(level: Option<LevelFilter>) -> Result<Logs, Error> {
    let level = level.unwrap_or(LevelFilter::INFO);
    // Below `warn`, other crates may log what a request held.
    let ours = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("handler", level);
    let lines = tracing_subscriber::fmt::layer().event_format(line::JsonLine).with_writer(|| Queued);
    let failed = |why: String| Error::new(ErrorKind::Internal, format!("cannot start the log: {why}"));
    tracing_subscriber::registry().with(lines).with(ours).try_init().map_err(|why| failed(why.to_string()))?;
    std::thread::Builder::new().name("log".into()).spawn(write_batches).map_err(|_| crate::runtime::no_thread())?;
    Ok(Logs)
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn write_batches() {
    loop {
        let waited = CHANGED.wait_while(queue(), |queue| queue.lines.is_empty());
        let mut waiting = waited.unwrap_or_else(PoisonError::into_inner);
        let (lines, dropped) = (std::mem::take(&mut waiting.lines), std::mem::take(&mut waiting.dropped));
        waiting.writing = true;
        drop(waiting);
        let _ = io::stderr().write_all(&lines);
        if dropped > 0 {
            tracing::warn!(lines = dropped, "the log's reader fell behind, and lines were dropped");
        }
        std::thread::sleep(BATCH_TIME);
        queue().writing = false;
        CHANGED.notify_all();
    }
}

/// Takes one whole line for each write.
struct Queued;

impl Write for Queued {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if queue.lines.len() + line.len() > BACKLOG {
            queue.dropped += 1;
        } else {
            if queue.lines.is_empty() && !queue.writing {
                CHANGED.notify_all();
            }
            queue.lines.extend_from_slice(line);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Logs {
    fn drop(&mut self) {
        drop(CHANGED.wait_timeout_while(queue(), LAST_LINES, |queue| queue.writing || !queue.lines.is_empty()));
    }
}
