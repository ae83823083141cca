//! What comes out of a call: its outcome, its logs and its files, with secrets masked.

mod check;
pub(crate) mod file_type;
pub(crate) mod files;
pub(crate) mod limits;
pub(crate) mod logs;
pub(crate) mod mask;
pub(crate) mod names;
mod outcome;
mod redact;

pub use self::check::{Check, EnvCheck};
pub use self::logs::{LogChunk, LogStream};
pub(crate) use self::outcome::base64_size;
pub use self::outcome::{Outcome, OutputFile, Start, Usage};
