//! Tells a module of the user's own from a package, so that no hint has them install a stranger's of that name.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use crate::policy::granted::Granted;
use crate::{Hint, Language, Remedy};

/// How many folders above a source's own are searched.
const MAX_CLIMB: usize = 4;

/// A module that an import missed, and where the user's own may lie.
pub(crate) struct MissingModule {
    pub(crate) name: String,
    pub(crate) language: Language,
    pub(crate) source: bytes::Bytes,
    pub(crate) file: Option<PathBuf>,
    /// Further folders, which the interpreter does not search by itself.
    pub(crate) elsewhere: Vec<PathBuf>,
    /// None if nothing confines the call.
    pub(crate) granted: Option<Granted>,
}

/// The folder of a file's name, and then that of the file itself, which differs for a link. Both are without links.
pub(crate) fn folders_of(file: &Path) -> Vec<PathBuf> {
    let real = file.canonicalize().ok().and_then(|real| Some(real.parent()?.to_owned()));
    let mut folders =
        Vec::from_iter(file.parent().and_then(|folder| folder.canonicalize().ok()).into_iter().chain(real));
    folders.dedup();
    folders
}

/// Whether the folder has a source file of this name, or a folder of them.
pub(crate) fn has_module(folder: &Path, name: &str, language: Language) -> bool {
    let (path, extensions) = (folder.join(name), language.description().extensions);
    let is_source = |path: &Path| path.extension().is_some_and(|own| extensions.iter().any(|known| own == *known));
    (is_source(&path) && path.is_file())
        || extensions.iter().any(|extension| folder.join(format!("{name}.{extension}")).is_file())
        || path.read_dir().into_iter().flatten().flatten().take(1000).any(|entry| is_source(&entry.path()))
}

/// The root, a home and a folder such as /tmp hold all kinds of things, and no hint should have them granted.
fn may_be_project(folder: &Path) -> bool {
    let is_shared = folder.metadata().is_ok_and(|it| it.mode() & 0o002 != 0);
    !is_shared && folder.parent().is_some() && std::env::home_dir().is_none_or(|home| !home.starts_with(folder))
}

/// The hints for a name that is no package, but code in the project's own folder or its `src`. This blocks.
pub(crate) fn for_projects_own(project: &Path, name: &str, language: Language) -> Option<Vec<Hint>> {
    let has = |name: &str| [project, &project.join("src")].into_iter().any(|it| has_module(it, name, language));
    let rules = &language.interpreter()?.packages;
    if rules.search_folder.is_some() {
        let cause = "that looks like an alias of your own code, and the `paths` of tsconfig.json are not read";
        let path = name.strip_prefix('@').filter(|path| !path.starts_with('/') && !path.contains(".."))?;
        return has(path).then(|| vec![Hint::new(cause, [Remedy::advice("import it by a relative path")])]);
    }
    // A package's metadata goes by a name that may have hyphens.
    let top = (rules.top_module)(name);
    let cause = format!("{top} is the project's own code, which is imported from its folder and has no metadata");
    let is_own = !top.is_empty() && !top.contains('/') && top != "handler" && has(&top.replace('-', "_"));
    is_own.then(|| Vec::from_iter((top == name).then(|| Hint::new(cause, []))))
}

impl MissingModule {
    /// What would make it import, if it is the user's own. All of the hints apply. This blocks.
    pub(crate) fn hints(&self) -> Option<Vec<Hint>> {
        let own = self.file.as_deref().map(folders_of).unwrap_or_default();
        if self.name.starts_with(['.', '/']) {
            return self.for_path(&own);
        }
        let rules = &self.language.interpreter()?.packages;
        let top = (rules.top_module)(&self.name);
        let above = own
            .iter()
            .flat_map(|folder| folder.ancestors().skip(1).take(MAX_CLIMB).take_while(|it| may_be_project(it)));
        let near = Vec::from_iter(own.iter().map(PathBuf::as_path).chain(above));
        let mut folders = near.iter().copied().chain(self.elsewhere.iter().map(PathBuf::as_path));
        let is_installed =
            |folder: &Path| rules.search_folder.is_some() && rules.search_entry(folder).join(&top).is_dir();
        // A source may be named for the package that it uses.
        let is_namesake = self.file.as_deref().and_then(Path::file_stem).is_some_and(|stem| *stem == *top);
        let folder =
            folders.find(|folder| is_installed(folder) || (!is_namesake && has_module(folder, &top, self.language)))?;
        if rules.search_folder.is_some() && !is_installed(folder) {
            let cause = format!("a bare name means a package, and {top} is a module in {}", folder.display());
            return Some(vec![Hint::new(cause, [Remedy::advice("import it by a path that starts with ./ or ../")])]);
        }

        let mut hints = Vec::from_iter(self.grant(&format!("{top} is a module in {}", folder.display()), folder));
        let is_searched = match rules.search_folder {
            Some(_) => near.contains(&folder),
            None => own.iter().any(|own| own == folder),
        };
        let may_add_it = memchr::memmem::find(&self.source, rules.own_search_path.as_bytes()).is_some();
        if !is_searched && (hints.is_empty() || !may_add_it) {
            let entry = rules.search_entry(folder);
            let variable = Remedy::Variable { name: rules.search_variable.into(), value: Some(text(&entry)) };
            hints.push(Hint::new(format!("the folder of {top} must be on the search path"), [variable]));
        }
        Some(hints)
    }

    /// For a module that is named by its path. One grant must hold both it and the source.
    fn for_path(&self, own: &[PathBuf]) -> Option<Vec<Hint>> {
        let Some(from) = own.iter().find(|folder| has_module(folder, &self.name, self.language)).or(own.first()) else {
            let cause = "a source that has no file imports from its working directory";
            let has_workspace = self.granted.as_ref().is_some_and(|granted| granted.workspace.is_some());
            return (!has_workspace).then(|| vec![Hint::new(cause, [Remedy::Workspace])]);
        };
        let mut target = PathBuf::new();
        for part in from.join(&self.name).components() {
            if part == Component::ParentDir { _ = target.pop() } else { target.push(part) }
        }
        let shared = from.ancestors().find(|folder| target.starts_with(folder)).filter(|it| it.parent().is_some());
        Some(Vec::from_iter(self.grant("the module is one of your own", shared.or(target.parent())?)))
    }

    fn grant(&self, what: &str, folder: &Path) -> Option<Hint> {
        let is_missing = self.granted.as_ref().is_some_and(|granted| !granted.covers(folder, false));
        is_missing.then(|| {
            Hint::new(format!("{what}, and imports once its folder is granted"), [Remedy::Read(Some(text(folder)))])
        })
    }
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}
