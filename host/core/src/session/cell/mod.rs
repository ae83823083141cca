//! Cells: code that runs in an interpreter which is kept, so that its variables last.

mod context;
mod interpreter;
mod named;
mod progress;
mod reply;
mod request;
mod run;

pub use context::Context;
pub(super) use context::Contexts;
pub(super) use progress::LastCell;
pub use progress::RunningCell;
pub use reply::{CellEvent, CellReply, Display};
pub use request::Cell;
