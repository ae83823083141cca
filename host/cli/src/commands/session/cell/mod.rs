//! `handler session cell`.

mod displays;
mod follow;
mod printer;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use handler_host::session::{CellReply, ExecState};
use handler_host::{Error, ErrorKind};
use hyper::Method;
use serde_json::{Value, json};

use self::displays::Folder;
use self::printer::Printer;
use super::remote::Remote;
use super::{Common, milliseconds, read_code};
use crate::settings::flag;
use crate::signals::{Signal, Signals};
use crate::{exit, print};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The session's name or number
    name: String,
    /// The code to run [default: read it from stdin]
    code: Option<String>,
    /// The language of the code. Node and TypeScript share their variables
    #[arg(long, default_value = "python", value_parser = ["python", "node", "typescript"])]
    lang: String,
    /// Add a PyPI or npm package to the session first, if the server allows that (repeatable)
    #[arg(long = "with", value_name = "PACKAGE")]
    packages: Vec<String>,
    /// Interrupt the cell once it has run for this long [default: the server's cap on a call's time limit]
    #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
    timeout: Option<Duration>,
    /// Save images and other rich displays to this folder, as display-1.png and so on. No file is replaced
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Stop waiting after this long, and leave the cell running. Its output is printed when the wait ends
    #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
    wait: Option<Duration>,
    /// Wait for the cell that --wait left running in this language, and print what is new
    #[arg(long, conflicts_with_all = ["code", "packages", "timeout"])]
    resume: bool,
    /// Interrupt the cell that is running in this language
    #[arg(long, conflicts_with_all = ["code", "packages", "timeout", "wait", "resume"])]
    interrupt: bool,
    #[command(flatten)]
    common: Common,
}

/// A cell's reply, and the signal that interrupted it, if one did.
type Ending = (CellReply, Option<Signal>);

pub(super) async fn run(args: Args) -> Result<ExitCode, Error> {
    let session = args.common.session(&args.name)?;
    let mut body = json!({"language": args.lang, "wait_ms": milliseconds(args.wait), "interrupt": args.interrupt});
    let has_code = !args.resume && !args.interrupt;
    if has_code {
        body["code"] = args.code.clone().filter(|code| code != "-").map_or_else(read_code, Ok)?.into();
        body["packages"] = json!(args.packages);
        body["timeout_ms"] = json!(milliseconds(args.timeout));
    }
    let mut printer = Printer::new(args.out.clone().map(Folder::create).transpose()?, args.common.json);
    let mut signals = Signals::catch()?;
    let (reply, signal) = if has_code && args.wait.is_none() {
        let ending;
        (ending, printer) = follow::follow(&session, body, printer, &mut signals).await?;
        ending
    } else {
        let ending = ask(&session, body, &mut signals).await?;
        printer.all_of(&ending.0);
        ending
    };
    if let Err(code) = printer.finish(&reply) {
        return Ok(code);
    }
    let code = conclude(&reply, &args);
    Ok(signal.map_or(code, Signal::exit_code))
}

/// One request to the route of cells, which leaves a cell running when its wait ends.
async fn ask(session: &Remote, body: Value, signals: &mut Signals) -> Result<Ending, Error> {
    let interrupt = json!({"language": body["language"], "interrupt": true});
    let signal = tokio::select! {
        reply = session.ask(Method::POST, "/cells", body) => return Ok((reply?, None)),
        signal = signals.next() => signal,
    };
    tokio::select! {
        reply = session.ask(Method::POST, "/cells", interrupt) => match reply {
            // The signal came before the cell had started.
            Err(error) if error.type_name.as_deref() == Some("NotFound") => Err(gave_up()),
            reply => Ok((reply?, Some(signal))),
        },
        _ = signals.next() => Err(gave_up()),
    }
}

fn gave_up() -> Error {
    Error::new(ErrorKind::Cancelled, "the wait for the cell was cancelled")
}

/// Says how the cell ended, and gives the exit code.
fn conclude(reply: &CellReply, args: &Args) -> ExitCode {
    reply.warnings.iter().for_each(|warning| print::warning(warning));
    if reply.truncated {
        print::warning("some output or displays were left out for their size");
    }
    for host in &reply.refused_hosts {
        print::note(&format!("a connection was refused; the server's `--net {host}` would allow it"));
    }
    let is_as_asked = |error: &&Error| args.interrupt && error.kind == ErrorKind::Cancelled && !reply.state_lost;
    let code = reply.error.as_ref().filter(|error| !is_as_asked(error)).map_or(ExitCode::SUCCESS, exit::fail);
    if reply.state_lost {
        print::warning("the state is lost: the variables, imports and functions of earlier cells are gone");
    }
    let language = if args.lang == "python" { String::new() } else { format!(" --lang {}", args.lang) };
    let advice = format!("wait with `handler session cell {}{language} --resume`, or use --interrupt", args.name);
    match reply.state {
        ExecState::Done => code,
        ExecState::Ended => exit::code(ErrorKind::Unavailable),
        ExecState::Busy => exit::fail(
            &Error::new(ErrorKind::Overloaded, format!("session {} is busy with another cell", args.name))
                .with_hint(advice),
        ),
        _ => {
            print::note(&format!("the cell is still running; {advice}"));
            exit::code(ErrorKind::Timeout)
        }
    }
}
