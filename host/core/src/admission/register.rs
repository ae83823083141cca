//! The work in flight, by tenant, and whose turn it is for a slot.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::RunningCall;

/// A tenant's name, or none for the operator.
pub(super) type Owner = Option<Arc<str>>;

pub(super) struct Entry {
    pub(super) call: RunningCall,
    pub(super) admitted: Instant,
    pub(super) cancel: CancellationToken,
}

pub(super) struct Waiter {
    pub(super) id: String,
    /// That of the handle that it came through.
    pub(super) serial: u64,
    pub(super) wake: oneshot::Sender<()>,
}

/// One owner's work.
#[derive(Default)]
pub(super) struct Group {
    pub(super) calls: HashMap<String, Entry>,
    /// In order of arrival.
    pub(super) waiting: BTreeMap<u64, Waiter>,
    /// How many slots it may hold.
    pub(super) concurrency: usize,
    /// Its handles up to this serial are revoked.
    pub(super) revoked: u64,
    running: usize,
    is_in_line: bool,
}

#[derive(Default)]
pub(super) struct Register {
    pub(super) groups: HashMap<Owner, Group>,
    pub(super) free_slots: usize,
    /// The work in flight, and the number of groups that have any.
    pub(super) total: usize,
    pub(super) busy_groups: usize,
    pub(super) closed: bool,
    /// The groups that could use a slot. It is empty while one is free.
    line: VecDeque<Owner>,
    last_number: u64,
}

impl Group {
    fn wants_slot(&self) -> bool {
        !self.waiting.is_empty() && self.running < self.concurrency
    }
}

impl Register {
    pub(super) fn with_slots(free_slots: usize) -> Self {
        Self { free_slots, ..Self::default() }
    }

    /// Each is larger than the last.
    pub(super) fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn group(&mut self, owner: &Owner) -> &mut Group {
        self.groups.entry(owner.clone()).or_default()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.groups.values().flat_map(|group| group.calls.values())
    }

    pub(super) fn insert(&mut self, owner: &Owner, entry: Entry) {
        let group = self.group(owner);
        group.calls.insert(entry.call.id.clone(), entry);
        let is_first = group.calls.len() == 1;
        self.busy_groups += usize::from(is_first);
        self.total += 1;
    }

    /// Gives its place among its group's waiters. It is woken at once if a slot is free for it.
    pub(super) fn wait(&mut self, owner: &Owner, waiter: Waiter) -> u64 {
        let place = self.next_number();
        self.group(owner).waiting.insert(place, waiter);
        self.hand_out_slots(owner);
        place
    }

    pub(super) fn remove(&mut self, owner: &Owner, id: &str, place: Option<u64>) {
        let group = self.group(owner);
        place.and_then(|place| group.waiting.remove(&place));
        let Some(entry) = group.calls.remove(id) else { return };
        let (freed, was_last) = (usize::from(!entry.call.queued), group.calls.is_empty());
        group.running -= freed;
        self.free_slots += freed;
        self.busy_groups -= usize::from(was_last);
        self.total -= 1;
        self.hand_out_slots(owner);
    }

    /// One slot goes to each group in line, which then goes to the back. Only `changed` can be missing from the line.
    fn hand_out_slots(&mut self, changed: &Owner) {
        self.join_line(changed);
        while self.free_slots > 0
            && let Some(owner) = self.line.pop_front()
        {
            let group = self.group(&owner);
            group.is_in_line = false;
            if group.wants_slot()
                && let Some((_, waiter)) = group.waiting.pop_first()
                && let Some(entry) = group.calls.get_mut(&waiter.id)
            {
                entry.call.queued = false;
                group.running += 1;
                self.free_slots -= 1;
                // One that has stopped waiting gives the slot back with its ticket.
                let _ = waiter.wake.send(());
            }
            self.join_line(&owner);
        }
    }

    fn join_line(&mut self, owner: &Owner) {
        let group = self.group(owner);
        if group.wants_slot() && !std::mem::replace(&mut group.is_in_line, true) {
            self.line.push_back(owner.clone());
        }
    }
}
