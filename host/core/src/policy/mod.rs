//! What a call may touch, and how much it may use.

pub(crate) mod ceiling;
pub(crate) mod granted;
pub(crate) mod net_grant;
mod places;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::ceiling::Ceiling;
pub use self::net_grant::NetGrant;
pub use self::places::Places;
use crate::Error;

/// Declares an enum whose variants have one name each, in JSON, in settings and on the command line.
macro_rules! named_enum {
    ($(#[$meta:meta])* $name:ident, $what:literal { $($(#[$doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            /// The name used in JSON and on the command line.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text {
                    $($text => Ok(Self::$variant),)+
                    _ => Err(Error::invalid_request(format!(
                        "unknown {} {text:?}: expected one of {}", $what, [$($text),+].join(", ")
                    ))),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

named_enum! {
    /// Where a handler runs.
    #[derive(Default)]
    Runtime, "runtime" {
        /// The machine's own interpreter, in a confined process.
        #[default]
        Process = "process",
        /// An embedded interpreter, or a plugin, in WebAssembly.
        Wasi = "wasi",
    }
}

named_enum! {
    /// Which layers of confinement a process gets.
    #[derive(Default)]
    SandboxMode, "sandbox mode" {
        /// Every layer that this machine offers, and at least one.
        #[default]
        Auto = "auto",
        /// Landlock and seccomp alone.
        Landlock = "landlock",
        /// Namespaces and seccomp alone.
        Namespaces = "namespaces",
        /// No confinement. Limits and clean-up still apply to a handler that does not attack its supervisor.
        Off = "off",
    }
}

named_enum! {
    /// A calling convention: which function is called, with what, and when its call ends.
    Style, "style" {
        /// `handler` gets the input and perhaps the context, and many types of value are converted.
        Handler = "handler",
        /// `handler` gets the input alone. The language's own JSON functions and its own ending apply.
        Plain = "plain",
        /// `lambda_handler` or `handler` is called as AWS Lambda's runtime clients call it.
        Lambda = "lambda",
        /// `main` or `handler` gets the input's members by parameter name, as in Windmill and Dify.
        Named = "named",
    }
}

named_enum! {
    /// A promise that the sandbox keeps.
    Protection, "protection" {
        /// Contents outside the grants can be neither read nor changed.
        Files = "files",
        /// Only granted hosts can be reached.
        Network = "network",
        /// The handler cannot keep a descendant alive.
        KillTree = "kill_tree",
        /// The memory limit is enforced.
        Memory = "memory",
        /// The host's other paths and processes cannot even be seen.
        Hidden = "hidden",
    }
}

/// What a call may reach beyond its scratch folder, its interpreter and the system's files. Empty by default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Grants {
    /// Files and folders to read. Each has the same name inside as outside.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub read: Vec<PathBuf>,
    /// Folders to read and write. A missing one is created.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub write: Vec<PathBuf>,
    /// Hosts to connect to.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub net: Vec<NetGrant>,
    /// Where a caller's paths led when they were checked against the ceiling. They may lead nowhere else.
    #[serde(skip)]
    pub(crate) resolved: Vec<(PathBuf, PathBuf)>,
    /// The hosts that a caller named and that only the operator's `public` allows. A proxy treats them as `public`.
    #[serde(skip)]
    pub(crate) through_public: Vec<NetGrant>,
}

/// How much a call may use. Sizes are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Limits {
    /// Time from admission to the result, queueing included. 60 s.
    pub timeout: Duration,
    /// How long a cancelled or timed-out call has between `SIGTERM` and the kill. None by default.
    pub grace: Duration,
    /// Processor time of a call's or a script's whole process tree. Waiting takes none. No limit by default.
    pub cpu_time: Option<Duration>,
    /// Memory in use by the whole process tree. 512 MiB.
    pub memory: u64,
    /// Processes and threads at one time. 256.
    pub processes: u32,
    /// Space on disk in the scratch folder. 1 GiB.
    pub scratch: u64,
    /// The input. 64 MiB.
    pub max_input: u64,
    /// The result. 64 MiB.
    pub max_output: u64,
    /// The nesting of the input and of the result. 256, which is also the most that the wrappers convert.
    pub max_depth: u32,
    /// Python or JavaScript source. 4 MiB.
    pub max_source: u64,
    /// A WebAssembly plugin. 64 MiB.
    pub max_plugin: u64,
    /// Each log; past it, the head and the tail are kept. 1 MiB.
    pub max_log: u64,
}

impl Limits {
    /// The defaults for sessions and workspace scripts, which run builds: 8 GiB and 4,096 processes and threads.
    pub fn for_builds() -> Self {
        Self { memory: 8 << 30, processes: 4096, ..Self::default() }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
            grace: Duration::ZERO,
            cpu_time: None,
            memory: 512 << 20,
            processes: 256,
            scratch: 1 << 30,
            max_input: 64 << 20,
            max_output: 64 << 20,
            max_depth: 256,
            max_source: 4 << 20,
            max_plugin: 64 << 20,
            max_log: 1 << 20,
        }
    }
}

