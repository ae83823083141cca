//! Code that runs in an interpreter which is kept.

use std::fmt::{self, Debug};
use std::path::Path;
use std::time::Duration;

use handler_host::session::{Cell, CellEvent, CellReply, Context, Display, ExecState, RunningCell, Sessions};
use handler_host::workspace::AuditLog;
use handler_host::{Error, Json, Language};
use serde::Serialize;
use serde::de::DeserializeOwned;

traits! {
    Context: [Debug + Clone];
    RunningCell: [];
    Display: [Debug + Clone + Default + Eq + Serialize + DeserializeOwned];
    CellEvent: [Debug + Clone + Eq];
    CellReply: [Debug + Clone + Eq + Serialize + DeserializeOwned];
    Cell: [Debug + Clone];
}

fields! {
    CellReply {
        state: ExecState,
        value: Option<Json>,
        text: Option<String>,
        displays: Vec<Display>,
        stdout: String,
        stderr: String,
        error: Option<Error>,
        state_lost: bool,
        truncated: bool,
        warnings: Vec<String>,
        refused_hosts: Vec<String>,
    }
}

functions! {
    Context::id(context: &Context) -> &str;
    Context::language(context: &Context) -> Language;
    Context::folder(context: &Context) -> &Path;

    RunningCell::interrupt(running: &RunningCell) -> ();

    Display::string(display: &Display, mime_type: &str) -> Option<String>;

    Cell::new(language: Language, code: impl Into<String>) -> Cell;
    Cell::python(code: impl Into<String>) -> Cell;
    Cell::node(code: impl Into<String>) -> Cell;
    Cell::language(cell: &Cell) -> Language;
    Cell::env(cell: Cell, name: impl Into<String>, value: impl Into<String>) -> Cell;
    Cell::package(cell: Cell, requirement: impl Into<String>) -> Cell;
    Cell::timeout(cell: Cell, timeout: Duration) -> Cell;
    Cell::wait(cell: Cell, wait: Duration) -> Cell;
    Cell::structured(cell: Cell, structured: bool) -> Cell;
    Cell::function[
        I: DeserializeOwned, O: Serialize, E: fmt::Display, F: Future<Output = Result<O, E>> + Send + 'static
    ](
        cell: Cell,
        name: impl Into<String>,
        function: impl Fn(I) -> F + Send + Sync + 'static
    ) -> Cell;
    Cell::audit(cell: Cell, log: AuditLog) -> Cell;
}

async_functions! {
    Context::start_cell(context: &Context, cell: Cell) -> Result<RunningCell, Error>;
    Context::warm(context: &Context) -> Result<(), Error>;
    Context::restart(context: &Context) -> ();
    Context::close(context: &Context) -> ();

    Sessions::cell(sessions: &Sessions, name: &str, cell: Cell) -> Result<CellReply, Error>;
    Sessions::wait_for_cell(
        sessions: &Sessions,
        name: &str,
        language: Language,
        wait: Option<Duration>
    ) -> Result<CellReply, Error>;
    Sessions::interrupt_cell(sessions: &Sessions, name: &str, language: Language) -> Result<CellReply, Error>;
    Sessions::start_cell(sessions: &Sessions, name: &str, cell: Cell) -> Result<RunningCell, Error>;

    RunningCell::next(running: &RunningCell) -> Option<CellEvent>;
    RunningCell::reply(running: RunningCell) -> CellReply;
}

fn events(event: CellEvent) {
    match event {
        CellEvent::Started(count) => drop::<Vec<u64>>(vec![count]),
        CellEvent::Stdout(text) | CellEvent::Stderr(text) => drop::<String>(text),
        CellEvent::Display(display) | CellEvent::Result(display) => drop::<Display>(display),
        _ => {}
    }
}

fn forms(display: &Display) -> impl Iterator<Item = (&str, &Json)> {
    display.forms()
}
