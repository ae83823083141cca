//! A command in a sandbox, with pipes or a terminal.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};

use handler_sandbox::Child;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::{Inside, Sandbox, Variables, check_variables};
use crate::launch::exit::describe_exit;
use crate::output::logs::whole_characters;
use crate::session::Signal;
use crate::session::calls::Size;
use crate::session::port::Port;
use crate::{Error, LogChunk, LogStream, lock};

/// Linux takes no longer argument.
const MAX_COMMAND: usize = 128 << 10;

/// A program to run in a [`Sandbox`].
#[derive(Debug, Clone)]
#[must_use]
pub struct Command {
    argv: Vec<String>,
    env: BTreeMap<String, String>,
    folder: Option<String>,
    stdin: bool,
    terminal: Option<(u16, u16)>,
}

impl Command {
    /// A name without a slash is looked up on the sandbox's `PATH`.
    pub fn new(program: impl Into<String>) -> Self {
        Self { argv: vec![program.into()], env: BTreeMap::new(), folder: None, stdin: false, terminal: None }
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl Into<String>) -> Self {
        self.argv.push(argument.into());
        self
    }

    /// Sets a variable, on top of the sandbox's.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets its working directory. The default is the sandbox's home.
    pub fn folder(mut self, folder: impl Into<String>) -> Self {
        self.folder = Some(folder.into());
        self
    }

    /// Sets whether its stdin stays open for [`Process::write`]. By default it is empty.
    pub fn stdin(mut self, open: bool) -> Self {
        self.stdin = open;
        self
    }

    /// Runs it on a terminal of this size, each side from 1 to 1,000. All of its output then counts as stdout.
    pub fn terminal(mut self, cols: u16, rows: u16) -> Self {
        self.terminal = Some((cols, rows));
        self
    }

    /// As a shell would take it.
    fn quoted(&self) -> String {
        let is_plain =
            |word: &str| !word.is_empty() && word.chars().all(|it| it.is_ascii_alphanumeric() || "/._-".contains(it));
        let quote =
            |word: &String| if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', r"'\''")) };
        Vec::from_iter(self.argv.iter().map(quote)).join(" ")
    }
}

/// How a process ended.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessExit {
    /// Its exit code, or 128 plus the number of the signal that killed it.
    pub code: i32,
    /// That signal.
    pub signal: Option<i32>,
    /// Why the host killed it, if that was for the memory limit.
    pub error: Option<Error>,
}

/// A running command. Dropping it kills the command, and the process group that it leads.
pub struct Process {
    inside: Arc<Inside>,
    child: Arc<Child>,
    input: Mutex<Option<Arc<Port>>>,
    /// Keeps the bytes of one write together.
    writing: tokio::sync::Mutex<()>,
    output: tokio::sync::Mutex<mpsc::Receiver<LogChunk>>,
}

impl Sandbox {
    /// Starts a command, which is recorded in the sessions' audit log. It takes no slot, and has no time limit.
    ///
    /// The error has the type `NotFound` if the program or its folder does not exist.
    pub async fn spawn(&self, command: Command) -> Result<Process, Error> {
        let inside = &self.inside;
        let config = inside.admit()?;
        check_variables(&command.env)?;
        if command.argv.iter().any(|word| word.contains('\0')) {
            return Err(Error::invalid_request("the command holds a NUL character"));
        }
        let length: usize = command.argv.iter().chain(command.env.values()).map(String::len).sum();
        if length >= MAX_COMMAND {
            return Err(Error::invalid_request("a command and its variables must be shorter than 128 KiB")
                .with_hint("write it to a file, and run that"));
        }
        let size = command.terminal.map(|(cols, rows)| Size::new(cols, rows)).transpose()?;
        let (folder, room) =
            (inside.resolve(command.folder.as_deref().unwrap_or_default())?, inside.room_for_process()?);
        inside.try_base().await;
        let mut own = command.clone();
        own.argv.iter_mut().for_each(|word| *word = inside.masker.mask(word));
        if let Some(log) = &config.audit
            && let Err(error) = log.command(&inside.name, None, "shell", &own.quoted()).await
        {
            tracing::warn!(sandbox = inside.name, cause = error.message, "a command is not on record");
        }
        let failed =
            |why| Error::unavailable(format!("cannot open the command's input and output: {why}")).caused_by(&why);
        let Ports { input, outputs, theirs } = Ports::open(size).map_err(failed)?;
        let mut env = Variables::from_iter(size.map(|_| ("TERM".into(), "xterm-256color".into())));
        env.extend(command.env.into_iter().map(|(name, value)| (name.into(), value.into())));
        let (argv, evictions) = (command.argv.into_iter().map(Into::into).collect(), inside.program.evictions());
        let child = inside.spawn((argv, env), &folder, size.is_some(), &theirs.each_ref().map(AsFd::as_fd)).await?;
        let (child, (chunks, output)) = (Arc::new(child), mpsc::channel(4));
        let (room, count) = (Arc::new(room), outputs.len());
        for (index, (port, stream)) in outputs.into_iter().zip([LogStream::Stdout, LogStream::Stderr]).enumerate() {
            let evictions = (index + 1 == count).then_some(evictions);
            tokio::spawn(pump(inside.clone(), child.clone(), (port, stream, evictions), chunks.clone(), room.clone()));
        }
        let input = Mutex::new((command.stdin || size.is_some()).then_some(input));
        Ok(Process { inside: inside.clone(), child, input, writing: Default::default(), output: output.into() })
    }
}

struct Ports {
    input: Arc<Port>,
    outputs: Vec<Arc<Port>>,
    theirs: [OwnedFd; 3],
}

