//! The packages of a running sandbox.
//!
//! Its interpreters search a link among the support files. A set that is installed later cannot be granted any more,
//! so its files are linked into the support folder, and the link is pointed at them.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use handler_wrappers::SESSION_PYTHON_GUARD;
use tokio::sync::{Mutex, OnceCell};

use super::inside::{Inside, Variables, prepend};
use crate::language::Requirement;
use crate::launch::Needs;
use crate::packages::{Set, Wanted};
use crate::session::builder::Config;
use crate::{Error, Language, Policy, Request, Runtime};

/// Each may leave a copy of its set in the temp dir.
const MAX_INSTALLS: usize = 64;
/// The folder of `wrappers/session/guard.py` among the support files.
const GUARD: &str = "python-guard";

/// What one language has.
#[derive(Default)]
struct Installed {
    requested: Vec<String>,
    /// The base set, if the sandbox was granted its folder.
    granted: Option<Arc<Set>>,
    current: Option<Arc<Set>>,
    /// The folder that `current` was linked into.
    copy: Option<PathBuf>,
    installs: usize,
}

#[derive(Default)]
struct OfLanguage {
    installed: Mutex<Installed>,
    has_base: AtomicBool,
    /// How it went when the first command asked for the base packages.
    base_for_commands: OnceCell<Result<(), Error>>,
}

pub(super) struct Packages(HashMap<Language, OfLanguage>);

fn wanted(config: &Config, policy: &Policy, language: Language, names: &[String]) -> Result<Option<Wanted>, Error> {
    let mut request = names.iter().fold(Request::new(language, "").build(policy.build), Request::package);
    if let Some(ceiling) = &config.ceiling {
        request.package_access = ceiling.package_access();
        request.ceiling = Some(Arc::new(ceiling.clone()));
    }
    Wanted::by(&request, Runtime::Process, &config.host.0.settings)
}

impl Packages {
    /// Grants the base sets that are in the cache. The others are installed when they are first needed.
    pub(super) async fn with_cached_base(config: &Config, policy: &Policy, needs: &mut Needs) -> Self {
        let mut all = HashMap::new();
        for language in Language::interpreted() {
            let granted = match wanted(config, policy, language, &[]) {
                Ok(Some(base)) => config.host.0.packages.cached(base).await,
                _ => None,
            };
            needs.readable.extend(granted.iter().map(|set| set.folder().to_owned()));
            let installed = Mutex::new(Installed { granted, ..Installed::default() });
            all.insert(language, OfLanguage { installed, ..OfLanguage::default() });
        }
        Self(all)
    }

    fn has_base(&self, language: Language) -> bool {
        self.0.get(&language).is_some_and(|it| it.has_base.load(Ordering::Relaxed))
    }

    /// Lets the cache drop its sets.
    pub(super) async fn release(&self) {
        for each in self.0.values() {
            *each.installed.lock().await = Installed::default();
        }
    }
}

fn link_name(language: Language) -> String {
    format!("{language}-packages")
}

impl Inside {
    /// Puts the packages on the search paths in `env`, and lists the same folders for `wrappers/session/shell.sh`.
    pub(super) async fn show_packages(&self, env: &mut Variables) -> Result<(), Error> {
        let (support, mut listing) = (self.sandbox.support_dir(), String::new());
        for (language, interpreter) in Language::interpreted().filter_map(|it| Some((it, it.interpreter()?))) {
            let (rules, link) = (&interpreter.packages, support.join(link_name(language)));
            let (variable, programs) = (rules.search_variable, link.join(rules.programs_folder));
            let folders = match rules.startup_files {
                Some((_, hook)) => vec![support.join(GUARD), rules.search_entry(&link), link.join(hook)],
                None => vec![rules.search_entry(&link)],
            };
            for (name, folder) in folders.iter().map(|folder| (variable, folder)).chain([("PATH", &programs)]) {
                listing += &format!("{name} {}\n", folder.display());
            }
            let known = env.remove(&std::ffi::OsString::from(variable)).unwrap_or_default();
            prepend(env, variable, folders);
            prepend(env, variable, std::env::split_paths(&known).filter(|path| !path.as_os_str().is_empty()));
            prepend(env, "PATH", [programs]);
        }
        let python = self.interpreter(Language::Python).ok().map(|python| python.program.clone());
        self.add_files(move |support| {
            python.map_or(Ok(()), |python| write_guard(support, &python))?;
            fs::write(support.join("search-paths.new"), listing)?;
            fs::rename(support.join("search-paths.new"), support.join("search-paths"))
        })
        .await
    }

    /// Makes sure of the base packages. Unless they are missing, it does not wait for an install of others.
    pub(in crate::session) async fn provide_base(&self, language: Language) -> Result<(), Error> {
        if self.packages.has_base(language) { Ok(()) } else { self.install(language, &[]).await.map(drop) }
    }

