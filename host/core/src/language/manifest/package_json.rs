//! A JavaScript project's `package.json`. Its scripts do not run, and its `devDependencies` are not installed.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Files, Lock, Manifest, broken, not_from_registry, package_lock, parse_requirement};
use crate::Error;
use crate::language::{Requirement, node};

pub(super) const NAME: &str = "package.json";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PackageJson {
    dependencies: BTreeMap<String, String>,
    optional_dependencies: BTreeMap<String, String>,
    dev_dependencies: Value,
    overrides: serde_json::Map<String, Value>,
    engines: Value,
    /// Other tools have a string here.
    handler: Value,
}

pub(super) fn read(files: &Files) -> Result<Manifest, Error> {
    let Some(mut project) = files.json::<PackageJson>(NAME)? else { return Ok(Manifest::default()) };
    let interpreter = project.engines["node"].as_str().map(|range| (range.into(), NAME));
    let mut manifest = Manifest { interpreter, ..Manifest::default() };
    if project.handler.is_object() {
        let own = serde_json::from_value(project.handler);
        manifest.set_options(own.map_err(|why| broken(NAME, format!("is not valid under \"handler\": {why}")))?, NAME);
    }
    let optional = Vec::from_iter(project.optional_dependencies.keys().cloned());
    let mut wanted = project.dependencies;
    wanted.extend(project.optional_dependencies);
    if wanted.is_empty() {
        return Ok(manifest);
    }
    for (name, range) in &wanted {
        manifest.requirements.push(requirement(name, range, NAME)?);
    }
    project.overrides.values_mut().for_each(|it| fill_in_dev_ranges(it, &project.dev_dependencies));
    check_overrides(&project.overrides)?;
    manifest.sources.push(NAME);
    let locked = package_lock::read(files, &wanted)?;
    if locked.is_some() || !optional.is_empty() || !project.overrides.is_empty() {
        manifest.sources.extend(locked.as_ref().map(|locked| locked.file));
        let (packages, names) = locked.map(|locked| (locked.packages, locked.names)).unzip();
        let task =
            json!({"dependencies": wanted, "optional": optional, "overrides": project.overrides, "packages": packages});
        manifest.lock = Some(Lock::new(task, names.unwrap_or_default()));
    }
    Ok(manifest)
}

/// Fails unless both parts are what they claim to be, as a name could otherwise hold a range.
pub(super) fn requirement(name: &str, range: &str, file: &str) -> Result<Requirement, Error> {
    let place = format!("{file}, at {:?},", &name[..name.floor_char_boundary(100)]);
    let range = Some(range.trim()).filter(|range| !range.is_empty()).unwrap_or("*");
    let found = parse_requirement(&format!("{name}@{range}"), node::requirement, &place)?;
    if found.name == name { Ok(found) } else { Err(not_from_registry(&place)) }
}

/// npm never sees the `devDependencies`, so it could not look up the `$name` of one. It too looks there first.
fn fill_in_dev_ranges(value: &mut Value, dev_dependencies: &Value) {
    if let Value::Object(inner) = value {
        inner.values_mut().for_each(|it| fill_in_dev_ranges(it, dev_dependencies));
    } else if let Some(range) = value.as_str().and_then(|text| dev_dependencies.get(text.strip_prefix('$')?)) {
        *value = range.clone();
    }
}

/// A key is a package, perhaps with a range, or `.` for the one that it lies in. `$name` means a dependency's range.
fn check_overrides(overrides: &serde_json::Map<String, Value>) -> Result<(), Error> {
    let place = format!("{NAME}, under \"overrides\",");
    for (key, value) in overrides {
        if key != "." {
            parse_requirement(key, node::requirement, &place)?;
        }
        match value {
            Value::Object(inner) => check_overrides(inner)?,
            Value::String(range) => {
                let text = range.strip_prefix('$').map_or_else(|| format!("any@{range}"), str::to_owned);
                parse_requirement(&text, node::requirement, &place)?;
            }
            _ => return Err(not_from_registry(&place)),
        }
    }
    Ok(())
}

pub(super) fn satisfies(range: &str, version: &str) -> Option<bool> {
    let version = nodejs_semver::Version::parse(version).ok()?;
    let range = Some(range.trim()).filter(|range| !range.is_empty()).unwrap_or("*");
    Some(nodejs_semver::Range::parse(range).ok()?.satisfies_with_prerelease(&version, true))
}
