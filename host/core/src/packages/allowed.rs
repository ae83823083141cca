//! Holds a caller's packages to the operator's list.

use crate::language::Requirement;
use crate::{Error, Language, Remedy};

/// The requirements to install for one that a caller named: itself, narrowed to the versions that the list allows.
pub(super) fn narrow(wanted: Requirement, list: &[String], language: Language) -> Result<Vec<Requirement>, Error> {
    let rules = &language.require_interpreter()?.packages;
    let entries = list.iter().map(|text| rules.prefix.and_then(|prefix| text.strip_prefix(prefix)).unwrap_or(text));
    let mut entries = entries.filter_map(|text| Requirement::parse(language, text).ok());
    let Some(allowed) = entries.find(|entry| entry.name == wanted.name) else {
        return Err(refusal(format!("the package {} is not among those that this caller may name", wanted.name)));
    };
    if allowed.detail.is_empty() || allowed == wanted {
        return Ok(vec![wanted]);
    }
    let is_exact = |version: &&str| version.split('.').all(|part| part.parse::<u64>().is_ok());
    let pinned = wanted.detail.strip_prefix(rules.pin_sign).filter(is_exact);
    match pinned.and_then(|version| (rules.manifest.satisfies)(allowed.detail.trim_start_matches('@'), version)) {
        Some(true) => Ok(vec![wanted]),
        None if wanted.detail.is_empty() => Ok(vec![allowed]),
        // The installer then has to satisfy both.
        None if rules.may_repeat => Ok(vec![wanted, allowed]),
        _ => Err(refusal(format!("this caller may have {}, and asks for {}", allowed.text(), wanted.text()))),
    }
}

pub(super) fn refusal(message: String) -> Error {
    Error::denied(message).with_remedies([Remedy::Set { key: "grantable.packages", to: "a list that allows it" }])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn narrowed(language: Language, text: &str) -> Option<String> {
        let list = ["Pandas", "pydantic>=2", "npm:lodash@^4"].map(String::from);
        let found = narrow(Requirement::parse(language, text).unwrap(), &list, language).ok()?;
        Some(Vec::from_iter(found.iter().map(Requirement::text)).join(" "))
    }

    #[test]
    fn a_requirement_keeps_within_its_entry() {
        for (language, text, expected) in [
            (Language::Python, "pandas==1.5", Some("pandas==1.5")),
            (Language::Python, "pydantic", Some("pydantic>=2")),
            (Language::Python, "pydantic==2.7", Some("pydantic==2.7")),
            (Language::Python, "pydantic<3", Some("pydantic<3 pydantic>=2")),
            (Language::Python, "pydantic==1.10", None),
            (Language::Python, "pandas-stubs", None),
            (Language::Python, "lodash", None),
            (Language::Node, "lodash", Some("lodash@^4")),
            (Language::Node, "lodash@4.17.21", Some("lodash@4.17.21")),
            (Language::Node, "lodash@3.10.1", None),
            (Language::Node, "lodash@>=3", None),
        ] {
            assert_eq!(narrowed(language, text).as_deref(), expected, "{text}");
        }
    }
}
