//! A sandbox's files. A process inside it does the work, so a link leads only where the sandbox's own code could go.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use handler_sandbox::{FileFacts, FileStream};
use rustix::fs::FileType;
use rustix::fs::inotify::ReadFlags;
use tokio::sync::OwnedSemaphorePermit;

use super::{Inside, Sandbox};
use crate::{Error, ErrorKind};

/// How much the paths of one list may add up to, with an allowance for each.
const MAX_LIST: usize = 32 << 20;

/// What a path is. A link counts as what it leads to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// Anything else, such as a FIFO or a link that leads nowhere.
    Other,
}

/// A file or folder in a sandbox. It is untrusted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileEntry {
    /// Its absolute path in the sandbox.
    pub path: PathBuf,
    /// What it is.
    pub kind: FileKind,
    /// Where it points, if it is a link.
    pub link: Option<PathBuf>,
    /// Its size in bytes.
    pub size: u64,
    /// Its permissions, as `chmod` takes them.
    pub mode: u32,
    /// The number of its owner.
    pub user: u32,
    /// The number of its group.
    pub group: u32,
    /// When it was last written.
    pub modified: SystemTime,
}

impl From<FileFacts> for FileEntry {
    fn from(FileFacts { path, link, mode, size, owner: (user, group), modified }: FileFacts) -> Self {
        let kind = match FileType::from_raw_mode(mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Folder,
            _ => FileKind::Other,
        };
        Self { path, kind, link, size, mode: mode & 0o7777, user, group, modified }
    }
}

/// What happened to a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileChangeKind {
    /// It was made, or something was moved there.
    Created,
    /// Its contents were written.
    Written,
    /// It was removed.
    Removed,
    /// It was moved away.
    Renamed,
    /// Its permissions, owner or times changed.
    Attributes,
}

/// A change in a watched folder.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileChange {
    /// The path, relative to that folder.
    pub name: PathBuf,
    /// What happened to it.
    pub kind: FileChangeKind,
}

/// A task that goes on while its stream is held.
struct Task {
    inside: Arc<Inside>,
    doing: String,
    stream: FileStream,
    _room: OwnedSemaphorePermit,
}

/// A file that is being read.
pub struct FileReader(Task, FileEntry);

/// A folder that is being watched, until this is dropped.
pub struct FileWatch(Task);

impl FileReader {
    /// The file, as it was when it was opened.
    pub fn entry(&self) -> &FileEntry {
        &self.1
    }

    /// The next part of its contents, or nothing at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Task { inside, doing, stream, .. } = &mut self.0;
        inside.attempt(doing, stream.next_bytes()).await
    }
}

impl FileWatch {
    /// The next change, or nothing once the folder is gone. It is safe in `select!`, and fails if changes were lost
    /// because too many went unread.
    pub async fn next(&mut self) -> Result<Option<FileChange>, Error> {
        let Task { inside, doing, stream, .. } = &mut self.0;
        let Some(change) = inside.attempt(doing, stream.next_change()).await? else { return Ok(None) };
        let kind = match ReadFlags::from_bits_retain(change.mask) {
            mask if mask.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) => FileChangeKind::Created,
            mask if mask.contains(ReadFlags::DELETE) => FileChangeKind::Removed,
            mask if mask.contains(ReadFlags::MOVED_FROM) => FileChangeKind::Renamed,
            mask if mask.contains(ReadFlags::MODIFY) => FileChangeKind::Written,
            _ => FileChangeKind::Attributes,
        };
        Ok(Some(FileChange { name: change.name, kind }))
    }
}

impl Inside {
    async fn attempt<T>(&self, doing: &str, work: impl Future<Output = io::Result<T>>) -> Result<T, Error> {
        match self.ended.run_until_cancelled(work).await.ok_or_else(|| self.ended_error())? {
            Ok(done) => Ok(done),
            Err(why) if why.raw_os_error() == Some(rustix::io::Errno::NXIO.raw_os_error()) => {
                Err(self.explain(doing, io::Error::other("it is not a regular file")).await)
            }
            Err(why) if why.raw_os_error() == Some(rustix::io::Errno::OVERFLOW.raw_os_error()) => {
                Err(self.explain(doing, io::Error::other("too many changes went unread, and some were lost")).await)
            }
            Err(why) => Err(self.explain(doing, why).await),
        }
    }

