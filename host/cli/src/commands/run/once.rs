//! Makes one call and tells how it ended.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use handler_host::{Call, Error, ErrorKind, Host, Outcome, Request};
use tokio::io::AsyncWriteExt;

use super::Args;
use crate::signals::{Signal, Signals};
use crate::{exit, print};

/// How long a command that was told to stop waits for a reader of its last words.
pub(super) const LAST_WORDS: Duration = Duration::from_secs(1);

pub(super) async fn run(host: &Host, request: Request, args: &Args) -> Result<ExitCode, Error> {
    let mut signals = Signals::catch()?;
    let mut call = host.start(request);
    let canceller = call.canceller();
    let mut work = std::pin::pin!(async {
        if !args.json {
            relay_logs(&mut call).await;
        }
        call.outcome().await
    });
    let (outcome, signal) = tokio::select! {
        outcome = &mut work => (outcome, None),
        signal = signals.next() => {
            canceller.cancel();
            host.shutdown().await;
            match tokio::time::timeout(LAST_WORDS, work).await {
                Ok(outcome) => (outcome, Some(signal)),
                Err(_) => return Ok(signal.exit_code()),
            }
        }
    };
    host.shutdown().await;
    let (json, kept_files) = (args.json, args.out.is_some() || args.request.is_some());
    // A reader that never reads must not make the command deaf to signals.
    tokio::select! {
        code = tokio::task::spawn_blocking(move || tell(&outcome, json, kept_files, signal)) => {
            code.map_err(|why| Error::new(ErrorKind::Internal, format!("cannot print the outcome: {why}")))
        }
        signal = signals.next() => Ok(signal.exit_code()),
    }
}

/// Copies both logs to stderr. The writes are another thread's, so a slow reader cannot hold up the time limit.
async fn relay_logs(call: &mut Call) {
    let (mut stderr, terminal, mut mid_line) = (tokio::io::stderr(), std::io::stderr().is_terminal(), false);
    while let Some(chunk) = call.next_log().await {
        mid_line = !chunk.bytes.ends_with(b"\n");
        if stderr.write_all(&print::log_bytes(chunk, terminal)).await.is_err() || stderr.flush().await.is_err() {
            return;
        }
    }
    if mid_line && stderr.write_all(b"\n").await.is_ok() {
        let _ = stderr.flush().await;
    }
}

pub(super) fn refuse(outcome: &Outcome, json: bool) -> ExitCode {
    tell(outcome, json, true, None)
}

fn tell(outcome: &Outcome, json: bool, kept_files: bool, signal: Option<Signal>) -> ExitCode {
    if let Some(folder) = &outcome.kept {
        print::note(&format!("the scratch folder is kept at {}", folder.display()));
    } else if !kept_files && !outcome.files.is_empty() {
        print::warning(&dropped_files(outcome));
    }
    let printed = match &outcome.error {
        _ if json => print::json(outcome),
        None => print::json(&outcome.output),
        Some(error) => {
            print::error(error);
            Ok(())
        }
    };
    match (printed, signal, &outcome.error) {
        (Err(why), None, _) => print::lost_output(why),
        (_, Some(signal), _) => signal.exit_code(),
        (_, None, Some(error)) => exit::code(error.kind),
        (_, None, None) => ExitCode::SUCCESS,
    }
}

pub(super) fn dropped_files(outcome: &Outcome) -> String {
    const SHOWN: usize = 5;
    let mut names: Vec<_> = outcome.files.iter().take(SHOWN).map(|file| file.path.clone()).collect();
    if outcome.files.len() > SHOWN {
        names.push(format!("and {} more", outcome.files.len() - SHOWN));
    }
    format!("the files that the call made were dropped ({}); keep them with --out DIR", names.join(", "))
}
