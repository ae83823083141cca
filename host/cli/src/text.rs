//! Text as editors and shells save it: UTF-8, or UTF-16 with a byte-order mark.

/// Decodes a whole file and drops its mark. The error completes "the file is …".
pub(crate) fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let unit = match bytes.as_slice() {
        [0xFF, 0xFE, ..] => u16::from_le_bytes,
        [0xFE, 0xFF, ..] => u16::from_be_bytes,
        [0, _, ..] | [_, 0, ..] => return Err("not UTF-8: it looks like UTF-16 without a byte-order mark".into()),
        all => {
            let text = all.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(all);
            return std::str::from_utf8(text).map(str::to_owned).map_err(|why| {
                let line = text[..why.valid_up_to()].split(|byte| *byte == b'\n').count();
                format!("not UTF-8: byte {:#04x} at line {line}", text[why.valid_up_to()])
            });
        }
    };
    let (pairs, []) = bytes[2..].as_chunks() else {
        return Err("not valid UTF-16: it ends in the middle of a character".into());
    };
    let text: Result<_, _> = char::decode_utf16(pairs.iter().copied().map(unit)).collect();
    text.map_err(|_| "not valid UTF-16: it holds half a surrogate pair".into())
}
