//! The `[e2b]` table, and the templates of each caller.

use std::time::Duration;

use handler_host::{Error, Policy};
use handler_server::{Account, Catalog, Token};

use crate::exit::invalid;
use crate::settings::section::Section;
use crate::settings::{HostSettings, Settings, section};

/// What E2B's SDKs may put before a token.
pub(super) const KEY_PREFIX: &str = "e2b_";

section! {
    struct E2bSettings {
        /// The profiles that the operator's token may name as templates. Each is applied on top of the server's
        /// settings. A tenant has a list of its own. Default: none.
        templates: Option<Vec<String>>,
        /// The longest timeout that a sandbox may be given. A longer one is cut to this. Default: 24h.
        max_timeout: Option<Duration>,
    }
}

/// Two tokens that differ only in the prefix would be one key.
pub(super) fn bare(token: &Token) -> &str {
    Some(token.expose().trim_start_matches(KEY_PREFIX)).filter(|rest| !rest.is_empty()).unwrap_or(token.expose())
}

pub(super) fn limit(settings: &Settings, account: Account) -> Account {
    settings.sections.e2b.max_timeout.into_iter().fold(account, Account::with_max_sandbox_timeout)
}

/// Adds the `listed` profiles, each laid over the policy of the caller's sessions. `keys` lead to that list.
pub(super) fn with_templates(
    settings: &Settings,
    catalog: Catalog,
    policy: &Policy,
    listed: &Option<Vec<String>>,
    keys: &[&str],
) -> Result<Catalog, Error> {
    let add = |catalog: Catalog, name: &String| {
        let profile = settings.sections.profiles.get(name);
        if let Some(key) = profile.and_then(|(_, host)| host.changed_keys(&HostSettings::default()).pop()) {
            return Err(invalid(format!("the profile {name:?} sets {key}, which applies only to a whole server")));
        }
        Ok(catalog.with_template(name, settings.with_profile(policy.clone(), name)?))
    };
    listed.iter().flatten().try_fold(catalog, add).map_err(|error| settings.locate(keys, error))
}
