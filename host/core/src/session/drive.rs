//! Carries a run from its start to its end, the same way on every back end.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::calls::{Interpreter, Size};
use super::local::Local;
use super::long_lines::LongLines;
use super::protocol::{Held, Order};
use super::question::{Probe, Question};
use super::record::Records;
use super::run::Run;
use super::stream::Marks;
use super::transcript::Transcript;
use super::{Input, Signal, State};
use crate::{Error, ErrorKind, Protection};

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long input may be stuck before signals and requests go past it.
const STUCK: Duration = Duration::from_millis(250);

#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Ending {
    pub(super) exit_code: Option<i32>,
    pub(super) reason: Option<String>,
}

/// A shell on a terminal. Failures to write are not reported: they mean that it is ending, which `wait` tells.
pub(super) trait Terminal: Sync {
    fn protections(&self) -> Vec<Protection>;
    fn take_refused_hosts(&self) -> Vec<String>;
    /// Appends some output, or says that there will be no more.
    fn read(&self, output: &mut Vec<u8>) -> impl Future<Output = bool> + Send;
    /// The shell's next report. The driver always has a call of this pending.
    fn report(&self) -> impl Future<Output = Option<String>> + Send;
    fn write(&self, keys: Bytes) -> impl Future<Output = ()> + Send;
    fn request(&self, request: Bytes) -> impl Future<Output = ()> + Send;
    fn signal(&self, signal: Signal) -> impl Future<Output = ()> + Send;
    fn resize(&self, size: Size) -> impl Future<Output = ()> + Send;
    fn probe(&self) -> impl Future<Output = Probe> + Send;
    /// Waits until the shell has ended, or ends it once `stop` is cancelled. None of its processes is left.
    fn wait(&self, stop: &CancellationToken) -> impl Future<Output = Ending> + Send;
}

pub(super) async fn drive(
    run: Arc<Run>,
    orders: mpsc::UnboundedReceiver<Order>,
    replaced: Option<Arc<Run>>,
    records: Records,
) {
    // Callers are released even if this task is dropped.
    let mut finish = Finish { run: &run, result: Err(Error::internal("the session's task failed")) };
    if let Some(replaced) = replaced {
        replaced.ended().await;
    }
    run.enter(&mut run.state(), State::Init);
    run.transcripts().take(1).for_each(|transcript| transcript.end_line());
    if let Err(error) = records.begin(&run.name, run.ssh.as_deref()).await {
        return finish.result = Err(error);
    }
    finish.result = start_and_follow(&run, orders).await;
    run.state().end_command();
    run.flush().await;
    let ending = finish.ending(run.state().reason.clone());
    records.end(&run.name, run.ssh.as_deref(), ending).await;
}

async fn start_and_follow(run: &Run, orders: mpsc::UnboundedReceiver<Order>) -> Result<Ending, Error> {
    let stopped = || Error::new(ErrorKind::Cancelled, "the session was stopped before it had started");
    if let Some(command) = &run.command {
        run.audit(None, Interpreter::Shell, command).await?;
    }
    #[cfg(feature = "ssh")]
    if let Some(name) = &run.ssh {
        let remote = run.stop.run_until_cancelled(super::ssh::Remote::start(run, name)).await.ok_or_else(stopped)??;
        return follow(run, &remote, orders).await;
    }
    let local = run.stop.run_until_cancelled(Local::start(run)).await.ok_or_else(stopped)??;
    follow(run, &local, orders).await
}

struct Finish<'a> {
    run: &'a Run,
    result: Result<Ending, Error>,
}

impl Finish<'_> {
    /// `asked` is the reason for which the run was asked to stop, if it was.
    fn ending(&self, asked: Option<String>) -> Ending {
        match &self.result {
            Ok(ending) => Ending { exit_code: ending.exit_code, reason: asked.or_else(|| ending.reason.clone()) },
            Err(error) => Ending { exit_code: None, reason: Some(self.run.masker.mask(&error.message)) },
        }
    }
}

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        let mut state = self.run.state();
        let ending = self.ending(state.reason.take());
        (state.exit_code, state.reason) = (ending.exit_code, ending.reason);
        if let (Err(error), State::Init) = (&mut self.result, state.life) {
            self.run.masker.mask_error(error);
            state.failure = Some(error.clone());
        }
        state.shell.close();
        self.run.enter(&mut state, State::Done);
        state.release();
        self.run.changed.notify_waiters();
    }
}

async fn follow(run: &Run, terminal: &impl Terminal, orders: mpsc::UnboundedReceiver<Order>) -> Result<Ending, Error> {
    run.state().protections = terminal.protections();
    let drained = CancellationToken::new();
    let chores = async {
        tokio::join!(pump(run, terminal, &drained), listen(run, terminal), feed(terminal, orders), watch(run, terminal))
    };
    let end = async {
        let ending = terminal.wait(&run.stop).await;
        // Somebody outside the session may have opened its terminal, and so keep it from closing.
        let _ = tokio::time::timeout(Duration::from_secs(3), drained.cancelled()).await;
        ending
    };
    let ending = tokio::select! {
        ending = end => ending,
        _ = chores => Ending::default(),
    };
    let mut state = run.state();
    if state.shell.has_started() {
        return Ok(ending);
    }
    let cause = state.reason.take().or(ending.reason).unwrap_or_else(|| "it exited".to_owned());
    let (output, _) = state.unread.take();
    let said = if output.trim().is_empty() { String::new() } else { format!("; it printed: {}", output.trim()) };
    Err(Error::unavailable(format!("the session's shell did not start: {cause}{said}")))
}

