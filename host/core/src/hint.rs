//! What would help after a failure, as data that each interface words for its own caller.

use std::fmt;
use std::time::Duration;

/// What is amiss, and the changes that would each mend it.
///
/// Its [`Display`](fmt::Display) form names this library's methods. A program with callers of its own can word the
/// remedies in their terms with [`Error::word_hint`](crate::Error::word_hint).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hint {
    /// What is amiss, in words that suit any caller. It is empty if the error's message says it all.
    pub cause: String,
    /// The changes to choose from, likeliest first.
    pub remedies: Vec<Remedy>,
}

/// One change that would help. Its text may come from a handler, and so is untrusted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// Something to do that reads the same for every caller, such as a change to the handler.
    Advice(String),
    /// Grant this path for reading, or else one of the caller's choice.
    Read(Option<String>),
    /// Grant this folder for writing, or else one of the caller's choice.
    Write(Option<String>),
    /// Work in a folder of the caller's choice.
    Workspace,
    /// Hand in a file of this name.
    File(String),
    /// Grant these hosts, or if there are none, one of the caller's choice.
    Hosts(Vec<String>),
    /// Grant the whole network.
    AnyHost,
    /// Give the call an environment variable.
    Variable {
        /// Its name.
        name: String,
        /// The value that it needs, if that is known.
        value: Option<String>,
    },
    /// Name this package beside the source.
    Package(String),
    /// Declare a package in the source, as this text says.
    Declare(String),
    /// Allow more time than this.
    MoreTime(Duration),
    /// Allow more bytes of memory than this.
    MoreMemory(u64),
    /// Run in the process runtime.
    UseProcess,
    /// Run in the WASI runtime.
    UseWasi,
    /// Turn NaN and infinity in the result into `null`.
    NanAsNull,
    /// Say which language the source is in.
    NameLanguage,
    /// Raise the limit that has this key in the settings file. Only the operator can.
    Raise(&'static str),
    /// Change a setting. Only the operator can.
    Set {
        /// Its key in the settings file.
        key: &'static str,
        /// Its new value, or a description of one.
        to: &'static str,
    },
    /// Something to do on the host's machine, or to how the host is started. Only the operator can.
    OnMachine(String),
    /// Install the source's packages ahead of its calls. Only the operator can.
    InstallAhead,
    /// See what the machine offers. Only the operator can.
    CheckMachine,
    /// Let packages run their build and install scripts, in a sandbox.
    Build,
}

impl Hint {
    pub(crate) fn new(cause: impl Into<String>, remedies: impl IntoIterator<Item = Remedy>) -> Self {
        Self { cause: cause.into(), remedies: remedies.into_iter().collect() }
    }

    /// The cause, followed by these remedies as a choice.
    pub fn sentence(&self, remedies: impl IntoIterator<Item = String>) -> String {
        let choice = Vec::from_iter(remedies).join(", or ");
        let parts = [self.cause.as_str(), &choice];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("; ")
    }

    /// Changes every text that a handler or a caller could have had a say in.
    pub(crate) fn edit_text(&mut self, edit: impl Fn(&str) -> String) {
        let named = self.remedies.iter_mut().flat_map(Remedy::texts);
        for text in named.chain([&mut self.cause]) {
            *text = edit(text);
        }
    }
}

impl Remedy {
    pub(crate) fn advice(text: impl Into<String>) -> Self {
        Self::Advice(text.into())
    }

    pub(crate) fn on_machine(text: impl Into<String>) -> Self {
        Self::OnMachine(text.into())
    }

    fn texts(&mut self) -> Vec<&mut String> {
        match self {
            Self::Advice(text)
            | Self::File(text)
            | Self::Package(text)
            | Self::Declare(text)
            | Self::OnMachine(text) => vec![text],
            Self::Read(path) | Self::Write(path) => path.iter_mut().collect(),
            Self::Hosts(hosts) => hosts.iter_mut().collect(),
            Self::Variable { name, value } => value.iter_mut().chain([name]).collect(),
            Self::Workspace
            | Self::AnyHost
            | Self::MoreTime(_)
            | Self::MoreMemory(_)
            | Self::UseProcess
            | Self::UseWasi
            | Self::NanAsNull
            | Self::NameLanguage
            | Self::Raise(_)
            | Self::Set { .. }
            | Self::InstallAhead
            | Self::CheckMachine
            | Self::Build => Vec::new(),
        }
    }
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sentence(self.remedies.iter().map(Remedy::to_string)))
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Advice(text) | Self::Declare(text) | Self::OnMachine(text) => f.write_str(text),
            Self::Read(Some(path)) => write!(f, "allow it with Policy::allow_read({path:?})"),
            Self::Read(None) => f.write_str("allow a path with Policy::allow_read"),
            Self::Write(Some(folder)) => write!(f, "allow it with Policy::allow_write({folder:?})"),
            Self::Write(None) => f.write_str("write to a folder allowed with Policy::allow_write"),
            Self::Workspace => f.write_str("work in a folder of your own with Policy::with_workspace"),
            Self::File(name) => write!(f, "hand the file in with Request::file({name:?})"),
            Self::Hosts(hosts) if hosts.is_empty() => f.write_str("allow a host with Policy::allow_net"),
            Self::Hosts(hosts) => write!(f, "allow {} with Policy::allow_net", hosts.join(" and ")),
            Self::AnyHost => f.write_str("allow every host with Policy::allow_net(NetGrant::any())"),
            Self::Variable { name, value: None } => write!(f, "give it {name} with Policy::with_env or with_secret"),
            Self::Variable { name, value: Some(value) } => write!(f, "use Policy::with_env({name:?}, {value:?})"),
            Self::Package(name) => write!(f, "name {name:?} with Request::package or Script::package"),
            Self::MoreTime(_) => f.write_str("allow more time with Policy::with_timeout"),
            Self::MoreMemory(_) => f.write_str("allow more with Policy::with_memory"),
            Self::UseProcess => f.write_str("use Policy::with_runtime(Runtime::Process)"),
            Self::UseWasi => f.write_str("use Policy::with_runtime(Runtime::Wasi)"),
            Self::NanAsNull => f.write_str("turn NaN and infinity into null with Request::nan_as_null"),
            Self::NameLanguage => f.write_str("give Request::from_file the language"),
            Self::Raise(key) => write!(f, "raise {}", item_for_setting(key)),
            Self::Set { key, to } => write!(f, "set {} to {to}", item_for_setting(key)),
            Self::InstallAhead => f.write_str("install them ahead with Host::install"),
            Self::CheckMachine => f.write_str("see what this machine offers with Host::env_check"),
            Self::Build => f.write_str("let it be built in a sandbox with Request::build"),
        }
    }
}

