//! What a handler declares of itself, in its source and in its manifest.

use crate::language::manifest::Options;
use crate::runtime::job::Job;
use crate::{Error, ErrorKind, Host, Language, Policy, Remedy, Request, Runtime, blocking, packages};

impl Host {
    /// Parses a manifest that the host has not seen yet, where that holds up no other call.
    pub(super) async fn parse_manifest(&self, request: &Request) -> Result<(), Error> {
        if !self.0.manifests.is_new(request) {
            return Ok(());
        }
        let (host, request) = (self.clone(), request.clone());
        blocking(move || host.0.manifests.of(&request).map(drop)).await
    }

    /// Settles how the handler is called. Gives the versions of the interpreter that its source asks for.
    pub(super) fn apply_declared(&self, job: &mut Job) -> Result<Option<String>, Error> {
        let request = &mut job.request;
        let (mut options, interpreter_range) = packages::declared_options(request.language, &request.source)?;
        request.manifest = self.0.manifests.of(request)?;
        if let Some(manifest) = &request.manifest {
            manifest.warnings.iter().for_each(|warning| job.logs.warn(warning));
            let Options { entry, style, typed } = manifest.options.clone();
            let style = style.map(|name| name.parse()).transpose().map_err(|error: Error| {
                let file = request.language.interpreter().map_or("", |it| it.packages.manifest.files[0]);
                Error::new(ErrorKind::Dependency, format!("{file} has an {}", error.message))
            })?;
            options = Options {
                entry: options.entry.or(entry),
                style: options.style.or(style),
                typed: options.typed.or(typed),
            };
        }
        request.choose_options(options, &job.policy)?;
        Ok(interpreter_range)
    }

    /// An interpreter that its manifest rules out fails the call. One that only its source's block does is a warning.
    pub(super) async fn check_interpreter(&self, job: &mut Job, own_range: Option<String>) -> Result<(), Error> {
        let (request, policy) = (job.request.clone(), job.policy.clone());
        job.untimed(self.check_manifests_interpreter(&request, &policy)).await??;
        let Some(range) = own_range else { return Ok(()) };
        let Some(version) = job.untimed(self.interpreter_version(&request, &policy)).await?? else { return Ok(()) };
        if satisfies(request.language, &range, &version) == Some(false) {
            job.logs.warn(&format!("the source has requires-python = {range:?}, but it runs on {version}."));
        }
        Ok(())
    }

    pub(super) async fn check_manifests_interpreter(&self, request: &Request, policy: &Policy) -> Result<(), Error> {
        let Some((range, file)) = request.manifest.as_ref().and_then(|it| it.interpreter.as_ref()) else {
            return Ok(());
        };
        let Some(version) = self.interpreter_version(request, policy).await? else { return Ok(()) };
        let (shown, key) = (&range[..range.floor_char_boundary(100)], request.language.runs_as().as_str());
        let remedy = match request.runtime(policy) {
            Runtime::Process => Remedy::Set { key, to: "an interpreter of such a version" },
            Runtime::Wasi => Remedy::UseProcess,
        };
        let failure =
            |why: String| Error::new(ErrorKind::Dependency, format!("{file} asks for {key} {shown:?}, {why}"));
        match satisfies(request.language, range, &version) {
            Some(true) => Ok(()),
            Some(false) => Err(failure(format!("but the interpreter is {version}")).with_remedies([remedy])),
            None => Err(failure("which is not a range of versions".into())),
        }
    }

    /// Such as `Python 3.12.1`. None for an engine that no range is meant for.
    async fn interpreter_version(&self, request: &Request, policy: &Policy) -> Result<Option<String>, Error> {
        let language = request.language.runs_as();
        if request.runtime(policy) == Runtime::Wasi {
            let version = language.require_interpreter()?.packages.manifest.wasi_version;
            return Ok(version.map(|version| format!("{} {version}", language.description().noun)));
        }
        Ok(Some(self.0.launcher.interpreter_within(language, policy.limits.timeout).await?.version.clone()))
    }
}

fn satisfies(language: Language, range: &str, version: &str) -> Option<bool> {
    (language.interpreter()?.packages.manifest.satisfies)(range, version.rsplit(' ').next()?)
}
