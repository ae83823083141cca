//! JavaScript.

use std::ffi::OsStr;

use handler_wrappers::{
    NODE_ARGS, NODE_BUILDER, NODE_CELL_ARGS, NODE_CELL_FILES, NODE_FILES, NODE_INSTALLER, NODE_PARENT_ARGS, NODE_PROBE,
    node_standalone,
};

use super::description::{
    Description, ForkFacts, Interpreted, Invocation, PackageRules, Program, ScriptRules, StackRules, WarmParent,
};
use super::requirement::{Requirement, is_archive, is_name, only};

/// The endings that make npm take a text for a file's name. `lodash.zip` is a package.
const NODE_ARCHIVES: &[&str] = &[".tgz", ".tar", ".tar.gz"];
/// How the flags in `NODE_OPTIONS` start that are known to load no code.
const PLAIN_OPTIONS: [&str; 3] = ["--max", "--no-", "--enable-source-maps"];
/// A part of Node that loads when first used, and the words that use it.
const LAZY_PARTS: [(&str, &[&str]); 3] =
    [("Intl", &["Intl", "toLocale", "localeCompare"]), ("fetch", &["fetch"]), ("crypto", &["crypto"])];

pub(super) static NODE: Description = Description {
    name: "node",
    aliases: &["nodejs", "js", "javascript"],
    noun: "JavaScript",
    extensions: &["js", "mjs", "cjs"],
    other_programs: &[],
    default_filename: "handler.js",
    transpiles_to: None,
    command: None,
    interpreter: Some(Interpreted {
        comment_sign: "//",
        echo: "const handler = (x) => x",
        standalone: node_standalone,
        guess_imports,
        own_file_words: &["__filename", "import.meta"],
        needs_folder_listing: false,
        out_of_memory: Some("JavaScript heap out of memory"),
        out_of_threads: Some("uv_thread_create"),
        stacks: StackRules {
            needs_library: true,
            hidden: &["/main.cjs:", "node:internal/", "new Promise (<anonymous>)"],
            before_line: ":",
            heading: "Stack when the time ran out:",
            is_innermost_last: false,
        },
        program: Program {
            oldest: "Node 18",
            names: &["node", "nodejs"],
            file_stems: &["node"],
            environment_marker: None,
            probe_arguments: &["-e", NODE_PROBE.text],
            compiled_files: &[],
            plain_files: NODE_FILES,
            compiled_cell_files: &[],
            plain_cell_files: NODE_CELL_FILES,
        },
        leader: Invocation { flags: &[NODE_ARGS], file: "main.cjs", arguments: &[] },
        cells: Invocation { flags: &[NODE_CELL_ARGS], file: "cell.cjs", arguments: &[] },
        parent: WarmParent {
            invocation: Invocation {
                flags: &[NODE_ARGS, NODE_PARENT_ARGS],
                file: "main.cjs",
                arguments: &["--parent"],
            },
            takes_preload: false,
            adds_packages: false,
            has_threads: true,
            why_not_fork,
        },
        packages: PackageRules {
            parse: requirement,
            examples: "lodash, lodash@4.17.21 or @scope/name@^2",
            prefix: Some("npm:"),
            may_repeat: false,
            base_setting: "node_packages",
            programs_folder: "node_modules/.bin",
            usual_installer: "npm",
            pin_sign: "@",
            search_variable: "NODE_PATH",
            search_folder: Some("node_modules"),
            startup_files: None,
            own_search_path: "module.paths",
            version_parts: 1,
            manifest: super::manifest::NODE,
            installer: NODE_INSTALLER,
            builder: NODE_BUILDER,
            no_installer_hint: "install npm",
            failure_hint: None,
            wasi_target: "JavaScript (WASI)",
            wasi_preparer: None,
            top_module,
            provider: |module| Some(top_module(module)),
            // Node goes on with a stack and the error's fields.
            missing_module_lines: (
                &["Error: Cannot find module '", "Error [ERR_MODULE_NOT_FOUND]: Cannot find package '"],
                40,
            ),
        },
        scripts: ScriptRules { extension: script_extension, env: &[], start_hook: &[], needs_node_modules: true },
        #[cfg(feature = "wasi")]
        wasi_engine: super::description::WasiEngine {
            guest: handler_wasi::Guest::JavaScript,
            name: "the embedded QuickJS",
            needs_temp_dir: false,
        },
    }),
};

fn why_not_fork(facts: &ForkFacts) -> Option<String> {
    let is_plain = |option: &str| PLAIN_OPTIONS.iter().any(|start| option.starts_with(start));
    if !facts.fork_node {
        Some("the fork_node setting is off".into())
    } else if !facts.can_fork {
        Some(format!("forking is not known to work with {}", facts.version))
    } else if !(facts.variable)("NODE_OPTIONS").unwrap_or_default().split_whitespace().all(is_plain) {
        Some("NODE_OPTIONS may load code, which all forks would share".into())
    } else {
        None
    }
}

/// Before version 22, Node tells a module only by its name.
fn script_extension(given: &OsStr, text: &str) -> &'static str {
    if given == "mjs" || (given != "cjs" && is_module(text)) { "mjs" } else { "js" }
}

/// A guess from the text: it has syntax that only a module may have, and uses nothing that a module lacks.
fn is_module(text: &str) -> bool {
    let starts = ["import ", "import{", "import*", "export ", "export{"];
    let declares = text.lines().any(|line| starts.iter().any(|start| line.starts_with(start)));
    let has_async = text.contains("async");
    let awaits_at_top = |line: &str| {
        let may_be_in_function = has_async && (line.starts_with([' ', '\t']) || line.contains("async"));
        line.contains("await ") && !line.trim_start().starts_with("//") && !may_be_in_function
    };
    let requires = text.contains("require(") && !text.contains("createRequire");
    let is_commonjs = ["__dirname", "__filename", "module.exports"].iter().any(|name| text.contains(name));
    !requires && (declares || text.contains("import.meta") || !is_commonjs && text.lines().any(awaits_at_top))
}

fn top_module(module: &str) -> String {
    module.split('/').take(if module.starts_with('@') { 2 } else { 1 }).collect::<Vec<_>>().join("/")
}

/// `name` or `@scope/name`, then `@` and a version, a range or a tag.
pub(super) fn requirement(text: &str) -> Option<Requirement> {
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

fn guess_imports(text: &str) -> Vec<String> {
    let mut names = Vec::new();
    for keyword in ["require", "import", "from"] {
        for (start, _) in text.match_indices(keyword) {
            let rest = text[start + keyword.len()..].trim_start_matches([' ', '(']);
            let Some(quoted) = rest.strip_prefix(['"', '\'', '`']) else { continue };
            let name = quoted.split(['"', '\'', '`']).next().unwrap_or_default();
            names.push(name.strip_prefix("node:").unwrap_or(name).into());
        }
    }
    let used = LAZY_PARTS.iter().filter(|(_, words)| words.iter().any(|word| text.contains(word)));
    names.extend(used.map(|(part, _)| part.to_string()));
    names
}
