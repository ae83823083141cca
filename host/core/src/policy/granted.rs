//! A policy's path grants, resolved and checked for one call. Both runtimes start from this.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::io::Errno;

use super::ceiling;
use crate::blocking::blocking;
use crate::{Error, Policy};

/// The identity of a folder that is yet to be made.
const UNMADE: (u64, u64) = (0, 0);

/// A granted file or folder.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct GrantedPath {
    /// The absolute path as the operator or caller spelled it.
    pub(crate) named: PathBuf,
    /// The path without links. Open it with `RESOLVE_NO_SYMLINKS`, so that a link planted meanwhile fails.
    pub(crate) real: PathBuf,
    pub(crate) writable: bool,
    /// Device and inode, so that a folder that was replaced does not match a warm sandbox's.
    pub(crate) identity: (u64, u64),
}

impl GrantedPath {
    pub(crate) fn is_unmade(&self) -> bool {
        self.identity == UNMADE
    }

    /// A folder beneath which calls may be granted paths. Gives none if there is no such folder.
    pub(crate) fn existing(path: &Path, writable: bool) -> Option<Self> {
        let real = path.canonicalize().ok()?;
        let metadata = real.metadata().ok().filter(|metadata| metadata.is_dir())?;
        Some(Self {
            named: std::path::absolute(path).ok()?,
            real,
            writable,
            identity: (metadata.dev(), metadata.ino()),
        })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Granted {
    /// Every grant, the workspace included.
    pub(crate) paths: Vec<GrantedPath>,
    /// The workspace, without links.
    pub(crate) workspace: Option<PathBuf>,
}

impl Policy {
    pub(crate) fn names_paths(&self) -> bool {
        !self.grants.read.is_empty() || !self.grants.write.is_empty() || self.workspace.is_some()
    }
}

impl Granted {
    /// Checks the grants and changes nothing. A write grant, or `output_dir`, may name a folder that is yet to be made.
    pub(crate) fn plan(policy: &Policy, output_dir: Option<&Path>) -> Result<Self, Error> {
        let locate_all = |paths: &[PathBuf], writable| -> Result<Vec<_>, Error> {
            paths.iter().map(|path| locate(path, writable, policy)).collect()
        };
        let (read, write) = (locate_all(&policy.grants.read, false)?, locate_all(&policy.grants.write, true)?);
        let mut to_make = Vec::from_iter(output_dir.and_then(ceiling::resolve));
        for (path, grant) in policy.grants.write.iter().zip(&write).filter(|(_, grant)| grant.is_unmade()) {
            check_can_make(&grant.real).map_err(|why| cannot_grant(path, &why))?;
            to_make.push(grant.real.clone());
        }
        let will_be_made = |grant: &GrantedPath| to_make.iter().any(|folder| folder.starts_with(&grant.real));
        let is_missing = |(_, grant): &(&PathBuf, &GrantedPath)| grant.is_unmade() && !will_be_made(grant);
        if let Some((path, _)) = policy.grants.read.iter().zip(&read).find(is_missing) {
            return Err(cannot_grant(path, &Errno::NOENT.into()));
        }
        let mut granted = Self { paths: [read, write].concat(), workspace: None };
        if let Some(path) = &policy.workspace {
            let workspace = match locate(path, true, policy) {
                Ok(grant) if grant.is_unmade() && will_be_made(&grant) => grant,
                located if path.is_dir() => located?,
                _ => return Err(Error::invalid_request(format!("the workspace {} is not a folder", path.display()))),
            };
            granted.workspace = Some(workspace.real.clone());
            granted.paths.push(workspace);
        }
        Ok(granted)
    }

    pub(crate) fn lacks_folders(&self) -> bool {
        self.paths.iter().any(GrantedPath::is_unmade)
    }

    /// Checks the grants, and then makes the folders that they lack.
    pub(crate) fn resolve(policy: &Policy) -> Result<Self, Error> {
        let planned = Self::plan(policy, None)?;
        if !planned.lacks_folders() {
            return Ok(planned);
        }
        for grant in planned.paths.iter().filter(|grant| grant.is_unmade()) {
            handler_sandbox::create_dir_without_links(&grant.real).map_err(|why| cannot_grant(&grant.named, &why))?;
        }
        let made = Self::plan(policy, None)?;
        if let Some(removed) = made.paths.iter().find(|grant| grant.is_unmade()) {
            return Err(cannot_grant(&removed.named, &Errno::NOENT.into()));
        }
        Ok(made)
    }

    /// As [`resolve`](Self::resolve), off the async threads.
    pub(crate) async fn look_up(policy: &Policy) -> Result<Self, Error> {
        let policy = policy.clone();
        blocking(move || Self::resolve(&policy)).await
    }

    /// Adds a file or folder of the host's choosing, to be read.
    pub(crate) fn add_file(&mut self, path: &Path) -> Result<(), Error> {
        let file = locate(path, false, &Policy::default())?;
        if file.is_unmade() {
            return Err(cannot_grant(path, &Errno::NOENT.into()));
        }
        self.paths.push(file);
        Ok(())
    }

    /// Whether a path without links lies within a grant.
    pub(crate) fn covers(&self, real: &Path, write: bool) -> bool {
        self.paths.iter().any(|grant| real.starts_with(&grant.real) && (grant.writable || !write))
    }
}

fn locate(path: &Path, writable: bool, policy: &Policy) -> Result<GrantedPath, Error> {
    let named = std::path::absolute(path).map_err(|why| cannot_grant(path, &why))?;
    let real = ceiling::resolve(&named).ok_or_else(|| cannot_grant(path, &io::ErrorKind::NotFound.into()))?;
    if policy.grants.resolved.iter().any(|(checked, led_to)| checked == path && *led_to != real) {
        return Err(Error::denied(format!("{} changed after its grant was checked", path.display())));
    }
    let identity = match real.metadata() {
        Ok(metadata) => (metadata.dev(), metadata.ino()),
        Err(why) if why.kind() == io::ErrorKind::NotFound => UNMADE,
        Err(why) => return Err(cannot_grant(path, &why)),
    };
    Ok(GrantedPath { named, real, writable, identity })
}

fn cannot_grant(path: &Path, why: &io::Error) -> Error {
    Error::invalid_request(format!("cannot grant {}: {why}", path.display())).caused_by(why)
}

/// Fails unless this folder can be written to, or can be made.
pub(crate) fn check_can_make(folder: &Path) -> io::Result<()> {
    let folder = ceiling::absolute(folder)?;
    let nearest = folder.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(&folder);
    if !nearest.metadata()?.is_dir() {
        return Err(Errno::NOTDIR.into());
    }
    Ok(rustix::fs::access(nearest, Access::WRITE_OK | Access::EXEC_OK)?)
}
