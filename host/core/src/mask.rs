//! Hides secrets in text, even when one is split across reads.

use std::sync::Arc;

use crate::{Error, Policy};

const MASK: &[u8] = b"***";
/// Where a wrapper left out the middle of a long text.
const CUT: &str = "\n[… cut …]\n";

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
            for spelling in spellings(secret) {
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
        let masked = String::from_utf8_lossy(&masker.finish()).into_owned();
        let Some((head, tail)) = masked.split_once(CUT) else { return masked };
        // The cut may have gone through a secret.
        let longest = |fits: &dyn Fn(&[u8], usize) -> bool| {
            self.secrets.iter().filter_map(|secret| (1..secret.len()).rfind(|length| fits(secret, *length))).max()
        };
        let before = longest(&|secret, length| head.as_bytes().ends_with(&secret[..length]));
        let after = longest(&|secret, length| tail.as_bytes().starts_with(&secret[secret.len() - length..]));
        let head = &head[..head.floor_char_boundary(head.len() - before.unwrap_or(0))];
        [head, CUT, &tail[tail.ceil_char_boundary(after.unwrap_or(0))..]].concat()
    }

    pub(crate) fn mask_error(&self, error: &mut Error) {
        let optional = [&mut error.type_name, &mut error.traceback, &mut error.hint].into_iter().flatten();
        for text in optional.chain([&mut error.message]) {
            *text = self.mask(text);
        }
    }
}

/// The ways in which a value usually leaks: as it is, trimmed, from a terminal, inside quotes, and in a URL.
fn spellings(secret: &str) -> Vec<String> {
    if secret.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
        return vec![secret.into()];
    }
    let in_bytes = |c: char, form: fn(u8) -> String| c.to_string().bytes().map(form).collect::<String>();
    let in_units = |c: char| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    let quoted = |quote: char, other: &dyn Fn(char) -> String| {
        let escape = |c: char| match c {
            '\\' | '\n' | '\r' | '\t' => c.escape_default().to_string(),
            _ if c == quote => format!("\\{c}"),
            ' '..='~' => c.into(),
            _ => other(c),
        };
        secret.chars().map(escape).collect::<String>()
    };
    let in_url = |plain: &str| {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c) || plain.contains(c);
        let escape = |c: char| if is_plain(c) { c.into() } else { in_bytes(c, |byte| format!("%{byte:02X}")) };
        secret.chars().map(escape).collect::<String>()
    };
    let mut all = vec![secret.into(), secret.trim().into(), secret.replace('\n', "\r\n"), quoted('"', &in_units)];
    for quote in ['"', '\'', '`'] {
        all.extend([quoted(quote, &String::from), quoted(quote, &|c| in_bytes(c, |byte| format!("\\x{byte:02x}")))]);
    }
    // As Python's `quote` and JavaScript's `encodeURIComponent` write it, and then as their forms do.
    all.extend(["~", "~/", "~!*'()"].map(in_url));
    all.extend(["~", "*"].map(|plain| in_url(plain).replace("%20", "+")));
    all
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
