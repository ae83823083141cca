//! Starts a confined process tree, watches it and kills it. It knows no language.
//!
//! A [`Sandbox`] is a set of grants with its own supervisor. Each [`Tree`] spawned in it has its own scratch
//! space and cannot reach the others.
//!
//! This crate is internal to `handler`: its API may change in any release.

#[path = "../supervisor/abandoned.rs"]
mod abandoned;
mod broker;
mod embedded;
mod error;
mod files;
mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gauge;
mod layout;
mod outbox;
mod parent;
mod paths;
#[path = "../supervisor/protocol.rs"]
mod protocol;
mod sandbox;
mod socket;
mod spawner;
mod spec;
#[path = "../supervisor/status.rs"]
mod status;
#[allow(clippy::duplicate_mod, reason = "it is also a program of its own, with its own copy of the protocol")]
#[path = "../supervisor/main.rs"]
mod supervisor;
mod sys;
#[path = "../supervisor/tasks.rs"]
mod tasks;
#[cfg(test)]
mod tests;
mod tree;

pub use abandoned::{KEPT, abandoned_folders, hold_folder};
pub use broker::{Gate, Lacks};
pub use embedded::{act_as_supervisor, forker_library};
pub use error::{Error, ErrorKind};
pub use files::{Change, FileFacts, FileStream};
pub use parent::Parent;
pub use paths::{
    create_dir_without_links, leads_to_kernel, name_within_scratch, open_without_links, random_bytes, scratch_root,
};
pub use sandbox::{Closer, Command, Leader, Sandbox};
pub use spawner::{Child, Spawner};
pub use spec::{Grant, LateGrant, Layers, Network, Spec};
pub use sys::{async_fd, confine_to_computing, landlock_abi, owned_async_fd, prefer_huge_pages, unread_by_peer};
pub use tree::{Caps, End, Event, Tree, Usage};

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
