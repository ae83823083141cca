//! Work on a running tree's files. A process inside the tree does it, so the host opens none of their paths.
//!
//! Errors are those of the system call that failed, or of [`Spawner::spawn`].

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;

use crate::tasks::{MAX_RECORD, Record, Task};
use crate::{Child, Spawner, protocol};

/// What is known of a file. For a link that leads somewhere, all but the path are its target's.
#[derive(Debug, Clone)]
pub struct FileFacts {
    /// Its path inside the tree.
    pub path: PathBuf,
    /// Where it points, if it is a link.
    pub link: Option<PathBuf>,
    /// Its type and permissions.
    pub mode: u32,
    /// Its size in bytes.
    pub size: u64,
    /// Its user and group.
    pub owner: (u32, u32),
    /// When it was last written.
    pub modified: SystemTime,
}

/// A change in a watched folder.
#[derive(Debug, Clone)]
pub struct Change {
    /// Relative to that folder.
    pub name: PathBuf,
    /// As inotify gives it.
    pub mask: u32,
}

/// What a task writes. Dropping it ends the task.
pub struct FileStream {
    child: Child,
    output: BufReader<pipe::Receiver>,
    /// The part of a record that has come so far.
    record: Vec<u8>,
}

async fn finish(child: &Child) -> io::Result<()> {
    match child.wait().await.ok_or(io::ErrorKind::NotConnected)?.code() {
        Some(0) => Ok(()),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
        None => Err(io::Error::other("the process that did it was killed")),
    }
}

impl Spawner {
    async fn stream(&self, task: Task) -> io::Result<FileStream> {
        let (ours, theirs) = io::pipe()?;
        let child = self.start(task, &[theirs.as_fd()]).await?;
        let output = BufReader::with_capacity(64 << 10, pipe::Receiver::from_owned_fd(ours.into())?);
        Ok(FileStream { child, output, record: Vec::new() })
    }

    async fn open(&self, task: Task) -> io::Result<(FileFacts, FileStream)> {
        let mut stream = self.stream(task).await?;
        Ok((stream.next_file().await?.ok_or(io::ErrorKind::InvalidData)?, stream))
    }

    async fn perform(&self, task: Task) -> io::Result<()> {
        finish(&self.stream(task).await?.child).await
    }

    /// Opens a regular file, for [`FileStream::next_bytes`].
    pub async fn read(&self, path: &Path) -> io::Result<(FileFacts, FileStream)> {
        self.open(Task::Read { path: path.into() }).await
    }

    /// Creates or replaces a regular file, and makes the folders that lead to it.
    pub async fn write(&self, path: &Path, contents: &[u8]) -> io::Result<()> {
        let (theirs, ours) = io::pipe()?;
        let child = self.start(Task::Write { path: path.into() }, &[theirs.as_fd()]).await?;
        drop(theirs);
        let written = pipe::Sender::from_owned_fd(ours.into())?.write_all(contents).await;
        finish(&child).await.and(written)
    }

    /// Describes a path.
    pub async fn stat(&self, path: &Path) -> io::Result<FileFacts> {
        Ok(self.open(Task::Stat { path: path.into() }).await?.0)
    }

    /// Lists a folder to this depth, for [`FileStream::next_file`].
    pub async fn list(&self, path: &Path, depth: u32) -> io::Result<FileStream> {
        self.stream(Task::List { path: path.into(), depth: depth.into() }).await
    }

    /// Makes a folder that does not exist, and those that lead to it.
    pub async fn make_folder(&self, path: &Path) -> io::Result<()> {
        self.perform(Task::MakeFolder { path: path.into() }).await
    }

    /// Moves a file or folder, and makes the folders that lead to the new name.
    pub async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.perform(Task::Rename { from: from.into(), to: to.into() }).await
    }

    /// Removes a file, a link, or a folder with all that is in it.
    pub async fn remove(&self, path: &Path) -> io::Result<()> {
        self.perform(Task::Remove { path: path.into() }).await
    }

    /// Watches a folder, for [`FileStream::next_change`]. No change after this returns is missed.
    pub async fn watch(&self, path: &Path, recursive: bool) -> io::Result<FileStream> {
        Ok(self.open(Task::Watch { path: path.into(), recursive }).await?.1)
    }
}

/// Each of these gives nothing once the task has succeeded, and is safe in `select!`.
impl FileStream {
    async fn next_record(&mut self) -> io::Result<Option<Record>> {
        loop {
            let length = self.record.first_chunk().map(|bytes| usize::from(u16::from_le_bytes(*bytes)));
            let missing = 2 + length.unwrap_or(0).min(MAX_RECORD) - self.record.len();
            if missing == 0 {
                let record = protocol::decode(&std::mem::take(&mut self.record)[2..]);
                return record.map(Some).ok_or(io::ErrorKind::InvalidData.into());
            }
            if (&mut self.output).take(missing as u64).read_buf(&mut self.record).await? == 0 {
                return finish(&self.child).await.map(|()| None);
            }
        }
    }

    /// The next file of a list.
    pub async fn next_file(&mut self) -> io::Result<Option<FileFacts>> {
        let Some(record) = self.next_record().await? else { return Ok(None) };
        let Record::File { facts } = record else { return Err(io::ErrorKind::InvalidData.into()) };
        // A forged time must not overflow, nor pass the year 9999.
        let since = Duration::new(facts.modified.0.min(1 << 37), facts.modified.1.min(999_999_999) as u32);
        Ok(Some(FileFacts {
            path: facts.path,
            link: facts.link,
            mode: facts.mode as u32,
            size: facts.size,
            owner: (facts.owner.0 as u32, facts.owner.1 as u32),
            modified: SystemTime::UNIX_EPOCH + since,
        }))
    }

    /// The next change in a watched folder.
    pub async fn next_change(&mut self) -> io::Result<Option<Change>> {
        match self.next_record().await? {
            Some(Record::Change { name, mask }) => Ok(Some(Change { name: name.into(), mask: mask as u32 })),
            Some(Record::File { .. }) => Err(io::ErrorKind::InvalidData.into()),
            None => Ok(None),
        }
    }

    /// The next part of a file's contents.
    pub async fn next_bytes(&mut self) -> io::Result<Option<Vec<u8>>> {
        let bytes = self.output.fill_buf().await?.to_vec();
        self.output.consume(bytes.len());
        if bytes.is_empty() { finish(&self.child).await.map(|()| None) } else { Ok(Some(bytes)) }
    }
}
