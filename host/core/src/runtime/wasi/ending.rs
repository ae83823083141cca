//! Words how a guest ended.

use handler_wasi::{Ending as Guest, Report};

use crate::runtime::frame;
use crate::runtime::job::{Ending, Job};
use crate::{Error, ErrorKind, Hint, Language, LogStream, Remedy};

pub(super) const OTHER_CACHE: Remedy = Remedy::Set {
    key: "cache_dir",
    to: "a folder that only the host's user can write to, or to one that `handler warm` filled",
};
/// A trap is the guest's abort, so it gets the code of a process that aborted.
const TRAPPED: i32 = 128 + 6;

/// The parts of Python's standard library that its WASI build lacks.
const NATIVE_MODULES: &str = "_bz2 _ctypes _curses _dbm _gdbm _hashlib _interpreters _lzma _multiprocessing \
    _posixshmem _posixsubprocess _ssl _zstd curses ensurepip fcntl grp mmap pwd readline \
    resource syslog termios tkinter turtle venv";
/// The modules of which it has only a part.
const PARTIAL_MODULES: &str = "hashlib os select shutil signal socket time";
/// What other errors say when a thing is missing, and that thing.
const SYMPTOMS: &[(&str, &str)] = &[
    ("wasi does not support processes", "subprocesses"),
    ("lacks multiprocessing.synchronize", "subprocesses"),
    ("wasi does not support the network", "network"),
    ("unknown url type: https", "network"),
    ("wasi does not support native modules", "native modules"),
    ("wasi does not support threads", "threads"),
    ("can't start new thread", "threads"),
    ("wasi does not support signals", "signals"),
    ("unsupported locale setting", "locales"),
    ("unsupported hash type", "OpenSSL"),
    ("requires the (missing) ", "compression but zlib's"),
    (" module is not available", "compression but zlib's"),
    ("no such module: ", "SQLite extensions"),
    ("No such file or directory: '/dev/", "devices"),
    ("No such file or directory: '/proc/", "/proc"),
    ("[Errno 58] Not supported", "such system call"),
    ("too large to convert to C ssize_t", "sizes past 32 bits"),
    ("too large to convert to C long", "sizes past 32 bits"),
    ("into an index-sized integer", "sizes past 32 bits"),
    ("<= sys.maxsize", "sizes past 32 bits"),
];

pub(super) fn unprepared_error(error: handler_wasi::Error) -> Error {
    match error {
        handler_wasi::Error::InvalidPlugin(why) => {
            Error::new(ErrorKind::Load, format!("the file is not a valid plugin: {why}"))
                .with_hint("build it with handler-guest for wasm32-wasip2, or as a WASI command")
        }
        handler_wasi::Error::TooSlow(limit) => {
            Error::new(ErrorKind::Load, format!("compiling the plugin took more than {limit:?}"))
                .with_hint("try again when the machine is less busy, or build a smaller plugin")
        }
        handler_wasi::Error::Compiler(why) => Error::unavailable(why),
        handler_wasi::Error::Unavailable(why) => Error::unavailable(why).with_remedies([OTHER_CACHE]),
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
            match (&mut ending.result, job.request.language) {
                (Err(error), Language::Wasm) => {
                    error.traceback = backtrace.map(|frames| frames[..frames.floor_char_boundary(16 << 10)].into());
                }
                (Err(error), _) => error.set_hint(needs_process("a process has a deeper stack and more open files")),
                (Ok(_), _) => {}
            }
            ending
        }
        Guest::MemoryLimit => crate::output::limits::memory_error(&job.policy.limits).into(),
        Guest::CpuLimit => crate::output::limits::cpu_error(&job.policy.limits).into(),
        Guest::OutputLimit { what, length } => {
            crate::output::limits::too_large(what, length, job.policy.limits.max_output).into()
        }
        Guest::Stopped => interruption.unwrap_or_else(|| Error::internal("the guest stopped unasked")).into(),
        Guest::Unavailable(why) => Error::unavailable(why).into(),
        Guest::NoThread => crate::blocking::no_thread().into(),
    };
    // What a command printed is a log, unless it was the result.
    if let Some(output) = output {
        job.logs.write(LogStream::Stdout, &output);
    }
    (ending.cpu, ending.peak_memory) = (report.cpu, Some(report.peak_memory));
    ending
}

fn needs_process(cause: impl Into<String>) -> Hint {
    Hint::new(cause, [Remedy::UseProcess])
}

fn explain(failure: &[u8], job: &Job) -> Error {
    let mut error = frame::error(failure, job);
    if job.request.language == Language::Python
        && let Some(lacking) = lacking_in_python(&error)
    {
        error.set_hint(needs_process(format!("the WASI runtime has no {lacking}")));
    }
    let is_missing =
        error.message.starts_with("No module named '") || error.message.starts_with("Cannot find module '");
    if is_missing && error.hint.is_none() && job.request.language != Language::Wasm {
        error.set_hint(needs_process("the WASI runtime sees none of this machine's packages"));
    }
    error
}

fn lacking_in_python(error: &Error) -> Option<String> {
    let listed = |list: &str, name: &str| list.split(' ').any(|entry| entry == name);
    // Python quotes the names in these messages.
    match error.message.split('\'').collect::<Vec<_>>()[..] {
        ["No module named ", module, ..] => {
            listed(NATIVE_MODULES, module).then(|| format!("`{}` module", module.trim_start_matches('_')))
        }
        ["module ", module, " has no attribute ", name, ..] | ["cannot import name ", name, " from ", module, ..] => {
            (listed(PARTIAL_MODULES, module) && name.len() < 64).then(|| format!("`{module}.{name}`"))
        }
        _ => SYMPTOMS.iter().find(|(symptom, _)| error.message.contains(symptom)).map(|(_, lacking)| (*lacking).into()),
    }
}
