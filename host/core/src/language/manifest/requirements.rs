//! `requirements.txt`, as people write it and as pip-compile and uv export it.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Lock, Manifest, REGISTRY_HINT, broken, parse_requirement};
use crate::Error;
use crate::language::python;

pub(super) const NAME: &str = "requirements.txt";
/// Options that choose nothing but what is done anyway.
const HARMLESS: [&str; 3] = ["--require-hashes", "--prefer-binary", "--only-binary"];

/// One package that is held to a version, as the installer's task lists it.
#[derive(Serialize)]
pub(super) struct Pin {
    pub(super) name: String,
    /// What follows the name.
    pub(super) detail: String,
    pub(super) hashes: Vec<String>,
}

/// `settled` is given if the pins are known to hold all that they need, and lists the requirements that they meet.
pub(super) fn lock(pins: &[Pin], settled: Option<&[String]>) -> Option<Lock> {
    let names = BTreeSet::from_iter(pins.iter().map(|pin| pin.name.clone()));
    let task = serde_json::json!({"pins": pins, "complete": settled.is_some(), "settled": settled.unwrap_or_default()});
    (!pins.is_empty()).then(|| Lock::new(task, names))
}

pub(super) fn is_hash(text: &str) -> bool {
    text.split_once(':').is_some_and(|(algorithm, digest)| {
        ["sha256", "sha384", "sha512"].contains(&algorithm)
            && !digest.is_empty()
            && digest.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

pub(super) fn add_to(manifest: &mut Manifest, text: &str) -> Result<(), Error> {
    let (mut pins, mut needs_hashes, mut first_without_hash) = (Vec::new(), false, None);
    for (number, line) in logical_lines(text) {
        let place = format!("{NAME}, line {number},");
        let words = Vec::from_iter(line.split_whitespace());
        let (name, options) =
            words.split_at(words.iter().position(|word| word.starts_with('-')).unwrap_or(words.len()));
        if name.is_empty() {
            let Some(option) = options.first().map(|word| option_name(word)) else { continue };
            if !HARMLESS.contains(&option) || options[1..].iter().any(|word| word.starts_with('-')) {
                return Err(refused_option(&place, options));
            }
            needs_hashes |= option == HARMLESS[0];
            continue;
        }
        let requirement = parse_requirement(&name.join(" "), python::requirement, &place)?;
        let hashes = hashes(options, &place)?;
        if hashes.is_empty() {
            first_without_hash.get_or_insert(place);
            manifest.requirements.push(requirement);
        } else {
            pins.push(Pin { name: requirement.name, detail: requirement.detail, hashes });
        }
    }
    if let Some(place) = first_without_hash.filter(|_| needs_hashes || !pins.is_empty()) {
        return Err(broken(&place, "has no hash, though the file asks for hashes")
            .with_hint("give every package its hashes, as `pip-compile --generate-hashes` does"));
    }
    manifest.sources.push(NAME);
    manifest.lock = lock(&pins, None);
    Ok(())
}

/// Each line without its comment and with its continuations, and the number that it starts at.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let (mut lines, mut goes_on): (Vec<(usize, String)>, _) = (Vec::new(), false);
    for (line, number) in text.lines().zip(1..) {
        let starts_comment = |at: &usize| *at == 0 || line[..*at].ends_with(char::is_whitespace);
        let comment = line.match_indices('#').map(|(at, _)| at).find(starts_comment);
        let code = line[..comment.unwrap_or(line.len())].trim_end();
        let own = code.strip_suffix('\\').unwrap_or(code);
        match lines.last_mut().filter(|_| goes_on) {
            Some((_, last)) => *last += own,
            None => lines.push((number, own.into())),
        }
        goes_on = own.len() < code.len();
    }
    lines
}

fn hashes(options: &[&str], place: &str) -> Result<Vec<String>, Error> {
    let (mut words, mut hashes) = (options.iter(), Vec::new());
    while let Some(word) = words.next() {
        let hash = match word.strip_prefix("--hash") {
            Some("") => words.next().copied(),
            Some(rest) => rest.strip_prefix('='),
            None => return Err(refused_option(place, &[word])),
        };
        let hash = hash.filter(|hash| is_hash(hash));
        hashes.push(hash.ok_or_else(|| broken(place, "has a hash that is not written as sha256:HEX"))?.to_lowercase());
    }
    Ok(hashes)
}

/// Without its value, which may hold a password.
fn option_name(word: &str) -> &str {
    let end = if word.starts_with("--") { word.find('=').unwrap_or(word.len()).min(40) } else { 2 };
    &word[..word.floor_char_boundary(end)]
}

fn refused_option(place: &str, words: &[&str]) -> Error {
    let mut options = words.iter().filter(|word| word.starts_with('-')).map(|word| option_name(word));
    let option = options.find(|option| !HARMLESS.contains(option)).unwrap_or(HARMLESS[0]);
    let hint = match option {
        "-e" | "--editable" if words.last() == Some(&".") => {
            "the project's own code imports without it, so leave it out, as `uv export --no-emit-project` does"
        }
        "-r" | "--requirement" | "-c" | "--constraint" => "list every package in this one file, as pip-compile does",
        "--pre" => "name the pre-release's version, as in `name>=2.0b1`",
        _ => REGISTRY_HINT,
    };
    broken(place, format!("has the option {option}, but a manifest can give only names, versions and hashes"))
        .with_hint(hint)
}
