//! A script, and how it is to run.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Installed;
use crate::error::size;
use crate::{Error, Language, Limits, Remedy};

/// The arguments share one message to the supervisor with the environment.
const MAX_ARGUMENTS: u64 = 128 << 10;
/// What each argument takes in that message, besides its text.
const ARGUMENT_OVERHEAD: u64 = 8;

/// What a script is written in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ScriptLanguage {
    /// Bash, or `sh` where there is none.
    Shell,
    /// Python.
    Python,
    /// JavaScript under Node, as CommonJS or as an ES module.
    Node,
}

impl ScriptLanguage {
    /// The name used in JSON and on the command line.
    pub fn as_str(self) -> &'static str {
        Language::from(self).as_str()
    }

    /// The language that a file's extension or the program in a `#!` line stands for, such as `mjs` or `dash`.
    pub fn from_extension_or_program(name: &str) -> Option<Self> {
        Self::all().find(|script| {
            let language = Language::from(*script);
            let description = language.description();
            language.is_named(name)
                || description.extensions.contains(&name)
                || description.other_programs.contains(&name)
        })
    }

    /// Gives the language that a package is for when a script in this language asks for it, and its unprefixed name.
    ///
    /// A prefix decides, as in `npm:lodash`. A package with none is for the script's own language, or for Python if
    /// that is shell. Pass the two parts to [`Script::package`].
    pub fn locate_package(self, package: &str) -> (Language, &str) {
        let by_prefix = Language::interpreted().find_map(|language| {
            let prefix = language.interpreter()?.packages.prefix?;
            Some((language, package.strip_prefix(prefix)?))
        });
        by_prefix.unwrap_or((self.interpreted().unwrap_or(Language::DEFAULT_FOR_PACKAGES), package))
    }

    fn all() -> impl Iterator<Item = Self> {
        // A match, so that a new language cannot be forgotten here.
        Language::ALL.into_iter().filter_map(|language| match language {
            Language::Shell => Some(Self::Shell),
            Language::Python => Some(Self::Python),
            Language::Node => Some(Self::Node),
            Language::Wasm | Language::TypeScript => None,
        })
    }

    pub(super) fn interpreted(self) -> Option<Language> {
        Some(Language::from(self)).filter(|language| language.interpreter().is_some())
    }
}

impl From<ScriptLanguage> for Language {
    fn from(language: ScriptLanguage) -> Self {
        match language {
            ScriptLanguage::Shell => Self::Shell,
            ScriptLanguage::Python => Self::Python,
            ScriptLanguage::Node => Self::Node,
        }
    }
}

impl FromStr for ScriptLanguage {
    type Err = Error;

    /// Takes `shell`, `sh` and `bash`, and the names of [`Language`] for Python and Node, in any letter case.
    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::all().find(|it| Language::from(*it).is_named(text));
        found
            .ok_or_else(|| Error::invalid_request(format!("unknown language {text:?}: expected shell, python or node")))
    }
}

/// A whole program to run in a [`Workspace`](super::Workspace).
#[must_use]
pub struct Script {
    pub(super) language: ScriptLanguage,
    pub(super) text: String,
    pub(super) origin: Option<PathBuf>,
    pub(super) args: Vec<OsString>,
    pub(super) packages: Vec<(Language, String)>,
    pub(super) installed: Option<Vec<Installed>>,
    pub(super) timeout: Option<Duration>,
    pub(super) deadline: Option<Instant>,
    pub(super) stdin: Option<OwnedFd>,
    pub(super) runner: Option<PathBuf>,
    pub(super) note: Option<String>,
    pub(super) merge_output: bool,
    pub(super) list_changes: bool,
    pub(super) whole_logs: bool,
}

impl Script {
    /// A script. A byte-order mark is dropped, and if every line ends in CRLF, those become LF.
    pub fn new(language: ScriptLanguage, text: impl Into<String>) -> Self {
        let text = text.into();
        let text = text.strip_prefix('\u{FEFF}').unwrap_or(&text);
        let from_windows = text.matches("\r\n").count() == text.matches('\n').count();
        Self {
            language,
            text: if from_windows { text.replace("\r\n", "\n") } else { text.into() },
            origin: None,
            args: Vec::new(),
            packages: Vec::new(),
            installed: None,
            timeout: None,
            deadline: None,
            stdin: None,
            runner: None,
            note: None,
            merge_output: false,
            list_changes: true,
            whole_logs: false,
        }
    }

    /// A shell script.
    pub fn shell(text: impl Into<String>) -> Self {
        Self::new(ScriptLanguage::Shell, text)
    }

    /// A Python script.
    pub fn python(text: impl Into<String>) -> Self {
        Self::new(ScriptLanguage::Python, text)
    }

    /// A Node script.
    pub fn node(text: impl Into<String>) -> Self {
        Self::new(ScriptLanguage::Node, text)
    }

