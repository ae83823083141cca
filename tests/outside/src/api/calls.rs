//! A call in flight, its logs and its outcome.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::path::PathBuf;

use handler_host::{
    Call, Canceller, Error, Json, LogChunk, LogStream, Outcome, OutputFile, Protection, Runtime, Secret, Start, Usage,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

traits! {
    Call: [Debug];
    Canceller: [Debug + Clone];
    LogChunk: [Debug + Clone + Eq];
    LogStream: [Debug + Copy + Eq + Hash];
    Outcome: [Debug + Clone + Serialize + DeserializeOwned];
    OutputFile: [Debug + Clone + Eq + Serialize + DeserializeOwned];
    Start: [Debug + Copy + Eq + Serialize + DeserializeOwned];
    Usage: [Debug + Copy + Default + PartialEq + Serialize + DeserializeOwned];
}

/// Callers may match this enum without a wildcard, so a new variant is a break too.
fn there_are_two_streams(stream: LogStream) {
    let (LogStream::Stdout | LogStream::Stderr) = stream;
}

fields! {
    LogChunk {
        stream: LogStream,
        bytes: Vec<u8>,
    }
    Outcome {
        id: String,
        ok: bool,
        output: Option<Json>,
        error: Option<Error>,
        stdout: String,
        stderr: String,
        truncated: bool,
        exit_code: Option<i32>,
        runtime: Runtime,
        files: Vec<OutputFile>,
        usage: Usage,
        protections: Vec<Protection>,
        kept: Option<PathBuf>,
        refused_hosts: Vec<String>,
        started: bool,
        warnings: Vec<String>,
    }
    OutputFile {
        path: String,
        size: u64,
        sha256: String,
        mime: String,
        text: bool,
        data: Option<Vec<u8>>,
    }
    Usage {
        wall_ms: Option<f64>,
        cpu_ms: Option<f64>,
        peak_memory_bytes: Option<u64>,
        queue_ms: Option<f64>,
        start: Option<Start>,
    }
}

functions! {
    Call::id(call: &Call) -> &str;
    Call::was_refused(call: &Call) -> bool;
    Call::canceller(call: &Call) -> Canceller;
    Canceller::cancel(canceller: &Canceller) -> ();
    LogChunk::text(chunk: &LogChunk) -> Cow<'_, str>;
    Outcome::refused(error: Error, runtime: Runtime) -> Outcome;
    Outcome::into_result(outcome: Outcome) -> Result<Json, Error>;
    Outcome::redact(outcome: &mut Outcome, secrets: BTreeMap<String, Secret>) -> ();

    Start::as_str(start: Start) -> &'static str;
}

async_functions! {
    Call::next_log(call: &mut Call) -> Option<LogChunk>;
    Call::outcome(call: Call) -> Outcome;
}

variants! {
    Start { Cold, Warm, Reused }
}
