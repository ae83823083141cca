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
    /// For stdout and stderr, the start of a character whose rest has not come.
    unfinished: [Vec<u8>; 2],
}

const STREAMS: [&str; 2] = ["stdout", "stderr"];

pub(super) async fn run(live: &Live, code: String, envs: BTreeMap<String, String>) -> Answer {
    let code = code.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let config = Config { cmd: "/bin/bash".into(), args: vec!["-l".into(), "-c".into(), code], envs, cwd: None };
    let process = live.sandbox.spawn(command_for(live, &config).await).await?;
    let execution = Execution { process, record: live.record(Language::Shell), unfinished: Default::default() };
    Ok(lines::respond(stream::unfold(Some(execution), |execution| async { Some(execution?.advance().await) })))
}

impl Execution {
    /// The next lines, and itself unless those are the last.
    async fn advance(mut self) -> (String, Option<Self>) {
        while let Some(chunk) = self.process.next_output().await {
            let stream = usize::from(chunk.stream == LogStream::Stderr);
            let bytes = &mut self.unfinished[stream];
            bytes.extend(chunk.bytes);
            let rest = bytes.split_off(bytes.len() - bytes.utf8_chunks().last().map_or(0, |it| it.invalid().len()));
            let whole = std::mem::replace(bytes, rest);
            if !whole.is_empty() {
                return (lines::output(STREAMS[stream], &String::from_utf8_lossy(&whole)), Some(self));
            }
        }
        let error = error_of(&self.process.wait().await);
        self.record.end(error.as_ref());
        let rests = STREAMS.iter().zip(&self.unfinished).filter(|(_, rest)| !rest.is_empty());
        let rests = rests.map(|(stream, rest)| lines::output(stream, &String::from_utf8_lossy(rest)));
        (rests.chain(error.map(|error| lines::failure(&error, None))).chain([lines::end()]).collect(), None)
    }
}
