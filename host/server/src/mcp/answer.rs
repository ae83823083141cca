//! What a tool gives back, at its end and on the way.

use handler_host::{Error, LogChunk, OutputFile};
use serde_json::Value;
use tokio::sync::watch;

/// The image formats that models take, and how much of them one answer holds.
pub(super) const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
pub(super) const MAX_IMAGE: u64 = 3 << 20;
pub(super) const MAX_IMAGES: usize = 4;
const MAX_NAMES: usize = 100;

#[derive(Default)]
pub(super) struct Answer {
    pub(super) text: String,
    /// Media types and contents.
    pub(super) images: Vec<(String, Vec<u8>)>,
    pub(super) structured: Option<Value>,
    pub(super) is_error: bool,
}

impl Answer {
    pub(super) fn text(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    /// Structured content, and the same as text for the clients that read only that.
    pub(super) fn json(value: Value) -> Self {
        Self { text: value.to_string(), structured: Some(value), ..Self::default() }
    }

    /// Shows the file to the model, if it is an image and there is room.
    pub(super) fn show(&mut self, file: OutputFile) {
        if is_image(&file.mime) && file.size <= MAX_IMAGE && self.images.len() < MAX_IMAGES {
            self.images.extend(file.data.map(|data| (file.mime, data)));
        }
    }
}

pub(super) fn is_image(mime: &str) -> bool {
    IMAGE_TYPES.contains(&mime)
}

impl From<Error> for Answer {
    fn from(error: Error) -> Self {
        Self { text: describe(&error), is_error: true, ..Self::default() }
    }
}

pub(super) fn describe(error: &Error) -> String {
    let mut text = format!("{}: {error}", error.kind);
    text.extend(error.line.map(|line| format!(" (line {line})")));
    text.extend(error.data.as_ref().map(|data| format!("\ndata: {data}")));
    text.extend(error.hint.as_ref().map(|hint| format!("\nhint: {hint}")));
    text.extend(error.traceback.as_ref().map(|trace| format!("\n{}", trace.trim_end())));
    text
}

/// A line that lists names, or nothing if there are none. Names are quoted, so none can pass for a line of ours.
pub(super) fn listing(label: &str, names: &[String]) -> String {
    let (shown, more) = names.split_at(names.len().min(MAX_NAMES));
    match more.len() {
        _ if names.is_empty() => String::new(),
        0 => format!("\n{label}: {}", Value::from(shown)),
        more => format!("\n{label}: {} and {more} more", Value::from(shown)),
    }
}

pub(super) fn refusals(hosts: &[String]) -> String {
    listing("connections that the sandbox refused", hosts)
}

/// The latest line that a call has printed, for its progress notifications.
#[derive(Default)]
pub(super) struct LastLine(watch::Sender<Option<String>>);

impl LastLine {
    pub(super) fn note(&self, chunk: &LogChunk) {
        if let Some(line) = chunk.text().rsplit(['\n', '\r']).find(|line| !line.trim().is_empty()) {
            self.0.send_replace(Some(line.chars().filter(|character| !character.is_control()).take(200).collect()));
        }
    }

    pub(super) fn get(&self) -> String {
        self.0.borrow().clone().unwrap_or_else(|| "running".into())
    }
}
