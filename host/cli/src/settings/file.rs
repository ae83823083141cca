//! Finds and reads settings files.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use handler_host::{Error, ErrorKind};
use toml::de::DeTable;

use super::section::{Problem, Section};
use super::{Document, PolicySettings};
use crate::exit::invalid;
use crate::print;

pub(super) const NAME: &str = "handler.toml";
const LARGEST: u64 = 1 << 20;

/// Whether something has this name. A link that leads nowhere counts, and so does what cannot be looked at.
pub(super) fn may_exist(path: &Path) -> bool {
    let absent = |why: io::Error| matches!(why.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory);
    !path.symlink_metadata().is_err_and(absent)
}

pub(super) fn is_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    identity(one).is_some_and(|found| Some(found) == identity(other))
}

/// Every `handler.toml` in or above the current folder, so that an inner one cannot hide what an outer one tightens.
pub(super) fn find_projects() -> Vec<PathBuf> {
    let Ok(current) = std::env::current_dir() else { return Vec::new() };
    let is_ours = |folder: &&Path| {
        let (Ok(file), Ok(folder)) = (folder.join(NAME).symlink_metadata(), folder.metadata()) else { return false };
        // Anyone can leave a file in /tmp, and it must not stop other users' commands.
        folder.mode() & 0o002 == 0 || [0, rustix::process::geteuid().as_raw()].contains(&file.uid())
    };
    current.ancestors().filter(is_ours).map(|folder| folder.join(NAME)).collect()
}

/// Reads a file. One that cannot be read may say `allow_exec = false`, so the error is `denied`.
pub(super) fn read(path: &Path, trusted: bool, profile: Option<&str>) -> Result<Document, Error> {
    let bytes = contents(path, trusted).map_err(|why| {
        Error::new(ErrorKind::Denied, format!("cannot read the settings file {}: {why}", path.display()))
            .with_hint("nothing runs until the file is readable, as it may forbid execution")
    })?;
    let text = handler_host::decode_text(bytes).map_err(|why| invalid(format!("{} is {why}", path.display())))?;
    let located = |problem: Problem| {
        let before = &text[..text.floor_char_boundary(problem.offset)];
        let (line, column) = before.split('\n').fold((0, 0), |(line, _), text| (line + 1, text.chars().count() + 1));
        let mut error = invalid(format!("{}, line {line} column {column}: {}", path.display(), problem.message));
        error.hint = problem.hint;
        error
    };
    let table = DeTable::parse(&text).map_err(|why| {
        let message = format!("not valid TOML: {}", why.message());
        located(Problem { offset: why.span().map_or(0, |span| span.start), message, hint: None })
    })?;
    let mut document = Document::default();
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.into());
    document.read_table(table.get_ref(), absolute.parent().unwrap_or(&absolute)).map_err(located)?;
    if !trusted {
        let chosen =
            profile.and_then(|name| table.get_ref().get("profiles")?.get_ref().get(name)?.get_ref().as_table());
        let ignored: Vec<_> = [table.get_ref()].into_iter().chain(chosen).flat_map(loosening_keys).collect();
        warn_of_ignored(path, &ignored);
    }
    Ok(document)
}

/// Where a file sets the value under these keys, as the start of a message.
pub(super) fn place_of(path: &Path, keys: &[&str]) -> Option<String> {
    let text = handler_host::decode_text(contents(path, false).ok()?).ok()?;
    let (top, (last, outer)) = (DeTable::parse(&text).ok()?, keys.split_last()?);
    let table = outer.iter().try_fold(top.get_ref(), |table, key| table.get(*key)?.get_ref().as_table())?;
    let line = text[..table.get(*last)?.span().start].split('\n').count();
    Some(format!("{}, line {line}: ", path.display()))
}

fn contents(path: &Path, trusted: bool) -> io::Result<Vec<u8>> {
    // Opening a FIFO would wait for ever. One that the user named is wanted, as in `--config <(…)`.
    if !trusted && !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(LARGEST + 1).read_to_end(&mut bytes)? as u64 > LARGEST {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(bytes)
}

/// The keys that have no effect in a project's file.
fn loosening_keys<'a>(table: &'a DeTable) -> Vec<&'a str> {
    let keys = table.keys().map(|key| key.get_ref().as_ref());
    keys.filter(|key| !PolicySettings::can_tighten(key) && !matches!(*key, "allow_exec" | "profiles")).collect()
}

pub(super) fn warn_of_ignored(path: &Path, keys: &[&str]) {
    if !keys.is_empty() {
        print::warning(&format!(
            "ignoring {} in {}: a project's file can only tighten, unless it is named with --config",
            keys.join(", "),
            path.display()
        ));
    }
}
