//! Shells that keep their state.

use std::fmt::Debug;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use handler_host::session::{
    Event, Exec, ExecState, Input, Lines, Reply, Sessions, SessionsBuilder, Signal, Start, State, Status, Subscription,
    Waits,
};
use handler_host::workspace::AuditLog;
use handler_host::{Ceiling, Error, Host, Json, Policy, Protection};
use serde::Serialize;
use serde::de::DeserializeOwned;

traits! {
    Sessions: [Debug + Clone];
    SessionsBuilder: [Clone];
    Waits: [Debug + Copy + Eq];
    Start: [Debug + Clone + Default + Eq + Serialize + DeserializeOwned];
    Exec: [Debug + Clone];
    Input: [Debug + Clone + Eq];
    Signal: [Debug + Copy + Eq + FromStr<Err = Error>];
    Event: [Debug + Clone];
    Subscription: [Debug];
    State: [Debug + Copy + Eq + Serialize + DeserializeOwned];
    ExecState: [Debug + Copy + Eq + Serialize + DeserializeOwned];
    Status: [Debug + Clone + Eq + Serialize + DeserializeOwned];
    Reply: [Debug + Clone + Eq + Serialize + DeserializeOwned];
    Lines: [Debug + Clone + Default + Eq + Serialize + DeserializeOwned];
}

variants! {
    State { Init, Running, Done }
    ExecState { Done, Running, WaitingForInput, Busy, Ended }
}

const _: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::KILL];

fn inputs(data: Vec<u8>, signal: Signal, cols: u16, rows: u16) -> [Input; 3] {
    [Input::Data(data), Input::Signal(signal), Input::Resize { cols, rows }]
}

fn events(event: Event) {
    match event {
        Event::Output { id, text, .. } => drop::<(u64, String)>((id, text)),
        Event::Json { id, value, .. } => drop::<(u64, Json)>((id, value)),
        Event::Gap { id, bytes, .. } => drop::<Vec<u64>>(vec![id, bytes]),
        Event::Status(status) => drop::<Status>(status),
        _ => {}
    }
}

fields! {
    Waits {
        first_output: Duration,
        between_outputs: Duration,
        total: Duration,
    }
    Status {
        name: String,
        state: State,
        version: u64,
        exit_code: Option<i32>,
        reason: Option<String>,
        busy: bool,
        command: Option<String>,
        ssh: Option<String>,
        mirror: Option<String>,
        confined: bool,
        protections: Vec<Protection>,
        next_seq: u64,
        transcript_error: Option<String>,
        audit_error: Option<String>,
    }
    Reply {
        state: ExecState,
        output: String,
        exit_code: Option<i32>,
        truncated: bool,
        reason: Option<String>,
        refused_hosts: Vec<String>,
    }
    Lines {
        lines: Vec<String>,
        offset: u64,
        total: u64,
    }
}

functions! {
    Sessions::builder(host: Host) -> SessionsBuilder;
    Sessions::input(
        sessions: &Sessions,
        name: &str,
        input: Input,
        number: Option<u64>
    ) -> Result<Option<Status>, Error>;
    Sessions::status(sessions: &Sessions, name: &str) -> Option<Status>;
    Sessions::list(sessions: &Sessions) -> Vec<Status>;
    Sessions::reconfigure(sessions: &Sessions, other: &Sessions) -> ();
    Sessions::policy(sessions: &Sessions) -> Policy;

    SessionsBuilder::policy(builder: SessionsBuilder, policy: Policy) -> SessionsBuilder;
    SessionsBuilder::transcripts(builder: SessionsBuilder, folder: Option<PathBuf>) -> SessionsBuilder;
    SessionsBuilder::max_sessions(builder: SessionsBuilder, sessions: usize) -> SessionsBuilder;
    SessionsBuilder::idle_timeout(builder: SessionsBuilder, timeout: Duration) -> SessionsBuilder;
    SessionsBuilder::max_transcript(builder: SessionsBuilder, bytes: u64) -> SessionsBuilder;
    SessionsBuilder::max_text(builder: SessionsBuilder, characters: usize) -> SessionsBuilder;
    SessionsBuilder::command_waits(builder: SessionsBuilder, waits: Waits) -> SessionsBuilder;
    SessionsBuilder::output_waits(builder: SessionsBuilder, waits: Waits) -> SessionsBuilder;
    SessionsBuilder::build(builder: SessionsBuilder) -> Sessions;
    SessionsBuilder::ceiling(builder: SessionsBuilder, ceiling: Ceiling) -> SessionsBuilder;
    SessionsBuilder::shared_records(builder: SessionsBuilder, folder: Option<PathBuf>) -> SessionsBuilder;
    SessionsBuilder::audit(builder: SessionsBuilder, log: AuditLog) -> SessionsBuilder;

    Waits::for_commands() -> Waits;
    Waits::for_output() -> Waits;

    Start::with_command(start: Start, command: impl Into<String>) -> Start;
    Start::with_ssh(start: Start, target: impl Into<String>) -> Start;
    Start::with_mirror(start: Start, name: impl Into<String>) -> Start;
    Start::with_force(start: Start, force: bool) -> Start;

    Exec::terminal(code: impl Into<String>) -> Exec;
    Exec::python(code: impl Into<String>) -> Exec;
    Exec::node(code: impl Into<String>) -> Exec;
    Exec::output() -> Exec;
    Exec::reset() -> Exec;
    Exec::wait(exec: Exec, wait: Duration) -> Exec;
    Exec::allow_running(exec: Exec, allow: bool) -> Exec;
    Exec::ssh(exec: Exec, target: impl Into<String>) -> Exec;
    Exec::audit(exec: Exec, log: AuditLog) -> Exec;

    Signal::as_str(signal: Signal) -> &'static str;
    State::as_str(state: State) -> &'static str;
    ExecState::as_str(state: ExecState) -> &'static str;
}

async_functions! {
    Sessions::start(sessions: &Sessions, name: &str, start: Start) -> Result<Status, Error>;
    Sessions::exec(sessions: &Sessions, name: &str, exec: Exec) -> Result<Reply, Error>;
    Sessions::stop(sessions: &Sessions, name: &str) -> Option<Status>;
    Sessions::lines(sessions: &Sessions, name: &str, offset: i64, limit: usize) -> Result<Option<Lines>, Error>;
    Sessions::append(sessions: &Sessions, name: &str, text: &str) -> Result<(), Error>;
    Sessions::clear(sessions: &Sessions, name: &str) -> Result<(), Error>;
    Sessions::subscribe(sessions: &Sessions, name: &str, after: Option<u64>) -> Result<Subscription, Error>;
    Sessions::shutdown(sessions: &Sessions) -> ();
    Sessions::stored_target(sessions: &Sessions, name: &str) -> Result<Option<String>, Error>;
    Subscription::next(subscription: &mut Subscription) -> Option<Event>;
}
