//! Runs a launcher once, to have its interpreter describe itself.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use handler_sandbox::{Command, End, Event, Leader, Sandbox, Spec, Tree};
use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;

use super::{Launcher, confine};
use crate::Error;
use crate::language::Program;

const PATIENCE: Duration = Duration::from_secs(20);
const MAX_OUTPUT: u64 = 16 << 20;
/// What a request to the supervisor has room for.
const MAX_ENVIRONMENT: usize = 128 << 10;
/// Variables by which a launcher chooses a version.
const LAUNCHER_VARIABLES: [&str; 9] = ["PYENV_", "NVM_", "NODENV_", "ASDF_", "MISE_", "VOLTA_", "FNM_", "HOME", "PATH"];
/// A call has none of these either.
const LEFT_OUT: [&str; 4] = ["PYTHON", "NODE_", "PWD", "LD_PRELOAD"];

pub(super) fn is_launcher_variable(name: &OsString) -> bool {
    starts_with_any(name, &LAUNCHER_VARIABLES)
}

fn starts_with_any(name: &OsString, starts: &[&str]) -> bool {
    starts.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// Gives what the launcher printed, or else why it is of no use. The outer error is this machine's own.
///
/// It runs unconfined, but under a supervisor, so that nothing of it outlives the host. It runs in `/`, so that no file
/// in the current folder can steer it.
pub(super) fn run(program: &Program, launcher: &Path, host: &Launcher) -> Result<Result<Vec<u8>, String>, Error> {
    let spec = Spec { workspace: Some("/".into()), temp_dir: host.settings.places.temp.clone(), ..Spec::default() };
    let sandbox = host.confiner.adopt(Sandbox::start(spec).map_err(confine::explain)?)?;
    let argv = [launcher.into()].into_iter().chain(program.probe_arguments.iter().map(OsString::from)).collect();
    let command = Command { argv, env: environment(host.interpreters.writable.safe_path()) };
    let failed = |why| confine::explain(handler_sandbox::Error::supervisor("run the interpreter", why));

    // Not files, to which a limit on the size of files would apply.
    let (input, their_input) = UnixStream::pair().map_err(failed)?;
    let ((output, their_output), (errors, their_errors)) = (io::pipe().map_err(failed)?, io::pipe().map_err(failed)?);
    let slots = [their_input.as_fd(), their_output.as_fd(), their_errors.as_fd()].map(Some);
    let tree = sandbox.spawn(Leader::Exec(&command), &slots).map_err(confine::explain)?;
    drop((their_input, their_output, their_errors));
    tree.limit_time(PATIENCE);

    let sources: BTreeMap<_, _> = program.files_to_compile().map(|file| (file.name, file.text)).collect();
    let sources = serde_json::to_vec(&sources).map_err(|why| failed(why.into()))?;
    let (end, [output, errors]) = converse(&tree, (input, &sources), [output, errors]).map_err(failed)?;
    Ok(match end {
        Event::Ended(End::Exited(Some(status)), _) if status.success() => Ok(output),
        Event::Ended(End::Exited(Some(status)), _) => {
            let said: String = String::from_utf8_lossy(&errors).trim().chars().take(500).collect();
            Err(if said.is_empty() { format!("it ended with {status}") } else { said })
        }
        Event::Ended(End::Timeout, _) => Err(format!("it did not answer within {} s", PATIENCE.as_secs())),
        Event::Failed(error) if error.kind == handler_sandbox::ErrorKind::Program => Err(error.message),
        Event::Failed(error) => return Err(confine::explain(error)),
        event => return Err(Error::internal(format!("the supervisor said {event:?} out of turn"))),
    })
}

fn environment(path: Option<OsString>) -> Vec<(OsString, OsString)> {
    let mut env: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| !starts_with_any(name, &LEFT_OUT)).collect();
    env.extend(path.map(|path| ("PATH".into(), path)));
    env.extend(std::env::home_dir().map(|home| ("HOME".into(), home.into())));
    let mut env = Vec::from_iter(env);
    // If there are too many, those that a launcher or a loader reads are the last to go.
    env.sort_by_key(|(name, value)| (!is_launcher_variable(name) && !starts_with_any(name, &["LD_"]), value.len()));
    let mut size = 0;
    env.retain(|(name, value)| {
        size += name.len() + value.len() + 16;
        size <= MAX_ENVIRONMENT
    });
    env
}

/// Feeds the tree and reads its two outputs, until it has ended.
fn converse(
    tree: &Tree,
    (input, mut unsent): (UnixStream, &[u8]),
    outputs: [io::PipeReader; 2],
) -> io::Result<(Event, [Vec<u8>; 2])> {
    outputs.iter().try_for_each(|output| rustix::io::ioctl_fionbio(output, true))?;
    let (mut outputs, mut texts) = (outputs.map(|output| Some(output.take(MAX_OUTPUT))), [Vec::new(), Vec::new()]);
    loop {
        let end = std::iter::from_fn(|| tree.try_event()).find(|event| !matches!(event, Event::Started));
        for (output, text) in outputs.iter_mut().zip(&mut texts) {
            output
                .take_if(|output| !output.read_to_end(text).is_err_and(|why| why.kind() == io::ErrorKind::WouldBlock));
        }
        if let Some(end) = end {
            return Ok((end, texts));
        }
        unsent = match rustix::net::send(&input, unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(count) => &unsent[count..],
            Err(rustix::io::Errno::AGAIN) => unsent,
            // It need not read its input.
            Err(_) => &[],
        };
        if unsent.is_empty() {
            let _ = input.shutdown(Shutdown::Write);
        }
        let readable = outputs.iter().flatten().map(|output| output.get_ref().as_fd()).chain([tree.as_fd()]);
        wait(readable, Some(input.as_fd()).filter(|_| !unsent.is_empty()))?;
    }
}

fn wait<'a>(readable: impl Iterator<Item = BorrowedFd<'a>>, writable: Option<BorrowedFd<'a>>) -> io::Result<()> {
    let fds = readable.map(|fd| (fd, PollFlags::IN)).chain(writable.map(|fd| (fd, PollFlags::OUT)));
    let mut fds = Vec::from_iter(fds.map(|(fd, flags)| PollFd::from_borrowed_fd(fd, flags)));
    Ok(rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, None)).map(drop)?)
}
