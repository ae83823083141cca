//! The files that a caller sends along with a source.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::{Request, within};
use crate::output::files::InputFile;
use crate::{Error, Language, Limits};

const MAX_MODULES: usize = 10_000;
const MAX_PATH: usize = 1024;
/// The folder in a call's `TMPDIR` that holds them.
const FOLDER: &str = "modules";

/// By their paths.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Modules {
    files: Option<Arc<BTreeMap<String, Bytes>>>,
    /// A path that was given more than once.
    repeated: Option<String>,
}

impl Modules {
    pub(super) fn insert(&mut self, path: &str, text: String) {
        let path = path.strip_prefix("./").unwrap_or(path);
        if Arc::make_mut(self.files.get_or_insert_default()).insert(path.into(), text.into()).is_some() {
            self.repeated = Some(path.into());
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.files.is_none()
    }

    /// Where they lie, for a call that has this `TMPDIR`.
    pub(crate) fn folder(temp: &Path) -> PathBuf {
        temp.join(FOLDER)
    }
}

impl Request {
    /// Checks that the modules stay within their root and within the limits, and finds the manifest among them.
    pub(super) fn check_modules(&mut self, limits: &Limits) -> Result<(), Error> {
        let Some(files) = self.modules.files.clone() else { return Ok(()) };
        if self.folder.is_some() || self.language == Language::Wasm {
            let what = if self.folder.is_some() { "a handler that is a folder" } else { "a plugin" };
            return Err(Error::invalid_request(format!("{what} takes no modules")));
        }
        if files.len() > MAX_MODULES {
            return Err(Error::invalid_request(format!("a call can have at most {MAX_MODULES} modules")));
        }
        let refusal = |path: &str, why: &str| {
            Err(Error::invalid_request(format!("the module {:?} {why}", &path[..path.floor_char_boundary(100)])))
        };
        if let Some(path) = &self.modules.repeated {
            return refusal(path, "comes twice");
        }
        for (path, text) in files.iter() {
            let is_name = |part: &str| !["", ".", ".."].contains(&part) && part.len() <= 255;
            if path.len() > MAX_PATH || path.contains(['\0', '\\']) || !path.split('/').all(is_name) {
                return refusal(path, "must have a relative path, with `/` between its parts and no `..`");
            }
            if path.split('/').next() == Some(self.file_name()) {
                return refusal(path, "would take the place of the handler's own source");
            }
            if path.match_indices('/').any(|(end, _)| files.contains_key(&path[..end])) {
                return refusal(path, "lies in a folder that has the name of another module");
            }
            within(&format!("module {path:?}"), text.len(), limits.max_source, "max_source")?;
        }
        within("text of the modules", files.values().map(Bytes::len).sum(), limits.max_input, "max_input")?;
        if let Some(rules) = self.language.interpreter().map(|interpreter| &interpreter.packages.manifest) {
            let names = rules.files.iter().chain(rules.foreign_locks);
            self.manifest_files.0 = names.filter_map(|name| Some((*name, files.get(*name)?.clone()))).collect();
        }
        Ok(())
    }

    /// The modules with the source among them, as files for a call's `TMPDIR`.
    pub(crate) fn module_files(&self) -> Vec<InputFile> {
        let Some(files) = &self.modules.files else { return Vec::new() };
        let all = files.iter().map(|(path, text)| (path.as_str(), text)).chain([(self.file_name(), &self.source)]);
        all.map(|(path, text)| InputFile::Contents { name: format!("{FOLDER}/{path}"), data: text.clone() }).collect()
    }
}
