//! Which packages a call wants, from all the places that can name them, and whether it may have them.

use std::collections::HashSet;
use std::sync::Arc;

use super::{allowed, metadata};
use crate::language::Requirement;
use crate::language::manifest::{Lock, Manifest};
use crate::policy::ceiling::PackageAccess;
use crate::settings::Settings;
use crate::{Error, Language, Remedy, Request, Runtime};

const MAX_REQUIREMENTS: usize = 100;

/// The checked packages of one call, the base set included.
#[derive(Clone)]
pub(crate) struct Wanted {
    pub(super) language: Language,
    pub(super) runtime: Runtime,
    pub(super) requirements: Vec<Requirement>,
    /// Only one that names packages.
    pub(super) manifest: Option<Arc<Manifest>>,
    /// Whether their own build and install scripts run.
    pub(super) build: bool,
    pub(super) may_install: bool,
}

impl Wanted {
    /// Nothing if the call has no packages. For one name, the request beats the source, which beats the manifest and
    /// then the base set.
    pub(crate) fn by(request: &Request, runtime: Runtime, settings: &Settings) -> Result<Option<Self>, Error> {
        let language = request.language.runs_as();
        let declared = metadata::declared(language, &request.source)?;
        if declared.len() + request.packages.len() > MAX_REQUIREMENTS {
            return Err(Error::invalid_request(format!("a call can name at most {MAX_REQUIREMENTS} packages")));
        }
        let parse = |text: &String| Requirement::parse(language, text);
        let parse_all = |texts: &[String]| texts.iter().map(parse).collect::<Result<Vec<_>, _>>();
        let base = settings.base_packages.iter().filter(|(of, _)| *of == language);
        let base = base.map(|(_, text)| parse(text)).collect::<Result<Vec<_>, _>>()?;
        let manifest = request.manifest.clone().filter(|it| !it.requirements.is_empty() || it.lock.is_some());
        let lock = manifest.as_ref().and_then(|manifest| manifest.lock.as_ref());

        let mut requirements = base.clone();
        requirements.retain(|requirement| lock.is_none_or(|lock| !lock.names.contains(&requirement.name)));
        let listed = manifest.as_ref().map(|manifest| manifest.requirements.clone()).unwrap_or_default();
        for layer in [listed, parse_all(&declared)?, parse_all(&request.packages)?] {
            lay_over(&mut requirements, layer);
        }
        let list = request.ceiling.as_ref().and_then(|ceiling| ceiling.packages.as_ref());
        if let Some(list) = list.filter(|_| request.package_access == PackageAccess::Listed) {
            if lock.is_some() {
                let why = "this caller may name only certain packages, and a lock file, hashes or overrides can bring in others";
                return Err(allowed::refusal(why.into()));
            }
            let narrow = |it| if base.contains(&it) { Ok(vec![it]) } else { allowed::narrow(it, list, language) };
            requirements = requirements.into_iter().map(narrow).collect::<Result<Vec<_>, _>>()?.concat();
        }
        requirements.sort();
        requirements.dedup();

        let beyond_base: Vec<_> = requirements.iter().filter(|it| !base.contains(it)).cloned().collect();
        let is_base = beyond_base.is_empty() && lock.is_none();
        let build = request.build == Some(true) && runtime == Runtime::Process;
        let may_install = matches!(request.package_access, PackageAccess::Install | PackageAccess::Listed) || is_base;
        let wanted = Self { language, runtime, requirements, manifest, build, may_install };
        if request.package_access == PackageAccess::BaseOnly && !is_base {
            let key = language.require_interpreter()?.packages.base_setting;
            let instead = Remedy::Set { key, to: "a list that holds them" };
            return Err(Self { requirements: beyond_base, ..wanted }.refusal(instead));
        }
        if let Some([one, other]) = wanted.requirements.windows(2).find(|pair| pair[0].name == pair[1].name)
            && language.interpreter().is_some_and(|interpreter| !interpreter.packages.may_repeat)
        {
            return Err(Error::invalid_request(format!("{} and {} name one package twice", one.text(), other.text())));
        }
        Ok((!wanted.requirements.is_empty() || wanted.lock().is_some()).then_some(wanted))
    }

    pub(super) fn lock(&self) -> Option<&Lock> {
        self.manifest.as_ref()?.lock.as_ref()
    }

    /// Every requirement, as the key of a set has them.
    pub(super) fn list(&self) -> String {
        Vec::from_iter(self.requirements.iter().map(Requirement::text)).join(", ")
    }

    /// What messages call them.
    pub(super) fn names(&self) -> String {
        let Some(manifest) = &self.manifest else { return self.list() };
        let others = self.requirements.iter().filter(|it| !manifest.requirements.contains(it)).map(Requirement::text);
        let own = format!("the packages of {}", manifest.sources.join(" and "));
        Vec::from_iter(others.chain([own])).join(", ")
    }

    /// `instead` is the operator's way to provide them without allowing every install.
    pub(super) fn refusal(&self, instead: Remedy) -> Error {
        Error::denied(format!("this host does not install packages, and the call needs {}", self.names()))
            .with_remedies([instead, Remedy::Set { key: "grantable.install", to: "true" }])
    }
}

fn lay_over(requirements: &mut Vec<Requirement>, mut layer: Vec<Requirement>) {
    if layer.is_empty() {
        return;
    }
    // A bare name is content with whichever version is already asked for.
    let old: HashSet<_> = requirements.iter().map(|it| &it.name).collect();
    layer.retain(|new| !new.detail.is_empty() || !old.contains(&new.name));
    let new: HashSet<_> = layer.iter().map(|it| &it.name).collect();
    requirements.retain(|old| !new.contains(&old.name));
    requirements.extend(layer);
}
