//! Looks up the paths that a call names. A slow disk can hold that up, so it leaves the async threads.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Shared;
use crate::output::files::{self, InputFile};
use crate::packages::local::{folders_of, has_module};
use crate::policy::granted::Granted;
use crate::runtime::job::Job;
use crate::runtime::process::Split;
use crate::runtime::watch::Snapshot;
use crate::{Error, Grants, Language, Load, Policy, Runtime, SandboxMode};

/// What a call says of paths. It is a copy, so that the call can end while a lookup still hangs.
pub(super) struct Lookup {
    policy: Arc<Policy>,
    runtime: Runtime,
    grantable: Option<Arc<Grants>>,
    handler_file: Option<PathBuf>,
    /// The folder that the handler is, and whether the call needs to know of changes there.
    folder: Option<(PathBuf, bool)>,
    language: Language,
    source: bytes::Bytes,
    may_open_itself: bool,
    files: Vec<InputFile>,
    output_dir: Option<PathBuf>,
    needs_packages: bool,
}

pub(super) struct Found {
    pub(super) granted: Granted,
    pub(super) module_dir: Option<PathBuf>,
    pub(super) snapshot: Option<Arc<Snapshot>>,
    pub(super) copy_source: bool,
    pub(super) split: Option<Split>,
    /// Whether a write grant or the output folder is yet to be made. The paths must then be looked up again.
    pub(super) lacks_folders: bool,
}

impl Found {
    /// Gives the job its paths.
    pub(super) fn apply(self, job: &mut Job) -> Option<Split> {
        (job.granted, job.module_dir, job.copy_source) = (self.granted, self.module_dir, self.copy_source);
        job.snapshot = self.snapshot;
        self.split
    }
}

impl Lookup {
    pub(super) fn of(job: &Job, needs_packages: bool) -> Self {
        Self {
            policy: job.policy.clone(),
            runtime: job.request.runtime(&job.policy),
            grantable: job.request.grantable.clone(),
            handler_file: job.request.path.clone(),
            folder: job.request.folder.clone().map(|folder| (folder, job.request.reuse.is_some())),
            language: job.request.language,
            source: job.request.source.clone(),
            // With modules, the source has a file among them.
            may_open_itself: job.request.may_open_itself() && job.request.modules.is_empty(),
            files: job.request.files.clone(),
            output_dir: job.request.output_dir.clone(),
            needs_packages,
        }
    }

    /// Whether running it touches the disk at all. Most calls name no path, and are spared a change of thread.
    pub(super) fn may_block(&self) -> bool {
        self.policy.names_paths()
            || self.folder.is_some()
            || self.output_dir.is_some()
            || self.files.iter().any(|file| matches!(file, InputFile::Path(_)))
            || (self.is_unconfined() || self.may_open_itself) && self.handler_file.is_some()
    }

    /// Checks the paths, and changes nothing on disk.
    pub(super) fn run(self, host: &Shared) -> Result<Found, Error> {
        files::validate(&self.files, self.output_dir.as_deref(), self.policy.limits.scratch)?;
        let granted = Granted::plan(&self.policy, self.output_dir.as_deref())?;
        let lacks_folders = granted.lacks_folders() || self.output_dir.as_ref().is_some_and(|folder| !folder.exists());
        self.complete(granted, lacks_folders, host)
    }

    /// Makes the folders that the `planned` grants and the output lack, unless the sandbox would refuse the call.
    pub(super) fn make_folders(self, planned: Granted, host: &Shared) -> Result<Found, Error> {
        if self.runtime == Runtime::Process {
            let mut load = Load::default();
            host.process.count(&mut load);
            host.launcher.check_planned(&self.policy, planned, load.pools > 0)?;
        }
        self.output_dir.as_deref().map_or(Ok(()), files::make_output_dir)?;
        let granted = Granted::resolve(&self.policy)?;
        self.complete(granted, false, host)
    }

