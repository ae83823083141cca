//! Starts a sandbox for a policy, with the layers that this machine offers.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use handler_sandbox::{self as sandbox, Closer, Grant, Lacks, Layers, Network, Sandbox, Spec};

use super::{lacks, or_wasi, system};
use crate::policy::granted::{Granted, GrantedPath};
use crate::settings::Settings;
use crate::{Error, Hint, NetGrant, Policy, Protection, Remedy, SandboxMode, lock};

/// The parts of a policy that a sandbox is made of. Calls that agree on these can share one.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Confinement {
    pub(crate) mode: SandboxMode,
    pub(crate) network: Network,
    pub(crate) granted: Granted,
    /// The folders beneath which each call gets grants of its own.
    pub(crate) roots: Vec<GrantedPath>,
    pub(crate) inherit_env: bool,
    pub(crate) scratch: u64,
}

/// What a program needs besides the system's files and its grants.
#[derive(Clone, Default)]
pub(crate) struct Needs {
    /// Paths to read. They may lie in the host's own folders. Those that do not exist are left out.
    pub(crate) readable: Vec<PathBuf>,
    /// Files to place in a read-only folder, by name.
    pub(crate) support_files: Vec<(String, Vec<u8>)>,
    /// Whether the first terminal among its descriptors becomes its controlling one.
    pub(crate) terminal: bool,
    /// Further paths for its own working directory and `HOME`, where the sandbox can give them.
    pub(crate) aliases: [Option<PathBuf>; 2],
}

impl Confinement {
    pub(crate) fn new(policy: &Policy, granted: Granted) -> Self {
        let network = match &policy.grants.net {
            grants if policy.sandbox == SandboxMode::Off || grants.contains(&NetGrant::any()) => Network::Any,
            grants if grants.is_empty() => Network::None,
            _ => Network::Gated,
        };
        let (inherit_env, scratch) = (policy.inherit_env, policy.limits.scratch);
        Self { mode: policy.sandbox, network, granted, roots: Vec::new(), inherit_env, scratch }
    }

    /// Whether the call can change anything outside its scratch space.
    pub(crate) fn writes_outside(&self) -> bool {
        self.mode == SandboxMode::Off || self.granted.paths.iter().chain(&self.roots).any(|grant| grant.writable)
    }
}

pub(crate) struct Confiner {
    settings: Arc<Settings>,
    /// Whether namespaces work here, once that is known. A failure after a success is an error, never a fall-back.
    namespaces: OnceLock<Result<(), String>>,
    /// None after the host has shut down.
    open: Mutex<Option<Vec<Closer>>>,
}

