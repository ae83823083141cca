//! Carries one cell from admission to its reply.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::{BoxFuture, ready};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustix::process::Signal;
use serde_json::json;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::context::check_language;
use super::interpreter::{Done, Failure, Interpreter, Message, reply_line};
use super::progress::{LastCell, Progress};
use super::reply::mask_json;
use super::{Cell, CellEvent, CellReply, Context, RunningCell};
use crate::admission::{Ticket, Work};
use crate::session::ExecState;
use crate::session::builder::Config;
use crate::session::sandbox::check_variables;
use crate::{Error, ErrorKind, Hint, Language, Remedy, Runtime, WorkKind, lock, new_id};

/// How long an interrupted cell gets to stop, and how often it is told to.
const PATIENCE: Duration = Duration::from_secs(3);
const REPEAT: Duration = Duration::from_millis(500);
const MAX_OPEN_CALLS: usize = 256;
const MAX_WARNINGS: usize = 16;
const STATE_IS_GONE: &str =
    "The interpreter is replaced, so the variables, imports and functions of earlier cells are gone";

pub(super) type Turn = OwnedMutexGuard<Option<Interpreter>>;

/// What a session knows of a cell's place among the others.
#[derive(Default)]
pub(super) struct Place {
    /// The turn, if it has that already.
    pub(super) turn: Option<Turn>,
    /// Where to note the cell once it has the turn.
    pub(super) last: Option<LastCell>,
    /// Whether earlier cells ran in a session that this one has replaced.
    pub(super) is_state_lost: bool,
}

pub(super) struct Execution {
    context: Context,
    config: Arc<Config>,
    cell: Cell,
    progress: Arc<Progress>,
    interrupt: CancellationToken,
    /// Cancelled by a restart.
    life: CancellationToken,
    reply: CellReply,
    last: Option<LastCell>,
    /// Gets the ending alone, for other callers who ask after the cell.
    onlookers: Arc<Progress>,
}

/// Why an interpreter is of no further use.
enum Loss {
    Exited,
    /// It was interrupted, and did not stop.
    Stuck,
    Failed(Error),
}

impl Execution {
    pub(super) async fn start(context: &Context, mut cell: Cell, place: Place) -> Result<RunningCell, Error> {
        let Place { turn, last, is_state_lost } = place;
        let config = context.inside.admit()?;
        check(&cell, &config)?;
        if cell.language.runs_as() != context.language().runs_as() {
            let message = format!("the context is for {}, and the cell is in {}", context.language(), cell.language);
            return Err(Error::invalid_request(message));
        }
        let life = lock(&context.shared.life).clone();
        let life = life.ok_or_else(|| Error::invalid_request("the context was removed").with_type("NotFound"))?;
        let running = RunningCell { progress: Arc::default(), interrupt: CancellationToken::new() };
        let ticket = config.host.0.admission.admit(Work {
            kind: WorkKind::Cell,
            tenant: config.host.1.tenant.as_ref(),
            id: &new_id(),
            handler: None,
            language: cell.language,
            runtime: Runtime::Process,
            ceiling: config.ceiling.as_ref(),
            cancel: &running.interrupt,
        })?;
        cell.code = cell.code.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let (progress, interrupt) = (running.progress.clone(), running.interrupt.clone());
        let mut reply = CellReply { state_lost: is_state_lost, ..CellReply::empty(ExecState::Done) };
        reply.warnings.extend(is_state_lost.then(|| format!("the session has been started anew. {STATE_IS_GONE}.")));
        let onlookers = Arc::default();
        let mut execution =
            Self { context: context.clone(), config, cell, progress, interrupt, life, reply, last, onlookers };
        execution.audit().await?;
        // Asked for now, so that cells run in the order in which they were given.
        let mut waiting = tokio::task::unconstrained(context.shared.interpreter.clone().lock_owned()).boxed();
        let turn = match turn.or_else(|| (&mut waiting).now_or_never()) {
            Some(turn) => ready(turn).boxed(),
            None => waiting,
        };
        tokio::spawn(execution.run(ticket, turn));
        Ok(running)
    }

    async fn audit(&mut self) -> Result<(), Error> {
        let (inside, cell) = (&self.context.inside, &self.cell);
        let Some(log) = cell.audit.as_ref().or(self.config.audit.as_ref()) else { return Ok(()) };
        match log.cell(&inside.name, cell.language.as_str(), &inside.masker.mask(&cell.code), &cell.packages).await {
            Ok(()) => {}
            Err(mut error) if cell.audit.is_some() => {
                error.message.insert_str(0, "the cell did not run: ");
                return Err(error);
            }
            Err(error) => {
                tracing::warn!(session = inside.name, cause = error.message, "a cell is not on record");
                self.reply.warnings.push(format!("the cell is not in the audit log: {}.", error.message));
            }
        }
        Ok(())
    }

