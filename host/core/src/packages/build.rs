//! Runs packages' own build and install scripts for an installer, each time in a new sandbox.
//!
//! The installer has the registry's credentials, so it only downloads. A build gets none of its variables, reads only
//! the folders that it is handed, and writes only to its scratch folder. What it leaves there is copied out once all of
//! it is dead.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::fs;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use cap_std::fs::{Dir, MetadataExt};
use rustix::fs::OFlags;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use super::install::{Install, REASON_LINES, no_pipe, until};
use crate::error::size;
use crate::launch::toolchains::{self, Toolchains};
use crate::launch::{Needs, Program, ProgramSandbox};
use crate::output::files;
use crate::{Error, Hint, Limits, Policy, Remedy, SandboxMode, blocking};

const SCRATCH: u64 = 4 << 30;
/// What a file or folder counts as at least, so that the limit also bounds their number.
const ENTRY_BYTES: u64 = 4096;
/// How much of the end of a build's output is kept.
const MAX_LOG: usize = 8 << 10;
/// The folder, in a build's scratch folder, that holds what it made.
const OUT: &str = "out";

/// What an installer asks for, as one line of JSON.
#[derive(Deserialize)]
struct Order {
    /// What is built, in words.
    what: String,
    /// The argument of the language's builder.
    task: serde_json::Value,
    read: Vec<PathBuf>,
    /// A new folder for what it made.
    out: PathBuf,
}

/// Answers each of the installer's requests with an empty line, until the installer ends or a build fails.
pub(super) async fn serve(install: &Install, requests: UnixStream, stop: &CancellationToken) -> Result<(), Error> {
    let stream = requests.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(requests));
    let (reader, mut writer) = stream.map_err(no_pipe)?.into_split();
    let mut lines = BufReader::new(reader).lines();
    while let Ok(Some(line)) = until(stop, lines.next_line()).await? {
        let order = serde_json::from_str(&line).ok().filter(|_| install.order.wanted.build);
        build(install, order.ok_or_else(|| Error::internal("the installer's request is not valid"))?, stop).await?;
        let _ = writer.write_all(b"\n").await;
    }
    Ok(())
}

async fn build(install: &Install, order: Order, stop: &CancellationToken) -> Result<(), Error> {
    install.report(&format!("building {}", order.what), false);
    let (log, reader) = pipe::pipe().map_err(no_pipe)?;
    let (sandbox, program) = start(install, &order, log).await?;
    let Ok((exit, said)) = until(stop, async { tokio::join!(program.wait(), last_lines(reader)) }).await else {
        program.kill();
        let _ = program.wait().await;
        return Err(Error::cancelled());
    };
    let failure = |why: &str| install.failure(&format!("the build of {} failed: {why}", order.what));
    match exit.map_err(|error| if error.retryable { error } else { failure(&error.message) })? {
        0 => {}
        code => {
            let hints = sandbox.take_proxy_problems(&program).into_iter().map(|problem| Hint::new(problem, []));
            let error = hints.fold(failure(&format!("it exited with code {code}\n{said}")), Error::explain);
            return Err(error.explain(hint(install, &program)));
        }
    }
    let [work, ..] = program.folders();
    let (made, out) = (work.join(OUT), order.out.clone());
    let copied = blocking(move || Ok(copy_out(&made, &out))).await?;
    copied.map_err(|why| failure(&format!("cannot take what it made: {why}")).caused_by(&why))
}

fn hint(install: &Install, program: &Program) -> Hint {
    let hosts = Remedy::Set { key: "build_net", to: "the hosts that it needs" };
    let compiler = Remedy::on_machine("install the compilers and libraries that it needs");
    match &program.take_refused_hosts()[..] {
        [] if install.packages.launcher.settings.build_net.is_empty() => {
            Hint::new("a build has this machine's tools, and no network", [compiler, hosts])
        }
        [] => Hint::new("a build has only this machine's tools", [compiler]),
        refused => Hint::new(format!("the build was refused {}", refused.join(", ")), [hosts]),
    }
}

