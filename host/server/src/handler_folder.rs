//! The folder of named handlers. Everything here can block.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use cap_std::fs::{Dir, File, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use handler_host::{Error, ErrorKind, Language, Limits, Request};
use rustix::fs::OFlags;

use crate::handler_names::{self, Found};

/// How many bytes of plugins stay in memory.
const MAX_KEPT: u64 = 256 << 20;
/// A file system's clock is coarse, so a file that changed this recently could change again and show the same time.
const SETTLED: Duration = Duration::from_secs(2);

pub(crate) struct HandlerFolder {
    path: PathBuf,
    /// The names that the operator serves although they do not look like handlers.
    exposed: BTreeSet<String>,
    /// Plugins are megabytes long, so each is read only when its file has changed.
    plugins: Mutex<HashMap<String, (Version, Request)>>,
}

/// What tells one state of a file from the next. No program can set the time of the last change.
#[derive(Clone, Copy, PartialEq)]
struct Version {
    device: u64,
    inode: u64,
    size: u64,
    changed: SystemTime,
}

impl Version {
    fn of(file: &Metadata) -> Self {
        let changed = SystemTime::UNIX_EPOCH + Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
        Self { device: file.dev(), inode: file.ino(), size: file.len(), changed }
    }
}

impl std::fmt::Debug for HandlerFolder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

impl HandlerFolder {
    pub(crate) fn new(folder: &Path, exposed: BTreeSet<String>) -> Result<Self, Error> {
        let path = std::path::absolute(folder).and_then(|absolute| open_folder(&absolute).map(|_| absolute));
        let path = path.map_err(|why| unreadable(ErrorKind::InvalidRequest, folder, &why))?;
        Ok(Self { path, exposed, plugins: Mutex::default() })
    }

    fn find(&self, root: &Dir, name: &str) -> Result<Found, Error> {
        handler_names::find(root, name, self.exposed.contains(name))
    }

    pub(crate) fn list(&self) -> Result<Vec<(String, Language)>, Error> {
        let failed = |why| unreadable(ErrorKind::Unavailable, &self.path, &why);
        let root = open_folder(&self.path).map_err(failed)?;
        let mut stems = BTreeSet::new();
        for entry in root.entries().map_err(failed)? {
            let file = PathBuf::from(entry.map_err(failed)?.file_name());
            // A folder goes by its whole name.
            let names = file.file_stem().into_iter().chain(root.is_dir(&file).then_some(file.as_os_str()));
            stems.extend(names.filter_map(|name| name.to_str()).map(str::to_owned));
        }
        Ok(stems
            .into_iter()
            .filter_map(|name| self.find(&root, &name).ok().map(|found| (name, found.language)))
            .collect())
    }

    pub(crate) fn load(&self, name: &str, limits: &Limits) -> Result<Request, Error> {
        // Opened for each call, so that a deployment may replace the whole folder.
        let root = open_folder(&self.path).map_err(|why| unreadable(ErrorKind::Unavailable, &self.path, &why))?;
        let Found { entry: file_name, language, is_folder } = self.find(&root, name)?;
        if is_folder {
            return Ok(Request::from_folder(self.path.join(name), Some(language)).map_err(blame_operator)?.name(name));
        }
        let is_plugin = language == Language::Wasm;
        let limit = if is_plugin { limits.max_plugin } else { limits.max_source };
        let path = self.path.join(&file_name);
        let failed = |why| unreadable(ErrorKind::Unavailable, &path, &why);
        let (file, version) = open(&root, &file_name, limit).map_err(failed)?;
        if is_plugin && let Some((_, kept)) = self.plugins().get(name).filter(|(kept, _)| *kept == version) {
            return Ok(kept.clone());
        }
        let is_settled = version.changed.elapsed().is_ok_and(|age| age > SETTLED);
        let request = Request::new(language, read(file, version, limit).map_err(failed)?).path(&path).name(name);
        if is_plugin && is_settled {
            self.keep(name, version, request.clone());
        }
        Ok(request)
    }

    fn keep(&self, name: &str, version: Version, request: Request) {
        let mut plugins = self.plugins();
        plugins.remove(name);
        if plugins.values().map(|(kept, _)| kept.size).sum::<u64>() + version.size > MAX_KEPT {
            plugins.clear();
        }
        plugins.insert(name.into(), (version, request));
    }

    fn plugins(&self) -> MutexGuard<'_, HashMap<String, (Version, Request)>> {
        self.plugins.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn open_folder(folder: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(folder, cap_std::ambient_authority())
}

/// What is wrong with a folder's files is no fault of the request.
fn blame_operator(mut error: Error) -> Error {
    if error.kind == ErrorKind::InvalidRequest {
        error.kind = ErrorKind::Unavailable;
    }
    error
}

fn open(root: &Dir, name: &str, limit: u64) -> io::Result<(File, Version)> {
    // Non-blocking, in case a FIFO has just taken the file's place.
    let file = root.open_with(name, OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32))?;
    let version = Version::of(&file.metadata()?);
    if version.size > limit {
        return Err(io::Error::other(format!("it is {} bytes, past the limit of {limit}", version.size)));
    }
    Ok((file, version))
}

fn read(file: File, version: Version, limit: u64) -> io::Result<Vec<u8>> {
    let mut source = Vec::with_capacity(version.size as usize);
    file.take(limit.saturating_add(1)).read_to_end(&mut source)?;
    // The host would blame the request, and so the caller.
    if source.trim_ascii().is_empty() {
        return Err(io::Error::other("it is empty"));
    }
    Ok(source)
}

pub(crate) fn not_found(name: &str) -> Error {
    let shown: String = name.chars().take(256).collect();
    crate::reply::invalid(crate::reply::NOT_FOUND, format!("there is no handler named {shown:?}"))
}

fn unreadable(kind: ErrorKind, path: &Path, why: &io::Error) -> Error {
    Error::new(kind, format!("cannot read handlers from {}: {why}", path.display()))
}