    async fn turn_for_files(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.admit()?;
        let turn = self.ended.run_until_cancelled(self.file_tasks.clone().acquire_owned()).await;
        turn.and_then(Result::ok).ok_or_else(|| self.ended_error())
    }

    async fn on_file<T>(&self, verb: &str, path: &Path, work: impl Future<Output = io::Result<T>>) -> Result<T, Error> {
        let _turn = self.turn_for_files().await?;
        self.attempt(&format!("{verb} {}", path.display()), work).await
    }

    pub(in crate::session) async fn stat(&self, path: &Path) -> Result<FileEntry, Error> {
        self.on_file("find", path, self.spawner.stat(path)).await.map(FileEntry::from)
    }

    pub(super) async fn read_file(self: &Arc<Self>, path: &Path) -> Result<FileReader, Error> {
        let (room, doing) = (self.turn_for_files().await?, format!("read {}", path.display()));
        let (facts, stream) = self.attempt(&doing, self.spawner.read(path)).await?;
        Ok(FileReader(Task { inside: self.clone(), doing, stream, _room: room }, facts.into()))
    }
}

/// A relative path, or one that starts with `~`, is taken from [the home](Self::home). The type of an error is
/// `NotFound`, `AlreadyExists`, `IsADirectory`, `NotADirectory`, `PermissionDenied` or `StorageFull` where one fits.
impl Sandbox {
    /// Opens a regular file. Secrets in it are not masked.
    pub async fn read_file(&self, path: &str) -> Result<FileReader, Error> {
        self.inside.read_file(&self.inside.resolve(path)?).await
    }

    /// Creates or replaces a regular file, and makes the folders that lead to it. Gives its absolute path.
    pub async fn write_file(&self, path: &str, contents: &[u8]) -> Result<PathBuf, Error> {
        let path = self.inside.resolve(path)?;
        self.inside.on_file("write", &path, self.inside.spawner.write(&path, contents)).await?;
        Ok(path)
    }

    /// Describes a path.
    pub async fn stat(&self, path: &str) -> Result<FileEntry, Error> {
        self.inside.stat(&self.inside.resolve(path)?).await
    }

    /// What is in a folder, by name. With a `depth` above 1, each folder is followed by its own contents.
    pub async fn list(&self, path: &str, depth: u32) -> Result<Vec<FileEntry>, Error> {
        let path = self.inside.resolve(path)?;
        let list = async {
            let (mut stream, mut entries, mut size) = (self.inside.spawner.list(&path, depth).await?, Vec::new(), 0);
            while let Some(facts) = stream.next_file().await? {
                size += 256 + facts.path.as_os_str().len() + facts.link.as_ref().map_or(0, |it| it.as_os_str().len());
                if size > MAX_LIST {
                    return Ok(None);
                }
                entries.push(facts.into());
            }
            Ok(Some(entries))
        };
        self.inside.on_file("list", &path, list).await?.ok_or_else(|| {
            Error::new(ErrorKind::OutputLimit, format!("{} has too many files to list", path.display()))
                .with_hint("list it to a smaller depth")
        })
    }

    /// Makes a folder that does not exist, and those that lead to it.
    pub async fn make_folder(&self, path: &str) -> Result<(), Error> {
        let path = self.inside.resolve(path)?;
        self.inside.on_file("make", &path, self.inside.spawner.make_folder(&path)).await
    }

    /// Moves a file or folder, and makes the folders that lead to its new name.
    pub async fn rename(&self, from: &str, to: &str) -> Result<(), Error> {
        let (from, to) = (self.inside.resolve(from)?, self.inside.resolve(to)?);
        self.inside.on_file("move", &from, self.inside.spawner.rename(&from, &to)).await
    }

    /// Removes a file, a link, or a folder with all that is in it.
    pub async fn remove(&self, path: &str) -> Result<(), Error> {
        let path = self.inside.resolve(path)?;
        self.inside.on_file("remove", &path, self.inside.spawner.remove(&path)).await
    }

    /// Watches a folder, and with `recursive` the folders in it. No change after this returns is missed.
    pub async fn watch(&self, path: &str, recursive: bool) -> Result<FileWatch, Error> {
        let (inside, path) = (self.inside.clone(), self.inside.resolve(path)?);
        inside.admit()?;
        let (room, doing) = (inside.room_for_process()?, format!("watch {}", path.display()));
        let stream = inside.attempt(&doing, inside.spawner.watch(&path, recursive)).await?;
        Ok(FileWatch(Task { inside, doing, stream, _room: room }))
    }
}
