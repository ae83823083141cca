//! Sets of packages on disk.
//!
//! A set is the folder `KEY`, with its record and its `files`. It is built as `KEY.partial` and renamed, by whoever
//! holds `KEY.lock`. Whoever uses a set holds a shared lock on its record, which keeps it from being pruned.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::language::PackageRules;

/// The version of the record and of the folders' layout.
pub(super) const FORMAT: u32 = 1;
pub(super) const KEY_LENGTH: usize = 32;
pub(super) const FILES: &str = "files";
const RECORD: &str = "record.json";

/// What an installer found.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Contents {
    pub(super) installer: String,
    /// The version of every package, those that others need included.
    pub(super) resolved: BTreeMap<String, String>,
    /// What importing the requested packages means.
    pub(super) modules: Vec<String>,
    /// The top-level modules of each Python package that has native code.
    pub(super) native: BTreeMap<String, Vec<String>>,
    /// The npm packages whose install scripts were not run.
    pub(super) skipped_scripts: Vec<String>,
    /// The packages whose newest version would have needed a build, and that version.
    pub(super) passed_over: BTreeMap<String, String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Record {
    pub(super) version: u32,
    pub(super) target: String,
    pub(super) requested: Vec<String>,
    pub(super) bytes: u64,
    pub(super) contents: Contents,
}

/// A set of packages in the cache, as [`crate::Host::package_sets`] lists it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct PackageSet {
    /// The name of its folder.
    pub id: String,
    /// What it was installed for, such as `Python 3.12`.
    pub target: String,
    /// The packages that were asked for.
    pub requested: Vec<String>,
    /// The version of every package in it, by name.
    pub resolved: BTreeMap<String, String>,
    /// `uv`, `pip` or `npm`.
    pub installer: String,
    /// The size of its files.
    pub bytes: u64,
    /// When a host last took it up or let go of it.
    pub last_used: SystemTime,
    /// Whether a call or a warm process, of any host, has it now.
    pub in_use: bool,
}

/// A set that stays in place for as long as this value lives.
pub(crate) struct Set {
    rules: &'static PackageRules,
    pub(super) record: Record,
    files: PathBuf,
    hold: File,
    /// Whether it has files that are meant to run as the interpreter starts.
    pub(crate) has_startup_files: bool,
    /// True only for the guest that compiles it.
    #[cfg_attr(not(feature = "wasi"), allow(dead_code))]
    pub(crate) writable: bool,
}

impl Set {
    /// The folder that a call must be able to read, without links.
    pub(crate) fn folder(&self) -> &Path {
        &self.files
    }

    /// The version of every package in it, by name.
    pub(crate) fn resolved(&self) -> &BTreeMap<String, String> {
        &self.record.contents.resolved
    }

    /// The variable that makes the interpreter find the set: its name, and its value with `own` folders added.
    pub(crate) fn search_path(&self, own: impl FnOnce(&str) -> Option<String>) -> (&'static str, String) {
        let (name, folder) = (self.rules.search_variable, self.rules.search_entry(&self.files));
        let hook = self.rules.startup_files.filter(|_| self.has_startup_files).map(|(_, hook)| self.files.join(hook));
        let ours = [folder].into_iter().chain(hook).map(|folder| folder.to_string_lossy().into_owned());
        let folders: Vec<_> = own(name).into_iter().chain(ours).collect();
        (name, folders.join(":"))
    }

    /// Whether nobody has removed it by hand.
    pub(super) fn exists(&self) -> bool {
        self.hold.metadata().is_ok_and(|record| record.nlink() > 0)
    }
}

impl PartialEq for Set {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Set {}

impl Drop for Set {
    fn drop(&mut self) {
        let _ = self.hold.set_modified(SystemTime::now());
    }
}

#[derive(Clone)]
pub(super) struct Store(pub(super) PathBuf);

impl Store {
    /// The set, if it is there and whole.
    pub(super) fn open(&self, key: &str, rules: &'static PackageRules) -> io::Result<Option<Set>> {
        let path = self.0.join(key).join(RECORD);
        let hold = match File::open(&path) {
            Err(why) if matches!(why.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            opened => opened?,
        };
        check_private(&self.0)?;
        let is_in_place = || Some(path.metadata().ok()?.ino() == hold.metadata().ok()?.ino());
        // A listing or a prune has the lock for a moment only.
        hold.lock_shared()?;
        if is_in_place() != Some(true) {
            return Ok(None);
        }
        let (Some(record), Ok(files)) = (read(&hold), path.with_file_name(FILES).canonicalize()) else {
            return Ok(None);
        };
        // This fails in a read-only cache, which nobody prunes.
        let _ = hold.set_modified(SystemTime::now());
        let has_startup_files = rules.startup_files.is_some_and(|(extension, _)| {
            let mut entries = files.read_dir().into_iter().flatten().flatten();
            entries.any(|entry| entry.path().extension().is_some_and(|own| own == extension))
        });
        Ok(Some(Set { rules, record, files, hold, has_startup_files, writable: false }))
    }

    /// The sole right to build or remove a set, unless somebody has it.
    pub(super) fn claim(&self, key: &str) -> io::Result<Option<Claim>> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        check_private(&self.0)?;
        let folder = self.0.canonicalize()?.join(key);
        let lock = File::create(folder.with_extension("lock"))?;
        // The last holder removes the file, and a lock on a removed file excludes nobody.
        let ours = match lock.try_lock() {
            Ok(()) => lock.metadata()?.nlink() > 0,
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Error(why)) => return Err(why),
        };
        Ok(ours.then(|| Claim { partial: folder.with_extension("partial"), folder, lock }))
    }

