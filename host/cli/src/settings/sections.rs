//! The tables of a settings file. A command declares its own with [`section!`], and lists it here.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use handler_host::{NetGrant, Runtime};

use super::{Profile, Size, section};
use crate::commands::agent::AgentSettings;
use crate::commands::exec::ExecSettings;
use crate::commands::mcp::McpSettings;
use crate::commands::serve::settings::{HandlerSettings, ServeSettings};
use crate::commands::session::settings::{SessionSettings, SshSettings};
use crate::commands::worker::settings::WorkerSettings;

section! {
    /// A project's file sets none of these but its profiles, unless it is named with `--config`.
    struct Sections {
        /// A named set of any of the settings above, chosen with `--profile`.
        profiles: BTreeMap<String, Profile>,
        /// What a request may ask for beyond the policy, over HTTP or with `run --request`.
        grantable: Grantable,
        /// The settings of `handler serve`.
        serve: ServeSettings,
        /// The settings of `handler worker`, which also heeds `handlers`, `allow_reuse`, `drain_timeout` and
        /// `log_level` of `[serve]`.
        worker: WorkerSettings,
        /// The settings of the named handler `NAME`.
        handlers: BTreeMap<String, HandlerSettings>,
        /// The settings of sessions.
        sessions: SessionSettings,
        /// The SSH target `NAME`, on which sessions may run.
        ssh: BTreeMap<String, SshSettings>,
        /// The settings of `handler exec`, which `handler agent` shares.
        exec: ExecSettings,
        /// The settings of `handler agent`.
        agent: AgentSettings,
        /// The settings of `handler mcp`, and of `/mcp` on the server.
        mcp: McpSettings,
    }
}

section! {
    struct Grantable {
        /// Files and folders that a request may be granted to read.
        read: Option<Vec<PathBuf>>,
        /// Folders that a request may be granted to write.
        write: Option<Vec<PathBuf>>,
        /// Hosts that a request may be granted.
        net: Option<Vec<NetGrant>>,
        /// Whether a request may have packages installed. Default: false, but true for `run --request`.
        install: Option<bool>,
        /// The cap on a request's time limit, unless `timeout` is longer. Default: 300s.
        max_timeout: Option<Duration>,
        /// The cap on a request's memory limit. Default: `memory`.
        max_memory: Option<Size>,
        /// The runtimes that a request may use. Default: `process` and `wasi`.
        runtimes: Option<Vec<Runtime>>,
    }
}
