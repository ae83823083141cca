//! What a caller asks an interpreter to run.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Language;
use crate::request::functions::Functions;
use crate::workspace::AuditLog;

/// Code for a kept interpreter. Its variables, imports and functions last, and its last expression is its value.
#[derive(Clone)]
#[must_use]
pub struct Cell {
    pub(super) language: Language,
    pub(super) code: String,
    pub(super) env: BTreeMap<String, String>,
    pub(super) packages: Vec<String>,
    pub(super) timeout: Option<Duration>,
    pub(super) wait: Option<Duration>,
    pub(super) structured: bool,
    pub(super) functions: Functions,
    pub(super) function_names: Vec<String>,
    pub(super) audit: Option<AuditLog>,
}

impl Cell {
    /// A cell in Python, JavaScript or TypeScript. The last two share an interpreter.
    pub fn new(language: Language, code: impl Into<String>) -> Self {
        Self {
            language,
            code: code.into(),
            env: BTreeMap::new(),
            packages: Vec::new(),
            timeout: None,
            wait: None,
            structured: false,
            functions: Functions::default(),
            function_names: Vec::new(),
            audit: None,
        }
    }

    /// A Python cell.
    pub fn python(code: impl Into<String>) -> Self {
        Self::new(Language::Python, code)
    }

    /// A JavaScript cell.
    pub fn node(code: impl Into<String>) -> Self {
        Self::new(Language::Node, code)
    }

    /// Its language.
    pub fn language(&self) -> Language {
        self.language
    }

    /// Sets a variable for this cell only.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Adds a package to the sandbox before the cell runs. Later cells have it too.
    pub fn package(mut self, requirement: impl Into<String>) -> Self {
        self.packages.push(requirement.into());
        self
    }

    /// Interrupts the cell once it has run for this long.
    ///
    /// Under a [ceiling](crate::session::SessionsBuilder::ceiling), the longest time that a call may ask for is both the
    /// default and the cap. Otherwise there is no limit by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets how long [`Sessions::cell`](crate::session::Sessions::cell) waits for the cell's end. The default is the
    /// total of the configured [`Waits`](crate::session::Waits).
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = Some(wait);
        self
    }

    /// Sets whether displays also have JSON forms, in place of the reply's `value`: `application/json` for lists and
    /// dicts, `application/vnd.handler.columns+json` for tables, and `application/vnd.e2b.chart+json` for figures.
    pub fn structured(mut self, structured: bool) -> Self {
        self.structured = structured;
        self
    }

    /// Offers the cell a function of yours, as a global of this name and through `context.call`.
    ///
    /// Its input comes from the cell, so trust it no more than you trust the cell. Several calls may run at once.
    pub fn function<I, O, E, F>(
        mut self,
        name: impl Into<String>,
        function: impl Fn(I) -> F + Send + Sync + 'static,
    ) -> Self
    where
        I: serde::de::DeserializeOwned,
        O: serde::Serialize,
        E: std::fmt::Display,
        F: Future<Output = Result<O, E>> + Send + 'static,
    {
        let name = name.into();
        self.functions.register(name.clone(), function);
        self.function_names.push(name);
        self
    }

    /// Records the cell in this log, in place of the sessions' own, and runs it only if that succeeds.
    pub fn audit(mut self, log: AuditLog) -> Self {
        self.audit = Some(log);
        self
    }
}

impl std::fmt::Debug for Cell {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cell").field("language", &self.language).field("code", &self.code).finish_non_exhaustive()
    }
}
