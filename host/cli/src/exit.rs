//! Exit codes.

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use handler_host::{Error, ErrorKind, Outcome, Runtime};

use crate::print;
use crate::signals::Signal;

/// The exit code of a failure. For a call that a signal cancelled, see [`Signal::exit_code`].
pub(crate) fn code(kind: ErrorKind) -> ExitCode {
    ExitCode::from(match kind {
        ErrorKind::InvalidRequest | ErrorKind::Denied => 2,
        ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::Internal => 3,
        ErrorKind::Timeout => 124,
        ErrorKind::Cancelled => return Signal::INTERRUPT.exit_code(),
        _ => 1,
    })
}

/// Prints an error and gives its exit code.
pub(crate) fn fail(error: &Error) -> ExitCode {
    print::error(error);
    code(error.kind)
}

/// An error in how the command was called.
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidRequest, message)
}

/// Prints what the argument parser has to say. A caller who asked for an outcome gets one even so.
pub(crate) fn usage(mut usage: clap::Error) -> ExitCode {
    if usage.use_stderr() && wants_outcome() {
        let text = usage.render().to_string();
        let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
        let error = invalid(cause.split_whitespace().collect::<Vec<_>>().join(" "));
        let tip = text.lines().find_map(|line| line.trim().strip_prefix("tip: "));
        let outcome = Outcome::refused(error.with_hint(tip.unwrap_or("see handler run --help")), Runtime::default());
        return print::json(&outcome).map_or_else(print::lost_output, |()| code(ErrorKind::InvalidRequest));
    }
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue, ContextKind::InvalidSubcommand] {
        if let Some(ContextValue::String(text)) = usage.get(kind) {
            usage.insert(kind, ContextValue::String(print::harmless(text).into_owned()));
        }
    }
    let _ = usage.print();
    if usage.use_stderr() { code(ErrorKind::InvalidRequest) } else { ExitCode::SUCCESS }
}

fn wants_outcome() -> bool {
    let mut words = std::env::args_os().skip(1).take_while(|word| word != "--");
    words.next().is_some_and(|command| command == "run")
        && words
            .any(|word| word == "--json" || word == "--request" || word.as_encoded_bytes().starts_with(b"--request="))
}
