//! What a job's guest is given: its files and its variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use handler_wasi::Mount;

use super::scratch::Scratch;
use crate::policy::granted::GrantedPath;
use crate::runtime::job::Job;
use crate::{Error, Language, Remedy};

const TMP: &str = "/tmp";

/// The system files that ordinary code needs. They are all that an interpreter does not bring along.
static SYSTEM: LazyLock<Vec<Mount>> = LazyLock::new(|| {
    let found = |(name, writable)| Some(mount(Path::new(name), &Path::new(name).canonicalize().ok()?, writable));
    [("/usr/share/zoneinfo", false), ("/dev/null", true)].into_iter().filter_map(found).collect()
});

fn mount(name: &Path, real: &Path, writable: bool) -> Mount {
    let name: PathBuf = name.components().collect();
    Mount { name: name.to_string_lossy().into_owned(), real: real.into(), writable }
}

/// Every mount but the scratch folders.
pub(super) fn mounts(job: &Job) -> Vec<Mount> {
    let mut mounts = if job.request.language == Language::Wasm { Vec::new() } else { SYSTEM.clone() };
    mounts.extend(job.packages.as_ref().map(|set| mount(set.folder(), set.folder(), set.writable)));
    for grant in &job.granted.paths {
        // A guest uses the innermost mount, so one for reading would otherwise mask a wider one for writing.
        let writable = job.granted.covers(&grant.real, true);
        for name in [&grant.real, &grant.named] {
            let mount = mount(name, &grant.real, writable);
            if mounts.iter().all(|earlier| earlier.name != mount.name) {
                mounts.push(mount);
            }
        }
    }
    mounts
}

/// Adds the scratch folders. As in a process, `/tmp` is the call's own, unless the host's was granted.
pub(super) fn with_scratch(mut mounts: Vec<Mount>, scratch: Option<&Scratch>) -> Vec<Mount> {
    if let Some([work, home, temp]) = scratch.map(Scratch::folders) {
        if mounts.iter().all(|mount| mount.name != TMP) {
            mounts.push(mount(Path::new(TMP), &temp, true));
        }
        mounts.extend([work, home, temp].map(|folder| mount(&folder, &folder, true)));
    }
    mounts
}

/// WASI gives a folder whole or not at all, so it cannot hide a private path within a grant.
pub(super) fn check(grant: &GrantedPath, private: &[PathBuf]) -> Result<(), Error> {
    let path = &grant.real;
    if let Some(private) = private.iter().find(|private| private.starts_with(path) || path.starts_with(private)) {
        let (path, private) = (path.display(), private.display());
        let message = format!("a grant of {path} would expose the host's own files in {private}");
        return Err(Error::denied(message).with_hint("grant a folder that lies apart from those"));
    }
    if path.parent().is_none() || handler_sandbox::leads_to_kernel(path, grant.writable) {
        let path = path.display();
        return Err(Error::denied(format!("{path} cannot be granted: it leads to other programs and to the kernel")));
    }
    Ok(())
}

pub(super) fn environment(job: &Job, scratch: Option<&Scratch>) -> Result<BTreeMap<String, String>, Error> {
    let mut env = BTreeMap::new();
    if job.policy.inherit_env {
        let as_text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        env.extend(crate::launch::system::inherited().filter_map(as_text));
        env.retain(|_, value: &mut String| crate::settings::proxy::may_inherit(std::ffi::OsStr::new(value), false));
    }
    if let Some([work, home, temp]) = scratch.map(Scratch::folders) {
        // In a workspace, this is the only way to the files that were handed in or are to come out.
        let work = job.granted.workspace.as_ref().map(|_| ("HANDLER_SCRATCH", work));
        let folders = [("HOME", home), ("TMPDIR", temp)].into_iter().chain(work);
        env.extend(folders.map(|(name, path)| (name.into(), path.to_string_lossy().into())));
    }
    env.extend(job.trace_variables().into_iter().map(|(name, value)| (name.into(), value)));
    env.extend(job.policy.variables().map(|(name, value)| (name.into(), value.into())));
    // Neither interpreter can follow it, and both would quietly give times in UTC.
    let zone = env.get("TZ").map_or("", |zone| zone.trim_start_matches(':').trim_start_matches("Etc/"));
    if job.request.language != Language::Wasm && !["", "UTC", "UTC0", "GMT", "GMT0"].contains(&zone) {
        return Err(Error::unavailable("local time is always UTC in the WASI runtime, but TZ names another zone")
            .with_remedies([Remedy::UseProcess, Remedy::Variable { name: "TZ".into(), value: Some("UTC".into()) }]));
    }
    Ok(env)
}
