//! Words hints for the callers of each protocol, and leaves out what such a caller could not get.

use handler_host::workspace::Report;
use handler_host::{Error, Hint, Outcome, Remedy};

use crate::Catalog;

/// What a protocol lets its caller choose.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caller {
    /// Sends a whole request body.
    Request,
    /// Sends a whole request body, or to a named handler's own route only the input.
    Http,
    /// A model that calls a handler as a tool.
    HandlerTool,
    /// A model that runs a script as a tool.
    ScriptTool,
    /// Sends code or input and chooses nothing else, as with Dify, Lambda and sessions.
    Fixed,
}

impl Caller {
    /// The caller of a handler, by the protocol's name in logs.
    pub(crate) fn of(api: &str) -> Self {
        match api {
            "http" => Self::Http,
            "client" => Self::Request,
            "mcp" => Self::HandlerTool,
            _ => Self::Fixed,
        }
    }
}

/// Who reads a hint, and under whose bounds.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) caller: Caller,
    pub(crate) catalog: &'a Catalog,
    /// The named handler that was called, if one was.
    pub(crate) handler: Option<&'a str>,
}

impl Reader<'_> {
    pub(crate) fn outcome(self, mut outcome: Outcome) -> Outcome {
        outcome.error = outcome.error.map(|error| self.error(error));
        outcome
    }

    pub(crate) fn error(self, mut error: Error) -> Error {
        error.word_hint(|hint| self.words(hint));
        error
    }

    pub(crate) fn report(self, mut report: Report) -> Report {
        report.word_hints(|hint| self.words(hint));
        report
    }

    fn words(self, hint: &Hint) -> String {
        let own = Vec::from_iter(hint.remedies.iter().filter_map(|remedy| self.own(remedy)));
        if own.is_empty() { for_operator(hint) } else { hint.sentence(own) }
    }

    /// How this caller would apply the remedy, if it can.
    fn own(self, remedy: &Remedy) -> Option<String> {
        let is_barred = self.handler.is_some_and(|name| self.catalog.is_guarded(name))
            && matches!(remedy, Remedy::Variable { .. } | Remedy::Package(_) | Remedy::Workspace | Remedy::Build);
        if is_barred || !self.catalog.ceiling().allows(remedy, self.catalog.policy(self.handler)) {
            return None;
        }
        match (self.caller, remedy) {
            (_, Remedy::Advice(text)) => Some(text.clone()),
            // The source of a named handler is the operator's.
            (_, Remedy::Declare(text)) => self.handler.is_none().then(|| text.clone()),
            (Caller::Http, _) if self.handler.is_some() => Some(format!("use /v1/run and {}", in_fields(remedy)?)),
            (Caller::Request | Caller::Http, _) => in_fields(remedy),
            (Caller::HandlerTool | Caller::ScriptTool, Remedy::Package(name)) if self.handler.is_none() => {
                Some(format!("add {name:?} to the argument `packages`"))
            }
            (Caller::HandlerTool, Remedy::Build) if self.handler.is_none() => Some("set the argument `build`".into()),
            (Caller::ScriptTool, Remedy::MoreTime(_)) => Some("allow more time with the argument `timeout_sec`".into()),
            _ => None,
        }
    }
}

/// For a caller who can do none of what would help. It names settings, so that the caller knows what to ask for.
pub(crate) fn for_operator(hint: &Hint) -> String {
    let (mut own, mut theirs) = (Vec::new(), Vec::new());
    for remedy in &hint.remedies {
        match remedy {
            Remedy::Advice(text) => own.push(text.clone()),
            other => theirs.extend(in_settings(other)),
        }
    }
    own.extend((!theirs.is_empty()).then(|| format!("only the operator can {}", theirs.join(", or "))));
    hint.sentence(own)
}

