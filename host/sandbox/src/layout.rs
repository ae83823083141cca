//! Turns a spec's paths into what the supervisor mounts and grants.

use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use crate::protocol::Access;
use crate::{Error, ErrorKind, Grant, Spec};

const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
/// What runtimes read to size themselves. Under namespaces, each tree has a whole `/proc` of its own.
const MACHINE_FACTS: [&str; 5] = ["/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/loadavg", "/proc/uptime"];
/// The limits of a control group. Libraries take a file that is missing as no limit, but fail on one that is refused.
const GROUP_LIMITS: [(&str, &[&str]); 3] = [
    ("", &["cpu.max", "memory.max"]),
    ("cpu", &["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ("memory", &["memory.limit_in_bytes"]),
];

/// Those files, for the topmost group and for this process's own.
fn group_limits() -> Vec<PathBuf> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut paths = Vec::new();
    for (controller, files) in GROUP_LIMITS {
        let own = groups.lines().filter_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|each| each == controller).then_some(group)
        });
        for group in own.chain([""]) {
            paths.extend(files.iter().map(|file| Path::new("/sys/fs/cgroup").join(controller).join(group).join(file)));
        }
    }
    paths
}

#[derive(Default)]
pub(crate) struct Layout {
    /// Paths without links, each after its ancestors.
    pub(crate) paths: Vec<(PathBuf, Access)>,
    pub(crate) roots: Vec<(PathBuf, Access)>,
    pub(crate) links: Vec<(PathBuf, PathBuf)>,
    /// Those of the spec's that can be mounted.
    pub(crate) aliases: [Option<PathBuf>; 2],
}

impl Layout {
    pub(crate) fn of(spec: &Spec, scratch_root: &Path) -> Result<Self, Error> {
        let roots = spec.roots.iter().map(|root| (root.real.clone(), access(root.writable))).collect();
        if !spec.layers.confine() {
            return Ok(Self { roots, ..Self::default() });
        }
        let (mut wanted, mut links) = (Vec::new(), BTreeMap::new());
        let facts = if spec.layers.namespaces {
            Vec::new()
        } else {
            [MACHINE_FACTS.map(PathBuf::from).into(), group_limits()].concat()
        };
        for path in spec.system.iter().chain(&facts) {
            wanted.extend(resolve(path, &mut links).map(|real| (real, Access::Read)));
        }
        let devices = DEVICES.iter().chain(spec.terminal.then_some(&"/dev/tty")).map(PathBuf::from);
        wanted.extend(devices.filter(|device| device.exists()).map(|device| (device, Access::Device)));
        for grant in &spec.grants {
            check(grant, spec, scratch_root)?;
            resolve(&grant.named, &mut links);
            wanted.push((grant.real.clone(), access(grant.writable)));
        }
        for root in &spec.roots {
            check(root, spec, scratch_root)?;
            resolve(&root.named, &mut links);
        }
        for private in spec.private.iter().map(PathBuf::as_path).chain([scratch_root]) {
            let covering =
                wanted.iter().filter(|(path, access)| *access != Access::Hidden && private.starts_with(path));
            let Some((outer, _)) = covering.min_by_key(|(_, access)| *access) else { continue };
            if !spec.layers.namespaces {
                return Err(exposes(outer, private, "and Landlock cannot hide a part of a grant"));
            }
            // Each tree covers the scratch root with its own.
            if private != scratch_root {
                // What does not exist yet could be made by the handler, or later by the host in full view.
                let _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(private);
                wanted.extend(private.exists().then(|| (private.to_owned(), Access::Hidden)));
            }
        }
        let mut paths = without_repeats(expand_root(wanted));
        if spec.layers.namespaces {
            pin_private_paths(&mut paths, scratch_root);
        }
        // A link within a mounted folder is already there.
        let is_mounted = |link: &Path| nearest(&paths, link).is_some_and(|access| access != Access::Hidden);
        let is_ours =
            |link: &Path| link.starts_with("/proc") || (link.starts_with("/dev") && !link.starts_with("/dev/shm"));
        let links: Vec<_> = links.into_iter().filter(|(link, _)| !is_mounted(link) && !is_ours(link)).collect();
        let is_free = |alias: &PathBuf| {
            !paths.iter().map(|it| &it.0).chain(links.iter().map(|it| &it.0)).any(|it| alias.starts_with(it))
        };
        let aliases = spec.aliases.clone().map(|alias| alias.filter(|alias| spec.layers.namespaces && is_free(alias)));
        Ok(Self { paths, roots, links, aliases })
    }
}

