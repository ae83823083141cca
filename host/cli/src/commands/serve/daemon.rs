//! What `handler serve` and `handler worker` both do to run for a long time.

use std::path::PathBuf;
use std::process::ExitCode;

use handler_host::{Error, Host, HostBuilder, Policy};
use handler_server::{Catalog, SpanExport};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::logging;
use crate::exit::invalid;
use crate::settings::Settings;

/// Does the work with the JSON log, the export of spans, and a thread for each core.
pub(crate) fn run(settings: &Settings, work: impl Future<Output = Result<(), Error>>) -> Result<ExitCode, Error> {
    let _logs = logging::start(settings.sections.serve.log_level)?;
    allow_many_descriptors();
    let traced = async {
        let export = SpanExport::from_env();
        let result = work.await;
        if let Some(export) = export {
            export.finish().await;
        }
        result
    };
    crate::runtime::block_on_every_core(traced).map(|()| ExitCode::SUCCESS)
}

/// The usual limit of 1,024 descriptors would run out before the queue is full.
fn allow_many_descriptors() {
    const WANTED: u64 = 65_536;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.current.map(|current| current.max(limit.maximum.map_or(WANTED, |most| most.min(WANTED))));
    if let Err(why) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!(%why, "cannot raise the limit on open files");
    }
}

/// A host that logs its slow steps, and whose calls can reach neither the server's data nor these paths.
pub(crate) fn host(settings: &Settings, policy: Policy, private: impl IntoIterator<Item = PathBuf>) -> Host {
    let mut places = settings.places();
    // The usual folder stays private, as another server's token may be there.
    let private = private.into_iter().chain(places.data.clone());
    places.data = settings.sections.serve.data_folder(&places);
    let builder = private.fold(settings.host_builder(policy), HostBuilder::private_path).places(places);
    builder.on_progress(|step| tracing::info!(step = step.message, done = step.done, "preparing")).build()
}

/// A misspelt name would leave the real handler under the common policy, which may be the wider one.
pub(crate) fn warn_of_idle_profiles(settings: &Settings, catalog: &Catalog) -> Result<(), Error> {
    let found = catalog.list()?;
    let named = settings.sections.handlers.keys().chain(settings.sections.serve.expose.iter().flatten());
    for name in named.filter(|name| found.iter().all(|(stem, _)| stem != *name)) {
        tracing::warn!(handler = name, "the settings name a handler that is not there");
    }
    Ok(())
}

/// Fails if any call would get a variable that `holds` our own credential.
pub(crate) fn refuse_to_pass_on(
    credential: &str,
    holds: impl Fn(&str) -> bool,
    catalog: &Catalog,
) -> Result<(), Error> {
    let refusal = |name: &str| invalid(format!("the variable {name} would give handlers {credential}"));
    let mut named = catalog.policies().flat_map(|policy| policy.variables());
    if let Some((name, _)) = named.find(|(_, value)| holds(value)) {
        return Err(refusal(name).with_hint("leave it out of --env and --secret"));
    }
    // Clients keep it under other names, such as AWS_SECRET_ACCESS_KEY.
    let inherits = catalog.policies().any(|policy| policy.inherit_env);
    let mut inherited = std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"HANDLER_"));
    match inherited.find(|(_, value)| inherits && holds(&value.to_string_lossy())) {
        Some((name, _)) => {
            Err(refusal(&name.to_string_lossy()).with_hint("unset it for this command, or do without --inherit-env"))
        }
        None => Ok(()),
    }
}
