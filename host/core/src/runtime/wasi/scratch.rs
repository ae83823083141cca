//! A guest's scratch folders. Most calls never name a path, so the folders are only made for those that do.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cap_std::fs::{Dir, Permissions, PermissionsExt};

use crate::output::files::{self, HandedIn};
use crate::output::limits::scratch_error;
use crate::runtime::job::{Ending, Job};
use crate::{Error, Remedy, Request, blocking, lock};

const PREFIX: &str = "wasi-";
const MEASURE_EVERY: Duration = Duration::from_millis(50);
/// What a file or folder counts as at least, so that the limit also bounds their number.
const ENTRY_BYTES: u64 = 4096;
/// A guest's folder is locked just after it is made, so one that is older than this and not locked has lost its host.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);

/// The folder that holds this user's scratch folders.
pub(super) struct ScratchRoot {
    temp_dir: PathBuf,
    path: OnceLock<PathBuf>,
    swept: AtomicBool,
}

/// One call's folders. Dropping it removes them.
pub(super) struct Scratch {
    folder: PathBuf,
    state: Mutex<State>,
}

enum State {
    Unmade,
    /// Holds the lock that shows other hosts that the folder is in use, where folders can be locked.
    Made(Option<File>),
    Removed,
}

impl ScratchRoot {
    pub(super) fn new(temp_dir: PathBuf) -> Self {
        Self { temp_dir, path: OnceLock::new(), swept: AtomicBool::new(false) }
    }

    pub(super) fn path(&self) -> io::Result<PathBuf> {
        if let Some(path) = self.path.get() {
            return Ok(path.clone());
        }
        let found = handler_sandbox::scratch_root(&self.temp_dir)?;
        Ok(self.path.get_or_init(|| found).clone())
    }

    /// Removes what killed hosts have left, the first time that it is called.
    pub(super) async fn sweep(&self) {
        if self.swept.swap(true, Ordering::Relaxed) {
            return;
        }
        // Mostly there is no root, and then no thread is needed.
        if let Some(root) = self.path().ok().filter(|root| check_root(root).is_ok()) {
            let swept = blocking(move || {
                remove_abandoned(&root);
                Ok(())
            });
            self.swept.store(swept.await.is_ok(), Ordering::Relaxed);
        }
    }

    /// Names a call's folders, and makes nothing.
    pub(super) fn reserve(&self) -> io::Result<Arc<Scratch>> {
        let folder = self.path()?.join(format!("{PREFIX}{:016x}", u64::from_ne_bytes(handler_sandbox::random_bytes())));
        Ok(Arc::new(Scratch { folder, state: Mutex::new(State::Unmade) }))
    }

    /// The temp folder's name if a scratch folder can be made there, or else why not. This blocks.
    pub(super) fn probe(self: &Arc<Self>) -> Result<String, String> {
        let made = self.reserve().and_then(|scratch| scratch.make().map(|()| scratch.remove()));
        let temp_dir = self.temp_dir.display();
        made.map(|()| temp_dir.to_string()).map_err(|why| format!("cannot use {temp_dir}: {why}"))
    }

    pub(super) async fn hand_in(&self, scratch: Option<&Arc<Scratch>>, request: &Request) -> Result<HandedIn, Error> {
        let (files, modules) = (request.files.clone(), request.module_files());
        if files.is_empty() && modules.is_empty() {
            return Ok(HandedIn::new());
        }
        let temp_dir = self.temp_dir.clone();
        let missing = move |why: io::Error| {
            Error::unavailable(format!(
                "files and modules need a scratch folder, but {} is unusable: {why}",
                temp_dir.display()
            ))
            .with_remedies([
                Remedy::on_machine("start the host with TMPDIR set to a writable folder"),
                Remedy::Read(None),
            ])
            .caused_by(&why)
        };
        let scratch = scratch.ok_or_else(|| missing(io::ErrorKind::NotFound.into()))?.clone();
        let hand_in = move || {
            let open = |folder: PathBuf| scratch.make().and_then(|()| open(&folder)).map_err(&missing);
            files::hand_in(&modules, &open(scratch.temp())?)?;
            files::hand_in(&files, &open(scratch.work())?)
        };
        blocking(hand_in).await
    }
}