    async fn run(mut self, mut ticket: Ticket, turn: BoxFuture<'static, Turn>) {
        let (interrupt, life, inside) = (self.interrupt.clone(), self.life.clone(), self.context.inside.clone());
        let prepared = tokio::select! {
            biased;
            () = inside.ended.cancelled() => Err(inside.ended_error()),
            () = life.cancelled() => Err(Error::new(ErrorKind::Cancelled, "the context was restarted before the cell ran")),
            () = interrupt.cancelled() => Err(Error::new(ErrorKind::Cancelled, "the cell was interrupted before it ran")),
            prepared = self.prepare(&mut ticket, turn) => prepared,
        };
        let result = match prepared {
            Ok(mut turn) => self.execute(&mut turn).await,
            Err(error) => Err(error),
        };
        // The turn and the slot are free before the caller hears of the end.
        drop(ticket);
        self.reply.error = result.err();
        if let Some(error) = &mut self.reply.error {
            inside.masker.mask_error(error);
            if error.type_name.as_deref() == Some("SandboxEnded") && inside.ended.is_cancelled() {
                (self.reply.state, self.reply.state_lost, error.kind) = (ExecState::Ended, true, ErrorKind::Exited);
            }
        }
        self.reply.refused_hosts =
            inside.program.take_refused_hosts().iter().map(|it| inside.masker.mask(it)).collect();
        if self.last.is_some() {
            let mut ending = self.reply.clone();
            ending.warnings.push("the cell's output went to the caller that started it.".into());
            self.onlookers.finish(ending);
        }
        self.progress.finish(std::mem::replace(&mut self.reply, CellReply::empty(ExecState::Done)));
    }

    /// Gives the turn, with an interpreter that is alive.
    async fn prepare(&mut self, ticket: &mut Ticket, turn: BoxFuture<'static, Turn>) -> Result<Turn, Error> {
        let (inside, language) = (&self.context.inside, self.cell.language.runs_as());
        let mut turn = turn.await;
        if let Some(last) = &self.last {
            last.set(Arc::new(RunningCell { progress: self.onlookers.clone(), interrupt: self.interrupt.clone() }));
        }
        if !self.cell.packages.is_empty() {
            let set = inside.install(language, &self.cell.packages).await?;
            self.reply.warnings.extend(set.iter().flat_map(|set| set.warnings()));
        }
        inside.provide_base(language).await?;
        ticket.wait_for_slot().await?;
        if self.cell.language == Language::TypeScript {
            self.cell.code = self.config.host.transpile_cell(&self.cell.code, &inside.policy).await?;
        }
        if let Some(dead) = turn.as_ref().filter(|it| it.messages.is_closed()) {
            let cause = self.why_it_exited(dead).await;
            if inside.ended.is_cancelled() {
                return Err(cause);
            }
            if dead.count > 0 {
                self.reply.state_lost = true;
                self.reply.warnings.push(format!("before this cell, {}. {STATE_IS_GONE}.", cause.message));
            }
            *turn = None;
        }
        if lock(&self.context.shared.loss_was_read).take().is_some_and(|was_read| !was_read.load(Ordering::Relaxed)) {
            self.reply.state_lost = true;
            self.reply.warnings.push(format!("an earlier cell lost its interpreter. {STATE_IS_GONE}."));
        }
        if self.reply.state_lost {
            self.note_loss();
        }
        if turn.is_none() {
            *turn = Some(Interpreter::start(inside, language, self.context.folder()).await?);
        }
        Ok(turn)
    }

