//! The tool `run_cell`.

use base64::prelude::{BASE64_STANDARD, Engine};
use handler_host::session::{Cell, CellReply, Display, ExecState, Sessions};
use handler_host::{Error, ErrorKind, Language};
use serde::Deserialize;

use super::answer::{self, Answer, IMAGE_TYPES, MAX_IMAGE, MAX_IMAGES};
use super::shells::{Name, name_of};
use super::tools::{Tools, invalid};
use crate::sessions::cells::worded;

/// A table or a formula fits, and the script of an interactive chart does not.
const MAX_FORM: usize = 4000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RunCell {
    code: Option<String>,
    language: Option<String>,
    session: Option<Name>,
    interrupt: Option<bool>,
}

impl Tools {
    pub(super) async fn run_cell(&self, arguments: RunCell) -> Result<Answer, Error> {
        if !self.catalog.ceiling().allow_sessions {
            return Err(Error::new(ErrorKind::Denied, "this caller may not use sessions"));
        }
        // Some models fill every optional string with "".
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let language = given(arguments.language).map_or(Ok(Language::Python), |name| name.parse())?;
        let (name, code) = (name_of(arguments.session), given(arguments.code));
        let interrupts = arguments.interrupt.unwrap_or(false);
        if interrupts && code.is_some() {
            return Err(invalid("`interrupt` stops the running cell, and takes no `code`"));
        }
        let mut cancelled = InterruptOnDrop(Some((self.sessions.clone(), name.clone(), language)));
        let reply = match code {
            Some(code) => {
                let cell = Cell::new(language, code).audit(self.audit.clone()).wait(self.max_wait);
                self.sessions.cell(&name, cell).await
            }
            None if interrupts => self.sessions.interrupt_cell(&name, language).await,
            None => self.sessions.wait_for_cell(&name, language, Some(self.max_wait)).await,
        };
        cancelled.0 = None;
        Ok(word(worded(reply?), interrupts))
    }
}

/// Interrupts the cell that a cancelled call was waiting for.
struct InterruptOnDrop(Option<(Sessions, String, Language)>);

impl Drop for InterruptOnDrop {
    fn drop(&mut self) {
        if let (Some((sessions, name, language)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move { sessions.interrupt_cell(&name, language).await });
        }
    }
}

/// What matters most comes first and last, as a long text loses its middle.
fn word(reply: CellReply, was_interrupted: bool) -> Answer {
    let mut answer = Answer::default();
    let mut text = format!("state: {}", reply.state.as_str());
    text += match reply.state {
        ExecState::Running => " (call run_cell with no code to keep waiting, or with interrupt to stop the cell)",
        ExecState::Busy => {
            " (the code did not run, as another cell is running; call run_cell with no code to wait for that one, or \
             with interrupt to stop it)"
        }
        _ => "",
    };
    if reply.state_lost {
        text += "\nthe state is lost: the variables, imports and functions of earlier cells are gone";
    }
    if reply.truncated {
        text += "\nsome output or displays were left out for their size";
    }
    text += &answer::listing("warnings", &reply.warnings);
    text += &answer::refusals(&reply.refused_hosts);
    for (label, log) in [("stdout", &reply.stdout), ("stderr", &reply.stderr)] {
        text.extend((!log.is_empty()).then(|| format!("\n{label}:\n{}", log.strip_suffix('\n').unwrap_or(log))));
    }
    let mut value = reply.text.clone();
    for (number, display) in (1..).zip(&reply.displays) {
        let plain = display.string("text/plain");
        let is_value = number == reply.displays.len() && plain.is_some() && plain == value;
        let label = if is_value { "value".to_owned() } else { format!("display {number}") };
        value = value.filter(|_| !is_value);
        text += &format!("\n{label}{}:\n{}", show_image(display, &mut answer.images), text_of(display));
    }
    text.extend(value.map(|value| format!("\nvalue:\n{value}")));
    text.extend(reply.error.as_ref().map(|error| format!("\nerror: {}", answer::describe(error))));
    let is_as_asked = |error: &Error| was_interrupted && error.kind == ErrorKind::Cancelled;
    let is_error = reply.state == ExecState::Busy || reply.error.as_ref().is_some_and(|error| !is_as_asked(error));
    Answer { text, is_error, ..answer }
}

/// Plain text such as `<HTML object>` says nothing, so another form takes its place if that is short enough.
fn text_of(display: &Display) -> String {
    let plain = display.string("text/plain").unwrap_or_default();
    let is_placeholder = plain.starts_with('<') && plain.ends_with('>');
    let has_image = IMAGE_TYPES.iter().any(|kind| display.forms().any(|(own, _)| own == *kind));
    let other = ["text/latex", "application/json", "text/html"]
        .into_iter()
        .find_map(|kind| display.forms().find(|(own, _)| *own == kind))
        .filter(|_| is_placeholder && !has_image);
    display.string("text/markdown").unwrap_or_else(|| match other {
        Some((kind, data)) if data.as_str().len() > MAX_FORM => {
            format!("{plain} (its {kind} is left out for its size, and nobody has seen it; save it to a file)")
        }
        Some((kind, data)) => display.string(kind).unwrap_or_else(|| data.as_str().into()),
        None => plain,
    })
}

/// Adds the display's image, if it has one and there is room. Gives a remark on what became of it.
fn show_image(display: &Display, images: &mut Vec<(String, Vec<u8>)>) -> String {
    let Some((kind, encoded)) = IMAGE_TYPES.iter().find_map(|kind| Some((*kind, display.string(kind)?))) else {
        let has_other = display.forms().any(|(kind, _)| kind.starts_with("image/"));
        return if has_other { " (its image is left out, as it is not PNG, JPEG, GIF or WebP)" } else { "" }.into();
    };
    if images.len() >= MAX_IMAGES {
        return format!(" (its image is left out, as a result holds only {MAX_IMAGES})");
    }
    // A model's API refuses the whole conversation for an image that is not of its type.
    let is_of_kind = |data: &Vec<u8>| infer::get(data).is_some_and(|found| found.mime_type() == kind);
    match BASE64_STANDARD.decode(encoded.replace(['\n', '\r'], "")).ok().filter(is_of_kind) {
        None => format!(" (its image is left out, as it is not valid {kind})"),
        Some(data) if data.len() as u64 > MAX_IMAGE => {
            format!(" (its image is left out, as it is larger than {} MiB)", MAX_IMAGE >> 20)
        }
        Some(data) => {
            images.push((kind.into(), data));
            format!(" (image {})", images.len())
        }
    }
}
