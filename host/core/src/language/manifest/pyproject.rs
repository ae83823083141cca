//! A Python project: `pyproject.toml`, and the lock file or `requirements.txt` beside it.

use pep440_rs::{Version, VersionSpecifiers};
use serde::Deserialize;
use toml::{Table, Value};

use super::{Files, Manifest, OwnTable, REGISTRY_HINT, broken, parse_requirement, requirements, uv_lock};
use crate::Error;
use crate::language::python;

pub(super) const NAME: &str = "pyproject.toml";

#[derive(Default, Deserialize)]
#[serde(default)]
struct PyProject {
    project: Project,
    tool: Tools,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Project {
    dependencies: Option<Vec<String>>,
    requires_python: Option<String>,
    dynamic: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tools {
    handler: OwnTable,
    uv: Table,
    poetry: Table,
    pdm: Table,
}

pub(super) fn read(files: &Files) -> Result<Manifest, Error> {
    let PyProject { project, tool } = files.toml(NAME)?.unwrap_or_default();
    let tables = [("uv", &tool.uv), ("poetry", &tool.poetry), ("pdm", &tool.pdm)];
    if let Some((name, key)) = tables.into_iter().find_map(|(name, table)| Some((name, chosen_source(table)?))) {
        let why = format!("sets tool.{name}.{key}, but a manifest cannot choose where packages come from");
        return Err(broken(NAME, why).with_hint(REGISTRY_HINT));
    }
    let mut manifest =
        Manifest { interpreter: project.requires_python.map(|range| (range, NAME)), ..Manifest::default() };
    for (text, number) in project.dependencies.iter().flatten().zip(1..) {
        let place = format!("{NAME}, dependency {number},");
        manifest.requirements.push(parse_requirement(text, python::requirement, &place)?);
    }
    if !manifest.requirements.is_empty() {
        manifest.sources.push(NAME);
    }
    let for_poetry = tool.poetry.get("dependencies").and_then(Value::as_table);
    let lie_elsewhere = project.dynamic.iter().any(|key| key == "dependencies")
        || (project.dependencies.is_none() && for_poetry.is_some_and(|table| table.keys().any(|key| key != "python")));
    manifest.set_options(tool.handler, NAME);

    // A `requirements.txt` beside a lock file is mostly an export of that.
    if files.has(NAME) && files.has(uv_lock::NAME) {
        uv_lock::add_to(&mut manifest, files)?;
        return Ok(manifest);
    }
    for key in ["constraint-dependencies", "override-dependencies"].into_iter().filter(|key| tool.uv.contains_key(*key))
    {
        manifest.warnings.push(format!("tool.uv.{key} in {NAME} applies only through a {}.", uv_lock::NAME));
    }
    if let Some(text) = files.text(requirements::NAME)? {
        requirements::add_to(&mut manifest, &text)?;
    } else if files.has(uv_lock::NAME) {
        return Err(broken(uv_lock::NAME, format!("has no {NAME} beside it")));
    } else if lie_elsewhere {
        return Err(broken(NAME, "does not list its packages under [project] dependencies")
            .with_hint(format!("list them there, or export them to {}", requirements::NAME)));
    }
    Ok(manifest)
}

/// The key by which a tool's table says where packages come from. To pass over it would install whatever the usual
/// registry has under the same names.
pub(crate) fn chosen_source(table: &Table) -> Option<&str> {
    let names_a_source = |key: &&str| key.contains("index") || ["source", "sources", "find-links"].contains(key);
    table.keys().map(String::as_str).find(names_a_source)
}

/// As installers do, it takes a pre-release for its release.
pub(super) fn satisfies(range: &str, version: &str) -> Option<bool> {
    let version = version.trim_end_matches('+').parse::<Version>().ok()?.only_release();
    Some(range.parse::<VersionSpecifiers>().ok()?.contains(&version))
}
