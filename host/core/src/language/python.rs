//! Python.

use handler_wrappers::{
    PYTHON_BUILDER, PYTHON_CELL_FILES, PYTHON_FILES, PYTHON_INSTALLER, PYTHON_PROBE, PYTHON_START_HOOK,
    WASI_PYTHON_INSTALLER, python_standalone,
};

use super::description::{
    Description, ForkFacts, Interpreted, Invocation, PackageRules, Program, ScriptRules, StackRules, WarmParent,
};
use super::requirement::{Requirement, is_archive, is_name, only};

/// The version of the interpreter in the WASI runtime.
pub(crate) const WASI_VERSION: &str = "3.14";
/// Unbuffered, so that logs survive a kill, and with no `__pycache__` among the call's files.
const FLAGS: &[&str] = &["-u", "-B", "-X", "utf8"];
/// Parses on every Python, so that an old one is named as such.
const VERSION_GUARD: &str = "import sys\nif sys.version_info < (3, 9): \
    sys.exit('Python %d.%d is too old: the oldest supported is 3.9' % sys.version_info[:2])\nexec(sys.argv[1])";
/// The endings that make an installer take a text for a file's name.
const PYTHON_ARCHIVES: &[&str] =
    &[".whl", ".zip", ".tar", ".tgz", ".tbz", ".txz", ".tlz", ".gz", ".bz2", ".xz", ".lz", ".lzma", ".zst"];
/// Well-known Python packages whose module has another name.
#[rustfmt::skip]
const PROVIDERS: &[(&str, &str)] = &[
    ("Crypto", "pycryptodome"), ("OpenSSL", "pyopenssl"), ("PIL", "pillow"), ("attr", "attrs"),
    ("bs4", "beautifulsoup4"), ("cv2", "opencv-python-headless"), ("dateutil", "python-dateutil"), ("dns", "dnspython"),
    ("docx", "python-docx"), ("dotenv", "python-dotenv"), ("fitz", "pymupdf"), ("git", "gitpython"), ("jwt", "pyjwt"),
    ("pkg_resources", "setuptools"), ("pptx", "python-pptx"), ("psycopg2", "psycopg2-binary"),
    ("skimage", "scikit-image"), ("sklearn", "scikit-learn"), ("slugify", "python-slugify"), ("yaml", "pyyaml"),
    ("Cryptodome", "pycryptodomex"), ("bson", "pymongo"), ("frontmatter", "python-frontmatter"), ("github", "pygithub"),
    ("gitlab", "python-gitlab"), ("grpc", "grpcio"), ("jose", "python-jose"), ("kafka", "kafka-python"),
    ("magic", "python-magic"), ("mpl_toolkits", "matplotlib"), ("multipart", "python-multipart"), ("nacl", "pynacl"),
    ("pdfminer", "pdfminer.six"), ("pylab", "matplotlib"), ("ruamel", "ruamel.yaml"), ("serial", "pyserial"),
    ("socks", "pysocks"), ("telegram", "python-telegram-bot"), ("websocket", "websocket-client"), ("zmq", "pyzmq"),
    // Modules that Python has dropped.
    ("asynchat", "pyasynchat"), ("asyncore", "pyasyncore"), ("audioop", "audioop-lts"), ("cgi", "legacy-cgi"),
    ("cgitb", "legacy-cgi"), ("distutils", "setuptools"), ("imghdr", "standard-imghdr"), ("pipes", "standard-pipes"),
    ("telnetlib", "standard-telnetlib"),
];
/// Parts of Python that some builds lack, names that many packages share, and the usual names of one's own modules.
/// A package of such a name is a stranger's.
#[rustfmt::skip]
const NO_PACKAGE: &[&str] = &[
    "crypt", "curses", "ensurepip", "idlelib", "imp", "lib2to3", "msvcrt", "tkinter", "turtle", "venv", "winreg",
    "azure", "google",
    "app", "common", "config", "constants", "core", "helper", "helpers", "lib", "models", "settings", "shared", "src",
    "tools", "util", "utils",
];

