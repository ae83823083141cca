//! `uv.lock`: the versions and hashes of what the project needs to run. Its addresses are never used.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use pep440_rs::{Version, VersionSpecifiers};
use serde::Deserialize;

use super::requirements::{self, Pin, is_hash};
use super::{Files, MAX_REQUIREMENTS, Manifest, REGISTRY_HINT, broken, pyproject};
use crate::Error;
use crate::language::Requirement;
use crate::language::python::is_marker;
use crate::language::requirement::{is_name, only};

pub(super) const NAME: &str = "uv.lock";
const VERSION: u32 = 1;
/// Markers can multiply along the ways to a package.
const MAX_STEPS: usize = 100_000;
const MAX_CONDITIONS: usize = 64;
const MAX_MARKER_BYTES: usize = 8 << 20;

#[derive(Deserialize)]
struct LockFile {
    version: u32,
    #[serde(default)]
    package: Vec<Package>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Package {
    name: String,
    version: Option<String>,
    source: toml::Table,
    dependencies: Vec<Dependency>,
    optional_dependencies: BTreeMap<String, Vec<Dependency>>,
    sdist: Option<Archive>,
    wheels: Vec<Archive>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// Given if the file has several versions of the package.
    version: Option<String>,
    #[serde(default)]
    extra: Vec<String>,
    marker: Option<String>,
}

#[derive(Deserialize)]
struct Archive {
    hash: Option<String>,
}

/// The markers that must all hold.
type Condition<'a> = BTreeSet<&'a str>;

pub(super) fn add_to(manifest: &mut Manifest, files: &Files) -> Result<(), Error> {
    let Some(LockFile { version, package: packages }) = files.toml(NAME)? else { return Ok(()) };
    if version != VERSION {
        return Err(broken(NAME, format!("has version {version}, and only version {VERSION} is known")));
    }
    let is_root = |package: &&Package| {
        ["editable", "virtual"].iter().any(|kind| package.source.get(*kind).and_then(toml::Value::as_str) == Some("."))
    };
    let root = packages.iter().find(is_root).ok_or_else(|| out_of_date("the project itself"))?;
    let is_locked = |name: &str| root.dependencies.iter().any(|dependency| dependency.name == name);
    // uv leaves out a package whose marker can never hold.
    if let Some(new) = manifest.requirements.iter().find(|it| !is_locked(&it.name) && !it.detail.contains(';')) {
        return Err(out_of_date(&new.name));
    }
    let needed = needed(&packages, root)?;
    let pins = needed.iter().map(|(index, conditions)| pin(&packages[*index], conditions));
    let pins = pins.collect::<Result<Vec<_>, _>>()?;
    let settled = settled(&manifest.requirements, root, needed.keys().map(|index| &packages[*index]))?;
    manifest.lock = requirements::lock(&pins, Some(&settled));
    manifest.sources.push(NAME);
    Ok(())
}

/// The requirements that the lock is known to meet. To resolve them again would undo the overrides that it was made
/// with. The installer judges the others, which have a marker or a new extra.
fn settled<'a>(
    requirements: &[Requirement],
    root: &Package,
    needed: impl Iterator<Item = &'a Package>,
) -> Result<Vec<String>, Error> {
    let mut versions: HashMap<&str, BTreeSet<Version>> = HashMap::new();
    for package in needed {
        versions.entry(&package.name).or_default().extend(package.version.as_ref().and_then(|it| it.parse().ok()));
    }
    let locked_extras = BTreeSet::from_iter(
        root.dependencies.iter().flat_map(|it| it.extra.iter().map(|extra| (it.name.as_str(), extra.as_str()))),
    );
    let mut settled = Vec::new();
    for requirement in requirements.iter().take(MAX_REQUIREMENTS) {
        let (name, detail) = (requirement.name.as_str(), &requirement.detail);
        let (extras, range) = detail.strip_prefix('[').and_then(|rest| rest.split_once(']')).unwrap_or(("", detail));
        let (Ok(range), Some(versions)) = (range.parse::<VersionSpecifiers>(), versions.get(name)) else { continue };
        if !versions.iter().any(|version| range.contains(version)) {
            return Err(out_of_date(&requirement.text()));
        }
        let has_extras = extras.split_terminator(',').all(|extra| locked_extras.contains(&(name, extra)));
        if has_extras && versions.iter().all(|version| range.contains(version)) {
            settled.push(requirement.text());
        }
    }
    Ok(settled)
}

