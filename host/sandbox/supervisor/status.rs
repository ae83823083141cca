//! The text of `/proc/PID/status` and its like. Both the host and the supervisor are built with this file.

/// The fields of a process's memory in use: its own, what is swapped out, and what it shares.
pub(crate) const RESIDENT: [&str; 3] = ["RssAnon:", "VmSwap:", "RssShmem:"];

/// The number after `name` at the start of a line.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.trim_start().strip_prefix(name)?.split_ascii_whitespace().next()?.parse().ok())
}
