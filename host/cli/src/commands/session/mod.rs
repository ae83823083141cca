//! `handler session`: a client of the running server's session routes.

mod attach;
mod cell;
mod remote;
pub(crate) mod settings;

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use base64::Engine;
use handler_host::session::{ExecState, Lines, Reply, Status};
use handler_host::{Error, ErrorKind};
use hyper::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::remote::Remote;
use super::help;
use crate::client::Client;
use crate::exit::{self, invalid};
use crate::flags::SettingsFlags;
use crate::print;
use crate::settings::{Settings, flag};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Run code in a session and print its output
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_EXEC)]
    Exec {
        /// The session's name or number
        name: String,
        /// The code to run [default: read it from stdin]
        code: Option<String>,
        /// The language of the code
        #[arg(long, default_value = "shell", value_parser = ["shell", "python", "node"])]
        lang: String,
        /// Run on this SSH target, which your settings define under [ssh.TARGET]. If the session is on another machine,
        /// it is replaced
        #[arg(long, value_name = "TARGET")]
        ssh: Option<String>,
        /// Accept the code even if a command is running. If that command is waiting for input, shell code is typed into
        /// it. Otherwise the code runs after it
        #[arg(long)]
        allow_running: bool,
        /// Stop waiting after this long, and leave the command running [default: the times in the server's sessions
        /// settings]
        #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
        wait: Option<Duration>,
        #[command(flatten)]
        common: Common,
    },
    /// Run a cell in a session's Python or Node interpreter, which keeps its variables
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_CELL)]
    Cell(cell::Args),
    /// Type into a session's terminal, send it a signal, or resize it
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_INPUT)]
    #[command(group = clap::ArgGroup::new("what").args(["text", "signal", "resize"]))]
    Input {
        /// The session's name or number
        name: String,
        /// The line to type [default: send the bytes of stdin unchanged]
        text: Option<String>,
        /// Do not press Enter after the text
        #[arg(short, long, requires = "text")]
        no_enter: bool,
        /// Send this signal, such as INT, to the running command
        #[arg(long, value_name = "NAME")]
        signal: Option<String>,
        /// Set the terminal's size, such as 120x40
        #[arg(long, value_name = "COLSxROWS", value_parser = size)]
        resize: Option<(u16, u16)>,
        /// Number this input, so that inputs are applied in order and a repeat is dropped. Numbers start at 1 in each
        /// new shell
        #[arg(long, value_name = "N")]
        seq: Option<u64>,
        #[command(flatten)]
        common: Common,
    },
    /// Wait for a session's running command, and print its new output
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_OUTPUT)]
    Output {
        /// The session's name or number
        name: String,
        /// Stop waiting after this long, and leave the command running [default: the times in the server's sessions
        /// settings]
        #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
        wait: Option<Duration>,
        #[command(flatten)]
        common: Common,
    },
    /// Start a session, with a shell or with one command
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_START)]
    Start {
        /// The session's name or number
        name: String,
        /// Run this one command in place of an interactive shell
        command: Option<String>,
        /// Run on this SSH target, which your settings define under [ssh.TARGET]
        #[arg(long, value_name = "TARGET")]
        ssh: Option<String>,
        /// Also copy the session's output to the transcript of this name, which several sessions can share
        #[arg(long, value_name = "NAME")]
        mirror: Option<String>,
        /// Replace the session even if it is running or has finished
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Replace a session's shell with a new one
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_RESET)]
    Reset(Named),
    /// Work in a session from this terminal
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_ATTACH)]
    Attach(Named),
    /// Print a session's transcript, add to it, or clear it
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_LOG)]
    Log {
        /// The name of the session, or the name that you gave to --mirror
        name: String,
        /// Start at this line. The first line is 0, and a negative number counts back from the end
        #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
        offset: i64,
        /// Print at most this many lines
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
        /// Add this text to the transcript. It is not sent to clients that are following the session's events
        #[arg(long, value_name = "TEXT", conflicts_with_all = ["offset", "limit", "clear"])]
        append: Option<String>,
        /// Empty the transcript
        #[arg(long, conflicts_with_all = ["offset", "limit"])]
        clear: bool,
        #[command(flatten)]
        common: Common,
    },
    /// List the server's sessions and their states
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_LIST)]
    List(Common),
    /// Stop a session and everything that it started
    #[command(help_template = help::LAYOUT, after_help = help::SESSION_STOP)]
    Stop(Named),
}

#[derive(clap::Args)]
struct Named {
    /// The session's name or number
    name: String,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    /// Print the server's answer as JSON
    #[arg(long)]
    json: bool,
    /// Find the server through this data folder, the one that handler serve uses [default: $XDG_DATA_HOME/handler]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsFlags,
}

