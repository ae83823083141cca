//! The files and folders that a guest is given.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// A file or folder that a guest can open.
#[derive(Debug, Clone)]
pub struct Mount {
    /// The absolute path by which the guest knows it.
    pub name: String,
    /// Its path on the host, without links.
    pub real: PathBuf,
    /// Whether the guest may change it.
    pub writable: bool,
}

/// A mount that is open.
pub(crate) struct OpenMount {
    pub(crate) mount: Mount,
    pub(crate) file: File,
    pub(crate) is_dir: bool,
}

impl Mount {
    pub(crate) fn open(self) -> io::Result<OpenMount> {
        let opened = (|| {
            let access = if self.writable && !self.real.is_dir() { OFlags::RDWR } else { OFlags::RDONLY };
            let file = open_without_links(&self.real, access | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK)?;
            io::Result::Ok((file.metadata()?.is_dir(), file))
        })();
        match opened {
            Ok((is_dir, file)) => Ok(OpenMount { mount: self, file, is_dir }),
            Err(error) => Err(io::Error::new(error.kind(), format!("cannot open {}: {error}", self.name))),
        }
    }
}

/// A link on the way was planted after the grant was checked.
fn open_without_links(path: &Path, flags: OFlags) -> io::Result<File> {
    match rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        // Old kernels and some containers lack that call, so open one name at a time.
        Err(Errno::NOSYS | Errno::PERM) => {
            let mut folder = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            for name in path.parent().into_iter().flatten().skip(1) {
                let step = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                folder = rustix::fs::openat(&folder, name, step, Mode::empty())?;
            }
            let name = path.file_name().unwrap_or(".".as_ref());
            Ok(rustix::fs::openat(&folder, name, flags | OFlags::NOFOLLOW, Mode::empty())?.into())
        }
        opened => Ok(opened?.into()),
    }
}
