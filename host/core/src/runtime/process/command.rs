//! A handler that is a whole command, with JSON on stdin and stdout and no wrapper.
//!
//! Its process is a POSIX shell that waits in its sandbox for commands from the host. Those set the call's
//! variables and then start the handler's program in its place.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use handler_sandbox::Command;
use rustix::fs::{MemfdFlags, SealFlags};
use serde_json::value::RawValue;

use crate::output::mask::Masker;
use crate::runtime::frame;
use crate::runtime::job::{Ending, Job};
use crate::{Error, ErrorKind, Language, LogStream, Remedy};

/// The folders of programs that every call can read.
const FOLDERS: [&str; 4] = ["/usr/local/bin", "/usr/bin", "/bin", "/run/current-system/sw/bin"];
const WAIT_FOR_CALL: &str = r#"eval "$(command -p cat <&3)""#;
/// How much of a wrong output an error shows.
const SHOWN_CHARACTERS: usize = 200;

/// The program that runs handlers in this language. It blocks.
pub(super) fn program(language: Language) -> Result<PathBuf, Error> {
    let name = language.description().command.unwrap_or_default();
    let found = FOLDERS.iter().find_map(|folder| Path::new(folder).join(name).canonicalize().ok());
    found.ok_or_else(|| {
        Error::unavailable(format!("there is no {name} among the system's programs"))
            .with_remedies([Remedy::on_machine(format!("install {name}"))])
    })
}

pub(super) fn leader(env: BTreeMap<OsString, OsString>) -> Command {
    Command { argv: ["/bin/sh", "-c", WAIT_FOR_CALL].map(Into::into).into(), env: env.into_iter().collect() }
}

/// A file for the input, which unlike a socket can be opened as `/dev/stdin`.
pub(super) fn input_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("input", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?.into())
}

/// Fills it, and keeps the handler from making it larger.
pub(super) fn give_input(mut file: &File, job: &Job) -> Result<(), Error> {
    let given = (file.write_all(job.request.input_text().as_bytes()).and_then(|()| file.write_all(b"\n")))
        .and_then(|()| io::Seek::rewind(&mut file))
        .and_then(|()| Ok(rustix::fs::fcntl_add_seals(file, SealFlags::GROW | SealFlags::WRITE | SealFlags::SEAL)?));
    given.map_err(|why| Error::internal(format!("cannot hold the input: {why}")).caused_by(&why))
}

/// The commands that start the handler. In braces, they run only if they arrive whole.
pub(super) fn start(job: &Job, program: &Path, [work, _, temp]: &[PathBuf; 3]) -> Result<Vec<u8>, Error> {
    let path = |path: &Path| quote(path.as_os_str().as_bytes());
    let (mut commands, neighbours) = (vec![b"exec 3<&- 4>&- 5>&-".to_vec()], job.neighbours(Some(temp)));
    let mut add = |parts: &[&[u8]]| commands.push(parts.join(&b' '));
    let folder = neighbours.clone().filter(|_| !job.copy_source);
    let file = path(&folder.as_ref().unwrap_or(temp).join(job.request.file_name()));
    if folder.is_none() {
        // The source differs from its file, as one with CRLF does, and still looks for its neighbours beside itself.
        if let Some(neighbours) = &neighbours {
            add(&[b"command -p ln -s", &[&path(neighbours)[..], b"/*"].concat(), &path(temp)]);
            add(&[b"command -p rm -f", &file]);
        }
        add(&[b"printf %s", &quote(&job.request.source), b">", &file]);
    }
    let scratch = job.granted.workspace.as_ref().map(|_| ("HANDLER_SCRATCH", work.as_os_str().as_bytes()));
    let trace = job.trace_variables();
    let variables = trace.iter().map(|(name, value)| (*name, value.as_str())).chain(job.policy.variables());
    let variables = variables.map(|(name, value)| (name, value.as_bytes()));
    for (name, value) in scratch.into_iter().chain(variables) {
        if name.starts_with(|first: char| first.is_ascii_digit()) || !name.chars().all(is_in_name) {
            return Err(Error::invalid_request(format!("a shell cannot have a variable named {name:?}")));
        }
        add(&[b"export", &quote(&[name.as_bytes(), b"=", value].concat())]);
    }
    add(&[b"exec", &path(program), &file]);
    Ok([&b"{ "[..], &commands.join(&b" && "[..]), b"; }"].concat())
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn quote(word: &[u8]) -> Vec<u8> {
    let pieces = Vec::from_iter(word.split(|byte| *byte == b'\''));
    [&b"'"[..], &pieces.join(&br"'\''"[..]), b"'"].concat()
}

/// The ending of a command that exited with 0, and `printed` this.
pub(super) fn answer(printed: Vec<u8>, job: &Job) -> Ending {
    if serde_json::from_slice::<&RawValue>(&printed).is_ok() {
        return Ending::answered(frame::result(printed, job));
    }
    // Secrets go before the cut, which could leave a part of one that no longer matches.
    let text = Masker::new(&job.policy).mask(&String::from_utf8_lossy(&printed));
    let start: String = text.trim().chars().take(SHOWN_CHARACTERS).collect();
    let message = match start.is_empty() {
        true => "the handler printed nothing, but its standard output must be its result as JSON".to_owned(),
        false => format!("the handler's standard output must be one JSON value, but it starts with {start:?}"),
    };
    job.logs.write(LogStream::Stdout, &printed);
    let hint = "print only the result there, and send logs to the standard error, as in `echo text >&2`";
    Ending::answered(Err(Error::new(ErrorKind::InvalidOutput, message).with_hint(hint)))
}