async fn pump(run: &Run, terminal: &impl Terminal, drained: &CancellationToken) {
    let (mut marks, mut output) = (Marks::new(&run.token), Vec::with_capacity(64 << 10));
    let mut unpaused = 0;
    while terminal.read(&mut output).await {
        run.on_output(&mut marks, &output);
        unpaused += output.len();
        output.clear();
        if unpaused > 256 << 10 {
            unpaused = 0;
            for transcript in run.transcripts() {
                transcript.pace().await;
            }
            tokio::task::yield_now().await;
        }
    }
    drained.cancel();
}

async fn listen(run: &Run, terminal: &impl Terminal) {
    while let Some(report) = terminal.report().await {
        run.update(|state| {
            let room = 32_usize.saturating_sub(state.refused_hosts.len());
            state.refused_hosts.extend(terminal.take_refused_hosts().into_iter().take(room));
            state.shell.on_report(&report);
        });
    }
}

/// Carries out orders in turn, except that keys which the job does not read hold up nothing but later keys.
async fn feed(terminal: &impl Terminal, mut orders: mpsc::UnboundedReceiver<Order>) {
    let mut waiting: VecDeque<Order> = VecDeque::new();
    let mut long_lines = LongLines::default();
    loop {
        let order = match waiting.pop_front() {
            Some(order) => order,
            None => match orders.recv().await {
                Some(order) => order,
                None => return,
            },
        };
        let Order::Input(Held { input: Input::Data(keys), _room }) = order else {
            carry_out(terminal, order).await;
            continue;
        };
        let keys = match long_lines.split(&keys) {
            Cow::Owned(split) if terminal.probe().await.gathers_lines => split,
            _ => keys,
        };
        let mut write = pin!(terminal.write(keys.into()));
        let is_keys = |order: &Order| matches!(order, Order::Input(Held { input: Input::Data(_), .. }));
        while tokio::time::timeout(STUCK, &mut write).await.is_err() {
            waiting.extend(std::iter::from_fn(|| orders.try_recv().ok()));
            while let Some(order) = waiting.iter().position(|order| !is_keys(order)).and_then(|at| waiting.remove(at)) {
                carry_out(terminal, order).await;
            }
        }
    }
}

async fn carry_out(terminal: &impl Terminal, order: Order) {
    match order {
        Order::Request(request) => terminal.request(request).await,
        Order::Input(held) => match held.input {
            Input::Data(keys) => terminal.write(keys.into()).await,
            Input::Signal(signal) => terminal.signal(signal).await,
            Input::Resize { cols, rows } => terminal.resize(Size { cols, rows }).await,
        },
    }
}

/// Does what depends on time: the protocol's fallbacks, looking for a question, and expiry.
async fn watch(run: &Run, terminal: &impl Terminal) {
    let began = Instant::now();
    let mut last_work = began;
    while !run.stop.is_cancelled() {
        sleep(Duration::from_millis(250)).await;
        let (probe, asked_at, expired) = run.update(|state| {
            state.shell.on_tick(state.last_output.elapsed());
            let watched = |transcript: &Arc<Transcript>| transcript.subscribers.load(Ordering::Relaxed) > 0;
            let runs_cell = state.inside.as_ref().is_some_and(|inside| crate::lock(&inside.contexts).any_is_busy());
            if runs_cell || state.transcript.as_ref().is_some_and(watched) {
                last_work = Instant::now();
            }
            let overdue = last_work.max(state.last_call).max(state.last_output).elapsed() > run.config.idle_timeout;
            let wanted = overdue || state.last_call.elapsed() < Duration::from_secs(5);
            if !wanted {
                state.question = Question::default();
            }
            let expired = overdue && (state.shell.is_idle() || state.question.asked);
            let probe = wanted && state.shell.is_running() && state.question.needs_probe(state.last_output);
            (probe, state.last_input, expired)
        });
        if expired {
            let idle = humantime::format_duration(run.config.idle_timeout);
            drop(run.ask_to_stop(&format!("it was idle for {idle}")));
        } else if began.elapsed() > START_TIMEOUT && !run.state().shell.has_started() {
            drop(run.ask_to_stop("it was not ready within a minute"));
        } else if probe {
            let probe = terminal.probe().await;
            run.update(|state| {
                // An answer that came meanwhile makes the probe stale.
                if state.last_input == asked_at {
                    state.question.observe(
                        probe,
                        state.last_output.elapsed(),
                        state.unread.unfinished_line_ends_with(),
                    );
                }
                if state.question.asked {
                    state.show_held_back();
                } else if !state.question.is_possible() {
                    last_work = Instant::now();
                }
            });
        }
    }
    pending().await
}
