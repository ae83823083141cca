//! The system calls behind the guest's `fs`. Every path is opened beneath one of its mounts, through `cap-std`.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use cap_std::fs::{Dir, DirBuilder, DirBuilderExt, DirEntry, Metadata, MetadataExt, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::mount::OpenMount;
use crate::state::{self, State};

const MAX_OPEN: usize = 128;
const MAX_READ: usize = 1 << 20;
/// After the standard streams.
const FIRST_DESCRIPTOR: u32 = 3;
/// The modes that a guest may give what it makes. The host must still be able to read and remove it.
const PERMISSIONS: u32 = 0o777;
const OWNERS_FILE: u32 = 0o400;
const OWNERS_FOLDER: u32 = 0o700;

#[derive(Default)]
pub(super) struct Files {
    roots: Option<Vec<Root>>,
    open: HashMap<u32, OpenFile>,
}

struct Root {
    name: PathBuf,
    writable: bool,
    opened: Opened,
}

enum Opened {
    Dir(Dir),
    File(std::fs::File),
}

struct OpenFile {
    file: std::fs::File,
    /// A granted file's descriptor is shared, so its position is kept here.
    position: Option<u64>,
    /// Whether it is a granted file whose writes go to its end.
    appends: bool,
}

#[derive(Deserialize)]
struct Open {
    path: PathBuf,
    read: bool,
    write: bool,
    append: bool,
    create: bool,
    truncate: bool,
    exclusive: bool,
    mode: u32,
}

#[derive(Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
enum Request {
    Open(Open),
    Close { fd: u32 },
    Read { fd: u32, length: usize, position: Option<u64> },
    Write { fd: u32, position: Option<u64> },
    Ftruncate { fd: u32, length: u64 },
    Fstat { fd: u32 },
    Stat { path: PathBuf },
    Lstat { path: PathBuf },
    Access { path: PathBuf, write: bool, run: bool },
    Scandir { path: PathBuf },
    Mkdir { path: PathBuf, mode: u32 },
    Rmdir { path: PathBuf },
    Unlink { path: PathBuf },
    Rename { path: PathBuf, dest: PathBuf },
    Readlink { path: PathBuf },
    Realpath { path: PathBuf },
}

pub(super) enum Answer {
    /// `{"value"}`, or `{"error"}` with an errno.
    Json(Value),
    Bytes(Vec<u8>),
}

pub(super) async fn answer(state: &mut State, request: &str, data: &[u8]) -> wasmtime::Result<Answer> {
    if state.javascript.files.roots.is_none() {
        let mounts = state::open_mounts(state.call.embedder.clone()).await?;
        state.javascript.files.roots = Some(mounts.into_iter().map(Root::new).collect());
    }
    let request = serde_json::from_str(request).map_err(|_| io::Error::from(Errno::INVAL));
    Ok(request.and_then(|request| state.javascript.files.perform(request, data)).unwrap_or_else(|error| {
        // cap-std's own refusal of a path that leaves its folder has no number.
        let errno = if error.kind() == io::ErrorKind::PermissionDenied { Errno::ACCESS } else { Errno::INVAL };
        Answer::Json(json!({ "error": error.raw_os_error().unwrap_or(errno.raw_os_error()) }))
    }))
}

impl Root {
    fn new(OpenMount { mount, file, is_dir }: OpenMount) -> Self {
        let opened = if is_dir { Opened::Dir(Dir::from_std_file(file)) } else { Opened::File(file) };
        Self { name: mount.name.into(), writable: mount.writable, opened }
    }
}

impl Files {
    fn perform(&mut self, request: Request, data: &[u8]) -> io::Result<Answer> {
        let value = match request {
            Request::Open(how) => {
                let free = (FIRST_DESCRIPTOR..).take(MAX_OPEN).find(|fd| !self.open.contains_key(fd));
                let fd = free.ok_or(Errno::MFILE)?;
                self.open.insert(fd, self.open_file(&how)?);
                fd.into()
            }
            Request::Close { fd } => self.open.remove(&fd).map(|_| Value::Null).ok_or(Errno::BADF)?,
            Request::Read { fd, length, position } => return self.file(fd)?.read(length, position).map(Answer::Bytes),
            Request::Write { fd, position } => self.file(fd)?.write(data, position)?.into(),
            Request::Ftruncate { fd, length } => self.file(fd)?.file.set_len(length)?.into(),
            Request::Fstat { fd } => describe(&Metadata::from_file(&self.file(fd)?.file)?),
            Request::Stat { path } => describe(&self.metadata(&path, Dir::metadata)?),
            Request::Lstat { path } => describe(&self.metadata(&path, Dir::symlink_metadata)?),
            Request::Access { path, write, run } => {
                if self.metadata(&path, Dir::metadata)?.mode() & 0o111 == 0 && run {
                    return Err(Errno::ACCESS.into());
                }
                self.locate(&path, write).map(|_| Value::Null)?
            }
            Request::Scandir { path } => {
                let (dir, rest) = self.folder(&path, false)?;
                let entry =
                    |entry: DirEntry| Ok(json!([entry.file_name().to_string_lossy(), entry.metadata()?.mode()]));
                dir.read_dir(rest)?.map(|found| found.and_then(entry)).collect::<io::Result<_>>()?
            }
            Request::Mkdir { path, mode } => {
                let (dir, rest) = self.folder(&path, true)?;
                dir.create_dir_with(rest, DirBuilder::new().mode(mode & PERMISSIONS | OWNERS_FOLDER))?.into()
            }
            Request::Rmdir { path } => self.folder(&path, true).and_then(|(dir, rest)| dir.remove_dir(rest))?.into(),
            Request::Unlink { path } => self.folder(&path, true).and_then(|(dir, rest)| dir.remove_file(rest))?.into(),
            Request::Rename { path, dest } => {
                let ((from_dir, from), (to_dir, to)) = (self.folder(&path, true)?, self.folder(&dest, true)?);
                from_dir.rename(from, to_dir, to)?.into()
            }
            Request::Readlink { path } => {
                let (dir, rest) = self.folder(&path, false)?;
                dir.read_link_contents(rest)?.to_string_lossy().into()
            }
            Request::Realpath { path } => {
                let (root, rest) = self.locate(&path, false)?;
                match &root.opened {
                    Opened::Dir(dir) => root.name.join(dir.canonicalize(rest)?).to_string_lossy().into(),
                    Opened::File(_) => root.name.to_string_lossy().into(),
                }
            }
        };
        Ok(Answer::Json(json!({ "value": value })))
    }

