//! Named handlers, and the operator's bounds on what a caller may ask for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use handler_host::{Ceiling, Error, ErrorKind, Language, Policy, Request, RequestBody};

use crate::descriptions::Loads;
use crate::handler_folder::{HandlerFolder, not_found};
use crate::hints::{Caller, Reader};
use crate::sidecar::off_thread;

/// Turns a caller's [`RequestBody`] into a [`Request`], for every protocol. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct Catalog(Arc<Contents>);

#[derive(Debug, Clone)]
struct Contents {
    policy: Policy,
    ceiling: Ceiling,
    folder: Option<Arc<HandlerFolder>>,
    profiles: BTreeMap<String, Policy>,
    templates: BTreeMap<String, Policy>,
    offered: Offered,
    loads: Arc<Loads>,
}

/// Which of the named handlers a caller may run.
#[derive(Debug, Clone)]
pub enum Offered {
    /// Every one.
    All,
    /// Those that have no profile of their own, which are all but these.
    AllBut(BTreeSet<String>),
    /// These.
    Only(BTreeSet<String>),
}

impl Offered {
    fn includes(&self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::AllBut(names) => !names.contains(name),
            Self::Only(names) => names.contains(name),
        }
    }
}

impl Catalog {
    /// A catalog with no named handlers.
    pub fn new(policy: Policy, ceiling: Ceiling) -> Self {
        let (profiles, templates, offered) = (BTreeMap::new(), BTreeMap::new(), Offered::All);
        Self(Arc::new(Contents { policy, ceiling, folder: None, profiles, templates, offered, loads: Arc::default() }))
    }

    /// Serves some of the handlers of another catalog, as to a tenant.
    #[must_use]
    pub fn with_handlers_of(mut self, other: &Self, offered: Offered) -> Self {
        let contents = Arc::make_mut(&mut self.0);
        (contents.folder, contents.offered) = (other.0.folder.clone(), offered);
        self
    }

    /// Serves the handlers in this folder by their stems. Each call gets its files as they are at that moment.
    ///
    /// `exposed` names those that are served although they do not look like handlers, such as shell scripts.
    pub fn with_folder(mut self, folder: &Path, exposed: &[String]) -> Result<Self, Error> {
        let folder = HandlerFolder::new(folder, exposed.iter().cloned().collect())?;
        Arc::make_mut(&mut self.0).folder = Some(Arc::new(folder));
        Ok(self)
    }

    /// Runs the handler of this name under a policy of its own.
    #[must_use]
    pub fn with_profile(mut self, name: impl Into<String>, policy: Policy) -> Self {
        Arc::make_mut(&mut self.0).profiles.insert(name.into(), policy);
        self
    }

    /// Lets the caller start sandboxes under this policy, by naming it as an E2B template.
    #[must_use]
    pub fn with_template(mut self, name: impl Into<String>, policy: Policy) -> Self {
        Arc::make_mut(&mut self.0).templates.insert(name.into(), policy);
        self
    }

    pub(crate) fn templates(&self) -> &BTreeMap<String, Policy> {
        &self.0.templates
    }

    /// The policy of inline source, or that of a named handler.
    pub fn policy(&self, name: Option<&str>) -> &Policy {
        name.and_then(|name| self.0.profiles.get(name)).unwrap_or(&self.0.policy)
    }

