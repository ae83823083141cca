//! The errors for limits that a call has passed.

use crate::error::size;
use crate::{Error, ErrorKind, Hint, Limits, Remedy};

/// The type of a `timeout` that is for processor time.
pub(crate) const CPU_LIMIT: &str = "CpuLimit";

pub(crate) fn memory_error(limits: &Limits) -> Error {
    Error::new(ErrorKind::MemoryLimit, format!("the call used more than its {} of memory", size(limits.memory)))
        .with_remedies([Remedy::MoreMemory(limits.memory)])
}

pub(crate) fn cpu_error(limits: &Limits) -> Error {
    let limit = humantime::format_duration(limits.cpu_time.unwrap_or_default());
    let cause = "the time of every thread and child process counts, and waiting does not";
    Error::new(ErrorKind::Timeout, format!("the code used more than its {limit} of processor time"))
        .with_type(CPU_LIMIT)
        .explain(Hint::new(cause, [Remedy::Raise("cpu_time"), Remedy::advice("do less work at a time")]))
}

pub(crate) fn scratch_error(limit: u64) -> Error {
    Error::new(ErrorKind::OutputLimit, format!("the call wrote more than its {} of scratch space", size(limit)))
        .with_type("ScratchLimit")
        .with_remedies([Remedy::Raise("max_scratch"), Remedy::Write(None)])
}

pub(crate) fn too_large(what: &str, length: u64, limit: u64) -> Error {
    Error::new(ErrorKind::OutputLimit, format!("{what} is {length} bytes, past the limit of {}", size(limit)))
        .with_remedies([Remedy::Raise("max_output"), Remedy::advice("write a file")])
}
