//! What a warm process imports before it meets a call.

use serde_json::json;

use super::Set;
use crate::{Language, Policy};

/// The `--packages` argument of a wrapper, or nothing if there is nothing to import.
///
/// It has the names of the call's variables, never their values. A package that reads one as it loads would miss it,
/// so the wrapper then leaves that import to the call.
pub(crate) fn argument(
    set: &Set,
    source: &[u8],
    policy: &Policy,
    set_at_start: impl Fn(&str) -> bool,
) -> Option<String> {
    let is_late = |name: &&str| policy.secrets.contains_key(*name) || !set_at_start(name);
    let variables: Vec<_> = policy.variables().map(|(name, _)| name).filter(is_late).collect();
    let modules = &set.record.contents.modules;
    if set.language == Language::Python {
        let task = json!({"import": modules, "variables": variables});
        return (!modules.is_empty()).then(|| format!("--packages={task}"));
    }
    // Node has no parent to try a package in, so it loads only what the source would load anyway.
    let named_after = |opening: &str| -> Vec<&String> {
        let is_named = |name: &&String| {
            ['"', '\'']
                .iter()
                .any(|q| memchr::memmem::find(source, format!("{opening}{q}{name}{q}").as_bytes()).is_some())
        };
        modules.iter().filter(is_named).collect()
    };
    // An ES module cannot be unloaded.
    let (required, imported) =
        (named_after("require("), if variables.is_empty() { named_after("from ") } else { vec![] });
    let task = json!({"folder": set.folder().to_string_lossy(), "require": required, "import": imported, "variables": variables});
    (required.len() + imported.len() > 0).then(|| format!("--packages={task}"))
}
