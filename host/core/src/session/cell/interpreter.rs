//! The process that runs one context's cells. `docs/wrapper-protocol.md` describes its messages, which are untrusted.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use handler_sandbox::Child;
use rustix::process::Signal;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use super::progress::Progress;
use super::{CellEvent, Display};
use crate::output::logs::Log;
use crate::output::mask::Masker;
use crate::session::port::Port;
use crate::session::sandbox::{Inside, Variables};
use crate::{Error, Json, Language, lock};

/// The most that one message, and all the displays of one cell, may take.
const MAX_MESSAGE: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Message {
    Started(u64),
    Display(Display),
    Call {
        id: u64,
        name: String,
        input: Json,
    },
    Done(Box<Done>),
    /// Ours, for anything else.
    #[serde(skip)]
    Malformed(String),
}

#[derive(Deserialize)]
pub(super) struct Done {
    pub(super) value: Option<Json>,
    pub(super) result: Option<Display>,
    pub(super) error: Option<Failure>,
    #[serde(default)]
    pub(super) interrupted: bool,
    #[serde(default)]
    pub(super) warnings: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Failure {
    #[serde(rename = "type")]
    pub(super) type_name: String,
    pub(super) message: String,
    pub(super) line: Option<u32>,
    pub(super) traceback: Option<String>,
}

/// Dropping it kills the process.
pub(super) struct Interpreter {
    pub(super) child: Arc<Child>,
    pub(super) output: Arc<Mutex<Output>>,
    /// All but displays, and only while a cell runs. They end when the process does.
    pub(super) messages: mpsc::Receiver<Message>,
    pub(super) lines: mpsc::Sender<String>,
    pub(super) limit: u64,
    /// How many cells it has had.
    pub(super) count: u64,
}

/// Bounds and masks what the process writes and shows.
pub(super) struct Output {
    masker: Masker,
    logs: [Log; 2],
    /// The running cell's. Between cells, one of its own that the next cell takes over.
    target: Arc<Progress>,
    is_in_cell: bool,
    /// What is left of `max_displays`, in bytes.
    display_room: usize,
    max_displays: usize,
    truncated: bool,
    /// The end of stderr, in which a dying interpreter says why.
    pub(super) last_words: Vec<u8>,
}

impl Output {
    fn write(&mut self, stream: usize, bytes: &[u8]) {
        if stream == 1 {
            self.last_words.extend(bytes);
            self.last_words.drain(..self.last_words.len().saturating_sub(8192));
        }
        let text = self.logs[stream].push(bytes);
        self.publish(stream, &text);
    }

    fn publish(&self, stream: usize, text: &[u8]) {
        if !text.is_empty() {
            self.target.push([CellEvent::Stdout, CellEvent::Stderr][stream](String::from_utf8_lossy(text).into()));
        }
    }

    fn show(&mut self, display: Display) {
        match self.display_room.checked_sub(display.size()) {
            Some(room) => {
                self.display_room = room;
                self.target.push(CellEvent::Display(display.masked(&self.masker)));
            }
            None => self.truncated = true,
        }
    }

    fn flush(&mut self) {
        for stream in 0..2 {
            let (text, truncated) = self.logs[stream].take_rest();
            self.truncated |= truncated;
            self.publish(stream, &text);
        }
        self.display_room = self.max_displays;
    }

    /// A cell also gets what was written since the one before it.
    pub(super) fn begin(&mut self, cell: &Arc<Progress>) {
        self.flush();
        for event in std::mem::replace(&mut self.target, cell.clone()).take_events() {
            cell.push(event);
        }
        self.is_in_cell = true;
    }

    /// Says whether anything was left out.
    pub(super) fn end(&mut self) -> bool {
        self.flush();
        (self.target, self.is_in_cell) = (Arc::default(), false);
        std::mem::take(&mut self.truncated)
    }
}

impl Interpreter {
    pub(super) async fn start(inside: &Arc<Inside>, language: Language, folder: &Path) -> Result<Self, Error> {
        let (found, invocation) = (inside.interpreter(language)?.clone(), &language.require_interpreter()?.cells);
        let (room, files) = (inside.room_for_process()?, format!("{language}-cells"));
        inside.provide_base(language).await?;
        let mut argv = vec![found.program.clone().into()];
        argv.extend(invocation.flags.concat().into_iter().map(Into::into));
        argv.push(inside.sandbox.support_dir().join(&files).join(invocation.file).into());
        inside
            .add_files(move |support| write_once(&support.join(files), found.wrapper.iter().chain(&found.cell_files)))
            .await?;

        let open = || {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            io::Result::Ok((Port::writer()?.1, Port::reader()?, Port::reader()?, UnixStream::from_std(ours)?, theirs))
        };
        let failed = |why| Error::unavailable(format!("cannot open the interpreter's pipes: {why}")).caused_by(&why);
        let (stdin, (stdout, their_stdout), (stderr, their_stderr), socket, their_socket) = open().map_err(failed)?;
        let fds = [stdin.as_fd(), their_stdout.as_fd(), their_stderr.as_fd(), their_socket.as_fd()];
        let child = Arc::new(inside.spawn((argv, Variables::new()), folder, false, &fds).await?);

        let (limit, max_text) =
            (inside.policy.limits.max_output.clamp(64 << 10, MAX_MESSAGE), inside.settings.get().max_text);
        let output = Arc::new(Mutex::new(Output {
            masker: inside.masker.clone(),
            logs: [(); 2].map(|()| Log::new(inside.masker.clone(), max_text)),
            target: Arc::default(),
            is_in_cell: false,
            display_room: limit as usize,
            max_displays: limit as usize,
            truncated: false,
            last_words: Vec::new(),
        }));
        let ((reader, writer), (sender, messages), (lines, unsent)) =
            (socket.into_split(), mpsc::channel(1), mpsc::channel(1));
        let listener =
            Listener { ports: [stdout, stderr], output: output.clone(), messages: sender, lines: lines.clone() };
        let own_child = child.clone();
        tokio::spawn(async move {
            let _room = room;
            tokio::select! {
                () = listener.listen(BufReader::new(reader), &own_child, limit) => {}
                () = send(writer, unsent) => {}
            }
        });
        Ok(Self { child, output, messages, lines, limit, count: 0 })
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        self.child.signal(Signal::KILL);
    }
}

fn write_once<'a>(folder: &Path, mut files: impl Iterator<Item = &'a (String, Vec<u8>)>) -> io::Result<()> {
    if folder.exists() {
        return Ok(());
    }
    std::fs::create_dir(folder)?;
    let written = files.try_for_each(|(name, bytes)| std::fs::write(folder.join(name), bytes));
    written.inspect_err(|_| drop(std::fs::remove_dir_all(folder)))
}

