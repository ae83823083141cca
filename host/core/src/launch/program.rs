//! Any program, such as a shell or a saved script, under the same policy and supervisor as a handler.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use handler_sandbox::{Closer, Command, End, Event, Leader, Network, Sandbox, Spawner, Tree, owned_async_fd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{OnceCell, watch};

use super::confine::{self, Confinement, Needs};
use super::exit::{self, next_event};
use super::gate::Gate;
use super::{Launcher, proxied, system};
use crate::settings::Settings;
use crate::{Error, ErrorKind, Limits, Policy, Protection, blocking};

/// A sandbox for a policy, in which programs can be started.
#[derive(Clone)]
pub(crate) struct ProgramSandbox {
    sandbox: Sandbox,
    policy: Policy,
    network: Network,
    settings: Arc<Settings>,
    pub(crate) protections: Vec<Protection>,
}

impl ProgramSandbox {
    /// Fails if the settings refuse execution, or the protections that the policy requires cannot be had.
    pub(crate) async fn open(launcher: &Arc<Launcher>, policy: &Policy, needs: Needs) -> Result<Self, Error> {
        launcher.settings.check_execution()?;
        launcher.settings.check_proxy(policy)?;
        policy.validate()?;
        let (starter, own_policy) = (launcher.clone(), policy.clone());
        let started = blocking(move || {
            let confinement = Confinement::new(&own_policy, starter.grant(&own_policy)?);
            Ok((starter.confiner.start_and_try(&confinement, &needs)?, confinement.network))
        });
        let (sandbox, network) = started.await.map_err(Error::without_wasi_remedy)?;
        let protections = confine::protections(sandbox.layers(), policy)?;
        Ok(Self { sandbox, policy: policy.clone(), network, settings: launcher.settings.clone(), protections })
    }

    /// The read-only folder of the support files. It has this name inside too.
    pub(crate) fn support_dir(&self) -> PathBuf {
        self.sandbox.support_dir()
    }

    /// Those of the aliases that it was asked for which its programs have.
    pub(crate) fn aliases(&self) -> &[Option<PathBuf>; 2] {
        self.sandbox.aliases()
    }

    pub(crate) fn closer(&self) -> Closer {
        self.sandbox.closer()
    }

    pub(crate) fn limits_sharing(&self) -> bool {
        self.sandbox.limits_sharing()
    }

    /// Why the proxy did not serve one of its programs since the last time.
    pub(crate) fn take_proxy_problems(&self, program: &Program) -> Vec<String> {
        proxied::problems(Some(&program.gate), &self.policy, &self.settings)
    }

    /// The environment that the policy gives, with `programs` first on its `PATH`.
    pub(crate) fn environment(&self, programs: Option<&Path>) -> BTreeMap<OsString, OsString> {
        let mut env = system::environment(self.policy.inherit_env, self.network, programs);
        env.extend(self.policy.variables().map(|(name, value)| (name.into(), value.into())));
        env
    }

