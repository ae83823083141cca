//! Keeps the probe, which is not confined, from running what a call may have written.
//!
//! A project's `.venv` is often on `PATH` while the project is the workspace.

use std::path::{Path, PathBuf};

use crate::{Error, Language, Policy, SandboxMode};

/// The program that may be probed for a launcher.
pub(super) struct Trusted {
    pub(super) program: PathBuf,
    /// A writable virtual environment of that program, without links, and its launcher.
    pub(super) venv: Option<(PathBuf, PathBuf)>,
}

/// A launcher that calls can change is followed to the installation behind it, and refused if there is none.
pub(super) fn look_past(launcher: PathBuf, language: Language, policy: &Policy) -> Result<Trusted, Error> {
    let granted = policy.grants.write.iter().chain(&policy.workspace).filter(|_| policy.sandbox != SandboxMode::Off);
    let writable: Vec<_> = granted.filter_map(|folder| folder.canonicalize().ok()).collect();
    let is_writable = |real: &Path| writable.iter().any(|folder| real.starts_with(folder));
    let leads_there = |path: &Path| path.canonicalize().is_ok_and(|real| is_writable(&real));
    if writable.is_empty() || !launcher.ancestors().any(leads_there) {
        return Ok(Trusted { program: launcher, venv: None });
    }

    let names: &[&str] = if language == Language::Python { &["python", "pypy"] } else { &["node"] };
    let is_interpreter = |real: &PathBuf| {
        let name = real.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        names.contains(&name.trim_end_matches(|last: char| last.is_ascii_digit() || matches!(last, '.' | 't')))
    };
    let program = launcher.canonicalize().ok().filter(|real| !is_writable(real)).filter(is_interpreter);
    let program = program.ok_or_else(|| {
        Error::denied(format!("calls can write to {}, which would be run once outside the sandbox", launcher.display()))
            .with_hint(format!("name an interpreter outside the writable folders with --{language}, or grant less"))
    })?;
    let top = launcher.ancestors().nth(2).and_then(|top| top.canonicalize().ok());
    let venv = top.filter(|top| language == Language::Python && is_writable(top) && top.join("pyvenv.cfg").exists());
    Ok(Trusted { program, venv: venv.map(|top| (top, launcher)) })
}
