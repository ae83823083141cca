//! One call in one worker, from handing in its files to its ending.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cap_std::fs::Dir;
use futures_util::future::OptionFuture;
use handler_sandbox::{self as sandbox, End, Event, Network, Tree, Usage};
use rustix::fs::OFlags;

use super::call_folders::CallFolders;
use super::exchange::{Exchange, Stop};
use super::imports::Names;
use super::pool::Pool;
use super::serve::Unserved;
use super::worker::{Readiness, State, Worker};
use super::{command, stack};
use crate::launch::confine;
use crate::launch::exit::{caps, describe_exit, limit_error};
use crate::launch::gate::Gate;
use crate::launch::proxied;
use crate::launch::shortage::Starting;
use crate::output::files::{self, HandedIn, InputFile};
use crate::runtime::frame::{self, Tag};
use crate::runtime::hints;
use crate::runtime::job::{Ending, Job};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Hint, LogStream, Style, blocking};

/// How long to wait for a supervisor, which answers at once unless a process is stuck in the kernel.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Served {
    pub(super) ending: Ending,
    /// Whether the worker lives, and may serve a further call with the same `reuse` key.
    pub(super) reusable: bool,
    pub(super) lost_supervisor: bool,
    /// What the call had to import for itself.
    pub(super) imported: Names,
}

impl From<Error> for Served {
    fn from(error: Error) -> Self {
        Self { ending: error.into(), reusable: false, lost_supervisor: false, imported: Names::default() }
    }
}

/// Fails only if none of the call's code has run. `learn` asks the wrapper what the call imports.
pub(super) async fn serve(
    worker: &mut Worker,
    pool: &Pool,
    job: &Job,
    folders: &CallFolders,
    learn: bool,
    settings: &Settings,
) -> Result<Served, Unserved> {
    if pool.recipe.confinement.network == Network::Gated && worker.state.gate.is_none() {
        let gate = Arc::new(Gate::for_grants(&job.policy.grants, settings));
        worker.tree.set_gate(gate.clone());
        worker.state.gate = Some(gate);
    }
    // Before the call's code can run, so that its limits hold even if this thread stalls. One word to the supervisor
    // does for calls in quick succession, as those that share a process have the same limits.
    if worker.state.watched.is_none_or(|at| at.elapsed() >= Tree::FIRST_SAMPLE) {
        worker.state.watched = Some(Instant::now());
        worker.tree.watch(caps(&job.policy.limits));
    }
    if let Some(time) = job.policy.limits.cpu_time {
        worker.tree.limit_cpu(time);
    }
    // A little after the host's own deadline, which is the one that gives the error.
    worker
        .tree
        .limit_time(job.time_left().saturating_add(job.policy.limits.grace).saturating_add(Duration::from_millis(20)));
    let exchange = Exchange::new(worker, job).map_err(|why| sandbox::Error::supervisor("watch the call", why))?;
    let [work, _, temp] = worker.tree.folders();
    let command = pool.commands.program.as_deref().zip(worker.input.as_ref());
    let (tree, stacks) = (&worker.tree, worker.stacks.as_fd());
    let needs_threads = job.request.language.interpreter().is_some_and(|it| it.out_of_threads.is_some());
    let is_starting = needs_threads && !worker.state.loaded && matches!(worker.readiness, Readiness::Unprepared);
    let channel = worker.channel.as_fd();
    let starting = is_starting.then(|| Starting { tree, channel, may_idle: pool.recipe.names_files_at_start() });
    let tally = Tally::Unknown;
    let mut call = ProcessCall { exchange, tree, stacks, starting, command, job, folders, learn, work, temp, tally };
    let mut served = call.run(&worker.state, pool.recipe.confinement.writes_outside()).await?;
    let (usage, is_estimated, started) =
        (call.tally.usage(), matches!(call.tally, Tally::Estimated(_)), call.exchange.events.started);
    drop(call);

    // The supervisor's last sample may be older than the last quick call.
    let earlier = worker.state.used;
    let usage =
        usage.map(|now| Usage { cpu: now.cpu.max(earlier.cpu), peak_memory: now.peak_memory.max(earlier.peak_memory) });
    let ending = &mut served.ending;
    ending.cpu = usage.map(|usage| usage.cpu - earlier.cpu);
    ending.peak_memory = usage.map(|usage| usage.peak_memory).filter(|bytes| *bytes > 0);
    ending.refused_hosts = worker.state.gate.as_ref().map(|gate| gate.take_refused()).unwrap_or_default();
    if let (Err(error), false) = (&mut ending.result, ending.refused_hosts.is_empty()) {
        // The handler may have caught the refusal, and failed for another reason.
        *error = error.clone().explain(hints::for_refused_hosts(&ending.refused_hosts));
    }
    for problem in proxied::problems(worker.state.gate.as_deref(), &job.policy, settings) {
        match &mut ending.result {
            // With no gate, no connection has failed, so the problem does not explain the error.
            Err(error) if worker.state.gate.is_some() => *error = error.clone().explain(Hint::new(problem, [])),
            _ => job.logs.warn(&format!("{problem}.")),
        }
    }
    (worker.state.started, worker.state.loaded) = (started, true);
    worker.state.used = usage.unwrap_or_default();
    if let Some((leader, _)) = (served.reusable && !is_estimated).then(|| worker.tree.leader_usage()).flatten() {
        worker.state.others_cpu = worker.state.used.cpu.saturating_sub(leader.cpu);
    }
    Ok(served)
}

