//! Makes a Python set fit for the embedded interpreter, which has its own bytecode and loads no native code.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::store::{Claim, Contents, FILES, Set};
use super::{Order, Packages};
use crate::{Error, ErrorKind, Json, Limits, Policy, Remedy, Request, Runtime};

/// Runs a request under WASI with a set that is not in the cache yet. The runtime lies above this layer.
pub(crate) trait Preparer: Send + Sync {
    fn run(
        &self,
        request: Request,
        set: Arc<Set>,
        stop: CancellationToken,
    ) -> BoxFuture<'_, Result<Option<Json>, Error>>;
}

/// Refuses a set that cannot do without its native code, as many can, and compiles any other.
pub(super) async fn prepare(
    packages: &Packages,
    order: &Order,
    claim: &Claim,
    contents: &Contents,
    stop: &CancellationToken,
) -> Result<(), Error> {
    let set = |writable| {
        claim.preview(order.rules, writable).map_err(|why| Error::internal(format!("cannot hold a lock: {why}")))
    };
    if !contents.native.is_empty() {
        // This does run the packages' code, so it is a call like any other: it can change nothing.
        let natives: Vec<_> = contents.native.values().flatten().collect();
        let failed =
            run(packages, order, set(false)?, json!({"import": contents.modules, "native": natives}), stop).await?;
        if let Some(module) = failed.parse::<Option<String>>()? {
            let owner = contents.native.iter().find(|(_, modules)| modules.contains(&module));
            let name = owner.map_or(&module, |(name, _)| name);
            let why = format!("{name} needs native code, which the WASI runtime cannot load");
            return Err(Error::new(ErrorKind::Dependency, why).with_remedies([Remedy::UseProcess]));
        }
    }
    run(packages, order, set(true)?, json!({"compile": claim.partial.join(FILES).to_string_lossy()}), stop)
        .await
        .map(drop)
}

async fn run(
    packages: &Packages,
    order: &Order,
    set: Set,
    input: serde_json::Value,
    stop: &CancellationToken,
) -> Result<Json, Error> {
    let mut policy = Policy::default().with_runtime(Runtime::Wasi);
    policy.limits =
        Limits { timeout: packages.launcher.settings.install_timeout, memory: 2 << 30, ..Limits::default() };
    let source = order.rules.wasi_preparer.map_or("", |file| file.text);
    let request = Request::new(order.wanted.language, source).input(Json::from_value(&input)?).policy(policy);
    match packages.preparer.run(request, Arc::new(set), stop.clone()).await {
        Ok(value) => value.ok_or_else(|| Error::internal("preparing packages gave no result")),
        Err(error) if matches!(error.kind, ErrorKind::Cancelled | ErrorKind::Unavailable) => Err(error),
        Err(error) => Err(Error::new(ErrorKind::Dependency, format!("the packages do not work under WASI: {error}"))
            .with_remedies([Remedy::UseProcess])),
    }
}
