//! Reads the settings again for a running server.

use handler_host::{Error, ErrorKind, Host};
use handler_server::{Configuration, Token};
use tokio::signal::unix::{SignalKind, signal};

use super::{Args, accounts};
use crate::exit::invalid;
use crate::settings::Settings;
use crate::settings::section::Section;

/// The keys of `[serve]` that a reload applies.
const SERVE_APPLIED: [&str; 3] = ["handlers", "expose", "allow_reuse"];
/// The keys of `[mcp]` that it does not.
const MCP_FIXED: [&str; 2] = ["allowed_hosts", "allowed_origins"];

/// `first` are the settings that the server started with.
pub(super) fn load(args: &Args, first: &Settings, host: &Host, token: &Token) -> Result<Configuration, Error> {
    if let Some(path) = first.config().filter(|path| path.metadata().is_ok_and(|it| !it.is_file())) {
        return Err(invalid(format!("{} cannot be read again, as it is not a regular file", path.display())));
    }
    let settings = args.settings()?;
    let (operator, tenants) = accounts::load(&settings, host, token)?;
    let refusal = settings.check_execution().err().map(|error| error.message);
    Ok(Configuration { operator, tenants, refusal, needs_restart: needs_restart(first, &settings) })
}

fn needs_restart(first: &Settings, now: &Settings) -> Vec<String> {
    let (old, new) = (&first.sections, &now.sections);
    let host = first.host.changed_keys(&now.host).into_iter().filter(|key| *key != "allow_exec");
    let serve = old.serve.changed_keys(&new.serve).into_iter().filter(|key| !SERVE_APPLIED.contains(key));
    let mcp = old.mcp.changed_keys(&new.mcp).into_iter().filter(|key| MCP_FIXED.contains(key));
    let tables = serve.map(|key| format!("serve.{key}")).chain(mcp.map(|key| format!("mcp.{key}")));
    host.map(str::to_owned).chain(tables).collect()
}

/// Catches SIGUSR1 from now on, which would otherwise end the process.
pub(super) fn catch_signal() -> Result<tokio::signal::unix::Signal, Error> {
    signal(SignalKind::user_defined1())
        .map_err(|why| Error::new(ErrorKind::Internal, format!("cannot catch signals: {why}")))
}
