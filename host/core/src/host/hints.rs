//! The hints that take a look at the disk, which only a failed call pays for.

use std::path::Path;
use std::sync::Arc;

use crate::blocking::blocking;
use crate::packages::local::{MissingModule, for_projects_own};
use crate::runtime::job::{Ending, Job};
use crate::settings::Settings;
use crate::{Hint, Protection, Remedy, Runtime, SandboxMode};

/// Puts a module of the user's own in place of a guessed package, and drops grants that would be refused.
pub(super) async fn refine(ending: &mut Ending, job: &Job, settings: &Arc<Settings>) {
    let Err(error) = &mut ending.result else { return };
    let names_path = |hint: &Hint| hint.remedies.iter().any(|remedy| granted_path(remedy).is_some());
    if job.missing_module.get().is_none() && !error.hints().iter().any(names_path) {
        return;
    }
    let is_process = job.request.runtime(&job.policy) == Runtime::Process;
    let can_hide = is_process && ending.protections.contains(&Protection::Hidden);
    let is_sent = |name: &&String| !job.request.modules.is_empty() && name.starts_with(['.', '/']);
    let is_in_set = |name: &&String| job.packages.as_ref().is_some_and(|set| Path::new(name).starts_with(set.folder()));
    let missing =
        job.missing_module.get().filter(|name| !is_sent(name) && !is_in_set(name)).map(|name| MissingModule {
            name: name.clone(),
            language: job.request.language,
            source: job.request.source.clone(),
            file: job.request.path.clone(),
            elsewhere: job.granted.workspace.iter().chain(&settings.user_folder).cloned().collect(),
            granted: (!is_process || job.policy.sandbox != SandboxMode::Off).then(|| job.granted.clone()),
        });
    let (given, handed_in, settings) = (error.hints().to_vec(), for_handed_in(job), settings.clone());
    let project = job.request.folder.clone();
    let look = blocking(move || {
        let local = handed_in.or_else(|| {
            let missing = missing?;
            let own = project.and_then(|folder| for_projects_own(&folder, &missing.name, missing.language));
            own.or_else(|| missing.hints())
        });
        let mut hints = local.clone().unwrap_or(given);
        let is_refused = |remedy: &Remedy| {
            granted_path(remedy).is_some_and(|(path, write)| settings.refuses_grant(path, write, can_hide))
        };
        if hints.iter().any(|hint| hint.remedies.iter().any(is_refused)) {
            let cause =
                "no call can be granted that path, as it leads to the host's own files, other programs or the kernel";
            hints = vec![Hint::new(cause, [])];
        }
        Ok((local.is_some() || !hints.is_empty()).then_some(hints))
    });
    if let Ok(Ok(Some(hints))) = job.bounded(look).await {
        error.set_hints(hints);
    }
}

/// The path that a remedy would grant, and whether for writing.
fn granted_path(remedy: &Remedy) -> Option<(&Path, bool)> {
    match remedy {
        Remedy::Read(Some(path)) => Some((path.as_ref(), false)),
        Remedy::Write(Some(path)) => Some((path.as_ref(), true)),
        _ => None,
    }
}

fn for_handed_in(job: &Job) -> Option<Vec<Hint>> {
    let (module, description) = (job.missing_module.get()?, job.request.language.description());
    let is_it = |name: &Path| {
        description.extensions.iter().any(|extension| name == Path::new(&format!("{module}.{extension}")))
    };
    let name = job.request.language.interpreter()?.packages.search_variable.into();
    let cause = "the module was handed in, but the working directory is not on the search path";
    let hint = Hint::new(cause, [Remedy::Variable { name, value: Some(".".into()) }]);
    job.request.files.iter().any(|file| is_it(file.name())).then(|| vec![hint])
}
