//! A cell in Bash. It is a command with a shell of its own, and a client that hangs up kills it.

use std::collections::BTreeMap;

use futures_util::stream;
use handler_host::session::Process;
use handler_host::{Language, LogStream};

use super::commands::command_for;
use super::registry::Live;
use super::running::{Config, error_of};
use super::{Answer, code_lines as lines};
use crate::calls::Record;

struct Execution {
    process: Process,
    record: Record,
}

pub(super) async fn run(live: &Live, code: String, envs: BTreeMap<String, String>) -> Answer {
    let code = code.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let config = Config { cmd: "/bin/bash".into(), args: vec!["-l".into(), "-c".into(), code], envs, cwd: None };
    let process = live.sandbox.spawn(command_for(live, &config).await).await?;
    let execution = Execution { process, record: live.record(Language::Shell) };
    Ok(lines::respond(stream::unfold(Some(execution), |execution| async { Some(execution?.advance().await) })))
}

impl Execution {
    /// The next lines, and itself unless those are the last.
    async fn advance(self) -> (String, Option<Self>) {
        if let Some(chunk) = self.process.next_output().await {
            let stream = if chunk.stream == LogStream::Stderr { "stderr" } else { "stdout" };
            return (lines::output(stream, &chunk.text()), Some(self));
        }
        let error = error_of(&self.process.wait().await);
        self.record.end(error.as_ref());
        (error.map(|error| lines::failure(&error, None)).unwrap_or_default() + &lines::end(), None)
    }
}