/// A failure to write means that the process is ending, which the listener tells.
async fn send(mut writer: OwnedWriteHalf, mut lines: mpsc::Receiver<String>) {
    while let Some(line) = lines.recv().await {
        let _ = writer.write_all((line + "\n").as_bytes()).await;
    }
}

pub(super) fn reply_line(id: u64, result: Result<Json, String>) -> String {
    match result {
        Ok(output) => format!(r#"{{"reply":{{"id":{id},"output":{output}}}}}"#),
        Err(message) => serde_json::json!({"reply": {"id": id, "error": message}}).to_string(),
    }
}

struct Listener {
    ports: [Port; 2],
    output: Arc<Mutex<Output>>,
    messages: mpsc::Sender<Message>,
    lines: mpsc::Sender<String>,
}

impl Listener {
    /// Reads between cells too, or a background thread that prints would be stuck. Returns when the process has ended.
    async fn listen(self, mut socket: BufReader<OwnedReadHalf>, child: &Child, limit: u64) {
        let [mut stdout, mut stderr] = [(); 2].map(|()| Vec::with_capacity(16 << 10));
        // Output goes on while a message waits for the cell to take it.
        let (mut is_open, mut line, mut waiting) = ([true; 3], Vec::new(), None);
        loop {
            let was_in_cell = lock(&self.output).is_in_cell;
            let mut rest = (&mut socket).take((limit + 2).saturating_sub(line.len() as u64));
            tokio::select! {
                more = self.ports[0].read(&mut stdout), if is_open[0] => is_open[0] = more,
                more = self.ports[1].read(&mut stderr), if is_open[1] => is_open[1] = more,
                _ = rest.read_until(b'\n', &mut line), if is_open[2] && waiting.is_none() => {
                    let message = parse(std::mem::take(&mut line), limit);
                    is_open[2] = !matches!(message, None | Some(Message::Malformed(_)));
                    waiting = message.and_then(|message| self.take(message));
                    if !is_open[2] && waiting.is_none() {
                        // It can run no further cell, and may not know that.
                        kill_soon(child).await;
                    }
                }
                room = self.messages.reserve(), if waiting.is_some() => {
                    if let (Some(message), Ok(room)) = (waiting.take(), room) {
                        room.send(message);
                    }
                }
                _ = child.wait() => return self.drain(),
            }
            let is_idle = {
                let mut output = lock(&self.output);
                for (stream, bytes) in [&mut stdout, &mut stderr].into_iter().enumerate() {
                    output.write(stream, bytes);
                    bytes.clear();
                }
                !output.is_in_cell
            };
            if is_idle && !was_in_cell {
                // Work that holds no slot must not keep the host busy.
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
        }
    }

    fn drain(&self) {
        for (stream, port) in self.ports.iter().enumerate() {
            let bytes = port.drain();
            lock(&self.output).write(stream, &bytes);
        }
    }

    /// Gives the message back if it is for the running cell.
    fn take(&self, message: Message) -> Option<Message> {
        // What it printed before the message comes before it.
        self.drain();
        let mut output = lock(&self.output);
        match message {
            Message::Display(display) => output.show(display),
            message if output.is_in_cell => return Some(message),
            Message::Call { id, .. } => {
                let refusal = Err("no cell is running, so no function can be called".into());
                let _ = self.lines.try_send(reply_line(id, refusal));
            }
            _ => {}
        }
        None
    }
}

/// Gives nothing at the end of the stream.
fn parse(line: Vec<u8>, limit: u64) -> Option<Message> {
    match line.last() {
        Some(b'\n') => Some(serde_json::from_slice(&line).unwrap_or_else(|why| Message::Malformed(why.to_string()))),
        _ => (line.len() as u64 > limit).then(|| Message::Malformed(format!("it is longer than {limit} bytes"))),
    }
}

/// Gives a process that is exiting by itself the time to do so, since its own status says more.
async fn kill_soon(child: &Child) {
    if tokio::time::timeout(std::time::Duration::from_millis(500), child.wait()).await.is_err() {
        child.signal(Signal::KILL);
    }
}
