//! Internal to `handler`: JavaScript handlers that the host calls for itself, each joined to the library that it uses.
//!
//! A source is empty if a build with no network did not find that library's archive.

/// Turns TypeScript into JavaScript, with sucrase.
pub const TRANSPILER: &str = include_str!(concat!(env!("OUT_DIR"), "/transpile.js"));

/// Checks a value against a JSON Schema, with `@cfworker/json-schema`.
pub const VALIDATOR: &str = include_str!(concat!(env!("OUT_DIR"), "/validate.js"));

/// Changes whenever the transpiler does, so that no other version's output is taken from a cache.
pub const TRANSPILER_VERSION: &str = env!("TRANSPILER_VERSION");
