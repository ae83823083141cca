//! `--with` for scripts, which may start either interpreter, and what a model is told of packages.

use handler_host::workspace::ScriptLanguage;
use handler_host::{Error, Host, Language, Request};

use crate::settings::Settings;

/// Makes these part of the base sets, which a model's code gets even where it may install nothing.
pub(crate) fn add_to_base(settings: &mut Settings, packages: &[String], script: ScriptLanguage) {
    for own in settings.host.by_language() {
        for (language, name) in packages.iter().map(|package| script.locate_package(package)) {
            if language == own.language {
                own.packages.get_or_insert_default().push(name.into());
            }
        }
    }
}

/// Installs the base sets that these were added to, so that no script waits for that or is blamed for a wrong name.
pub(crate) async fn install_base(host: &Host, packages: &[String], script: ScriptLanguage) -> Result<(), Error> {
    for language in Language::interpreted() {
        if packages.iter().any(|package| script.locate_package(package).0 == language) {
            host.install(Request::new(language, "0")).await?;
        }
    }
    Ok(())
}

/// Tells a model which packages it has, and how to get more.
pub(crate) fn describe(settings: &Settings, ceiling: &handler_host::Ceiling) -> String {
    let how = "To have packages installed from PyPI or npm, start the code with these lines, with // for # in \
               JavaScript:\n# /// script\n# dependencies = [\"name\"]\n# ///";
    describe_with(settings, ceiling, how)
}

/// As [`describe`], for cells.
pub(crate) fn describe_for_cells(settings: &Settings, ceiling: &handler_host::Ceiling) -> String {
    let how = "To add a package and keep the state, use the line `!pip install NAME` or `!npm install NAME`.";
    describe_with(settings, ceiling, how)
}

fn describe_with(settings: &Settings, ceiling: &handler_host::Ceiling, how_to_install: &str) -> String {
    let mut text = String::new();
    for own in settings.host.clone().by_language() {
        if let Some(names) = own.packages.as_deref().filter(|names| !names.is_empty()) {
            let (initial, rest) = own.language.as_str().split_at(1);
            text += &format!("{}{rest} has these packages: {}. ", initial.to_uppercase(), names.join(", "));
        }
    }
    if !ceiling.allow_install {
        return text + "You cannot have further packages installed.";
    }
    text.extend(ceiling.packages.as_ref().map(|list| format!("You may name only these: {}. ", list.join(", "))));
    text + how_to_install
}
