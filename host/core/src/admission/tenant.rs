//! One of the parties that share a host.

use std::sync::Arc;

use crate::Error;

/// A party whose work a host keeps apart from others', and takes in turn with theirs. See [`crate::Host::for_tenant`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Tenant {
    pub(crate) name: Arc<str>,
    pub(super) concurrency: Option<usize>,
    pub(super) queue: Option<usize>,
    /// Orders the handles of one tenant, so that revoking one also revokes those before it.
    pub(super) serial: u64,
}

impl Tenant {
    /// A name has 1 to 64 letters, digits, `_` and `-`, as it is also that of a folder.
    pub fn new(name: &str) -> Result<Self, Error> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=64).contains(&name.len()) || !name.bytes().all(allowed) {
            let shown = &name[..name.floor_char_boundary(80)];
            return Err(Error::invalid_request(format!("{shown:?} cannot be the name of a tenant"))
                .with_hint("use 1 to 64 letters, digits, '_' and '-'"));
        }
        Ok(Self { name: name.into(), concurrency: None, queue: None, serial: 0 })
    }

    /// Sets how many of the host's slots it may hold at once. The default is all of them, and the least is 1.
    pub fn concurrency(mut self, calls: usize) -> Self {
        self.concurrency = Some(calls.max(1));
        self
    }

    /// Sets how many of its calls may wait for a slot. The default is the host's own limit.
    pub fn queue(mut self, calls: usize) -> Self {
        self.queue = Some(calls);
        self
    }
}
