//! Starts a confined process tree, watches it and kills it. It knows no language.
//!
//! This crate is internal to `handler`: its API may change in any release.

mod paths;

pub use paths::{create_dir_without_links, name_within_scratch, open_without_links, random_bytes, scratch_root};
