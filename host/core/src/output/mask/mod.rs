//! Hides secrets in text, even when one is split across reads.

mod matcher;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};

use self::matcher::{Matcher, State};
use crate::{Error, Policy, Secret};

const MASK: &[u8] = b"***";
/// Where a wrapper left out the middle of a long text.
const CUT: &str = "\n[… cut …]\n";
/// A shorter line of a secret, such as a JSON file's `},`, would be found everywhere.
const SHORTEST_LINE: usize = 8;

/// Masks one stream. Clone it before use for each further stream.
#[derive(Clone, Default)]
pub(crate) struct Masker {
    secrets: Option<Arc<Secrets>>,
    state: State,
    /// The end of the stream so far, held back because a secret may start in it.
    held: Vec<u8>,
    /// How much of the stream came before that.
    released: usize,
    /// Where in the stream secrets reach into the held bytes: in order, with those that overlap joined.
    found: Vec<Range<usize>>,
}

struct Secrets {
    values: Vec<Secret>,
    /// Built on first use, as most calls write nothing.
    matcher: OnceLock<Matcher>,
}

impl Secrets {
    fn spellings(&self) -> impl Iterator<Item = Vec<u8>> {
        let lines = |value| str::lines(value).map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
        let parts = self.values.iter().map(Secret::expose).flat_map(|value| lines(value).chain([value]));
        let all: BTreeSet<_> = parts.collect::<BTreeSet<_>>().into_iter().flat_map(spellings).collect();
        all.into_iter().filter(|spelling| !spelling.trim().is_empty()).map(String::into_bytes)
    }

    fn matcher(&self) -> &Matcher {
        self.matcher.get_or_init(|| Matcher::new(self.spellings().map(Vec::into_iter)))
    }
}

impl Masker {
    pub(crate) fn new(policy: &Policy) -> Self {
        let values: Vec<_> = policy.secrets.values().cloned().collect();
        let secrets = (!values.is_empty()).then(|| Arc::new(Secrets { values, matcher: OnceLock::new() }));
        Self { secrets, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.secrets.is_none()
    }

    /// Takes more of the stream, and gives what is now safe to pass on.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Some(secrets) = self.secrets.as_ref().filter(|_| !bytes.is_empty()) else { return bytes.into() };
        let matcher = secrets.matcher();
        for (byte, end) in bytes.iter().zip(self.released + self.held.len() + 1..) {
            self.state = matcher.step(self.state, *byte);
            let mut start = end - matcher.matched(self.state);
            if start < end {
                while let Some(earlier) = self.found.pop_if(|earlier| earlier.end > start) {
                    start = start.min(earlier.start);
                }
                self.found.push(start..end);
            }
        }
        self.held.extend_from_slice(bytes);
        self.release(self.held.len() - matcher.under_way(self.state))
    }

    /// Gives what was held back, at the end of the stream.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        self.state = State::default();
        self.release(self.held.len())
    }

    fn release(&mut self, count: usize) -> Vec<u8> {
        let (from, to) = (self.released, self.released + count);
        let (mut safe, mut done) = (Vec::with_capacity(count), 0);
        for found in self.found.iter().take_while(|found| found.start < to) {
            // One that began earlier has its mask already.
            if let Some(start) = found.start.checked_sub(from) {
                safe.extend_from_slice(&self.held[done..start]);
                safe.extend_from_slice(MASK);
            }
            done = found.end.min(to) - from;
        }
        safe.extend_from_slice(&self.held[done..count]);
        self.found.drain(..self.found.partition_point(|found| found.end <= to));
        self.held.drain(..count);
        self.released = to;
        safe
    }

    /// Masks a whole text.
    pub(crate) fn mask(&self, text: &str) -> String {
        let Some(secrets) = &self.secrets else { return text.into() };
        let mut masker = Self { secrets: Some(secrets.clone()), ..Self::default() };
        let masked = String::from_utf8_lossy(&[masker.push(text.as_bytes()), masker.finish()].concat()).into_owned();
        let Some((head, tail)) = masked.split_once(CUT) else { return masked };
        // The cut may have gone through a secret.
        let backwards = Matcher::new(secrets.spellings().map(|spelling| spelling.into_iter().rev()));
        let (before, after) = (under_way(secrets.matcher(), head.bytes()), under_way(&backwards, tail.bytes().rev()));
        [&head[..head.floor_char_boundary(head.len() - before)], CUT, &tail[tail.ceil_char_boundary(after)..]].concat()
    }

    /// Gives nothing if a secret is part of a number, in which no mask can stand.
    pub(crate) fn mask_json(&self, json: crate::Json) -> Option<crate::Json> {
        if self.is_empty() {
            return Some(json);
        }
        // Bytes come as base64.
        let mask = |text: &str| {
            let decoded = BASE64_STANDARD.decode(text).unwrap_or_default();
            let decoded = String::from_utf8_lossy(&decoded);
            if self.mask(&decoded) == decoded { self.mask(text) } else { "***".into() }
        };
        json.edit_strings(mask).filter(|json| self.mask(json.as_str()) == json.as_str())
    }

    pub(crate) fn mask_error(&self, error: &mut Error) {
        error.edit_hint(|text| self.mask(text));
        error.data = error.data.take().and_then(|data| self.mask_json(data));
        let optional = [&mut error.type_name, &mut error.traceback].into_iter().flatten();
        for text in optional.chain([&mut error.message]) {
            *text = self.mask(text);
        }
    }
}

