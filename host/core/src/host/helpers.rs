//! Runs the host's own handlers, which parse what callers and their code have written.
//!
//! Each is a call like any other: confined, limited and killable. It is granted nothing, and runs none of a caller's
//! code, so one process may serve many calls.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde::de::DeserializeOwned;

use crate::runtime::job::Job;
use crate::{Error, ErrorKind, Host, Json, Language, Limits, Policy, Request, Runtime};

#[cfg(not(feature = "types"))]
pub(super) use self::absent::{TRANSPILER, TRANSPILER_VERSION, VALIDATOR};
#[cfg(feature = "types")]
pub(super) use handler_helpers::{TRANSPILER, TRANSPILER_VERSION, VALIDATOR};

#[cfg(not(feature = "types"))]
mod absent {
    pub(crate) const TRANSPILER: &str = "";
    pub(crate) const TRANSPILER_VERSION: &str = "";
    pub(crate) const VALIDATOR: &str = "";
}

/// The call that a helper works for.
#[derive(Clone)]
pub(super) struct Client {
    pub(super) host: Host,
    pub(super) policy: Arc<Policy>,
    may_use_wasi: bool,
    fault: Arc<OnceLock<Error>>,
}

impl Client {
    /// Waits for the engine that helpers need, which the call's time limit does not count.
    pub(super) async fn of(host: &Host, job: &mut Job) -> Result<Self, Error> {
        if job.policy.runtime == Runtime::Wasi {
            job.untimed(host.0.wasi.warm(Language::Node)).await??;
        }
        let may_use_wasi = job.request.ceiling.as_ref().is_none_or(|it| it.runtimes.contains(&Runtime::Wasi));
        Ok(Self { host: host.clone(), policy: job.policy.clone(), may_use_wasi, fault: job.fault.clone() })
    }

    pub(super) fn in_process(host: &Host, policy: &Policy) -> Self {
        let policy = Arc::new(Policy { runtime: Runtime::Process, ..policy.clone() });
        Self { host: host.clone(), policy, may_use_wasi: false, fault: Arc::default() }
    }

    /// Runs a helper in the call's own runtime, or under WASI on a machine that has no Node. `what` is its work, in
    /// words. Dropping the future kills it.
    pub(super) async fn run<T: DeserializeOwned>(
        &self,
        source: &'static str,
        what: &str,
        input: serde_json::Value,
    ) -> Result<T, Error> {
        if source.is_empty() {
            return Err(Error::not_built(format!("this build cannot {what}"), "types"));
        }
        let input = Json::from(input);
        let mut result = self.run_in(self.policy.runtime, source, &input).await;
        let lacks_node = result.as_ref().is_err_and(|error| error.kind == ErrorKind::Unavailable);
        if lacks_node && self.policy.runtime == Runtime::Process && self.may_use_wasi && cfg!(feature = "wasi") {
            result = self.run_in(Runtime::Wasi, source, &input).await;
        }
        result.and_then(|output| output.parse()).map_err(|error| {
            let message = format!("cannot {what}: {error}");
            match error.kind {
                // These are the machine's, and all others come from the text that it was given.
                ErrorKind::Unavailable | ErrorKind::Overloaded | ErrorKind::Internal => Error { message, ..error },
                _ => Error::invalid_request(message),
            }
        })
    }

    async fn run_in(&self, runtime: Runtime, source: &'static str, input: &Json) -> Result<Json, Error> {
        // Few of the call's own settings apply, so that helpers of different calls can share a process.
        let usual = Limits::default();
        let limits = Limits { memory: self.policy.limits.memory.max(usual.memory), ..usual };
        let (sandbox, require) = (self.policy.sandbox, self.policy.require.clone());
        let policy = Policy { runtime, sandbox, require, limits, ..Policy::default() };
        let request = Request::new(Language::Node, "").input(input.clone()).policy(policy).reuse("helper");
        let request = Request { source: Bytes::from_static(source.as_bytes()), ..request };
        let (shared, mut job) = (&self.host.0, self.host.job(request, false));
        let ending = match runtime {
            Runtime::Process => Box::pin(shared.process.run(&mut job, None)).await,
            Runtime::Wasi => Box::pin(shared.wasi.run(&mut job)).await,
        };
        ending.result?.ok_or_else(|| Error::internal("the helper gave no result"))
    }

    /// Makes this the call's error, if its wrapper goes on to fail. Gives the words for the wrapper.
    pub(super) fn fail(&self, error: Error) -> String {
        self.fault.get_or_init(|| error).message.clone()
    }
}
