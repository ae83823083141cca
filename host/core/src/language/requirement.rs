//! A package as a caller names it. It is untrusted, so only a registry's names and versions get through.

use crate::{Error, Language};

pub(super) const MAX_LENGTH: usize = 512;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Requirement {
    /// As the registry compares names.
    pub(crate) name: String,
    /// What follows the name: extras, versions and a marker for Python, or `@` and a range for Node.
    pub(crate) detail: String,
}

impl Requirement {
    pub(crate) fn parse(language: Language, text: &str) -> Result<Self, Error> {
        let Some(rules) = language.interpreter().map(|interpreter| &interpreter.packages) else {
            return Err(Error::invalid_request(format!("{} takes no packages", language.description().noun)));
        };
        (text.len() <= MAX_LENGTH).then(|| (rules.parse)(text.trim_matches(' '))).flatten().ok_or_else(|| {
            let (shown, examples) = (&text[..text.floor_char_boundary(100)], rules.examples);
            Error::invalid_request(format!("{shown:?} is not the name of a package in a registry, with its versions"))
                .with_hint(format!("write it as {examples}; URLs, paths, git, aliases and options are not accepted"))
        })
    }

    pub(crate) fn text(&self) -> String {
        format!("{}{}", self.name, self.detail)
    }
}

pub(super) fn only(text: &str, punctuation: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && only(text, "._-")
}

pub(super) fn is_archive(text: &str, endings: &[&str]) -> bool {
    let text = text.trim_end().to_ascii_lowercase();
    endings.iter().any(|ending| text.ends_with(ending))
}
