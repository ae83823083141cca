//! One life of a session, from its start to its end: what callers and the driver share.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::builder::{Config, Settings};
use super::calls::Size;
use super::cell::LastCell;
use super::ordering::Ordering;
use super::protocol::{Held, Order, Shell};
use super::question::Question;
use super::sandbox::Inside;
use super::stream::{Decoder, Marks, Piece};
use super::text::Text;
use super::transcript::{MAX_LINE, Transcript};
use super::{Input, Start, State, Status};
use crate::output::mask::Masker;
use crate::{Error, Language, Protection, lock};

/// Input that the terminal has not taken yet, in bytes.
const INPUT_ROOM: usize = 16 << 20;
/// How long after a key the output may be its echo.
const ECHO_TIME: Duration = Duration::from_millis(500);
/// Up one line and erase: removes the prompt that the shell has just left.
const ERASE_PROMPT: &str = "\x1b[A\r\x1b[J";

pub(super) struct Run {
    pub(super) name: String,
    pub(super) command: Option<String>,
    pub(super) ssh: Option<String>,
    /// Marks the shell's requests, marks and processes as this run's.
    pub(super) token: String,
    /// The settings that it started with, and those that hold now.
    pub(super) config: Arc<Config>,
    pub(super) settings: Settings,
    pub(super) masker: Masker,
    state: Mutex<RunState>,
    /// Wakes those who wait for the shell's phase or the session's state. Output alone does not.
    pub(super) changed: Notify,
    pub(super) stop: CancellationToken,
    /// Drops a remote shell's connection at once.
    pub(super) discard: CancellationToken,
    input_room: Arc<Semaphore>,
}

pub(super) struct RunState {
    pub(super) life: State,
    pub(super) version: u64,
    pub(super) exit_code: Option<i32>,
    pub(super) reason: Option<String>,
    /// Why it never started.
    pub(super) failure: Option<Error>,
    pub(super) protections: Vec<Protection>,
    /// Whether a caller stopped it, after which a resync starts anew.
    pub(super) stopped: bool,
    /// Whether a caller has learnt of its end.
    pub(super) told: bool,
    pub(super) shell: Shell,
    pub(super) unread: Text,
    pub(super) refused_hosts: Vec<String>,
    pub(super) audit_error: Option<String>,
    pub(super) question: Question,
    pub(super) last_output: Instant,
    pub(super) last_input: Option<Instant>,
    pub(super) last_call: Instant,
    ordering: Ordering<Held>,
    decoder: Decoder,
    /// Whether the output is still that of the shell's start-up files, which is kept only to explain a failure.
    starting: bool,
    pub(super) transcript: Option<Arc<Transcript>>,
    pub(super) mirror: Option<Mirror>,
    /// Its sandbox, while it is alive on this machine.
    pub(super) inside: Option<Arc<Inside>>,
    /// For each language, the last cell that a caller may ask after.
    pub(super) cells: HashMap<Language, LastCell>,
    /// The languages whose state went with an earlier session of this name, and whose next cell must say so.
    pub(super) lost_cells: HashSet<Language>,
}

/// Passes on whole lines, so that those of several sessions do not mix.
pub(super) struct Mirror {
    pub(super) name: String,
    pub(super) transcript: Option<Arc<Transcript>>,
    line: String,
}

impl Mirror {
    pub(super) fn new(name: String, transcript: Arc<Transcript>) -> Self {
        Self { name, transcript: Some(transcript), line: String::new() }
    }

    fn push(&mut self, text: &str) {
        let Some(transcript) = &self.transcript else { return };
        let (lines, rest) = text.split_at(text.rfind('\n').map_or(0, |at| at + 1));
        if !lines.is_empty() {
            self.line.push_str(lines);
            transcript.push(&self.line);
            self.line.clear();
        }
        self.line.push_str(rest);
        if self.line.len() > MAX_LINE + 1 {
            self.end_line();
        }
    }

    pub(super) fn end_line(&mut self) {
        if !self.line.is_empty() {
            self.push("\r\n");
        }
    }
}

