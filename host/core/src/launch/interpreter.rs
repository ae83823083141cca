//! Finds an interpreter, looks through its launcher once, and remembers what it needs to run.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::writable::{Trusted, Writable};
use super::{Launcher, probe};
use crate::language::Program;
use crate::settings::Settings;
use crate::{Error, Language, Remedy, lock};

const MARK: &[u8] = b"\nhandler-probe ";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
/// Files by which a launcher chooses a version: beneath `HOME`, and beside its folder of shims.
const LAUNCHER_FILES_IN_HOME: [&str; 3] =
    [".tool-versions", ".config/mise/config.toml", ".volta/tools/user/platform.json"];
const LAUNCHER_FILES_BESIDE: [&str; 3] = ["version", "versions", "installs"];

/// An interpreter as its probe describes it.
#[derive(Deserialize)]
pub(crate) struct Interpreter {
    /// The real program: past any launcher, but still within its virtual environment.
    pub(crate) program: PathBuf,
    /// Such as `Python 3.12.1`.
    pub(crate) version: String,
    /// What native packages must be built for, beyond its version.
    #[serde(default)]
    pub(crate) abi: String,
    /// What it reads to run: its library, its packages and the shared libraries that it loads.
    pub(crate) readable: Vec<PathBuf>,
    /// The folders of those shared libraries.
    libraries: Vec<PathBuf>,
    /// What it needs set to find its libraries and packages.
    #[serde(default)]
    pub(crate) env: BTreeMap<String, String>,
    /// Whether it can be a warm parent.
    #[serde(default)]
    pub(crate) forks: bool,
    /// Files whose change makes this description stale.
    #[serde(default)]
    depends_on: Vec<PathBuf>,
    #[serde(default, rename = "files")]
    sizes: Vec<(String, usize)>,
    /// The wrapper's files, as this interpreter runs them.
    #[serde(skip)]
    pub(crate) wrapper: Vec<(String, Vec<u8>)>,
    /// What the interpreter that runs cells needs beside those.
    #[serde(skip)]
    pub(crate) cell_files: Vec<(String, Vec<u8>)>,
    #[serde(skip)]
    stamp: String,
}

#[derive(Default)]
struct Known {
    interpreter: Option<Arc<Interpreter>>,
    /// When the last probe failed, and how. Those who waited for it need not each run their own.
    failure: Option<(Instant, Error)>,
}

#[derive(Default)]
pub(crate) struct Interpreters {
    /// Each has a lock of its own, so that one language's probe holds up no other.
    known: Mutex<HashMap<Language, Arc<Mutex<Known>>>>,
    /// The launchers that have been asked and have not answered yet.
    probing: Mutex<HashMap<Language, PathBuf>>,
    pub(crate) writable: Writable,
}

impl Interpreters {
    /// The interpreter of a language. It blocks, and runs the probe if nothing that is remembered still holds.
    pub(crate) fn get(&self, language: Language, host: &Launcher) -> Result<Arc<Interpreter>, Error> {
        let language = language.runs_as();
        let (program, settings, asked) = (&language.require_interpreter()?.program, &*host.settings, Instant::now());
        self.writable.add_policy(&settings.policy, settings);
        let Trusted { program: launcher, venv } =
            self.writable.look_past(find(language, settings)?, language, program)?;
        let known = lock(&self.known).entry(language).or_default().clone();
        let mut known = lock(&known);
        if let Some(known) = known.interpreter.as_ref().filter(|known| known.stamp == stamp(&launcher, known)) {
            return Ok(known.clone());
        }
        if let Some((_, error)) = known.failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(error.clone());
        }
        let cached = |chooses| {
            Some(settings.places.cache.as_ref()?.join("interpreters").join(key(language, program, &launcher, chooses)))
        };
        let from_cache = |chooses| {
            let bytes = fs::read(cached(chooses)?).ok()?;
            parse(&bytes, program, &launcher).filter(|found| bytes.starts_with(found.stamp.as_bytes()))
        };
        let mut interpreter = match from_cache(false).or_else(|| from_cache(true)) {
            Some(interpreter) => interpreter,
            None => {
                lock(&self.probing).insert(language, launcher.clone());
                let report = probe::run(program, &launcher, host)
                    .and_then(|report| report.map_err(|why| unusable(language, &launcher, &why)));
                lock(&self.probing).remove(&language);
                let report = report.inspect_err(|error| known.failure = Some((Instant::now(), error.clone())))?;
                let found = parse(&report, program, &launcher);
                let found = found.ok_or_else(|| unusable(language, &launcher, "it did not describe itself"))?;
                let chooses = !is_same_program(&launcher, &found.program);
                // The cache only saves time, so a read-only one is no failure.
                let _ = cached(chooses).map(|path| store(&path, &[found.stamp.as_bytes(), &report].concat()));
                found
            }
        };
        if let Some((top, program)) = venv {
            let versions = fs::read_dir(top.join("lib")).into_iter().flatten().flatten();
            interpreter.depends_on.extend(versions.map(|version| version.path().join("site-packages")));
            interpreter.depends_on.push(top.clone());
            interpreter.readable.push(top);
            interpreter.program = program;
            interpreter.stamp = stamp(&launcher, &interpreter);
        }
        Ok(known.interpreter.insert(Arc::new(interpreter)).clone())
    }

    /// The launcher of this language, while it owes an answer.
    pub(super) fn silent_launcher(&self, language: Language) -> Option<PathBuf> {
        lock(&self.probing).get(&language).cloned()
    }
}

