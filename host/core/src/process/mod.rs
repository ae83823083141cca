//! The process runtime.

use std::sync::Arc;

use crate::builder::Settings;
use crate::job::{Ending, Job};
use crate::{Check, Error, Host, Language, Load, Policy, Protection};

pub(crate) struct ProcessRuntime;

fn missing() -> Error {
    Error::unavailable("this build has no process runtime")
}

impl ProcessRuntime {
    pub(crate) fn new(_: Arc<Settings>) -> Self {
        Self
    }

    pub(crate) async fn run(&self, _: &mut Job) -> Ending {
        missing().into()
    }

    pub(crate) async fn warm(&self, _: Language, _: &Policy) -> Result<(), Error> {
        Err(missing())
    }

    pub(crate) async fn check(&self, _: &Host, _: &[Language], _: &Policy) -> (Vec<Check>, Vec<Protection>) {
        (vec![Check::new("sandbox", Err(missing()))], Vec::new())
    }

    pub(crate) fn count(&self, _: &mut Load) {}

    pub(crate) async fn shutdown(&self) {}
}
