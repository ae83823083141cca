//! The tasks that work on files. Each runs in a confined process, so a link leads only where the tree's code could go.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::tasks::{Facts, MAX_RECORD, Record, Task};
use super::{protocol, sys};

/// A user has a fixed number of watches, which all sandboxes share.
const MAX_WATCHED_FOLDERS: usize = 4096;

pub(crate) fn perform(task: Task, mut host: File) -> io::Result<()> {
    match task {
        Task::Program { .. } => Err(error(sys::EINVAL)),
        Task::Read { path } => {
            let file = open(&path, OpenOptions::new().read(true))?;
            // The path may lead to another file by now.
            let facts = facts(&path, &file.metadata()?);
            let size = facts.size;
            send(&mut host, &Record::File { facts })?;
            // A file that keeps growing is read as far as it went. Those in `/proc` give no size.
            io::copy(&mut file.take(if size == 0 { 1 << 24 } else { size }), &mut host).map(drop)
        }
        Task::Write { path } => {
            make_parent(&path)?;
            io::copy(&mut host, &mut open(&path, OpenOptions::new().write(true).create(true).truncate(true))?).map(drop)
        }
        Task::Stat { path } => describe(&mut host, &path),
        Task::List { path, depth } => list(&mut host, &path, depth),
        Task::MakeFolder { path } => make_parent(&path).and_then(|()| fs::create_dir(&path)),
        Task::Rename { from, to } => {
            from.symlink_metadata()?;
            make_parent(&to)?;
            match fs::rename(&from, &to) {
                // A tree's own folders are separate mounts.
                Err(why) if why.kind() == io::ErrorKind::CrossesDevices => move_by_copy(&from, &to),
                renamed => renamed,
            }
        }
        Task::Remove { path } => remove(&path),
        Task::Watch { path, recursive } => watch(&mut host, &path, recursive),
    }
}

fn error(errno: i32) -> io::Error {
    io::Error::from_raw_os_error(errno)
}

/// Opens a regular file. A FIFO or a device might never end.
fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(sys::O_NONBLOCK as i32).open(path)?;
    match file.metadata()?.file_type() {
        kind if kind.is_file() => Ok(file),
        kind if kind.is_dir() => Err(error(sys::EISDIR)),
        _ => Err(error(sys::ENXIO)),
    }
}

fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// As a rename would, it replaces a file or an empty folder, and only once the copy is whole.
fn move_by_copy(from: &Path, to: &Path) -> io::Result<()> {
    let identity = |path: &Path| path.symlink_metadata().map(|found| (found.dev(), found.ino())).ok();
    // Two mounts can show the same folder.
    if identity(from) == identity(to) {
        return Ok(());
    }
    let parent = to.parent().ok_or(error(sys::EINVAL))?.canonicalize()?;
    if parent.ancestors().any(|folder| identity(folder) == identity(from)) {
        return Err(error(sys::EINVAL));
    }
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let draft = parent.join(format!(".moving-{}-{now}", std::process::id()));
    copy(from, &draft).and_then(|()| fs::rename(&draft, to)).inspect_err(|_| drop(remove(&draft)))?;
    remove(from)
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let found = from.symlink_metadata()?;
    let made = match found.file_type() {
        kind if kind.is_symlink() => return std::os::unix::fs::symlink(from.read_link()?, to),
        kind if kind.is_dir() => {
            fs::create_dir(to)?;
            for entry in fs::read_dir(from)? {
                let name = entry?.file_name();
                copy(&from.join(&name), &to.join(&name))?;
            }
            File::open(to)?
        }
        _ => {
            let (mut source, mut made) = (open(from, OpenOptions::new().read(true))?, File::create_new(to)?);
            io::copy(&mut source, &mut made)?;
            made
        }
    };
    made.set_modified(found.modified()?)?;
    made.set_permissions(fs::Permissions::from_mode(found.mode() & 0o1777))
}

fn make_parent(path: &Path) -> io::Result<()> {
    match path.parent().map_or(Ok(()), fs::create_dir_all) {
        Err(why) if why.kind() == io::ErrorKind::AlreadyExists => Err(error(sys::ENOTDIR)),
        made => made,
    }
}

fn facts(path: &Path, found: &fs::Metadata) -> Facts {
    Facts {
        path: path.into(),
        link: path.read_link().ok(),
        mode: found.mode().into(),
        size: found.len(),
        owner: (found.uid().into(), found.gid().into()),
        modified: (found.mtime().max(0) as u64, found.mtime_nsec() as u64),
    }
}

