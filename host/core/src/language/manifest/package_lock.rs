//! npm's lock file, cut down to the versions and hashes of what the project needs to run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::package_json::requirement;
use super::{Files, REGISTRY_HINT, broken};
use crate::Error;

/// The one that npm prefers first.
pub(super) const NAMES: [&str; 2] = ["npm-shrinkwrap.json", "package-lock.json"];
const FOLDER: &str = "node_modules/";

type Ranges = BTreeMap<String, String>;

#[derive(Deserialize)]
struct LockFile {
    packages: Option<BTreeMap<String, Entry>>,
}

/// What is not serialized never reaches npm, which then asks its own registry where the package lies.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Entry {
    /// Given if the package is installed under another name.
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    version: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    integrity: Option<String>,
    dependencies: Ranges,
    optional_dependencies: Ranges,
    peer_dependencies: Ranges,
    #[serde(skip_serializing)]
    resolved: Option<String>,
    #[serde(skip_serializing)]
    link: bool,
    #[serde(skip_serializing)]
    dev: bool,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// The other keys that say whether and how a package is installed, and name no place.
const KEPT: [&str; 10] = [
    "optional",
    "devOptional",
    "peer",
    "peerDependenciesMeta",
    "inBundle",
    "bundleDependencies",
    "hasInstallScript",
    "os",
    "cpu",
    "libc",
];

pub(super) struct Locked {
    pub(super) file: &'static str,
    pub(super) packages: BTreeMap<String, Entry>,
    pub(super) names: BTreeSet<String>,
}

pub(super) fn read(files: &Files, wanted: &Ranges) -> Result<Option<Locked>, Error> {
    let Some(file) = NAMES.into_iter().find(|name| files.has(name)) else { return Ok(None) };
    let update = "run `npm install`, with npm 7 or later";
    let Some(LockFile { packages: Some(mut packages) }) = files.json(file)? else {
        return Err(broken(file, "has no list of packages").with_hint(update));
    };
    packages.retain(|location, entry| !location.is_empty() && !entry.dev);
    for (location, entry) in &mut packages {
        entry.others.retain(|key, _| KEPT.contains(&key.as_str()));
        check(location, entry, file)?;
    }
    if let Some(new) = wanted.keys().find(|name| !packages.contains_key(&format!("{FOLDER}{name}"))) {
        return Err(broken(file, format!("does not match package.json, as it lacks {new}")).with_hint(update));
    }
    let names = packages.keys().filter_map(|location| Some(location.strip_prefix(FOLDER)?.to_owned())).collect();
    Ok(Some(Locked { file, packages, names }))
}

fn check(location: &str, entry: &Entry, file: &str) -> Result<(), Error> {
    let is_download = |address: &String| address.starts_with("https://") || address.starts_with("http://");
    let nested = location.strip_prefix(FOLDER).filter(|_| !entry.link && entry.resolved.iter().all(is_download));
    let Some(nested) = nested else {
        let shown = &location[..location.floor_char_boundary(100)];
        return Err(broken(file, format!("takes {shown:?} from a path or git")).with_hint(REGISTRY_HINT));
    };
    for name in nested.split("/node_modules/").chain(entry.name.as_deref()) {
        requirement(name, &entry.version, file)?;
    }
    let needs = [&entry.dependencies, &entry.optional_dependencies, &entry.peer_dependencies];
    for (name, range) in needs.into_iter().flatten() {
        // A package may give one from the registry another name.
        let alias = range.strip_prefix("npm:").and_then(|target| target.rsplit_once('@'));
        requirement(name, if alias.is_some() { "*" } else { range }, file)?;
        alias.map(|(name, range)| requirement(name, range, file)).transpose()?;
    }
    Ok(())
}
