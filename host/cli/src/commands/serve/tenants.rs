//! The `[tenants.NAME]` tables, and what each makes of the settings.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use handler_host::{Ceiling, Error, Limits, Policy, Tenant};
use handler_server::{Offered, Token};

use crate::exit::invalid;
use crate::settings::section::Section;
use crate::settings::{Grantable, HostSettings, Pause, Settings, Value, section};

section! {
    struct TenantSettings {
        /// The name of the environment variable that holds its token. Set this or `token_file`.
        token_env: Option<String>,
        /// The file that holds its token. Unlike a variable, this can change while the server runs.
        token_file: Option<PathBuf>,
        /// The profile whose grants, variables, secrets and limits apply to its work, on top of the server's.
        profile: Option<String>,
        /// What it may do, of `inline` (send its own code), `handlers`, `scripts` and `sessions`. Default: `inline` and
        /// `handlers`.
        may: Option<Vec<Permission>>,
        /// The named handlers that it may run. Default: all that have no profile of their own.
        handlers: Option<Vec<String>>,
        /// The profiles that it may name as E2B templates. Each is applied on top of its own profile. Default: none.
        templates: Option<Vec<String>>,
        /// How many of the server's slots it may hold at once. Default: all of them.
        concurrency: Option<NonZeroUsize>,
        /// How many of its calls may wait for a slot. Default: the server's `queue`.
        queue: Option<usize>,
        /// What its requests may ask for. This takes the place of `[grantable]`, of which a tenant gets nothing.
        grantable: Grantable,
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Permission {
    Inline,
    Handlers,
    Scripts,
    Sessions,
}

impl Value for Permission {
    fn kind() -> String {
        "name".into()
    }

    fn parse(text: &str, _: &Path) -> Result<Self, String> {
        match text {
            "inline" => Ok(Self::Inline),
            "handlers" => Ok(Self::Handlers),
            "scripts" => Ok(Self::Scripts),
            "sessions" => Ok(Self::Sessions),
            _ => Err(format!("expected inline, handlers, scripts or sessions, not {text:?}")),
        }
    }
}

/// One tenant's table, within the whole settings.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub(super) settings: &'a Settings,
    pub(super) name: &'a str,
    pub(super) own: &'a TenantSettings,
}

impl Table<'_> {
    /// Gives an error the place of one of its keys, or of the whole table.
    pub(super) fn blame(self, key: Option<&str>, error: Error) -> Error {
        self.settings.locate(&Vec::from_iter(["tenants", self.name].into_iter().chain(key)), error)
    }

    fn may(self, permission: Permission) -> bool {
        self.own.may.as_deref().unwrap_or(&[Permission::Inline, Permission::Handlers]).contains(&permission)
    }

    pub(super) fn tenant(self) -> Result<Tenant, Error> {
        let tenant = Tenant::new(self.name).map_err(|error| self.blame(None, error))?;
        let tenant = self.own.concurrency.map(NonZeroUsize::get).into_iter().fold(tenant, Tenant::concurrency);
        Ok(self.own.queue.into_iter().fold(tenant, Tenant::queue))
    }

    pub(super) fn token(self) -> Result<Token, Error> {
        let (key, text) = match (&self.own.token_env, &self.own.token_file) {
            (Some(name), None) => ("token_env", std::env::var(name).map_err(|_| format!("{name} is not set"))),
            (None, Some(path)) => {
                ("token_file", read(path).map_err(|why| format!("cannot read {}: {why}", path.display())))
            }
            _ => return Err(self.blame(None, invalid("a tenant has exactly one of token_env and token_file"))),
        };
        let token = text.map_err(invalid).and_then(|text| Token::new(&text));
        token.map_err(|error| self.blame(Some(key), error.with_hint("`openssl rand -hex 32` makes a token")))
    }

    /// The server's workspace is left out, as every tenant's files would meet there.
    pub(super) fn policy(self, defaults: Limits) -> Result<Policy, Error> {
        let mut policy = self.settings.policy(defaults)?;
        policy.workspace = None;
        let Some(name) = &self.own.profile else { return Ok(policy) };
        let profile = self.settings.sections.profiles.get(name);
        if let Some(key) = profile.and_then(|(_, host)| host.changed_keys(&HostSettings::default()).pop()) {
            let error = invalid(format!("the profile {name:?} sets {key}, which applies only to a whole server"));
            let hint = "a tenant's own table has concurrency and queue, and `may = []` there suspends it";
            return Err(self.blame(Some("profile"), error.with_hint(hint)));
        }
        self.settings.with_profile(policy, name).map_err(|error| self.blame(Some("profile"), error))
    }

    pub(super) fn ceiling(self) -> Ceiling {
        let (mut own, servers) = (self.own.grantable.clone(), self.settings.ceiling());
        // Each of these would otherwise default to more than the operator may allow anybody.
        own.runtimes.get_or_insert(servers.runtimes);
        own.max_grace.get_or_insert(Pause(servers.max_grace));
        own.max_timeout.get_or_insert(Duration::ZERO);
        let mut ceiling = self.settings.ceiling_of(own);
        ceiling.allow_inline = self.may(Permission::Inline);
        ceiling.allow_scripts = self.may(Permission::Scripts);
        ceiling.allow_sessions = self.may(Permission::Sessions);
        ceiling
    }

    pub(super) fn offered(self) -> Offered {
        let with_profiles = self.settings.sections.handlers.iter().filter(|(_, handler)| handler.profile.is_some());
        match &self.own.handlers {
            _ if !self.may(Permission::Handlers) => Offered::Only(BTreeSet::new()),
            Some(names) => Offered::Only(names.iter().cloned().collect()),
            None => Offered::AllBut(with_profiles.map(|(name, _)| name.clone()).collect()),
        }
    }
}

fn read(path: &Path) -> Result<String, String> {
    // Opening a FIFO would wait for ever.
    if !path.metadata().map_err(|why| why.to_string())?.is_file() {
        return Err("it is not a regular file".into());
    }
    handler_host::decode_text(std::fs::read(path).map_err(|why| why.to_string())?).map_err(|why| format!("it is {why}"))
}
