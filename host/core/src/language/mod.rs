//! The languages that a handler can be written in.

mod description;
pub(crate) mod manifest;
mod node;
mod python;
mod requirement;

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use serde::Serialize;

pub(crate) use self::description::{Description, ForkFacts, Interpreted, Invocation, PackageRules, Program};
pub(crate) use self::python::WASI_VERSION as WASI_PYTHON_VERSION;
pub(crate) use self::requirement::Requirement;
use crate::Error;

/// The language of a handler's source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Language {
    /// Python 3.9 or later.
    Python,
    /// JavaScript, on Node 18 or later, or on QuickJS under WASI.
    Node,
    /// A WebAssembly plugin or WASI command.
    Wasm,
    /// Bash. A handler reads JSON on stdin and prints JSON on stdout.
    Shell,
    /// TypeScript, which runs as JavaScript once its types are removed.
    TypeScript,
}

static WASM: Description = Description {
    name: "wasm",
    aliases: &[],
    noun: "a wasm plugin",
    extensions: &["wasm"],
    other_programs: &[],
    default_filename: "handler.wasm",
    transpiles_to: None,
    command: None,
    interpreter: None,
};

static SHELL: Description = Description {
    name: "shell",
    aliases: &["sh", "bash"],
    noun: "a shell script",
    extensions: &["sh"],
    other_programs: &["dash"],
    default_filename: "handler.sh",
    transpiles_to: None,
    command: Some("bash"),
    interpreter: None,
};

static TYPESCRIPT: Description = Description {
    name: "typescript",
    aliases: &["ts"],
    noun: "TypeScript",
    extensions: &["ts", "mts", "cts"],
    other_programs: &[],
    default_filename: "handler.ts",
    transpiles_to: Some(Language::Node),
    command: None,
    interpreter: None,
};

impl Language {
    pub(crate) const ALL: [Self; 5] = [Self::Python, Self::Node, Self::Wasm, Self::TypeScript, Self::Shell];
    /// Whose a package is when neither a prefix nor the script's own language says.
    pub(crate) const DEFAULT_FOR_PACKAGES: Self = Self::Python;

    pub(crate) fn description(self) -> &'static Description {
        match self {
            Self::Python => &python::PYTHON,
            Self::Node => &node::NODE,
            Self::Wasm => &WASM,
            Self::Shell => &SHELL,
            Self::TypeScript => &TYPESCRIPT,
        }
    }

    /// The canonical name, such as `python`, `node` or `wasm`.
    pub fn as_str(self) -> &'static str {
        self.description().name
    }

    /// The language of a handler's file, by its extension.
    pub fn from_path(path: &Path) -> Option<Self> {
        let extension = path.extension()?.to_str()?.to_ascii_lowercase();
        Self::ALL.into_iter().find(|language| language.description().extensions.contains(&&*extension))
    }

    /// Every extension that [`Self::from_path`] knows.
    pub fn extensions() -> impl Iterator<Item = &'static str> {
        Self::ALL.into_iter().flat_map(|language| language.description().extensions.iter().copied())
    }

    /// The languages whose handlers run in an interpreter: Python and Node.
    pub fn interpreted() -> impl DoubleEndedIterator<Item = Self> {
        Self::ALL.into_iter().filter(|language| language.description().interpreter.is_some())
    }

    /// The language whose interpreter and packages it uses.
    pub(crate) fn runs_as(self) -> Self {
        self.description().transpiles_to.unwrap_or(self)
    }

    pub(crate) fn interpreter(self) -> Option<&'static Interpreted> {
        self.runs_as().description().interpreter.as_ref()
    }

    pub(crate) fn is_command(self) -> bool {
        self.description().command.is_some()
    }

    /// As [`Self::interpreter`], where there must be one.
    pub(crate) fn require_interpreter(self) -> Result<&'static Interpreted, Error> {
        self.interpreter().ok_or_else(|| Error::invalid_request(format!("{} has no wrapper", self.description().noun)))
    }

    pub(crate) fn is_named(self, name: &str) -> bool {
        let description = self.description();
        [description.name].iter().chain(description.aliases).any(|own| own.eq_ignore_ascii_case(name))
    }
}

const LANGUAGES: &str = "the languages are python, node, typescript, shell and wasm";

impl FromStr for Language {
    type Err = Error;

    /// Accepts the names, and `python3`, `py`, `js`, `javascript`, `nodejs`, `ts`, `sh` and `bash`, in any letter case.
    fn from_str(name: &str) -> Result<Self, Error> {
        let found = Self::ALL.into_iter().find(|language| language.is_named(name));
        found.ok_or_else(|| Error::invalid_request(format!("unknown language {name:?}")).with_hint(LANGUAGES))
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
