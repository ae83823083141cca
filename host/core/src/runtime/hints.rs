//! Names the flag that would have allowed what a handler failed to do.

use std::path::{Path, PathBuf};

use handler_sandbox::Network;
use serde::Deserialize;

use crate::launch::lacks;
use crate::output::files::InputFile;
use crate::runtime::job::Job;
use crate::{Hint, NetGrant, Remedy, Runtime, SandboxMode};

/// The system error behind an exception, as the wrapper reports it.
#[derive(Deserialize)]
pub(crate) struct OsError {
    code: Option<String>,
    path: Option<PathBuf>,
    write: Option<bool>,
    /// Whether the path was to become a folder.
    folder: Option<bool>,
    /// Whether a program was looked for on `PATH`.
    program: Option<bool>,
    network: Option<bool>,
    address: Option<String>,
    /// Whether the socket was to accept connections.
    listen: Option<bool>,
    /// Whether it was a Unix socket.
    unix: Option<bool>,
}

const PATH_CODES: &[&str] = &["EACCES", "EPERM", "ENOENT", "EROFS", "ENOTCAPABLE", "EXDEV"];
const NETWORK_CODES: &[&str] =
    &["EACCES", "EPERM", "ENETUNREACH", "EHOSTUNREACH", "ECONNREFUSED", "EADDRNOTAVAIL", "EAFNOSUPPORT", "ENOTFOUND"];

/// The hint depends on the policy and the error alone. It never says whether a path exists on the host.
pub(crate) fn for_os_error(error: &OsError, job: &Job) -> Option<Hint> {
    let code = error.code.as_deref().unwrap_or_default();
    if code == "EFBIG" {
        return Some(Hint::new("the file is past the scratch limit", [Remedy::Raise("max_scratch")]));
    }
    if error.program == Some(true) && code == "ENOENT" && !job.policy.inherit_env {
        let cause = "the call's PATH has only the system's programs and its interpreter's; \
                     another needs a PATH that leads to it, and a grant to read its folder";
        return Some(Hint::new(cause, [Remedy::Variable { name: "PATH".into(), value: None }]));
    }
    let wasi = job.request.runtime(&job.policy) == Runtime::Wasi;
    if job.policy.sandbox == SandboxMode::Off && !wasi {
        return None;
    }
    if !wasi && let Some(hint) = for_missing_broker(error, code, job) {
        return Some(hint);
    }
    let is_network = error.network.unwrap_or(false) || error.address.is_some();
    match &error.path {
        Some(path) if PATH_CODES.contains(&code) => {
            // A hint may name a part of the path, in which a part of a secret would no longer be found.
            let path = crate::output::mask::Masker::new(&job.policy).mask(&path.to_string_lossy());
            for_path(path.as_ref(), error, code, job)
        }
        None if is_network && (NETWORK_CODES.contains(&code) || code.starts_with("EAI_")) => {
            if wasi {
                return Some(Hint::new(
                    "WASI has no network, and a process has one if it is granted",
                    [Remedy::UseProcess],
                ));
            }
            match (error.unix, error.listen) {
                (Some(true), _) => for_unix_socket(code),
                (_, Some(true)) if !code.starts_with("EAI_") => for_listening(job),
                _ => for_network(error.address.as_deref(), job),
            }
        }
        _ => None,
    }
}

/// The broker refuses a path with `EACCES`. Where there is none, the filter refuses its calls with `EPERM`.
fn for_missing_broker(error: &OsError, code: &str, job: &Job) -> Option<Hint> {
    let may_apply = code == "EPERM" && error.write == Some(true) && job.policy.sandbox != SandboxMode::Namespaces;
    let is_missing = may_apply && lacks::find(Network::None).is_ok_and(|lacks| lacks.listener.is_some());
    let cause = || format!("this machine leaves the host no seccomp listener, so {}", lacks::NO_METADATA);
    is_missing.then(|| Hint::new(cause(), [Remedy::Set { key: "sandbox", to: "namespaces" }]))
}

