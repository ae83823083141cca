//! What a sandbox is made of.

use std::path::PathBuf;

use crate::Lacks;

/// The layers in force. With neither, nothing is confined, but trees are still watched and killed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Layers {
    /// The Landlock ABI version to use, or 0 for none.
    pub landlock_abi: u32,
    /// User, mount, pid, IPC and network namespaces.
    pub namespaces: bool,
}

impl Layers {
    /// Whether any layer is in force.
    pub fn confine(self) -> bool {
        self.namespaces || self.landlock_abi > 0
    }

    /// Whether Landlock confines with no namespaces.
    pub fn landlock_alone(self) -> bool {
        self.confine() && !self.namespaces
    }
}

/// What of the network a tree can reach.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Network {
    /// Nothing but, under namespaces, its own loopback.
    #[default]
    None,
    /// TCP to what the tree's [`crate::Gate`] allows.
    Gated,
    /// Everything.
    Any,
}

/// A path that the operator or the caller granted.
#[derive(Debug, Clone)]
pub struct Grant {
    /// The absolute path as it was spelled.
    pub named: PathBuf,
    /// The same path without links.
    pub real: PathBuf,
    /// Whether trees may change what is there.
    pub writable: bool,
}

/// A file or folder beneath one of a sandbox's roots, for one tree.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LateGrant {
    /// The absolute path without links.
    pub real: PathBuf,
    /// Whether the tree may change what is there.
    pub writable: bool,
    /// The device and inode that the path must still lead to.
    pub identity: (u64, u64),
}

/// A sandbox. By default it grants nothing but the harmless devices.
#[derive(Debug, Clone, Default)]
pub struct Spec {
    /// The layers that confine it.
    pub layers: Layers,
    /// What the broker must do without on this machine.
    pub lacks: Lacks,
    /// Its network.
    pub network: Network,
    /// Paths that programs need to read. Those that do not exist are left out.
    pub system: Vec<PathBuf>,
    /// Granted paths.
    pub grants: Vec<Grant>,
    /// Folders beneath which [`crate::Tree::grant`] can grant more to a forked tree. Each comes after its ancestors.
    ///
    /// Without namespaces a parent can reach all that is in them, and so can a leader until it narrows itself.
    pub roots: Vec<Grant>,
    /// Paths, without links, that no grant may expose. The root of the scratch folders is always one.
    pub private: Vec<PathBuf>,
    /// The working directory, in place of each tree's own. It must be among the grants.
    pub workspace: Option<PathBuf>,
    /// Where scratch folders are made.
    pub temp_dir: PathBuf,
    /// Files for [`crate::Sandbox::support_dir`], by name.
    pub support_files: Vec<(String, Vec<u8>)>,
    /// The size past which a write to any file fails.
    pub max_file_size: Option<u64>,
    /// Whether a terminal among a tree's descriptors controls it.
    pub terminal: bool,
    /// Further paths for each tree's own working directory and `HOME`. See [`crate::Sandbox::aliases`].
    pub aliases: [Option<PathBuf>; 2],
}

impl Spec {
    /// Whether trees may use Unix sockets freely, which needs a way to keep them from other programs' sockets.
    pub(crate) fn allows_unix_sockets(&self) -> bool {
        let has_grants = !self.grants.is_empty() || !self.roots.is_empty();
        let none_in_view = self.layers.namespaces && self.network == Network::None && !has_grants;
        // The gate sees every `connect`, and cannot safely let one go on as it is.
        self.network != Network::Gated && (self.layers.landlock_abi >= 9 || none_in_view)
    }

    /// Whether the broker connects trees to their own Unix stream sockets.
    pub(crate) fn brokers_unix_sockets(&self) -> bool {
        self.network == Network::Gated && self.lacks.pidfd_getfd.is_none()
    }

    pub(crate) fn needs_broker(&self) -> bool {
        self.layers.confine() && self.lacks.listener.is_none()
    }

    /// Whether the broker's answers depend on which tree asks.
    pub(crate) fn tells_trees_apart(&self) -> bool {
        self.layers.landlock_alone() || self.network == Network::Gated
    }

    /// Whether trees have a loopback of their own, but the broker cannot take hold of their sockets there.
    pub(crate) fn needs_socket_maker(&self) -> bool {
        self.layers.namespaces && self.network == Network::Gated && self.lacks.pidfd_getfd.is_some()
    }

    pub(crate) fn private_network(&self) -> bool {
        self.layers.namespaces && self.network != Network::Any
    }
}
