//! What one tree has to itself: scratch space, mounts and Landlock rulesets.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use super::keeper::Keeper;
use super::landlock::{self, Rules, Ruleset};
use super::launch::Role;
use super::mounts::{self, OwnMounts};
use super::protocol::{LateGrant, SCRATCH_FOLDERS, SUPPORT, Stage};
use super::roots::Root;
use super::{Failure, Step};

pub(crate) struct Cell {
    pub(crate) name: PathBuf,
    pub(crate) scratch: OwnedFd,
    /// The working directory, `HOME` and `TMPDIR`.
    pub(crate) folders: [PathBuf; 3],
    /// The roots of the file systems whose contents count as the tree's memory.
    pub(crate) in_memory: Vec<OwnedFd>,
    pub(crate) has_own_network: bool,
    /// Leads to the keeper's `hosts_network`.
    pub(crate) hosts_network: Option<String>,
    pub(crate) has_terminal: bool,
    roots: Vec<Root>,
    pub(crate) ruleset: Option<Ruleset>,
    /// Where `ruleset` allows whole roots, this one has only what the tree's call is granted beneath them.
    pub(crate) late_ruleset: Option<Ruleset>,
}

impl Cell {
    /// Call it in the tree's own mount namespace, if the sandbox has any.
    pub(crate) fn make(keeper: &Keeper, name: &Path, scratch: BorrowedFd, role: Role) -> Result<Self, Failure> {
        let setup = keeper.setup;
        let scratch = scratch.try_clone_to_owned().step(Stage::Scratch, "open the scratch folder")?;
        let mut folders = SCRATCH_FOLDERS.map(|folder| setup.home.join(name).join(folder));
        if let Some(workspace) = setup.workspace.as_ref().filter(|_| role != Role::Parent) {
            folders[0].clone_from(workspace);
        }
        // Without namespaces a parent needs the roots too, as a child's Landlock domain can only narrow its parent's.
        let has_roots = role == Role::Forked || (role == Role::Parent && !setup.namespaces);
        let roots = if has_roots { &setup.roots[..] } else { &[] };
        let OwnMounts { in_memory, roots } = if setup.namespaces {
            mounts::complete(setup, name, roots).step(Stage::Namespaces, "mount the call's own folders")?
        } else {
            let roots = roots.iter().map(Root::open).collect::<io::Result<_>>();
            OwnMounts { roots: roots.step(Stage::Grant, "open the grantable folders")?, ..OwnMounts::default() }
        };
        let mut cell = Self {
            name: name.into(),
            scratch,
            folders,
            in_memory,
            has_own_network: setup.private_network,
            hosts_network: keeper.hosts_network.as_ref().map(|lists| format!("/proc/self/fd/{}", lists.as_raw_fd())),
            has_terminal: setup.terminal,
            roots,
            ruleset: None,
            late_ruleset: None,
        };
        // A Landlock rule cannot name the mounts of trees that do not exist yet, so namespaces alone confine a parent.
        if let Some(rules) = keeper.rules.as_ref().filter(|_| role != Role::Parent || !setup.namespaces) {
            cell.add_rulesets(keeper, rules, role).step(Stage::Confine, "build the Landlock ruleset")?;
        }
        Ok(cell)
    }

    fn add_rulesets(&mut self, keeper: &Keeper, rules: &Rules, role: Role) -> io::Result<()> {
        let ruleset = self.without_roots(keeper, rules, role)?;
        self.roots.iter().try_for_each(|root| root.allow_all(&ruleset))?;
        self.ruleset = Some(ruleset);
        if role == Role::Forked && !self.roots.is_empty() {
            self.late_ruleset = Some(self.without_roots(keeper, rules, role)?);
        }
        Ok(())
    }

    fn without_roots(&self, keeper: &Keeper, rules: &Rules, role: Role) -> io::Result<Ruleset> {
        let (setup, ruleset) = (keeper.setup, rules.ruleset()?);
        ruleset.allow_folder(setup.home.join(SUPPORT), landlock::READ)?;
        // A parent's domain holds all that its children will need.
        ruleset
            .allow(if role == Role::Parent { keeper.home.as_fd() } else { self.scratch.as_fd() }, landlock::WRITE)?;
        if role == Role::Parent || setup.namespaces {
            ruleset.allow_folder("/proc", landlock::READ)?;
        }
        if setup.namespaces {
            ruleset.allow_folder("/", landlock::READ_DIR)?;
            self.in_memory.iter().try_for_each(|root| ruleset.allow(root.as_fd(), landlock::WRITE))?;
            setup.aliases.iter().try_for_each(|(path, _)| ruleset.allow_folder(path, landlock::WRITE))?;
            if setup.terminal {
                ruleset.allow_folder("/dev/pts", landlock::DEVICE)?;
            }
        }
        Ok(ruleset)
    }

    /// Grants a tree its call's files and folders. A tree gets such grants only once.
    pub(crate) fn grant(&mut self, grants: &[LateGrant]) -> Result<(), Failure> {
        let roots = std::mem::take(&mut self.roots);
        grants.iter().try_for_each(|grant| {
            let root = roots.get(grant.root as usize).ok_or(io::Error::from(io::ErrorKind::NotFound));
            let granted = root.and_then(|root| root.grant(grant, self.late_ruleset.as_ref()));
            granted.step(Stage::Grant, format_args!("grant {}", grant.path.display()))
        })
    }
}
