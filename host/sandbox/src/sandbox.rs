//! A supervisor with one set of grants, and the trees that it starts.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{Arc, OnceLock, Weak};

use rustix::fs::{MemfdFlags, SealFlags};
use tokio::sync::watch;

use crate::broker::{Broker, Registry};
use crate::layout::Layout;
use crate::protocol::{self, Access, Event, Request, SUPPORT, Setup};
use crate::{Error, ErrorKind, Layers, Spec, Tree, filter, paths, plan, socket};

const SUPERVISOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/supervisor"));

/// A program to run. `HOME` and `TMPDIR` lead into its scratch space unless `env` sets them.
#[derive(Debug, Clone, Default)]
pub struct Command {
    /// The program's absolute path, then its arguments.
    pub argv: Vec<OsString>,
    /// Its whole environment.
    pub env: Vec<(OsString, OsString)>,
}

impl From<&Command> for protocol::Command {
    fn from(command: &Command) -> Self {
        Self { argv: command.argv.clone(), env: command.env.clone() }
    }
}

/// Where a tree's first process comes from.
#[derive(Debug, Clone, Copy)]
pub enum Leader<'a> {
    /// The supervisor runs this.
    Exec(&'a Command),
    /// The sandbox's parent forks it.
    Fork,
}

/// A running supervisor. It ends, killing and removing everything, when its last clone and last tree are dropped,
/// or when this process dies.
#[derive(Clone)]
pub struct Sandbox(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    keeper: OwnedFd,
    pub(crate) home: PathBuf,
    spec: Spec,
    pub(crate) registry: Arc<Registry>,
    parent_log: OnceLock<File>,
    /// Its sender is dropped when the supervisor has cleaned up and been reaped.
    alive: watch::Receiver<()>,
}

impl Sandbox {
    /// Starts a supervisor, and blocks for the few milliseconds until it is ready.
    pub fn start(mut spec: Spec) -> Result<Self, Error> {
        let root = paths::scratch_root(&spec.temp_dir).map_err(|why| {
            Error::new(ErrorKind::Scratch, format!("cannot use the temp dir {}: {why}", spec.temp_dir.display()))
        })?;
        let Layout { paths, links } = Layout::of(&spec, &root)?;
        let writable = paths.iter().filter(|(_, access)| *access == Access::Write).map(|(path, _)| path.clone());
        let registry = Arc::new(Registry::new(writable.collect(), spec.private_network()));
        let support_files = std::mem::take(&mut spec.support_files).into_iter();
        let setup = Setup {
            namespaces: spec.layers.namespaces,
            private_network: spec.private_network(),
            landlock_abi: spec.layers.landlock_abi.into(),
            filter: spec.layers.confine().then(|| OsString::from_vec(filter::program(&spec))),
            home: root.join(paths::random_name()),
            support_files: support_files.map(|(name, bytes)| (name.into(), OsString::from_vec(bytes))).collect(),
            paths,
            links,
            workspace: spec.workspace.clone(),
            max_file_size: spec.max_file_size,
            terminal: spec.terminal,
        };
        let broker = spec.needs_broker().then(|| registry.clone());
        let (keeper, alive) = launch(&setup, broker).map_err(|why| Error::supervisor("start the supervisor", why))?;
        let failure = match socket::receive(keeper.as_fd(), true).map(|(event, _)| event) {
            Ok(Event::Ready) => {
                let parent_log = OnceLock::new();
                return Ok(Self(Arc::new(Shared { keeper, home: setup.home, spec, registry, parent_log, alive })));
            }
            Ok(Event::Failed { stage, message }) => Error::at(stage, message),
            Ok(event) => Error::supervisor("start the supervisor", io::Error::other(format!("it said {event:?}"))),
            Err(why) => Error::supervisor("start the supervisor", why),
        };
        // The caller may exit on this error, and nothing should be left then.
        while alive.has_changed().is_ok() {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
        Err(failure)
    }

    /// The layers in force.
    pub fn layers(&self) -> Layers {
        self.0.spec.layers
    }

    /// The read-only folder that holds the spec's support files. It has this name inside too.
    pub fn support_dir(&self) -> PathBuf {
        self.0.home.join(SUPPORT)
    }

    /// The plan that a parent follows for leaders with this many descriptors, as JSON.
    pub fn fork_plan(&self, slots: usize) -> String {
        plan::for_forks(&self.0.spec, slots).to_string()
    }

    /// Starts the confined process that forks leaders. It gets requests on descriptor 3.
    ///
    /// A request is the tree's name, working directory, `HOME` and `TMPDIR`, joined by NULs, with the descriptors
    /// that the plan uses. On the first of those, the leader sends `started PID HOLDER_PID` (0 for no holder) and
    /// waits for an answer, or sends `failed WHY`. Its parent sends `unforked ERRNO`, or later
    /// `ended STATUS CPU_NS PEAK_BYTES`.
    pub fn start_parent(&self, command: &Command) -> Result<(), Error> {
        let start = || {
            let log = File::from(rustix::fs::memfd_create("parent-log", MemfdFlags::CLOEXEC)?);
            let log = self.0.parent_log.get_or_init(|| log);
            self.ask(&Request::StartParent { command: command.into() }, &[log.as_fd()])
        };
        start().map_err(|why| Error::supervisor("start the warm parent", why))
    }

    /// The end of what the parent has written to its standard error.
    pub fn parent_log(&self) -> String {
        let mut tail = [0; 4096];
        let read = |log: &File| log.read_at(&mut tail, log.metadata()?.len().saturating_sub(4096));
        let length = self.0.parent_log.get().map(read).and_then(Result::ok).unwrap_or(0);
        String::from_utf8_lossy(&tail[..length]).trim().to_owned()
    }

    /// Asks for a tree whose leader has `slots` as its first descriptors, with `/dev/null` for the empty ones.
    ///
    /// It does not wait: a failure to start arrives as the tree's first event.
    pub fn spawn(&self, leader: Leader, slots: &[Option<BorrowedFd>]) -> Result<Tree, Error> {
        let failed = |why| Error::supervisor("reach the supervisor", why);
        let (ours, theirs) = socket::pair().map_err(failed)?;
        let tree = Tree::new(self.clone(), paths::random_name(), ours).map_err(failed)?;
        let command = if let Leader::Exec(command) = leader { Some(command.into()) } else { None };
        let request =
            Request::Spawn { name: tree.name().into(), command, slots: slots.iter().map(Option::is_some).collect() };
        let fds: Vec<_> = [theirs.as_fd(), tree.timer()].into_iter().chain(slots.iter().flatten().copied()).collect();
        self.ask(&request, &fds).map_err(failed)?;
        Ok(tree)
    }

    /// Takes a tree through every step of its confinement, with no program to run at the end. It blocks briefly.
    pub fn try_out(&self) -> Result<(), Error> {
        let nothing = Command { argv: vec![self.support_dir().into()], env: Vec::new() };
        let tree = self.spawn(Leader::Exec(&nothing), &[])?;
        let failed = |why| Error::supervisor("try the sandbox", why);
        loop {
            match socket::receive(tree.as_fd(), true).map(|(event, _)| event) {
                Ok(Event::Ready) => {}
                Ok(Event::Failed { stage: protocol::Stage::Program, .. }) => return Ok(()),
                Ok(Event::Failed { stage, message }) => return Err(Error::at(stage, message)),
                Ok(event) => return Err(failed(io::Error::other(format!("it said {event:?}")))),
                Err(why) => return Err(failed(why)),
            }
        }
    }

    fn ask(&self, request: &Request, fds: &[BorrowedFd]) -> io::Result<()> {
        socket::send(self.0.keeper.as_fd(), &protocol::encode(request), fds)
    }

    /// Whether the supervisor still runs, and still has its folder: some systems clear old files from the temp dir.
    pub fn is_intact(&self) -> bool {
        self.0.alive.has_changed().is_ok() && self.support_dir().exists()
    }

    /// A way to end the sandbox and wait for that, which does not keep it alive.
    pub fn closer(&self) -> Closer {
        Closer { sandbox: Arc::downgrade(&self.0), alive: self.0.alive.clone() }
    }
}

/// Ends a sandbox.
pub struct Closer {
    sandbox: Weak<Shared>,
    alive: watch::Receiver<()>,
}

impl Closer {
    /// Whether no process or folder of the sandbox is left.
    pub fn is_gone(&self) -> bool {
        self.alive.has_changed().is_err()
    }