fn with_fix(error: Error, language: Language) -> Error {
    let oldest = language.interpreter().map_or("it", |interpreter| interpreter.program.oldest);
    let install = Remedy::on_machine(format!("install {oldest} or later and put it on PATH"));
    error.with_remedies(
        [install].into_iter().chain(super::or_wasi(Remedy::Set { key: language.as_str(), to: "its path" })),
    )
}

fn unusable(language: Language, launcher: &Path, why: &str) -> Error {
    with_fix(Error::unavailable(format!("cannot use {}: {why}", launcher.display())), language)
}

/// The first program of this name on `PATH`. Relative entries are passed over, as they depend on the current folder.
pub(crate) fn on_path(name: impl AsRef<Path>) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).filter(|folder| folder.is_absolute()).map(|folder| folder.join(&name)).find(is_program)
}

pub(crate) fn find(language: Language, settings: &Settings) -> Result<PathBuf, Error> {
    let missing =
        |name: &dyn std::fmt::Display| with_fix(Error::unavailable(format!("there is no {name} on PATH")), language);
    let names = language.require_interpreter()?.program.names;
    match settings.interpreters.get(&language) {
        Some(path) if path.as_os_str().as_encoded_bytes().contains(&b'/') => {
            std::path::absolute(path).map_err(|why| unusable(language, path, &why.to_string()))
        }
        Some(name) => on_path(name).ok_or_else(|| missing(&name.display())),
        None => names.iter().find_map(on_path).ok_or_else(|| missing(&names[0])),
    }
}

/// A launcher may be a script that claims to be the interpreter, as `exec -a` lets it.
fn is_same_program(launcher: &Path, program: &Path) -> bool {
    let mut magic = [0; 4];
    let is_native =
        File::open(launcher).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"\x7fELF";
    is_native && launcher.canonicalize().ok() == program.canonicalize().ok()
}

/// Names the cache entry by all that goes into a probe. That is less for a launcher that `chooses` no other program.
fn key(language: Language, program: &Program, launcher: &Path, chooses: bool) -> String {
    let mut hash = Sha256::new();
    let variables = std::env::vars_os().filter(|(name, _)| chooses && probe::is_launcher_variable(name));
    let variables: BTreeMap<_, _> = variables.collect();
    let user_packages = std::env::home_dir().map(|home| home.join(".local/lib")).filter(|folder| folder.exists());
    hash.update(format!("{launcher:?} {chooses} {variables:?} {user_packages:?} {:?}", std::env::var_os(LIBRARY_PATH)));
    for text in program.files_to_compile().map(|file| file.text).chain(program.probe_arguments.iter().copied()) {
        hash.update(text);
    }
    format!("{language}-{}", crate::hex(&hash.finalize()[..16]))
}

/// Changes when the launcher could choose differently, or the interpreter could have changed.
fn stamp(launcher: &Path, interpreter: &Interpreter) -> String {
    let home = std::env::var_os("HOME").map(PathBuf::from).unwrap_or_default();
    let beside = launcher.ancestors().nth(2).unwrap_or(launcher);
    let choosers = LAUNCHER_FILES_IN_HOME
        .map(|name| home.join(name))
        .into_iter()
        .chain(LAUNCHER_FILES_BESIDE.map(|name| beside.join(name)));
    let mut hash = Sha256::new();
    for path in
        choosers.chain([launcher.to_owned(), interpreter.program.clone()]).chain(interpreter.depends_on.iter().cloned())
    {
        let facts = fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.mtime(), file.mtime_nsec()));
        hash.update(format!("{facts:?}"));
    }
    crate::hex(&hash.finalize())
}

fn parse(report: &[u8], program: &Program, launcher: &Path) -> Option<Interpreter> {
    let facts = &report[memchr::memmem::find(report, MARK)? + MARK.len()..];
    let (facts, mut compiled) = facts.split_at(memchr::memchr(b'\n', facts)? + 1);
    let mut interpreter: Interpreter = serde_json::from_slice(facts).ok()?;
    for (name, size) in std::mem::take(&mut interpreter.sizes) {
        let is_for_cells = program.compiled_cell_files.iter().any(|file| name.starts_with(file.name));
        let files = if is_for_cells { &mut interpreter.cell_files } else { &mut interpreter.wrapper };
        files.push((name, compiled.split_off(..size)?.to_vec()));
    }
    interpreter.cell_files.extend(program.plain_cell_files.iter().map(|file| (file.name.into(), file.text.into())));
    interpreter.wrapper.extend(program.plain_files.iter().map(|file| (file.name.into(), file.text.into())));
    // Only the folders that the interpreter loads from, since a call gets none of the host's variables.
    let is_used = |folder: &&str| fs::canonicalize(folder).is_ok_and(|real| interpreter.libraries.contains(&real));
    let given = std::env::var(LIBRARY_PATH).unwrap_or_default();
    let used: Vec<_> = given.split(':').filter(|folder| folder.starts_with('/')).filter(is_used).collect();
    if !used.is_empty() {
        interpreter.readable.extend(used.iter().map(PathBuf::from));
        interpreter.env.insert(LIBRARY_PATH.into(), used.join(":"));
    }
    interpreter.readable.push(interpreter.program.clone());
    interpreter.stamp = stamp(launcher, &interpreter);
    interpreter.program.is_absolute().then_some(interpreter)
}

fn store(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}