    /// Starts a program, by its absolute path, in the workspace or else in its own scratch folder.
    ///
    /// `fds` become its first descriptors, with `/dev/null` for the empty ones; close your copies afterwards. The
    /// policy's limits apply but for its time limit, which `timeout` stands for. Without that, its processor time has
    /// no limit either. If the program cannot be run, that is how it ends.
    pub(crate) async fn start(
        &self,
        argv: Vec<OsString>,
        env: BTreeMap<OsString, OsString>,
        fds: &[Option<BorrowedFd<'_>>],
        timeout: Option<Duration>,
    ) -> Result<Program, Error> {
        self.start_tree(Leader::Exec(&Command { argv, env: env.into_iter().collect() }), fds, timeout).await
    }

    /// As [`Self::start`] with no time limit, and with a spawner in the same tree. With no program, the spawner leads.
    pub(crate) async fn start_with_spawner(
        &self,
        command: Option<&Command>,
        fds: &[Option<BorrowedFd<'_>>],
    ) -> Result<(Program, Spawner), Error> {
        let failed = |why| confine::explain(handler_sandbox::Error::supervisor("open a socket", why));
        let (spawner, socket) = Spawner::new().map_err(failed)?;
        let fds = [fds, &[Some(socket.as_fd())]].concat();
        Ok((self.start_tree(Leader::WithSpawner(command), &fds, None).await?, spawner))
    }

    async fn start_tree(
        &self,
        leader: Leader<'_>,
        fds: &[Option<BorrowedFd<'_>>],
        timeout: Option<Duration>,
    ) -> Result<Program, Error> {
        let gate = Arc::new(Gate::for_grants(&self.policy.grants, &self.settings));
        let tree = self.sandbox.spawn(leader, fds).map_err(confine::explain)?;
        tree.set_gate(gate.clone());
        tree.watch(exit::caps(&self.policy.limits));
        if let Some(timeout) = timeout {
            if let Some(time) = self.policy.limits.cpu_time {
                tree.limit_cpu(time);
            }
            tree.limit_time(timeout);
        }
        let events = (tree.as_fd().try_clone_to_owned())
            .and_then(|fd| owned_async_fd(fd, Interest::READABLE))
            .map_err(|why| confine::explain(handler_sandbox::Error::supervisor("watch the program", why)))?;
        if let Event::Failed(error) = next_event(&events, &tree).await {
            return Err(confine::explain(error));
        }
        Ok(Program {
            tree,
            events,
            gate,
            limits: self.policy.limits,
            exit: OnceCell::new(),
            evicted: watch::Sender::default(),
        })
    }
}

/// A running program and its descendants. Dropping it kills them all and removes their scratch space.
pub(crate) struct Program {
    tree: Tree,
    events: AsyncFd<OwnedFd>,
    gate: Arc<Gate>,
    limits: Limits,
    exit: OnceCell<Exit>,
    /// The pids of the members that were killed for their memory. The supervisor reports only so many.
    evicted: watch::Sender<Vec<u32>>,
}

/// A program's exit code (128 + a signal), or what ended it: a limit, a kill (`cancelled`), or a failure to start.
pub(crate) type Exit = Result<i32, Error>;

impl Program {
    /// The hosts that were refused since the last time, each spelled as the grant that would allow it.
    pub(crate) fn take_refused_hosts(&self) -> Vec<String> {
        self.gate.take_refused()
    }

    /// Its own working directory, `HOME` and `TMPDIR`, which last until it is dropped.
    pub(crate) fn folders(&self) -> [PathBuf; 3] {
        self.tree.folders()
    }

    /// From now on, passing the memory limit kills its largest processes, and all of it only if that is not enough.
    pub(crate) fn evict_for_memory(&self) {
        self.tree.evict_for_memory();
    }

    /// How many members are known to have been killed for their memory.
    pub(crate) fn evictions(&self) -> usize {
        self.evicted.borrow().len()
    }

    /// Whether a member that has been killed was killed for its memory. Some task must be in [`Self::wait`].
    pub(crate) async fn was_evicted(&self, pid: u32) -> bool {
        // The report was sent before the kill, so only its reading can be late.
        let mut evicted = self.evicted.subscribe();
        tokio::time::timeout(Duration::from_millis(50), evicted.wait_for(|pids| pids.contains(&pid))).await.is_ok()
    }

    /// Waits until the leader has exited and every descendant is dead. Safe in `select!`, and from several tasks.
    pub(crate) async fn wait(&self) -> Exit {
        let ended = self.exit.get_or_init(|| async {
            loop {
                match next_event(&self.events, &self.tree).await {
                    Event::Started | Event::Measured(_) | Event::Granted => {}
                    Event::Evicted(pid) => self.evicted.send_modify(|pids| pids.push(pid)),
                    Event::Ended(End::Exited(status), _) => return Ok(exit::describe_exit(status).0.unwrap_or(1)),
                    Event::Ended(End::Timeout, _) => {
                        return Err(Error::new(ErrorKind::Timeout, "the time limit passed"));
                    }
                    Event::Ended(end, _) => return Err(exit::limit_error(end, &self.limits)),
                    Event::Failed(error) => return Err(confine::explain(error)),
                }
            }
        });
        ended.await.clone()
    }

    /// Kills the whole tree at once.
    pub(crate) fn kill(&self) {
        self.tree.kill();
    }

    /// Sends TERM to the whole tree, and HUP to its leader. Kills what is left when the leader exits, or after `grace`.
    pub(crate) async fn terminate(&self, grace: Duration) -> Exit {
        self.tree.terminate();
        self.kill_after(grace).await
    }

    /// As [`Self::terminate`], for a program that is no interactive shell. Each of its processes gets the whole time.
    pub(crate) async fn dismiss(&self, grace: Duration) -> Exit {
        self.tree.dismiss();
        self.kill_after(grace).await
    }

    pub(crate) async fn kill_after(&self, grace: Duration) -> Exit {
        if grace.is_zero() || tokio::time::timeout(grace, self.wait()).await.is_err() {
            self.kill();
        }
        self.wait().await
    }
}
