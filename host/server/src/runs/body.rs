//! Reads the body of a submitted run, and tells whether two bodies ask for the same.

use std::collections::BTreeMap;

use handler_host::{Error, RequestBody};
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::api::malformed;

pub(super) struct Parsed {
    pub(super) body: RequestBody,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) digest: Vec<u8>,
}

/// The digest ignores spacing, fields that are null, and the order of keys outside the input. It leaves out the values of
/// `secrets`, since a weak one could be guessed from it.
pub(super) fn parse(bytes: &[u8]) -> Result<Parsed, Error> {
    let body = RequestBody::from_bytes(bytes)?;
    let invalid = |why: serde_json::Error| malformed(format!("the request is not valid: {why}"));
    let text = handler_host::decode_text(bytes.into()).map_err(malformed)?;
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(&text).map_err(invalid)?;
    let (mut digest, mut labels) = (Sha256::new(), BTreeMap::new());
    let mut add = |text: &str| {
        digest.update((text.len() as u64).to_le_bytes());
        digest.update(text);
    };
    add(body.input.as_ref().map_or("{}", |input| input.as_str()));
    for (name, raw) in fields {
        if matches!(&*name, "id" | "input" | "traceparent" | "tracestate") || raw.get() == "null" {
            continue;
        }
        let mut value: Value = match &*name {
            "secrets" => body.secrets.iter().flat_map(|secrets| secrets.keys().cloned()).collect(),
            _ => serde_json::from_str(raw.get()).map_err(invalid)?,
        };
        if name == "labels" {
            labels = serde_json::from_str(raw.get()).map_err(invalid)?;
        }
        value.sort_all_objects();
        add(&name);
        add(&value.to_string());
    }
    Ok(Parsed { body, labels, digest: digest.finalize().to_vec() })
}
