//! Finds out whether calls can run here.

use serde::{Deserialize, Serialize};

use crate::{Error, Host, Language, Policy, Protection, Runtime};

/// What this machine lacks, all at once.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct EnvCheck {
    /// Whether every check passed.
    pub ok: bool,
    /// `temp_dir`, each language asked for, and `sandbox`.
    pub checks: Vec<Check>,
    /// The protections that a call would have.
    pub protections: Vec<Protection>,
}

/// One prerequisite.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Check {
    /// What was checked.
    pub name: String,
    /// Whether it is met.
    pub ok: bool,
    /// What was found, or the cause of the failure.
    pub detail: String,
    /// How to fix a failure.
    pub hint: Option<String>,
}

impl Check {
    pub(crate) fn new(name: &str, found: Result<String, Error>) -> Self {
        match found {
            Ok(detail) => Self { name: name.into(), ok: true, detail, hint: None },
            Err(error) => Self { name: name.into(), ok: false, detail: error.to_string(), hint: error.hint },
        }
    }
}

impl Host {
    /// Checks the prerequisites of calls in these languages under the host's policy; with none, Python and Node.
    ///
    /// An unknown language is no failure here: rejecting it is the call's job.
    pub async fn env_check(&self, languages: &[&str]) -> EnvCheck {
        self.env_check_under(languages, self.policy()).await
    }

    /// As [`Self::env_check`], under another policy.
    #[doc(hidden)]
    pub async fn env_check_under(&self, languages: &[&str], policy: &Policy) -> EnvCheck {
        let mut wanted = if languages.is_empty() { vec![Language::Python, Language::Node] } else { Vec::new() };
        for language in languages.iter().filter_map(|name| name.parse().ok()) {
            if !wanted.contains(&language) {
                wanted.push(language);
            }
        }
        let only_plugins = wanted == [Language::Wasm];
        let (mut checks, protections) = if policy.runtime == Runtime::Wasi || only_plugins {
            self.0.wasi.check(&wanted, policy).await
        } else {
            let (plugins, interpreted): (Vec<_>, Vec<_>) =
                wanted.iter().partition(|language| **language == Language::Wasm);
            let (mut checks, protections) = self.0.process.check(self, &interpreted, policy).await;
            if !plugins.is_empty() {
                let (wasi_checks, _) = self.0.wasi.check(&plugins, policy).await;
                checks.extend(wasi_checks.into_iter().filter(|check| check.name == Language::Wasm.as_str()));
            }
            (checks, protections)
        };
        if let Err(refusal) = self.check_execution() {
            checks.push(Check::new("allow_exec", Err(refusal)));
        }
        EnvCheck { ok: checks.iter().all(|check| check.ok), checks, protections }
    }
}