impl Scratch {
    /// The working directory, `HOME` and `TMPDIR`.
    pub(super) fn folders(&self) -> [PathBuf; 3] {
        ["work", "home", "tmp"].map(|name| self.folder.join(name))
    }

    pub(super) fn work(&self) -> PathBuf {
        self.folder.join("work")
    }

    pub(super) fn temp(&self) -> PathBuf {
        self.folder.join("tmp")
    }

    fn root(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    fn is_made(&self) -> bool {
        matches!(*lock(&self.state), State::Made(_))
    }

    /// Makes the folders, unless they are there. This blocks.
    pub(super) fn make(&self) -> io::Result<()> {
        let mut state = lock(&self.state);
        match *state {
            State::Made(_) => return Ok(()),
            State::Removed => return Err(io::Error::other("the call has ended")),
            State::Unmade => make_in_root(self.root(), &self.folder)?,
        }
        *state = State::Made(handler_sandbox::hold_folder(&self.folder));
        self.folders().iter().try_for_each(fs::create_dir)
    }

    /// Resolves once the folders hold more than `limit` bytes.
    pub(super) async fn overflow(scratch: Option<&Arc<Self>>, limit: u64) -> Error {
        let Some(scratch) = scratch else { return std::future::pending().await };
        let mut pause = MEASURE_EVERY;
        loop {
            tokio::time::sleep(pause).await;
            if scratch.is_made() {
                let (folder, started) = (scratch.folder.clone(), Instant::now());
                match blocking(move || Ok(is_past(&folder, limit))).await {
                    Ok(false) => {}
                    Ok(true) => return scratch_error(limit),
                    // A guest that cannot be measured has no limit, so it must stop.
                    Err(error) => return error,
                }
                // Measuring many files is slow, so it is then done less often.
                pause = (started.elapsed() * 10).clamp(MEASURE_EVERY, MEASURE_EVERY * 10);
            }
        }
    }

    /// Delivers the files that the call made, and removes the folders or keeps the working directory.
    pub(super) async fn finish(self: Arc<Self>, job: &Job, handed_in: HandedIn, ending: &mut Ending) {
        let keep = job.policy.keep;
        if !keep && !self.is_made() {
            return;
        }
        let (scratch, limit) = (self.clone(), job.policy.limits.scratch);
        let work = blocking(move || match scratch.make().and_then(|()| open(&scratch.work())) {
            Ok(_) if is_past(&scratch.folder, limit) => Err(scratch_error(limit)),
            work => Ok(work.ok()),
        });
        let files = match work.await {
            Ok(Some(work)) => job.collect_files(work, handed_in).await,
            Ok(None) => Ok(Vec::new()),
            Err(error) => Err(error),
        };
        let removed = blocking(move || {
            let name = self.folder.file_name().unwrap_or_default().display();
            let kept = keep.then(|| self.root().join(format!("{}{name}", handler_sandbox::KEPT)));
            let kept = kept.filter(|kept| fs::rename(self.work(), kept).is_ok());
            self.remove();
            Ok(kept)
        });
        ending.kept = removed.await.unwrap_or_default();
        match files {
            Ok(files) => ending.files = files,
            Err(error) => ending.fail(error),
        }
    }

    fn remove(&self) {
        let state = std::mem::replace(&mut *lock(&self.state), State::Removed);
        if let State::Made(_held) = state {
            let _ = remove_tree(&self.folder);
            // This fails while other calls have folders there.
            let _ = fs::remove_dir(self.root());
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.remove();
    }
}

fn open(folder: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(folder, cap_std::ambient_authority())
}

fn check_root(root: &Path) -> io::Result<()> {
    let found = root.symlink_metadata()?;
    let is_ours = found.is_dir() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0;
    if is_ours { Ok(()) } else { Err(io::Error::other(format!("another user has taken {}", root.display()))) }
}

fn make_in_root(root: &Path, folder: &Path) -> io::Result<()> {
    let make = |path| DirBuilder::new().mode(0o700).create(path);
    loop {
        match make(root) {
            Err(why) if why.kind() != io::ErrorKind::AlreadyExists => return Err(why),
            _ => {}
        }
        // With our folder in it the root can no longer be removed, so the second check holds from then on.
        match check_root(root).and_then(|()| make(folder)).and_then(|()| check_root(root)) {
            // Another call has just removed the empty root.
            Err(why) if why.kind() == io::ErrorKind::NotFound => {}
            made => return made,
        }
    }
}

fn remove_abandoned(root: &Path) {
    for (name, _lock) in handler_sandbox::abandoned_folders(root) {
        let _ = remove_tree(&root.join(name));
    }
    // Earlier releases lock a guest's folder too, but do not mark it.
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let age = entry.metadata().and_then(|folder| folder.modified()).ok().and_then(|made| made.elapsed().ok());
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && age.is_some_and(|age| age > ABANDONED_AFTER)
            && let Ok(folder) = File::open(entry.path())
            && folder.try_lock().is_ok()
        {
            let _ = remove_tree(&entry.path());
        }
    }
    // This fails while other calls have folders there.
    let _ = fs::remove_dir(root);
}

/// Moves inner folders to the top before it empties them, so that no depth is too great.
fn remove_tree(path: &Path) -> io::Result<()> {
    let top = open(path)?;
    let mut pending = Vec::new();
    let empty = |folder: &Dir, pending: &mut Vec<String>| {
        // Listed first, as what is moved to the top must not be found there again.
        for entry in folder.entries()?.collect::<io::Result<Vec<_>>>()? {
            let found = entry.metadata()?;
            if !found.is_dir() {
                entry.remove_file()?;
                continue;
            }
            // A killed host's process may have closed a folder to its owner.
            if found.permissions().mode() & 0o700 != 0o700 {
                folder.set_permissions(entry.file_name(), Permissions::from_mode(0o700))?;
            }
            let moved = format!("{:016x}", u64::from_ne_bytes(handler_sandbox::random_bytes()));
            folder.rename(entry.file_name(), &top, &moved)?;
            pending.push(moved);
        }
        io::Result::Ok(())
    };
    empty(&top, &mut pending)?;
    while let Some(name) = pending.pop() {
        empty(&top.open_dir(&name)?, &mut pending)?;
        top.remove_dir(name)?;
    }
    fs::remove_dir(path)
}

/// Whether a folder takes more than `limit` bytes. One that is too deep to measure does.
fn is_past(path: &Path, limit: u64) -> bool {
    let Ok(top) = open(path) else { return false };
    let (mut total, mut pending) = (removed_but_open(path), vec![PathBuf::from(".")]);
    while let Some(folder) = pending.pop().filter(|_| total <= limit) {
        let entries = match top.read_dir(&folder) {
            Ok(entries) => entries,
            Err(why) if why.kind() == io::ErrorKind::InvalidFilename => return true,
            // The guest has just changed it.
            Err(_) => continue,
        };
        for (entry, found) in entries.flatten().filter_map(|entry| Some((entry.file_name(), entry.metadata().ok()?))) {
            let is_ours = folder.as_os_str() == ".";
            total = total.saturating_add(if is_ours { 0 } else { found.len().max(ENTRY_BYTES) });
            pending.extend(found.is_dir().then(|| folder.join(entry)));
        }
    }
    total > limit
}

/// The size of the temporary files that no longer have a name. The guest's descriptors are this process's own.
fn removed_but_open(folder: &Path) -> u64 {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().map(|entry| entry.path());
    let ours = descriptors.filter(|link| link.read_link().is_ok_and(|file| file.starts_with(folder)));
    let nameless = ours.filter_map(|link| link.metadata().ok()).filter(|file| file.nlink() == 0);
    nameless.fold(0, |total, file| total.saturating_add(file.len()))
}
