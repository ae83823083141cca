//! Words how a guest ended.

use handler_wasi::{Ending as Guest, Report};

use crate::job::{Ending, Job};
use crate::{Error, ErrorKind, Language, LogStream, frame};

pub(super) const CACHE_HINT: &str =
    "give --cache-dir a folder that only you can write to, or one that `handler warm` filled";
/// A trap is the guest's abort, so it gets the code of a process that aborted.
const TRAPPED: i32 = 128 + 6;

/// The parts of Python's standard library that its WASI build lacks.
const NATIVE_MODULES: &str = "_bz2 _ctypes _curses _dbm _gdbm _hashlib _interpreters _lzma _multiprocessing \
    _posixshmem _posixsubprocess _ssl _zstd curses ensurepip fcntl grp mmap pwd readline \
    resource syslog termios tkinter turtle venv";
const NATIVE_NAMES: &str = "chown execv fork getegid geteuid getgid getppid getuid kill mkfifo pipe popen \
    posix_spawn system umask wait waitpid alarm setitimer SIGALRM tzset pbkdf2_hmac scrypt";

pub(super) fn unprepared_error(error: handler_wasi::Error) -> Error {
    match error {
        handler_wasi::Error::InvalidPlugin(why) => {
            Error::new(ErrorKind::Load, format!("the file is not a valid plugin: {why}"))
                .with_hint("build it with handler-guest for wasm32-wasip2, or as a WASI command")
        }
        handler_wasi::Error::Unavailable(why) => Error::unavailable(why).with_hint(CACHE_HINT),
    }
}

pub(super) fn unprepared(error: handler_wasi::Error) -> Ending {
    match unprepared_error(error) {
        error if error.kind == ErrorKind::Load => Ending::answered(Err(error)),
        error => error.into(),
    }
}

/// `interruption` is why the guest was stopped, if it was.
pub(super) fn of(report: Report, interruption: Option<Error>, job: &Job) -> Ending {
    let mut output = report.command_output;
    let mut ending = match report.ending {
        Guest::Result(json) => Ending::answered(frame::result(json, job)),
        Guest::Error(failure) => Ending::answered(Err(explain(&failure, job))),
        Guest::Exited(0)
            if !job.request.script && output.as_ref().is_some_and(|json| !json.trim_ascii().is_empty()) =>
        {
            let result = frame::result(output.clone().unwrap_or_default(), job);
            output.take_if(|_| result.is_ok());
            let hint = "a command's standard output is its result; write logs to the standard error";
            Ending::answered(result.map_err(|error| error.with_hint(hint)))
        }
        Guest::Exited(code) => job.exited(code, &format!("exited with code {code}"), None),
        Guest::Trapped { cause, backtrace } => {
            let mut ending = job.exited(TRAPPED, &format!("trapped ({cause})"), None);
            if let (Err(error), Language::Wasm) = (&mut ending.result, job.request.language) {
                error.traceback = backtrace.map(|frames| frames[..frames.floor_char_boundary(16 << 10)].into());
            }
            ending
        }
        Guest::MemoryLimit => job.memory_error().into(),
        Guest::OutputLimit { what, length } => frame::too_large(what, length, job.policy.limits.max_output).into(),
        Guest::Stopped => interruption.unwrap_or_else(|| Error::internal("the guest stopped unasked")).into(),
        Guest::Unavailable(why) => Error::unavailable(why).into(),
    };
    // What a command printed is a log, unless it was the result.
    if let Some(output) = output {
        job.logs.write(LogStream::Stdout, &output);
    }
    (ending.cpu, ending.peak_memory) = (report.cpu, Some(report.peak_memory));
    ending
}

fn explain(failure: &[u8], job: &Job) -> Error {
    let mut error = frame::error(failure, job);
    if job.request.language == Language::Python
        && let Some(lacking) = lacking_in_python(&error)
    {
        error.hint = Some(format!("the WASI runtime has no {lacking}; use --runtime process"));
    }
    let is_missing =
        error.message.starts_with("No module named '") || error.message.starts_with("Cannot find module '");
    if is_missing && error.hint.is_none() && job.request.language != Language::Wasm {
        error.hint = Some("the WASI runtime sees none of this machine's packages; use --runtime process".into());
    }
    error
}

fn lacking_in_python(error: &Error) -> Option<String> {
    let message = error.message.as_str();
    let quoted = |start: &str| message.strip_prefix(start)?.split('\'').next();
    let listed = |list: &str, name: &str| list.split(' ').any(|entry| entry == name);
    let lacking = match error.type_name.as_deref()? {
        "ModuleNotFoundError" => {
            let module = quoted("No module named '").filter(|module| listed(NATIVE_MODULES, module))?;
            return Some(format!("`{}` module", module.trim_start_matches('_')));
        }
        "AttributeError" => {
            let mut of_module = ["hashlib", "os", "signal", "time"].into_iter();
            let name = of_module.find_map(|module| quoted(&format!("module '{module}' has no attribute '")))?;
            return listed(NATIVE_NAMES, name).then(|| format!("`{name}`"));
        }
        _ if message.contains("wasi does not support processes") => "subprocesses",
        _ if message.contains("wasi does not support the network") => "network",
        _ if message.contains("wasi does not support native modules") => "native modules",
        "URLError" if message.contains("unknown url type: https") => "network",
        "RuntimeError" if message.contains("can't start new thread") => "threads",
        "Error" if message == "unsupported locale setting" => "locales",
        _ => return None,
    };
    Some(lacking.into())
}
