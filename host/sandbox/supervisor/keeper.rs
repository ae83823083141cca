//! The process that owns what a sandbox's trees share, and forks a watcher for each of them.

use std::fs;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use crate::cell::Cell;
use crate::landlock::Rules;
use crate::launch::{self, Role};
use crate::networks::Networks;
use crate::protocol::{self, Command, Event, Request, Setup, Stage};
use crate::sys::{self, Prctl};
use crate::{Failure, Step, mounts, watcher};

/// Larger than any message that the socket's buffer lets through.
const MAX_REQUEST: usize = 1 << 18;
/// What a parent needs to move its children into their namespaces, and nothing more.
pub(crate) const PARENT_CAPABILITIES: [usize; 2] = [sys::CAP_SYS_ADMIN, sys::CAP_SYS_CHROOT];

pub(crate) struct Keeper<'a> {
    pub(crate) setup: &'a Setup,
    /// The sandbox's home, which the trees' own mounts cover.
    pub(crate) home: OwnedFd,
    pub(crate) rules: Option<Rules>,
    pub(crate) networks: Option<Networks>,
    pub(crate) broker: Option<OwnedFd>,
    /// Where watchers ask for a forked leader.
    pub(crate) parent: Option<OwnedFd>,
}

pub(crate) fn run(setup: &Setup, owner: (u32, u32), host: OwnedFd, broker: Option<OwnedFd>) -> ! {
    let mut keeper = Keeper::prepare(setup, owner, broker).unwrap_or_else(|failure| failure.report(host.as_fd()));
    let _ = sys::send(host.as_fd(), &protocol::encode(&Event::Ready), &[]);
    while let Some((message, fds)) = sys::receive(host.as_fd(), MAX_REQUEST) {
        let mut fds = fds.into_iter();
        match (protocol::decode(&message), fds.next(), fds.next()) {
            (Some(Request::StartParent { command }), Some(log), None) => keeper.start_parent(&command, log),
            (Some(Request::Spawn { name, command, slots }), Some(socket), Some(timer)) => match keeper.fork_watcher() {
                Ok(Some(_)) => {}
                Ok(None) => {
                    drop(host);
                    let slots = slots.iter().map(|given| given.then(|| fds.next()).flatten()).collect();
                    watcher::run(&keeper, &name, command, slots, socket, timer)
                }
                Err(Failure { stage, message }) => {
                    let _ = sys::send(socket.as_fd(), &protocol::encode(&Event::Failed { stage, message }), &[]);
                }
            },
            _ => break,
        }
    }
    sys::exit(0)
}

impl<'a> Keeper<'a> {
    fn prepare(setup: &'a Setup, (user, group): (u32, u32), broker: Option<OwnedFd>) -> Result<Self, Failure> {
        sys::ignore_signal(sys::SIGCHLD, true);
        let home = if setup.namespaces {
            // The one user and group keep their numbers.
            fs::write("/proc/self/setgroups", "deny")
                .and_then(|()| fs::write("/proc/self/gid_map", format!("{group} {group} 1")))
                .and_then(|()| fs::write("/proc/self/uid_map", format!("{user} {user} 1")))
                .step(Stage::Namespaces, "map the user into a user namespace")?;
            sys::unshare(sys::NEW_MOUNTS).step(Stage::Namespaces, "create a mount namespace")?;
            let inheritable = PARENT_CAPABILITIES.iter().map(|capability| 1 << capability).sum();
            sys::set_capabilities(None, inheritable).step(Stage::Namespaces, "set capabilities")?;
            mounts::build_root(setup)?
        } else {
            sys::open(None, &setup.home, sys::O_PATH).step(Stage::Scratch, "open the scratch folder")?
        };
        if setup.filter.is_some() {
            // Only a privileged process may do this. For the others, `no_new_privs` has the same effect.
            let _ = (0..64).try_for_each(|capability| sys::prctl(Prctl::DropBoundingCapability, capability, 0));
            // Keeps confined code of the same user out of the supervisor's memory and descriptors.
            sys::prctl(Prctl::Dumpable, 0, 0).step(Stage::Confine, "protect the supervisor")?;
        }
        let rules = (setup.landlock_abi > 0).then(|| Rules::open(setup)).transpose()?;
        let networks =
            setup.private_network.then(Networks::new).transpose().step(Stage::Supervisor, "open a socket")?;
        Ok(Self { setup, home, rules, networks, broker, parent: None })
    }

    /// The namespaces that a parent and each tree get anew, besides those for pids and the network.
    fn own_namespaces(&self) -> usize {
        if self.setup.namespaces { sys::NEW_MOUNTS | sys::NEW_IPC } else { 0 }
    }

    fn fork_watcher(&self) -> Result<Option<u32>, Failure> {
        if self.setup.namespaces {
            sys::fork(self.own_namespaces() | sys::NEW_PIDS).step(Stage::Namespaces, "create the call's namespaces")
        } else {
            sys::fork(0).step(Stage::Supervisor, "fork")
        }
    }

    /// The parent shares the keeper's pid namespace, as it can only fork into ones beneath its own.
    fn start_parent(&mut self, command: &Command, log: OwnedFd) {
        let complain = |log: OwnedFd, message: &str| drop(writeln!(fs::File::from(log), "{message}"));
        let started = sys::socket_pair(0).and_then(|pair| Ok((pair, sys::fork(self.own_namespaces())?)));
        match started {
            Err(why) => complain(log, &format!("cannot start the warm parent: {why}")),
            Ok(((ours, _), Some(_))) => self.parent = Some(ours),
            Ok(((_, theirs), None)) => {
                let Ok(log) = sys::duplicate_above(log.as_fd(), 4) else { sys::exit(125) };
                let failure = match Cell::make(self, Path::new("parent"), Role::Parent) {
                    Ok(cell) => {
                        let slots = vec![None, None, log.try_clone().ok(), Some(theirs)];
                        launch::exec(self, &cell, Role::Parent, command, slots)
                    }
                    Err(failure) => failure,
                };
                complain(log, &failure.message);
                sys::exit(125)
            }
        }
    }
}
