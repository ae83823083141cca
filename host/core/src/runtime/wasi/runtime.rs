//! Runs a job in a fresh instance.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use handler_wasi::Ending::{NoThread, Unavailable};
use handler_wasi::{Embedder, Guest, GuestCall, Mount, Programs, Stream};

use super::scratch::{Scratch, ScratchRoot};
use super::{ending, grants};
use crate::output::logs::Logs;
use crate::policy::granted::Granted;
use crate::request::functions::Functions;
use crate::runtime::job::{Ending, Job};
use crate::settings::Settings;
use crate::{Check, Error, Json, Language, LogStream, Policy, Protection, Remedy, Start, blocking};

/// A guest has only what the host hands it, so every call has them all.
const PROTECTIONS: [Protection; 5] =
    [Protection::Files, Protection::Network, Protection::KillTree, Protection::Memory, Protection::Hidden];

pub(crate) struct WasiRuntime {
    pub(super) settings: Arc<Settings>,
    programs: Arc<Programs>,
    scratch_root: Arc<ScratchRoot>,
}

impl WasiRuntime {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        let (places, listener) = (&settings.places, settings.clone());
        let progress = Arc::new(move |message: &str, done| listener.report_progress(message, done));
        let cache = places.cache.as_ref().map(|cache| cache.join("wasi"));
        let compiler = settings.plugin_compiler.clone().map(|(program, args)| handler_wasi::Compiler { program, args });
        let programs = Arc::new(Programs::new(cache, places.temp.clone(), progress, compiler));
        Self { programs, scratch_root: Arc::new(ScratchRoot::new(places.temp.clone())), settings }
    }

    /// Fails if a guest may not be given these paths. This blocks.
    pub(crate) fn check_grants(&self, granted: &Granted) -> Result<(), Error> {
        if granted.paths.is_empty() {
            return Ok(());
        }
        let private: Vec<_> = self.settings.private_paths().into_iter().chain(self.scratch_root.path().ok()).collect();
        granted.paths.iter().try_for_each(|grant| grants::check(grant, &private))
    }

    /// Fails if a guest cannot run as this job asks.
    pub(crate) fn check_request(job: &Job) -> Result<(), Error> {
        grants::environment(job, None).map(drop)
    }

    pub(crate) async fn run(&self, job: &mut Job) -> Ending {
        self.try_run(job).await.unwrap_or_else(Ending::from)
    }

    async fn try_run(&self, job: &mut Job) -> Result<Ending, Error> {
        job.untimed(self.scratch_root.sweep()).await?;
        let scratch = self.scratch_root.reserve().ok();
        let mounts = grants::mounts(job);
        let env = grants::environment(job, scratch.as_deref())?;
        let language = job.request.language;
        let guest = engine(language).unwrap_or_else(|| Guest::Plugin(job.request.source.clone()));
        let start = if self.programs.is_prepared(&guest) { Start::Warm } else { Start::Cold };
        let program = match job.untimed(self.programs.prepare(guest)).await? {
            Ok(program) => program,
            Err(error) => return Ok(ending::unprepared(error)),
        };
        let handed_in = job.bounded(self.scratch_root.hand_in(scratch.as_ref(), &job.request)).await??;
        let temp = scratch.as_ref().map(|scratch| scratch.temp());

        let working_dir = job.granted.workspace.clone().or_else(|| Some(scratch.as_ref()?.work()));
        let (logs, functions) = (job.logs.clone(), job.functions.clone());
        let mut call = GuestCall {
            id: job.id.clone(),
            source: Bytes::new(),
            settings: String::new(),
            input: job.request.input.clone().map_or(Bytes::from_static(b"{}"), |json| Bytes::from_owner(Text(json))),
            env: Vec::new(),
            nan_null: job.request.nan_null,
            working_dir: working_dir.map(|folder| folder.to_string_lossy().into_owned()),
            deadline: job.deadline(),
            cpu_time: job.policy.limits.cpu_time,
            memory_bytes: job.policy.limits.memory,
            max_output: job.policy.limits.max_output,
            embedder: Arc::new(Outside { logs, functions, mounts, scratch: scratch.clone() }),
        };
        match language.interpreter() {
            None => call.env = env.into_iter().collect(),
            Some(_) => {
                let env = env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
                (call.source, call.settings) = (job.code().clone(), job.run_frame(env, temp.as_deref()).to_string());
            }
        }

        let mut interruption = None;
        let stop = async {
            interruption = Some(tokio::select! {
                error = job.interrupted() => error,
                error = Scratch::overflow(scratch.as_ref(), job.policy.limits.scratch) => error,
            });
        };
        let report = program.run(call, stop).await;
        // A guest that has memory may have run for a while before the host failed it.
        let started = report.peak_memory > 0 || !matches!(report.ending, Unavailable(_) | NoThread);
        let mut ending = ending::of(report, interruption, job);
        (ending.protections, ending.start, ending.started) = (PROTECTIONS.into(), Some(start), started);
        if let Some(scratch) = scratch {
            job.shorten_paths(&mut ending, &scratch.temp());
            scratch.finish(job, handed_in, &mut ending).await;
        }
        Ok(ending)
    }

    pub(crate) async fn warm(&self, language: Language) -> Result<(), Error> {
        match engine(language) {
            Some(engine) => self.programs.prepare(engine).await.map(drop).map_err(ending::unprepared_error),
            None => Ok(()),
        }
    }

    /// The checks named `temp_dir`, each language and `sandbox`, and the protections on offer.
    pub(crate) async fn check(&self, languages: &[Language], _: &Policy) -> (Vec<Check>, Vec<Protection>) {
        self.scratch_root.sweep().await;
        let (programs, root, languages) = (self.programs.clone(), self.scratch_root.clone(), languages.to_vec());
        let checks = blocking(move || {
            let temp_dir = root.probe();
            let languages = languages.iter().map(|language| check_language(*language, &programs, temp_dir.is_ok()));
            let mut checks: Vec<_> = languages.collect();
            let temp_dir = temp_dir.unwrap_or_else(|why| format!("calls run without a scratch folder: {why}"));
            checks.insert(0, Check::new("temp_dir", Ok(temp_dir)));
            checks.push(Check::new("sandbox", Ok("a fresh WebAssembly instance for each call".into())));
            Ok(checks)
        });
        let failed = |error| vec![Check::new("sandbox", Err(error))];
        (checks.await.unwrap_or_else(failed), PROTECTIONS.into())
    }
}

