//! The flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use handler_host::{NetGrant, Protection, Runtime, SandboxMode};

use crate::settings::{HostSettings, Pause, PolicySettings, Profile, Program, Size, Variable, flag};

// Which settings to read. A doc comment on a group would replace the description of each command that has it.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Settings")]
pub(crate) struct SettingsFlags {
    /// Also read this settings file. It is trusted, so it can grant access and raise limits
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Use the settings under [profiles.NAME] in your settings files
    #[arg(long, value_name = "NAME")]
    pub(crate) profile: Option<String>,
    /// Cache WASI engines, packages and details of interpreters in this folder [default: $XDG_CACHE_HOME/handler]
    #[arg(long, value_name = "DIR")]
    pub(crate) cache_dir: Option<PathBuf>,
}

// POLICY: what a call may touch and use. Flatten it last in a command's `Args`, as its heading carries on.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Policy")]
pub(crate) struct PolicyFlags {
    /// Choose how Python and JavaScript run: process (a sandboxed interpreter) or wasi (WebAssembly) [default: process]
    #[arg(long, value_parser = flag::<Runtime>)]
    runtime: Option<Runtime>,
    /// Choose how a process is sandboxed: auto (with every layer that this machine offers), landlock, namespaces or off
    /// [default: auto]
    #[arg(long, value_name = "MODE", value_parser = flag::<SandboxMode>)]
    sandbox: Option<SandboxMode>,
    /// Refuse to run unless the sandbox gives these protections. Choose from files, network, kill_tree, memory and
    /// hidden [default: files,network,kill_tree]
    #[arg(long, value_name = "LIST", value_parser = flag::<Vec<Protection>>)]
    require: Vec<Vec<Protection>>,
    /// Run the code in this folder, and let it read and write there
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Pass your environment variables on to the code, except HANDLER_* and OTEL_*_HEADERS
    #[arg(long)]
    inherit_env: bool,
    /// Let the code read this file or folder (repeatable)
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let the code read and write this folder, which is created if it is missing (repeatable)
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// Let the code connect to HOST[:PORT]. Use public for every public address, or any for the whole network
    /// (repeatable)
    #[arg(long, value_name = "HOSTS", value_parser = flag::<NetGrant>)]
    net: Vec<NetGrant>,
    /// Set an environment variable for the code. If you give no value, yours is passed on (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = flag::<Variable>)]
    env: Vec<Variable>,
    /// Pass this environment variable on to the code, and mask its value in logs and errors (repeatable)
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// Stop a call or script after this long, such as 1.5s or 2m [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
    timeout: Option<Duration>,
    /// Stop a call or script once its threads and child processes have used this much processor time together
    /// [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
    cpu_time: Option<Duration>,
    /// After a cancel or a timeout, send SIGTERM and wait this long before killing the code [default: 0]
    #[arg(long, value_name = "TIME", value_parser = flag::<Pause>)]
    grace: Option<Pause>,
    /// Limit the memory that the code and all its child processes use together [default: 512MiB, or 8GiB for sessions
    /// and scripts]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Size>)]
    memory: Option<Size>,
    /// Fail a call whose result is larger than this [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Size>)]
    max_output: Option<Size>,
    /// Keep at most this much of stdout, and of stderr. The middle of a longer log is left out [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Size>)]
    max_log: Option<Size>,
    /// Use this Python interpreter [default: python3 on PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Use this Node interpreter [default: node on PATH]
    #[arg(long, value_name = "PATH")]
    node: Option<PathBuf>,
    /// Let packages that have no wheel, or have an install script, be built. Their code runs in a sandbox of its own
    #[arg(long)]
    build: bool,
    /// Keep the scratch folder after the code ends, and print its path
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    pub(crate) settings: SettingsFlags,
}

impl From<SettingsFlags> for PolicyFlags {
    fn from(settings: SettingsFlags) -> Self {
        Self { settings, ..Self::default() }
    }
}

impl PolicyFlags {
    /// The flags as the topmost layer of settings.
    pub(crate) fn to_profile(&self) -> Profile {
        fn given<T>(list: Vec<T>) -> Option<Vec<T>> {
            (!list.is_empty()).then_some(list)
        }
        let flags = self.clone();
        let policy = PolicySettings {
            runtime: flags.runtime,
            sandbox: flags.sandbox,
            require: given(flags.require).map(|lists| lists.concat()),
            workspace: flags.workspace,
            inherit_env: flags.inherit_env.then_some(true),
            read: given(flags.read),
            write: given(flags.write),
            net: given(flags.net),
            env: given(flags.env),
            secret: given(flags.secret),
            build: flags.build.then_some(true),
            keep: flags.keep.then_some(true),
            timeout: flags.timeout,
            cpu_time: flags.cpu_time,
            grace: flags.grace,
            memory: flags.memory,
            max_output: flags.max_output,
            max_log: flags.max_log,
            ..PolicySettings::default()
        };
        let host = HostSettings {
            python: flags.python.map(Program),
            node: flags.node.map(Program),
            cache_dir: flags.settings.cache_dir,
            ..HostSettings::default()
        };
        (policy, host)
    }
}
