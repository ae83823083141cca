//! A request as JSON, from a caller who is not the operator.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer};

use crate::json::decode_text;
use crate::policy::ceiling::{self, PackageAccess};
use crate::{Ceiling, Error, Grants, Json, Language, Policy, Remedy, Request, Runtime, Secret, Style, TraceContext};

/// Masking takes far more memory than the values do.
const MAX_SECRET_BYTES: usize = 64 << 10;

/// The body of `POST /v1/run` and of `handler run --request`: `{language, source}` or `{handler}`, and options.
#[derive(Default, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
#[non_exhaustive]
pub struct RequestBody {
    /// `python`, `node`, `typescript`, `shell` or `wasm`, or an alias.
    pub language: Option<String>,
    /// The handler's source; base64 for `wasm`.
    pub source: Option<String>,
    /// The name of a handler that the operator provides, in place of `language` and `source`.
    pub handler: Option<String>,
    /// Any JSON value; `{}` if left out.
    #[serde(default, deserialize_with = "present")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<Value>))]
    pub input: Option<Json>,
    /// The call's id, with which it can be cancelled.
    pub id: Option<String>,
    /// The caller's own tags, for logs, traces and history: up to 32, with keys of up to 64 bytes and values of up to 256.
    pub labels: Option<BTreeMap<String, String>>,
    /// The W3C trace that the call is part of. It wins over the header of this name.
    pub traceparent: Option<String>,
    /// The W3C `tracestate` that goes with `traceparent`.
    pub tracestate: Option<String>,
    /// Where to run.
    pub runtime: Option<Runtime>,
    /// The time limit, cut to the operator's cap.
    pub timeout_ms: Option<u64>,
    /// How long the call has between `SIGTERM` and the kill, after a cancel or a timeout, cut to the operator's cap.
    pub grace_ms: Option<u64>,
    /// The limit on the processor time of the call's threads and processes together, cut to the operator's own.
    pub cpu_ms: Option<u64>,
    /// The calling convention.
    pub style: Option<Style>,
    /// The function to call.
    pub entry: Option<String>,
    /// Whether the input is checked against the handler's schema, and built into its annotated type.
    pub typed: Option<bool>,
    /// Files that lie beside the handler, such as its modules and its manifest: their text, by relative path.
    pub modules: Option<BTreeMap<String, String>>,
    /// Whether packages may run their build and install scripts, in a sandbox, where the operator allows that.
    pub build: Option<bool>,
    /// The memory limit, cut to the operator's cap.
    pub memory_bytes: Option<u64>,
    /// Whether any result but an object is `invalid_output`.
    pub require_object: Option<bool>,
    /// `"null"` turns NaN and infinity in the result into `null`; the default is `"error"`.
    pub nan: Option<String>,
    /// Packages besides those that the source declares, such as `pandas>=2` or `lodash@4`.
    pub packages: Option<Vec<String>>,
    /// Grants in place of the operator's, and within them.
    pub grants: Option<Grants>,
    /// A folder that is writable and the working directory, on top of the grants. It lies within what may be granted.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub workspace: Option<PathBuf>,
    /// Environment variables, by name.
    pub env: Option<BTreeMap<String, String>>,
    /// Environment variables whose values are masked in logs and errors.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<BTreeMap<String, String>>))]
    pub secrets: Option<BTreeMap<String, Secret>>,
    /// Files for the scratch folder: base64 contents, by name.
    pub files: Option<BTreeMap<String, String>>,
    /// Whether the outcome holds the contents of the files that the call made. The default is true.
    pub return_files: Option<bool>,
    /// A key under which calls with the same source and policy may share a process.
    pub reuse: Option<String>,
    /// The names of the host functions that the caller will answer. Only a connection to `/v1/connect` can.
    pub functions: Option<Vec<String>>,
}

/// Keeps an input of `null` apart from no input.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(deserializer).map(Some)
}

