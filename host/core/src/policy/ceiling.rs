//! How far a caller who is not the operator may go.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use super::net_grant;
use crate::{Error, Grants, Limits, NetGrant, Policy, Remedy, Runtime};

/// What a caller may ask for, in a [`crate::RequestBody`], a script or a session, beyond the operator's [`Policy`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Ceiling {
    /// What a request may be granted besides the policy's own grants. Empty by default.
    pub grantable: Grants,
    /// The cap on a request's time limit, unless the policy's own is longer. 300 s.
    pub max_timeout: Duration,
    /// The cap on a request's grace period, unless the policy's own is longer. 10 s.
    pub max_grace: Duration,
    /// The cap on a request's memory limit. If unset, the policy's own limit.
    pub max_memory: Option<u64>,
    /// The runtimes that a request may use. Both by default.
    pub runtimes: Vec<Runtime>,
    /// Whether a request may ask for `reuse`. No by default.
    pub allow_reuse: bool,
    /// Whether a request may have packages installed. No by default: it then gets the host's base packages, and a
    /// named handler also gets the set that it declares, if that is in the cache.
    pub allow_install: bool,
    /// Whether a request may ask for its packages to be built. No by default.
    pub allow_build: bool,
    /// The only packages that a caller may name, each with or without versions, as in `pandas`, `pydantic>=2` or
    /// `npm:lodash`. By default it may name any.
    pub packages: Option<Vec<String>>,
    /// Whether a request may bring its own source. Yes by default.
    pub allow_inline: bool,
    /// Whether a caller may run scripts in a workspace. Yes by default.
    pub allow_scripts: bool,
    /// Whether a caller may use sessions. Yes by default.
    pub allow_sessions: bool,
}

/// Which packages a caller may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PackageAccess {
    Install,
    /// As far as the list in the request's ceiling goes.
    Listed,
    /// The operator's own source gets what the operator has installed.
    Cached,
    /// A stranger could read a private package by guessing its name, so the cache is closed too.
    BaseOnly,
}

impl Default for Ceiling {
    fn default() -> Self {
        Self {
            grantable: Grants::default(),
            max_timeout: Duration::from_secs(300),
            max_grace: Duration::from_secs(10),
            max_memory: None,
            runtimes: vec![Runtime::Process, Runtime::Wasi],
            allow_reuse: false,
            allow_install: false,
            allow_build: false,
            packages: None,
            allow_inline: true,
            allow_scripts: true,
            allow_sessions: true,
        }
    }
}

impl Ceiling {
    /// Whether a caller under this ceiling and policy could get what a remedy asks for.
    ///
    /// Paths are compared as they are spelled, so the answer says nothing of what exists on this machine.
    pub fn allows(&self, remedy: &Remedy, policy: &Policy) -> bool {
        let Grants { read, write: writable, .. } = self.roots(policy);
        let holds = |roots: &[PathBuf], path: Option<&str>| {
            let is_within =
                |root: &PathBuf| path.is_none_or(|path| is_plain(path.as_ref()) && Path::new(path).starts_with(root));
            roots.iter().any(is_within)
        };
        let hosts = || policy.grants.net.iter().chain(&self.grantable.net);
        let reaches = |wanted: NetGrant| hosts().any(|ours| ours.includes(&wanted));
        match remedy {
            Remedy::Read(path) => holds(&[read, writable].concat(), path.as_deref()),
            Remedy::Write(folder) => holds(&writable, folder.as_deref()),
            Remedy::Workspace => !writable.is_empty(),
            Remedy::Hosts(wanted) => {
                hosts().next().is_some() && wanted.iter().all(|host| host.parse().is_ok_and(reaches))
            }
            Remedy::AnyHost => reaches(NetGrant::any()),
            Remedy::Package(name) => {
                let names_it = |entry: &String| entry.trim_start_matches("npm:").starts_with(name.as_str());
                self.allow_install && self.packages.as_ref().is_none_or(|list| list.iter().any(names_it))
            }
            Remedy::Declare(_) => self.allow_install && self.packages.is_none(),
            Remedy::Build => self.allow_build && self.allow_install,
            Remedy::MoreTime(now) => *now < self.max_timeout.max(policy.limits.timeout),
            Remedy::MoreMemory(now) => *now < self.max_memory.unwrap_or(0).max(policy.limits.memory),
            Remedy::UseProcess => self.runtimes.contains(&Runtime::Process),
            Remedy::UseWasi => self.runtimes.contains(&Runtime::Wasi),
            Remedy::Advice(_)
            | Remedy::File(_)
            | Remedy::Variable { .. }
            | Remedy::NanAsNull
            | Remedy::NameLanguage => true,
            Remedy::Raise(_)
            | Remedy::Set { .. }
            | Remedy::OnMachine(_)
            | Remedy::InstallAhead
            | Remedy::CheckMachine => false,
        }
    }

    /// Gives a policy these hosts in place of its own, if each lies within its own or the grantable ones.
    pub fn set_hosts(&self, policy: &mut Policy, net: Vec<NetGrant>) -> Result<(), Error> {
        let Grants { net, through_public, .. } = self.admit_grants(Grants { net, ..Grants::default() }, policy)?;
        (policy.grants.net, policy.grants.through_public) = (net, through_public);
        Ok(())
    }

    /// Gives a policy this memory limit, cut to the cap.
    pub fn set_memory(&self, policy: &mut Policy, bytes: u64) {
        self.cut_limits(&mut policy.limits, None, Some(bytes));
    }