pub(crate) fn access(writable: bool) -> Access {
    if writable { Access::Write } else { Access::Read }
}

fn exposes(grant: &Path, private: &Path, and: &str) -> Error {
    let (grant, private) = (grant.display(), private.display());
    Error::new(ErrorKind::Exposes, format!("a grant of {grant} would expose the host's own files in {private}, {and}"))
}

fn check(grant: &Grant, spec: &Spec, scratch_root: &Path) -> Result<(), Error> {
    let path = &grant.real;
    let mut private = spec.private.iter().map(PathBuf::as_path).chain([scratch_root]);
    if let Some(private) = private.find(|private| path.starts_with(private)) {
        return Err(exposes(path, private, "which no handler may see"));
    }
    if crate::leads_to_kernel(path, grant.writable) {
        let message = format!("{} cannot be granted: it leads to other programs and to the kernel", path.display());
        return Err(Error::new(ErrorKind::Exposes, message));
    }
    Ok(())
}

/// The path without links, if it exists. Each link on the way is noted, so that the same name works inside.
fn resolve(path: &Path, links: &mut BTreeMap<PathBuf, PathBuf>) -> Option<PathBuf> {
    let (mut real, mut rest, mut followed) = (PathBuf::from("/"), path.to_owned(), Vec::new());
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { break };
        let mut after = parts.as_path().to_owned();
        match part {
            Component::RootDir => real = PathBuf::from("/"),
            Component::ParentDir => drop(real.pop()),
            Component::Normal(name) => match std::fs::read_link(real.join(name)) {
                Ok(target) if followed.len() < 40 => {
                    after = target.join(after);
                    followed.push((real.join(name), target));
                }
                Err(why) if why.kind() == std::io::ErrorKind::InvalidInput => real.push(name),
                _ => return None,
            },
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
    links.extend(followed);
    Some(real)
}

/// Replaces a grant of `/` with its entries, but for the kernel's own.
fn expand_root(mut wanted: Vec<(PathBuf, Access)>) -> Vec<(PathBuf, Access)> {
    for (_, access) in wanted.extract_if(.., |(path, _)| path.parent().is_none()).collect::<Vec<_>>() {
        let entries = std::fs::read_dir("/").into_iter().flatten().flatten();
        let paths =
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())).map(|entry| entry.path());
        wanted.extend(
            paths
                .filter(|path| !["/proc", "/dev", "/sys"].map(Path::new).contains(&&**path))
                .map(|path| (path, access)),
        );
    }
    wanted
}

/// The access of the deepest listed path at or above `path`.
fn nearest(paths: &[(PathBuf, Access)], path: &Path) -> Option<Access> {
    paths.iter().rev().find(|(listed, _)| path.starts_with(listed)).map(|(_, access)| *access)
}

/// Sorts the paths, and drops those that give nothing more than what lies above them.
fn without_repeats(mut wanted: Vec<(PathBuf, Access)>) -> Vec<(PathBuf, Access)> {
    wanted.sort();
    let mut paths = Vec::new();
    for (path, access) in wanted {
        let adds = match (nearest(&paths, &path), access) {
            (None | Some(Access::Hidden), Access::Hidden) => false,
            (Some(outer), Access::Read | Access::Write | Access::Device) => access < outer,
            _ => true,
        };
        if adds {
            paths.push((path, access));
        }
    }
    paths
}

/// Makes each folder between a writable grant and a private path a mount point, which cannot be renamed. Otherwise
/// a handler could move the hidden folder aside and put its own in that place.
fn pin_private_paths(paths: &mut Vec<(PathBuf, Access)>, scratch_root: &Path) {
    let hidden = paths.iter().filter(|(_, access)| *access == Access::Hidden).map(|(path, _)| path.as_path());
    let between = hidden.chain([scratch_root]).flat_map(|path| path.ancestors().skip(1));
    let pins: Vec<_> =
        between.filter(|folder| nearest(paths, folder) == Some(Access::Write)).map(Path::to_owned).collect();
    paths.extend(pins.into_iter().map(|folder| (folder, Access::Write)));
    paths.sort();
    paths.dedup();
}
