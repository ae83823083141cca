//! A member of a tree that starts further members for the host: programs, and tasks that work on files.
//!
//! It is as confined as the rest of its tree, and holds nothing but its socket.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::keeper::MAX_REQUEST;
use super::protocol::{self, Command};
use super::tasks::{Ask, News, Task};
use super::{files, launch, sys};

/// Starts a spawner that is no child of this process. Once this returns, it has closed what it inherited.
pub(crate) fn start_beside(host: OwnedFd) -> io::Result<()> {
    if sys::fork(0)?.is_none() {
        let forked = sys::close_all_but(host.as_fd()).and_then(|()| sys::fork(0));
        match forked {
            Ok(None) if sys::new_session().is_ok() => serve(host),
            Ok(_) => sys::exit(0),
            Err(why) => sys::exit(errno(&why)),
        }
    }
    match sys::reap(true)?.map_or(0, |child| child.status >> 8) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno as i32)),
    }
}

/// Turns this process into a spawner.
pub(crate) fn run(host: OwnedFd) -> ! {
    if sys::close_all_but(host.as_fd()).is_err() {
        sys::exit(125);
    }
    serve(host)
}

fn serve(host: OwnedFd) -> ! {
    let Ok(child_signals) = sys::child_signals().map(File::from) else { sys::exit(125) };
    let tell = |news: News| drop(sys::send(host.as_fd(), &protocol::encode(&news), &[]));
    // By id. None has been reaped, so each pid is still its own.
    let mut children = HashMap::new();
    loop {
        let [asked, ended] = sys::poll([Some(host.as_fd()), Some(child_signals.as_fd())], None);
        if ended {
            let _ = (&child_signals).read(&mut [0; 128]);
            while let Ok(Some(child)) = sys::reap(false) {
                for (id, _) in children.extract_if(|_, pid| *pid == child.pid) {
                    tell(News::Exited { id, status: child.status });
                }
            }
        }
        if !asked {
            continue;
        }
        let Some((message, fds)) = sys::receive(host.as_fd(), MAX_REQUEST) else { sys::exit(0) };
        match protocol::decode(&message) {
            Some(Ask::Start { id, task }) => match start(task, fds) {
                Ok(pid) => {
                    children.insert(id, pid);
                    tell(News::Started { id, pid: pid.into() });
                }
                Err(why) => tell(News::Failed { id, errno: errno(&why) as u64 }),
            },
            Some(Ask::Signal { id, signal }) => {
                if let Some(pid) = children.get(&id) {
                    let _ = sys::signal_group(*pid, signal as usize);
                }
            }
            None => sys::exit(125),
        }
    }
}

fn errno(why: &io::Error) -> i32 {
    why.raw_os_error().unwrap_or(sys::EINVAL)
}

/// Returns once the child leads a session of its own and, if it is a program, has become that.
fn start(task: Task, fds: Vec<OwnedFd>) -> io::Result<u32> {
    let (mut failures, report) = io::pipe()?;
    if let Some(pid) = sys::fork(0)? {
        drop(report);
        let mut errno = [0];
        return if failures.read(&mut errno)? == 0 {
            Ok(pid)
        } else {
            Err(io::Error::from_raw_os_error(errno[0].into()))
        };
    }
    // The program's descriptors may take this one's number.
    let Ok(mut report) = sys::duplicate_above(report.as_fd(), fds.len()).map(File::from) else { sys::exit(125) };
    let why = match (sys::new_session(), task, fds.first()) {
        (Err(why), ..) => why,
        (_, _, None) => io::Error::from_raw_os_error(sys::EMFILE),
        (_, Task::Program { command, folder, terminal }, _) => exec(command, &folder, terminal, &fds),
        (_, task, Some(fd)) => {
            let done = fd.try_clone().and_then(|fd| {
                sys::close_all_but(fd.as_fd())?;
                files::perform(task, fd.into())
            });
            sys::exit(done.map_or_else(|why| errno(&why), |()| 0))
        }
    };
    let _ = report.write(&[errno(&why) as u8]);
    sys::exit(127)
}

fn exec(mut command: Command, folder: &Path, terminal: bool, fds: &[OwnedFd]) -> io::Error {
    let mut attempt = || {
        std::env::set_current_dir(folder)?;
        if terminal {
            sys::take_terminal(fds[0].as_fd())?;
        }
        let program = locate(&command).ok_or(io::Error::from_raw_os_error(sys::ENOENT))?;
        command.argv[0] = program.into();
        let (argv, env) = launch::c_strings(&command, [])?;
        let fds = fds.iter().map(|fd| sys::duplicate_above(fd.as_fd(), fds.len())).collect::<io::Result<Vec<_>>>()?;
        sys::block_signals(false)?;
        Ok(sys::exec(&argv, &env, &fds))
    };
    attempt().unwrap_or_else(|why| why)
}

/// A name without a slash is looked up on the command's own `PATH`.
fn locate(command: &Command) -> Option<PathBuf> {
    let name: &OsString = command.argv.first()?;
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let (_, path) = command.env.iter().find(|(name, _)| name == "PATH")?;
    let runs = |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    std::env::split_paths(path).map(|folder| folder.join(name)).find(runs)
}
