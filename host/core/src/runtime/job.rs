//! An admitted call as both runtimes take it, and the ending that they give back.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cap_std::fs::Dir;
use tokio_util::sync::CancellationToken;

use super::watch::Snapshot;
use crate::output::base64_size;
use crate::output::files::{HandedIn, Made};
use crate::output::logs::{Live, Logs};
use crate::packages::Set;
use crate::policy::granted::Granted;
use crate::request::functions::Functions;
use crate::request::modules::Modules;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Json, OutputFile, Policy, Protection, Remedy, Request, Start, blocking};

/// Stands in for a time limit too long to add to an instant.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);

pub(crate) struct Job {
    pub(crate) id: String,
    /// Validated: its text source is UTF-8, and it is within the limits.
    pub(crate) request: Request,
    /// What runs in place of the source, if that had to be transpiled.
    pub(crate) transpiled: Option<Bytes>,
    pub(crate) policy: Arc<Policy>,
    pub(crate) granted: Granted,
    /// The folder of the handler's file, if the call can read it.
    pub(crate) module_dir: Option<PathBuf>,
    /// The state of the folder that the handler is, if that is watched.
    pub(crate) snapshot: Option<Arc<Snapshot>>,
    /// Whether the wrapper should save the source, which may open its own file and has none within reach.
    pub(crate) copy_source: bool,
    /// The module that a failed import named.
    pub(crate) missing_module: OnceLock<String>,
    pub(crate) packages: Option<Arc<Set>>,
    pub(crate) tenant: Option<Arc<str>>,
    /// Whether its tenant had other work in flight when it got its slot.
    pub(crate) has_busy_tenant: bool,
    /// The host functions that this call may use.
    pub(crate) functions: Functions,
    /// Why one of the host's own functions ended the call, which its wrapper can only report as an exception.
    pub(crate) fault: Arc<OnceLock<Error>>,
    pub(crate) logs: Logs,
    pub(crate) cancel: CancellationToken,
    pub(crate) admitted: Instant,
    /// Time spent on preparations that the time limit does not count.
    pub(crate) untimed: Duration,
    /// How long it waited for a slot, if it came that far.
    pub(crate) queued: Option<Duration>,
}

/// What a runtime knows of how a call ended. The host adds the logs and the wall time.
pub(crate) struct Ending {
    /// A script that succeeded has no value.
    pub(crate) result: Result<Option<Json>, Error>,
    pub(crate) exit_code: Option<i32>,
    /// Whether any of the call's code may have run.
    pub(crate) started: bool,
    pub(crate) start: Option<Start>,
    pub(crate) cpu: Option<Duration>,
    pub(crate) peak_memory: Option<u64>,
    pub(crate) protections: Vec<Protection>,
    pub(crate) files: Vec<OutputFile>,
    pub(crate) kept: Option<PathBuf>,
    pub(crate) refused_hosts: Vec<String>,
}

impl Ending {
    pub(crate) fn new(result: Result<Option<Json>, Error>, exit_code: Option<i32>) -> Self {
        Self {
            result,
            exit_code,
            started: false,
            start: None,
            cpu: None,
            peak_memory: None,
            protections: Vec::new(),
            files: Vec::new(),
            kept: None,
            refused_hosts: Vec::new(),
        }
    }

    /// The handler answered, with a value or with a failure of its own.
    pub(crate) fn answered(result: Result<Json, Error>) -> Self {
        let exit_code = i32::from(result.is_err());
        Self::new(result.map(Some), Some(exit_code))
    }

    /// Makes the call fail, unless it already has.
    pub(crate) fn fail(&mut self, error: Error) {
        if self.result.is_ok() {
            (self.result, self.exit_code) = (Err(error), None);
        }
    }
}

/// The host ended the call, or never began it.
impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::new(Err(error), None)
    }
}

impl Job {
    /// `streamed` says that somebody reads its logs as they come.
    pub(crate) fn new(settings: &Settings, request: Request, streamed: bool) -> Self {
        let policy = request.policy.clone().unwrap_or_else(|| settings.policy.clone());
        let live = match (streamed, request.whole_logs) {
            (false, _) => Live::Nothing,
            (true, false) => Live::Kept,
            (true, true) => Live::Whole,
        };
        Self {
            id: request.id.clone().unwrap_or_else(crate::new_id),
            tenant: None,
            has_busy_tenant: false,
            functions: settings.functions.only(&request.functions).with(&request.own_functions),
            logs: Logs::new(&policy, live),
            granted: Granted::default(),
            transpiled: None,
            module_dir: None,
            snapshot: None,
            fault: Arc::default(),
            copy_source: false,
            missing_module: OnceLock::new(),
            packages: None,
            cancel: CancellationToken::new(),
            admitted: Instant::now(),
            untimed: Duration::ZERO,
            queued: None,
            request,
            policy,
        }
    }