impl Run {
    pub(super) fn new(
        name: &str,
        start: Start,
        settings: Settings,
        stop: CancellationToken,
        version: u64,
        (transcript, mirror): (Arc<Transcript>, Option<Mirror>),
    ) -> (Arc<Self>, mpsc::UnboundedReceiver<Order>) {
        let token = format!("{:020}", u64::from_ne_bytes(handler_sandbox::random_bytes()));
        let (orders, receiver) = mpsc::unbounded_channel();
        let config = settings.get();
        let masker = Masker::new(&config.policy);
        let state = RunState {
            life: State::Init,
            version,
            exit_code: None,
            reason: None,
            failure: None,
            protections: Vec::new(),
            stopped: false,
            told: false,
            shell: Shell::new(token.clone(), orders, start.command.as_deref()),
            unread: Text::new(config.max_text),
            refused_hosts: Vec::new(),
            audit_error: None,
            question: Question::default(),
            last_output: Instant::now(),
            last_input: None,
            last_call: Instant::now(),
            ordering: Ordering::new(),
            decoder: Decoder::new(masker.clone()),
            starting: true,
            transcript: Some(transcript),
            mirror,
            inside: None,
            cells: HashMap::new(),
            lost_cells: HashSet::new(),
        };
        let run = Self {
            name: name.to_owned(),
            command: start.command,
            ssh: start.ssh,
            token,
            config,
            settings,
            masker,
            state: Mutex::new(state),
            changed: Notify::new(),
            stop,
            discard: CancellationToken::new(),
            input_room: Arc::new(Semaphore::new(INPUT_ROOM)),
        };
        (Arc::new(run), receiver)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, RunState> {
        lock(&self.state)
    }

    /// Changes the state, and wakes those who wait for it.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut RunState) -> T) -> T {
        let mut state = self.state();
        let result = change(&mut state);
        if !state.shell.is_running() {
            state.question = Question::default();
        }
        // Versions after a stop are spoken for by the run that replaces this one.
        if state.life == State::Init && state.shell.has_started() && !self.stop.is_cancelled() {
            self.enter(&mut state, State::Running);
        }
        self.changed.notify_waiters();
        result
    }

    pub(super) fn enter(&self, state: &mut RunState, life: State) {
        state.version += u64::from(life != state.life);
        state.life = life;
        if let Some(transcript) = &state.transcript {
            transcript.publish_status(self.describe(state));
        }
    }