    async fn execute(&mut self, turn: &mut Turn) -> Result<(), Error> {
        let interpreter = turn.as_mut().ok_or_else(|| Error::internal("the cell has no interpreter"))?;
        interpreter.count += 1;
        self.progress.push(CellEvent::Started(interpreter.count));
        // A message that a cell forged after its end is not this one's.
        while interpreter.messages.try_recv().is_ok() {}
        lock(&interpreter.output).begin(&self.progress);
        let (timeout, evictions) = (self.timeout(), self.context.inside.program.evictions());
        let (ended, timed_out) = self.converse(interpreter, timeout).await;
        let stopped = || match timeout.filter(|_| timed_out) {
            Some(limit) => Error::new(
                ErrorKind::Timeout,
                format!("the cell ran for longer than {}", humantime::format_duration(limit)),
            ),
            None => Error::new(ErrorKind::Cancelled, "the cell was interrupted"),
        };
        let mut error = match ended {
            Ok(done) => {
                self.reply.truncated = lock(&interpreter.output).end();
                self.reply.warnings.extend(self.context.inside.eviction_since(evictions));
                let was_stopped = done.interrupted && (timed_out || self.interrupt.is_cancelled());
                return self.conclude(*done, was_stopped.then(stopped));
            }
            Err(Loss::Exited) => self.why_it_exited(interpreter).await,
            Err(Loss::Failed(error)) => error,
            Err(Loss::Stuck) => {
                let error = stopped();
                Error { message: format!("{}, and did not stop", error.message), ..error }
            }
        };
        interpreter.child.signal(Signal::KILL);
        // Its last output comes before the reply, and its memory is free before the next one starts.
        let _ = tokio::time::timeout(PATIENCE, async { while interpreter.messages.recv().await.is_some() {} }).await;
        (self.reply.truncated, self.reply.state_lost) = (lock(&interpreter.output).end(), true);
        **turn = None;
        self.note_loss();
        if !self.context.inside.ended.is_cancelled() {
            error.message = format!("{}. {STATE_IS_GONE}", error.message);
        }
        Err(error)
    }

    /// Has the next cell tell of the loss too, unless this one's reply is read first. A restart needs no telling.
    fn note_loss(&self) {
        *lock(&self.context.shared.loss_was_read) = (!self.life.is_cancelled()).then(|| self.progress.was_read.clone());
    }

    fn timeout(&self) -> Option<Duration> {
        let usual = self.context.inside.policy.limits.timeout;
        let cut = |ceiling: &crate::Ceiling| ceiling.cut_timeout(self.cell.timeout.unwrap_or(Duration::MAX), usual);
        self.config.ceiling.as_ref().map(cut).or(self.cell.timeout)
    }

    /// Gives the cell's end, and whether its time ran out.
    async fn converse(
        &self,
        interpreter: &mut Interpreter,
        timeout: Option<Duration>,
    ) -> (Result<Box<Done>, Loss>, bool) {
        let Interpreter { child, messages, lines, limit, count, .. } = interpreter;
        let Cell { code, env, structured, functions, function_names, .. } = &self.cell;
        let run = json!({"run": {
            "code": code, "count": count, "env": env, "functions": function_names, "structured": structured, "limit": limit,
        }});
        let (lines, mut sending) = (&*lines, FuturesUnordered::new());
        sending.push(async move { lines.send(run.to_string()).await.ok().and(None) }.boxed());
        let (mut calls, mut unanswered) = (FuturesUnordered::new(), HashSet::new());
        let mut deadline = pin!(sleep(timeout.unwrap_or(Duration::MAX)));
        let (mut has_started, mut timed_out) = (false, false);
        // When it was first told to stop, and when it is told next.
        let mut stopping: Option<(Instant, Instant)> = None;
        let ended = loop {
            let next_signal = stopping.map_or_else(Instant::now, |(_, next)| next);
            tokio::select! {
                biased;
                () = self.life.cancelled() => break Err(Loss::Failed(Error::new(ErrorKind::Cancelled, "the context was restarted"))),
                () = self.interrupt.cancelled(), if stopping.is_none() => stopping = Some((Instant::now(), Instant::now())),
                () = &mut deadline, if stopping.is_none() => (stopping, timed_out) = (Some((Instant::now(), Instant::now())), true),
                () = sleep_until(next_signal), if stopping.is_some() => match &mut stopping {
                    Some((since, next)) if since.elapsed() < PATIENCE => {
                        *next = Instant::now() + if has_started { REPEAT } else { Duration::from_millis(10) };
                        if has_started {
                            child.signal(Signal::INT);
                        }
                    }
                    _ => break Err(Loss::Stuck),
                },
                Some(answered) = sending.next() => if let Some(id) = answered {
                    unanswered.remove(&id);
                },
                // Results that the interpreter does not read stay with their functions, which can count them.
                Some((id, result)) = calls.next(), if sending.is_empty() => {
                    sending.push(async move { lines.send(reply_line(id, result)).await.ok().map(|()| id) }.boxed());
                }
                // The end of a cell that is stopping may lie behind further calls.
                message = messages.recv(), if calls.len() < MAX_OPEN_CALLS || stopping.is_some() => match message {
                    None => break Err(Loss::Exited),
                    Some(Message::Started(number)) => has_started |= number == *count,
                    Some(Message::Done(done)) => break Ok(done),
                    Some(Message::Call { id, name, input }) => {
                        unanswered.insert(id);
                        if calls.len() < MAX_OPEN_CALLS {
                            calls.push(async move { (id, functions.call(&name, input).await) }.boxed());
                        }
                    }
                    Some(Message::Malformed(why)) => {
                        let message = format!("the interpreter sent a malformed message: {why}");
                        break Err(Loss::Failed(Error::new(ErrorKind::InvalidOutput, message)));
                    }
                    Some(Message::Display(_)) => {}
                },
            }
        };
        if !unanswered.is_empty() {
            // A thread or a promise that outlives the cell would otherwise wait for ever.
            let lines = lines.clone();
            tokio::spawn(async move {
                for id in unanswered {
                    let _ = lines.send(reply_line(id, Err("the cell ended before the function returned".into()))).await;
                }
            });
        }
        (ended, timed_out)
    }