impl Ports {
    fn open(terminal: Option<Size>) -> io::Result<Self> {
        if let Some(size) = terminal {
            let (master, slave) = Port::terminal(size)?;
            let master = Arc::new(master);
            return Ok(Self {
                input: master.clone(),
                outputs: vec![master],
                theirs: [slave.try_clone()?, slave.try_clone()?, slave],
            });
        }
        let ((input, stdin), (output, stdout), (errors, stderr)) = (Port::writer()?, Port::reader()?, Port::reader()?);
        Ok(Self { input: input.into(), outputs: vec![output.into(), errors.into()], theirs: [stdin, stdout, stderr] })
    }
}

/// Passes on output until the command exits. What it left running may go on writing, and that is dropped.
///
/// The stream for errors has the count of `evictions` before the command, and tells of any since. If the command
/// fails, it also tells of base packages that are missing.
async fn pump(
    inside: Arc<Inside>,
    child: Arc<Child>,
    (port, stream, evictions): (Arc<Port>, LogStream, Option<usize>),
    chunks: mpsc::Sender<LogChunk>,
    _room: Arc<OwnedSemaphorePermit>,
) {
    let (mut masker, mut output) = (inside.masker.clone(), Vec::with_capacity(32 << 10));
    let pass_on = async move |bytes: Vec<u8>| bytes.is_empty() || chunks.send(LogChunk { stream, bytes }).await.is_ok();
    // Some readers decode each chunk by itself, so a character waits for its rest.
    let mut unfinished = Vec::new();
    loop {
        let is_open = tokio::select! {
            biased;
            _ = child.wait() => false,
            is_open = port.read(&mut output) => is_open,
        };
        let mut whole = [unfinished, masker.push(&output)].concat();
        unfinished = whole.split_off(whole_characters(&whole));
        output.clear();
        if !pass_on(whole).await || !is_open {
            break;
        }
    }
    pass_on([unfinished, masker.push(&port.drain()), masker.finish()].concat()).await;
    if let Some(before) = evictions {
        let has_failed = child.wait().await.is_some_and(|status| !status.success());
        let missing = if has_failed { inside.missing_base() } else { Vec::new() };
        for notice in inside.eviction_since(before).into_iter().chain(missing) {
            pass_on(format!("handler: {notice}\n").into()).await;
        }
    }
    drop(pass_on);
    let discard = async {
        // Until then, closing a terminal would hang up on it.
        child.wait().await;
        while port.read(&mut output).await {
            output.clear();
            // Nobody wants it, so it must not keep the host busy.
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
    };
    inside.ended.run_until_cancelled(discard).await;
}

impl Process {
    /// Its pid, as the sandbox sees it.
    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    /// More of its output, with secrets masked, or nothing at the end. Only a stream's last chunk ends within a character.
    ///
    /// It is safe in `select!`. A command whose output is not read waits.
    pub async fn next_output(&self) -> Option<LogChunk> {
        self.output.lock().await.recv().await
    }

    /// Waits for its exit. Fails if the sandbox ends first.
    pub async fn wait(&self) -> Result<ProcessExit, Error> {
        self.inside.wait_for(&self.child).await.map(|(exit, _)| exit)
    }

    /// Writes to its stdin or its terminal, and waits until all of it is taken.
    pub async fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        self.inside.admit()?;
        let closed = || Error::invalid_request("the command's stdin is not open");
        let _writing = self.writing.lock().await;
        let input = lock(&self.input).clone().ok_or_else(closed)?;
        tokio::select! {
            biased;
            is_taken = input.write(bytes) => is_taken.then_some(()).ok_or_else(closed),
            _ = self.child.wait() => Err(closed()),
        }
    }

    /// Ends its stdin. A terminal has no end: write Ctrl-D to that.
    pub fn close_stdin(&self) {
        lock(&self.input).take_if(|input| !rustix::termios::isatty(&**input));
    }

    /// Signals it and the process group that it leads, unless it has exited.
    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal.1);
    }

    /// Sets the size of its terminal.
    pub fn resize(&self, cols: u16, rows: u16) -> Result<(), Error> {
        let size = Size::new(cols, rows)?;
        let resized = lock(&self.input).as_ref().and_then(|input| input.resize(size).ok());
        resized.ok_or_else(|| Error::invalid_request("the command has no terminal"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

impl Inside {
    /// Gives the exit in words too.
    pub(in crate::session) async fn wait_for(&self, child: &Child) -> Result<(ProcessExit, String), Error> {
        let status: ExitStatus = match child.wait().await {
            Some(status) => status,
            None => return Err(self.lost().await),
        };
        let ((code, words), signal) = (describe_exit(Some(status)), status.signal());
        let was_evicted = signal == Some(Signal::KILL.1.as_raw()) && self.program.was_evicted(child.pid()).await;
        Ok((ProcessExit { code: code.unwrap_or(1), signal, error: was_evicted.then(|| self.memory_error()) }, words))
    }

    /// A pipeline or a shell line may hide that one of its processes was killed.
    pub(in crate::session) fn eviction_since(&self, count: usize) -> Option<String> {
        let notice = || format!("a process was killed, because {}.", self.memory_error().message);
        (self.program.evictions() > count).then(notice)
    }

    pub(in crate::session) fn memory_error(&self) -> Error {
        let limit = crate::error::size(self.policy.limits.memory);
        let message = format!("the sandbox used more than its {limit} of memory, in which the files in /tmp count");
        Error::new(crate::ErrorKind::MemoryLimit, message)
            .with_hint("hold less at once, or have the operator raise the limit")
    }
}
