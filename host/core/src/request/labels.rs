//! The caller's own tags. Logs, spans and history keep them, so they are small.

use std::collections::BTreeMap;

use crate::Error;

const MAX_LABELS: usize = 32;
const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 256;

pub(super) fn check(labels: &BTreeMap<String, String>) -> Result<(), Error> {
    if labels.len() > MAX_LABELS {
        return Err(Error::invalid_request(format!("a call may have {MAX_LABELS} labels, not {}", labels.len())));
    }
    for (key, value) in labels {
        // With a `=` in it, the key could not be written as K=V.
        if key.is_empty() || key.len() > MAX_KEY || key.contains(|letter: char| letter == '=' || letter.is_control()) {
            let shown = &key[..key.floor_char_boundary(MAX_KEY)];
            return Err(Error::invalid_request(format!(
                "a label's key is from 1 to {MAX_KEY} bytes with no `=` or control character, unlike {shown:?}"
            )));
        }
        if value.len() > MAX_VALUE {
            let length = value.len();
            return Err(Error::invalid_request(format!(
                "the label {key:?} is {length} bytes, past the limit of {MAX_VALUE}"
            )));
        }
    }
    Ok(())
}