fn under_way(matcher: &Matcher, text: impl Iterator<Item = u8>) -> usize {
    matcher.under_way(text.fold(State::default(), |state, byte| matcher.step(state, byte)))
}

/// The ways in which a value usually leaks: as it is, trimmed, from a terminal, inside quotes, and in a URL.
fn spellings(secret: &str) -> Vec<String> {
    if secret.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
        // A host's name is reported in lower case.
        return vec![secret.into(), secret.to_ascii_lowercase()];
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
    // Within a shell's single quotes.
    all.extend([r"'\''", r#"'"'"'"#].map(|quote| secret.replace('\'', quote)));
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

    /// Tries every secret at every place.
    fn masked_plainly(secrets: &[&str], text: &str) -> String {
        let (mut masked, mut covered) = (String::new(), 0);
        for at in 0..text.len() {
            let longest = secrets.iter().filter(|it| text[at..].starts_with(**it)).map(|it| it.len()).max();
            if at >= covered {
                masked += longest.map_or(&text[at..=at], |_| "***");
            }
            covered = covered.max(at + longest.unwrap_or(0));
        }
        masked
    }

    #[test]
    fn all_short_texts_are_masked_as_a_plain_search_would() {
        let words = |length: usize| {
            (0..1_usize << length).map(move |bits| (0..length).map(|at| ['a', 'b'][bits >> at & 1]).collect::<String>())
        };
        let secrets: Vec<_> = (1..=4).flat_map(words).collect();
        for (index, one) in secrets.iter().enumerate() {
            for other in &secrets[index..] {
                let mut masker = Masker::new(&Policy::default().with_secret("A", &**one).with_secret("B", &**other));
                for text in words(7) {
                    let expected = masked_plainly(&[one, other], &text);
                    let mut seen: Vec<u8> = text.bytes().flat_map(|byte| masker.push(&[byte])).collect();
                    seen.extend(masker.finish());
                    assert_eq!(String::from_utf8(seen).unwrap(), expected, "{one} and {other} in {text}");
                    assert_eq!(masker.mask(&text), expected, "{one} and {other} in {text}");
                }
            }
        }
    }

    #[test]
    fn only_what_may_start_a_secret_is_held_back() {
        let mut masker = Masker::new(&Policy::default().with_secret("A", "token"));
        assert_eq!(
            [masker.push(b"a tok"), masker.push(b"en"), masker.push(b" to go")],
            [&b"a "[..], b"***", b" to go"]
        );
    }

    /// A search that starts over at each byte would compare 10^11 of them here.
    #[test]
    fn a_secret_that_overlaps_itself_is_no_slower() {
        let masker = Masker::new(&Policy::default().with_secret("A", "a".repeat(1 << 16)));
        assert_eq!(masker.mask(&"a".repeat(1 << 21)), "***");
    }

    #[test]
    fn each_long_line_of_a_secret_is_masked_on_its_own() {
        let masker = Masker::new(&Policy::default().with_secret("A", "{\n  \"key\": \"first\",\r\n  second-line\n}"));
        assert_eq!(masker.mask("{ > \"key\": \"first\",\n> second-line }"), "{ > ***\n> *** }");
    }
}
