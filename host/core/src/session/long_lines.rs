//! Gets a long line of keys through a terminal that gathers lines, and would silently drop all past 4,095 bytes.

use std::borrow::Cow;

const PIECE: usize = 4000;
/// After other keys, Ctrl-D hands them to the reader without ending the line.
const HAND_OVER: u8 = 4;
/// Enter, Ctrl-C, Ctrl-D, Ctrl-U, Ctrl-Z and Ctrl-\ leave the terminal's line empty.
const LINE_ENDS: &[u8] = b"\r\n\x03\x04\x15\x1a\x1c";

#[derive(Default)]
pub(super) struct LongLines {
    /// The length of the line so far.
    typed: usize,
}

impl LongLines {
    /// The keys as a terminal that gathers lines needs them. They are borrowed if they hold no long line.
    pub(super) fn split<'a>(&mut self, keys: &'a [u8]) -> Cow<'a, [u8]> {
        let (mut split, mut from) = (Vec::new(), 0);
        for (at, key) in keys.iter().enumerate() {
            self.typed = if LINE_ENDS.contains(key) { 0 } else { self.typed + 1 };
            // An erasing key may have emptied the line, and there Ctrl-D would end the input.
            if self.typed >= PIECE && !key.is_ascii_control() {
                split.extend_from_slice(&keys[from..=at]);
                split.push(HAND_OVER);
                (self.typed, from) = (0, at + 1);
            }
        }
        if split.is_empty() {
            return keys.into();
        }
        split.extend_from_slice(&keys[from..]);
        split.into()
    }
}