    fn keys(&self) -> io::Result<BTreeSet<String>> {
        let entries = match fs::read_dir(&self.0) {
            Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
            entries => entries?,
        };
        let stems = entries.flatten().filter_map(|entry| Some(entry.path().file_stem()?.to_str()?.to_owned()));
        Ok(stems.filter(|stem| stem.len() == KEY_LENGTH && stem.bytes().all(|byte| byte.is_ascii_hexdigit())).collect())
    }

    /// Describes a set. Unless it is in use, nobody can take it up while the file is open.
    fn inspect(&self, key: &str) -> Option<(PackageSet, File)> {
        let file = File::open(self.0.join(key).join(RECORD)).ok()?;
        let unknown = || Record { target: "an unknown format".into(), ..Record::default() };
        let Record { target, requested, bytes, contents, .. } = read(&file).unwrap_or_else(unknown);
        let Contents { installer, resolved, .. } = contents;
        let (last_used, in_use) = (file.metadata().ok()?.modified().ok()?, file.try_lock().is_err());
        Some((PackageSet { id: key.into(), target, requested, resolved, installer, bytes, last_used, in_use }, file))
    }

    pub(super) fn list(&self) -> io::Result<Vec<PackageSet>> {
        let mut sets: Vec<_> = self.keys()?.iter().filter_map(|key| Some(self.inspect(key)?.0)).collect();
        sets.sort_by_key(|set| std::cmp::Reverse(set.last_used));
        Ok(sets)
    }

    /// Also clears away what interrupted installs left.
    pub(super) fn prune(&self, unused_for: Duration) -> io::Result<Vec<PackageSet>> {
        let is_old = |set: &PackageSet| set.last_used.elapsed().unwrap_or_default() >= unused_for;
        self.keys()?.iter().filter_map(|key| self.remove_if(key, is_old).transpose()).collect()
    }

    /// Removes the least recently used sets until the others fit in `limit` bytes, or only sets in use are left.
    pub(super) fn trim(&self, limit: u64) -> io::Result<()> {
        let mut sets = self.list()?;
        let mut total: u64 = sets.iter().map(|set| set.bytes).sum();
        while total > limit
            && let Some(oldest) = sets.pop()
        {
            total -= self.remove_if(&oldest.id, |_| true)?.map_or(0, |_| oldest.bytes);
        }
        Ok(())
    }

    /// Leaves alone a set that is in use or being installed.
    fn remove_if(&self, key: &str, may_go: impl Fn(&PackageSet) -> bool) -> io::Result<Option<PackageSet>> {
        let Some(claim) = self.claim(key)? else { return Ok(None) };
        claim.clear()?;
        let removed = match self.inspect(key) {
            Some((set, _)) if set.in_use || !may_go(&set) => None,
            found => {
                claim.set_aside()?;
                found.map(|(set, _)| set)
            }
        };
        claim.clear().map(|()| removed)
    }
}

/// The right to build or remove one set. The kernel releases it if this process dies.
pub(super) struct Claim {
    folder: PathBuf,
    pub(super) partial: PathBuf,
    lock: File,
}

impl Claim {
    /// Removes the set, all at once as far as others can tell.
    fn set_aside(&self) -> io::Result<()> {
        unless_missing(fs::rename(&self.folder, &self.partial))
    }

    fn clear(&self) -> io::Result<()> {
        unless_missing(fs::remove_dir_all(&self.partial))
    }

    /// Starts from an empty folder. What is in the set's place is damaged, or it would have been used.
    pub(super) fn begin(&self) -> io::Result<()> {
        self.clear()?;
        self.set_aside()?;
        self.clear()?;
        fs::create_dir_all(self.partial.join(FILES))
    }

    /// The set as it stands, before it is committed.
    pub(super) fn preview(&self, rules: &'static PackageRules, writable: bool) -> io::Result<Set> {
        let (files, hold) = (self.partial.join(FILES), self.lock.try_clone()?);
        Ok(Set { rules, record: Record::default(), files, hold, has_startup_files: false, writable })
    }

    pub(super) fn commit(&self, mut record: Record) -> io::Result<()> {
        record.bytes = settle(&self.partial.join(FILES))?;
        let file = File::create(self.partial.join(RECORD))?;
        serde_json::to_writer_pretty(&file, &record)?;
        // After a power cut, a record must not stand beside files that never reached the disk.
        rustix::fs::syncfs(&file)?;
        fs::rename(&self.partial, &self.folder)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.partial);
        let _ = fs::remove_file(self.folder.with_extension("lock"));
    }
}

/// Whoever can write to a cache chooses the code that sees every call's input and secrets.
pub(crate) fn check_private(folder: &Path) -> io::Result<()> {
    let folder = folder.metadata()?;
    if folder.mode() & 0o022 != 0 || ![0, rustix::process::geteuid().as_raw()].contains(&folder.uid()) {
        return Err(io::Error::other("other users can write to it"));
    }
    Ok(())
}

fn unless_missing(done: io::Result<()>) -> io::Result<()> {
    done.or_else(|why| if why.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(why) })
}

fn read(mut file: &File) -> Option<Record> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    serde_json::from_slice::<Record>(&bytes).ok().filter(|record| record.version == FORMAT)
}

/// Takes the right to write, and any set-id bit, from every file. Gives their size.
fn settle(folder: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            bytes += settle(&entry.path())?;
        } else if metadata.is_file() {
            rustix::fs::chmod(entry.path(), rustix::fs::Mode::from_raw_mode(metadata.mode() & 0o555))?;
            bytes += metadata.len();
        }
    }
    Ok(bytes)
}