/// A value that is masked in logs and errors, and that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    /// Wraps a value.
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    /// The value itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(***)")
    }
}

/// The grants and limits of a call. The default is a confined process that is granted nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Policy {
    /// Where Python and JavaScript run. Plugins always run under WASI.
    pub runtime: Runtime,
    /// The calling convention of a handler for which neither the request nor the source names one.
    pub style: Option<Style>,
    /// The function to call, if neither the request nor the source names one.
    pub entry: Option<String>,
    /// Whether inputs are checked against their handlers' schemas, unless the request or the source says.
    pub typed: bool,
    /// Whether packages may run their build and install scripts, in a sandbox, unless the request says.
    pub build: bool,
    /// Which layers confine a process.
    pub sandbox: SandboxMode,
    /// The protections without which a call is `unavailable`. If unset: `files`, `network` and `kill_tree`, or
    /// none when the sandbox is off.
    pub require: Option<Vec<Protection>>,
    /// What the call may reach.
    pub grants: Grants,
    /// A writable folder that is the working directory in place of the scratch folder.
    pub workspace: Option<PathBuf>,
    /// Environment variables.
    pub env: BTreeMap<String, String>,
    /// Environment variables whose values are masked in logs and errors.
    pub secrets: BTreeMap<String, Secret>,
    /// Whether the call sees this process's environment variables, except `HANDLER_*` and `OTEL_*_HEADERS`.
    pub inherit_env: bool,
    /// Whether the scratch folder outlives the call.
    pub keep: bool,
    /// How much the call may use.
    pub limits: Limits,
}

impl Policy {
    /// Sets where Python and JavaScript run.
    #[must_use]
    pub fn with_runtime(mut self, runtime: Runtime) -> Self {
        self.runtime = runtime;
        self
    }

    /// Sets which layers confine a process.
    #[must_use]
    pub fn with_sandbox(mut self, sandbox: SandboxMode) -> Self {
        self.sandbox = sandbox;
        self
    }

    /// Makes a folder writable and the working directory.
    #[must_use]
    pub fn with_workspace(mut self, folder: impl Into<PathBuf>) -> Self {
        self.workspace = Some(folder.into());
        self
    }

    /// Sets the time limit.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.limits.timeout = timeout;
        self
    }

    /// Gives a call that is cancelled or times out this long to clean up, after `SIGTERM`.
    #[must_use]
    pub fn with_grace(mut self, grace: Duration) -> Self {
        self.limits.grace = grace;
        self
    }

    /// Limits the processor time that a call's threads and processes take together. Past it, the call is a `timeout`
    /// with the type `CpuLimit`.
    #[must_use]
    pub fn with_cpu_time(mut self, time: Duration) -> Self {
        self.limits.cpu_time = Some(time);
        self
    }

    /// Sets the memory limit, in bytes.
    #[must_use]
    pub fn with_memory(mut self, bytes: u64) -> Self {
        self.limits.memory = bytes;
        self
    }

    /// Sets an environment variable.
    #[must_use]
    pub fn with_env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets an environment variable whose value is masked in logs and errors.
    #[must_use]
    pub fn with_secret(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.secrets.insert(name.into(), Secret::new(value));
        self
    }

    /// Grants reading a file or folder.
    #[must_use]
    pub fn allow_read(mut self, path: impl Into<PathBuf>) -> Self {
        self.grants.read.push(path.into());
        self
    }

    /// Grants reading and writing a folder.
    #[must_use]
    pub fn allow_write(mut self, folder: impl Into<PathBuf>) -> Self {
        self.grants.write.push(folder.into());
        self
    }

    /// Grants connecting to a host.
    #[must_use]
    pub fn allow_net(mut self, grant: NetGrant) -> Self {
        self.grants.net.push(grant);
        self
    }

    pub(crate) fn required(&self) -> &[Protection] {
        match (&self.require, self.sandbox) {
            (Some(required), _) => required,
            (None, SandboxMode::Off) => &[],
            (None, _) => &[Protection::Files, Protection::Network, Protection::KillTree],
        }
    }

    /// The variables that the policy names, secrets included.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let plain = self.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        plain.chain(self.secrets.iter().map(|(name, value)| (name.as_str(), value.expose())))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        if self.limits.cpu_time == Some(Duration::ZERO) {
            return Err(Error::invalid_request("the limit on processor time must be above 0"));
        }
        for (name, value) in self.variables() {
            if name.is_empty() || name.contains(['=', '\0']) {
                return Err(Error::invalid_request(format!("{name:?} cannot be the name of an environment variable")));
            }
            if value.contains('\0') {
                return Err(Error::invalid_request(format!("the value of {name:?} holds a NUL character")));
            }
        }
        Ok(())
    }
}