#[derive(Serialize, Deserialize)]
struct List {
    sessions: Vec<Status>,
}

impl Common {
    fn client(&self) -> Result<Client, Error> {
        Client::find(&Settings::load(&self.settings.clone().into())?, self.data.as_deref())
    }

    fn session(&self, name: &str) -> Result<Remote, Error> {
        Ok(Remote::new(self.client()?, name))
    }

    async fn list(&self) -> Result<List, Error> {
        remote::parse(&self.client()?.fetch(Method::GET, "/v1/sessions", "").await?)
    }

    /// Prints an answer as JSON, or else this text, and gives `code` unless that fails.
    fn print(&self, answer: &impl Serialize, text: &str, code: ExitCode) -> ExitCode {
        let printed = if self.json { print::json(answer) } else { print::text(&print::harmless(text)) };
        printed.map_or_else(print::lost_output, |()| code)
    }

    fn quietly(&self, answer: Value) -> ExitCode {
        self.print(&answer, "", ExitCode::SUCCESS)
    }
}

pub(crate) fn main(args: Args) -> Result<ExitCode, Error> {
    super::block_on(run(args.action))
}

fn milliseconds(time: Option<Duration>) -> Option<u64> {
    time.map(|time| u64::try_from(time.as_millis()).unwrap_or(u64::MAX))
}

async fn run(action: Action) -> Result<ExitCode, Error> {
    match action {
        Action::Cell(args) => cell::run(args).await,
        Action::Exec { name, code, lang, ssh, allow_running, wait, common } => {
            let session = common.session(&name)?;
            let code = match code.filter(|code| code != "-") {
                Some(code) => code,
                None => read_code()?,
            };
            // A resync would count as having seen a lost shell's end, and the code would then run in a new one.
            let is_there = |status: &Status| status.name == name && status.ssh == ssh && status.command.is_none();
            if ssh.is_some() && !common.list().await?.sessions.iter().any(is_there) {
                session.ask::<Value>(Method::PUT, "", json!({"ssh": ssh})).await?;
            }
            let body =
                json!({"action": lang, "code": code, "wait_ms": milliseconds(wait), "allow_running": allow_running});
            exec(&session, body, &common).await
        }
        Action::Output { name, wait, common } => {
            exec(&common.session(&name)?, json!({"action": "output", "wait_ms": milliseconds(wait)}), &common).await
        }
        Action::Reset(Named { name, common }) => {
            exec(&common.session(&name)?, json!({"action": "reset"}), &common).await
        }
        Action::Input { name, text, no_enter, signal, resize, seq, common } => {
            let session = common.session(&name)?;
            let body = match (text, signal, resize) {
                (Some(text), _, _) => json!({"data": if no_enter { text } else { text + "\r" }, "seq": seq}),
                (_, Some(signal), _) => json!({"signal": signal, "seq": seq}),
                (_, _, Some((cols, rows))) => json!({"resize": {"cols": cols, "rows": rows}, "seq": seq}),
                _ => {
                    json!({"data_base64": base64::engine::general_purpose::STANDARD.encode(read_stdin("text")?), "seq": seq})
                }
            };
            Ok(common.print(&session.input(body).await?, "", ExitCode::SUCCESS))
        }
        Action::Start { name, command, ssh, mirror, force, common } => {
            let body = json!({"command": command, "ssh": ssh, "mirror": mirror, "force": force});
            let status: Status = common.session(&name)?.ask(Method::PUT, "", body).await?;
            Ok(common.print(&status, &table(std::slice::from_ref(&status)), ExitCode::SUCCESS))
        }
        Action::Attach(Named { name, common }) => {
            attach::check_terminal()?;
            attach::attach(&common.session(&name)?).await
        }
        Action::Log { name, append: Some(text), common, .. } => {
            Ok(common.quietly(common.session(&name)?.ask(Method::POST, "/lines", json!({"text": text})).await?))
        }
        Action::Log { name, clear: true, common, .. } => {
            Ok(common.quietly(common.session(&name)?.ask(Method::DELETE, "/lines", Value::Null).await?))
        }
        Action::Log { name, offset, limit, common, .. } => log(&common.session(&name)?, offset, limit, &common).await,
        Action::List(common) => {
            let list = common.list().await?;
            Ok(common.print(&list, &table(&list.sessions), ExitCode::SUCCESS))
        }
        Action::Stop(Named { name, common }) => {
            Ok(common.quietly(common.session(&name)?.ask(Method::DELETE, "", Value::Null).await?))
        }
    }
}

