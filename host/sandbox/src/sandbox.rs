//! A supervisor with one set of grants, and the trees that it starts.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Child;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use rustix::process::{Pid, PidfdFlags, Signal};
use tokio::sync::watch;

use crate::broker::{Broker, Registry};
use crate::layout::Layout;
use crate::outbox::Outbox;
use crate::protocol::{self, Event, Origin, Request, SCRATCH_FOLDERS, SUPPORT, Setup};
use crate::{Error, ErrorKind, Layers, Parent, Spec, Tree, filter, paths, socket};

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
#[derive(Clone, Copy)]
pub enum Leader<'a> {
    /// The supervisor runs this.
    Exec(&'a Command),
    /// This parent, which has loaded, forks it.
    Fork(&'a Parent),
    /// The supervisor starts a [`crate::Spawner`], whose socket is the last slot, and runs this beside it. With no
    /// program, the spawner leads.
    WithSpawner(Option<&'a Command>),
}

/// A running supervisor. It ends, killing and removing everything, when its last clone and last tree are dropped,
/// or when this process dies.
#[derive(Clone)]
pub struct Sandbox(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    supervisor: Supervisor,
    outbox: Outbox,
    pub(crate) home: PathBuf,
    pub(crate) spec: Spec,
    pub(crate) registry: Arc<Registry>,
    /// How many trees in a row were given up before the supervisor had said a word of them.
    pub(crate) missed_starts: AtomicU32,
    /// Its sender is dropped when the supervisor has cleaned up and been reaped.
    alive: watch::Receiver<()>,
}

/// The host's holds on a supervisor. Dropping them ends it.
struct Supervisor {
    keeper: OwnedFd,
    /// A pidfd.
    janitor: Option<OwnedFd>,
}

impl Supervisor {
    fn end(&self) {
        let _ = rustix::net::shutdown(&self.keeper, rustix::net::Shutdown::Both);
        // If somebody has stopped it, it would never clean up. It continues the keeper in turn.
        if let Some(janitor) = &self.janitor {
            let _ = rustix::process::pidfd_send_signal(janitor, Signal::CONT);
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.end();
    }
}

impl Sandbox {
    /// Starts a supervisor, and blocks for the few milliseconds until it is ready.
    pub fn start(mut spec: Spec) -> Result<Self, Error> {
        let root = paths::scratch_root(&spec.temp_dir).map_err(|why| {
            Error::new(ErrorKind::Scratch, format!("cannot use the temp dir {}: {why}", spec.temp_dir.display()))
        })?;
        let Layout { paths, roots, links, aliases } = Layout::of(&spec, &root)?;
        spec.aliases = aliases.clone();
        let home = root.join(paths::random_name());
        let registry = Arc::new(Registry::new(&spec, &paths, home.join(SUPPORT)));
        let support_files = std::mem::take(&mut spec.support_files).into_iter();
        let setup = Setup {
            namespaces: spec.layers.namespaces,
            private_network: spec.private_network(),
            landlock_abi: spec.layers.landlock_abi.into(),
            filter: spec.layers.confine().then(|| OsString::from_vec(filter::program(&spec))),
            home,
            support_files: support_files.map(|(name, bytes)| (name.into(), OsString::from_vec(bytes))).collect(),
            paths,
            roots,
            links,
            workspace: spec.workspace.clone(),
            max_file_size: spec.max_file_size,
            terminal: spec.terminal,
            announces_roots: spec.tells_trees_apart(),
            makes_sockets: spec.needs_socket_maker(),
            aliases: (aliases.into_iter().zip(SCRATCH_FOLDERS))
                .filter_map(|(path, folder)| Some((path?, folder.into())))
                .collect(),
        };
        let broker = spec.needs_broker().then(|| registry.clone());
        let (supervisor, alive) =
            launch(&setup, broker).map_err(|why| Error::supervisor("start the supervisor", why))?;
        let failure = match socket::receive(supervisor.keeper.as_fd(), true).map(|(event, _)| event) {
            Ok(Event::Ready) => {
                return Ok(Self(Arc::new(Shared {
                    supervisor,
                    outbox: Outbox::default(),
                    home: setup.home,
                    spec,
                    registry,
                    missed_starts: AtomicU32::new(0),
                    alive,
                })));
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

    /// Whether its trees lack `/dev/shm`, or may be refused Unix sockets.
    pub fn limits_sharing(&self) -> bool {
        let spec = &self.0.spec;
        spec.layers.landlock_alone() || (spec.layers.confine() && !spec.allows_unix_sockets())
    }

    /// The read-only folder that holds the spec's support files. It has this name inside too.
    pub fn support_dir(&self) -> PathBuf {
        self.0.home.join(SUPPORT)
    }

    /// Those of the spec's aliases that its trees have. They need namespaces, and a path that is not within a grant.
    pub fn aliases(&self) -> &[Option<PathBuf>; 2] {
        &self.0.spec.aliases
    }

    /// Asks for a tree whose leader has `slots` as its first descriptors, with `/dev/null` for the empty ones.
    ///
    /// It does not wait: a failure to start arrives as the tree's first event.
    pub fn spawn(&self, leader: Leader, slots: &[Option<BorrowedFd>]) -> Result<Tree, Error> {
        match leader {
            Leader::Exec(command) => self.request_tree(Origin::Program { command: command.into() }, &[], slots),
            Leader::WithSpawner(command) => {
                self.request_tree(Origin::Spawner { command: command.map(Into::into) }, &[], slots)
            }
            Leader::Fork(parent) => {
                // Made here, as a socket that the watcher made would count as use of the tree's network.
                let reports = socket::pair().map_err(|why| Error::supervisor("open a socket", why))?;
                self.request_tree(Origin::Fork, &[parent.requests(), reports.0.as_fd(), reports.1.as_fd()], slots)
            }
        }
    }

    pub(crate) fn request_tree(
        &self,
        origin: Origin,
        for_origin: &[BorrowedFd],
        slots: &[Option<BorrowedFd>],
    ) -> Result<Tree, Error> {
        let failed = |why| Error::supervisor("reach the supervisor", why);
        let (ours, theirs) = socket::pair().map_err(failed)?;
        let tree = Tree::new(self.clone(), paths::random_name(), ours).map_err(failed)?;
        let request = Request { name: tree.name().into(), origin, slots: slots.iter().map(Option::is_some).collect() };
        let mut fds = vec![theirs.as_fd(), tree.timer()];
        fds.extend(for_origin.iter().chain(slots.iter().flatten()));
        match self.0.outbox.send(self.0.supervisor.keeper.as_fd(), protocol::encode(&request), &fds) {
            Ok(()) => Ok(tree),
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::new(ErrorKind::Exhausted, "the supervisor has fallen too far behind to start a process"))
            }
            Err(why) => Err(failed(why)),
        }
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

    /// Whether the supervisor still runs and answers, and still has its folder: some systems clear the temp dir.
    pub fn is_intact(&self) -> bool {
        self.0.alive.has_changed().is_ok()
            && self.0.missed_starts.load(Ordering::Relaxed) < 2
            && self.support_dir().exists()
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
            sandbox.supervisor.end();
        }
        async move { while self.alive.changed().await.is_ok() {} }
    }
}

/// Spawns the supervisor, and a thread that serves its broker and then reaps it.
fn launch(setup: &Setup, registry: Option<Arc<Registry>>) -> io::Result<(Supervisor, watch::Receiver<()>)> {
    let (ours, theirs) = socket::pair()?;
    let (broker, trees_end) = registry.map(Broker::new).transpose()?.unzip();
    // Not a memory file, to which a limit on the size of files would apply.
    let (mut setup_writer, setup_reader) = UnixStream::pair()?;
    let fds: Vec<_> = [setup_reader.as_fd()].into_iter().chain(trees_end.as_ref().map(AsFd::as_fd)).collect();
    socket::send(ours.as_fd(), b"setup", &fds, true)?;
    drop(setup_reader);

    let mut command = crate::embedded::supervisor_command()?;
    command.stdin(theirs);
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
    let child = command.spawn()?;
    let janitor = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).ok();
    let _ = started.send(child);
    // With this copy of its socket closed, the write fails if the supervisor has ended. Its first event then says why.
    drop(command);
    let _ = setup_writer.write_all(&protocol::encode(setup));
    let _ = setup_writer.shutdown(Shutdown::Write);
    Ok((Supervisor { keeper: ours, janitor }, alive))
}
