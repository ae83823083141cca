//! Text as editors and shells save it: UTF-8, or UTF-16 with a byte-order mark.

pub(crate) use handler_host::decode_text as decode;
