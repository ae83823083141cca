//! The tables of a settings file. A command declares its own with [`section!`], and lists it here.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use handler_host::{NetGrant, Runtime};

use super::{Pause, Profile, Size, section};
use crate::commands::agent::AgentSettings;
use crate::commands::exec::ExecSettings;
use crate::commands::mcp::McpSettings;
use crate::commands::serve::e2b::E2bSettings;
use crate::commands::serve::settings::{HandlerSettings, ServeSettings};
use crate::commands::serve::tenants::TenantSettings;
use crate::commands::session::settings::{SessionSettings, SshSettings};
use crate::commands::worker::settings::WorkerSettings;

section! {
    /// A project's file sets none of these but its profiles, unless it is named with `--config`.
    struct Sections {
        /// A named group of settings that you choose with `--profile`. It can hold any of the settings above.
        profiles: BTreeMap<String, Profile>,
        /// What a request may ask for in addition to the grants and limits above. This applies to requests over HTTP
        /// and to `run --request`.
        grantable: Grantable,
        /// The settings of `handler serve`.
        serve: ServeSettings,
        /// The settings of `handler worker`. It also uses `handlers`, `expose`, `allow_reuse`, `drain_timeout` and
        /// `log_level` from `[serve]`.
        worker: WorkerSettings,
        /// The settings of the handler called `NAME` in the `serve.handlers` folder.
        handlers: BTreeMap<String, HandlerSettings>,
        /// A party that shares the server, with a token and limits of its own.
        tenants: BTreeMap<String, TenantSettings>,
        /// The settings of sessions, which are shells that keep their state between commands.
        sessions: SessionSettings,
        /// The settings of the sandboxes that E2B's SDKs create on the server.
        e2b: E2bSettings,
        /// A machine on which sessions may run over SSH. Choose it with `--ssh NAME`.
        ssh: BTreeMap<String, SshSettings>,
        /// The settings of `handler exec`. They also apply to the scripts that `handler agent` runs.
        exec: ExecSettings,
        /// The settings of `handler agent`.
        agent: AgentSettings,
        /// The settings of `handler mcp`, and of `/mcp` on the server.
        mcp: McpSettings,
    }
}

section! {
    struct Grantable {
        /// Files and folders that a request may ask to read.
        read: Option<Vec<PathBuf>>,
        /// Folders that a request may ask to write to.
        write: Option<Vec<PathBuf>>,
        /// Hosts that a request may ask to connect to.
        net: Option<Vec<NetGrant>>,
        /// Whether a request or script may ask for packages to be installed. Default: true for `run --request` and
        /// `exec`, and otherwise false.
        install: Option<bool>,
        /// The only packages that a request or script may name, with or without versions, such as `pandas`,
        /// `pydantic>=2` or `npm:lodash`. Setting this makes `install` true by default. Default: any.
        packages: Option<Vec<String>>,
        /// Whether a request may ask for its packages to be built. Default: false, unless `build` is true.
        build: Option<bool>,
        /// The longest time limit that a request may ask for. If `timeout` is longer, a request may ask for that much.
        /// Default: 300s.
        max_timeout: Option<Duration>,
        /// The longest grace period that a request may ask for. If `grace` is longer, a request may ask for that much.
        /// Default: 10s.
        max_grace: Option<Pause>,
        /// The largest memory limit that a request may ask for. Default: the value of `memory`.
        max_memory: Option<Size>,
        /// The runtimes that a request may use. Default: `process` and `wasi`.
        runtimes: Option<Vec<Runtime>>,
    }
}