    /// Every policy that a call or a sandbox can start from.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.0.profiles.values().chain(self.0.templates.values()).chain([&self.0.policy])
    }

    /// What a caller may ask for.
    pub fn ceiling(&self) -> &Ceiling {
        &self.0.ceiling
    }

    /// Whether the handler has rights that its caller must not turn to its own use.
    pub(crate) fn is_guarded(&self, name: &str) -> bool {
        self.0.profiles.contains_key(name) || !self.0.ceiling.allow_inline
    }

    /// Words hints for this caller of inline source or of a named handler.
    pub(crate) fn reader<'a>(&'a self, caller: Caller, handler: Option<&'a str>) -> Reader<'a> {
        Reader { caller, catalog: self, handler }
    }

    pub(crate) fn loads(&self) -> &Loads {
        &self.0.loads
    }

    /// [`Self::request`], for async code. A small body that names no file is done in place.
    pub(crate) async fn resolve(&self, body: RequestBody) -> Result<Request, Error> {
        let has_paths = body.grants.as_ref().is_some_and(|grants| !grants.read.is_empty() || !grants.write.is_empty());
        let is_small = body.source.as_ref().is_none_or(|source| source.len() < 1 << 20);
        if is_small && body.handler.is_none() && body.workspace.is_none() && body.files.is_none() && !has_paths {
            return self.request(body);
        }
        let catalog = self.clone();
        off_thread(move || catalog.request(body)).await
    }

    /// The request that a body stands for. The error for an unknown handler has the type `NotFound`.
    pub fn request(&self, body: RequestBody) -> Result<Request, Error> {
        let name = body.handler.as_deref();
        let policy = self.policy(name);
        if let Some(name) = name.filter(|name| !self.0.offered.includes(name)) {
            let shown = &name[..name.floor_char_boundary(256)];
            return Err(Error::new(ErrorKind::Denied, format!("this caller may not run the handler {shown:?}")));
        }
        if let Some(name) = name.filter(|name| self.is_guarded(name)) {
            let why = match self.0.profiles.contains_key(name) {
                true => format!("the handler {name:?} has a profile of its own"),
                false => "this caller may not send its own code".into(),
            };
            refuse_wishes(&why, &body)?;
        }
        let named = name.map(|name| self.load(name)).transpose()?;
        body.into_request(named, policy, &self.0.ceiling)
    }

    /// The request for a file or folder of this machine, which only a private host's caller may name. It blocks.
    pub(crate) fn at_path(&self, mut body: RequestBody, path: &Path) -> Result<Request, Error> {
        if body.source.is_some() || body.handler.is_some() {
            return Err(Error::new(ErrorKind::InvalidRequest, "a request with a `path` has no `source` or `handler`"));
        }
        let language = body.language.take().map(|name| name.parse()).transpose()?;
        let found =
            if path.is_dir() { Request::from_folder(path, language) } else { Request::from_file(path, language) };
        body.handler = Some(String::new());
        body.into_request(Some(found?), &self.0.policy, &self.0.ceiling)
    }

    /// The request that a body stands for, under a variant of the operator's policy.
    pub(crate) fn inline_under(&self, body: RequestBody, policy: &Policy) -> Result<Request, Error> {
        body.into_request(None, policy, &self.0.ceiling)
    }

    /// The named handlers and their languages, in order of name.
    pub fn list(&self) -> Result<Vec<(String, Language)>, Error> {
        let mut found = self.0.folder.as_ref().map_or(Ok(Vec::new()), |folder| folder.list())?;
        found.retain(|(name, _)| self.0.offered.includes(name));
        Ok(found)
    }

    /// [`Self::list`], for async code.
    pub(crate) async fn handlers(&self) -> Result<Vec<(String, Language)>, Error> {
        let catalog = self.clone();
        off_thread(move || catalog.list()).await
    }

    fn load(&self, name: &str) -> Result<Request, Error> {
        let Some(folder) = &self.0.folder else {
            return Err(
                not_found(name).with_hint("only the operator can provide handlers, with the `serve.handlers` setting")
            );
        };
        folder.load(name, &self.policy(Some(name)).limits)
    }
}

/// Fails if the body would turn a named handler's rights to its caller's use.
fn refuse_wishes(why: &str, body: &RequestBody) -> Result<(), Error> {
    let refusal = |rule: String| Error::new(ErrorKind::Denied, format!("{why}, so {rule}"));
    // A package, a module, a working directory or a variable such as PATH would run the caller's code.
    if body.env.iter().flatten().next().is_some()
        || body.secrets.iter().flatten().next().is_some()
        || body.packages.iter().flatten().next().is_some()
        || body.modules.iter().flatten().next().is_some()
        || body.workspace.is_some()
    {
        let rule = "it takes no `env`, `secrets`, `packages`, `modules` or `workspace`";
        return Err(refusal(rule.into()).with_hint("pass the values in its input"));
    }
    // With these, the caller could call any function, set any parameter, or skip the check of the input.
    let chosen = [
        ("style", body.style.is_some()),
        ("entry", body.entry.is_some()),
        ("typed", body.typed.is_some()),
        ("build", body.build.is_some()),
    ];
    match chosen.into_iter().find(|(_, is_given)| *is_given) {
        Some((field, _)) => Err(refusal(format!("only the operator chooses its `{field}`"))),
        None => Ok(()),
    }
}