    /// Tries once for the base packages. Most commands need none, so they neither fail nor wait for a further try.
    pub(super) async fn try_base(&self) {
        for (language, each) in self.packages.0.iter().filter(|(language, _)| self.interpreter(**language).is_ok()) {
            each.base_for_commands.get_or_init(|| self.provide_base(*language)).await;
        }
    }

    /// A sentence for each language whose base packages commands still lack.
    pub(super) fn missing_base(&self) -> Vec<String> {
        let notice = |language: Language| {
            let error = self.packages.0.get(&language)?.base_for_commands.get()?.as_ref().err()?;
            Some(self.masker.mask(&format!("the base packages for {language} are missing: {}", error.message)))
        };
        Language::interpreted().filter(|language| !self.packages.has_base(*language)).filter_map(notice).collect()
    }

    /// Adds packages to those that it has. Gives the new set, if there is one.
    pub(in crate::session) async fn install(
        &self,
        language: Language,
        names: &[String],
    ) -> Result<Option<Arc<Set>>, Error> {
        let installing = self.ended.run_until_cancelled(self.change_set(language, names));
        installing.await.unwrap_or_else(|| Err(self.ended_error()))
    }

    async fn change_set(&self, language: Language, names: &[String]) -> Result<Option<Arc<Set>>, Error> {
        let config = self.admit()?;
        self.interpreter(language)?;
        let Some(OfLanguage { installed, has_base, .. }) = self.packages.0.get(&language) else { return Ok(None) };
        let mut installed = installed.lock().await;
        let mut requested = installed.requested.clone();
        for text in names {
            let new = Requirement::parse(language, text)?;
            let is_same = |old: &String| Requirement::parse(language, old).is_ok_and(|old| old.name == new.name);
            // A bare name is content with whichever version was asked for.
            if !new.detail.is_empty() || !requested.iter().any(is_same) {
                requested.retain(|old| !is_same(old));
                requested.push(text.clone());
            }
        }
        let set = match wanted(&config, &self.policy, language, &requested)? {
            Some(wanted) => Some(config.host.0.packages.provide(wanted).await?),
            None => None,
        };
        let is_this =
            |other: &Option<Arc<Set>>| other.as_ref().map(|it| it.folder()) == set.as_ref().map(|it| it.folder());
        if let Some(new) = set.clone().filter(|_| !is_this(&installed.current)) {
            if installed.installs >= MAX_INSTALLS {
                return Err(Error::denied(format!("a sandbox may change its packages {MAX_INSTALLS} times")));
            }
            installed.installs += 1;
            let copy = (!is_this(&installed.granted))
                .then(|| PathBuf::from(format!("{}.{}", link_name(language), installed.installs)));
            let (own_copy, old) = (copy.clone(), installed.copy.clone());
            self.add_files(move |support| point_at(&new, support, &link_name(language), own_copy, old)).await?;
            (installed.current, installed.copy) = (set.clone(), copy);
        }
        installed.requested = requested;
        has_base.store(true, Ordering::Relaxed);
        Ok(set)
    }
}

fn write_guard(support: &Path, python: &Path) -> io::Result<()> {
    let (folder, packages) = (support.join(GUARD), support.join(link_name(Language::Python)));
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("paths"), [python, &packages].map(|path| path.as_os_str().as_encoded_bytes()).join(&0))?;
    fs::write(folder.join("sitecustomize.py"), SESSION_PYTHON_GUARD)
}

/// The `old` copy stays, because modules that are loaded know their files by their real paths.
fn point_at(set: &Set, support: &Path, link: &str, copy: Option<PathBuf>, old: Option<PathBuf>) -> io::Result<()> {
    if let Some(copy) = copy.as_ref().map(|name| support.join(name)) {
        let old = old.map_or_else(|| set.folder().to_owned(), |name| support.join(name));
        link_folder(set.folder(), &copy, &old).inspect_err(|_| drop(fs::remove_dir_all(&copy)))?;
    }
    let new_link = support.join(format!("{link}.new"));
    symlink(copy.as_deref().unwrap_or(set.folder()), &new_link)?;
    fs::rename(new_link, support.join(link))
}

/// Copies a folder, with hard links where it can: to its own files, or else to the same ones in `old`.
fn link_folder(from: &Path, to: &Path, old: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to, old) = (entry.path(), to.join(entry.file_name()), old.join(entry.file_name()));
        match entry.file_type()? {
            kind if kind.is_dir() => link_folder(&from, &to, &old)?,
            kind if kind.is_symlink() => symlink(fs::read_link(from)?, to)?,
            _ if fs::hard_link(&from, &to).is_ok() => {}
            _ if is_same_file(&from, &old).unwrap_or(false) && fs::hard_link(&old, &to).is_ok() => {}
            _ => drop(fs::copy(&from, &to)?),
        }
    }
    Ok(())
}

fn is_same_file(one: &Path, other: &Path) -> io::Result<bool> {
    let facts = |path: &Path| path.symlink_metadata().map(|found| (found.len(), found.permissions()));
    Ok(facts(one)? == facts(other)? && fs::read(one)? == fs::read(other)?)
}
