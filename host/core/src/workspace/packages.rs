//! The packages of a script: which it wants, and how its interpreters find them.

use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Script, ScriptLanguage, Workspace};
use crate::packages::local::MissingModule;
use crate::packages::{Set, Wanted};
use crate::policy::granted::Granted;
use crate::{Error, Hint, Language, Request, Runtime, SandboxMode, blocking};

/// A set of packages in a folder, for handing a script to another process. No part of the promised API.
#[derive(Debug, Clone)]
pub struct Installed {
    /// The language that the set is for.
    pub language: Language,
    /// The program that the set was installed for.
    pub interpreter: PathBuf,
    /// Where its files are.
    pub folder: PathBuf,
}

pub(super) struct Packages {
    /// What is still to be installed.
    wanted: Vec<(Language, Wanted)>,
    /// Holding these keeps them from being pruned.
    sets: Vec<(Language, Arc<Set>)>,
    pub(super) installed: Vec<Installed>,
}

impl Packages {
    /// Checks what the script asks for, and that it may. Nothing is installed yet.
    pub(super) fn of(workspace: &Workspace, script: &Script) -> Result<Self, Error> {
        let installed = script.installed.clone().unwrap_or_default();
        let mut packages = Self { wanted: Vec::new(), sets: Vec::new(), installed };
        // On a runner's search path, a package's code would run outside every sandbox.
        if script.runner.is_some() && !script.packages.is_empty() {
            return Err(Error::invalid_request("a runner has its own interpreter, so it cannot be given packages")
                .with_hint("declare them in the script, for a runner that installs them"));
        }
        if script.runner.is_some() || script.installed.is_some() {
            return Ok(packages);
        }
        for language in Language::interpreted() {
            let is_own = script.language.interpreted() == Some(language);
            if !is_own && script.language != ScriptLanguage::Shell && !script.names_packages_of(language) {
                continue;
            }
            // A block in a script of another language is only text, as in a heredoc.
            let request = Request::new(language, if is_own { &*script.text } else { "" }).build(workspace.policy.build);
            let named = script.packages.iter().filter(|(of, _)| *of == language).map(|(_, name)| name);
            let mut request = named.fold(request, Request::package);
            request.package_access = workspace.ceiling.package_access();
            request.ceiling = Some(workspace.ceiling.clone());
            let wanted = Wanted::by(&request, Runtime::Process, &workspace.host.0.settings)?;
            packages.wanted.extend(wanted.map(|wanted| (language, wanted)));
        }
        Ok(packages)
    }

    /// Dropping the future kills an install that nobody else waits for.
    pub(super) async fn install(&mut self, workspace: &Workspace, script: &Script) -> Result<(), Error> {
        for (language, wanted) in std::mem::take(&mut self.wanted) {
            let found = workspace.host.0.launcher.interpreter_within(language, workspace.policy.limits.timeout).await;
            let interpreter = match found {
                // A shell script can do without the base set of an interpreter that is not there.
                Err(_) if script.language == ScriptLanguage::Shell && !script.names_packages_of(language) => continue,
                found => found?.program.clone(),
            };
            let set = workspace.host.0.packages.provide(wanted).await?;
            self.installed.push(Installed { language, interpreter, folder: set.folder().into() });
            self.sets.push((language, set));
        }
        Ok(())
    }

    pub(super) fn folder(&self, language: Language) -> Option<&Path> {
        self.installed.iter().find(|set| set.language == language).map(|set| set.folder.as_path())
    }

    /// Every package that was provided, written as the requirement for just that version.
    pub(super) fn versions(&self) -> Vec<String> {
        let mut all = Vec::new();
        for (language, set) in &self.sets {
            let sign = language.interpreter().map_or("", |interpreter| interpreter.packages.pin_sign);
            all.extend(set.resolved().iter().map(|(name, version)| format!("{name}{sign}{version}")));
        }
        all
    }

    /// What would help, if the script's output ends with a failed import.
    pub(super) async fn hints(&self, workspace: &Workspace, script: &Script, log: &str) -> Option<Vec<Hint>> {
        let language = script.language.interpreted().filter(|_| script.runner.is_none())?;
        let set = self.sets.iter().find(|(of, _)| *of == language).map(|(_, set)| &**set);
        if let Some(hint) = set.and_then(|set| set.hint_for_failure(&[log])) {
            return Some(vec![hint]);
        }
        let (module, source) = (missing_module(language, log)?, script.text.as_bytes());
        let policy = &workspace.policy;
        let missing = MissingModule {
            name: module.into(),
            language,
            source: script.text.clone().into(),
            file: script.origin.clone(),
            elsewhere: Vec::from_iter(workspace.host.0.settings.user_folder.clone()),
            granted: Granted::look_up(policy).await.ok().filter(|_| policy.sandbox != SandboxMode::Off),
        };
        // A script runs from a copy, so no grant would mend an import by a relative path.
        let local =
            blocking(move || Ok(Some(missing).filter(|it| !it.name.starts_with(['.', '/'])).and_then(|it| it.hints())))
                .await;
        let package = || crate::packages::for_missing_module(module, language, source, Runtime::Process, set, false);
        local.ok().flatten().or_else(|| Some(vec![package()?]))
    }
}

fn missing_module(language: Language, log: &str) -> Option<&str> {
    let (openings, lines) = language.interpreter()?.packages.missing_module_lines;
    let mut last_lines = log.trim_end().rsplit('\n').take(lines);
    let named = last_lines.find_map(|line| openings.iter().find_map(|opening| line.strip_prefix(opening)))?;
    named.split_once('\'').map(|(name, _)| name)
}

/// Lets a Node script find the declared packages, and then the workspace's. Gives the path to run it by. It blocks.
///
/// `import` knows no search path: it looks in `node_modules` beside the script, and then in each folder above.
pub(super) fn link_for_node(script: &Path, workspace: &Path, set: Option<&Path>) -> io::Result<PathBuf> {
    // Else a stranger's file further up could make it a module.
    std::fs::write(script.with_file_name("package.json"), "{}\n")?;
    symlink(workspace.join("node_modules"), script.with_file_name("node_modules"))?;
    let Some(set) = set else { return Ok(script.into()) };
    let inner = script.with_file_name("packages");
    std::fs::create_dir(&inner)?;
    symlink(set.join("node_modules"), inner.join("node_modules"))?;
    let same_file = inner.join(script.file_name().unwrap_or_default());
    std::fs::hard_link(script, &same_file).or_else(|_| std::fs::copy(script, &same_file).map(drop))?;
    Ok(same_file)
}