async fn start(install: &Install, order: &Order, log: pipe::Sender) -> Result<(ProgramSandbox, Program), Error> {
    let (launcher, builder) = (&install.packages.launcher, install.order.rules.builder);
    let settings = launcher.settings.clone();
    let interpreter = launcher.interpreter(install.order.wanted.language).await?;
    // Confined calls use the same set, so trusting the handlers is no reason to trust a build.
    let sandbox = Some(settings.policy.sandbox).filter(|mode| *mode != SandboxMode::Off).unwrap_or_default();
    let mut policy =
        Policy { sandbox, limits: Limits { scratch: SCRATCH, ..Limits::for_builds() }, ..Policy::default() };
    policy.grants.net.clone_from(&settings.build_net);
    let tools = blocking(move || {
        let writable = settings.policy.grants.write.iter().chain(&settings.policy.workspace);
        let writable = writable.filter_map(|path| path.canonicalize().ok()).collect();
        Ok(Toolchains::find(settings.private_paths(), writable).without_settings())
    });
    let tools = tools.await?;

    let programs = interpreter.program.parent();
    let headers =
        interpreter.readable.iter().filter(|path| path.ends_with("lib")).map(|it| it.with_file_name("include"));
    let readable = tools.read.iter().chain(&interpreter.readable).chain(&order.read).cloned().chain(headers).collect();
    let needs = Needs { readable, support_files: vec![(builder.name.into(), builder.text.into())], ..Needs::default() };
    let sandbox = ProgramSandbox::open(launcher, &policy, needs).await?;

    let mut env: BTreeMap<OsString, OsString> = sandbox.environment(programs);
    let system = Vec::from_iter(env.get(&OsString::from("PATH")).into_iter().flat_map(std::env::split_paths));
    // The system's programs come before a version manager's, which may need a home folder.
    let path = std::env::join_paths(system.into_iter().chain(toolchains::path_folders()));
    env.extend(tools.env.into_iter().chain(path.map(|path| ("PATH".into(), path))));
    env.extend(interpreter.env.iter().map(|(name, value)| (name.into(), value.into())));
    let script = sandbox.support_dir().join(builder.name);
    let argv = vec![interpreter.program.clone().into(), script.into(), order.task.to_string().into()];
    let log = log.into_blocking_fd().map_err(no_pipe)?;
    let program = sandbox.start(argv, env, &[None, Some(log.as_fd()), Some(log.as_fd())], None).await?;
    Ok((sandbox, program))
}

async fn last_lines(mut log: pipe::Receiver) -> String {
    let (mut kept, mut piece) = (VecDeque::<u8>::new(), vec![0; MAX_LOG]);
    while let Ok(length @ 1..) = log.read(&mut piece).await {
        kept.extend(&piece[..length]);
        kept.drain(..kept.len().saturating_sub(MAX_LOG));
    }
    let text = String::from_utf8_lossy(kept.make_contiguous());
    let lines = Vec::from_iter(text.lines().map(str::trim_end).filter(|line| !line.is_empty()));
    lines[lines.len().saturating_sub(REASON_LINES)..].join("\n")
}

/// Copies folders and regular files. A link to a file within `made` becomes a copy, and anything else is left behind.
fn copy_out(made: &Path, out: &Path) -> io::Result<()> {
    let root = Dir::from(handler_sandbox::open_without_links(made, OFlags::DIRECTORY)?);
    let (mut folders, mut total) = (vec![PathBuf::from(".")], 0);
    fs::create_dir(out)?;
    while let Some(folder) = folders.pop() {
        for entry in root.read_dir(&folder)? {
            let entry = entry?;
            let (name, kind) = (folder.join(entry.file_name()), entry.file_type()?);
            let file = if kind.is_file() { Some(files::open(&root, &name)?) } else { files::open(&root, &name).ok() };
            let metadata = file.as_ref().map(|file| file.metadata()).transpose()?;
            total += metadata.as_ref().map_or(0, |it| it.len()).max(ENTRY_BYTES);
            if total > SCRATCH {
                return Err(io::Error::other(format!("it is larger than {}", size(SCRATCH))));
            }
            if let Some((file, metadata)) = file.zip(metadata) {
                let mode = 0o644 | metadata.mode() & 0o111;
                let mut copy = fs::OpenOptions::new().write(true).create_new(true).mode(mode).open(out.join(&name))?;
                io::copy(&mut file.into_std().take(metadata.len()), &mut copy)?;
            } else if kind.is_dir() {
                fs::create_dir(out.join(&name))?;
                folders.push(name);
            }
        }
    }
    Ok(())
}
