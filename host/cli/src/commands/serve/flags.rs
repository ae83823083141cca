//! The flags of every command that serves handlers to callers.

use std::path::PathBuf;

use crate::settings::Settings;
use crate::settings::section::Setting;

// A doc comment on a group would replace the description of each command that has it.
#[derive(clap::Args, Clone)]
pub(crate) struct CatalogFlags {
    /// Serve the handlers in this folder by name. Each is a file, or a folder with a handler.* file
    #[arg(long, value_name = "DIR")]
    handlers: Option<PathBuf>,
    /// Also serve the shell script of this name in that folder, or a handler that is named as helpers and tests are
    /// (repeatable)
    #[arg(long, value_name = "NAME")]
    expose: Vec<String>,
    /// Let callers ask for packages: by name, in their source code or in a manifest
    #[arg(long)]
    allow_install: bool,
    /// Let callers ask for their packages to be built, with the build field
    #[arg(long)]
    allow_build: bool,
}

impl CatalogFlags {
    pub(crate) fn apply(self, settings: &mut Settings) {
        let sections = &mut settings.sections;
        sections.serve.handlers.overlay(self.handlers);
        sections.serve.expose.get_or_insert_default().extend(self.expose);
        sections.grantable.install.overlay(self.allow_install.then_some(true));
        sections.grantable.build.overlay(self.allow_build.then_some(true));
    }
}
