//! What a cell has done so far, between the task that runs it and its caller.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{CellEvent, CellReply};
use crate::lock;
use crate::session::ExecState;

/// The interpreter bounds what goes in.
#[derive(Default)]
pub(super) struct Progress {
    state: Mutex<State>,
    changed: Notify,
    /// Whether a caller has had the ending.
    pub(super) was_read: Arc<AtomicBool>,
}

#[derive(Default)]
struct State {
    /// Those that no reply has had.
    events: Vec<CellEvent>,
    /// How many of them have been streamed.
    streamed: usize,
    /// The reply, but for the events.
    ending: Option<CellReply>,
}

impl Progress {
    pub(super) fn push(&self, event: CellEvent) {
        let mut state = lock(&self.state);
        let State { events, streamed, .. } = &mut *state;
        match (events[*streamed..].last_mut(), event) {
            (Some(CellEvent::Stdout(last)), CellEvent::Stdout(text))
            | (Some(CellEvent::Stderr(last)), CellEvent::Stderr(text)) => *last += &text,
            (_, event) => events.push(event),
        }
        self.changed.notify_waiters();
    }

    pub(super) fn take_events(&self) -> Vec<CellEvent> {
        let mut state = lock(&self.state);
        state.streamed = 0;
        std::mem::take(&mut state.events)
    }

    /// The first ending given stands.
    pub(super) fn finish(&self, ending: CellReply) {
        lock(&self.state).ending.get_or_insert(ending);
        self.changed.notify_waiters();
    }

    async fn until<T>(&self, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&mut lock(&self.state)) {
                return found;
            }
            changed.await;
        }
    }
}

/// A cell that waits for its turn, runs, or has ended. Dropping it interrupts the cell.
///
/// The cell does not wait for its events to be read.
pub struct RunningCell {
    pub(super) progress: Arc<Progress>,
    pub(super) interrupt: CancellationToken,
}

impl RunningCell {
    /// The next event, or nothing once the cell has ended. It is safe in `select!`.
    pub async fn next(&self) -> Option<CellEvent> {
        let look = |state: &mut State| {
            let event = state.events.get(state.streamed).cloned();
            state.streamed += usize::from(event.is_some());
            (event.is_some() || state.ending.is_some()).then_some(event)
        };
        self.progress.until(look).await
    }

    /// Stops the cell as Ctrl-C would, and keeps the state. If it has not stopped after 3 s, its interpreter is killed.
    pub fn interrupt(&self) {
        self.interrupt.cancel();
    }

    /// Waits for the cell's end. The reply holds what its events did too.
    pub async fn reply(self) -> CellReply {
        self.reply_within(Duration::MAX).await
    }

    pub(super) async fn reply_within(&self, wait: Duration) -> CellReply {
        let _ = tokio::time::timeout(wait, self.progress.until(|state| state.ending.as_ref().map(drop))).await;
        let mut state = lock(&self.progress.state);
        self.progress.was_read.fetch_or(state.ending.is_some(), Ordering::Relaxed);
        // Asking again gives the ending again, but no output twice.
        let mut reply = state.ending.clone().unwrap_or_else(|| CellReply::empty(ExecState::Running));
        state.streamed = 0;
        for event in state.events.drain(..) {
            reply.add(event);
        }
        reply
    }
}

/// The last cell that has begun in one of a session's interpreters. Clones share it.
#[derive(Clone, Default)]
pub(in crate::session) struct LastCell(Arc<Mutex<Option<Arc<RunningCell>>>>);

impl LastCell {
    pub(super) fn get(&self) -> Option<Arc<RunningCell>> {
        lock(&self.0).clone()
    }

    pub(super) fn set(&self, cell: Arc<RunningCell>) {
        *lock(&self.0) = Some(cell);
    }

    /// Whether there was one, and its reply did not say that the state was lost.
    pub(in crate::session) fn left_state(&self) -> bool {
        self.get().is_some_and(|cell| lock(&cell.progress.state).ending.as_ref().is_none_or(|it| !it.state_lost))
    }
}

impl Drop for RunningCell {
    fn drop(&mut self) {
        self.interrupt();
    }
}

impl std::fmt::Debug for RunningCell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RunningCell").finish_non_exhaustive()
    }
}