async fn exec(session: &Remote, body: Value, common: &Common) -> Result<ExitCode, Error> {
    let reply: Reply = session.ask(Method::POST, "/exec", body).await?;
    let printed = common.print(&reply, &reply.output, ExitCode::SUCCESS);
    if printed != ExitCode::SUCCESS {
        return Ok(printed);
    }
    for host in &reply.refused_hosts {
        print::note(&format!("a connection was refused; the server's `--net {host}` would allow it"));
    }
    let unfinished = |note: String| {
        // A question leaves the cursor on its line.
        if !common.json && io::stdout().is_terminal() && !reply.output.is_empty() && !reply.output.ends_with('\n') {
            print::to_stderr("\n");
        }
        print::note(&note);
        exit::code(ErrorKind::Timeout)
    };
    let name = &session.name;
    Ok(match reply.state {
        ExecState::Done => ExitCode::from(reply.exit_code.unwrap_or(0) as u8),
        ExecState::Ended => ended(reply.exit_code, reply.reason.as_deref()),
        ExecState::Busy => exit::fail(
            &Error::new(ErrorKind::Overloaded, format!("session {name} is busy with another command"))
                .with_hint(format!("wait with `handler session output {name}`, or pass --allow-running")),
        ),
        ExecState::WaitingForInput => {
            unfinished(format!("the command is waiting for input; answer with `handler session input {name} TEXT`"))
        }
        _ => unfinished(format!("the command is still running; wait with `handler session output {name}`")),
    })
}

fn ended(exit_code: Option<i32>, reason: Option<&str>) -> ExitCode {
    print::note(&format!("the session has ended{}", reason.map_or_else(String::new, |reason| format!(": {reason}"))));
    exit_code.map_or(exit::code(ErrorKind::Unavailable), |code| ExitCode::from(code as u8))
}

/// Prints page after page, up to the end that the transcript had at first. As JSON, each page is a line.
async fn log(session: &Remote, mut offset: i64, limit: Option<u64>, common: &Common) -> Result<ExitCode, Error> {
    let mut left = limit.unwrap_or(u64::MAX);
    loop {
        let route = format!("/lines?offset={offset}&limit={}", left.min(100_000));
        let page: Lines = session.ask(Method::GET, &route, Value::Null).await?;
        let text: String = page.lines.iter().flat_map(|line| [line, "\n"]).collect();
        let (printed, count) = (common.print(&page, &text, ExitCode::SUCCESS), page.lines.len() as u64);
        left = left.min(page.total.saturating_sub(page.offset)).saturating_sub(count);
        if printed != ExitCode::SUCCESS || left == 0 || count == 0 {
            return Ok(printed);
        }
        offset = (page.offset + count) as i64;
    }
}

fn table(sessions: &[Status]) -> String {
    let row = |status: &Status| {
        let state = match status.exit_code {
            Some(code) => format!("{} ({code})", status.state.as_str()),
            None if status.busy => format!("{} (busy)", status.state.as_str()),
            None => status.state.as_str().to_owned(),
        };
        let place = status.ssh.as_ref().map_or_else(|| "local".to_owned(), |target| format!("ssh {target}"));
        let command = status.command.as_deref().and_then(|command| command.lines().next()).unwrap_or("(shell)");
        [status.name.clone(), state, place, if status.confined { "yes" } else { "no" }.to_owned(), command.to_owned()]
    };
    let heading = ["NAME", "STATE", "WHERE", "CONFINED", "COMMAND"].map(str::to_owned);
    let rows: Vec<_> = [heading].into_iter().chain(sessions.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 5]| {
        (0..4).map(|column| format!("{:1$}  ", row[column], width(column))).collect::<String>() + &row[4] + "\n"
    };
    rows.iter().map(line).collect()
}

/// A file from Windows is read as its author meant it. Where line ends are mixed, the carriage returns may be data.
fn read_code() -> Result<String, Error> {
    let code = handler_host::decode_text(read_stdin("code")?).map_err(|why| invalid(format!("the code is {why}")))?;
    let is_crlf = code.split_inclusive('\n').all(|line| line.ends_with("\r\n") || !line.ends_with('\n'));
    Ok(if is_crlf { code.replace("\r\n", "\n") } else { code })
}

fn read_stdin(what: &str) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    if !io::stdin().is_terminal() {
        io::stdin().read_to_end(&mut bytes).map_err(|why| invalid(format!("cannot read stdin: {why}")))?;
    }
    if bytes.is_empty() {
        return Err(invalid(format!("there is no {what}")).with_hint("give it after the session's name, or on stdin"));
    }
    Ok(bytes)
}

fn size(text: &str) -> Result<(u16, u16), String> {
    let sides = text.split_once('x').and_then(|(cols, rows)| Some((cols.parse().ok()?, rows.parse().ok()?)));
    sides.ok_or_else(|| "expected a size such as 120x40".to_owned())
}
