//! Where the input comes from.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use handler_host::{Error, Json};

use crate::exit::invalid;

pub(super) enum Input {
    Nothing,
    Text(Vec<u8>),
    File(PathBuf),
    Stdin,
}

impl Input {
    pub(super) fn named(path: &Path) -> Self {
        if path == Path::new("-") { Self::Stdin } else { Self::File(path.into()) }
    }

    /// Stdin, unless that is a terminal or `/dev/null`.
    pub(super) fn implied() -> Self {
        let is_null =
            |file: std::fs::Metadata| file.file_type().is_char_device() && file.rdev() == rustix::fs::makedev(1, 3);
        let is_unused = io::stdin().is_terminal() || stdin().and_then(|file| file.metadata()).is_ok_and(is_null);
        if is_unused { Self::Nothing } else { Self::Stdin }
    }

    /// The input's name in a message.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Nothing | Self::Stdin => "stdin".into(),
            Self::Text(_) => "--input".into(),
            Self::File(path) => path.display().to_string(),
        }
    }

    pub(super) fn unreadable(&self, why: io::Error) -> Error {
        invalid(format!("cannot read {}: {why}", self.name()))
    }

    /// A reader, and the size if it is known.
    pub(super) fn open(&self) -> Result<(Box<dyn Read + Send>, Option<u64>), Error> {
        let file = match self {
            Self::Nothing => return Ok((Box::new(io::empty()), None)),
            Self::Text(text) => return Ok((Box::new(io::Cursor::new(text.clone())), Some(text.len() as u64))),
            Self::File(path) => File::open(path),
            Self::Stdin => stdin(),
        };
        let file = file.map_err(|why| self.unreadable(why))?;
        let size = file.metadata().ok().filter(|file| file.is_file()).map(|file| file.len());
        Ok((Box::new(Patient(file)), size))
    }

    /// All of it, unless that is nothing or more than `largest` bytes.
    pub(super) fn read(&self, what: &str, largest: u64) -> Result<Vec<u8>, Error> {
        let (reader, size) = self.open()?;
        if size.is_some_and(|size| size > largest) {
            return Err(too_large(what));
        }
        let mut bytes = Vec::with_capacity(size.unwrap_or(0) as usize);
        if reader.take(largest + 1).read_to_end(&mut bytes).map_err(|why| self.unreadable(why))? as u64 > largest {
            return Err(too_large(what));
        }
        if bytes.trim_ascii().is_empty() {
            let error = invalid(format!("the {what} is empty: there is nothing in {}", self.name()));
            return Err(match self {
                Self::Stdin if what == "input" => {
                    error.with_hint("did the command before this one fail? For no input, pass --input '{}'")
                }
                _ => error,
            });
        }
        Ok(bytes)
    }

    pub(super) fn read_json(&self, max_input: u64) -> Result<Json, Error> {
        if let Self::Nothing = self {
            return Ok(Json::default());
        }
        Json::from_bytes(self.read("input", largest_text(max_input))?).map_err(|mut error| {
            error.message = format!("{}: {}", self.name(), error.message);
            match self {
                Self::Text(text) if Path::new(&*String::from_utf8_lossy(text)).is_file() => {
                    error.with_hint("to read a file, use --input-file")
                }
                _ if error.message.contains("trailing characters") && error.message.ends_with(" column 1") => {
                    error.with_hint("for one value on each line, use --lines")
                }
                _ => error,
            }
        })
    }
}

/// How much to read for an input within the limit, which counts compact UTF-8: spaces and UTF-16 take more.
pub(super) fn largest_text(max_input: u64) -> u64 {
    max_input * 4 + (1 << 16)
}

pub(super) fn too_large(what: &str) -> Error {
    let mut error = invalid(format!("the {what} is far past the size limit")).with_hint("raise the max_input setting");
    error.type_name = Some("TooLarge".into());
    error
}

/// Stdin without the standard library's buffer.
fn stdin() -> io::Result<File> {
    io::stdin().as_fd().try_clone_to_owned().map(File::from)
}

/// Waits for data even where the parent left the descriptor non-blocking, as Node does with its pipes.
struct Patient(File);

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        use rustix::event::{PollFd, PollFlags, poll};
        loop {
            match self.0.read(buffer) {
                Err(why) if why.kind() == io::ErrorKind::WouldBlock => {
                    poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None)?;
                }
                result => return result,
            }
        }
    }
}