impl Confiner {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        Self { settings, namespaces: OnceLock::new(), open: Mutex::new(Some(Vec::new())) }
    }

    /// Starts a sandbox. It blocks.
    pub(crate) fn start(&self, confinement: &Confinement, needs: Needs) -> Result<Sandbox, Error> {
        let grant =
            |path: &GrantedPath| Grant { named: path.named.clone(), real: path.real.clone(), writable: path.writable };
        let mut spec = Spec {
            layers: Layers::default(),
            lacks: if confinement.mode == SandboxMode::Off {
                Lacks::default()
            } else {
                lacks::find(confinement.network)?
            },
            network: confinement.network,
            system: system::paths(confinement.network).chain(needs.readable).collect(),
            grants: confinement.granted.paths.iter().map(grant).collect(),
            roots: confinement.roots.iter().map(grant).collect(),
            private: self.settings.private_paths(),
            workspace: confinement.granted.workspace.clone(),
            temp_dir: self.settings.places.temp.clone(),
            support_files: needs.support_files,
            // The kernel's limit would also apply to granted folders, which have none.
            max_file_size: (!confinement.writes_outside()).then_some(confinement.scratch),
            terminal: needs.terminal,
            aliases: needs.aliases,
        };
        let sandbox = loop {
            spec.layers = self.layers(confinement.mode)?;
            lacks::require_enough(&spec)?;
            match Sandbox::start(spec.clone()) {
                Ok(sandbox) => break sandbox,
                Err(error) if self.rules_out_namespaces(&error) => {}
                Err(error) => return Err(explain(error)),
            }
        };
        self.adopt(sandbox)
    }

    /// Has [`Self::close`] end this sandbox too.
    pub(crate) fn adopt(&self, sandbox: Sandbox) -> Result<Sandbox, Error> {
        let mut open = lock(&self.open);
        let open = open.as_mut().ok_or_else(|| Error::unavailable("the host is shutting down"))?;
        open.retain(|closer| !closer.is_gone());
        open.push(sandbox.closer());
        Ok(sandbox)
    }

    /// As [`Self::start`], and makes sure that a tree can start in it.
    pub(crate) fn start_and_try(&self, confinement: &Confinement, needs: &Needs) -> Result<Sandbox, Error> {
        loop {
            let sandbox = self.start(confinement, needs.clone())?;
            match sandbox.try_out() {
                Ok(()) => {
                    self.note_started(sandbox.layers());
                    return Ok(sandbox);
                }
                Err(error) if self.rules_out_namespaces(&error) => {}
                Err(error) => return Err(explain(error)),
            }
        }
    }

    pub(crate) fn note_started(&self, layers: Layers) {
        if layers.namespaces {
            self.namespaces.get_or_init(|| Ok(()));
        }
    }

    /// Takes note of a failure, and says whether it shows that this machine has no namespaces for us.
    pub(crate) fn rules_out_namespaces(&self, error: &sandbox::Error) -> bool {
        error.kind == sandbox::ErrorKind::Namespaces && self.namespaces.get_or_init(|| Err(error.to_string())).is_err()
    }

    pub(crate) fn why_no_namespaces(&self) -> Option<&str> {
        self.namespaces.get()?.as_ref().err().map(String::as_str)
    }

    pub(crate) fn landlock_abi(&self) -> Result<u32, String> {
        let offered = sandbox::landlock_abi().map_err(|why| format!("the kernel does not offer it: {why}"))?;
        match self.settings.landlock_abi {
            Some(0) => Err("the settings turn it off".into()),
            most => Ok(offered.min(most.unwrap_or(offered))),
        }
    }

    pub(crate) fn layers(&self, mode: SandboxMode) -> Result<Layers, Error> {
        const FOR_LANDLOCK: &str = "Landlock needs Linux 5.13 or later with `landlock` among its security modules";
        const FOR_NAMESPACES: &str = "namespaces need Linux 5.12 or later and permission to create user namespaces";
        let missing = |message: String, fix: &str| {
            let unconfined = Remedy::Set { key: "sandbox", to: "off, for code that is trusted" };
            Err(Error::unavailable(message).explain(Hint::new(fix, or_wasi(unconfined))))
        };
        match (mode, self.landlock_abi(), self.why_no_namespaces()) {
            (SandboxMode::Off, ..) => Ok(Layers::default()),
            (SandboxMode::Namespaces, _, None) => Ok(Layers { landlock_abi: 0, namespaces: true }),
            (SandboxMode::Auto, abi, None) => Ok(Layers { landlock_abi: abi.unwrap_or(0), namespaces: true }),
            (SandboxMode::Auto | SandboxMode::Landlock, Ok(landlock_abi), _) => {
                Ok(Layers { landlock_abi, namespaces: false })
            }
            (SandboxMode::Landlock, Err(why), _) => missing(format!("Landlock is not available: {why}"), FOR_LANDLOCK),
            (SandboxMode::Namespaces, _, Some(why)) => {
                missing(format!("namespaces are not available: {why}"), FOR_NAMESPACES)
            }
            (SandboxMode::Auto, Err(landlock), Some(namespaces)) => missing(
                format!("no sandbox is available. Landlock: {landlock}. Namespaces: {namespaces}"),
                &format!("{FOR_LANDLOCK}; {FOR_NAMESPACES}"),
            ),
        }
    }

    pub(crate) async fn close(&self) {
        let closing: Vec<_> = lock(&self.open).take().into_iter().flatten().map(Closer::close).collect();
        for gone in closing {
            gone.await;
        }
    }
}

/// The protections that these layers give, if they include all that the policy requires.
pub(crate) fn protections(layers: Layers, policy: &Policy) -> Result<Vec<Protection>, Error> {
    let hosts = &policy.grants.net;
    if !layers.confine() && !hosts.is_empty() && !hosts.contains(&NetGrant::any()) {
        return Err(Error::unavailable("only a sandbox can hold a call to the hosts that it was granted")
            .with_remedies([Remedy::Set { key: "sandbox", to: "auto" }, Remedy::AnyHost]));
    }
    let mut given = Vec::new();
    if layers.confine() {
        given.extend([Protection::Files, Protection::Network, Protection::KillTree, Protection::Memory]);
    }
    given.extend(layers.namespaces.then_some(Protection::Hidden));
    let Some(missing) = policy.required().iter().find(|wanted| !given.contains(wanted)) else { return Ok(given) };
    let needs = if layers.confine() { "the namespaces layer" } else { "a sandbox" };
    Err(Error::unavailable(format!(
        "the required protection `{missing}` needs {needs}, which this call would not have"
    ))
    .with_remedies([
        Remedy::CheckMachine,
        Remedy::Set { key: "sandbox", to: "auto" },
        Remedy::Set { key: "require", to: "fewer protections" },
    ]))
}

pub(crate) fn explain(error: sandbox::Error) -> Error {
    use sandbox::ErrorKind::{Confine, Exhausted, Exposes, Grant, Namespaces, Parent, Program, Scratch, Supervisor};
    match error.kind {
        Scratch => Error::unavailable(error.message)
            .with_remedies(or_wasi(Remedy::on_machine("start the host with TMPDIR set to a writable folder"))),
        Exposes => Error::denied(error.message).with_hint("grant a narrower path"),
        Grant => Error::invalid_request(error.message)
            .with_hint("a handler has this user's plain rights, without root's power over other users' files"),
        Namespaces | Confine | Program | Parent => {
            Error::unavailable(error.message).with_remedies([Remedy::CheckMachine])
        }
        Supervisor => Error::internal(error.message),
        Exhausted => Error::overloaded(error.message).with_hint(
            "run fewer calls at once, free disk space, or raise the limits on open files and processes (ulimit -n, -u)",
        ),
    }
}
