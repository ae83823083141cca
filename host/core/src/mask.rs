//! Hides secrets in text, even when one is split across reads.

use std::sync::Arc;

use crate::{Error, Policy};

const MASK: &[u8] = b"***";

/// Masks one stream. Clone it before use for each further stream.
#[derive(Clone, Default)]
pub(crate) struct Masker {
    secrets: Arc<[Vec<u8>]>,
    /// The end of the stream so far, held back because a secret may start in it.
    held: Vec<u8>,
    /// How many of the held bytes belong to a secret that has already been masked.
    masked: usize,
}

impl Masker {
    pub(crate) fn new(policy: &Policy) -> Self {
        let mut secrets: Vec<Vec<u8>> = Vec::new();
        for secret in policy.secrets.values().map(crate::Secret::expose) {
            // The spellings in which a value usually leaks: as is, trimmed, from a terminal, and inside a JSON string.
            let quoted = serde_json::Value::from(secret).to_string();
            for spelling in [secret, secret.trim(), &secret.replace('\n', "\r\n"), &quoted[1..quoted.len() - 1]] {
                if !spelling.trim().is_empty() && !secrets.iter().any(|known| known == spelling.as_bytes()) {
                    secrets.push(spelling.into());
                }
            }
        }
        Self { secrets: secrets.into(), ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.secrets.is_empty()
    }

    /// Takes more of the stream, and gives what is now safe to pass on.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        let longest = self.secrets.iter().map(Vec::len).max().unwrap_or(0);
        let may_start_secret = |at: &usize| {
            let rest = &self.held[*at..];
            self.secrets.iter().any(|secret| secret.len() > rest.len() && secret.starts_with(rest))
        };
        let safe = (self.held.len().saturating_sub(longest)..self.held.len()).find(may_start_secret);
        self.release(safe.unwrap_or(self.held.len()))
    }

    /// Gives what was held back, at the end of the stream.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        self.release(self.held.len())
    }

    fn release(&mut self, safe: usize) -> Vec<u8> {
        let mut found = Vec::new();
        for secret in self.secrets.iter() {
            let finder = memchr::memmem::Finder::new(secret);
            let mut from = 0;
            while let Some(start) = finder.find(&self.held[from..]).map(|at| from + at).filter(|start| *start < safe) {
                found.push((start, start + secret.len()));
                from = start + 1;
            }
        }
        found.sort_unstable();
        let (mut released, mut done) = (Vec::with_capacity(safe), self.masked);
        for (start, end) in found {
            if start >= done {
                released.extend_from_slice(&self.held[done..start]);
                released.extend_from_slice(MASK);
            }
            done = done.max(end);
        }
        released.extend_from_slice(&self.held[done.min(safe)..safe]);
        self.masked = done.saturating_sub(safe);
        self.held.drain(..safe);
        released
    }

    /// Masks a whole text.
    pub(crate) fn mask(&self, text: &str) -> String {
        let mut masker = Self { secrets: self.secrets.clone(), held: text.into(), masked: 0 };
        String::from_utf8_lossy(&masker.finish()).into_owned()
    }

    pub(crate) fn mask_error(&self, error: &mut Error) {
        let optional = [&mut error.type_name, &mut error.traceback, &mut error.hint].into_iter().flatten();
        for text in optional.chain([&mut error.message]) {
            *text = self.mask(text);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_split_of_the_stream_gives_the_same_text() {
        let policy = Policy::default().with_secret("A", "abcab").with_secret("B", "cabxé").with_secret("C", "");
        let text = "ab abcab, abcabcab; abcabxé cabx abca".as_bytes();
        for width in 1..=text.len() {
            let mut masker = Masker::new(&policy);
            let mut seen: Vec<u8> = text.chunks(width).flat_map(|chunk| masker.push(chunk)).collect();
            seen.extend(masker.finish());
            assert_eq!(String::from_utf8(seen).unwrap(), "ab ***, ***; *** cabx abca", "in reads of {width}");
        }
    }
}
