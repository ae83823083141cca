//! Internal to `handler`: one thin adapter for each protocol, over the one [`handler_host::Host`].
//!
//! An adapter only translates. It never spawns, times out or checks a grant.

mod accounts;
mod api;
mod budget;
mod calls;
mod catalog;
mod client;
mod connection;
mod counted_body;
mod descriptions;
mod dify;
mod e2b;
mod events;
mod guard;
mod handler_folder;
mod handler_names;
mod hints;
mod lambda;
mod listener;
mod mcp;
mod metrics;
mod openapi;
mod reload;
mod reply;
mod runs;
mod server;
mod sessions;
mod sidecar;
mod state_file;
#[cfg(feature = "temporal")]
pub mod temporal;
mod token;
mod traces;

pub use accounts::Account;
pub use catalog::{Catalog, Offered};
pub use listener::{Address, Listener, Stream};
pub use mcp::{McpAccess, Tools};
pub use reload::Configuration;
pub use runs::{History, Runs};
pub use server::Server;
pub use sidecar::{Options, Sidecar};
pub use state_file::{Contact, StateFile};
pub use token::Token;
pub use traces::SpanExport;
