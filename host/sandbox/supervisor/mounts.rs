//! The file system that the namespaces layer shows: built once for a sandbox, and completed for each tree.

use std::fs;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use super::protocol::{Access, SUPPORT, Setup, Stage};
use super::roots::{Root, View};
use super::sys::{self, MOUNT_NODEV, MOUNT_NOSUID, MOUNT_RDONLY, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, O_PATH};
use super::{Failure, Step};

/// Where the keeper finds the sandbox's home. Each tree's own `/dev/shm` covers it.
const STAGING: &str = "/dev/shm/.sandbox";
/// Where it holds the sandbox's roots, by number. They are covered likewise.
const STAGED_ROOTS: &str = "/dev/shm/.roots";
const STANDARD_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// Replaces the keeper's root with one that holds only the granted paths. Gives the sandbox's home within it.
pub(crate) fn build_root(setup: &Setup) -> Result<OwnedFd, Failure> {
    sys::mount("", "/", sys::MS_REC | sys::MS_PRIVATE, "").step(Stage::Namespaces, "make the mounts private")?;
    let home = clone(None, &setup.home, Access::Write).step(Stage::Namespaces, "bind the scratch folder")?;
    let mut sources = Vec::new();
    for (path, access) in &setup.paths {
        let source = match access {
            Access::Hidden if path.is_dir() => None,
            Access::Hidden => Some(clone(None, Path::new("/dev/null"), Access::Read)),
            _ => Some(clone(None, path, *access)),
        };
        sources.push(source.transpose().step(Stage::Grant, format_args!("grant {}", path.display()))?);
    }
    let mut roots = Vec::new();
    for (path, access) in &setup.roots {
        roots.push(clone(None, path, *access).step(Stage::Grant, format_args!("grant {}", path.display()))?);
    }

    // The new root is assembled over the home, and becomes `/` once it is whole.
    let root = &setup.home;
    let within = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    let skeleton = || {
        tmpfs(root, "mode=755")?;
        for folder in ["/proc", "/tmp", "/dev/pts", STAGING].map(Path::new).into_iter().chain(setup.home.parent()) {
            fs::create_dir_all(within(folder))?;
        }
        setup.aliases.iter().try_for_each(|(path, _)| fs::create_dir_all(within(path)))?;
        for (index, ((path, _), source)) in setup.roots.iter().zip(&roots).enumerate() {
            fs::create_dir_all(within(path))?;
            attach(source.as_fd(), &within(&staged_root(index)))?;
        }
        STANDARD_LINKS.iter().try_for_each(|(path, target)| link(&within(Path::new(path)), Path::new(target)))?;
        setup.links.iter().try_for_each(|(path, target)| link(&within(path), target))?;
        attach(home.as_fd(), &within(Path::new(STAGING)))
    };
    skeleton().step(Stage::Namespaces, "mount a new root")?;
    let mut covers = Vec::new();
    for ((path, _), source) in setup.paths.iter().zip(sources) {
        let target = within(path);
        let mounted = match source {
            Some(source) => attach(source.as_fd(), &target),
            None => tmpfs(&target, "mode=755").map(|cover| covers.push(cover)),
        };
        mounted.step(Stage::Grant, format_args!("mount {}", path.display()))?;
    }
    // The kernel allows this only while the host's own `/proc` is in view.
    proc(&within(Path::new("/proc"))).step(Stage::Namespaces, "mount /proc")?;
    let mut enter = || {
        covers.push(sys::open(None, root, O_PATH)?);
        covers.iter().try_for_each(|mount| sys::restrict_mount(mount.as_fd(), MOUNT_RDONLY, false))?;
        std::env::set_current_dir(root)?;
        sys::pivot_here()?;
        std::env::set_current_dir("/")
    };
    enter().step(Stage::Namespaces, "enter the new root")?;
    Ok(home)
}

fn staged_root(index: usize) -> PathBuf {
    Path::new(STAGED_ROOTS).join(index.to_string())
}

/// What [`complete`] has mounted.
#[derive(Default)]
pub(crate) struct OwnMounts {
    /// The roots of the file systems whose contents count as the tree's memory.
    pub(crate) in_memory: Vec<OwnedFd>,
    pub(crate) roots: Vec<Root>,
}