fn for_path(path: &Path, error: &OsError, code: &str, job: &Job) -> Option<Hint> {
    let write = error.write.unwrap_or(false) || code == "EROFS";
    if let Some(name) = handler_sandbox::name_within_scratch(path) {
        return (code == "ENOENT" && !write).then(|| for_missing_in_scratch(&name, job)).flatten();
    }
    let in_workspace = job.granted.workspace.as_ref().and_then(|workspace| path.strip_prefix(workspace).ok());
    if code == "ENOENT" && in_workspace.is_some_and(|name| job.request.files.iter().any(|file| file.name() == name)) {
        return Some(Hint::new(
            "in a workspace, files that are handed in are in the folder that HANDLER_SCRATCH names",
            [],
        ));
    }
    let covered = |grant: &crate::policy::granted::GrantedPath| {
        (grant.writable || !write) && (path.starts_with(&grant.real) || path.starts_with(&grant.named))
    };
    if !path.is_absolute() || job.granted.paths.iter().any(covered) {
        return None;
    }
    if write {
        let parent = path.parent().filter(|_| error.folder != Some(true));
        let folder = parent.unwrap_or(path);
        if folder.parent().is_none() {
            return Some(Hint::new("", [Remedy::advice("write to the working directory"), Remedy::Write(None)]));
        }
        // Other calls' scratch folders are there, so Landlock alone refuses that grant.
        if folder == Path::new("/tmp") {
            let remedies = [Remedy::advice("write to the folder that TMPDIR names"), Remedy::Write(None)];
            return Some(Hint::new(
                "this call has no /tmp of its own, and only a folder beneath it can be granted",
                remedies,
            ));
        }
        return Some(Hint::new("the sandbox does not let the call write there", [Remedy::Write(Some(text(folder)))]));
    }
    let cause = match code {
        "ENOENT" => "the sandbox shows the call only granted paths, so this one may exist",
        _ => "the sandbox shows the call only granted paths",
    };
    Some(Hint::new(cause, [Remedy::Read(Some(text(path)))]))
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

/// `name` is empty for a path outside the working directory, such as `~/data` or `../data`.
fn for_missing_in_scratch(name: &Path, job: &Job) -> Option<Hint> {
    const EMPTY: &str = "the call starts in an empty scratch folder";
    if name.as_os_str().is_empty() {
        let cause = "the call's HOME, TMPDIR and working directory start empty, \
                     so a file of yours needs a grant and its full path";
        return Some(Hint::new(cause, [Remedy::Read(None)]));
    }
    let handed_in = job.request.files.iter().map(InputFile::name).find(|it| Some(it.as_os_str()) == name.file_name());
    match handed_in {
        Some(given) if given == name => None,
        Some(given) => Some(Hint::new(format!("a file that is handed in has no folder: open it as {given:?}"), [])),
        None if job.request.is_project() => Some(Hint::new(
            EMPTY,
            [Remedy::advice("open a file of the handler's by a path that starts from its own file"), Remedy::Workspace],
        )),
        None if name.iter().count() > 1 => {
            Some(Hint::new(format!("{EMPTY}, where files that are handed in have bare names"), [Remedy::Workspace]))
        }
        None => Some(Hint::new(EMPTY, [Remedy::File(text(name)), Remedy::Workspace])),
    }
}

pub(crate) fn for_missing_variable(name: &str, job: &Job) -> Option<Hint> {
    let is_given = job.policy.inherit_env || job.policy.variables().any(|(given, _)| given == name);
    let remedy = Remedy::Variable { name: name.into(), value: None };
    (!is_given).then(|| Hint::new("the call sees only granted variables", [remedy]))
}

fn for_network(address: Option<&str>, job: &Job) -> Option<Hint> {
    // With host grants, the call's refused hosts give a better hint.
    if !job.policy.grants.net.is_empty() {
        return None;
    }
    let host = address.and_then(|address| address.parse::<NetGrant>().ok());
    let hosts = Vec::from_iter(host.as_ref().map(NetGrant::to_string));
    Some(Hint::new("the call has no network", [Remedy::Hosts(hosts), Remedy::AnyHost]))
}

fn for_listening(job: &Job) -> Option<Hint> {
    if job.policy.grants.net.contains(&NetGrant::any()) {
        return None;
    }
    let cause = "granting a host does not let a call listen: it can do so only on a loopback of its own, \
                 which it has under the namespaces layer, and there only on ports from 1024 up";
    let namespaces =
        (job.policy.sandbox == SandboxMode::Landlock).then_some(Remedy::Set { key: "sandbox", to: "auto" });
    Some(Hint::new(cause, namespaces.into_iter().chain([Remedy::AnyHost])))
}

fn for_unix_socket(code: &str) -> Option<Hint> {
    let cause = "no grant lets a call reach another program's Unix socket; its own should be a stream socket \
                 with a full path in TMPDIR, and before Linux 7.1 even that may be refused";
    matches!(code, "EACCES" | "EPERM").then(|| Hint::new(cause, [Remedy::advice("use socketpair or a named pipe")]))
}

pub(crate) fn for_refused_hosts(hosts: &[String]) -> Hint {
    Hint::new("the call tried to reach what it was not granted", [Remedy::Hosts(hosts.into())])
}

/// A guess that it is a package. The host then looks for a module of the user's own, which takes the disk.
pub(crate) fn for_missing_module(module: &str, job: &Job) -> Option<Hint> {
    let (request, set) = (&job.request, job.packages.as_deref());
    let (runtime, has_manifest) =
        (request.runtime(&job.policy), request.folder.is_some() || request.manifest.is_some());
    crate::packages::for_missing_module(module, request.language, &request.source, runtime, set, has_manifest)
}
