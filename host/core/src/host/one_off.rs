//! One-line forms that need no [`Host`].

use serde::Serialize;
use serde_json::Value;

use crate::{EnvCheck, Error, Host, Json, Language, Request};

fn host() -> Host {
    Host::builder().spares(0).build()
}

/// Runs a handler once, confined and granted nothing.
///
/// A [`Value`] rounds integers past 64 bits, sorts keys and nests under 128 deep; [`Host::run`] has none of that.
pub async fn execute<I: Serialize + ?Sized>(language: &str, source: &str, input: &I) -> Result<Value, Error> {
    run_once(&host(), Request::new(language.parse()?, source).input(Json::from_value(input)?)).await
}

/// As [`execute`], blocking this thread. It needs no tokio runtime.
pub fn execute_blocking<I: Serialize + ?Sized>(language: &str, source: &str, input: &I) -> Result<Value, Error> {
    let (host, request) = (host(), Request::new(language.parse()?, source).input(Json::from_value(input)?));
    host.clone().block_on(async move { run_once(&host, request).await })?
}

async fn run_once(host: &Host, request: Request) -> Result<Value, Error> {
    let outcome = host.run(request).await;
    host.shutdown().await;
    outcome.into_result()?.parse()
}

/// Checks the prerequisites of [`execute`] in these languages. See [`Host::env_check`].
pub async fn env_check(languages: &[&str]) -> EnvCheck {
    let host = host();
    let report = host.env_check(languages).await;
    host.shutdown().await;
    report
}

/// The wrapper of a language as one file that runs on its own, with JSON on stdin and stdout and no sandbox.
pub fn standalone_wrapper(language: Language) -> Result<String, Error> {
    let description = language.description();
    let no_wrapper =
        || Error::invalid_request(format!("{} has no wrapper", description.noun)).with_hint("ask for python or node");
    Ok((description.interpreter.as_ref().ok_or_else(no_wrapper)?.standalone)())
}
