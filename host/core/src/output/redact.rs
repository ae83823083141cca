//! Takes secrets out of the parts of an outcome that are otherwise passed on as they are.

use std::collections::BTreeMap;

use super::mask::Masker;
use crate::{Outcome, Policy, Secret};

impl Outcome {
    /// Masks these secrets in the result and leaves out the files that hold one, with a warning, so that the outcome can
    /// be written to disk. The host has already masked a call's secrets in its logs and its error.
    pub fn redact(&mut self, secrets: BTreeMap<String, Secret>) {
        let masker = Masker::new(&Policy { secrets, ..Policy::default() });
        if masker.is_empty() {
            return;
        }
        if let Some(output) = &mut self.output {
            let masked = masker.mask_json(output.clone());
            // Masking spells every string anew, which is no change.
            if masked != output.edit_strings(str::to_owned) {
                *output = masked.unwrap_or_else(|| serde_json::Value::from("***").into());
                self.warnings.push("the result held a secret, which is masked because the outcome is stored.".into());
            }
        }
        let holds_one = |bytes: &[u8]| {
            let mut masker = masker.clone();
            [masker.push(bytes), masker.finish()].concat() != bytes
        };
        let before = self.files.len();
        self.files.retain(|file| !holds_one(file.path.as_bytes()) && !file.data.as_deref().is_some_and(holds_one));
        if self.files.len() < before {
            self.warnings.push("the files that held a secret are left out, because the outcome is stored.".into());
        }
    }
}
