//! Prints what a cell writes and shows.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use handler_host::session::{CellEvent, CellReply, Display};

use super::displays::{Folder, rich_forms};
use crate::{exit, print};

/// How many types the note on what was left out names.
const MAX_NAMED: usize = 8;

pub(super) struct Printer {
    folder: Option<Folder>,
    /// Whether the reply is printed as JSON, in place of its parts.
    json: bool,
    /// The types of the displays that there was no folder for.
    left_out: BTreeSet<String>,
    /// For stdout and stderr, whether the last line lacks its end.
    is_mid_line: [bool; 2],
    /// The exit code, once stdout or the folder cannot be written.
    failure: Option<ExitCode>,
}

impl Printer {
    pub(super) fn new(folder: Option<Folder>, json: bool) -> Self {
        Self { folder, json, left_out: BTreeSet::new(), is_mid_line: [false; 2], failure: None }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub(super) fn event(&mut self, event: CellEvent) {
        match event {
            CellEvent::Stdout(text) => self.stdout(&text),
            CellEvent::Stderr(text) => self.stderr(&text),
            CellEvent::Display(display) => self.display(&display),
            _ => {}
        }
    }

    /// For a reply whose events were not followed.
    pub(super) fn all_of(&mut self, reply: &CellReply) {
        self.stdout(&reply.stdout);
        self.stderr(&reply.stderr);
        reply.displays.iter().for_each(|display| self.display(display));
    }

    /// Prints the value, or the JSON. The error is the exit code, if something could not be written.
    pub(super) fn finish(mut self, reply: &CellReply) -> Result<(), ExitCode> {
        let rich = reply.displays.last().filter(|last| rich_forms(last).next().is_some());
        // A value that has a rich form has been printed as a display.
        if let Some(text) = reply.text.as_ref().filter(|_| rich.and_then(|it| it.string("text/plain")) != reply.text) {
            self.line(text);
        }
        if io::stdout().is_terminal() && self.is_mid_line[0] {
            self.stdout("\n");
        }
        self.end_line_of_stderr();
        if !self.left_out.is_empty() {
            let kinds = Vec::from_iter(self.left_out.iter().map(String::as_str)).join(", ");
            print::note(&format!("displays were left out ({kinds}); save them with --out DIR"));
        }
        match self.failure {
            Some(code) => Err(code),
            None if self.json => print::json(reply).map_err(print::lost_output),
            None => Ok(()),
        }
    }

    fn display(&mut self, display: &Display) {
        if let Some(text) = display.string("text/plain") {
            self.line(&text);
        }
        match self.folder.as_mut().filter(|_| self.failure.is_none()).map(|folder| folder.save(display)) {
            Some(Ok(notes)) if notes.is_empty() => {}
            Some(Ok(notes)) => {
                self.end_line_of_stderr();
                notes.into_iter().for_each(print::to_stderr);
            }
            Some(Err(error)) => self.failure = Some(exit::fail(&error)),
            None if self.json || self.folder.is_some() => {}
            None => {
                let room = MAX_NAMED.saturating_sub(self.left_out.len());
                self.left_out.extend(rich_forms(display).take(room).map(|(kind, _)| kind.to_owned()));
            }
        }
    }

    fn line(&mut self, text: &str) {
        let start = if self.is_mid_line[0] { "\n" } else { "" };
        self.stdout(&format!("{start}{}\n", text.strip_suffix('\n').unwrap_or(text)));
    }

    fn end_line_of_stderr(&mut self) {
        if self.is_mid_line[1] {
            self.stderr("\n");
        }
    }

    fn stdout(&mut self, text: &str) {
        if !self.json && !text.is_empty() && self.failure.is_none() {
            self.is_mid_line[0] = !text.ends_with('\n');
            self.failure = print::text(&for_stream(text, &io::stdout())).map_err(print::lost_output).err();
        }
    }

    fn stderr(&mut self, text: &str) {
        if !self.json && !text.is_empty() {
            self.is_mid_line[1] = !text.ends_with('\n');
            print::to_stderr(for_stream(text, &io::stderr()).as_bytes());
        }
    }
}

fn for_stream<'a>(text: &'a str, stream: &impl IsTerminal) -> std::borrow::Cow<'a, str> {
    if stream.is_terminal() { print::harmless_log(text) } else { text.into() }
}