/// In a new mount namespace, mounts what a tree has to itself. Each of `roots` shows as an empty folder.
pub(crate) fn complete(setup: &Setup, name: &Path, roots: &[(PathBuf, Access)]) -> io::Result<OwnMounts> {
    let granted = |path: &Path| setup.paths.iter().any(|(grant, _)| path.starts_with(grant));
    let private: Vec<&Path> = ["/tmp", "/dev/shm"].map(Path::new).into_iter().filter(|path| !granted(path)).collect();
    let needs_cover = |root: &&Path| !granted(root) && !private.contains(root);
    let covered: Vec<&Path> = roots.iter().map(|(root, _)| root.as_path()).filter(needs_cover).collect();
    let aliases: Vec<&Path> = setup.aliases.iter().map(|(path, _)| path.as_path()).collect();
    let is_covered =
        |path: &Path| private.iter().chain(&covered).chain(&aliases).any(|folder| path.starts_with(folder));

    // What the new file systems will cover is cloned first, and put back inside them.
    let mut moved: Vec<(PathBuf, OwnedFd)> = Vec::new();
    for (path, _) in setup.paths.iter().filter(|(path, _)| is_covered(path)) {
        if !moved.iter().any(|(outer, _)| path.starts_with(outer)) {
            moved.push((path.clone(), sys::clone_mounts(sys::open(None, path, O_PATH)?.as_fd())?));
        }
    }
    let staging = sys::open(None, STAGING, O_PATH)?;
    let scratch = sys::clone_mounts(sys::open(Some(staging.as_fd()), name, O_PATH)?.as_fd())?;
    let support = clone(Some(staging.as_fd()), Path::new(SUPPORT), Access::Read)?;
    let sources = (0..roots.len()).map(|index| sys::open(None, staged_root(index), O_PATH));
    let sources = sources.collect::<io::Result<Vec<_>>>()?;

    for (path, folder) in &setup.aliases {
        let folder = sys::open(Some(staging.as_fd()), name.join(folder), O_PATH)?;
        attach(sys::clone_mounts(folder.as_fd())?.as_fd(), path)?;
    }
    let mut in_memory = private.iter().map(|folder| tmpfs(folder, "mode=1777")).collect::<io::Result<Vec<_>>>()?;
    let mut covers = Vec::new();
    for path in &covered {
        fs::create_dir_all(path)?;
        let cover = tmpfs(path, "mode=755")?;
        covers.push((*path, sys::clone_mounts(cover.as_fd())?, cover));
    }
    setup.links.iter().filter(|(path, _)| is_covered(path)).try_for_each(|(path, target)| link(path, target))?;
    moved.iter().try_for_each(|(path, mount)| attach(mount.as_fd(), path))?;
    // The root of all scratch folders shows only this tree's, even within a grant.
    if let Some(root) = setup.home.parent().filter(|root| granted(root) || !is_covered(root)) {
        in_memory.push(tmpfs(root, "mode=700")?);
    }
    attach(scratch.as_fd(), &setup.home.join(name))?;
    attach(support.as_fd(), &setup.home.join(SUPPORT))?;
    let mut own = OwnMounts { in_memory, roots: Vec::new() };
    for ((path, access), source) in roots.iter().zip(sources) {
        let top = sys::open(None, path, O_PATH)?;
        let writable = match covers.iter().position(|(covered, ..)| covered == path).map(|index| covers.remove(index)) {
            Some((_, writable, cover)) => sys::restrict_mount(cover.as_fd(), MOUNT_RDONLY, false).map(|()| writable)?,
            None => top.try_clone()?,
        };
        own.roots.push(Root { source, access: *access, view: Some(View { top, writable }) });
    }
    if setup.terminal {
        sys::mount("devpts", "/dev/pts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=666,max=64")?;
    }
    Ok(own)
}

fn clone(folder: Option<BorrowedFd>, path: &Path, access: Access) -> io::Result<OwnedFd> {
    clone_open(sys::open(folder, path, O_PATH)?.as_fd(), access)
}

/// A detached mount of an open path, which allows no more than `access`.
pub(crate) fn clone_open(path: BorrowedFd, access: Access) -> io::Result<OwnedFd> {
    let mount = sys::clone_mounts(path)?;
    let attributes = match access {
        Access::Write => MOUNT_NODEV,
        // A device on a read-only mount can be written to, but its mode and owner cannot be changed.
        Access::Device => MOUNT_RDONLY,
        Access::Read | Access::Hidden => MOUNT_RDONLY | MOUNT_NODEV,
    };
    sys::restrict_mount(mount.as_fd(), attributes | MOUNT_NOSUID, true)?;
    Ok(mount)
}

/// Mounts at `target`, which is created if missing. A link on the way, planted in a writable grant, fails it.
fn attach(mount: BorrowedFd, target: &Path) -> io::Result<()> {
    let point = match sys::open(None, target, O_PATH) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => {
            if fs::File::from(mount.try_clone_to_owned()?).metadata()?.is_dir() {
                fs::create_dir_all(target)?;
            } else {
                target.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::File::create_new(target)?;
            }
            sys::open(None, target, O_PATH)?
        }
        opened => opened?,
    };
    sys::attach_mount(mount, point.as_fd())
}

fn link(path: &Path, target: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    std::os::unix::fs::symlink(target, path)
}

fn tmpfs(target: &Path, options: &str) -> io::Result<OwnedFd> {
    sys::mount("tmpfs", target, MS_NOSUID | MS_NODEV, options)?;
    sys::open(None, target, O_PATH)
}

/// Read-only, because root could change the machine's settings through it even without capabilities.
pub(crate) fn proc(target: &Path) -> io::Result<()> {
    sys::mount("proc", target, MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, "")
}