pub(super) static PYTHON: Description = Description {
    name: "python",
    aliases: &["python3", "py"],
    noun: "Python",
    extensions: &["py"],
    other_programs: &["uv"],
    default_filename: "handler.py",
    transpiles_to: None,
    command: None,
    interpreter: Some(Interpreted {
        comment_sign: "#",
        echo: "def handler(input): return input",
        standalone: python_standalone,
        guess_imports,
        own_file_words: &["__file__", "numba", "getsourcefile", "getfile"],
        needs_folder_listing: true,
        out_of_memory: None,
        out_of_threads: None,
        stacks: StackRules {
            needs_library: false,
            hidden: &[
                "/_handler_",
                "\"_handler_",
                "<frozen importlib",
                "/asyncio/base_events.py",
                "/asyncio/events.py",
            ],
            before_line: "\", line ",
            heading: "Traceback (most recent call last):",
            is_innermost_last: true,
        },
        program: Program {
            oldest: "Python 3.9",
            names: &["python3", "python"],
            file_stems: &["python", "pypy"],
            environment_marker: Some("pyvenv.cfg"),
            probe_arguments: &["-c", VERSION_GUARD, PYTHON_PROBE.text],
            compiled_files: PYTHON_FILES,
            plain_files: &[],
            compiled_cell_files: PYTHON_CELL_FILES,
            plain_cell_files: &[],
        },
        leader: Invocation { flags: &[FLAGS], file: "_handler_main.pyc", arguments: &[] },
        cells: Invocation { flags: &[&["-B", "-X", "utf8"]], file: "_handler_cell.pyc", arguments: &[] },
        parent: WarmParent {
            invocation: Invocation { flags: &[FLAGS], file: "_handler_parent.pyc", arguments: &[] },
            takes_preload: true,
            adds_packages: true,
            has_threads: false,
            why_not_fork,
        },
        packages: PackageRules {
            parse: requirement,
            examples: "pandas, pandas==2.2.3 or requests[socks]>=2,<3",
            prefix: None,
            may_repeat: true,
            base_setting: "python_packages",
            programs_folder: "bin",
            usual_installer: "pip",
            pin_sign: "==",
            search_variable: "PYTHONPATH",
            search_folder: None,
            startup_files: Some(("pth", ".site")),
            own_search_path: "sys.path",
            version_parts: 2,
            manifest: super::manifest::PYTHON,
            installer: PYTHON_INSTALLER,
            builder: PYTHON_BUILDER,
            no_installer_hint: "put uv on PATH, or install pip",
            failure_hint: Some("check the names and versions, and that they are for this Python"),
            wasi_target: "Python 3.14 (WASI)",
            wasi_preparer: Some(WASI_PYTHON_INSTALLER),
            top_module: |module| module.split('.').next().unwrap_or_default().into(),
            provider,
            missing_module_lines: (&["ModuleNotFoundError: No module named '"], 1),
        },
        scripts: ScriptRules {
            extension: |_, _| "py",
            // What was printed must be there at a timeout.
            env: &[("PYTHONUNBUFFERED", "1")],
            start_hook: PYTHON_START_HOOK,
            needs_node_modules: false,
        },
        #[cfg(feature = "wasi")]
        wasi_engine: super::description::WasiEngine {
            guest: handler_wasi::Guest::Python,
            name: "the embedded CPython 3.14",
            needs_temp_dir: true,
        },
    }),
};

fn why_not_fork(facts: &ForkFacts) -> Option<String> {
    if !facts.can_fork {
        return Some("it has no ctypes".into());
    }
    // Such a module runs as the interpreter starts, and all forks would share what it makes.
    let has = |name| facts.packages.is_some_and(|folder| folder.join(name).exists());
    let found = ["sitecustomize", "sitecustomize.py", "usercustomize", "usercustomize.py"].into_iter().any(has);
    found.then(|| "a package runs code as the interpreter starts".into())
}

fn provider(module: &str) -> Option<String> {
    // Python names the first part that it missed, so the package of a dotted name is there.
    if module.contains('.') || NO_PACKAGE.contains(&module) {
        return None;
    }
    Some(PROVIDERS.iter().find(|(name, _)| *name == module).map_or(module, |(_, package)| package).into())
}

/// In a requirements file, a word that starts with a dash would be an option.
pub(super) fn is_marker(text: &str) -> bool {
    !text.is_empty() && only(text, " ._-*+<>=!~(),'\"") && text.split(' ').all(|word| !word.starts_with('-'))
}

/// PEP 508 without URLs: `name[extras] versions ; marker`.
pub(super) fn requirement(text: &str) -> Option<Requirement> {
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
        && marker.is_none_or(is_marker)
        && !is_archive(name, PYTHON_ARCHIVES)
        && !is_archive(versions, PYTHON_ARCHIVES);
    let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
    let marker = marker.map(|marker| format!("; {marker}")).unwrap_or_default();
    sound.then(|| Requirement {
        name: words.join("-").to_ascii_lowercase(),
        detail: format!("{extras}{versions}{marker}"),
    })
}

fn guess_imports(text: &str) -> Vec<String> {
    // Each of `a.b as c, (d` starts with its name.
    let listed = |list: &str| -> Vec<String> {
        list.split(',')
            .filter_map(|item| item.split([' ', '(', ')']).find(|word| !word.is_empty()))
            .map(Into::into)
            .collect()
    };
    let mut names = Vec::new();
    for statement in text.lines().flat_map(|line| line.split('#').next().unwrap_or_default().split([';', ':'])) {
        let statement = statement.trim();
        if let Some(list) = statement.strip_prefix("import ") {
            names.extend(listed(list));
        } else if let Some((module, list)) =
            statement.strip_prefix("from ").and_then(|rest| rest.split_once(" import "))
        {
            names.push(module.trim().into());
            names.extend(listed(list).iter().map(|name| format!("{}.{name}", module.trim())));
        } else if statement.starts_with("async def handler") {
            names.push("asyncio".into());
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The target is part of the key of every cached set.
    #[test]
    fn sets_for_wasi_follow_its_version() {
        let rules = &PYTHON.interpreter.as_ref().unwrap().packages;
        assert_eq!(rules.wasi_target, format!("Python {WASI_VERSION} (WASI)"));
    }
}
