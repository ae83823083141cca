//! Which file or folder a handler's name stands for. Everything here can block.
//!
//! Every Python, JavaScript and WebAssembly file is a handler. A folder of handlers also holds other things, so a
//! TypeScript file or a folder is one only if it looks the part, and a shell script only if the operator says so.

use std::io::Read;
use std::path::Path;

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use handler_host::{Error, ErrorKind, Language};
use rustix::fs::OFlags;

use crate::handler_folder::not_found;

/// The languages whose every file is a handler. Such a file wins over anything else of its name.
const ALWAYS: [Language; 3] = [Language::Python, Language::Node, Language::Wasm];
/// What projects call their folders of helpers, tests, sources and built files.
#[rustfmt::skip]
const SUPPORT: &[&str] = &[
    "backup", "bin", "build", "common", "coverage", "dist", "docs", "e2e", "example", "examples", "fixtures", "helper",
    "helpers", "internal", "lib", "libs", "mock", "mocks", "node_modules", "old", "out", "scripts", "shared", "spec",
    "specs", "src", "templates", "test", "testdata", "testing", "tests", "tmp", "types", "util", "utils", "vendor", "venv",
];
const ENTRY_POINTS: [&str; 2] = ["handler", "lambda_handler"];
const MAX_SCANNED: u64 = 4 << 20;

pub(crate) struct Found {
    /// The name of the file or folder.
    pub(crate) entry: String,
    pub(crate) language: Language,
    pub(crate) is_folder: bool,
}

/// `root` follows no link that leads out of it.
pub(crate) fn find(root: &Dir, name: &str, is_exposed: bool) -> Result<Found, Error> {
    let plain = |character: char| character.is_alphanumeric() || "-_.".contains(character);
    if name.is_empty() || name.starts_with('.') || !name.chars().all(plain) {
        return Err(not_found(name).with_hint("a name has letters, digits, `-`, `_` and `.`, and no folder"));
    }
    let files_of = |stem: &str, is_wanted: &dyn Fn(Language) -> bool| -> Vec<(String, Language)> {
        let files = Language::extensions().map(|extension| format!("{stem}.{extension}"));
        let known = files.filter_map(|file| Language::from_path(Path::new(&file)).map(|language| (file, language)));
        known.filter(|(file, language)| is_wanted(*language) && root.is_file(file)).collect()
    };
    let mut found = files_of(name, &|language| ALWAYS.contains(&language));
    if found.is_empty() && (is_exposed || !is_support(name)) {
        let may_serve = |language| is_exposed || language != Language::Shell;
        found = files_of(name, &|language| !ALWAYS.contains(&language) && may_serve(language));
        found.retain(|(file, _)| is_exposed || defines_handler(root, file));
        found.extend(files_of(&format!("{name}/handler"), &may_serve));
    }
    match &found[..] {
        [] => Err(not_found(name).with_hint(
            "a shell script, a TypeScript file that exports no `handler`, or what looks like a helper or a test, \
             is served only if the `serve.expose` setting names it",
        )),
        [(file, language)] => {
            let is_folder = file.contains('/');
            Ok(Found { entry: if is_folder { name } else { file }.into(), language: *language, is_folder })
        }
        [(one, _), (other, _), ..] => {
            let message = format!("the handler {name:?} could be {one} or {other}");
            Err(Error::new(ErrorKind::Unavailable, message).with_hint("the operator can rename one of them"))
        }
    }
}

fn is_support(name: &str) -> bool {
    let name = name.to_lowercase();
    name.starts_with('_')
        || name.starts_with("test_")
        || name.contains('.')
        || ["_test", "-test", "_spec", "-spec"].iter().any(|ending| name.ends_with(ending))
        || SUPPORT.contains(&name.as_str())
}

/// A guess from the text, as the file must not run to tell.
fn defines_handler(root: &Dir, file: &str) -> bool {
    let mut bytes = Vec::new();
    // Non-blocking, in case a FIFO has just taken the file's place.
    let opened = root.open_with(file, OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32));
    let _ = opened.and_then(|opened| opened.take(MAX_SCANNED).read_to_end(&mut bytes));
    let text = handler_host::decode_text(bytes).unwrap_or_default();
    text.contains("// [tool.handler]") || has_entry_point(&text)
}

/// A module has to export its handler. A source with no exports may just declare it, as in JavaScript.
fn has_entry_point(text: &str) -> bool {
    let starts = [0].into_iter().chain(text.match_indices(['\n', '\r', ';']).map(|(at, _)| at + 1));
    let statements = Vec::from_iter(starts.map(|at| &text[at..]));
    let is_export = |statement: &str| {
        let statement = statement.trim_start_matches([' ', '\t']);
        ["export ", "exports.", "module.exports"].iter().any(|start| statement.starts_with(start))
    };
    let is_module = statements.iter().any(|statement| is_export(statement));
    statements.iter().any(|statement| names_entry_point(statement) && (is_export(statement) || !is_module))
}

/// Whether the text starts as `export async function handler`, `exports.handler =` and `export { run as handler }` do.
fn names_entry_point(text: &str) -> bool {
    const MODIFIERS: [&str; 9] = ["export", "default", "async", "function", "const", "let", "var", "module", "exports"];
    let text = &text[..text.floor_char_boundary(4096)];
    let text = text.strip_prefix(' ').filter(|rest| rest.starts_with("export")).unwrap_or(text);
    let words =
        |text| str::split(text, |it: char| !it.is_alphanumeric() && !"_$".contains(it)).filter(|it| !it.is_empty());
    if let Some(list) = ["export {", "module.exports = {"].iter().find_map(|start| text.strip_prefix(start)) {
        return words(list.split('}').next().unwrap_or_default()).any(|word| ENTRY_POINTS.contains(&word));
    }
    MODIFIERS.iter().any(|word| text.starts_with(word))
        && words(text).find(|word| !MODIFIERS.contains(word)).is_some_and(|name| ENTRY_POINTS.contains(&name))
}

#[cfg(test)]
mod tests {
    use super::has_entry_point;

    #[test]
    fn a_declaration_is_told_from_a_mention() {
        for text in [
            "export async function handler(input: Order) {",
            "export const handler: Handler = async () => 1",
            "function handler(input) {",
            "exports.handler = () => 1",
            "const run = () => 1; export { run as handler }",
            "export {\r\n  run as handler,\r\n};",
            "function handler() {}\nexport default handler",
        ] {
            assert!(has_entry_point(text), "{text}");
        }
        for text in [
            "import { handler } from './x'",
            "// export function handler() {}",
            "  const handler = () => 1",
            "const handler = () => 1\nexport const router = [handler]",
            "export { router }\nhandler()",
            "export function wrap(handler: Handler) {",
            "export type handler = number",
            "export async function main() {",
        ] {
            assert!(!has_entry_point(text), "{text}");
        }
    }
}
