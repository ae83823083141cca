//! Composes the parts into a [`Host`], which validates a call, admits it, runs it and gives its outcome.

mod builder;
mod call;
mod check;
mod conclude;
mod declared;
mod describe;
mod helpers;
mod hints;
mod one_off;
mod packages;
mod paths;
mod scope;
mod transpile;
mod transpiled;
mod typed;

use std::panic::catch_unwind;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::builder::HostBuilder;
use self::call::State;
pub use self::call::{Call, Canceller};
use self::describe::Descriptions;
pub use self::describe::HandlerDescription;
pub use self::one_off::{env_check, execute, execute_blocking, standalone_wrapper};
use self::paths::{Found, Lookup};
use self::scope::Scope;
use self::transpiled::Transpiled;
use crate::admission::{Admission, Ticket, Work};
use crate::blocking::{blocking, no_thread};
use crate::launch::Launcher;
use crate::launch::shortage::unless_starved;
use crate::output::logs::Logs;
use crate::packages::{Manifests, Packages, Wanted};
use crate::runtime::job::{Ending, Job};
use crate::runtime::process::{ProcessRuntime, Split};
use crate::runtime::wasi::WasiRuntime;
use crate::runtime::watch::Watcher;
use crate::settings::Settings;
use crate::{
    Ceiling, Error, ErrorKind, Hint, Json, Language, Load, Outcome, Places, Policy, Remedy, Request, RunningCall,
    Runtime, WorkKind,
};

/// How many trial calls run at once.
const TRIAL_SLOTS: usize = 4;

/// Runs handlers, and keeps confined processes ready for them. Clones share the same processes and queue.
///
/// Dropping the last clone kills those processes and removes their folders in the background.
#[derive(Clone)]
pub struct Host(pub(crate) Arc<Shared>, pub(crate) Arc<Scope>);

pub(crate) struct Shared {
    pub(crate) settings: Arc<Settings>,
    pub(crate) admission: Arc<Admission>,
    /// For the trial calls of a check, which take no caller's place.
    trials: Arc<Admission>,
    pub(crate) launcher: Arc<Launcher>,
    pub(crate) packages: Arc<Packages>,
    manifests: Manifests,
    watcher: Watcher,
    transpiled: Transpiled,
    descriptions: Descriptions,
    process: ProcessRuntime,
    wasi: Arc<WasiRuntime>,
    /// Drives the blocking calls.
    blocking: OnceLock<tokio::runtime::Runtime>,
}

/// A call that has a place in the queue.
struct Queued {
    ticket: Ticket,
    wanted: Option<Wanted>,
    /// The versions of the interpreter that its source asks for.
    interpreter_range: Option<String>,
}

/// One whose paths have been looked up too.
struct Admitted {
    queued: Queued,
    split: Option<Split>,
    lacks_folders: bool,
}

impl Admitted {
    fn new(job: &mut Job, queued: Queued, found: Found) -> Self {
        Self { queued, lacks_folders: found.lacks_folders, split: found.apply(job) }
    }
}

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}

impl Host {
    /// A host with the default settings, which grants nothing.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts from the default settings.
    pub fn builder() -> HostBuilder {
        HostBuilder::default()
    }

    pub(crate) fn from_settings(settings: Settings) -> Self {
        let settings = Arc::new(settings);
        let (launcher, wasi) = (Launcher::new(settings.clone()), Arc::new(WasiRuntime::new(settings.clone())));
        let scope = Scope { tenant: None, policy: settings.policy.clone(), places: settings.places.clone() };
        let shared = Shared {
            admission: Admission::new(settings.clone(), settings.concurrency),
            trials: Admission::new(settings.clone(), TRIAL_SLOTS),
            packages: Packages::new(launcher.clone(), wasi.clone()),
            manifests: Manifests::default(),
            watcher: Watcher::default(),
            transpiled: Transpiled::new(settings.places.cache.as_deref()),
            descriptions: Descriptions::default(),
            process: ProcessRuntime::new(launcher.clone()),
            launcher,
            wasi,
            blocking: OnceLock::new(),
            settings,
        };
        Self(Arc::new(shared), Arc::new(scope))
    }

    /// The policy of requests that bring none.
    pub fn policy(&self) -> &Policy {
        &self.1.policy
    }

