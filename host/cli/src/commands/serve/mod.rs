//! `handler serve`.

mod accounts;
pub(super) mod daemon;
pub(crate) mod e2b;
pub(super) mod flags;
pub(super) mod init;
pub(super) mod logging;
mod private;
mod reload;
pub(crate) mod settings;
pub(crate) mod tenants;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use handler_host::{Ceiling, Error, ErrorKind, Host, Language, Limits, Policy};
use handler_server::{Address, Catalog, Listener, Runs, Server, StateFile, Token};

use self::flags::CatalogFlags;
use self::settings::ServeSettings;
use crate::flags::PolicyFlags;
use crate::settings::section::Setting;
use crate::settings::{Settings, flag};
use crate::signals::Signals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Listen on this address, written as HOST:PORT or unix:PATH [default: 127.0.0.1:8194]
    #[arg(long, value_name = "ADDR", value_parser = flag::<Address>)]
    listen: Option<Address>,
    /// Serve only the program that started this command, over the Unix socket that is stdin, and end with it. The
    /// clients use this
    #[arg(long, conflicts_with = "listen")]
    private: bool,
    #[command(flatten)]
    catalog: CatalogFlags,
    /// Keep the server's address, token and records in this folder [default: $XDG_DATA_HOME/handler]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Let requests that have the same reuse key share a process. This is quicker, but state carries over between them
    #[arg(long)]
    allow_reuse: bool,
    #[command(flatten)]
    policy: PolicyFlags,
}

impl Args {
    /// Reads the settings, and lays these flags over them.
    fn settings(&self) -> Result<Settings, Error> {
        let mut settings = Settings::load(&self.policy)?;
        settings.sections.serve.overlay(ServeSettings {
            listen: self.listen.clone(),
            data: self.data.clone(),
            allow_reuse: self.allow_reuse.then_some(true),
            ..ServeSettings::default()
        });
        self.catalog.clone().apply(&mut settings);
        Ok(settings)
    }
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    if rustix::process::getpid().is_init() && !args.private {
        return super::block_on(init::supervise(true));
    }
    let settings = args.settings()?;
    if args.private {
        return private::main(settings, args.data.is_some());
    }
    daemon::run(&settings, serve(args, &settings))
}

async fn serve(args: Args, settings: &Settings) -> Result<(), Error> {
    let own = &settings.sections.serve;
    let (mut signals, mut reloads) = (Signals::catch()?, reload::catch_signal()?);
    let policy = settings.policy(Limits::default())?;
    let (options, given) = (own.options(&policy), Token::from_env()?);
    let host = daemon::host(settings, policy, []);

    let listener = Listener::bind(&own.listen.clone().unwrap_or_default()).await?;
    let (state, token) = claim(host.places().data.as_deref(), listener.address(), given)?;
    let (operator, tenants) = accounts::load(settings, &host, &token)?;
    let runs = Runs::open(host.places().data.as_deref(), own.history());
    let state_file = state.as_ref().map(|state| tracing::field::display(state.path().display()));
    tracing::info!(address = %listener.address(), state_file, version = env!("CARGO_PKG_VERSION"), "listening");

    tokio::spawn(probe(host.clone()));
    let (access, first) = (super::mcp::access(settings, listener.address()), settings.clone());
    let server = Server::new(operator, tenants, options, access, runs)
        .with_reload(move || reload::load(&args, &first, &host, &token));
    let start_reload = server.reloader();
    tokio::spawn(async move {
        while reloads.recv().await.is_some() {
            start_reload();
        }
    });
    server.run(listener, async || _ = signals.next().await).await;
    Ok(())
}

/// A catalog with no handlers yet, which knows their profiles.
fn with_profiles(settings: &Settings, policy: Policy, mut ceiling: Ceiling) -> Result<Catalog, Error> {
    ceiling.allow_reuse = settings.sections.serve.allow_reuse.unwrap_or(false);
    let mut catalog = Catalog::new(policy.clone(), ceiling);
    for (name, handler) in &settings.sections.handlers {
        if let Some(profile) = &handler.profile {
            let own = settings.with_profile(policy.clone(), profile);
            catalog = catalog
                .with_profile(name, own.map_err(|error| settings.locate(&["handlers", name, "profile"], error))?);
        }
    }
    Ok(catalog)
}

/// The named handlers and their profiles, and the bounds on a request.
pub(super) fn catalog(settings: &Settings, policy: &Policy) -> Result<Catalog, Error> {
    let catalog = with_profiles(settings, policy.clone(), settings.ceiling())?;
    let Some(folder) = &settings.sections.serve.handlers else { return Ok(catalog) };
    let real = folder.canonicalize().unwrap_or_else(|_| folder.clone());
    // A grant beneath the folder may cover a handler that is a folder.
    let overlaps = |grant: PathBuf| real.starts_with(&grant) || (grant.starts_with(&real) && has_handler(&grant));
    if let Some(grant) = accounts::writable(&catalog).find(|grant| grant.canonicalize().is_ok_and(&overlaps)) {
        tracing::warn!(grant = %grant.display(), "a write grant covers the handlers' folder, so a call can rewrite them");
    }
    catalog.with_folder(folder, settings.sections.serve.expose.as_deref().unwrap_or_default())
}

fn has_handler(folder: &Path) -> bool {
    Language::extensions().any(|extension| folder.join("handler").with_extension(extension).exists())
}

/// Records the address in the data folder. With a token from the operator, the server can do without that.
fn claim(data: Option<&Path>, address: &Address, given: Option<Token>) -> Result<(Option<StateFile>, Token), Error> {
    let data = data.ok_or_else(|| Error::new(ErrorKind::Unavailable, "there is no data folder, as HOME is not set"));
    match (data.and_then(|data| StateFile::claim(data, address, given.as_ref())), given) {
        (Ok((state, token)), _) => Ok((Some(state), token)),
        (Err(error), Some(token)) => {
            tracing::warn!(cause = error.message, "other handler commands will not find this server");
            Ok((None, token))
        }
        (Err(error), None) if error.hint.is_some() => Err(error),
        (Err(error), None) => Err(error.with_hint("set HANDLER_TOKEN, or give this server a folder with --data")),
    }
}

/// Says what is missing, and starts the warm processes. The server answers meanwhile.
async fn probe(host: Host) {
    let mut report = host.env_check(&[]).await;
    report.word_hints(crate::hints::for_person);
    for check in report.checks.iter().filter(|check| !check.ok) {
        tracing::warn!(check = check.name, detail = check.detail, hint = check.hint, "a prerequisite is missing");
    }
    for language in Language::interpreted() {
        match host.warm(language, host.policy().runtime).await {
            Err(error) if report.ok || error.kind != ErrorKind::Unavailable => {
                tracing::warn!(%language, cause = error.message, "cannot warm up")
            }
            _ => {}
        }
    }
    let protections: Vec<_> = report.protections.iter().map(|protection| protection.as_str()).collect();
    tracing::info!(ok = report.ok, protections = protections.join(","), "probed");
}
