//! What a cell answers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::output::mask::Masker;
use crate::session::ExecState;
use crate::{Error, Json};

/// One thing to show, in each form that it has, by MIME type. It is untrusted.
///
/// Text is a JSON string, an image or a PDF is a string in base64, and a JSON type is its value.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = CellDisplay, value_type = Object))]
#[serde(transparent)]
pub struct Display(BTreeMap<String, Json>);

impl Display {
    /// Each MIME type and its data.
    pub fn forms(&self) -> impl Iterator<Item = (&str, &Json)> {
        self.0.iter().map(|(kind, data)| (kind.as_str(), data))
    }

    /// The data of this type, if it is a string.
    pub fn string(&self, mime_type: &str) -> Option<String> {
        self.0.get(mime_type)?.parse().ok()
    }

    pub(super) fn size(&self) -> usize {
        self.forms().map(|(kind, data)| 64 + kind.len() + data.as_str().len()).sum::<usize>() + 64
    }

    pub(super) fn masked(self, masker: &Masker) -> Self {
        Self(self.0.into_iter().map(|(kind, data)| (masker.mask(&kind), mask_json(data, masker))).collect())
    }
}

pub(super) fn mask_json(json: Json, masker: &Masker) -> Json {
    masker.mask_json(json).unwrap_or_else(|| serde_json::Value::from("***").into())
}

/// Something that a cell does while it runs. Secrets are masked.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum CellEvent {
    /// It has been given to its interpreter, which has had this many cells with it.
    Started(u64),
    /// A piece of its stdout.
    Stdout(String),
    /// A piece of its stderr.
    Stderr(String),
    /// Something that it showed.
    Display(Display),
    /// Its last expression.
    Result(Display),
}

/// The answer to a [`Cell`](super::Cell). What came from the cell is untrusted, and has secrets masked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct CellReply {
    /// `done` with or without an error; `running` if the wait ended first; `busy` if it was refused because another
    /// cell runs; or `ended` if the session or sandbox is gone.
    pub state: ExecState,
    /// The last expression as JSON, if it has such a form.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<Value>))]
    pub value: Option<Json>,
    /// The last expression as a person would see it.
    pub text: Option<String>,
    /// What the cell showed, and last its last expression if that has a form other than plain text.
    pub displays: Vec<Display>,
    /// What was written to stdout since the last reply.
    pub stdout: String,
    /// What was written to stderr since the last reply.
    pub stderr: String,
    /// Why the cell failed.
    pub error: Option<Error>,
    /// Whether the variables of earlier cells are gone, because their interpreter was lost before or during this one.
    pub state_lost: bool,
    /// Whether output or displays were left out for their size.
    pub truncated: bool,
    /// Sentences about things that did not stop the cell.
    pub warnings: Vec<String>,
    /// The hosts that the policy kept the sandbox from, each spelled as the grant that would allow it.
    pub refused_hosts: Vec<String>,
}

impl CellReply {
    pub(super) fn empty(state: ExecState) -> Self {
        Self {
            state,
            value: None,
            text: None,
            displays: Vec::new(),
            stdout: String::new(),
            stderr: String::new(),
            error: None,
            state_lost: false,
            truncated: false,
            warnings: Vec::new(),
            refused_hosts: Vec::new(),
        }
    }

    pub(super) fn add(&mut self, event: CellEvent) {
        match event {
            CellEvent::Started(_) => {}
            CellEvent::Stdout(text) => self.stdout += &text,
            CellEvent::Stderr(text) => self.stderr += &text,
            CellEvent::Display(display) => self.displays.push(display),
            CellEvent::Result(display) => {
                let is_rich = display.forms().any(|(kind, _)| kind != "text/plain");
                self.displays.extend(is_rich.then_some(display));
            }
        }
    }
}
