//! Turns the settings into the operator's account and the tenants', and refuses settings that would leak a token.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use handler_host::session::SessionsBuilder;
use handler_host::{Error, Host, Limits, SandboxMode};
use handler_server::{Account, Catalog, Token};

use super::tenants::Table;
use super::{daemon, e2b};
use crate::commands::mcp;
use crate::commands::session::settings::{local_sessions, sessions_builder};
use crate::exit::invalid;
use crate::settings::Settings;

/// A short token could turn up in any value by chance.
const DISTINCTIVE: usize = 16;

/// The operator's account, and the tenants'. It blocks, and changes nothing.
pub(super) fn load(settings: &Settings, host: &Host, token: &Token) -> Result<(Account, Vec<Account>), Error> {
    let policy = settings.policy(Limits::default())?;
    let (host, catalog) = (host.with_policy(policy.clone()), super::catalog(settings, &policy)?);
    daemon::warn_of_idle_profiles(settings, &catalog)?;
    let (listed, for_sessions) = (&settings.sections.e2b.templates, settings.policy(Limits::for_builds())?);
    let catalog = e2b::with_templates(settings, catalog, &for_sessions, listed, &["e2b", "templates"])?;
    let tables = Vec::from_iter(settings.sections.tenants.iter().map(|(name, own)| Table { settings, name, own }));
    let (mut tenants, mut catalogs, mut tokens) = (Vec::new(), Vec::new(), HashMap::new());
    for table in &tables {
        let own = table.token()?;
        let other = tokens.insert(e2b::bare(&own).to_owned(), table.name);
        if let Some(other) = other.or((e2b::bare(&own) == e2b::bare(token)).then_some("the operator")) {
            return Err(table.blame(None, invalid(format!("its token is also that of {other}"))));
        }
        let own_catalog = tenants_catalog(*table, &catalog)?;
        tenants.push(tenants_account(*table, own, &host, own_catalog.clone())?);
        catalogs.push(own_catalog);
    }
    for catalog in catalogs.iter().chain([&catalog]) {
        // A handler that had a token could run calls as its owner.
        daemon::refuse_to_pass_on("the server's token", |value| holds(value, e2b::bare(token)), catalog)?;
        daemon::refuse_to_pass_on("a tenant's token", |value| tokens.keys().any(|it| holds(value, it)), catalog)?;
    }
    refuse_readable_tokens(&tables, catalogs.iter().chain([&catalog]))?;
    warn_of_sharing(&tables, &catalogs);
    let sessions = sessions_builder(settings, host.clone())?;
    Ok((operator(settings, token.clone(), &host, catalog, sessions)?, tenants))
}

pub(super) fn operator(
    settings: &Settings,
    token: Token,
    host: &Host,
    catalog: Catalog,
    sessions: SessionsBuilder,
) -> Result<Account, Error> {
    Ok(e2b::limit(settings, Account::new(token, mcp::tools(settings, host, catalog, sessions.build())?)))
}

fn tenants_catalog(table: Table, operators: &Catalog) -> Result<Catalog, Error> {
    let catalog = super::with_profiles(table.settings, table.policy(Limits::default())?, table.ceiling())?;
    let (policy, keys) = (table.policy(Limits::for_builds())?, ["tenants", table.name, "templates"]);
    let catalog = e2b::with_templates(table.settings, catalog, &policy, &table.own.templates, &keys)?;
    Ok(catalog.with_handlers_of(operators, table.offered()))
}

/// A tenant gets no SSH target, as the keys are the operator's.
fn tenants_account(table: Table, token: Token, host: &Host, catalog: Catalog) -> Result<Account, Error> {
    let host = host.for_tenant(table.tenant()?).with_policy(catalog.policy(None).clone());
    let policy = table.policy(Limits::for_builds())?;
    let sessions = local_sessions(table.settings, host.clone(), policy.clone(), catalog.ceiling().clone()).build();
    let tools = mcp::local_tools(table.settings, &host, catalog, sessions, policy);
    Ok(e2b::limit(table.settings, Account::new(token, tools)))
}

fn holds(value: &str, token: &str) -> bool {
    value.trim().trim_start_matches(e2b::KEY_PREFIX) == token || (token.len() >= DISTINCTIVE && value.contains(token))
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

/// The folders that a caller's calls may write to or ask to.
pub(super) fn writable(catalog: &Catalog) -> impl Iterator<Item = &PathBuf> {
    let granted = catalog.policies().flat_map(|policy| policy.grants.write.iter().chain(&policy.workspace));
    granted.chain(&catalog.ceiling().grantable.write)
}

fn refuse_readable_tokens<'a>(tables: &[Table], catalogs: impl Iterator<Item = &'a Catalog>) -> Result<(), Error> {
    let mut roots = Vec::from_iter(catalogs.flat_map(|catalog| {
        let readable = catalog.policies().flat_map(|policy| &policy.grants.read);
        readable.chain(&catalog.ceiling().grantable.read).chain(writable(catalog)).map(PathBuf::as_path)
    }));
    // Every call may read the system's programs, and a handler that is a folder may read that.
    roots.extend(tables.first().and_then(|table| table.settings.sections.serve.handlers.as_deref()));
    roots.push(Path::new("/usr"));
    roots.sort();
    roots.dedup();
    let roots = Vec::from_iter(roots.into_iter().map(real));
    for table in tables {
        let Some(file) = table.own.token_file.as_deref().map(real) else { continue };
        if let Some(root) = roots.iter().find(|root| file.starts_with(root)) {
            let error = invalid(format!("calls could read this file, as it lies in {}", root.display()));
            return Err(
                table.blame(Some("token_file"), error.with_hint("keep tokens in a folder that is never granted"))
            );
        }
    }
    Ok(())
}

/// The operator may mean it, so it is no error.
fn warn_of_sharing(tables: &[Table], catalogs: &[Catalog]) {
    if catalogs.iter().flat_map(Catalog::policies).any(|policy| policy.sandbox == SandboxMode::Off) {
        tracing::warn!("the sandbox is off for a tenant, whose calls can then read every token");
    }
    let owned = tables.iter().zip(catalogs);
    let mut folders = Vec::from_iter(owned.flat_map(|(table, it)| writable(it).map(|path| (real(path), table.name))));
    folders.sort();
    let overlap = |pair: &&[(PathBuf, &str)]| pair[1].0.starts_with(&pair[0].0) && pair[0].1 != pair[1].1;
    if let Some([(_, tenant), (folder, other)]) = folders.windows(2).find(overlap) {
        tracing::warn!(tenant, other, folder = %folder.display(), "two tenants can write to the same folder");
    }
}
