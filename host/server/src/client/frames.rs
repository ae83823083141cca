//! The frames of a client's connection: a line `TAG ID LENGTH`, and then that many bytes of JSON.

use std::io;
use std::time::Duration;

use bytes::Buf;
use serde::Serialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, WriteHalf};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use crate::Stream;

const MAX_HEADER: u64 = 80;

#[derive(Debug, PartialEq)]
pub(super) struct Header {
    pub(super) tag: String,
    pub(super) id: u64,
    pub(super) length: u64,
}

impl Header {
    /// Gives none if the stream ends first.
    pub(super) async fn read(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<Self>> {
        let mut line = Vec::new();
        if reader.take(MAX_HEADER).read_until(b'\n', &mut line).await? == 0 {
            return Ok(None);
        }
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a frame must start with a line `TAG ID LENGTH`");
        Self::parse(&line).map(Some).ok_or_else(malformed)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(line).ok()?.strip_suffix('\n')?.split(' ');
        let tag = words.next().filter(|tag| !tag.is_empty())?.into();
        let header = Self { tag, id: words.next()?.parse().ok()?, length: words.next()?.parse().ok()? };
        words.next().is_none().then_some(header)
    }
}

/// The sending half of a connection, which all of its work shares.
pub(super) struct Sender {
    stream: Mutex<WriteHalf<Stream>>,
    /// How long the client may take nothing.
    patience: Duration,
    /// Cancelled once nothing more can be sent.
    pub(super) broken: CancellationToken,
}

impl Sender {
    pub(super) fn new(stream: WriteHalf<Stream>, patience: Duration) -> Self {
        Self { stream: Mutex::new(stream), patience, broken: CancellationToken::new() }
    }

    /// Tells the client that no more will come.
    pub(super) async fn end(&self) {
        let _ = self.stream.lock().await.shutdown().await;
    }

    pub(super) async fn send_json(&self, tag: &str, id: u64, value: &impl Serialize) {
        self.send(tag, id, &encode(value)).await;
    }

    /// A frame that fails or is dropped halfway breaks the connection, as the client could find no further frame.
    pub(super) async fn send(&self, tag: &str, id: u64, payload: &[u8]) {
        let header = format!("{tag} {id} {}\n", payload.len());
        let mut frame = Buf::chain(header.as_bytes(), payload);
        let mut stream = self.stream.lock().await;
        let unfinished = self.broken.drop_guard_ref();
        while frame.has_remaining() {
            let is_open = !self.broken.is_cancelled();
            if !is_open
                || !matches!(tokio::time::timeout(self.patience, stream.write_buf(&mut frame)).await, Ok(Ok(1..)))
            {
                return;
            }
        }
        unfinished.disarm();
    }
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    // A client reports a frame that is no JSON, and none of our types can give one.
    serde_json::to_vec(value).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_has_exactly_a_tag_an_id_and_a_length() {
        assert_eq!(Header::parse(b"run 7 12\n"), Some(Header { tag: "run".into(), id: 7, length: 12 }));
        for line in
            ["run 7 12", "run 7\n", "run 7 12 3\n", " 7 12\n", "run -7 12\n", "run 7 12\r\n", "GET / HTTP/1.1\n"]
        {
            assert_eq!(Header::parse(line.as_bytes()), None, "{line:?}");
        }
    }
}
