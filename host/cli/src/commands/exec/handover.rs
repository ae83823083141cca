//! Copies a set of packages to the process of `--user`, who cannot read our cache and may have none.
//!
//! The list of files is part of the order, and their contents follow it on the same pipe.

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use handler_host::Language;
use handler_host::workspace::Installed;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt};

#[derive(Serialize, Deserialize)]
pub(super) struct Parcel {
    language: String,
    pub(super) interpreter: PathBuf,
    folder: PathBuf,
    files: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: PathBuf,
    size: u64,
    mode: u32,
    /// Python's compiled files are stale unless their sources keep this.
    modified: SystemTime,
}

impl Parcel {
    pub(super) fn list(Installed { language, interpreter, folder }: Installed) -> io::Result<Self> {
        let (mut files, mut pending) = (Vec::new(), vec![PathBuf::new()]);
        while let Some(within) = pending.pop() {
            for entry in fs::read_dir(folder.join(&within))? {
                let entry = entry?;
                let (name, found) = (within.join(entry.file_name()), entry.metadata()?);
                if found.is_dir() {
                    pending.push(name);
                } else if found.is_file() {
                    let mode = found.permissions().mode();
                    files.push(Entry { name, size: found.len(), mode, modified: found.modified()? });
                }
            }
        }
        Ok(Self { language: language.as_str().into(), interpreter, folder, files })
    }

    pub(super) fn is_for(&self, language: Language) -> bool {
        self.language == language.as_str()
    }

    pub(super) async fn send(&self, pipe: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        for file in &self.files {
            let contents = fs::read(self.folder.join(&file.name))?;
            if contents.len() as u64 != file.size {
                return Err(io::Error::other(format!("{} has changed", file.name.display())));
            }
            pipe.write_all(&contents).await?;
        }
        Ok(())
    }

    /// Writes the set into a new folder within `parent`. It blocks.
    pub(super) fn receive(&self, mut pipe: impl Read, parent: &Path) -> io::Result<Installed> {
        let language: Language = self.language.parse().map_err(io::Error::other)?;
        let folder = parent.canonicalize()?.join(language.as_str());
        for entry in &self.files {
            let path = folder.join(&entry.name);
            fs::create_dir_all(path.parent().unwrap_or(&folder))?;
            let mut file = OpenOptions::new().write(true).create_new(true).mode(entry.mode & 0o555).open(path)?;
            if io::copy(&mut pipe.by_ref().take(entry.size), &mut file)? != entry.size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            file.set_modified(entry.modified)?;
        }
        Ok(Installed { language, interpreter: self.interpreter.clone(), folder })
    }
}