    /// `stopped` is the error to give if the cell ended because it was told to.
    fn conclude(&mut self, done: Done, stopped: Option<Error>) -> Result<(), Error> {
        let masker = &self.context.inside.masker;
        self.reply.value = done.value.map(|value| mask_json(value, masker));
        self.reply.warnings.extend(done.warnings.iter().take(MAX_WARNINGS).map(|warning| masker.mask(warning)));
        if let Some(result) = done.result {
            let result = result.masked(masker);
            self.reply.text = result.string("text/plain");
            self.progress.push(CellEvent::Result(result));
        }
        let Some(Failure { type_name, message, line, traceback }) = done.error else {
            return stopped.map_or(Ok(()), Err);
        };
        let error = stopped.unwrap_or_else(|| Error::new(ErrorKind::Exception, message));
        let mut error = Error { line, traceback, ..error.with_type(&type_name) };
        if let Some(hint) = self.hint_for_import(&type_name, &error.message) {
            error.set_hint(hint);
        }
        Err(error)
    }

    fn hint_for_import(&self, type_name: &str, message: &str) -> Option<Hint> {
        let rules = &self.cell.language.runs_as().interpreter()?.packages;
        let line = format!("{type_name}: {message}");
        let names_it = |opening: &&str| {
            let (kind, words) = opening.split_once(": ")?;
            line.strip_prefix(kind.split(' ').next()?)?.strip_prefix(": ")?.strip_prefix(words)
        };
        let (module, _) = rules.missing_module_lines.0.iter().find_map(names_it)?.split_once('\'')?;
        let package = (rules.provider)(module).filter(|_| !module.starts_with(['.', '/']))?;
        let may_install = self
            .config
            .ceiling
            .as_ref()
            .is_none_or(|it| it.allows(&Remedy::Package(package.clone()), &self.config.policy));
        let advice = format!("install it with the line `!{} install {package}`", rules.usual_installer);
        may_install.then(|| Hint::new(format!("its package may be named {package}"), [Remedy::advice(advice)]))
    }

    async fn why_it_exited(&self, interpreter: &Interpreter) -> Error {
        let inside = &self.context.inside;
        let heap_is_full = self.cell.language.runs_as().interpreter().and_then(|it| it.out_of_memory);
        let says =
            |words: &str| memchr::memmem::find(&lock(&interpreter.output).last_words, words.as_bytes()).is_some();
        match inside.wait_for(&interpreter.child).await {
            Err(ended) => ended,
            Ok((exit, _)) if exit.error.is_some() || (exit.signal.is_some() && heap_is_full.is_some_and(says)) => {
                inside.memory_error()
            }
            Ok((_, how)) => Error::new(ErrorKind::Exited, format!("the interpreter {how}")),
        }
    }
}

/// The caller is released even if the task is dropped.
impl Drop for Execution {
    fn drop(&mut self) {
        let error = Some(Error::internal("the cell's task failed"));
        let ending = CellReply { error, ..CellReply::empty(ExecState::Done) };
        self.onlookers.finish(ending.clone());
        self.progress.finish(ending);
    }
}

/// What can be known without a sandbox.
pub(super) fn check(cell: &Cell, config: &Config) -> Result<(), Error> {
    config.check_caller()?;
    check_language(cell.language)?;
    config.check_length(&cell.code)?;
    check_variables(&cell.env)?;
    if cell.timeout == Some(Duration::ZERO) {
        return Err(Error::invalid_request("the time limit must be above 0"));
    }
    Ok(())
}