fn engine(language: Language) -> Option<Guest> {
    language.interpreter().map(|interpreter| interpreter.wasi_engine.guest.clone())
}

/// A check that passes has a hint if the engine cannot be kept in the cache.
fn check_language(language: Language, programs: &Programs, has_temp_dir: bool) -> Check {
    let name = language.as_str();
    if language.is_command() {
        let refusal = Error::unavailable(format!("{} runs only in the process runtime", language.description().noun));
        return Check::new(name, Err(refusal.with_remedies([Remedy::UseProcess])));
    }
    let Some(engine) = language.interpreter().map(|interpreter| &interpreter.wasi_engine) else {
        return Check::new(name, Ok("plugins run on wasmtime".into()));
    };
    let interpreter = engine.name;
    match programs.is_cached(&engine.guest) {
        Ok(true) => Check::new(name, Ok(format!("{interpreter}, ready"))),
        Ok(false) => {
            Check::new(name, Ok(format!("{interpreter}, to be assembled by its first call or `handler warm`")))
        }
        Err(why) if engine.needs_temp_dir && !has_temp_dir => {
            let message = format!("{interpreter} cannot be assembled with no temp folder, and {why}");
            Check::new(name, Err(Error::unavailable(message).with_remedies([ending::OTHER_CACHE])))
        }
        Err(why) => {
            let drawback = Error::unavailable(format!("{interpreter} is assembled anew by every process: {why}"));
            let mut check = Check::new(name, Err(drawback.with_remedies([ending::OTHER_CACHE])));
            check.ok = true;
            check
        }
    }
}

/// Lends the input to the guest without a copy.
struct Text(Json);

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        self.0.as_str().as_bytes()
    }
}

struct Outside {
    logs: Logs,
    functions: Functions,
    mounts: Vec<Mount>,
    scratch: Option<Arc<Scratch>>,
}

#[handler_wasi::async_trait]
impl Embedder for Outside {
    fn log(&self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Stdout => self.logs.write(LogStream::Stdout, bytes),
            Stream::Stderr => self.logs.write(LogStream::Stderr, bytes),
        }
    }

    fn warn(&self, warnings: &[u8]) {
        crate::runtime::frame::warnings(warnings, &self.logs);
    }

    async fn log_room(&self) {
        self.logs.room().await;
    }

    async fn answer(&self, call: &[u8]) -> String {
        self.functions.answer(call).await
    }

    fn mounts(&self) -> io::Result<Vec<Mount>> {
        // A temp folder that cannot be written to is as good as none.
        let scratch = self.scratch.as_deref().filter(|scratch| scratch.make().is_ok());
        Ok(grants::with_scratch(self.mounts.clone(), scratch))
    }
}
