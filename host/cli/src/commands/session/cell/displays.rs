//! Saves a cell's rich displays as files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use handler_host::session::Display;
use handler_host::{Error, ErrorKind, Json};

use crate::exit::invalid;
use crate::print;

/// A cell chooses only among these, so none of its text is in a file's name.
const BINARY: [(&str, &str); 5] = [
    ("image/png", "png"),
    ("image/jpeg", "jpg"),
    ("image/gif", "gif"),
    ("image/webp", "webp"),
    ("application/pdf", "pdf"),
];
const TEXT: [(&str, &str); 4] =
    [("image/svg+xml", "svg"), ("text/html", "html"), ("text/markdown", "md"), ("text/latex", "tex")];

pub(super) fn rich_forms(display: &Display) -> impl Iterator<Item = (&str, &Json)> {
    display.forms().filter(|(kind, _)| *kind != "text/plain")
}

pub(super) struct Folder {
    path: PathBuf,
    /// The number in the last file's name.
    last: u64,
}

impl Folder {
    pub(super) fn create(path: PathBuf) -> Result<Self, Error> {
        let unusable = |why| invalid(format!("cannot use {} as the folder of --out: {why}", path.display()));
        fs::create_dir_all(&path).map_err(unusable)?;
        let number = |name: &str| name.strip_prefix("display-")?.split_once('.')?.0.parse::<u32>().ok();
        let names = fs::read_dir(&path).map_err(unusable)?.flatten().map(|entry| entry.file_name());
        let last = names.filter_map(|name| number(name.to_str()?)).max().unwrap_or(0).into();
        Ok(Self { path, last })
    }

    /// Saves each rich form as a file of its own. Gives the messages that say so.
    pub(super) fn save(&mut self, display: &Display) -> Result<Vec<String>, Error> {
        let save = |(kind, data): (&str, &Json)| {
            let Some((extension, bytes)) = contents(kind, data) else {
                return Ok(print::warning_text(&format!("a display's {kind} was left out, as it is not valid")));
            };
            match self.write(extension, &bytes) {
                Ok(path) => Ok(print::note_text(&format!("saved {}", path.display()))),
                Err(why) => {
                    let message = format!("cannot save a display in {}: {why}", self.path.display());
                    Err(Error::new(ErrorKind::Unavailable, message))
                }
            }
        };
        rich_forms(display).map(save).collect()
    }

    fn write(&mut self, extension: &str, bytes: &[u8]) -> io::Result<PathBuf> {
        loop {
            self.last += 1;
            let path = self.path.join(format!("display-{}.{extension}", self.last));
            match File::create_new(&path) {
                Err(why) if why.kind() == io::ErrorKind::AlreadyExists => {}
                file => return file?.write_all(bytes).map(|()| path),
            }
        }
    }
}

/// A form's extension and bytes.
fn contents(kind: &str, data: &Json) -> Option<(&'static str, Vec<u8>)> {
    let extension = |known: &[(&str, &'static str)]| known.iter().find(|(it, _)| *it == kind).map(|(_, it)| *it);
    let text = data.parse::<String>().ok();
    if let Some(extension) = extension(&BINARY) {
        return Some((extension, BASE64_STANDARD.decode(text?.replace(['\n', '\r'], "")).ok()?));
    }
    Some(match text.filter(|_| !kind.ends_with("json")) {
        Some(text) => (extension(&TEXT).unwrap_or("txt"), text.into_bytes()),
        None => ("json", data.as_str().into()),
    })
}
