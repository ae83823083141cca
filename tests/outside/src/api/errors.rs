//! Failures.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::time::Duration;

use handler_host::{Error, ErrorKind, Hint, Json, Remedy};
use serde::Serialize;
use serde::de::DeserializeOwned;

traits! {
    Error: [Debug + Display + Clone + Eq + Serialize + DeserializeOwned + std::error::Error];
    ErrorKind: [Debug + Display + Copy + Eq + Hash + Serialize + DeserializeOwned];
    Hint: [Debug + Display + Clone + Default + Eq];
    Remedy: [Debug + Display + Clone + Eq];
}

variants! {
    ErrorKind {
        Load, Exception, InvalidOutput, Exited, MemoryLimit, OutputLimit, Dependency, Timeout, Cancelled,
        InvalidRequest, Denied, Unavailable, Overloaded, Internal,
    }
    Remedy { Workspace, AnyHost, UseProcess, UseWasi, NanAsNull, NameLanguage, InstallAhead, CheckMachine, Build }
}

fn remedies(remedy: Remedy) {
    match remedy {
        Remedy::Advice(text) | Remedy::File(text) | Remedy::OnMachine(text) => drop::<String>(text),
        Remedy::Package(name) | Remedy::Declare(name) => drop::<String>(name),
        Remedy::Read(path) | Remedy::Write(path) => drop::<Option<String>>(path),
        Remedy::Hosts(hosts) => drop::<Vec<String>>(hosts),
        Remedy::Variable { name, value } => drop::<(String, Option<String>)>((name, value)),
        Remedy::MoreTime(time) => drop::<Vec<Duration>>(vec![time]),
        Remedy::MoreMemory(bytes) => drop::<Vec<u64>>(vec![bytes]),
        Remedy::Raise(key) => drop::<Vec<&'static str>>(vec![key]),
        Remedy::Set { key, to } => drop::<Vec<&'static str>>(vec![key, to]),
        _ => {}
    }
}

fields! {
    Error {
        kind: ErrorKind,
        type_name: Option<String>,
        message: String,
        line: Option<u32>,
        traceback: Option<String>,
        hint: Option<String>,
        retryable: bool,
        data: Option<Json>,
    }
    Hint {
        cause: String,
        remedies: Vec<Remedy>,
    }
}

functions! {
    Error::new(kind: ErrorKind, message: impl Into<String>) -> Error;
    Error::with_hint(error: Error, hint: impl Into<String>) -> Error;
    Error::hints(error: &Error) -> &[Hint];
    Error::word_hint(error: &mut Error, words: impl Fn(&Hint) -> String) -> ();
    ErrorKind::as_str(kind: ErrorKind) -> &'static str;

    Hint::sentence(hint: &Hint, remedies: impl IntoIterator<Item = String>) -> String;
}
