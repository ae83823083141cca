//! The flags that several commands share.

use std::path::PathBuf;
use std::time::Duration;

use handler_host::{NetGrant, Protection, Runtime, SandboxMode};

use crate::settings::{HostSettings, PolicySettings, Profile, Program, Size, Variable, flag};

// Which settings to read. A doc comment on a group would replace the description of each command that has it.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Settings")]
pub(crate) struct SettingsFlags {
    /// Read this settings file too, with full trust
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Use the settings under [profiles.NAME]
    #[arg(long, value_name = "NAME")]
    pub(crate) profile: Option<String>,
    /// Keep engines, packages and facts about interpreters here
    #[arg(long, value_name = "DIR")]
    pub(crate) cache_dir: Option<PathBuf>,
}

// POLICY: what a call may touch and use. Flatten it last in a command's `Args`, as its heading carries on.
#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Policy")]
pub(crate) struct PolicyFlags {
    /// Where Python and JavaScript run: process (the default) or wasi
    #[arg(long, value_parser = flag::<Runtime>)]
    runtime: Option<Runtime>,
    /// Which layers confine a process: auto (the default), landlock, namespaces or off
    #[arg(long, value_name = "MODE", value_parser = flag::<SandboxMode>)]
    sandbox: Option<SandboxMode>,
    /// Refuse to run without these protections [default: files,network,kill_tree]
    #[arg(long, value_name = "LIST", value_parser = flag::<Vec<Protection>>)]
    require: Vec<Vec<Protection>>,
    /// Make this folder writable and the working directory
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Pass on all of this command's environment variables
    #[arg(long)]
    inherit_env: bool,
    /// Allow reading a file or folder (repeatable)
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Allow reading and writing a folder, which is created if missing (repeatable)
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// Allow connections: any, public or HOST[:PORT] (repeatable)
    #[arg(long, value_name = "HOSTS", value_parser = flag::<NetGrant>)]
    net: Vec<NetGrant>,
    /// Set an environment variable, or pass on this command's (repeatable)
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = flag::<Variable>)]
    env: Vec<Variable>,
    /// Pass on an environment variable, and mask its value in logs and errors (repeatable)
    #[arg(long, value_name = "NAME")]
    secret: Vec<String>,
    /// The time limit, such as 1.5s or 2m [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = flag::<Duration>)]
    timeout: Option<Duration>,
    /// The memory limit of the whole process tree [default: 512MiB; 8GiB for sessions and scripts]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Size>)]
    memory: Option<Size>,
    /// The largest result [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Size>)]
    max_output: Option<Size>,
    /// How much of each log is kept; past it, the head and the tail are [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = flag::<Size>)]
    max_log: Option<Size>,
    /// The Python interpreter [default: python3 on PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// The Node interpreter [default: node on PATH]
    #[arg(long, value_name = "PATH")]
    node: Option<PathBuf>,
    /// Keep the scratch folder, and say where it is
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
            keep: flags.keep.then_some(true),
            timeout: flags.timeout,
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
