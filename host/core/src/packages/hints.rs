//! Says how to declare the package that an import missed.

use super::Set;
use super::metadata::has_block;
use crate::language::Requirement;
use crate::{Hint, Language, Remedy, Runtime};

/// `set` is the one that the source ran with. `has_manifest` says that it has a manifest, or a folder for one.
pub(crate) fn for_missing_module(
    module: &str,
    language: Language,
    source: &[u8],
    runtime: Runtime,
    set: Option<&Set>,
    has_manifest: bool,
) -> Option<Hint> {
    let (interpreter, wasi) = (language.interpreter()?, runtime == Runtime::Wasi);
    let contents = set.map(|set| &set.record.contents);
    let top = (interpreter.packages.top_module)(module);
    if let Some((name, _)) = contents.and_then(|it| it.native.iter().find(|(_, modules)| modules.contains(&top))) {
        return wasi.then(|| {
            Hint::new(format!("{name} has native code, which the WASI runtime cannot load"), [Remedy::UseProcess])
        });
    }
    let package = Requirement::parse(language, &(interpreter.packages.provider)(module)?).ok()?;
    let name = package.name;
    if !package.detail.is_empty() || contents.is_some_and(|contents| contents.resolved.contains_key(&name)) {
        return None;
    }
    let sign = interpreter.comment_sign;
    let mut hint = Hint::new(format!("its package may be named {name}"), []);
    if wasi {
        hint.cause.insert_str(0, "the WASI runtime sees none of this machine's packages; ");
        hint.remedies.push(Remedy::UseProcess);
    }
    if has_block(sign, source) {
        hint.remedies.push(Remedy::Declare(format!("add \"{name}\" to the source's dependencies")));
    } else if has_manifest {
        let file = interpreter.packages.manifest.usual_file;
        hint.remedies.extend([Remedy::Declare(format!("add \"{name}\" to its {file}")), Remedy::Package(name)]);
    } else {
        let block = format!("{sign} /// script\n{sign} dependencies = [\"{name}\"]\n{sign} ///");
        hint.remedies.extend([Remedy::Package(name), Remedy::Declare(format!("start the source with:\n{block}"))]);
    }
    Some(hint)
}

impl Set {
    /// For a failure whose texts name a package that was installed without its install script.
    pub(crate) fn hint_for_failure(&self, texts: &[&str]) -> Option<Hint> {
        const SYMPTOMS: [&str; 6] = ["bindings", ".node", "Cannot find module", "ENOENT", "install", "binary"];
        let mentions = |word: &str| texts.iter().any(|text| text.contains(word));
        let mut skipped = self.record.contents.skipped_scripts.iter();
        let name =
            skipped.find(|name| mentions(&format!("/node_modules/{name}/")) && SYMPTOMS.into_iter().any(mentions))?;
        let cause = format!("the install script of {name} was skipped, as no package's code runs during an install");
        Some(Hint::new(cause, [Remedy::Build, Remedy::advice("use a package that ships its native code ready-made")]))
    }

    /// A sentence for each package that is older than it would be with builds.
    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        self.record.contents.passed_over.iter().filter_map(|(name, newest)| {
            let chosen = self.resolved().get(name)?;
            Some(format!(
                "{name} {chosen} was installed and not {newest}, as its newer versions need a package that has no \
                 wheel. `--build` builds such packages, in the process runtime."
            ))
        })
    }
}
