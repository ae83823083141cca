//! The flags that say how a handler is loaded, and the request for a file or folder.

use std::path::Path;

use handler_host::{Error, Language, Request, Style};

use crate::settings::flag;

// A doc comment on a group would replace the description of each command that has it.
#[derive(clap::Args)]
pub(super) struct LoadFlags {
    /// The handler's language: python, node, typescript, shell or wasm [default: chosen by the file's extension]
    #[arg(long)]
    lang: Option<String>,
    /// Choose how the handler is called: handler, plain (as a bare wrapper would), lambda (as AWS does) or named (with
    /// the input's members as arguments) [default: handler]
    #[arg(long, value_name = "NAME", value_parser = flag::<Style>)]
    style: Option<Style>,
    /// Use the function of this name [default: handler]
    #[arg(long, value_name = "NAME")]
    entry: Option<String>,
    /// Install a PyPI or npm package for the handler, such as 'pandas>=2' or lodash@4 (repeatable)
    #[arg(long = "with", value_name = "PACKAGE")]
    packages: Vec<String>,
}

impl LoadFlags {
    pub(super) fn language(&self) -> Result<Option<Language>, Error> {
        self.lang.as_deref().map(str::parse).transpose()
    }

    pub(super) fn apply(&self, request: Request) -> Request {
        let request = self.packages.iter().fold(request, Request::package);
        self.entry.iter().fold(self.style.into_iter().fold(request, Request::style), Request::entry)
    }
}

pub(super) fn read(path: &Path, language: Option<Language>) -> Result<Request, Error> {
    if path.is_dir() { Request::from_folder(path, language) } else { Request::from_file(path, language) }
}
