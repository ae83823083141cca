//! A package as a caller names it. It is untrusted, so only a registry's names and versions get through.

use crate::{Error, Language};

const MAX_LENGTH: usize = 512;
/// The endings that make each installer take a text for a file's name. `lodash.zip` is a package.
const PYTHON_ARCHIVES: &[&str] =
    &[".whl", ".zip", ".tar", ".tgz", ".tbz", ".txz", ".tlz", ".gz", ".bz2", ".xz", ".lz", ".lzma", ".zst"];
const NODE_ARCHIVES: &[&str] = &[".tgz", ".tar", ".tar.gz"];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Requirement {
    /// As the registry compares names.
    pub(super) name: String,
    /// What follows the name: extras, versions and a marker for Python, or `@` and a range for Node.
    pub(super) detail: String,
}

impl Requirement {
    pub(super) fn parse(language: Language, text: &str) -> Result<Self, Error> {
        let (parse, examples): (fn(&str) -> Option<Self>, _) = match language {
            Language::Python => (python, "pandas, pandas==2.2.3 or requests[socks]>=2,<3"),
            Language::Node => (node, "lodash, lodash@4.17.21 or @scope/name@^2"),
            Language::Wasm => return Err(Error::invalid_request("a wasm plugin takes no packages")),
        };
        (text.len() <= MAX_LENGTH).then(|| parse(text.trim_matches(' '))).flatten().ok_or_else(|| {
            let shown = &text[..text.floor_char_boundary(100)];
            Error::invalid_request(format!("{shown:?} is not the name of a package in a registry, with its versions"))
                .with_hint(format!("write it as {examples}; URLs, paths, git, aliases and options are not accepted"))
        })
    }

    pub(super) fn text(&self) -> String {
        format!("{}{}", self.name, self.detail)
    }
}

fn only(text: &str, punctuation: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && only(text, "._-")
}

fn is_archive(text: &str, endings: &[&str]) -> bool {
    let text = text.trim_end().to_ascii_lowercase();
    endings.iter().any(|ending| text.ends_with(ending))
}

/// PEP 508 without URLs: `name[extras] versions ; marker`.
fn python(text: &str) -> Option<Requirement> {
    let (text, marker) = text.split_once(';').map_or((text, None), |(text, marker)| (text, Some(marker.trim())));
    let (name, rest) = text.split_at(text.find(|c| " [(<>=!~".contains(c)).unwrap_or(text.len()));
    let pieces: Vec<_> = rest.split(' ').filter(|piece| !piece.is_empty()).collect();
    let is_inner = |c: char| c.is_ascii_alphanumeric() || c == '.';
    // Without its space, `>=1 2` would ask for another version.
    if pieces.windows(2).any(|pair| pair[0].ends_with(is_inner) && pair[1].starts_with(is_inner)) {
        return None;
    }
    let rest = pieces.concat();
    let (extras, versions) = rest.split_at(if rest.starts_with('[') { rest.find(']')? + 1 } else { 0 });
    let versions = versions.strip_prefix('(').and_then(|inner| inner.strip_suffix(')')).unwrap_or(versions);
    let is_clause = |clause: &str| {
        let version = ["===", "==", "~=", "!=", "<=", ">=", "<", ">"].iter().find_map(|sign| clause.strip_prefix(sign));
        version.is_some_and(|it| it.starts_with(|c: char| c.is_ascii_alphanumeric()) && only(it, "._-*+!"))
    };
    let sound = is_name(name)
        && name.ends_with(|c: char| c.is_ascii_alphanumeric())
        && (extras.is_empty() || extras[1..extras.len() - 1].split(',').all(is_name))
        && (versions.is_empty() || versions.split(',').all(is_clause))
        && marker.is_none_or(|marker| !marker.is_empty() && only(marker, " ._-*+<>=!~(),'\""))
        && !is_archive(name, PYTHON_ARCHIVES)
        && !is_archive(versions, PYTHON_ARCHIVES);
    let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    let marker = marker.map(|marker| format!("; {marker}")).unwrap_or_default();
    sound.then(|| Requirement {
        name: words.join("-").to_ascii_lowercase(),
        detail: format!("{extras}{versions}{marker}"),
    })
}

/// `name` or `@scope/name`, then `@` and a version, a range or a tag.
fn node(text: &str) -> Option<Requirement> {
    let (name, detail) = text.split_at(text.rfind('@').filter(|at| *at > 0).unwrap_or(text.len()));
    let name_is_sound = match name.strip_prefix('@') {
        Some(scoped) => scoped.split_once('/').is_some_and(|(scope, name)| is_name(scope) && is_name(name)),
        None => is_name(name),
    };
    let range_is_sound = detail
        .strip_prefix('@')
        .is_none_or(|range| !range.is_empty() && !range.starts_with(['.', '-', ' ']) && only(range, " ._-*+<>=^~|"));
    (name_is_sound && range_is_sound && !is_archive(name, NODE_ARCHIVES) && !is_archive(detail, NODE_ARCHIVES))
        .then(|| Requirement { name: name.into(), detail: detail.into() })
}