    /// The source as its interpreter gets it.
    pub(crate) fn code(&self) -> &Bytes {
        self.transpiled.as_ref().unwrap_or(&self.request.source)
    }

    /// The folder that its neighbours import from, for a call that has this `TMPDIR`.
    pub(crate) fn neighbours(&self, temp: Option<&Path>) -> Option<PathBuf> {
        temp.filter(|_| !self.request.modules.is_empty()).map(Modules::folder).or_else(|| self.module_dir.clone())
    }

    /// Has an error name the modules by the paths that their caller gave them.
    pub(crate) fn shorten_paths(&self, ending: &mut Ending, temp: &Path) {
        let (Err(error), false) = (&mut ending.result, self.request.modules.is_empty()) else { return };
        let folder = format!("{}/", Modules::folder(temp).display());
        for text in error.traceback.iter_mut().chain([&mut error.message]) {
            *text = text.replace(&folder, "");
        }
    }

    fn own_deadline(&self) -> Instant {
        self.admitted + self.untimed + self.policy.limits.timeout.min(FOREVER)
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.request.deadline.map_or(self.own_deadline(), |callers| callers.min(self.own_deadline()))
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.deadline().saturating_duration_since(Instant::now())
    }

    /// Resolves, with the error to give, when the call is cancelled or its deadline passes.
    pub(crate) async fn interrupted(&self) -> Error {
        tokio::select! {
            biased;
            () = self.cancel.cancelled() => Error::cancelled(),
            () = tokio::time::sleep_until(self.deadline().into()) => self.timeout_error(),
        }
    }