fn send(host: &mut File, record: &Record) -> io::Result<()> {
    let bytes = protocol::encode(record);
    if bytes.len() > MAX_RECORD {
        return Err(error(sys::ENAMETOOLONG));
    }
    host.write_all(&[&(bytes.len() as u16).to_le_bytes()[..], &bytes].concat())
}

fn describe(host: &mut File, path: &Path) -> io::Result<()> {
    let found = path.metadata().or_else(|_| path.symlink_metadata())?;
    send(host, &Record::File { facts: facts(path, &found) })
}

/// Links to folders are listed, but not entered.
fn list(host: &mut File, folder: &Path, depth: u64) -> io::Result<()> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let listed = describe(host, &entry.path()).and_then(|()| match depth > 1 && entry.file_type()?.is_dir() {
            true => list(host, &entry.path(), depth - 1),
            false => Ok(()),
        });
        match listed {
            // It has just been removed, or is a folder whose contents the tree may not see.
            Err(why) if matches!(why.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {}
            listed => listed?,
        }
    }
    Ok(())
}

struct Watches<'a> {
    inotify: File,
    root: &'a Path,
    recursive: bool,
    /// By inotify's number, relative to the root.
    folders: HashMap<u32, PathBuf>,
}

impl Watches<'_> {
    /// Gives what is in the folder already, if it looks.
    fn add(&mut self, folder: PathBuf, found: &mut Vec<PathBuf>) -> io::Result<()> {
        if self.folders.len() >= MAX_WATCHED_FOLDERS {
            return Err(error(sys::ENOSPC));
        }
        let path = self.root.join(&folder);
        // Landlock does not judge a watch, but it does judge this.
        let entries = fs::read_dir(&path)?;
        self.folders.insert(sys::watch_folder(self.inotify.as_fd(), &path)?, folder.clone());
        for entry in entries.flatten().filter(|_| self.recursive).collect::<Vec<_>>() {
            found.push(folder.join(entry.file_name()));
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.add_if_there(folder.join(entry.file_name()), found)?;
            }
        }
        Ok(())
    }

    fn add_if_there(&mut self, folder: PathBuf, found: &mut Vec<PathBuf>) -> io::Result<()> {
        match self.add(folder, found) {
            Err(why) if why.raw_os_error() == Some(sys::ENOSPC) => Err(why),
            _ => Ok(()),
        }
    }
}

/// Ends when the folder is gone.
fn watch(host: &mut File, root: &Path, recursive: bool) -> io::Result<()> {
    let mut watches = Watches { inotify: sys::inotify()?.into(), root, recursive, folders: HashMap::new() };
    watches.add(PathBuf::new(), &mut Vec::new())?;
    describe(host, root)?;
    let mut buffer = vec![0; 16 << 10];
    while !watches.folders.is_empty() {
        let length = watches.inotify.read(&mut buffer)?;
        let mut events = &buffer[..length];
        // A `struct inotify_event` is four numbers and a padded name.
        while let Some((header, rest)) = events.split_first_chunk::<16>() {
            let (numbers, _) = header.as_chunks::<4>();
            let [number, mask, _, name_length] = [0, 1, 2, 3].map(|index| u32::from_ne_bytes(numbers[index]));
            let (name, rest) = rest.split_at(name_length as usize);
            events = rest;
            if mask & sys::IN_Q_OVERFLOW != 0 {
                return Err(error(sys::EOVERFLOW));
            }
            if mask & sys::IN_IGNORED != 0 {
                watches.folders.remove(&number);
            }
            let name = OsStr::from_bytes(name.split(|byte| *byte == 0).next().unwrap_or_default());
            let Some(folder) = watches.folders.get(&number).filter(|_| !name.is_empty()) else { continue };
            let (name, mut found) = (folder.join(name), Vec::new());
            if recursive && mask & sys::IN_ISDIR != 0 && mask & (sys::IN_CREATE | sys::IN_MOVED_TO) != 0 {
                watches.add_if_there(name.clone(), &mut found)?;
            }
            send(host, &Record::Change { name: name.into(), mask: mask.into() })?;
            // These may have been made before their folder was watched.
            for name in found {
                send(host, &Record::Change { name: name.into(), mask: sys::IN_CREATE.into() })?;
            }
        }
    }
    Ok(())
}
