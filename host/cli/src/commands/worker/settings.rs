//! The `[worker]` table.

use std::path::PathBuf;

use crate::settings::section;

section! {
    struct WorkerSettings {
        /// Temporal's address: `HOST:PORT`.
        temporal: Option<String>,
        /// The task queue to poll.
        task_queue: Option<String>,
        /// The namespace of the task queue. Default: `default`.
        namespace: Option<String>,
        /// Whether to use TLS. Default: true with an API key or any other `tls_` setting.
        tls: Option<bool>,
        /// A PEM file of the authorities to trust. Default: the system's.
        tls_ca: Option<PathBuf>,
        /// The name on Temporal's certificate. Default: the address's host.
        tls_server_name: Option<String>,
        /// A PEM file of the client's certificate.
        tls_cert: Option<PathBuf>,
        /// A PEM file of that certificate's key.
        tls_key: Option<PathBuf>,
        /// A file that holds the API key, unless `HANDLER_TEMPORAL_API_KEY` does.
        api_key_file: Option<PathBuf>,
    }
}