    /// Which packages a caller's own code may have.
    pub(crate) fn package_access(&self) -> PackageAccess {
        match (self.allow_install, &self.packages) {
            (false, _) => PackageAccess::BaseOnly,
            (true, Some(_)) => PackageAccess::Listed,
            (true, None) => PackageAccess::Install,
        }
    }

    pub(crate) fn check_inline(&self) -> Result<(), Error> {
        self.allow_inline.then_some(()).ok_or_else(|| Error::denied("this caller may not send its own code"))
    }

    pub(crate) fn check_sessions(&self) -> Result<(), Error> {
        self.allow_sessions.then_some(()).ok_or_else(|| Error::denied("this caller may not use sessions"))
    }

    pub(crate) fn check_runtime(&self, runtime: Runtime) -> Result<(), Error> {
        if self.runtimes.contains(&runtime) {
            return Ok(());
        }
        Err(Error::denied(format!("the settings forbid the {runtime} runtime")))
    }

    /// The time limit that a caller gets for what it asked, where `usual` is the operator's own.
    pub(crate) fn cut_timeout(&self, asked: Duration, usual: Duration) -> Duration {
        asked.min(self.max_timeout.max(usual))
    }

    pub(crate) fn cut_limits(&self, limits: &mut Limits, timeout: Option<Duration>, memory: Option<u64>) {
        if let Some(timeout) = timeout {
            limits.timeout = self.cut_timeout(timeout, limits.timeout);
        }
        if let Some(memory) = memory {
            limits.memory = memory.min(self.max_memory.unwrap_or(0).max(limits.memory));
        }
    }

    /// The paths beneath which a request under this policy may be granted more. What is writable is also readable.
    pub(crate) fn roots(&self, policy: &Policy) -> Grants {
        let (own, grantable) = (&policy.grants, &self.grantable);
        let write = own.write.iter().chain(&grantable.write).chain(&policy.workspace).cloned().collect();
        Grants { read: [&own.read[..], &grantable.read].concat(), write, ..Grants::default() }
    }

    /// The wanted grants with every link resolved, if they lie within the policy's or the grantable ones.
    ///
    /// They are marked as resolved, so that a link planted after this check is refused when they are opened.
    pub(crate) fn admit_grants(&self, wanted: Grants, policy: &Policy) -> Result<Grants, Error> {
        let (own, grantable) = (&policy.grants, &self.grantable);
        let Grants { read, write: writable, .. } = self.roots(policy);
        let readable = [read, writable.clone()].concat();
        if let Some(wider) =
            wanted.net.iter().find(|grant| !own.net.iter().chain(&grantable.net).any(|ours| ours.includes(grant)))
        {
            return Err(refusal("grantable.net", &wider.to_string()));
        }
        let mut admitted = Grants { net: wanted.net, ..Grants::default() };
        admitted.through_public = net_grant::through_public(&admitted.net, own.net.iter().chain(&grantable.net));
        let mut resolved = Vec::new();
        for (paths, roots, key, list) in [
            (wanted.read, &readable, "grantable.read", &mut admitted.read),
            (wanted.write, &writable, "grantable.write", &mut admitted.write),
        ] {
            for path in paths {
                let real = resolve_within(&path, roots).ok_or_else(|| refusal(key, &path.to_string_lossy()))?;
                resolved.push((path.clone(), real));
                list.push(path);
            }
        }
        admitted.resolved = resolved;
        Ok(admitted)
    }
}

/// Makes a folder the policy's workspace, if it lies within the writable `roots`.
pub(crate) fn admit_workspace(folder: PathBuf, roots: &Grants, policy: &mut Policy) -> Result<(), Error> {
    let real =
        resolve_within(&folder, &roots.write).ok_or_else(|| refusal("grantable.write", &folder.to_string_lossy()))?;
    policy.grants.resolved.push((folder.clone(), real));
    policy.workspace = Some(folder);
    Ok(())
}

fn refusal(key: &'static str, what: &str) -> Error {
    Error::denied(format!("the grant of {what:?} is not within what the operator allows"))
        .with_remedies([Remedy::Set { key, to: "a list that covers it" }])
}

fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.components().all(|part| part != Component::ParentDir)
}

fn resolve_within(path: &Path, roots: &[PathBuf]) -> Option<PathBuf> {
    if !is_plain(path) {
        return None;
    }
    let real = resolve(path)?;
    roots.iter().filter_map(|root| resolve(root)).any(|root| real.starts_with(root)).then_some(real)
}

/// The absolute path without a slash at its end, which would make even `lstat` follow a link.
pub(super) fn absolute(path: &Path) -> std::io::Result<PathBuf> {
    Ok(std::path::absolute(path)?.components().collect())
}

/// The path without links. Its last parts need not exist, as a write grant creates them.
pub(crate) fn resolve(path: &Path) -> Option<PathBuf> {
    let path = absolute(path).ok()?;
    let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let mut real = existing.canonicalize().ok()?;
    real.extend(path.strip_prefix(existing).ok()?);
    Some(real)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::granted::check_can_make;

    #[test]
    fn a_link_that_leads_nowhere_is_refused_however_it_is_spelled() {
        let folder = tempfile::tempdir().unwrap();
        for (link, target) in [("lost", "../absent/too"), ("loop", "loop")] {
            std::os::unix::fs::symlink(target, folder.path().join(link)).unwrap();
            for ending in ["", "/", "//", "/.", "/./", "/new", "/new/"] {
                let path = folder.path().join(format!("{link}{ending}"));
                assert_eq!(resolve(&path), None, "{path:?}");
                assert!(check_can_make(&path).is_err(), "{path:?}");
            }
        }
        assert_eq!(resolve(&folder.path().join("new/")), Some(folder.path().canonicalize().unwrap().join("new")));
    }
}
