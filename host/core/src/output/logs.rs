//! A call's two logs: masked, cut to their limit, and passed on live.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::output::mask::Masker;
use crate::{Outcome, Policy, lock};

/// How far a reader of whole logs may fall behind before the call waits for it.
const BACKLOG: usize = 1 << 20;
const MAX_WARNINGS: usize = 20;
const MAX_WARNING_BYTES: usize = 1000;

/// One of a call's two logs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum LogStream {
    /// The standard output.
    Stdout,
    /// The standard error.
    Stderr,
}

/// A piece of a log. It never ends in the middle of a UTF-8 character, unless the log does.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogChunk {
    /// The log that it belongs to.
    pub stream: LogStream,
    /// What was written.
    pub bytes: Vec<u8>,
}

impl LogChunk {
    /// The bytes as text, with U+FFFD for those that are not UTF-8.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }
}

/// What a live reader gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Live {
    Nothing,
    /// What the outcome keeps: the head as it is written, and the tail at the end.
    Kept,
    Whole,
}

/// The logs of one call. Clones share them.
#[derive(Clone)]
pub(crate) struct Logs(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    written: Notify,
    read: Notify,
}

struct State {
    logs: [Log; 2],
    warnings: Vec<String>,
    live: Live,
    unread: VecDeque<LogChunk>,
    unread_bytes: usize,
    finished: bool,
}

/// One stream: its start and its end, within a limit.
pub(crate) struct Log {
    masker: Masker,
    /// The start of a character whose other bytes have not come yet.
    partial: Vec<u8>,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    limit: usize,
    left_out: u64,
}

impl Logs {
    pub(crate) fn new(policy: &Policy, live: Live) -> Self {
        let masker = Masker::new(policy);
        let limit = usize::try_from(policy.limits.max_log).unwrap_or(usize::MAX);
        let logs = [Log::new(masker.clone(), limit), Log::new(masker, limit)];
        let state =
            State { logs, warnings: Vec::new(), live, unread: VecDeque::new(), unread_bytes: 0, finished: false };
        Self(Arc::new(Shared { state: Mutex::new(state), written: Notify::new(), read: Notify::new() }))
    }

    /// Adds to a log. It never waits; a writer of whole logs waits for [`Self::room`] first.
    pub(crate) fn write(&self, stream: LogStream, bytes: &[u8]) {
        let mut state = lock(&self.0.state);
        let text = state.logs[stream as usize].decode(bytes);
        state.record(stream, &text);
        self.0.written.notify_one();
    }

    /// Adds a warning to the outcome, unless it has this one or too many.
    pub(crate) fn warn(&self, warning: &str) {
        let mut state = lock(&self.0.state);
        if state.warnings.len() < MAX_WARNINGS {
            let mut text = state.logs[0].masker.mask(warning);
            text.truncate(text.floor_char_boundary(MAX_WARNING_BYTES));
            if !state.warnings.contains(&text) {
                state.warnings.push(text);
            }
        }
    }

    /// Waits until the live reader has caught up enough.
    pub(crate) async fn room(&self) {
        loop {
            let read = self.0.read.notified();
            if !lock(&self.0.state).is_backed_up() {
                return;
            }
            read.await;
        }
    }

    /// Ends the logs and moves them into the outcome.
    pub(crate) fn finish(&self, outcome: &mut Outcome) {
        let mut state = lock(&self.0.state);
        for (stream, text) in [(LogStream::Stdout, &mut outcome.stdout), (LogStream::Stderr, &mut outcome.stderr)] {
            let log = &mut state.logs[stream as usize];
            let rest = [std::mem::take(&mut log.partial), log.masker.finish()].concat();
            state.record(stream, &rest);
            let log = &mut state.logs[stream as usize];
            let (mut kept, tail) = (std::mem::take(&mut log.head), log.take_tail());
            outcome.truncated |= log.left_out > 0;
            if state.live == Live::Kept {
                state.publish(stream, &tail);
            }
            kept.extend(tail);
            *text = String::from_utf8(kept).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into_owned());
        }
        outcome.warnings = std::mem::take(&mut state.warnings);
        drop(state);
        self.close();
    }

    /// Tells the live reader that no more will come.
    pub(crate) fn close(&self) {
        lock(&self.0.state).finished = true;
        self.0.written.notify_one();
    }

    /// The next live chunk, or none once the call has ended.
    pub(crate) async fn next(&self) -> Option<LogChunk> {
        loop {
            {
                let mut state = lock(&self.0.state);
                if let Some(chunk) = state.unread.pop_front() {
                    state.unread_bytes -= chunk.bytes.len();
                    self.0.read.notify_waiters();
                    return Some(chunk);
                }
                if state.finished {
                    return None;
                }
            }
            self.0.written.notified().await;
        }
    }

    /// Stops keeping chunks for a live reader that has gone.
    pub(crate) fn stop_live(&self) {
        let mut state = lock(&self.0.state);
        (state.live, state.unread, state.unread_bytes) = (Live::Nothing, VecDeque::new(), 0);
        self.0.read.notify_waiters();
    }
}

