//! Remembers what manifests say, as a lock file takes far longer to parse than a call does to run.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::language::manifest::{Files, Manifest};
use crate::{Error, Request, lock};

const MAX_KEPT: usize = 256;
const MAX_KEPT_BYTES: usize = 64 << 20;

type Parsed = Result<Arc<Manifest>, Error>;

/// By the files' contents, the most recently used first.
#[derive(Default)]
pub(crate) struct Manifests(Mutex<VecDeque<(Files, Parsed)>>);

impl Manifests {
    /// Whether [`Self::of`] would have to parse.
    pub(crate) fn is_new(&self, request: &Request) -> bool {
        !request.manifest_files.0.is_empty() && self.known(&request.manifest_files).is_none()
    }

    /// The request's manifest, if it has one.
    pub(crate) fn of(&self, request: &Request) -> Result<Option<Arc<Manifest>>, Error> {
        let files = &request.manifest_files;
        let Some(interpreter) = request.language.interpreter().filter(|_| !files.0.is_empty()) else { return Ok(None) };
        let parsed = self.known(files).unwrap_or_else(|| {
            let parsed = interpreter.packages.manifest.parse(files).map(Arc::new);
            self.keep(files, parsed.clone());
            parsed
        });
        parsed.map(Some)
    }

    fn known(&self, files: &Files) -> Option<Parsed> {
        let mut kept = lock(&self.0);
        let index = kept.iter().position(|(known, _)| known == files)?;
        let found = kept.remove(index)?;
        let parsed = found.1.clone();
        kept.push_front(found);
        Some(parsed)
    }

    fn keep(&self, files: &Files, parsed: Parsed) {
        let mut kept = lock(&self.0);
        kept.push_front((files.clone(), parsed));
        let mut bytes = 0;
        let fitting = kept.iter().take(MAX_KEPT).take_while(|(files, _)| {
            bytes += files.0.iter().map(|(_, contents)| contents.len()).sum::<usize>();
            bytes <= MAX_KEPT_BYTES
        });
        let count = fitting.count();
        kept.truncate(count);
    }
}