    /// The host's own folders.
    pub fn places(&self) -> &Places {
        &self.1.places
    }

    /// Runs a request to its end. Dropping the future cancels the call and kills what it started.
    pub async fn run(&self, request: Request) -> Outcome {
        self.run_through(&self.0.admission, request).await
    }

    /// Runs a check's trial call.
    async fn run_trial(&self, request: Request) -> Outcome {
        self.run_through(&self.0.trials, request).await
    }

    async fn run_through(&self, admission: &Arc<Admission>, request: Request) -> Outcome {
        let mut job = self.job(request, false);
        match self.admit(admission, &mut job).await {
            Ok(admitted) => self.execute(job, admitted).await,
            Err(error) => conclude::refused(&job, error),
        }
    }

    /// Starts a request on the current tokio runtime, for its live logs or a cancel that still gives an outcome.
    pub async fn submit(&self, request: Request) -> Call {
        let mut job = self.job(request, true);
        let admitted = self.admit(&self.0.admission, &mut job).await;
        self.spawn(job, admitted)
    }

    /// As [`submit`](Self::submit), but it looks up the request's paths on this thread, which a slow disk holds up.
    pub fn start(&self, request: Request) -> Call {
        let mut job = self.job(request, true);
        let queued = self.validate(&mut job).and_then(|()| self.enqueue(&self.0.admission, &mut job));
        let admitted = queued.and_then(|queued| {
            let found = Lookup::of(&job, queued.wanted.is_some()).run(&self.0)?;
            Ok(Admitted::new(&mut job, queued, found))
        });
        self.spawn(job, admitted)
    }

    fn spawn(&self, job: Job, admitted: Result<Admitted, Error>) -> Call {
        let (id, logs, cancel) = (job.id.clone(), job.logs.clone(), job.cancel.clone());
        let runtime = job.request.runtime(&job.policy);
        let state = match admitted {
            Err(error) => State::Refused(Box::new(conclude::refused(&job, error))),
            Ok(admitted) => {
                let (host, closer) = (self.clone(), CloseOnDrop(logs.clone()));
                State::Running(tokio::spawn(async move {
                    let _closer = closer;
                    host.execute(job, admitted).await
                }))
            }
        };
        Call::new(id, runtime, logs, cancel, state)
    }

    /// Runs a request with a typed input and result.
    pub async fn call<I, O>(&self, request: Request, input: &I) -> Result<O, Error>
    where
        I: Serialize + ?Sized,
        O: DeserializeOwned,
    {
        self.run(request.input(Json::from_value(input)?)).await.into_result()?.parse()
    }

    /// Runs a request and blocks this thread until it ends. It needs no tokio runtime.
    pub fn run_blocking(&self, request: Request) -> Outcome {
        let runtime = request.runtime(request.policy.as_deref().unwrap_or(self.policy()));
        let host = self.clone();
        if let Err(error) = self.own_runtime() {
            return Outcome::refused(error, runtime);
        }
        // Its task may have failed at any point.
        let lost = |error| Outcome { started: true, ..Outcome::refused(error, runtime) };
        self.block_on(async move { host.run(request).await }).unwrap_or_else(lost)
    }

    pub(crate) fn block_on<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Error> {
        let runtime = self.own_runtime()?;
        // `Runtime::block_on` would panic on a thread that already has a runtime.
        let (done, wait) = std::sync::mpsc::sync_channel(1);
        runtime.spawn(async move { done.send(work.await) });
        wait.recv().map_err(|_| Error::internal("the call's task failed"))
    }

    /// A failure is not remembered, as threads and descriptors may come free.
    fn own_runtime(&self) -> Result<&tokio::runtime::Runtime, Error> {
        if let Some(runtime) = self.0.blocking.get() {
            return Ok(runtime);
        }
        // Tokio panics if the system refuses it a thread.
        let built = catch_unwind(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build());
        let failed = |why| Error::internal(format!("cannot start the host's threads: {why}")).caused_by(&why);
        let runtime = built.map_err(|_| no_thread())?.map_err(failed)?;
        if let Err(second) = self.0.blocking.set(runtime) {
            second.shutdown_background();
        }
        self.own_runtime()
    }