    fn open_file(&self, how: &Open) -> io::Result<OpenFile> {
        let (root, rest) = self.locate(&how.path, how.write || how.append || how.create || how.truncate)?;
        match &root.opened {
            Opened::File(_) if how.exclusive => Err(Errno::EXIST.into()),
            Opened::File(file) => {
                if how.truncate && file.metadata()?.is_file() {
                    file.set_len(0)?;
                }
                Ok(OpenFile { file: file.try_clone()?, position: Some(0), appends: how.append })
            }
            Opened::Dir(dir) => {
                let mut options = OpenOptions::new();
                options.read(how.read).write(how.write).append(how.append).truncate(how.truncate);
                options.create(how.create).create_new(how.exclusive).mode(how.mode & PERMISSIONS | OWNERS_FILE);
                options.custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32);
                Ok(OpenFile { file: dir.open_with(rest, &options)?.into_std(), position: None, appends: false })
            }
        }
    }

    /// The innermost mount that holds a path, and the path within it. Whatever lies in none does not exist.
    fn locate<'a>(&self, path: &'a Path, write: bool) -> io::Result<(&Root, &'a Path)> {
        let holders = self.roots.iter().flatten().filter_map(|root| Some((root, path.strip_prefix(&root.name).ok()?)));
        let (root, rest) = holders.min_by_key(|(_, rest)| rest.as_os_str().len()).ok_or(Errno::NOENT)?;
        match (&root.opened, rest.as_os_str().is_empty()) {
            _ if write && !root.writable => Err(Errno::ROFS.into()),
            (_, true) => Ok((root, Path::new("."))),
            (Opened::Dir(_), false) => Ok((root, rest)),
            (Opened::File(_), false) => Err(Errno::NOTDIR.into()),
        }
    }

    fn folder<'a>(&self, path: &'a Path, write: bool) -> io::Result<(&Dir, &'a Path)> {
        match self.locate(path, write)? {
            (Root { opened: Opened::Dir(dir), .. }, rest) => Ok((dir, rest)),
            _ => Err(Errno::NOTDIR.into()),
        }
    }

    fn metadata<'a>(&self, path: &'a Path, look: fn(&Dir, &'a Path) -> io::Result<Metadata>) -> io::Result<Metadata> {
        match self.locate(path, false)? {
            (Root { opened: Opened::Dir(dir), .. }, rest) => look(dir, rest),
            (Root { opened: Opened::File(file), .. }, _) => Metadata::from_file(file),
        }
    }

    fn file(&mut self, fd: u32) -> io::Result<&mut OpenFile> {
        Ok(self.open.get_mut(&fd).ok_or(Errno::BADF)?)
    }
}

impl OpenFile {
    fn read(&mut self, length: usize, position: Option<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length.min(MAX_READ)];
        let count = match position.or(self.position) {
            Some(at) => self.file.read_at(&mut bytes, at)?,
            None => self.file.read(&mut bytes)?,
        };
        if let (None, Some(own)) = (position, &mut self.position) {
            *own += count as u64;
        }
        bytes.truncate(count);
        Ok(bytes)
    }

    fn write(&mut self, bytes: &[u8], position: Option<u64>) -> io::Result<()> {
        let end = if self.appends { Some(self.file.metadata()?.len()) } else { None };
        let Some(at) = end.or(position).or(self.position) else { return self.file.write_all(bytes) };
        self.file.write_all_at(bytes, at)?;
        if let (None, Some(own)) = (position, &mut self.position) {
            *own = at + bytes.len() as u64;
        }
        Ok(())
    }
}

fn describe(file: &Metadata) -> Value {
    let milliseconds = |seconds: i64, nanoseconds: i64| seconds as f64 * 1e3 + nanoseconds as f64 / 1e6;
    let born = file.created().ok().and_then(|born| born.into_std().duration_since(UNIX_EPOCH).ok());
    json!({
        "dev": file.dev(),
        "ino": file.ino(),
        "mode": file.mode(),
        "nlink": file.nlink(),
        "uid": file.uid(),
        "gid": file.gid(),
        "rdev": file.rdev(),
        "blksize": file.blksize(),
        "size": file.size(),
        "blocks": file.blocks(),
        "atimeMs": milliseconds(file.atime(), file.atime_nsec()),
        "mtimeMs": milliseconds(file.mtime(), file.mtime_nsec()),
        "ctimeMs": milliseconds(file.ctime(), file.ctime_nsec()),
        "birthtimeMs": born.unwrap_or_default().as_secs_f64() * 1e3,
    })
}