impl RequestBody {
    /// Parses a body. The error is `invalid_request`, and names the field or the position.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self, Error> {
        let text = decode_text(bytes.into()).map_err(|why| Error::invalid_request(format!("the request is {why}")))?;
        // Serde would also take the fields by position, from an array.
        if !text.trim_start().starts_with('{') {
            return Err(Error::invalid_request("the request is not a JSON object"));
        }
        let invalid = |why: &dyn std::fmt::Display| Error::invalid_request(format!("the request is not valid: {why}"));
        let mut reader = serde_json::Deserializer::from_str(&text);
        let body = serde_path_to_error::deserialize(&mut reader).map_err(|why| invalid(&why))?;
        reader.end().map(|()| body).map_err(|why| invalid(&why))
    }

    /// The request, under `policy` as changed by the body within `ceiling`.
    ///
    /// `named` is the handler that [`Self::handler`] stands for, which the caller of this function looks up.
    pub fn into_request(
        mut self,
        named: Option<Request>,
        policy: &Policy,
        ceiling: &Ceiling,
    ) -> Result<Request, Error> {
        if self.functions.as_ref().is_some_and(|names| !names.is_empty()) {
            return Err(Error::invalid_request("a request that is sent this way cannot answer `functions`")
                .with_hint("use one of the clients, or the connection protocol at /v1/connect"));
        }
        let packages = self.packages.take().unwrap_or_default();
        let modules = self.modules.take().unwrap_or_default();
        let access = match named {
            Some(_) if packages.is_empty() && modules.is_empty() => match ceiling.allow_install {
                true => PackageAccess::Install,
                false => PackageAccess::Cached,
            },
            _ => ceiling.check_inline().map(|()| ceiling.package_access())?,
        };
        let mut request = packages.into_iter().fold(self.take_handler(named)?, Request::package);
        request.package_access = access;
        request.labels.extend(self.labels.take().unwrap_or_default());
        // Here too, as a server logs the labels of a call that the host refuses.
        super::labels::check(&request.labels)?;
        request.trace = self.trace_context()?.or(request.trace);
        for (path, text) in modules {
            request = request.module(path, text);
        }
        if self.build == Some(true) && !ceiling.allow_build && !policy.build {
            return Err(Error::denied("this host does not build packages")
                .with_remedies([Remedy::Set { key: "grantable.build", to: "true" }]));
        }
        let mut policy = policy.clone();
        if let Some(runtime) = self.runtime {
            policy.runtime = runtime;
        }
        ceiling.check_runtime(request.runtime(&policy))?;
        if self.timeout_ms == Some(0) || self.memory_bytes == Some(0) {
            return Err(Error::invalid_request("timeout_ms and memory_bytes must be above 0"));
        }
        ceiling.cut_limits(&mut policy.limits, self.timeout_ms.map(Duration::from_millis), self.memory_bytes);
        if self.cpu_ms == Some(0) {
            return Err(Error::invalid_request("cpu_ms must be above 0"));
        }
        policy.limits.cpu_time = self.cpu_ms.map(Duration::from_millis).into_iter().chain(policy.limits.cpu_time).min();
        if let Some(grace) = self.grace_ms {
            policy.limits.grace = Duration::from_millis(grace).min(ceiling.max_grace.max(policy.limits.grace));
        }
        if self.grants.is_some() || self.workspace.is_some() {
            let roots = ceiling.roots(&policy);
            if let Some(grants) = self.grants {
                policy.grants = ceiling.admit_grants(grants, &policy)?;
            }
            if let Some(folder) = self.workspace {
                ceiling::admit_workspace(folder, &roots, &mut policy)?;
            }
            request.grantable = Some(Arc::new(roots));
        }
        for (name, value) in self.env.unwrap_or_default() {
            policy.secrets.remove(&name);
            policy.env.insert(name, value);
        }
        let secrets = self.secrets.unwrap_or_default();
        if secrets.values().map(|secret| secret.expose().len()).sum::<usize>() > MAX_SECRET_BYTES {
            return Err(Error::invalid_request("the values of `secrets` are longer than 64 KiB in all"));
        }
        policy.secrets.extend(secrets);
        if self.reuse.is_some() && !ceiling.allow_reuse {
            return Err(Error::denied("this host does not reuse processes")
                .with_remedies([Remedy::Set { key: "serve.allow_reuse", to: "true" }]));
        }
        for (name, encoded) in self.files.unwrap_or_default() {
            let contents = decode_base64(&encoded, &format!("the file {name:?}"))?;
            request = request.file_contents(name, contents);
        }
        request.nan_null = match self.nan.as_deref() {
            None | Some("error") => false,
            Some("null") => true,
            Some(other) => return Err(Error::invalid_request(format!(r#"nan is "null" or "error", not {other:?}"#))),
        };
        request.style = self.style.or(request.style);
        request.entry = self.entry.or(request.entry);
        request.typed = self.typed.or(request.typed);
        request.build = self.build.or(request.build);
        request.input = self.input;
        request.id = self.id;
        request.reuse = self.reuse;
        request.require_object = self.require_object.unwrap_or(false);
        let request = request.return_files(self.return_files.unwrap_or(true)).policy(policy);
        Ok(Request { ceiling: Some(Arc::new(ceiling.clone())), ..request })
    }

    fn trace_context(&self) -> Result<Option<TraceContext>, Error> {
        match (&self.traceparent, self.tracestate.as_deref()) {
            (Some(parent), state) => parent.parse::<TraceContext>()?.with_tracestate(state.unwrap_or("")).map(Some),
            (None, Some(_)) => Err(Error::invalid_request("a request that has `tracestate` needs `traceparent`")),
            (None, None) => Ok(None),
        }
    }

    fn take_handler(&mut self, named: Option<Request>) -> Result<Request, Error> {
        match (self.handler.take(), self.language.take(), self.source.take()) {
            (Some(name), None, None) => {
                named.ok_or_else(|| Error::invalid_request(format!("there is no handler named {name:?}")))
            }
            (None, Some(language), Some(source)) => match language.parse()? {
                Language::Wasm => Ok(Request::new(Language::Wasm, decode_base64(&source, "the source of a plugin")?)),
                language => Ok(Request::new(language, source)),
            },
            _ => Err(Error::invalid_request("a request has either `language` and `source`, or `handler`")),
        }
    }
}

/// Decodes base64, which tools often wrap in lines.
fn decode_base64(text: &str, what: &str) -> Result<Vec<u8>, Error> {
    let decoded = BASE64_STANDARD.decode(text).or_else(|_| BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")));
    decoded.map_err(|why| Error::invalid_request(format!("{what} is not base64: {why}")))
}
