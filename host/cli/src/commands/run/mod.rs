//! `handler run`: one call, one request, or a call for each line.

mod input;
mod lines;
mod once;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use handler_host::{Error, ErrorKind, Host, Limits, Outcome, Policy, Request, RequestBody, Runtime};

use self::input::Input;
use super::source::{self, LoadFlags};
use crate::exit::invalid;
use crate::flags::PolicyFlags;
use crate::settings::Settings;
use crate::signals::Signals;

/// How long a command that was told to stop waits for a reader of its last words.
const LAST_WORDS: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("handler").required(true).args(["path", "source", "request"]))]
pub(crate) struct Args {
    /// The handler's file, ending in .py, .js, .ts, .sh or .wasm, or a folder that has such a file named handler
    #[arg(value_name = "FILE|DIR")]
    path: Option<PathBuf>,
    /// Run this source code in place of a file. You must also pass --lang
    #[arg(short = 'e', long = "eval", value_name = "SOURCE", requires = "lang", allow_hyphen_values = true)]
    source: Option<OsString>,
    #[command(flatten)]
    load: LoadFlags,
    /// Check the input against the handler's annotations or schema, and pass it as the annotated type
    #[arg(long)]
    typed: bool,
    /// Pass this JSON to the handler [default: read it from stdin, or use {} if stdin is a terminal or /dev/null]
    #[arg(long, value_name = "JSON", allow_negative_numbers = true, conflicts_with = "input_file")]
    input: Option<OsString>,
    /// Read the input from this file. Use - for stdin
    #[arg(long, value_name = "FILE")]
    input_file: Option<PathBuf>,
    /// Print a JSON object that describes the whole call, with its result or error and its logs
    #[arg(long)]
    json: bool,
    /// Fail unless the result is a JSON object
    #[arg(long)]
    require_object: bool,
    /// Choose whether NaN or infinity in the result is an error or becomes null [default: error]
    #[arg(long, value_name = "WHAT", value_parser = ["error", "null"])]
    nan: Option<String>,
    /// Copy this file into the call's scratch folder, under the same name (repeatable)
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Save the files that the call creates or changes in its scratch folder to this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Give the call a tag of your own, which the handler finds in context.labels (repeatable)
    #[arg(long = "label", value_name = "K=V", value_parser = label)]
    labels: Vec<(String, String)>,
    /// Call the handler once for each line of JSON in the input, and print the results in the same order, one to a line
    #[arg(long, conflicts_with_all = ["input", "request"])]
    lines: bool,
    /// With --lines, let one process handle many lines. This is much quicker, but state carries over between lines
    #[arg(long, requires = "lines")]
    reuse: bool,
    /// With --lines, run this many calls at once [default: the concurrency setting, or else two for each core and at
    /// least 4]
    #[arg(short, long, value_name = "N", requires = "lines")]
    jobs: Option<NonZeroUsize>,
    /// Read the whole call from this file, as the JSON request that handler serve takes. Use - for stdin. The output is
    /// the same as with --json
    #[arg(long, value_name = "FILE", conflicts_with_all = ["lang", "input", "input_file", "require_object"])]
    request: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFlags,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE")
}

pub(crate) fn main(mut args: Args) -> Result<ExitCode, Error> {
    args.json |= args.request.is_some();
    let (json, args) = (args.json, Arc::new(args));
    let refuse = |error, runtime, signal| once::tell(Outcome::refused(error, runtime), json, signal);
    let ran = super::block_on(async {
        let (mut signals, reader) = (Signals::catch()?, args.clone());
        let prepared = tokio::select! {
            prepared = off_thread(move || reader.prepare()) => prepared?,
            signal = signals.next() => return Ok(refuse(once::cancelled(), Runtime::default(), Some(signal))),
        };
        match prepared? {
            (host, Err(error)) => Ok(refuse(error, host.policy().runtime, None)),
            (host, Ok(request)) if args.lines => lines::run(host, request, args, signals).await,
            (host, Ok(request)) => once::run(host, request, args, signals).await,
        }
    });
    Ok(ran.unwrap_or_else(|error| refuse(error, Runtime::default(), None)))
}

/// Starts a read or write on another thread, so that a stalled pipe holds up neither signals nor time limits.
fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = Result<T, Error>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.map_err(|why| Error::new(ErrorKind::Internal, format!("a thread failed: {why}"))) }
}

impl Args {
    /// The host, and the request or what is wrong with it. It blocks.
    fn prepare(&self) -> Result<(Host, Result<Request, Error>), Error> {
        let settings = Settings::load(&self.policy)?;
        let policy = settings.policy(Limits::default())?;
        let request = self.request(&settings, &policy);
        let host = std::env::current_dir()
            .into_iter()
            .fold(settings.host_builder(policy), handler_host::HostBuilder::user_folder);
        if !self.lines {
            return Ok((host.spares(0).build(), request));
        }
        let jobs = self.jobs.or(settings.host.concurrency).unwrap_or_else(lines::default_jobs);
        Ok((host.concurrency(jobs.get()).build(), request))
    }

    fn request(&self, settings: &Settings, policy: &Policy) -> Result<Request, Error> {
        match &self.request {
            Some(path) => Ok(self.with_extras(read_request(Input::named(path), settings, policy)?)),
            None if self.lines => self.handler(),
            None => Ok(self.handler()?.input(self.input().read_json(policy.limits.max_input)?)),
        }
    }

    /// Whether the files that a call makes go nowhere. A request says for itself whether it wants them.
    fn drops_files(&self) -> bool {
        self.out.is_none() && self.request.is_none()
    }

    /// The call as the flags describe it, but for its input.
    fn handler(&self) -> Result<Request, Error> {
        let request = match (&self.path, &self.source, self.load.language()?) {
            (Some(path), _, language) => source::read(path, language)?,
            (None, Some(source), Some(language)) => Request::new(language, source.clone().into_vec()),
            _ => return Err(invalid("name a handler's file, or pass --lang and -e")),
        };
        Ok(self.with_extras(request.require_object(self.require_object)))
    }

    fn with_extras(&self, request: Request) -> Request {
        let request = self.nan.iter().fold(request, |request, nan| request.nan_as_null(nan == "null"));
        let request = self.labels.iter().fold(request, |request, (key, value)| request.label(key, value));
        let request = self.load.apply(if self.typed { request.typed(true) } else { request });
        self.out.iter().fold(self.files.iter().fold(request, Request::file), Request::output_dir)
    }

    fn input(&self) -> Input {
        match (&self.input, &self.input_file) {
            (Some(text), _) => Input::Text(text.clone().into_vec()),
            (None, Some(path)) => Input::named(path),
            (None, None) if !self.lines && Input::stdin_is_unused() => Input::Nothing,
            (None, None) => Input::Stdin,
        }
    }
}

fn read_request(input: Input, settings: &Settings, policy: &Policy) -> Result<Request, Error> {
    let Limits { max_input, max_plugin, max_source, scratch, .. } = policy.limits;
    // Twice the parts' limits leaves room for base64 and escapes. The library checks each part exactly.
    let largest = (max_input + max_plugin.max(max_source) + scratch) * 2 + (1 << 20);
    let body = RequestBody::from_bytes(input.read("request", largest)?)?;
    if body.handler.is_some() {
        return Err(invalid("named handlers belong to handler serve").with_hint("send `language` and `source`"));
    }
    let mut ceiling = settings.ceiling();
    // The one call has the process to itself, so a body written for a server needs no change.
    ceiling.allow_reuse = true;
    ceiling.allow_install = settings.sections.grantable.install.unwrap_or(true);
    body.into_request(None, policy, &ceiling)
}
