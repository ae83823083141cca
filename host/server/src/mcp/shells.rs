//! The tools of sessions: `code_execution` and `input`.

use std::time::Duration;

use handler_host::session::{Exec, ExecState, Input, Reply, Sessions, Signal, Status};
use handler_host::{Error, ErrorKind};
use serde::Deserialize;
use serde_json::json;

use super::answer::{self, Answer};
use super::tools::{Tools, invalid};

/// How long `input` waits for what comes of it.
const AFTER_INPUT: Duration = Duration::from_secs(5);
/// How often, and how many times, an interrupted command is looked at before it is killed.
const GRACE: (Duration, u32) = (Duration::from_millis(20), 50);

#[derive(Deserialize)]
#[serde(untagged, expecting = "a session is a name or a number")]
pub(super) enum Name {
    Text(String),
    Number(u64),
}

pub(super) fn name_of(session: Option<Name>) -> String {
    match session.unwrap_or(Name::Number(0)) {
        Name::Text(name) => name,
        Name::Number(number) => number.to_string(),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Terminal,
    Python,
    Nodejs,
    Output,
    Reset,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CodeExecution {
    action: Action,
    code: Option<String>,
    session: Option<Name>,
    ssh: Option<String>,
    wait_ms: Option<u64>,
    allow_running: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Keys {
    keyboard: Option<String>,
    signal: Option<String>,
    session: Option<Name>,
}

impl Tools {
    pub(super) async fn code_execution(&self, arguments: CodeExecution) -> Result<Answer, Error> {
        let (name, code) = (name_of(arguments.session), arguments.code.filter(|code| !code.trim().is_empty()));
        let starts_command = code.is_some() && !is_busy(&self.sessions, &name);
        let may_start = !matches!(arguments.action, Action::Output);
        let mut exec = match (arguments.action, code) {
            (Action::Terminal, Some(code)) => Exec::terminal(code),
            (Action::Python, Some(code)) => Exec::python(code),
            (Action::Nodejs, Some(code)) => Exec::node(code),
            (Action::Output, None) => Exec::output(),
            (Action::Reset, None) => Exec::reset(),
            (Action::Output | Action::Reset, Some(_)) => return Err(invalid("output and reset take no `code`")),
            (_, None) => return Err(invalid("this action needs `code`")),
        };
        // Some models fill every optional string with "".
        if let Some(target) = arguments.ssh.filter(|target| !target.is_empty()) {
            self.check_target(&target, format!("the SSH target {target:?} is not open to these tools"))?;
            exec = exec.ssh(target);
        } else if may_start && let Some(target) = self.sessions.stored_target(&name).await? {
            let refusal =
                format!("session {name} last ran on the SSH target {target:?}, which is not open to these tools");
            self.check_target(&target, refusal)?;
        }
        let exec = exec.audit(self.audit.clone());
        let wait = arguments.wait_ms.map_or(self.max_wait, Duration::from_millis).min(self.max_wait);
        let mut cancelled = KillOnDrop(starts_command.then(|| (self.sessions.clone(), name.clone())));
        let reply =
            self.sessions.exec(&name, exec.wait(wait).allow_running(arguments.allow_running.unwrap_or(false))).await;
        cancelled.0 = None;
        reply.map(|reply| word(reply, status_of(&self.sessions, &name)))
    }

    pub(super) async fn input(&self, Keys { keyboard, signal, session }: Keys) -> Result<Answer, Error> {
        let input = match (keyboard, signal) {
            (Some(keys), None) if keys.ends_with(char::is_control) => Input::Data(keys.into()),
            (Some(line), None) => Input::Data(format!("{line}\r").into()),
            (None, Some(signal)) => Input::Signal(signal.parse()?),
            _ => return Err(invalid("give either `keyboard` or `signal`")),
        };
        let name = name_of(session);
        let unknown =
            || invalid(format!("there is no session named {name:?}")).with_hint("start a command with code_execution");
        let status = status_of(&self.sessions, &name).ok_or_else(unknown)?;
        // Keys can be commands too. A signal cannot, and must get through on a full disk.
        if let Input::Data(keys) = &input {
            self.audit.input(&name, status.ssh.as_deref(), &String::from_utf8_lossy(keys)).await?;
        }
        let status = self.sessions.input(&name, input, None)?.ok_or_else(unknown)?;
        let reply = self.sessions.exec(&name, Exec::output().wait(AFTER_INPUT.min(self.max_wait))).await?;
        Ok(word(reply, Some(status)))
    }

    fn check_target(&self, target: &str, refusal: String) -> Result<(), Error> {
        if self.ssh_targets.iter().any(|allowed| allowed == target) {
            return Ok(());
        }
        let open = if self.ssh_targets.is_empty() { "none".to_owned() } else { self.ssh_targets.join(", ") };
        Err(Error::new(ErrorKind::Denied, refusal)
            .with_hint(format!("only the operator can add a target to `mcp.ssh_targets`, which has {open}")))
    }
}

/// Not by `status`, after which a command would no longer be told that its shell has gone.
fn status_of(sessions: &Sessions, name: &str) -> Option<Status> {
    sessions.list().into_iter().find(|status| status.name == name)
}

fn is_busy(sessions: &Sessions, name: &str) -> bool {
    status_of(sessions, name).is_some_and(|status| status.busy)
}

/// Ends the command of a cancelled call, first as Ctrl-C would, which spares the shell.
struct KillOnDrop(Option<(Sessions, String)>);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let (Some((sessions, name)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) else {
            return;
        };
        runtime.spawn(async move {
            for signal in [Signal::INT, Signal::KILL] {
                let _ = sessions.input(&name, Input::Signal(signal), None);
                for _ in 0..GRACE.1 {
                    if !is_busy(&sessions, &name) {
                        return;
                    }
                    tokio::time::sleep(GRACE.0).await;
                }
            }
        });
    }
}

fn word(reply: Reply, status: Option<Status>) -> Answer {
    let ssh = status.and_then(|status| status.ssh);
    let mut text = format!("state: {}", reply.state.as_str());
    text += match reply.state {
        ExecState::Running => " (call code_execution with the action output to wait for more)",
        ExecState::WaitingForInput => " (answer with the input tool)",
        ExecState::Busy => {
            " (the code did not run; wait with the action output, send a signal, or use another session)"
        }
        ExecState::Ended => " (the shell is gone; the next command starts a new one)",
        _ => "",
    };
    text.extend(reply.exit_code.map(|code| format!("\nexit code: {code}")));
    text.extend(reply.reason.as_ref().map(|reason| format!("\nreason: {reason}")));
    text.extend(ssh.as_ref().map(|target| format!("\nmachine: the SSH target {target:?}, with no sandbox")));
    text += &answer::refusals(&reply.refused_hosts);
    text += &if reply.output.is_empty() { "\nno output".into() } else { format!("\noutput:\n{}", reply.output) };
    let mut structured = json!(reply);
    if let Some(target) = ssh {
        (structured["ssh"], structured["confined"]) = (target.into(), false.into());
    }
    Answer { structured: Some(structured), ..Answer::text(text) }
}
