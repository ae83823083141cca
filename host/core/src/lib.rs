//! Runs `handler(input)` in Python, JavaScript, TypeScript, shell or WebAssembly, in a fresh sandbox for each call.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), handler_host::Error> {
//! let source = "def handler(input): return {'sum': input['a'] + input['b']}";
//! let output = handler_host::execute("python", source, &serde_json::json!({"a": 1, "b": 2})).await?;
//! assert_eq!(output["sum"], 3);
//! # Ok(()) }
//! ```
//!
//! [`execute`] starts an interpreter for each call. A long-lived [`Host`] keeps confined processes ready, and
//! adds logs, cancellation, files and limits. The async functions need a tokio runtime with I/O and time enabled.
//!
//! The stable API is what these pages show. Hidden items serve the `handler` command, and change with it.

// Each folder imports only from those above it in this list, and from the files at the top.
mod language;

mod policy;

mod output;

mod request;

mod settings;

mod admission;

mod launch;

mod packages;

mod runtime;

mod host;

pub mod workspace;

pub mod session;

mod blocking;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod hex;
mod hint;
mod id;
mod json;
mod lock;

pub use admission::{Load, RunningCall, Tenant, WorkKind};
pub(crate) use blocking::blocking;
pub use error::{Error, ErrorKind};
pub use handler_sandbox::act_as_supervisor;
pub(crate) use hex::hex;
pub use hint::{Hint, Remedy};
pub use host::{
    Call, Canceller, HandlerDescription, Host, HostBuilder, env_check, execute, execute_blocking, standalone_wrapper,
};
pub use id::new_id;
pub use json::{Json, decode_text};
pub use language::Language;
pub(crate) use lock::lock;
pub use output::{Check, EnvCheck, LogChunk, LogStream, Outcome, OutputFile, Start, Usage};
pub use packages::PackageSet;
pub use policy::{Ceiling, Grants, Limits, NetGrant, Places, Policy, Protection, Runtime, SandboxMode, Secret, Style};
pub use request::{Request, RequestBody, TraceContext};
pub use runtime::wasi::run_plugin_compiler;
pub use settings::{Progress, Proxy};