impl State {
    fn is_backed_up(&self) -> bool {
        self.live == Live::Whole && self.unread_bytes > BACKLOG
    }

    fn record(&mut self, stream: LogStream, text: &[u8]) {
        let in_head = self.logs[stream as usize].keep(text);
        match self.live {
            Live::Nothing => {}
            Live::Kept => self.publish(stream, &text[..in_head]),
            Live::Whole => self.publish(stream, text),
        }
    }

    fn publish(&mut self, stream: LogStream, bytes: &[u8]) {
        self.unread_bytes += bytes.len();
        match self.unread.back_mut() {
            _ if bytes.is_empty() => {}
            Some(last) if last.stream == stream && last.bytes.len() < 1 << 16 => last.bytes.extend_from_slice(bytes),
            _ => self.unread.push_back(LogChunk { stream, bytes: bytes.to_vec() }),
        }
    }
}

impl Log {
    pub(crate) fn new(masker: Masker, limit: usize) -> Self {
        Self { masker, partial: Vec::new(), head: Vec::new(), tail: VecDeque::new(), limit, left_out: 0 }
    }

    /// Gives the masked text, as far as it is in whole characters.
    fn decode(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut text = std::mem::take(&mut self.partial);
        if self.masker.is_empty() {
            text.extend_from_slice(bytes);
        } else {
            text.extend(self.masker.push(bytes));
        }
        self.partial = text.split_off(whole_characters(&text));
        text
    }

    /// Takes more of the stream, and gives what that adds to its start.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut text = self.decode(bytes);
        let in_head = self.keep(&text);
        text.truncate(in_head);
        text
    }

    /// Gives all that [`Self::push`] has not, and whether any was left out. It then starts anew.
    pub(crate) fn take_rest(&mut self) -> (Vec<u8>, bool) {
        let mut text = [std::mem::take(&mut self.partial), self.masker.finish()].concat();
        let in_head = self.keep(&text);
        text.truncate(in_head);
        text.extend(self.take_tail());
        self.head = Vec::new();
        (text, std::mem::take(&mut self.left_out) > 0)
    }

    /// Keeps what the limit allows, and says how many bytes went to the head.
    fn keep(&mut self, text: &[u8]) -> usize {
        let head_is_open = self.tail.is_empty() && self.left_out == 0;
        let room = if head_is_open { self.limit / 2 - self.head.len() } else { 0 };
        let in_head = if text.len() <= room { text.len() } else { whole_characters(&text[..room]) };
        self.head.extend_from_slice(&text[..in_head]);
        self.tail.extend(&text[in_head..]);
        let excess = self.tail.len().saturating_sub(self.limit - self.head.len());
        self.tail.drain(..excess);
        self.left_out += excess as u64;
        in_head
    }

    /// The tail, after a note of what was left out before it.
    fn take_tail(&mut self) -> Vec<u8> {
        let tail = Vec::from(std::mem::take(&mut self.tail));
        if self.left_out == 0 {
            return tail;
        }
        let cut_character = tail.iter().take(3).take_while(|byte| **byte & 0xC0 == 0x80).count();
        let note = format!("\n[… {} bytes left out …]\n", self.left_out + cut_character as u64);
        [note.as_bytes(), &tail[cut_character..]].concat()
    }
}

/// The length of `bytes` without a last character that is still incomplete.
pub(crate) fn whole_characters(bytes: &[u8]) -> usize {
    let last_start = (bytes.len().saturating_sub(3)..bytes.len()).rev().find(|at| bytes[*at] & 0xC0 != 0x80);
    let incomplete = |at: &usize| std::str::from_utf8(&bytes[*at..]).is_err_and(|error| error.error_len().is_none());
    last_start.filter(incomplete).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_live_log_equals_the_kept_one_and_characters_stay_whole() {
        let text = "añ東🙂".repeat(20);
        for (limit, width) in [(200, 1), (199, 1), (31, 3), (32, 7), (33, 500), (0, 2)] {
            let mut policy = Policy::default();
            policy.limits.max_log = limit;
            let logs = Logs::new(&policy, Live::Kept);
            text.as_bytes().chunks(width).for_each(|chunk| logs.write(LogStream::Stdout, chunk));
            let mut outcome = Outcome::new(String::new(), crate::Runtime::Process, Ok(None));
            logs.finish(&mut outcome);
            let mut live = String::new();
            while let Some(chunk) = logs.next().await {
                live += &chunk.text();
            }
            assert_eq!(live, outcome.stdout);
            assert_eq!(outcome.truncated, limit < 200);
            assert_eq!(live == text, limit == 200);
            assert!(!live.contains('\u{FFFD}'), "{live}");
        }
    }
}
