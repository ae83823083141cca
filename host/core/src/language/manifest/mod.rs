//! What a project's manifest and lock file ask for.
//!
//! They are untrusted, and an installer would obey a registry, a path or a URL in them. So it never gets the files
//! themselves, but only the names, versions and hashes that are taken from them here.

mod package_json;
mod package_lock;
mod pyproject;
mod requirements;
mod uv_lock;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use sha2::{Digest, Sha256};

pub(crate) use self::pyproject::chosen_source;
use super::Requirement;
use super::requirement::MAX_LENGTH;
use crate::{Error, ErrorKind};

const MAX_REQUIREMENTS: usize = 2000;
const REGISTRY_HINT: &str =
    "a manifest names packages and their versions; the registry is set in the installer's own settings";

pub(crate) struct ManifestRules {
    /// The files that are read.
    pub(crate) files: &'static [&'static str],
    /// The lock files of other tools, which are not.
    pub(crate) foreign_locks: &'static [&'static str],
    pub(crate) read: fn(&Files) -> Result<Manifest, Error>,
    /// The file that a hint says to add a package to.
    pub(crate) usual_file: &'static str,
    /// Whether an interpreter's version lies within a range. None if the range is not one.
    pub(crate) satisfies: fn(range: &str, version: &str) -> Option<bool>,
    /// The version of the interpreter in the WASI runtime, if a range can apply to it.
    pub(crate) wasi_version: Option<&'static str>,
}

pub(super) const PYTHON: ManifestRules = ManifestRules {
    files: &[pyproject::NAME, uv_lock::NAME, requirements::NAME],
    foreign_locks: &["poetry.lock", "Pipfile.lock", "pdm.lock", "pylock.toml"],
    read: pyproject::read,
    usual_file: "requirements.txt or pyproject.toml",
    satisfies: pyproject::satisfies,
    wasi_version: Some(super::WASI_PYTHON_VERSION),
};

pub(super) const NODE: ManifestRules = ManifestRules {
    files: &[package_json::NAME, package_lock::NAMES[0], package_lock::NAMES[1]],
    foreign_locks: &["yarn.lock", "pnpm-lock.yaml", "bun.lock"],
    read: package_json::read,
    usual_file: "package.json, under \"dependencies\"",
    satisfies: package_json::satisfies,
    wasi_version: None,
};

/// The files that a project has of those that its language's rules name. A foreign lock file is left empty.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Files(pub(crate) Vec<(&'static str, Bytes)>);

#[derive(Default)]
pub(crate) struct Manifest {
    /// The files that name its packages.
    pub(crate) sources: Vec<&'static str>,
    pub(crate) requirements: Vec<Requirement>,
    pub(crate) lock: Option<Lock>,
    /// The versions of the interpreter that it accepts, and the file that says so.
    pub(crate) interpreter: Option<(String, &'static str)>,
    pub(crate) options: Options<String>,
    pub(crate) warnings: Vec<String>,
}

/// What the installer needs to know beyond the requirements, such as exact versions and hashes.
pub(crate) struct Lock {
    /// In the form that the language's installer takes.
    pub(crate) task: serde_json::Value,
    pub(crate) digest: String,
    /// The packages whose versions it fixes.
    pub(crate) names: BTreeSet<String>,
}

/// How a handler says that it is to be called, under `[tool.handler]` or `"handler"`.
#[derive(Clone, Deserialize)]
pub(crate) struct Options<Style> {
    pub(crate) entry: Option<String>,
    pub(crate) style: Option<Style>,
    pub(crate) typed: Option<bool>,
}

impl<Style> Default for Options<Style> {
    fn default() -> Self {
        Self { entry: None, style: None, typed: None }
    }
}

impl ManifestRules {
    pub(crate) fn parse(&self, files: &Files) -> Result<Manifest, Error> {
        let mut manifest = (self.read)(files)?;
        if manifest.requirements.len() > MAX_REQUIREMENTS {
            return Err(broken(
                &manifest.sources.join(" with "),
                format!("names more than {MAX_REQUIREMENTS} packages"),
            ));
        }
        let is_locked = manifest.lock.as_ref().is_some_and(|lock| !lock.names.is_empty());
        if let Some(name) = self.foreign_locks.iter().find(|name| !is_locked && files.has(name)) {
            manifest
                .warnings
                .push(format!("{name} is not read, so the packages may have other versions than it lists."));
        }
        Ok(manifest)
    }
}

impl Files {
    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(own, _)| *own == name)
    }

    /// The file's text, with LF at the end of each line.
    fn text(&self, name: &str) -> Result<Option<String>, Error> {
        let Some((_, bytes)) = self.0.iter().find(|(own, _)| *own == name) else { return Ok(None) };
        let text = crate::decode_text(bytes.to_vec()).map_err(|why| broken(name, format!("is {why}")))?;
        Ok(Some(text.replace("\r\n", "\n").replace('\r', "\n")))
    }

    fn toml<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        toml::from_str(&text).map(Some).map_err(|why| {
            let before = &text.as_bytes()[..why.span().map_or(0, |span| span.start.min(text.len()))];
            let line = 1 + memchr::memchr_iter(b'\n', before).count();
            broken(name, format!("is not valid at line {line}: {}", why.message()))
        })
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let Some(text) = self.text(name)? else { return Ok(None) };
        // Serde would also take the fields by position, from an array.
        if !text.trim_start().starts_with('{') {
            return Err(broken(name, "is not a JSON object"));
        }
        serde_json::from_str(&text).map(Some).map_err(|why| broken(name, format!("is not valid: {why}")))
    }
}

impl Lock {
    fn new(task: serde_json::Value, names: BTreeSet<String>) -> Self {
        Self { digest: crate::hex(&Sha256::digest(task.to_string())), task, names }
    }
}

/// The options as a manifest has them, with any other keys.
#[derive(Default, Deserialize)]
struct OwnTable {
    entry: Option<String>,
    style: Option<String>,
    typed: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

impl Manifest {
    fn set_options(&mut self, OwnTable { entry, style, typed, others }: OwnTable, file: &str) {
        self.options = Options { entry, style, typed };
        if !others.is_empty() {
            let keys = Vec::from_iter(others.into_keys().take(10)).join(", ");
            self.warnings.push(format!("{file} can set only entry, style and typed, so these are ignored: {keys}."));
        }
    }
}

/// `why` completes a sentence that starts with the file's name.
fn broken(file: &str, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Dependency, format!("{file} {why}"))
}

/// The text itself is not shown, as a URL may hold a password.
fn parse_requirement(text: &str, parse: fn(&str) -> Option<Requirement>, place: &str) -> Result<Requirement, Error> {
    let found = Some(text.trim()).filter(|text| text.len() <= MAX_LENGTH).and_then(parse);
    found.ok_or_else(|| not_from_registry(place))
}

fn not_from_registry(place: &str) -> Error {
    broken(place, "is not the name of a package in a registry, with its versions")
        .with_hint("URLs, paths, git, aliases and options are not accepted")
}

#[cfg(test)]
mod tests;