    /// Ends the sandbox now, whatever clones and trees there are. The future resolves when nothing of it is left.
    pub fn close(mut self) -> impl Future<Output = ()> {
        if let Some(sandbox) = self.sandbox.upgrade() {
            let _ = rustix::net::shutdown(&sandbox.keeper, rustix::net::Shutdown::Both);
        }
        async move { while self.alive.changed().await.is_ok() {} }
    }
}

/// Spawns the supervisor, and a thread that serves its broker and then reaps it.
fn launch(setup: &Setup, registry: Option<Arc<Registry>>) -> io::Result<(OwnedFd, watch::Receiver<()>)> {
    let (ours, theirs) = socket::pair()?;
    let (broker, trees_end) = registry.map(Broker::new).transpose()?.unzip();
    let mut file = File::from(rustix::fs::memfd_create("setup", MemfdFlags::CLOEXEC)?);
    file.write_all(&protocol::encode(setup))?;
    file.rewind()?;
    let fds: Vec<_> = [file.as_fd()].into_iter().chain(trees_end.as_ref().map(AsFd::as_fd)).collect();
    socket::send(ours.as_fd(), b"setup", &fds)?;

    // With no `pre_exec`, this is `posix_spawn`, whose cost does not grow with this process's memory.
    let mut command = std::process::Command::new(supervisor()?);
    command.arg0("handler-supervisor").env_clear().stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
    let (started, child) = std::sync::mpsc::sync_channel::<Child>(1);
    let (running, alive) = watch::channel(());
    std::thread::Builder::new().name("handler-sandbox".into()).spawn(move || {
        let Ok(mut child) = child.recv() else { return };
        if let Some(broker) = broker {
            broker.serve();
        }
        let _ = child.wait();
        drop(running);
    })?;
    let _ = started.send(command.spawn()?);
    Ok((ours, alive))
}

/// A path to the embedded supervisor, in a sealed memory file that lasts as long as this process.
fn supervisor() -> io::Result<PathBuf> {
    static FILE: OnceLock<OwnedFd> = OnceLock::new();
    let file = match FILE.get() {
        Some(file) => file,
        None => {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            // Linux before 6.3 does not know the flag, and needs none.
            let create = |flags| rustix::fs::memfd_create("handler-supervisor", flags);
            let mut file = File::from(create(flags | MemfdFlags::EXEC).or_else(|_| create(flags))?);
            file.write_all(SUPERVISOR)?;
            rustix::fs::fcntl_add_seals(
                &file,
                SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
            )?;
            FILE.get_or_init(|| file.into())
        }
    };
    Ok(Path::new("/proc/self/fd").join(file.as_raw_fd().to_string()))
}
