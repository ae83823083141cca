//! Where scratch folders live, and how to open paths that someone else may be changing.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::supervisor::sys;

const ROOT_PREFIX: &str = "handler-";

/// Bytes from the kernel's random source.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let flags = rustix::rand::GetRandomFlags::empty();
        filled += rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[filled..], flags))
            .expect("every supported kernel has getrandom");
    }
    bytes
}

/// A name that nobody can guess.
pub(crate) fn random_name() -> String {
    format!("{:016x}", u64::from_ne_bytes(random_bytes()))
}

/// The folder in `temp_dir`, without links, that holds all of this user's scratch folders, so that one mount hides
/// them. It exists only while it holds some: create it with mode 0700, and remove it when it is empty.
pub fn scratch_root(temp_dir: &Path) -> io::Result<PathBuf> {
    static FALLBACK: OnceLock<String> = OnceLock::new();
    let temp_dir = temp_dir.canonicalize()?;
    let user = rustix::process::geteuid().as_raw();
    let root = temp_dir.join(format!("{ROOT_PREFIX}{user}"));
    match root.symlink_metadata() {
        // Somebody else took the name.
        Ok(found) if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 => {
            Ok(temp_dir.join(format!("{ROOT_PREFIX}{user}-{}", FALLBACK.get_or_init(random_name))))
        }
        _ => Ok(root),
    }
}

/// If `path` lies beneath a scratch root, its name within a call's `work` folder, or an empty name outside that.
pub fn name_within_scratch(path: &Path) -> Option<PathBuf> {
    let root = format!("{ROOT_PREFIX}{}", rustix::process::geteuid().as_raw());
    let mut parts = path.iter();
    let is_random = |name: &str| name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_root = |rest: &str| rest.is_empty() || rest.strip_prefix('-').is_some_and(is_random);
    parts.find(|part| part.to_str().and_then(|part| part.strip_prefix(&root)).is_some_and(is_root))?;
    parts.next().filter(|sandbox| sandbox.to_str().is_some_and(|name| is_random(name.trim_start_matches("wasi-"))))?;
    Some(parts.skip_while(|part| *part != "work").skip(1).collect())
}

/// Whether a grant of this path, which has no links, would reach other programs or the kernel.
pub fn leads_to_kernel(path: &Path, writable: bool) -> bool {
    let in_shared_memory = path.parent().is_some_and(|parent| parent.starts_with("/dev/shm"));
    path.starts_with("/proc")
        || (path.starts_with("/dev") && !in_shared_memory)
        || (path.starts_with("/sys") && writable)
}

/// Opens an absolute path, failing if any part of it is a link.
pub fn open_without_links(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    sys::open(None, path, flags.bits() as usize)
}

/// Creates a folder and its missing parents, failing if any part of the absolute path is a link.
pub fn create_dir_without_links(path: &Path) -> io::Result<()> {
    let mut folder = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    for name in path.iter().skip(1) {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        folder = match rustix::fs::openat(&folder, name, flags, Mode::empty()) {
            Err(Errno::NOENT) => match rustix::fs::mkdirat(&folder, name, Mode::from_raw_mode(0o777)) {
                Ok(()) | Err(Errno::EXIST) => rustix::fs::openat(&folder, name, flags, Mode::empty())?,
                Err(why) => return Err(why.into()),
            },
            opened => opened?,
        };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_is_followed_with_openat2_or_without() {
        let top = std::env::temp_dir().canonicalize().unwrap().join(format!("paths-{}", random_name()));
        std::fs::create_dir_all(top.join("real/inner")).unwrap();
        std::os::unix::fs::symlink("real", top.join("link")).unwrap();
        let open_by_parts = |path: &Path, flags: OFlags| sys::open_by_parts(None, path.as_ref(), flags.bits() as usize);
        for open in [open_without_links, open_by_parts] {
            for flags in [OFlags::PATH, OFlags::RDONLY, OFlags::PATH | OFlags::DIRECTORY] {
                let opens = |name: &str| open(&top.join(name), flags).is_ok();
                assert_eq!(["/", "real", "real/inner"].map(opens), [true; 3]);
                assert_eq!(["link", "link/", "link/.", "link/inner", "link/..", "absent"].map(opens), [false; 6]);
            }
        }
        std::fs::remove_dir_all(top).unwrap();
    }

    #[test]
    fn only_a_real_scratch_root_hides_a_path() {
        let (user, [sandbox, tree]) = (rustix::process::geteuid().as_raw(), [random_name(), random_name()]);
        let name = |root: String| name_within_scratch(Path::new(&format!("{root}/{sandbox}/{tree}/work/a/b.csv")));
        assert_eq!(name(format!("/tmp/handler-{user}")), Some("a/b.csv".into()));
        assert_eq!(name(format!("/tmp/handler-{user}-{tree}")), Some("a/b.csv".into()));
        assert_eq!(name(format!("/srv/handler-{user}1")), None);
        assert_eq!(name_within_scratch(Path::new(&format!("/srv/handler-{user}/work/a/b.csv"))), None);
    }
}