/// What the library has in place of a key of the settings file.
fn item_for_setting(key: &str) -> String {
    match key {
        "max_scratch" => "Limits::scratch".into(),
        "max_processes" => "Limits::processes".into(),
        "cpu_time" | "max_input" | "max_output" | "max_source" | "max_plugin" => format!("Limits::{key}"),
        "sandbox" | "require" => format!("Policy::{key}"),
        "cache_dir" => "Places::cache".into(),
        "exec.data" => "Places::data".into(),
        "grantable.read" | "grantable.write" | "grantable.net" => "Ceiling::grantable".into(),
        "grantable.install" => "Ceiling::allow_install".into(),
        "grantable.build" => "Ceiling::allow_build".into(),
        "build_net" => "HostBuilder::allow_build_net".into(),
        "serve.allow_reuse" => "Ceiling::allow_reuse".into(),
        "python_packages" | "node_packages" => "HostBuilder::base_package".into(),
        _ => format!("HostBuilder::{key}"),
    }
}

/// The data behind a hint's text. It is not serialized, so it is no part of equality either.
#[derive(Debug, Clone, Default)]
pub(crate) struct Hints(pub(crate) Vec<Hint>);

impl PartialEq for Hints {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Hints {}

impl Hints {
    /// One line for each hint.
    pub(crate) fn text(&self, words: impl Fn(&Hint) -> String) -> Option<String> {
        let lines = Vec::from_iter(self.0.iter().map(words).filter(|line| !line.is_empty()));
        (!lines.is_empty()).then(|| lines.join("\n"))
    }

    /// Puts `text` in other words, once. Text that has no data behind it stays.
    pub(crate) fn reword(&mut self, text: &mut Option<String>, words: impl Fn(&Hint) -> String) {
        if !self.0.is_empty() {
            *text = std::mem::take(self).text(words);
        }
    }

    /// Edits the data, and `text` to match.
    pub(crate) fn edit(&mut self, text: &mut Option<String>, edit: impl Fn(&str) -> String) {
        if self.0.is_empty() {
            *text = text.as_deref().map(edit);
            return;
        }
        for hint in &mut self.0 {
            hint.edit_text(&edit);
        }
        *text = self.text(Hint::to_string);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn refused_path() -> Error {
        let remedies = [Remedy::Read(Some("/srv/hunter2".into())), Remedy::Workspace];
        Error::denied("no").with_hint("its own words").explain(Hint::new("it is not granted", remedies))
    }

    #[test]
    fn the_library_names_its_own_methods() {
        assert_eq!(
            refused_path().hint.unwrap(),
            "its own words\nit is not granted; allow it with Policy::allow_read(\"/srv/hunter2\"), \
             or work in a folder of your own with Policy::with_workspace"
        );
    }

    #[test]
    fn a_hint_is_reworded_once() {
        let mut error = refused_path();
        error.word_hint(|hint| hint.sentence(hint.remedies.iter().take(1).map(|_| "ask".to_owned())));
        error.word_hint(|_| "again".into());
        assert_eq!(error.hint.unwrap(), "its own words\nit is not granted; ask");
    }

    #[test]
    fn an_edit_reaches_the_data_too() {
        let mut error = refused_path();
        error.edit_hint(|text| text.replace("hunter2", "***"));
        assert!(error.hint.as_ref().unwrap().contains("/srv/***"));
        assert_eq!(error.hints()[1].remedies[0], Remedy::Read(Some("/srv/***".into())));
    }

    #[test]
    fn an_error_equals_its_json_form() {
        let copy: Error = serde_json::from_str(&serde_json::to_string(&refused_path()).unwrap()).unwrap();
        assert_eq!(copy, refused_path());
    }
}
