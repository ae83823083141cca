//! `handler run`: one call, one request, or a call for each line.

mod input;
mod once;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::ExitCode;

use handler_host::{Error, Host, Language, Limits, Outcome, Policy, Request, RequestBody, Runtime};

use self::input::Input;
use crate::exit::invalid;
use crate::flags::PolicyFlags;
use crate::settings::Settings;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("handler").required(true).args(["path", "source", "request"]))]
pub(crate) struct Args {
    /// The handler's file: .py, .js, .mjs, .cjs or .wasm
    #[arg(value_name = "FILE")]
    path: Option<PathBuf>,
    /// The handler's source, in place of a file
    #[arg(short = 'e', long = "eval", value_name = "SOURCE", requires = "lang", allow_hyphen_values = true)]
    source: Option<OsString>,
    /// The language: python, node or wasm [default: by the file's extension]
    #[arg(long)]
    lang: Option<String>,
    /// The input [default: stdin, or {} if that is a terminal or /dev/null]
    #[arg(long, value_name = "JSON", allow_negative_numbers = true, conflicts_with = "input_file")]
    input: Option<OsString>,
    /// Read the input from this file, or with - from stdin
    #[arg(long, value_name = "FILE")]
    input_file: Option<PathBuf>,
    /// Print the whole outcome, for a failure too, with the logs inside it
    #[arg(long)]
    json: bool,
    /// Fail unless the result is a JSON object
    #[arg(long)]
    require_object: bool,
    /// What NaN and infinity in the result become [default: error]
    #[arg(long, value_name = "WHAT", value_parser = ["error", "null"])]
    nan: Option<String>,
    /// Copy a file into the scratch folder under its own name (repeatable)
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<PathBuf>,
    /// Copy the files that the call makes in its scratch folder into this folder
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Read a whole request as JSON from this file, or with - from stdin, and print its outcome
    #[arg(long, value_name = "FILE", conflicts_with_all = ["lang", "input", "input_file", "require_object", "nan"])]
    request: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub(crate) fn main(mut args: Args) -> Result<ExitCode, Error> {
    args.json |= args.request.is_some();
    let mut runtime = Runtime::default();
    match args.prepare_one(&mut runtime) {
        Ok((host, request)) => super::block_on(once::run(&host, request, &args)),
        Err(error) => Ok(once::refuse(&Outcome::refused(error, runtime), args.json)),
    }
}

impl Args {
    /// Reads all that one call needs. `runtime` is set as soon as it is known, for the outcome of a failure.
    fn prepare_one(&self, runtime: &mut Runtime) -> Result<(Host, Request), Error> {
        let settings = Settings::load(&self.policy)?;
        let policy = settings.policy(Limits::default())?;
        *runtime = policy.runtime;
        let request = match &self.request {
            Some(path) => self.with_files(read_request(Input::named(path), &settings, &policy)?),
            None => self.handler()?.input(self.input().read_json(policy.limits.max_input)?),
        };
        Ok((settings.host_builder(policy).spares(0).build(), request))
    }

    /// The call as the flags describe it, but for its input.
    fn handler(&self) -> Result<Request, Error> {
        let language = self.lang.as_deref().map(str::parse::<Language>).transpose()?;
        let request = match (&self.path, &self.source, language) {
            (Some(path), ..) => Request::from_file(path, language)?,
            (None, Some(source), Some(language)) => Request::new(language, source.clone().into_vec()),
            _ => return Err(invalid("name a handler's file, or pass --lang and -e")),
        };
        let nan_as_null = self.nan.as_deref() == Some("null");
        Ok(self.with_files(request.require_object(self.require_object).nan_as_null(nan_as_null)))
    }

    fn with_files(&self, request: Request) -> Request {
        self.out.iter().fold(self.files.iter().fold(request, Request::file), Request::output_dir)
    }

    fn input(&self) -> Input {
        match (&self.input, &self.input_file) {
            (Some(text), _) => Input::Text(text.clone().into_vec()),
            (None, Some(path)) => Input::named(path),
            (None, None) => Input::implied(),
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
    body.into_request(None, policy, &ceiling)
}