    /// Prepares for calls in a language and runtime under the host's policy, so that the first is as quick as the rest.
    /// That includes installing the base packages.
    pub async fn warm(&self, language: Language, runtime: Runtime) -> Result<(), Error> {
        let packages = self.packages_for(&Request::new(language, "").build(self.policy().build), runtime).await?;
        match (language, runtime) {
            (Language::Wasm, _) | (_, Runtime::Wasi) => self.0.wasi.warm(language).await,
            (_, Runtime::Process) => {
                self.check_execution()?;
                self.0.process.warm(language, self.policy(), packages).await
            }
        }
    }

    /// Cancels the call or script in flight with this id, and says whether there was one.
    pub fn cancel(&self, id: &str) -> bool {
        self.0.admission.cancel(self.1.tenant.as_ref(), id)
    }

    /// The calls and scripts in flight, oldest first. A tenant's handle gives only that tenant's.
    pub fn calls(&self) -> Vec<RunningCall> {
        self.0.admission.calls(self.1.tenant.as_ref())
    }

    /// How busy the host is.
    pub fn load(&self) -> Load {
        let mut load = self.0.admission.load();
        self.0.process.count(&mut load);
        load
    }

    /// Cancels every call and script, refuses further ones, and waits until no process or scratch folder is left.
    pub async fn shutdown(&self) {
        tokio::join!(self.0.admission.close(), self.0.trials.close());
        self.0.packages.close().await;
        self.0.process.shutdown();
        self.0.launcher.confiner.close().await;
    }

    /// Fails if a caller with this ceiling may run no script, which is worth knowing before making a workspace for it.
    pub fn check_scripts(&self, ceiling: &Ceiling) -> Result<(), Error> {
        self.0.admission.check(WorkKind::Script, Runtime::Process, Some(ceiling))
    }

    /// Fails if the settings refuse all execution, or this handle is revoked.
    pub(crate) fn check_execution(&self) -> Result<(), Error> {
        self.0.admission.check_caller(self.1.tenant.as_ref())
    }

    async fn admit(&self, admission: &Arc<Admission>, job: &mut Job) -> Result<Admitted, Error> {
        self.validate(job)?;
        job.bounded(self.parse_manifest(&job.request)).await??;
        let queued = self.enqueue(admission, job)?;
        let lookup = Lookup::of(job, queued.wanted.is_some());
        let found = if lookup.may_block() {
            let host = self.clone();
            job.bounded(blocking(move || lookup.run(&host.0))).await??
        } else {
            lookup.run(&self.0)?
        };
        Ok(Admitted::new(job, queued, found))
    }

    fn validate(&self, job: &mut Job) -> Result<(), Error> {
        self.check_execution()?;
        job.request.validate(&job.policy)
    }

    fn enqueue(&self, admission: &Arc<Admission>, job: &mut Job) -> Result<Queued, Error> {
        let interpreter_range = self.apply_declared(job)?;
        if let Some(name) = job.request.functions.iter().find(|name| !job.functions.contains(name)) {
            return Err(Error::invalid_request(format!("the host has no function named {name:?}")));
        }
        let wanted = Wanted::by(&job.request, job.request.runtime(&job.policy), &self.0.settings)?;
        let ticket = admission.admit(Work {
            kind: WorkKind::Call,
            tenant: self.1.tenant.as_ref(),
            id: &job.id,
            handler: job.request.display_name(),
            language: job.request.language,
            runtime: job.request.runtime(&job.policy),
            ceiling: job.request.ceiling.as_deref(),
            cancel: &job.cancel,
        })?;
        Ok(Queued { ticket, wanted, interpreter_range })
    }

    async fn execute(&self, mut job: Job, mut admitted: Admitted) -> Outcome {
        let mut ending = self.try_execute(&mut job, &mut admitted).await.unwrap_or_else(Ending::from);
        let wall = job.admitted.elapsed();
        if let Some(fault) = job.fault.get().filter(|_| ending.result.is_err()) {
            (ending.result, ending.exit_code) = (Err(fault.clone()), None);
        }
        if let Err(error) = &mut ending.result {
            transpile::quote_own_line(error, &job);
            Box::pin(hints::refine(&mut ending, &job, &self.0.settings)).await;
        }
        let mut outcome = conclude::admitted(&job, ending, wall);
        // The call still has its slot, which bounds how many outcomes wait for room.
        conclude::fit(&job, &mut outcome).await;
        outcome
    }