    fn complete(self, mut granted: Granted, lacks_folders: bool, host: &Shared) -> Result<Found, Error> {
        let mut snapshot = None;
        if let Some((folder, is_reused)) = &self.folder {
            granted.add_file(folder)?;
            // A host that makes one call has no use for a watch.
            let watched = granted.paths.last().filter(|_| *is_reused || host.settings.spares > 0);
            snapshot = watched.map(|folder| host.watcher.snapshot(folder));
        }
        let module_dir = self.folder.as_ref().map(|(folder, _)| folder.clone()).or_else(|| self.module_dir(&granted));
        let copy_source = match self.language.is_command() {
            true => self.may_open_itself && !module_dir.as_deref().is_some_and(|folder| self.lies_in(folder)),
            false => self.may_open_itself && !self.grant_own_file(&mut granted, host),
        };
        // Both need the interpreter before the call has its sandbox.
        if self.needs_packages || lacks_folders {
            host.launcher.expect_writes(&self.policy);
        }
        let split = match self.runtime {
            Runtime::Process if lacks_folders || !self.may_share_pool(host) => None,
            Runtime::Process => host.process.split_grants(&self.policy, self.grantable.as_deref(), &granted),
            Runtime::Wasi => host.wasi.check_grants(&granted).map(|()| None)?,
        };
        Ok(Found { module_dir, snapshot, copy_source, granted, split, lacks_folders })
    }

    /// Whether getting its folders late would let it share a pool with other calls.
    fn may_share_pool(&self, host: &Shared) -> bool {
        let own = &host.settings.policy;
        let has_hosts_grants = self.policy.grants == own.grants && self.policy.workspace == own.workspace;
        // A folder with packages has a pool of its own anyway. Only a fork can be given folders late.
        (!has_hosts_grants || (self.folder.is_some() && !self.needs_packages)) && !self.language.is_command()
    }

    /// Whether the handler's file in this folder holds exactly the source.
    fn lies_in(&self, folder: &Path) -> bool {
        let file = self.handler_file.as_deref().and_then(Path::file_name).map(|name| folder.join(name));
        let is_alike =
            |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.len() == self.source.len() as u64);
        file.filter(is_alike).is_some_and(|file| std::fs::read(file).is_ok_and(|bytes| bytes == self.source))
    }

    fn is_unconfined(&self) -> bool {
        self.policy.sandbox == SandboxMode::Off && self.runtime == Runtime::Process
    }

    fn module_dir(&self, granted: &Granted) -> Option<PathBuf> {
        if granted.paths.is_empty() && !self.is_unconfined() {
            return None;
        }
        let mut folders = folders_of(self.handler_file.as_deref()?);
        // A link's own folder comes first, unless only the other has what the source imports.
        if let ([beside_link, beside_file], Some(interpreter)) = (&folders[..], self.language.interpreter()) {
            let imports = (interpreter.guess_imports)(&String::from_utf8_lossy(&self.source));
            let top =
                |name: &'_ String| if name.starts_with('.') { name.clone() } else { name.split('.').take(1).collect() };
            let has_any = |folder| imports.iter().any(|name| has_module(folder, &top(name), self.language));
            if has_any(beside_file) && !has_any(beside_link) {
                folders.remove(0);
            }
        }
        folders.into_iter().find(|folder| self.is_unconfined() || granted.covers(folder, false))
    }

    /// Lets the call read its own file, if that holds just the source which it has anyway. Says whether it can.
    fn grant_own_file(&self, granted: &mut Granted, host: &Shared) -> bool {
        let Some((file, real)) = self.handler_file.as_ref().and_then(|file| Some((file, file.canonicalize().ok()?)))
        else {
            return false;
        };
        if self.is_unconfined() || granted.covers(&real, false) {
            return true;
        }
        // UTF-16 takes twice the bytes.
        let may_match = real.metadata().is_ok_and(|it| it.is_file() && it.len() <= 2 * self.source.len() as u64 + 4);
        let holds_source = || {
            std::fs::read(&real)
                .ok()
                .and_then(|bytes| crate::decode_text(bytes).ok())
                .is_some_and(|text| text == self.source)
        };
        may_match
            && !host.settings.refuses_grant(&real, false, true)
            && holds_source()
            && granted.add_file(file).is_ok()
    }
}
