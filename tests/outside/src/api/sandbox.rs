//! A sandbox with no shell: its processes and its files.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use handler_host::session::{
    Cell, Command, Context, FileChange, FileChangeKind, FileEntry, FileKind, FileReader, FileWatch, Process,
    ProcessExit, RunningCell, Sandbox, SandboxOptions, Sessions, Signal,
};
use handler_host::{Error, Language, LogChunk, Policy, Protection};

traits! {
    FileKind: [Debug + Copy + Eq];
    FileEntry: [Debug + Clone + Eq];
    FileChangeKind: [Debug + Copy + Eq];
    FileChange: [Debug + Clone + Eq];
    FileReader: [];
    FileWatch: [];
    SandboxOptions: [Debug + Clone + Default];
    Sandbox: [Debug + Clone];
    Command: [Debug + Clone];
    ProcessExit: [Debug + Clone + Eq];
    Process: [];
}

variants! {
    FileKind { File, Folder, Other }
    FileChangeKind { Created, Written, Removed, Renamed, Attributes }
}

fields! {
    FileEntry {
        path: PathBuf,
        kind: FileKind,
        link: Option<PathBuf>,
        size: u64,
        mode: u32,
        user: u32,
        group: u32,
        modified: SystemTime,
    }
    FileChange {
        name: PathBuf,
        kind: FileChangeKind,
    }
    ProcessExit {
        code: i32,
        signal: Option<i32>,
        error: Option<Error>,
    }
}

functions! {
    FileReader::entry(reader: &FileReader) -> &FileEntry;

    SandboxOptions::policy(options: SandboxOptions, policy: Policy) -> SandboxOptions;
    SandboxOptions::env(options: SandboxOptions, name: impl Into<String>, value: impl Into<String>) -> SandboxOptions;
    SandboxOptions::lifetime(options: SandboxOptions, lifetime: Duration) -> SandboxOptions;

    Sandbox::id(sandbox: &Sandbox) -> &str;
    Sandbox::policy(sandbox: &Sandbox) -> &Policy;
    Sandbox::protections(sandbox: &Sandbox) -> &[Protection];
    Sandbox::home(sandbox: &Sandbox) -> &Path;
    Sandbox::set_lifetime(sandbox: &Sandbox, lifetime: Duration) -> ();
    Sandbox::ending(sandbox: &Sandbox) -> Option<&str>;
    Sandbox::default_context(sandbox: &Sandbox, language: Language) -> Result<Context, Error>;
    Sandbox::contexts(sandbox: &Sandbox) -> Vec<Context>;

    Command::new(program: impl Into<String>) -> Command;
    Command::arg(command: Command, argument: impl Into<String>) -> Command;
    Command::env(command: Command, name: impl Into<String>, value: impl Into<String>) -> Command;
    Command::folder(command: Command, folder: impl Into<String>) -> Command;
    Command::stdin(command: Command, open: bool) -> Command;
    Command::terminal(command: Command, cols: u16, rows: u16) -> Command;

    Process::pid(process: &Process) -> u32;
    Process::close_stdin(process: &Process) -> ();
    Process::signal(process: &Process, signal: Signal) -> ();
    Process::resize(process: &Process, cols: u16, rows: u16) -> Result<(), Error>;
}

async_functions! {
    Sessions::sandbox(sessions: &Sessions, options: SandboxOptions) -> Result<Sandbox, Error>;

    FileReader::next(reader: &mut FileReader) -> Result<Option<Vec<u8>>, Error>;

    FileWatch::next(watch: &mut FileWatch) -> Result<Option<FileChange>, Error>;

    Sandbox::read_file(sandbox: &Sandbox, path: &str) -> Result<FileReader, Error>;
    Sandbox::write_file(sandbox: &Sandbox, path: &str, contents: &[u8]) -> Result<PathBuf, Error>;
    Sandbox::stat(sandbox: &Sandbox, path: &str) -> Result<FileEntry, Error>;
    Sandbox::list(sandbox: &Sandbox, path: &str, depth: u32) -> Result<Vec<FileEntry>, Error>;
    Sandbox::make_folder(sandbox: &Sandbox, path: &str) -> Result<(), Error>;
    Sandbox::rename(sandbox: &Sandbox, from: &str, to: &str) -> Result<(), Error>;
    Sandbox::remove(sandbox: &Sandbox, path: &str) -> Result<(), Error>;
    Sandbox::watch(sandbox: &Sandbox, path: &str, recursive: bool) -> Result<FileWatch, Error>;
    Sandbox::ended(sandbox: &Sandbox) -> ();
    Sandbox::kill(sandbox: &Sandbox) -> ();
    Sandbox::start_cell(sandbox: &Sandbox, cell: Cell) -> Result<RunningCell, Error>;
    Sandbox::new_context(sandbox: &Sandbox, language: Language, folder: Option<&str>) -> Result<Context, Error>;
    Sandbox::spawn(sandbox: &Sandbox, command: Command) -> Result<Process, Error>;

    Process::next_output(process: &Process) -> Option<LogChunk>;
    Process::wait(process: &Process) -> Result<ProcessExit, Error>;
    Process::write(process: &Process, bytes: &[u8]) -> Result<(), Error>;
}