    /// The large futures are boxed, so that callers' futures stay small.
    async fn try_execute(&self, job: &mut Job, admitted: &mut Admitted) -> Result<Ending, Error> {
        let Queued { ticket, wanted, interpreter_range } = &mut admitted.queued;
        if interpreter_range.is_some() || job.request.manifest.as_ref().is_some_and(|it| it.interpreter.is_some()) {
            Box::pin(self.check_interpreter(job, interpreter_range.take())).await?;
        }
        if let Some(wanted) = wanted.take() {
            let request = job.request.clone();
            let set = job.untimed(Box::pin(self.provide(wanted, &request))).await??;
            set.warnings().for_each(|warning| job.logs.warn(&warning));
            job.packages = Some(set);
        }
        wait_for_slot(job, ticket).await?;
        job.has_busy_tenant = ticket.has_busy_tenant();
        if let Some(step) = job.request.before_start.clone() {
            job.untimed(step.0()).await??;
        }
        // The helpers work within the call's slot.
        if transpile::may_be_needed(&job.request) {
            Box::pin(self.prepare_typescript(job)).await?;
        }
        if job.request.typed == Some(true) && !job.request.describe {
            Box::pin(self.prepare_typed(job)).await?;
        }
        let split =
            if admitted.lacks_folders { Box::pin(self.make_folders(job)).await? } else { admitted.split.take() };
        Ok(match job.request.runtime(&job.policy) {
            Runtime::Process => Box::pin(self.0.process.run(job, split)).await,
            Runtime::Wasi => Box::pin(WasiRuntime::run(&self.0.wasi, job)).await,
        })
    }

    /// Makes the folders that a call is to write to, once nothing is left that could refuse it.
    async fn make_folders(&self, job: &mut Job) -> Result<Option<Split>, Error> {
        match job.request.runtime(&job.policy) {
            Runtime::Process if job.request.language.is_command() => {}
            Runtime::Process => {
                let interpreter = self.0.launcher.interpreter_within(job.request.language, job.policy.limits.timeout);
                job.untimed(unless_starved(interpreter)).await???;
            }
            Runtime::Wasi => WasiRuntime::check_request(job)?,
        }
        let (host, lookup, planned) = (self.clone(), Lookup::of(job, job.packages.is_some()), job.granted.clone());
        let found = job.bounded(blocking(move || lookup.make_folders(planned, &host.0))).await??;
        Ok(found.apply(job))
    }
}

async fn wait_for_slot(job: &mut Job, ticket: &mut Ticket) -> Result<(), Error> {
    let since = Instant::now();
    let waited = if job.request.excludes_queue_time {
        job.untimed(ticket.wait_for_slot()).await
    } else {
        job.bounded(ticket.wait_for_slot()).await
    };
    job.queued = Some(since.elapsed());
    match waited.flatten() {
        Err(error) if error.kind == ErrorKind::Timeout => {
            let mut error = job.early_timeout_error("while the call waited for a slot, so it never started");
            error.set_hint(Hint::new(
                "other calls held every slot",
                [Remedy::advice("retry shortly"), Remedy::Raise("concurrency")],
            ));
            Err(error)
        }
        Err(error) => Err(error),
        Ok(()) if job.cancel.is_cancelled() => Err(Error::cancelled()),
        Ok(()) if job.time_left().is_zero() => Err(job.timeout_error()),
        Ok(()) => Ok(()),
    }
}

/// Releases the reader of the logs even if the call's task is dropped or panics.
struct CloseOnDrop(Logs);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A plain drop would panic inside an async task.
        let Some(runtime) = self.blocking.take() else { return };
        if !self.packages.is_installing() {
            return runtime.shutdown_background();
        }
        // An install that was given up still has to kill its installer and clear its folder away.
        let (packages, (give, take)) = (self.packages.clone(), std::sync::mpsc::channel::<tokio::runtime::Runtime>());
        let close = move || take.recv().map(|runtime| runtime.block_on(packages.close()));
        // If no thread can be had, the send fails and hands the runtime back.
        let _ = std::thread::Builder::new().spawn(close);
        if let Err(unsent) = give.send(runtime) {
            unsent.0.shutdown_background();
        }
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Host").field("load", &self.load()).finish_non_exhaustive()
    }
}