    /// Names the file that the text came from. Python then imports the modules beside it, where it may read them, and
    /// `.mjs` or `.cjs` settles what kind of module it is.
    pub fn path(mut self, file: impl Into<PathBuf>) -> Self {
        self.origin = Some(file.into());
        self
    }

    /// Adds arguments, which the script finds in `$@`, `sys.argv` or `process.argv`. They may take 128 KiB in all. A
    /// script for a [runner](Self::runner) cannot have any.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Adds a package for one of the interpreters, written as for [`Request::package`](crate::Request::package). A
    /// Python or Node script may also declare its own in a block. Installing is no part of the time limit.
    pub fn package(mut self, language: Language, package: impl Into<String>) -> Self {
        self.packages.push((language, package.into()));
        self
    }

    /// Gives it just these packages, which another process has installed. No part of the promised API.
    #[doc(hidden)]
    pub fn installed(mut self, sets: Vec<Installed>) -> Self {
        self.installed = Some(sets);
        self
    }

    /// Sets the time limit in place of the policy's. It is cut to the workspace's cap.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets the caller's own deadline, which wins if it is earlier than the time limit.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Gives the script a standard input, which is otherwise empty. Use a pipe: the script gets this very descriptor.
    pub fn stdin(mut self, input: impl Into<OwnedFd>) -> Self {
        self.stdin = Some(input.into());
        self
    }

    /// Hands the script to this program on its standard input, in place of an interpreter.
    ///
    /// The program is trusted to be a sandbox: it runs unconfined, with this process's environment. Limits, masking
    /// and clean-up still apply. No packages are installed for it.
    pub fn runner(mut self, program: impl Into<PathBuf>) -> Self {
        self.runner = Some(program.into());
        self
    }

    /// Adds a remark to the audit record, such as who asked for the script.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.note = Some(note.into());
        self
    }

    /// Sets whether standard error goes to standard output, which keeps their order. The default is false.
    pub fn merge_output(mut self, merge: bool) -> Self {
        self.merge_output = merge;
        self
    }

    /// Sets whether the workspace is compared before and after, for [`Report::changed`](super::Report::changed). The
    /// default is true.
    pub fn list_changes(mut self, list: bool) -> Self {
        self.list_changes = list;
        self
    }

    /// Sets whether [`Running::next_log`](super::Running::next_log) gives all output, past the log limit too. The
    /// script then waits for a slow reader.
    pub fn stream_whole_logs(mut self, whole: bool) -> Self {
        self.whole_logs = whole;
        self
    }

    pub(super) fn validate(&self, limits: &Limits) -> Result<(), Error> {
        if self.text.trim().is_empty() {
            return Err(Error::invalid_request("the script is empty"));
        }
        if self.text.len() as u64 > limits.max_source {
            return Err(Error::invalid_request(format!("the script is longer than {}", size(limits.max_source)))
                .with_remedies([Remedy::Raise("max_source")]));
        }
        if self.text.contains('\0') {
            return Err(Error::invalid_request("the script holds a NUL character"));
        }
        if self.timeout.is_some_and(|timeout| timeout.is_zero()) {
            return Err(Error::invalid_request("the time limit must be above 0"));
        }
        if self.packages.iter().any(|(language, _)| language.interpreter().is_none()) {
            return Err(Error::invalid_request("a script's packages are for Python or Node"));
        }
        self.validate_args()
    }

    fn validate_args(&self) -> Result<(), Error> {
        // The runner is not confined, and would take them for its own options.
        if self.runner.is_some() && !self.args.is_empty() {
            return Err(Error::invalid_request("a runner gets only the script's text, so it cannot pass on arguments")
                .with_hint("give the values as environment variables"));
        }
        if self.args.iter().any(|arg| arg.as_encoded_bytes().contains(&0)) {
            return Err(Error::invalid_request("an argument holds a NUL character"));
        }
        if self.args.iter().map(|arg| arg.len() as u64 + ARGUMENT_OVERHEAD).sum::<u64>() > MAX_ARGUMENTS {
            return Err(Error::invalid_request(format!("the arguments take more than {}", size(MAX_ARGUMENTS)))
                .with_hint("give the values in a file, or on stdin"));
        }
        Ok(())
    }

    pub(super) fn names_packages_of(&self, language: Language) -> bool {
        self.packages.iter().any(|(of, _)| *of == language)
    }

    pub(super) fn extension(&self) -> &'static str {
        let given = self.origin.as_deref().and_then(Path::extension).unwrap_or_default();
        let description = Language::from(self.language).description();
        match &description.interpreter {
            Some(interpreter) => (interpreter.scripts.extension)(given, &self.text),
            None => description.extensions[0],
        }
    }
}

impl std::fmt::Debug for Script {
    /// Leaves out the text, which may hold a secret.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Script").field("language", &self.language).finish_non_exhaustive()
    }
}
