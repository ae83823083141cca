//! Words hints for a person at the command line, and for the model that `handler agent` talks to.

use handler_host::{Error, Hint, Remedy};

/// Names the flags and settings that would help.
pub(crate) fn for_person(hint: &Hint) -> String {
    hint.sentence(hint.remedies.iter().map(in_flags))
}

/// A model can change its script and nothing else.
pub(crate) fn for_model(hint: &Hint) -> String {
    let own = Vec::from_iter(hint.remedies.iter().filter_map(|remedy| match remedy {
        Remedy::Advice(text) | Remedy::Declare(text) => Some(text.clone()),
        _ => None,
    }));
    if own.is_empty() && !hint.remedies.is_empty() {
        return hint.sentence(["a script cannot change that".to_owned()]);
    }
    hint.sentence(own)
}

/// The error's hint, for a person.
pub(crate) fn of(error: &Error) -> Option<String> {
    let mut error = error.clone();
    error.word_hint(for_person);
    error.hint
}

fn in_flags(remedy: &Remedy) -> String {
    match remedy {
        Remedy::Read(Some(path)) => format!("allow it with --read {}", quote(path)),
        Remedy::Read(None) => "allow a path with --read".into(),
        Remedy::Write(Some(folder)) => format!("allow it with --write {}", quote(folder)),
        Remedy::Write(None) => "write to a folder allowed with --write".into(),
        Remedy::Workspace => "work in a folder of your own with --workspace DIR".into(),
        Remedy::File(name) => format!("hand the file in with --file {}", quote(name)),
        Remedy::Hosts(hosts) if hosts.is_empty() => "allow a host with --net HOST".into(),
        Remedy::Hosts(hosts) => {
            format!(
                "allow that with {}",
                Vec::from_iter(hosts.iter().map(|host| format!("--net {}", quote(host)))).join(" ")
            )
        }
        Remedy::AnyHost => "allow every host with --net any".into(),
        Remedy::Variable { name, value: None } => format!("pass it with --env {0} or --secret {0}", quote(name)),
        Remedy::Variable { name, value: Some(value) } => format!("pass --env {}", quote(&format!("{name}={value}"))),
        Remedy::Package(name) => format!("pass --with {}", quote(name)),
        Remedy::MoreTime(_) => "allow more time with --timeout".into(),
        Remedy::MoreMemory(_) => "allow more with --memory".into(),
        Remedy::UseProcess => "use --runtime process".into(),
        Remedy::UseWasi => "use --runtime wasi".into(),
        Remedy::NanAsNull => "turn NaN and infinity into null with --nan null".into(),
        Remedy::Build => "let it be built in a sandbox with --build".into(),
        Remedy::NameLanguage => "name the language with --lang".into(),
        Remedy::Raise(key) => match flag_for(key) {
            Some(flag) => format!("allow more with {flag}"),
            None => format!("raise the {key} setting"),
        },
        Remedy::Set { key, to } => match flag_for(key) {
            // Not every command has these flags.
            Some(flag) if *to == "true" => format!("set the {key} setting to true, as {flag} does"),
            Some(flag) => format!("set {flag} to {to}"),
            None => format!("set the {key} setting to {to}"),
        },
        Remedy::InstallAhead => "install them ahead with `handler cache add FILE`".into(),
        Remedy::CheckMachine => "see what this machine offers with `handler check`".into(),
        other => other.to_string(),
    }
}

fn flag_for(setting: &str) -> Option<&'static str> {
    Some(match setting {
        "cpu_time" => "--cpu-time",
        "sandbox" => "--sandbox",
        "require" => "--require",
        "cache_dir" => "--cache-dir",
        "exec.data" => "--data",
        "grantable.install" => "--allow-install",
        "grantable.build" => "--allow-build",
        "serve.allow_reuse" => "--allow-reuse",
        "python" => "--python",
        "node" => "--node",
        "max_output" => "--max-output",
        _ => return None,
    })
}

/// People paste hints into a shell, and the handler chose this text.
fn quote(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-:@+=,".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hint(remedies: impl IntoIterator<Item = Remedy>) -> Hint {
        let mut hint = Hint::default();
        hint.cause = "it failed".into();
        hint.remedies.extend(remedies);
        hint
    }

    #[test]
    fn a_path_from_the_handler_stays_one_word_in_a_shell() {
        let hint = hint([Remedy::Read(Some("/it's $(here)".into())), Remedy::Raise("max_scratch")]);
        assert_eq!(
            for_person(&hint),
            r"it failed; allow it with --read '/it'\''s $(here)', or raise the max_scratch setting"
        );
    }

    #[test]
    fn a_model_is_told_only_what_a_script_can_do() {
        assert_eq!(for_model(&hint([Remedy::AnyHost])), "it failed; a script cannot change that");
        let both = hint([Remedy::Raise("max_output"), Remedy::Advice("write a file".into())]);
        assert_eq!(for_model(&both), "it failed; write a file");
    }
}
