//! The privileged step: confines this process and runs a program in it.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::cell::Cell;
use super::keeper::{Keeper, PARENT_CAPABILITIES};
use super::protocol::{Command, Stage};
use super::sys::{self, Prctl};
use super::{Failure, Step, landlock, spawner};

/// What a tree's first process is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A program that the watcher runs.
    Program,
    /// A program that forks the leaders of other trees.
    Parent,
    /// A process that a parent forks.
    Forked,
}

/// What a confined process turns into.
pub(crate) struct Launch {
    /// With none, it becomes the spawner.
    pub(crate) command: Option<Command>,
    /// Whether the last slot is the socket of a spawner.
    pub(crate) has_spawner: bool,
}

/// Fills empty slots with the sandbox's own `/dev/null`: the host's could have its mode changed through a descriptor.
pub(crate) fn fill_slots(given: &[bool], mut fds: impl Iterator<Item = OwnedFd>) -> io::Result<Vec<OwnedFd>> {
    let fill = |given: &bool| match given {
        // The kernel drops the descriptors of a message that pass the limit on open files.
        true => fds.next().ok_or(io::Error::from_raw_os_error(sys::EMFILE)),
        false => sys::open(None, "/dev/null", sys::O_RDWR),
    };
    given.iter().map(fill).collect()
}

/// Returns only if a step fails, and then only descriptors above the slots are still usable.
pub(crate) fn exec(keeper: &Keeper, cell: &Cell, role: Role, launch: &Launch, slots: Vec<OwnedFd>) -> Failure {
    let Err(failure) = try_exec(keeper, cell, role, launch, slots);
    failure
}

fn try_exec(
    keeper: &Keeper,
    cell: &Cell,
    role: Role,
    launch: &Launch,
    slots: Vec<OwnedFd>,
) -> Result<Infallible, Failure> {
    let setup = keeper.setup;
    let fds = slots.iter().map(|fd| sys::duplicate_above(fd.as_fd(), slots.len())).collect::<io::Result<Vec<_>>>();
    let mut fds = fds.step(Stage::Supervisor, "prepare the program's descriptors")?;
    let spawner = fds.pop_if(|_| launch.has_spawner);
    let terminal = fds.iter().find(|fd| setup.terminal && fd.is_terminal());

    // Its own session takes it off the host's terminal and gives it a group that holds nobody else.
    sys::new_session().step(Stage::Supervisor, "start a session")?;
    if let Some(terminal) = terminal {
        sys::take_terminal(terminal.as_fd()).step(Stage::Supervisor, "take the terminal")?;
    }
    let [work, ..] = &cell.folders;
    std::env::set_current_dir(work).step(Stage::Grant, format_args!("enter {}", work.display()))?;
    if let Some(size) = setup.max_file_size {
        sys::set_limit(sys::RLIMIT_FSIZE, size).step(Stage::Supervisor, "limit the size of files")?;
    }
    if let Some(filter) = &setup.filter {
        // No program may gain privileges from here on, which also lets an ordinary user do the steps below.
        sys::prctl(Prctl::NoNewPrivileges, 1, 0).step(Stage::Confine, "set no_new_privs")?;
        if let Some(ruleset) = &cell.ruleset {
            if let Some(terminal) = terminal {
                ruleset.allow(terminal.as_fd(), landlock::DEVICE).step(Stage::Confine, "grant the terminal")?;
            }
            // Runtimes read their own entry to learn their memory use.
            let own_entry = format!("/proc/{}", std::process::id());
            ruleset.allow_folder(own_entry, landlock::READ).step(Stage::Confine, "grant /proc/self")?;
            sys::landlock_enforce(ruleset.as_fd()).step(Stage::Confine, "enforce Landlock")?;
        }
        let kept: &[usize] = if role == Role::Parent && setup.namespaces { &PARENT_CAPABILITIES } else { &[] };
        let bits = kept.iter().map(|capability| 1 << capability).sum();
        sys::set_capabilities(Some(bits), bits)
            .and_then(|()| {
                kept.iter().try_for_each(|cap| sys::prctl(Prctl::AmbientCapability, sys::AMBIENT_RAISE, *cap))
            })
            .step(Stage::Confine, "drop capabilities")?;
        // A spawner runs no program, so `hidepid` would hide it from the watcher. Under namespaces nothing is hidden,
        // and it must stay closed: no broker there keeps the tree from changing the mode of its `/proc/PID/exe`.
        if spawner.is_some() && !setup.namespaces {
            sys::prctl(Prctl::Dumpable, 1, 0).step(Stage::Confine, "show the spawner")?;
        }
        let listener = sys::install_filter(filter.as_bytes(), keeper.broker.is_some());
        // The listener goes to the host, and closes here before the program could answer its own requests.
        if let (Some(listener), Some(broker)) =
            (listener.step(Stage::Confine, "install the seccomp filter")?, &keeper.broker)
        {
            sys::send(broker.as_fd(), b"listener", &[listener.as_fd()]).step(Stage::Confine, "reach the broker")?;
        }
    }
    sys::ignore_signal(sys::SIGCHLD, false);
    let command = match (&launch.command, spawner) {
        (None, Some(socket)) => spawner::run(socket),
        (None, None) => return Err(io::ErrorKind::InvalidInput.into()).step(Stage::Supervisor, "start a spawner"),
        (Some(command), socket) => {
            socket.map_or(Ok(()), spawner::start_beside).step(Stage::Supervisor, "start a spawner")?;
            command
        }
    };
    let [_, home, tmp] = &cell.folders;
    let program = command.argv.first().map_or(OsStr::new(""), |program| program);
    let failed = c_strings(command, [("HOME", home), ("TMPDIR", tmp)]).and_then(|(argv, env)| {
        sys::block_signals(false)?;
        Err(sys::exec(&argv, &env, &fds))
    });
    failed.step(Stage::Program, format_args!("run {}", program.display()))
}

/// The command's arguments and environment, with the variables of `folders` unless it sets them.
pub(crate) fn c_strings<const N: usize>(
    command: &Command,
    folders: [(&str, &PathBuf); N],
) -> io::Result<(Vec<CString>, Vec<CString>)> {
    let argv = command.argv.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<_, _>>()?;
    let own = folders.map(|(name, folder)| (OsStr::new(name), folder.as_os_str()));
    let own = own.into_iter().filter(|(name, _)| !command.env.iter().any(|(given, _)| given == name));
    let variables = command.env.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str())).chain(own);
    let env = variables.map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
    Ok((argv, env.collect::<Result<_, _>>()?))
}
