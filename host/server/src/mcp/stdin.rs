//! Our standard input, such that every request gets an answer.
//!
//! rmcp drops a line that it cannot parse, and the client waits for ever. Half of a surrogate pair in a model's text is
//! enough for that.

use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

/// The method of the request that stands in for such a line. Its `cause` says what was wrong.
pub(super) const UNREADABLE: &str = "handler/unreadable";
/// A longer line is passed on in pieces, unchecked.
const MAX_CHECKED: u64 = 16 << 20;

pub(super) fn open() -> impl AsyncRead + Send + Unpin {
    let lines = stream::try_unfold(BufReader::new(tokio::io::stdin()), async |mut stdin| {
        let mut line = Vec::new();
        let length = (&mut stdin).take(MAX_CHECKED).read_until(b'\n', &mut line).await?;
        let line = stand_in(&line).map_or(line, String::into_bytes);
        std::io::Result::Ok((length > 0).then(|| (bytes::Bytes::from(line), stdin)))
    });
    StreamReader::new(Box::pin(lines))
}

fn stand_in(line: &[u8]) -> Option<String> {
    /// The members that are skipped are hardly checked.
    #[derive(Deserialize)]
    struct Envelope {
        id: Value,
    }
    let cause = serde_json::from_slice::<Value>(line).err()?.to_string();
    let Envelope { id } = serde_json::from_slice(line).ok()?;
    Some(format!("{}\n", json!({"jsonrpc": "2.0", "id": id, "method": UNREADABLE, "params": {"cause": cause}})))
}
