//! Every released public item of the library, hidden ones included. Nothing here runs: a break fails to compile.
//!
//! Add to these lists when an item is released. A line that has to change means that a caller's code has to change.
#![allow(dead_code, reason = "compiling is the test")]

#[macro_use]
mod macros;

mod calls;
mod cells;
mod errors;
mod host;
mod json;
mod policy;
mod requests;
mod sandbox;
mod session;
#[cfg(feature = "ssh")]
mod ssh;
mod workspace;
