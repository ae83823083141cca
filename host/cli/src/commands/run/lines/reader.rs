//! Cuts a stream into lines of JSON as it arrives: UTF-8 or marked UTF-16, with LF, CRLF or CR.

use std::io::Read;

use handler_host::{Error, Json};
use tokio::sync::mpsc;

use super::super::input::{Input, largest_text, too_large};
use crate::exit::invalid;

pub(super) struct Line {
    /// The offset of the line's end in the stream.
    pub(super) end: u64,
    pub(super) content: Content,
}

pub(super) enum Content {
    Blank,
    Value(Json),
    Bad(Box<Error>),
}

type Batches = mpsc::Sender<Result<Vec<Line>, Error>>;

/// Sends the whole lines of each read, until the input ends or nobody listens. It blocks.
pub(super) fn read(input: &Input, max_input: u64, batches: &Batches) {
    if let Err(error) = send_lines(input, max_input, batches) {
        let _ = batches.blocking_send(Err(error));
    }
}

fn send_lines(input: &Input, max_input: u64, batches: &Batches) -> Result<(), Error> {
    let (mut stream, mut start) = (input.open()?, Vec::new());
    stream.by_ref().take(2).read_to_end(&mut start).map_err(|why| input.unreadable(why))?;
    let mut splitter = match start[..] {
        [] if input.size().is_none() && !Input::stdin_is_unused() && matches!(input, Input::Stdin) => {
            return Err(input.empty("input"));
        }
        [0, _] | [_, 0] => {
            return Err(invalid(format!(
                "{} is not UTF-8: it looks like UTF-16 without a byte-order mark",
                input.name()
            )));
        }
        [0xFF, 0xFE] => Splitter::new(Encoding::Utf16Le, largest_text(max_input)),
        [0xFE, 0xFF] => Splitter::new(Encoding::Utf16Be, largest_text(max_input)),
        _ => Splitter::new(Encoding::Utf8, largest_text(max_input)),
    };
    let (mut lines, mut buffer) = (splitter.push(&start), vec![0; 1 << 15]);
    loop {
        if !lines.is_empty() && batches.blocking_send(Ok(lines)).is_err() {
            return Ok(());
        }
        lines = match stream.read(&mut buffer).map_err(|why| input.unreadable(why))? {
            0 => break,
            count => splitter.push(&buffer[..count]),
        };
    }
    let _ = batches.blocking_send(Ok(splitter.finish().into_iter().collect()));
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Utf8,
    Utf16Le,
    Utf16Be,
}

impl Encoding {
    fn mark(self) -> &'static [u8] {
        match self {
            Self::Utf8 => b"\xEF\xBB\xBF",
            Self::Utf16Le => b"\xFF\xFE",
            Self::Utf16Be => b"\xFE\xFF",
        }
    }

    fn width(self) -> usize {
        if self == Self::Utf8 { 1 } else { 2 }
    }

    /// The byte that a code unit stands for, if it is below 256.
    fn byte(self, unit: &[u8]) -> Option<u8> {
        match (self, unit) {
            (Self::Utf8, [byte]) | (Self::Utf16Le, [byte, 0]) | (Self::Utf16Be, [0, byte]) => Some(*byte),
            _ => None,
        }
    }

    fn find_line_end(self, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Utf8 => memchr::memchr2(b'\n', b'\r', bytes),
            _ => bytes.chunks(2).position(|unit| matches!(self.byte(unit), Some(b'\n' | b'\r'))).map(|index| index * 2),
        }
    }
}

struct Splitter {
    encoding: Encoding,
    longest: u64,
    /// The line so far, unless it is too long to keep.
    line: Option<Vec<u8>>,
    /// The first half of a UTF-16 code unit whose second has not come yet.
    half: Option<u8>,
    after_carriage_return: bool,
    offset: u64,
}

impl Splitter {
    fn new(encoding: Encoding, longest: u64) -> Self {
        Self { encoding, longest, line: Some(Vec::new()), half: None, after_carriage_return: false, offset: 0 }
    }

    fn push(&mut self, bytes: &[u8]) -> Vec<Line> {
        let (width, mut lines) = (self.encoding.width(), Vec::new());
        let joined = [self.half.as_slice(), bytes].concat();
        let (mut rest, half) = joined.split_at(joined.len() / width * width);
        self.half = half.first().copied();
        while let Some(at) = self.encoding.find_line_end(rest) {
            let is_line_feed = self.encoding.byte(&rest[at..at + width]) == Some(b'\n');
            self.append(&rest[..at]);
            self.offset += width as u64;
            if !(is_line_feed && self.after_carriage_return) {
                lines.push(self.take_line());
            }
            self.after_carriage_return = !is_line_feed;
            rest = &rest[at + width..];
        }
        self.append(rest);
        lines
    }

    /// The last line, if it has no line end.
    fn finish(mut self) -> Option<Line> {
        let half = self.half;
        self.append(half.as_slice());
        Some(self.take_line()).filter(|line| !matches!(line.content, Content::Blank))
    }

    fn append(&mut self, bytes: &[u8]) {
        self.after_carriage_return &= bytes.is_empty();
        self.offset += bytes.len() as u64;
        self.line.take_if(|line| (line.len() + bytes.len()) as u64 > self.longest);
        if let Some(line) = &mut self.line {
            line.extend_from_slice(bytes);
        }
    }

    fn take_line(&mut self) -> Line {
        let content = match self.line.replace(Vec::new()) {
            Some(line) => self.parse(line),
            None => Content::Bad(too_large("input").into()),
        };
        Line { end: self.offset, content }
    }

    fn parse(&self, mut line: Vec<u8>) -> Content {
        let (encoding, mark) = (self.encoding, self.encoding.mark());
        let mut units = line.strip_prefix(mark).unwrap_or(&line).chunks(encoding.width());
        if units.all(|unit| matches!(encoding.byte(unit), Some(b' ' | b'\t'))) {
            return Content::Blank;
        }
        if encoding != Encoding::Utf8 && !line.starts_with(mark) {
            line.splice(..0, mark.iter().copied());
        }
        let opens_document = matches!(line.trim_ascii(), b"[" | b"{");
        match Json::from_bytes(line) {
            Ok(value) => Content::Value(value),
            Err(mut error) => {
                // The parser saw only this line.
                error.message = error.message.replace(" at line 1 column", " at column").replace(" at line 1", "");
                if opens_document {
                    error = error.with_hint("each line must be a whole value; jq -c '.[]' makes lines of an array");
                }
                Content::Bad(error.into())
            }
        }
    }
}