    /// Runs `work` until it is done, the call is cancelled, or its deadline passes.
    pub(crate) async fn bounded<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        tokio::select! {
            biased;
            done = work => Ok(done),
            error = self.interrupted() => Err(error),
        }
    }

    /// Runs a preparation that the time limit does not count. A cancel and the caller's own deadline still end it.
    pub(crate) async fn untimed<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Error> {
        let started = Instant::now();
        let callers_deadline = self.request.deadline.unwrap_or(started + FOREVER);
        let done = tokio::select! {
            biased;
            done = work => Some(done),
            () = self.cancel.cancelled() => return Err(Error::cancelled()),
            () = tokio::time::sleep_until(callers_deadline.into()) => None,
        };
        self.untimed += started.elapsed();
        done.ok_or_else(|| self.timeout_error())
    }

    pub(crate) fn timeout_error(&self) -> Error {
        if self.deadline() < self.own_deadline() {
            return Error::new(ErrorKind::Timeout, "the caller's deadline passed");
        }
        let limit = self.policy.limits.timeout;
        let mut message = format!("the call ran past its time limit of {}", humantime::format_duration(limit));
        if let Some(queued) = self.queued.filter(|queued| !self.request.excludes_queue_time && *queued > limit / 10) {
            message += &format!(", of which it waited {} ms for a slot", queued.as_millis());
        }
        Error::new(ErrorKind::Timeout, message).with_remedies([Remedy::MoreTime(limit)])
    }

    /// For time that ran out before any of its code ran. `when` completes the sentence.
    pub(crate) fn early_timeout_error(&self, when: &str) -> Error {
        if self.deadline() < self.own_deadline() {
            return Error::new(ErrorKind::Timeout, format!("the caller's deadline passed {when}"));
        }
        let limit = self.policy.limits.timeout;
        Error::new(ErrorKind::Timeout, format!("the time limit of {} passed {when}", humantime::format_duration(limit)))
            .with_remedies([Remedy::MoreTime(limit)])
    }

    /// Waits until its caller has room for this many bytes of output.
    pub(crate) async fn reserve(&self, bytes: u64) -> Result<(), Error> {
        let Some(reserve) = &self.request.reserve else { return Ok(()) };
        self.bounded((reserve.0)(bytes)).await.map_err(|error| match error.kind {
            ErrorKind::Timeout => Error::overloaded("the host had no room for the call's output before the deadline")
                .with_hint("retry shortly"),
            _ => error,
        })?
    }

    /// Lists the files that the call made in its working directory, and delivers them as its request asked.
    pub(crate) async fn collect_files(&self, work: Dir, handed_in: HandedIn) -> Result<Vec<OutputFile>, Error> {
        let (output_dir, limits) = (self.request.output_dir.clone(), self.policy.limits);
        let made = blocking(move || Made::collect(work, &handed_in, output_dir.as_deref(), &limits)).await?;
        if let Some(warning) = &made.warning {
            self.logs.warn(warning);
        }
        if !self.request.return_files {
            return Ok(made.without_contents());
        }
        self.reserve(base64_size(made.size_within(limits.max_output)?)).await?;
        blocking(move || made.with_contents()).await
    }

    /// The ending of a process or guest that exited with no result. `failure` is a script's `error` frame.
    pub(crate) fn exited(&self, code: i32, how: &str, failure: Option<Error>) -> Ending {
        let result = match (self.request.script, code) {
            (true, 0) => Ok(None),
            (true, _) => Err(failure.unwrap_or_else(|| Error::new(ErrorKind::Exited, format!("the script {how}")))),
            (false, _) if self.request.language.is_command() => {
                Err(Error::new(ErrorKind::Exited, format!("the handler {how}")))
            }
            (false, _) => Err(Error::new(ErrorKind::Exited, format!("the handler {how} before it gave a result"))),
        };
        Ending::new(result, Some(code))
    }

    /// The payload of the `run` frame. `env` is added to the policy's variables, which win. `temp` is the call's own.
    pub(crate) fn run_frame<'a>(
        &'a self,
        env: impl IntoIterator<Item = (&'a str, &'a str)>,
        temp: Option<&Path>,
    ) -> serde_json::Value {
        let request = &self.request;
        let mut env: BTreeMap<_, _> = env.into_iter().chain(self.policy.variables()).collect();
        let search_path = self.packages.as_ref().map(|set| set.search_path(|name| Some(env.get(name)?.to_string())));
        env.extend(search_path.as_ref().map(|(name, value)| (*name, value.as_str())));
        let mut frame = serde_json::json!({
            "id": self.id,
            "name": request.display_name().unwrap_or("handler"),
            "filename": self.filename(),
            "module_dir": self.neighbours(temp).as_deref().map(Path::to_string_lossy),
            "packages": self.packages.as_ref().map(|set| set.folder().to_string_lossy()),
            "script": request.script,
            "env": env,
            "timeout_ms": self.time_left().as_millis() as u64,
            "memory_bytes": self.policy.limits.memory,
            "nan_null": request.nan_null,
        });
        // Most calls have none of these, and are spared reading them.
        let wants_names = request.language.interpreter().is_some_and(|it| it.needs_folder_listing);
        let rare: [(_, Option<serde_json::Value>); 14] = [
            ("entry", request.entry.as_deref().map(Into::into)),
            ("typed", request.typed.filter(|typed| *typed).map(Into::into)),
            ("describe", request.describe.then_some(true.into())),
            ("project", request.is_project().then_some(true.into())),
            ("typescript", self.transpiled.as_ref().map(|_| true.into())),
            ("folder_names", self.snapshot.as_ref().filter(|_| wants_names).map(|it| it.names.as_str().into())),
            ("style", request.style.map(|style| style.as_str().into())),
            ("client_context", request.client_context.as_ref().map(|json| json.as_str().into())),
            ("labels", (!request.labels.is_empty()).then(|| serde_json::json!(request.labels))),
            ("traceparent", request.trace.as_ref().map(|trace| trace.traceparent().into())),
            ("tracestate", request.trace.as_ref().and_then(|trace| Some(trace.tracestate()?.into()))),
            ("imported", (!request.imported.is_empty()).then(|| request.imported.clone().into())),
            ("copy_source", self.copy_source.then_some(true.into())),
            ("path_files", self.packages.as_ref().filter(|set| set.has_startup_files).map(|_| true.into())),
        ];
        for (name, value) in rare.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            frame[name] = value;
        }
        frame
    }

    /// The variables that carry the call's trace, but for those that the policy sets. They are no part of the policy,
    /// so they have no say in which process serves the call.
    pub(crate) fn trace_variables(&self) -> Vec<(&'static str, String)> {
        let Some(trace) = &self.request.trace else { return Vec::new() };
        let state = trace.tracestate().map(|state| ("TRACESTATE", state.to_owned()));
        let variables = [("TRACEPARENT", trace.traceparent())].into_iter().chain(state);
        variables.filter(|(name, _)| self.policy.variables().all(|(given, _)| given != *name)).collect()
    }

    /// What tracebacks call the source.
    pub(crate) fn filename(&self) -> std::borrow::Cow<'_, str> {
        let default = self.request.language.description().default_filename;
        self.request.path.as_deref().map_or(default.into(), Path::to_string_lossy)
    }
}
