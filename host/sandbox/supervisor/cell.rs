//! What one tree has to itself: scratch space, mounts, loopback and a Landlock ruleset.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use crate::keeper::Keeper;
use crate::landlock::{self, Rules, Ruleset};
use crate::launch::Role;
use crate::protocol::{SCRATCH_FOLDERS, SUPPORT, Stage};
use crate::{Failure, Step, mounts, sys};

pub(crate) struct Cell {
    pub(crate) name: PathBuf,
    pub(crate) scratch: OwnedFd,
    /// The working directory, `HOME` and `TMPDIR`.
    pub(crate) folders: [PathBuf; 3],
    /// The roots of the file systems whose contents count as the tree's memory.
    pub(crate) in_memory: Vec<OwnedFd>,
    pub(crate) ruleset: Option<Ruleset>,
}

impl Cell {
    /// Call it in the tree's own mount namespace, if the sandbox has any.
    pub(crate) fn make(keeper: &Keeper, name: &Path, role: Role) -> Result<Self, Failure> {
        let setup = keeper.setup;
        let make_scratch = || {
            sys::make_folder(keeper.home.as_fd(), name)?;
            let scratch = sys::open(Some(keeper.home.as_fd()), name, sys::O_PATH)?;
            SCRATCH_FOLDERS.iter().try_for_each(|folder| sys::make_folder(scratch.as_fd(), folder))?;
            Ok(scratch)
        };
        let scratch = make_scratch().step(Stage::Scratch, format_args!("make a folder in {}", setup.home.display()))?;
        let mut folders = SCRATCH_FOLDERS.map(|folder| setup.home.join(name).join(folder));
        if let (Some(workspace), Role::Leader) = (&setup.workspace, role) {
            folders[0].clone_from(workspace);
        }
        let mut cell = Self { name: name.into(), scratch, folders, in_memory: Vec::new(), ruleset: None };
        if setup.namespaces {
            cell.in_memory = mounts::complete(setup, name).step(Stage::Namespaces, "mount the call's own folders")?;
        }
        if let Some(networks) = &keeper.networks {
            networks.enter().step(Stage::Namespaces, "create the call's own network")?;
        }
        // A Landlock rule cannot name the mounts of trees that do not exist yet, so namespaces alone confine a parent.
        if let Some(rules) = keeper.rules.as_ref().filter(|_| role == Role::Leader || !setup.namespaces) {
            cell.ruleset = Some(cell.ruleset(keeper, rules, role).step(Stage::Confine, "build the Landlock ruleset")?);
        }
        Ok(cell)
    }

    fn ruleset(&self, keeper: &Keeper, rules: &Rules, role: Role) -> io::Result<Ruleset> {
        let (setup, ruleset) = (keeper.setup, rules.ruleset()?);
        ruleset.allow_folder(setup.home.join(SUPPORT), landlock::READ)?;
        // A child's domain can only narrow its parent's, so the parent's holds all that its children will need.
        ruleset
            .allow(if role == Role::Parent { keeper.home.as_fd() } else { self.scratch.as_fd() }, landlock::WRITE)?;
        if role == Role::Parent || setup.namespaces {
            ruleset.allow_folder("/proc", landlock::READ)?;
        }
        if setup.namespaces {
            ruleset.allow_folder("/", landlock::READ_DIR)?;
            self.in_memory.iter().try_for_each(|root| ruleset.allow(root.as_fd(), landlock::WRITE))?;
            if setup.terminal {
                ruleset.allow_folder("/dev/pts", landlock::DEVICE)?;
            }
        }
        Ok(ruleset)
    }
}