fn in_fields(remedy: &Remedy) -> Option<String> {
    Some(match remedy {
        Remedy::Read(Some(path)) => format!("add {path:?} to the request's `grants.read`"),
        Remedy::Read(None) => "add a path to the request's `grants.read`".into(),
        Remedy::Write(Some(folder)) => format!("add {folder:?} to the request's `grants.write`"),
        Remedy::Write(None) => "write to a folder in the request's `grants.write`".into(),
        Remedy::Workspace => "name a folder to work in with the request's `workspace`".into(),
        Remedy::File(name) => format!("send {name:?} in the request's `files`"),
        Remedy::Hosts(hosts) if hosts.is_empty() => "add a host to the request's `grants.net`".into(),
        Remedy::Hosts(hosts) => format!("add {} to the request's `grants.net`", quoted(hosts)),
        Remedy::AnyHost => "add \"any\" to the request's `grants.net`".into(),
        Remedy::Variable { name, value: None } => format!("send {name:?} in the request's `env` or `secrets`"),
        Remedy::Variable { name, value: Some(value) } => format!("set {name:?} to {value:?} in the request's `env`"),
        Remedy::Package(name) => format!("add {name:?} to the request's `packages`"),
        Remedy::MoreTime(_) => "allow more time with the request's `timeout_ms`".into(),
        Remedy::MoreMemory(_) => "allow more with the request's `memory_bytes`".into(),
        Remedy::UseProcess => "set the request's `runtime` to \"process\"".into(),
        Remedy::UseWasi => "set the request's `runtime` to \"wasi\"".into(),
        Remedy::NanAsNull => "set the request's `nan` to \"null\" to turn NaN and infinity into null".into(),
        Remedy::Build => "set the request's `build` to true, which builds it in a sandbox as --build does".into(),
        Remedy::NameLanguage => "name the language in the request's `language`".into(),
        _ => return None,
    })
}

/// Completes "only the operator can".
fn in_settings(remedy: &Remedy) -> Option<String> {
    Some(match remedy {
        Remedy::Read(_) => "allow a path with the `read` setting".into(),
        Remedy::Write(_) => "allow a folder with the `write` setting".into(),
        Remedy::Hosts(hosts) if !hosts.is_empty() => format!("allow {} with the `net` setting", quoted(hosts)),
        Remedy::Hosts(_) | Remedy::AnyHost => "allow hosts with the `net` setting".into(),
        Remedy::Variable { name, value: None } => format!("pass {name:?} with the `env` or `secret` setting"),
        Remedy::Variable { name, value: Some(value) } => format!("set {name:?} to {value:?} with the `env` setting"),
        Remedy::Package(name) => format!("provide the package {name:?}"),
        Remedy::MoreTime(_) => "raise the `timeout` setting".into(),
        Remedy::MoreMemory(_) => "raise the `memory` setting".into(),
        Remedy::UseProcess => "set the `runtime` setting to process".into(),
        Remedy::UseWasi => "set the `runtime` setting to wasi".into(),
        Remedy::Raise(key) => format!("raise the `{key}` setting"),
        Remedy::Set { key, to } => format!("set the `{key}` setting to {to}"),
        Remedy::OnMachine(text) => text.clone(),
        Remedy::InstallAhead => "install them ahead with `handler cache add`".into(),
        Remedy::Build => "let it be built in a sandbox, with --build or the `build` setting".into(),
        Remedy::CheckMachine => "see what the machine offers with `handler check`".into(),
        _ => return None,
    })
}

fn quoted(names: &[String]) -> String {
    Vec::from_iter(names.iter().map(|name| format!("{name:?}"))).join(", ")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use handler_host::{Ceiling, Policy};

    use super::*;

    fn words(caller: Caller, ceiling: Ceiling, handler: Option<&str>, remedies: &[Remedy]) -> String {
        let catalog = Catalog::new(Policy::default(), ceiling).with_profile("guarded", Policy::default());
        let mut hint = Hint::default();
        hint.remedies.extend_from_slice(remedies);
        Reader { caller, catalog: &catalog, handler }.words(&hint)
    }

    #[test]
    fn a_request_is_offered_only_what_the_ceiling_would_grant() {
        let mut ceiling = Ceiling::default();
        ceiling.grantable.read.push("/data".into());
        let read = |path: &str| words(Caller::Request, ceiling.clone(), None, &[Remedy::Read(Some(path.into()))]);
        assert_eq!(read("/data/a"), r#"add "/data/a" to the request's `grants.read`"#);
        assert_eq!(read("/etc/a"), "only the operator can allow a path with the `read` setting");
    }

    #[test]
    fn a_handler_with_a_profile_is_not_offered_variables() {
        let pass = [Remedy::Variable { name: "KEY".into(), value: None }];
        assert!(words(Caller::Request, Ceiling::default(), Some("plain"), &pass).contains("request's `env`"));
        assert!(words(Caller::Request, Ceiling::default(), Some("guarded"), &pass).starts_with("only the operator"));
    }

    #[test]
    fn each_caller_hears_of_its_own_way_to_more_time() {
        let more = |caller| words(caller, Ceiling::default(), None, &[Remedy::MoreTime(Duration::from_secs(1))]);
        assert!(more(Caller::Request).contains("`timeout_ms`"));
        assert!(more(Caller::ScriptTool).contains("`timeout_sec`"));
        for caller in [Caller::HandlerTool, Caller::Fixed] {
            assert_eq!(more(caller), "only the operator can raise the `timeout` setting");
        }
    }
}
