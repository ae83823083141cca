//! What to run: a request, and the body that an untrusted caller sends for one.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use handler_host::{
    Ceiling, Error, Grants, Json, Language, Policy, Request, RequestBody, Runtime, Secret, Style, TraceContext, new_id,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

traits! {
    Language: [Debug + Display + Copy + Eq + Hash + FromStr<Err = Error> + Serialize];
    Request: [Debug + Clone];
    RequestBody: [Default + DeserializeOwned];
    TraceContext: [Debug + Clone + Eq + FromStr<Err = Error>];
}

variants! {
    Language { Python, Node, Wasm, Shell, TypeScript }
}

fields! {
    RequestBody {
        language: Option<String>,
        source: Option<String>,
        handler: Option<String>,
        input: Option<Json>,
        id: Option<String>,
        runtime: Option<Runtime>,
        timeout_ms: Option<u64>,
        memory_bytes: Option<u64>,
        require_object: Option<bool>,
        nan: Option<String>,
        packages: Option<Vec<String>>,
        grants: Option<Grants>,
        env: Option<BTreeMap<String, String>>,
        secrets: Option<BTreeMap<String, Secret>>,
        files: Option<BTreeMap<String, String>>,
        return_files: Option<bool>,
        reuse: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        traceparent: Option<String>,
        tracestate: Option<String>,
        grace_ms: Option<u64>,
        cpu_ms: Option<u64>,
        style: Option<Style>,
        entry: Option<String>,
        typed: Option<bool>,
        modules: Option<BTreeMap<String, String>>,
        build: Option<bool>,
        workspace: Option<PathBuf>,
        functions: Option<Vec<String>>,
    }
}

functions! {
    Language::as_str(language: Language) -> &'static str;
    Language::from_path(path: &Path) -> Option<Language>;

    Request::new(language: Language, source: impl Into<Vec<u8>>) -> Request;
    Request::from_file(path: impl AsRef<Path>, language: Option<Language>) -> Result<Request, Error>;
    Request::path(request: Request, path: impl Into<PathBuf>) -> Request;
    Request::name(request: Request, name: impl Into<String>) -> Request;
    Request::input(request: Request, input: impl Into<Json>) -> Request;
    Request::id(request: Request, id: impl Into<String>) -> Request;
    Request::policy(request: Request, policy: impl Into<Arc<Policy>>) -> Request;
    Request::deadline(request: Request, deadline: Instant) -> Request;
    Request::package(request: Request, package: impl Into<String>) -> Request;
    Request::script(request: Request, script: bool) -> Request;
    Request::require_object(request: Request, require: bool) -> Request;
    Request::nan_as_null(request: Request, null: bool) -> Request;
    Request::file(request: Request, path: impl Into<PathBuf>) -> Request;
    Request::file_contents(request: Request, name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Request;
    Request::output_dir(request: Request, folder: impl Into<PathBuf>) -> Request;
    Request::return_files(request: Request, wanted: bool) -> Request;
    Request::reuse(request: Request, key: impl Into<String>) -> Request;
    Request::allow_function(request: Request, name: impl Into<String>) -> Request;
    Request::stream_whole_logs(request: Request, whole: bool) -> Request;
    Request::language(request: &Request) -> Language;
    Request::from_folder(folder: impl AsRef<Path>, language: Option<Language>) -> Result<Request, Error>;
    Request::label(request: Request, key: impl Into<String>, value: impl Into<String>) -> Request;
    Request::trace(request: Request, context: TraceContext) -> Request;
    Request::exclude_queue_time(request: Request, exclude: bool) -> Request;
    Request::reserve_output[F: Future<Output = Result<(), Error>> + Send + 'static](
        request: Request,
        reserve: impl Fn(u64) -> F + Send + Sync + 'static
    ) -> Request;
    Request::before_start[F: Future<Output = Result<(), Error>> + Send + 'static](
        request: Request,
        step: impl Fn() -> F + Send + Sync + 'static
    ) -> Request;
    Request::already_imported(request: Request, module: impl Into<String>) -> Request;
    Request::style(request: Request, style: Style) -> Request;
    Request::entry(request: Request, function: impl Into<String>) -> Request;
    Request::typed(request: Request, typed: bool) -> Request;
    Request::build(request: Request, build: bool) -> Request;
    Request::module(request: Request, path: impl Into<String>, text: impl Into<String>) -> Request;
    Request::client_context(request: Request, object: Json) -> Request;
    Request::function[
        I: DeserializeOwned, O: Serialize, E: Display, F: Future<Output = Result<O, E>> + Send + 'static
    ](
        request: Request,
        name: impl Into<String>,
        function: impl Fn(I) -> F + Send + Sync + 'static
    ) -> Request;
    Request::labels(request: &Request) -> &BTreeMap<String, String>;
    Request::trace_context(request: &Request) -> Option<&TraceContext>;

    RequestBody::from_bytes(bytes: impl Into<Vec<u8>>) -> Result<RequestBody, Error>;
    RequestBody::into_request(
        body: RequestBody,
        named: Option<Request>,
        policy: &Policy,
        ceiling: &Ceiling
    ) -> Result<Request, Error>;

    new_id() -> String;

    TraceContext::new_span(parent: Option<&TraceContext>) -> TraceContext;
    TraceContext::with_tracestate(context: &TraceContext, text: &str) -> Result<TraceContext, Error>;
    TraceContext::trace_id(context: &TraceContext) -> u128;
    TraceContext::span_id(context: &TraceContext) -> u64;
    TraceContext::is_sampled(context: &TraceContext) -> bool;
    TraceContext::traceparent(context: &TraceContext) -> String;
    TraceContext::tracestate(context: &TraceContext) -> Option<&str>;
}

fn languages() -> (impl Iterator<Item = &'static str>, impl DoubleEndedIterator<Item = Language>) {
    (Language::extensions(), Language::interpreted())
}