    pub(super) async fn until(&self, holds: impl Fn(&RunState) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&self.state()) {
                return;
            }
            changed.await;
        }
    }

    pub(super) async fn started(&self) -> Result<(), Error> {
        self.until(|state| state.life != State::Init).await;
        self.state().failure.clone().map_or(Ok(()), Err)
    }

    pub(super) async fn ended(&self) {
        self.until(|state| state.life == State::Done).await;
    }

    /// Starts to stop it. The first reason given stands.
    pub(super) fn ask_to_stop(&self, reason: &str) -> MutexGuard<'_, RunState> {
        let mut state = self.state();
        if state.life != State::Done {
            state.reason.get_or_insert_with(|| reason.to_owned());
        }
        self.stop.cancel();
        state
    }

    /// The status, for a caller.
    pub(super) fn status(&self) -> Status {
        let mut state = self.state();
        state.told |= state.life == State::Done;
        self.describe(&state)
    }

    pub(super) fn describe(&self, state: &RunState) -> Status {
        Status {
            name: self.name.clone(),
            state: state.life,
            version: state.version,
            exit_code: state.exit_code,
            reason: state.reason.clone().filter(|_| state.life == State::Done),
            busy: state.shell.is_occupied(),
            command: self.command.as_deref().map(|command| self.masker.mask(command)),
            ssh: self.ssh.clone(),
            mirror: state.mirror.as_ref().map(|mirror| mirror.name.clone()),
            confined: state.protections.contains(&Protection::Files),
            protections: state.protections.clone(),
            next_seq: state.ordering.next(),
            transcript_error: state.transcript.as_ref().and_then(|transcript| transcript.error()),
            audit_error: state.audit_error.clone(),
        }
    }

    pub(super) fn input(&self, input: Input, number: Option<u64>) -> Result<(), Error> {
        let size = 64 + if let Input::Data(keys) = &input { keys.len() } else { 0 };
        if size > INPUT_ROOM / 2 {
            return Err(Error::invalid_request("one input holds less than 8 MiB"));
        }
        if let Input::Resize { cols, rows } = input {
            Size::new(cols, rows)?;
        }
        let room = self.input_room.clone().try_acquire_many_owned(size as u32).ok();
        // A signal must get through to a job that reads nothing.
        if room.is_none() && !(matches!(input, Input::Signal(_)) && self.state().shell.is_running()) {
            return Err(Error::overloaded("the terminal has not taken the last 16 MiB of input"));
        }
        let held = Held { input, _room: room };
        self.update(|state| {
            if state.life == State::Done {
                state.told = true;
                return Err(Error::invalid_request(format!("session {} has ended", self.name))
                    .with_hint("the next command starts a new one"));
            }
            state.last_call = Instant::now();
            let due = match number {
                Some(number) => state.ordering.accept(number, held)?,
                None => vec![held],
            };
            for held in due {
                match held.input {
                    Input::Resize { cols, rows } => state.unread.resize(Size { cols, rows }),
                    Input::Data(ref keys) if keys.is_empty() => {}
                    _ => (state.question, state.last_input) = (Question::default(), Some(Instant::now())),
                }
                state.shell.input(held);
            }
            Ok(())
        })
    }

    pub(super) fn on_output(&self, marks: &mut Marks, bytes: &[u8]) {
        marks.split(bytes, |piece| match piece {
            Piece::Output([]) => {}
            Piece::Output(bytes) => {
                let mut state = self.state();
                state.last_output = Instant::now();
                let text = state.decoder.push(bytes);
                state.show(&text);
                if state.shell.on_output() {
                    self.changed.notify_waiters();
                }
                // A typist must see each key at once, but a background job's secret may still be half written.
                if state.shell.is_at_prompt() && state.last_input.is_some_and(|at| at.elapsed() < ECHO_TIME) {
                    state.show_held_back();
                }
            }
            Piece::Mark(number) => self.update(|state| {
                if std::mem::take(&mut state.starting) {
                    state.unread.take();
                } else if state.shell.is_leaving_prompt() {
                    state.unread.push(ERASE_PROMPT);
                }
                state.end_command();
                state.shell.on_mark(number);
            }),
        });
    }

    /// Waits until the output so far would outlive this process.
    pub(super) async fn flush(&self) {
        for transcript in self.transcripts() {
            transcript.flush().await;
        }
    }

    pub(super) fn transcripts(&self) -> impl Iterator<Item = Arc<Transcript>> + use<> {
        let state = self.state();
        [state.transcript.clone(), state.mirror.as_ref().and_then(|mirror| mirror.transcript.clone())]
            .into_iter()
            .flatten()
    }
}

impl RunState {
    fn show(&mut self, text: &str) {
        self.unread.push(text);
        if let (false, Some(transcript)) = (self.starting, &self.transcript) {
            transcript.push(text);
            if let Some(mirror) = &mut self.mirror {
                mirror.push(text);
            }
        }
    }

    pub(super) fn show_held_back(&mut self) {
        let text = self.decoder.flush();
        self.show(&text);
    }

    /// Keeps what one command printed from running into what the next one prints.
    pub(super) fn end_command(&mut self) {
        self.show_held_back();
        if self.unread.unfinished_line_ends_with().is_some() {
            self.transcript.iter().for_each(Transcript::end_line);
        }
        self.mirror.iter_mut().for_each(Mirror::end_line);
        self.unread.end_command();
    }

    /// The languages in which, for all that callers have been told, cells have left their state.
    pub(super) fn languages_with_state(&self) -> HashSet<Language> {
        let with_state = self.cells.iter().filter(|(_, last)| last.left_state()).map(|(language, _)| language);
        with_state.chain(&self.lost_cells).copied().collect()
    }

    /// Lets go of the last cells' replies, and keeps only that there were any.
    pub(super) fn forget_cells(&mut self) {
        self.lost_cells = self.languages_with_state();
        self.cells.clear();
    }

    /// Lets go of what an ended session has no use for.
    pub(super) fn release(&mut self) {
        self.transcript = None;
        self.inside = None;
        self.ordering.forget_early();
        self.mirror.iter_mut().for_each(|mirror| mirror.transcript = None);
    }
}
