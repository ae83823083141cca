//! What stands in for the runtime in a build without it.

use std::sync::Arc;

use crate::builder::Settings;
use crate::job::{Ending, Job};
use crate::{Check, Error, Language, Policy, Protection};

pub(crate) struct WasiRuntime;

fn missing() -> Error {
    Error::unavailable("this build has no WASI runtime").with_hint("build with the `wasi` feature")
}

impl WasiRuntime {
    pub(crate) fn new(_: Arc<Settings>) -> Self {
        Self
    }

    pub(crate) async fn run(&self, _: &mut Job) -> Ending {
        missing().into()
    }

    pub(crate) async fn warm(&self, _: Language) -> Result<(), Error> {
        Err(missing())
    }

    /// The checks named `temp_dir`, each language and `sandbox`, and the protections on offer.
    pub(crate) async fn check(&self, languages: &[Language], _: &Policy) -> (Vec<Check>, Vec<Protection>) {
        (languages.iter().map(|language| Check::new(language.as_str(), Err(missing()))).collect(), Vec::new())
    }
}
