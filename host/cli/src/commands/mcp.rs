//! `handler mcp`, and the settings that it shares with `/mcp` on the server.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use handler_host::session::Sessions;
use handler_host::workspace::ScriptLanguage;
use handler_host::{Error, ErrorKind, Host, Limits, Policy};
use handler_server::{Address, Catalog, McpAccess, Tools};
use tracing::level_filters::LevelFilter;

use super::exec::packages;
use super::serve::flags::CatalogFlags;
use super::session::settings::{own_sessions, sessions_builder};
use crate::exit::invalid;
use crate::flags::PolicyFlags;
use crate::print;
use crate::settings::{Settings, section};
use crate::signals::Signals;

section! {
    struct McpSettings {
        /// The most characters that a tool's result shows. The agent can read the rest with `read_output`. Default:
        /// 30000.
        max_text: Option<usize>,
        /// How long the `code_execution` tool may wait for a command, and `run_cell` for a cell. Default: 45s.
        max_wait: Option<Duration>,
        /// The SSH targets, from the `[ssh.NAME]` tables, on which the agent may start sessions. Nothing confines a
        /// session there. Default: none.
        ssh_targets: Option<Vec<String>>,
        /// Further `Host` headers that `/mcp` accepts. It always accepts loopback and the address that it listens on.
        allowed_hosts: Option<Vec<String>>,
        /// Further web origins that may use `/mcp`, such as `https://app.example.com:443`. Loopback is always allowed.
        allowed_origins: Option<Vec<String>>,
    }
}

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    catalog: CatalogFlags,
    /// Keep audit records, session transcripts and the list of artifacts in this folder [default:
    /// $XDG_DATA_HOME/handler]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Install a package for every script, handler and cell. It comes from PyPI, or from npm if you write it as npm:lodash
    /// (repeatable)
    #[arg(long = "with", value_name = "PACKAGE")]
    packages: Vec<String>,
    #[command(flatten)]
    policy: PolicyFlags,
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    let mut settings = Settings::load(&args.policy)?;
    args.catalog.apply(&mut settings);
    packages::add_to_base(&mut settings, &args.packages, ScriptLanguage::Python);
    // Such as that an audit record could not be completed.
    let _logs = super::serve::logging::start(Some(LevelFilter::WARN))?;
    let mut policy = settings.policy(Limits::default())?;
    policy.workspace = Some(workspace(&policy)?);
    let catalog = super::serve::catalog(&settings, &policy)?;
    let data = args.data.as_deref().or(settings.sections.exec.data.as_deref());
    let host = settings.host_builder_with_data(policy, data).build();
    super::block_on(async {
        let mut signals = Signals::catch()?;
        // Beside the calls, as a client waits only briefly for its handshake, and a cancel would restart the install.
        let installer = host.clone();
        tokio::spawn(async move {
            match packages::install_base(&installer, &args.packages, ScriptLanguage::Python).await {
                Err(error) if error.kind != ErrorKind::Cancelled => print::error(&error),
                _ => {}
            }
        });
        let sessions = own_sessions(sessions_builder(&settings, host.clone())?, &host, "mcp-sessions").build();
        let mut code = ExitCode::SUCCESS;
        let stop = async { code = signals.next().await.exit_code() };
        tools(&settings, &host, catalog, sessions)?.serve_stdio(stop).await?;
        Ok(code)
    })
}

fn workspace(policy: &Policy) -> Result<PathBuf, Error> {
    let unknown = |why| Error::new(ErrorKind::Unavailable, format!("cannot find the current folder: {why}"));
    match &policy.workspace {
        Some(folder) if folder.is_dir() => std::path::absolute(folder).map_err(unknown),
        Some(folder) => Err(invalid(format!("the workspace {} is not a folder", folder.display()))),
        None => match std::env::current_dir().map_err(unknown)? {
            // Desktop programs start their servers there, and nobody means that as a grant.
            here if here.parent().is_none() || std::env::home_dir().is_some_and(|home| home == here) => {
                Err(invalid(format!("the current folder, {}, is too wide to be the workspace unasked", here.display()))
                    .with_hint("name the workspace with --workspace"))
            }
            here => Ok(here),
        },
    }
}

/// The tools as the settings describe them. Scripts work in the host's workspace.
pub(super) fn tools(settings: &Settings, host: &Host, catalog: Catalog, sessions: Sessions) -> Result<Tools, Error> {
    let (own, mut policy) = (&settings.sections.mcp, host.policy().clone());
    policy.limits = settings.policy(Limits::for_builds())?.limits;
    let ssh_targets = own.ssh_targets.clone().unwrap_or_default();
    if let Some(name) = ssh_targets.iter().find(|name| !settings.sections.ssh.contains_key(*name)) {
        return Err(invalid(format!("mcp.ssh_targets names {name:?}, but the settings have no [ssh.{name}]")));
    }
    Ok(local_tools(settings, host, catalog, sessions, policy).with_ssh_targets(ssh_targets))
}

/// The tools with no SSH target, whose scripts get this policy.
pub(super) fn local_tools(
    settings: &Settings,
    host: &Host,
    catalog: Catalog,
    sessions: Sessions,
    policy: Policy,
) -> Tools {
    let (own, note) = (&settings.sections.mcp, packages::describe(settings, catalog.ceiling()));
    let on_cells = packages::describe_for_cells(settings, catalog.ceiling());
    let tools =
        Tools::new(host.clone(), catalog, sessions, policy).with_note_on_packages(note).with_note_on_cells(on_cells);
    let tools = own.max_text.into_iter().fold(tools, Tools::with_max_text);
    own.max_wait.into_iter().fold(tools, Tools::with_max_wait)
}

pub(super) fn access(settings: &Settings, listening: &Address) -> McpAccess {
    let own = settings.sections.mcp.clone();
    let mut hosts = own.allowed_hosts.unwrap_or_default();
    if let Address::Tcp(address) = listening {
        hosts.push(address.to_string());
    }
    McpAccess { hosts, origins: own.allowed_origins.unwrap_or_default() }
}
