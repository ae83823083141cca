//! Makes a Python set fit for the embedded interpreter, which has its own bytecode and loads no native code.

use std::sync::Arc;

use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::store::{Claim, Contents, FILES, Set};
use crate::{Error, ErrorKind, Host, Json, Language, Limits, Policy, Request, Runtime};

/// The version of the embedded interpreter.
pub(super) const PYTHON: &str = "3.14";
pub(super) const USE_PROCESS: &str = "use --runtime process";

/// Refuses a set that cannot do without its native code, as many can, and compiles any other.
pub(super) async fn prepare(
    host: &Host,
    claim: &Claim,
    contents: &Contents,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let set = |writable| {
        claim.preview(Language::Python, writable).map_err(|why| Error::internal(format!("cannot hold a lock: {why}")))
    };
    if !contents.native.is_empty() {
        // This does run the packages' code, so it is a call like any other: it can change nothing.
        let natives: Vec<_> = contents.native.values().flatten().collect();
        let failed = run(host, set(false)?, json!({"import": contents.modules, "native": natives}), stop).await?;
        if let Some(module) = failed.parse::<Option<String>>()? {
            let owner = contents.native.iter().find(|(_, modules)| modules.contains(&module));
            let name = owner.map_or(&module, |(name, _)| name);
            let why = format!("{name} needs native code, which the WASI runtime cannot load");
            return Err(Error::new(ErrorKind::Dependency, why).with_hint(USE_PROCESS));
        }
    }
    run(host, set(true)?, json!({"compile": claim.partial.join(FILES).to_string_lossy()}), stop).await.map(drop)
}

async fn run(host: &Host, set: Set, input: serde_json::Value, stop: &CancellationToken) -> Result<Json, Error> {
    let mut policy = Policy::default().with_runtime(Runtime::Wasi);
    policy.limits = Limits { timeout: host.0.settings.install_timeout, memory: 2 << 30, ..Limits::default() };
    let request = Request::new(Language::Python, handler_wrappers::WASI_PYTHON_INSTALLER.text);
    let mut job = host.job(request.input(Json::from_value(&input)?).policy(policy), false);
    (job.cancel, job.packages) = (stop.clone(), Some(Arc::new(set)));
    match Box::pin(host.0.wasi.run(&mut job)).await.result {
        Ok(value) => value.ok_or_else(|| Error::internal("preparing packages gave no result")),
        Err(error) if matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Unavailable) => Err(error),
        Err(error) => Err(Error::new(ErrorKind::Dependency, format!("the packages do not work under WASI: {error}"))
            .with_hint(USE_PROCESS)),
    }
}
