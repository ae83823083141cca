//! The `[serve]` and `[handlers.NAME]` tables.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use handler_host::{Places, Policy};
use handler_server::{Address, History, Options};
use tracing::level_filters::LevelFilter;

use crate::settings::{Size, Value, section};

section! {
    struct ServeSettings {
        /// The address to listen on, written as `HOST:PORT` or `unix:PATH`. Default: `127.0.0.1:8194`.
        listen: Option<Address>,
        /// A folder of handlers that callers can run by name. Each is a file, or a folder with a `handler.*` file.
        handlers: Option<PathBuf>,
        /// The names in that folder to serve although they do not look like handlers: shell scripts, and TypeScript
        /// files and folders that are named as helpers or tests are. Default: none.
        expose: Option<Vec<String>>,
        /// The folder where the server keeps its address, token and records. Default: `$XDG_DATA_HOME/handler`.
        data: Option<PathBuf>,
        /// Whether requests that have the same `reuse` key may share a process. Default: false.
        allow_reuse: Option<bool>,
        /// The largest request body that the server accepts. Default: 96MiB, or 1.5 times `max_input` if that is more.
        max_body: Option<Size>,
        /// The limit on the total size of the request bodies and unread responses that the server holds at once. It is
        /// never less than `max_body`. Default: 1GiB.
        max_total_body: Option<Size>,
        /// How many connections may be open at once. Further connections wait. Default: 4096.
        max_connections: Option<NonZeroUsize>,
        /// How long a client may stay idle, take to send its headers, or pause in the middle of a body. Default: 30s.
        client_timeout: Option<Duration>,
        /// How long running calls get to finish after SIGTERM, before they are killed. Default: 20s.
        drain_timeout: Option<Duration>,
        /// Whether the history also records the calls that were not submitted, without their source, input, output or
        /// logs. Default: false.
        record_calls: Option<bool>,
        /// How long the history keeps a run after it has ended. Default: 7d.
        history_max_age: Option<Duration>,
        /// The limit on the total size of the history's records and outcomes. Past it, the oldest are removed. It is
        /// never less than 1MiB. Default: 1GiB.
        history_max_size: Option<Size>,
        /// Whether to run the `preload` field of a Dify request before its code. Default: false.
        dify_preload: Option<bool>,
        /// How much to log: `off`, `error`, `warn`, `info` or `debug`. At `info`, each call logs one line. Default:
        /// `info`.
        log_level: Option<LevelFilter>,
    }
}

section! {
    struct HandlerSettings {
        /// The profile to use for this handler. Its grants and limits are applied on top of the server's.
        profile: Option<String>,
    }
}

impl ServeSettings {
    /// The server's data folder, where its clients look too.
    pub(crate) fn data_folder(&self, places: &Places) -> Option<PathBuf> {
        let named = self.data.as_ref().map(|folder| std::path::absolute(folder).unwrap_or_else(|_| folder.clone()));
        named.or_else(|| places.data.clone())
    }

    pub(super) fn history(&self) -> History {
        let usual = History::default();
        History {
            record_calls: self.record_calls.unwrap_or(usual.record_calls),
            max_age: self.history_max_age.unwrap_or(usual.max_age),
            max_size: self.history_max_size.map_or(usual.max_size, |Size(bytes)| bytes.max(1 << 20)),
        }
    }

    pub(super) fn options(&self, policy: &Policy) -> Options {
        let usual = Options::default();
        let fits_input = usual.max_body.max(policy.limits.max_input / 2 * 3);
        Options {
            max_body: self.max_body.map_or(fits_input, |Size(bytes)| bytes),
            max_total_body: self.max_total_body.map_or(usual.max_total_body, |Size(bytes)| bytes),
            max_connections: self.max_connections.map_or(usual.max_connections, NonZeroUsize::get),
            client_timeout: self.client_timeout.unwrap_or(usual.client_timeout),
            drain_timeout: self.drain_timeout.unwrap_or(usual.drain_timeout),
            dify_preload: self.dify_preload.unwrap_or(usual.dify_preload),
        }
    }
}

impl Value for Address {
    fn kind() -> String {
        "address".into()
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        match text.strip_prefix("unix:") {
            Some(path) => {
                std::path::absolute(PathBuf::parse(path, folder)?).map(Self::Unix).map_err(|why| why.to_string())
            }
            None => text.parse().map_err(|error: handler_host::Error| error.message),
        }
    }
}

impl Value for LevelFilter {
    fn kind() -> String {
        "name".into()
    }

    fn parse(text: &str, _: &Path) -> Result<Self, String> {
        text.parse().map_err(|_| format!("expected off, error, warn, info or debug, not {text:?}"))
    }
}