fn out_of_date(missing: &str) -> Error {
    broken(NAME, format!("does not match {}, as it lacks {missing}", pyproject::NAME)).with_hint("run `uv lock`")
}

/// The index of each package that the root leads to, and the conditions of which any one makes it needed.
fn needed<'a>(packages: &'a [Package], root: &'a Package) -> Result<BTreeMap<usize, Vec<Condition<'a>>>, Error> {
    let mut by_name = HashMap::new();
    for (index, package) in packages.iter().enumerate() {
        by_name.extend([None, package.version.as_deref()].map(|version| ((package.name.as_str(), version), index)));
    }
    let mut reached: BTreeMap<(usize, Option<&str>), Vec<Condition>> = BTreeMap::new();
    let mut pending = VecDeque::from([(&root.dependencies[..], Condition::new())]);
    let (mut steps, mut marker_bytes) = (0, 0);
    while let Some((dependencies, outer)) = pending.pop_front() {
        for dependency in dependencies {
            let found = by_name.get(&(dependency.name.as_str(), dependency.version.as_deref()));
            let index = *found.ok_or_else(|| out_of_date(&dependency.name))?;
            let (package, mut condition) = (&packages[index], outer.clone());
            condition.extend(dependency.marker.as_deref());
            for extra in [None].into_iter().chain(dependency.extra.iter().map(|extra| Some(extra.as_str()))) {
                let known = reached.entry((index, extra)).or_default();
                steps += 1;
                marker_bytes += condition.iter().map(|marker| marker.len() + 1).sum::<usize>();
                if steps > MAX_STEPS || known.len() > MAX_CONDITIONS || marker_bytes > MAX_MARKER_BYTES {
                    return Err(broken(NAME, "has too many markers").with_hint("export it to requirements.txt"));
                }
                if known.iter().any(|wider| wider.is_subset(&condition)) {
                    continue;
                }
                known.retain(|narrower| !narrower.is_superset(&condition));
                known.push(condition.clone());
                let next = extra.map_or(Some(&package.dependencies), |extra| package.optional_dependencies.get(extra));
                pending.extend(next.map(|next| (&next[..], condition.clone())));
            }
        }
    }
    let whole_packages = reached.into_iter().filter(|((_, extra), _)| extra.is_none());
    Ok(whole_packages.map(|((index, _), conditions)| (index, conditions)).collect())
}

fn pin(package: &Package, conditions: &[Condition]) -> Result<Pin, Error> {
    let name = &package.name[..package.name.floor_char_boundary(100)];
    if !package.source.contains_key("registry") {
        return Err(broken(NAME, format!("takes {name} from a path, a URL or git")).with_hint(REGISTRY_HINT));
    }
    let version = package.version.as_deref().unwrap_or_default();
    let archives = package.sdist.iter().chain(&package.wheels);
    let hashes = Vec::from_iter(archives.filter_map(|archive| archive.hash.clone()));
    let is_sound = is_name(&package.name)
        && version.starts_with(|first: char| first.is_ascii_digit())
        && only(version, "._-+!")
        && conditions.iter().flatten().all(|marker| is_marker(marker))
        && hashes.iter().all(|hash| is_hash(hash));
    if !is_sound {
        return Err(broken(NAME, format!("has a name, version, marker or hash that is not valid for {name}")));
    }
    let all_of = |condition: &Condition| Vec::from_iter(condition.iter().map(|it| format!("({it})"))).join(" and ");
    let marker = Vec::from_iter(conditions.iter().map(all_of)).join(" or ");
    let detail = if marker.is_empty() { format!("=={version}") } else { format!("=={version}; {marker}") };
    Ok(Pin { name: package.name.clone(), detail, hashes })
}