struct ProcessCall<'a> {
    exchange: Exchange<'a>,
    tree: &'a Tree,
    stacks: BorrowedFd<'a>,
    starting: Option<Starting<'a>>,
    /// For a handler that is a whole command: its program, and its standard input.
    command: Option<(&'a Path, &'a File)>,
    job: &'a Job,
    folders: &'a CallFolders,
    learn: bool,
    work: PathBuf,
    temp: PathBuf,
    tally: Tally,
}

/// What is known of a call's tree, and of what it has used.
#[derive(Clone, Copy)]
enum Tally {
    Unknown,
    /// It lives. The figures were read here, with only the leader's share brought up to date.
    Estimated(Usage),
    /// It lived when its supervisor measured it.
    Measured(Usage),
    /// It is dead, or its supervisor is. The figures are the last that came.
    Ended(Option<Usage>),
}

impl Tally {
    fn usage(self) -> Option<Usage> {
        match self {
            Self::Unknown => None,
            Self::Estimated(usage) | Self::Measured(usage) => Some(usage),
            Self::Ended(usage) => usage,
        }
    }

    fn has_ended(self) -> bool {
        matches!(self, Self::Ended(_))
    }
}

impl ProcessCall<'_> {
    async fn run(&mut self, state: &State, writes_outside: bool) -> Result<Served, Unserved> {
        let (job, request) = (self.job, &self.job.request);
        if !state.loaded && !self.folders.grants.is_empty() {
            match job.bounded(self.grant_folders()).await {
                Ok(granted) => granted?,
                Err(error) => return Ok(error.into()),
            }
        }
        let mut handed_in = HandedIn::new();
        let modules = if state.loaded { Vec::new() } else { request.module_files() };
        if !request.files.is_empty() || !modules.is_empty() {
            match job.bounded(self.hand_in(modules)).await {
                Ok(Ok(Ok(files))) => handed_in = files,
                Ok(Err(never_started)) => return Err(never_started.into()),
                Ok(Ok(Err(error))) | Err(error) => return Ok(error.into()),
            }
        }
        if let Err(error) = self.send(state) {
            return Ok(error.into());
        }
        let sent = Instant::now();
        let stop = tokio::select! {
            biased;
            stop = self.exchange.run(job.interrupted()) => stop,
            Some(error) = OptionFuture::from(self.starting.map(Starting::stuck)) => Stop::Fault(error),
            never = stack::ask_before_deadline(self.tree, job) => match never {},
        };
        let answered = matches!(stop, Stop::Answered(_));
        let mut ending = self.ending_for(stop)?;
        // What a command printed is a log, unless it was the result.
        if let Some(Ok(printed)) = self.exchange.take_printed() {
            job.logs.write(LogStream::Stdout, &printed);
        }
        if let Err(error) = &mut ending.result {
            if error.kind == ErrorKind::Timeout {
                stack::add_to(error, self.stacks, job);
            }
            if matches!(error.kind, ErrorKind::Timeout | ErrorKind::Cancelled) && !self.tally.has_ended() {
                self.give_grace().await;
            }
        }
        job.shorten_paths(&mut ending, &self.temp);
        let mut has_files = has_entries(&self.work);
        let reusable = (request.reuse.is_some() && answered && ending.result.is_ok())
            && !(has_files || job.policy.keep || request.style == Some(Style::Plain))
            && self.tree.lift_time_limit();
        // A clean result need not wait for the kill, unless what still runs could change files that the caller reads.
        let until_dead = !reusable && (!answered || has_files || writes_outside || job.policy.keep);
        let is_quick = !until_dead && self.tally.usage().is_none() && sent.elapsed() < Tree::FIRST_SAMPLE;
        if is_quick && let Some(leader) = self.measure_here() {
            self.tally = Tally::Estimated(Usage { cpu: leader.cpu + state.others_cpu, ..leader });
        }
        if self.tally.usage().is_none() {
            if answered {
                self.tree.measure()
            } else {
                self.tree.kill()
            }
            if let Some(limit) = self.settle(until_dead).await.filter(|_| answered) {
                ending = limit_ending(limit, job);
            }
        }
        if !reusable && !until_dead {
            self.tree.discard();
        }
        self.exchange.drain_logs();
        ending.started = self.exchange.channel.may_have_started(self.tally.has_ended());
        has_files |= until_dead && has_entries(&self.work);
        if has_files {
            let work = self.work.clone();
            let collect = async { job.collect_files(blocking(move || open(&work)).await?, handed_in).await };
            match collect.await {
                Ok(files) => ending.files = files,
                Err(error) => ending.fail(error),
            }
        }
        ending.kept = job.policy.keep.then(|| self.tree.keep().ok()).flatten();
        let lost_supervisor = self.exchange.events.started && self.tally.usage().is_none();
        let imported = self.exchange.imports.as_deref().map(Names::reported).unwrap_or_default();
        Ok(Served {
            ending,
            reusable: reusable && !self.tally.has_ended() && !lost_supervisor,
            lost_supervisor,
            imported,
        })
    }

    /// Asks the call to end, and keeps taking its logs until it does or its grace period is over.
    async fn give_grace(&mut self) {
        let grace = self.job.policy.limits.grace;
        if grace.is_zero() || !self.exchange.events.started {
            return;
        }
        self.tree.dismiss();
        let mut over = std::pin::pin!(async {
            tokio::time::sleep(grace).await;
            Error::cancelled()
        });
        loop {
            match self.exchange.run(&mut over).await {
                // The leader then exits, and its children have the rest of the time.
                Stop::Answered(_) => self.exchange.channel.hang_up(),
                Stop::Tree(event) => return self.exchange.events.put_back(event),
                Stop::Fault(_) => return,
            }
        }
    }

    async fn grant_folders(&mut self) -> Result<(), Unserved> {
        self.tree.grant(&self.folders.grants).map_err(|_| Unserved::NeedsOwnSandbox)?;
        loop {
            match self.exchange.events.next().await {
                Event::Started | Event::Measured(_) | Event::Evicted(_) => {}
                Event::Granted => return Ok(()),
                // The folder may have moved, or lie on a file system that was mounted after the pool started.
                Event::Failed(error) if error.kind == sandbox::ErrorKind::Grant => {
                    return Err(Unserved::NeedsOwnSandbox);
                }
                Event::Failed(error) => return Err(error.into()),
                Event::Ended(..) => return Err(Unserved::Unfit),
            }
        }
    }

    async fn hand_in(&mut self, modules: Vec<InputFile>) -> Result<Result<HandedIn, Error>, sandbox::Error> {
        while !self.exchange.events.started {
            if let Event::Failed(error) = self.exchange.events.next().await {
                return Err(error);
            }
        }
        self.tree.share_scratch();
        let (work, temp, files) = (self.work.clone(), self.temp.clone(), self.job.request.files.clone());
        let hand_in = move || {
            if !modules.is_empty() {
                files::hand_in(&modules, &open(&temp)?)?;
            }
            files::hand_in(&files, &open(&work)?)
        };
        Ok(blocking(hand_in).await)
    }

    fn send(&mut self, state: &State) -> Result<(), Error> {
        let (job, channel) = (self.job, &mut self.exchange.channel);
        if let Some((program, input)) = self.command {
            command::give_input(input, job)?;
            channel.queue_last(command::start(job, program, &self.tree.folders())?);
            channel.flush();
            return Ok(());
        }
        if !state.loaded {
            channel.queue("source", &job.code()[..]);
        }
        channel.queue("input", job.request.input_text().as_bytes());
        // In a workspace, this is the only way to the files that were handed in or are to come out.
        let work = self.work.to_string_lossy();
        let scratch = job.granted.workspace.as_ref().map(|_| ("HANDLER_SCRATCH", &*work));
        let mut settings = job.run_frame(scratch, Some(&self.temp));
        settings["learn"] = self.learn.into();
        for (name, value) in job.trace_variables() {
            settings["call_env"][name] = value.into();
        }
        if let Some(workspace) = self.folders.workspace.as_deref().filter(|_| !state.loaded) {
            settings["cwd"] = workspace.to_string_lossy().into();
        }
        channel.queue("run", settings.to_string().into_bytes());
        channel.flush();
        Ok(())
    }

    /// The leader's figures, unless the supervisor has something to say or a limit to judge.
    fn measure_here(&mut self) -> Option<Usage> {
        while let Some(event) = self.exchange.events.now() {
            if !matches!(event, Event::Started) {
                self.exchange.events.put_back(event);
                return None;
            }
        }
        let (usage, in_use) = self.tree.leader_usage()?;
        (in_use <= self.job.policy.limits.memory).then_some(usage)
    }

    fn ending_for(&mut self, stop: Stop) -> Result<Ending, sandbox::Error> {
        let job = self.job;
        Ok(match stop {
            Stop::Answered(frame) if frame.tag == Tag::Result => Ending::answered(frame::result(frame.payload, job)),
            Stop::Answered(frame) => Ending::answered(Err(frame::error(&frame.payload, job))),
            Stop::Fault(error) => error.into(),
            Stop::Tree(Event::Failed(error)) if !self.exchange.events.started => return Err(error),
            Stop::Tree(Event::Failed(error)) => {
                self.tally = Tally::Ended(self.tally.usage());
                confine::explain(error).into()
            }
            Stop::Tree(Event::Ended(end, usage)) => {
                self.tally = Tally::Ended(Some(usage));
                let End::Exited(status) = end else { return Ok(limit_ending(end, job)) };
                let (code, mut how) = describe_exit(status);
                match (code == Some(0)).then(|| self.exchange.take_printed()).flatten() {
                    Some(Ok(printed)) => return Ok(command::answer(printed, job)),
                    Some(Err(error)) => return Ok(error.into()),
                    None => {}
                }
                if let Some(torn) = self.exchange.channel.decoder.torn() {
                    how = format!("{how} ({torn})");
                }
                let failure = self.exchange.script_error.take().map(|frame| frame::error(&frame.payload, job));
                Ending { exit_code: code, ..job.exited(code.unwrap_or(1), &how, failure) }
            }
            Stop::Tree(event) => Error::internal(format!("the supervisor said {event:?} out of turn")).into(),
        })
    }

    /// Waits for the tree's figures, or for its death. Gives the limit that it had passed, if any.
    async fn settle(&mut self, until_dead: bool) -> Option<End> {
        if self.tally.has_ended() {
            return None;
        }
        // A supervisor that still waits for a slow parent reads no orders, and has nothing to kill.
        if !self.exchange.events.started && !matches!(self.exchange.events.now(), Some(Event::Started)) {
            return None;
        }
        let wait = async {
            loop {
                match self.exchange.events.next().await {
                    Event::Started | Event::Granted | Event::Evicted(_) => {}
                    Event::Measured(usage) => {
                        self.tally = Tally::Measured(usage);
                        if !until_dead {
                            return None;
                        }
                        self.tree.kill();
                    }
                    Event::Ended(end, usage) => {
                        self.tally = Tally::Ended(Some(usage));
                        return matches!(end, End::Memory | End::Tasks | End::Scratch | End::Cpu).then_some(end);
                    }
                    Event::Failed(_) => {
                        self.tally = Tally::Ended(self.tally.usage());
                        return None;
                    }
                }
            }
        };
        tokio::time::timeout(PATIENCE, wait).await.ok().flatten()
    }
}

fn limit_ending(end: End, job: &Job) -> Ending {
    if end == End::Timeout { job.timeout_error() } else { limit_error(end, &job.policy.limits) }.into()
}

fn has_entries(folder: &Path) -> bool {
    match std::fs::read_dir(folder) {
        Ok(mut entries) => entries.next().is_some(),
        Err(why) => why.kind() == std::io::ErrorKind::PermissionDenied,
    }
}

/// Opens the working directory, which the handler may have made unreadable or replaced with a link.
fn open(work: &Path) -> Result<Dir, Error> {
    let open = || {
        let held = sandbox::open_without_links(work, OFlags::PATH | OFlags::DIRECTORY)?;
        let name = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&held));
        rustix::fs::chmod(name, rustix::fs::Mode::RWXU)?;
        std::io::Result::Ok(Dir::from(held))
    };
    open().map_err(|why| {
        Error::new(ErrorKind::InvalidOutput, format!("cannot open the call's scratch folder: {why}")).caused_by(&why)
    })
}
