//! Bounds the memory that the bodies of requests and responses take, in all.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use handler_host::{Error, ErrorKind, Request};
use tokio::sync::Notify;

/// How much of each body is outside the budget, so that large bodies cannot lock small calls out.
const UNCOUNTED: u64 = 64 << 10;
/// How long output waits for room. Its call has run, so that is better than failing at once.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Budget {
    limit: u64,
    used: Mutex<u64>,
    freed: Notify,
    /// The budget that this is a part of.
    whole: Option<Arc<Self>>,
}

/// One exchange's part of a budget: the larger of its request and its response. Dropping it gives that back.
pub(crate) struct Share {
    budget: Arc<Budget>,
    /// Changes only under the budget's lock.
    held: AtomicU64,
    uncounted: u64,
}

impl Budget {
    pub(crate) fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: Mutex::new(0), freed: Notify::new(), whole: None })
    }

    /// A budget for one tenant, which may take half of this one.
    pub(crate) fn part(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { limit: self.limit / 2, used: Mutex::new(0), freed: Notify::new(), whole: Some(self.clone()) })
    }

    fn freed(&self) -> &Notify {
        &self.whole.as_deref().unwrap_or(self).freed
    }

    /// Changes what one share holds. A share that is alone always fits, or no retry could ever succeed.
    fn change(&self, used: &mut u64, held: u64, wanted: u64, must_fit: bool) -> bool {
        let others = *used - held;
        let fits = |total: &u64| !must_fit || others == 0 || *total <= self.limit;
        let Some(total) = others.checked_add(wanted).filter(fits) else { return false };
        if self.whole.as_ref().is_some_and(|whole| !whole.change(&mut whole.used(), held, wanted, must_fit)) {
            return false;
        }
        *used = total;
        true
    }

    pub(crate) fn empty_share(self: &Arc<Self>) -> Arc<Share> {
        Arc::new(Share { budget: self.clone(), held: AtomicU64::new(0), uncounted: UNCOUNTED })
    }

    /// For an exchange whose connection has used up its allowance for small bodies.
    pub(crate) fn fully_counted_share(self: &Arc<Self>) -> Arc<Share> {
        Arc::new(Share { budget: self.clone(), held: AtomicU64::new(0), uncounted: 0 })
    }

    fn used(&self) -> MutexGuard<'_, u64> {
        self.used.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Share {
    /// Grows to cover a body of this length. It never waits: the error is `overloaded`.
    pub(crate) fn cover(&self, length: u64) -> Result<(), Error> {
        if self.grow(length, true) {
            return Ok(());
        }
        Err(overloaded("too many large bodies are in memory at once"))
    }

    /// As [`Self::cover`], but it gives other clients some time to read their responses.
    pub(crate) async fn wait_to_cover(&self, length: u64) -> Result<(), Error> {
        let wait = async {
            loop {
                let freed = self.budget.freed().notified();
                if self.grow(length, true) {
                    return;
                }
                freed.await;
            }
        };
        tokio::time::timeout(PATIENCE, wait).await.map_err(|_| {
            overloaded(&format!(
                "there is no room for {length} bytes of output, as too many large bodies are in memory"
            ))
        })
    }

    /// Counts a body that can no longer be refused, even past the limit.
    pub(crate) fn charge(&self, length: u64) {
        self.grow(length, false);
    }

    /// Has a call's output counted in this share before the host takes it in.
    pub(crate) fn count_output(self: &Arc<Self>, request: Request) -> Request {
        let share = self.clone();
        request.reserve_output(move |length| {
            let share = share.clone();
            async move { share.wait_to_cover(length).await }
        })
    }

    /// Whether a body of this length is outside the budget.
    pub(crate) fn is_free(&self, length: u64) -> bool {
        length <= self.uncounted
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.load(Ordering::Relaxed) == 0
    }

    fn grow(&self, length: u64, must_fit: bool) -> bool {
        let wanted = length.saturating_sub(self.uncounted);
        if wanted <= self.held.load(Ordering::Relaxed) {
            return true;
        }
        let mut used = self.budget.used();
        let held = self.held.load(Ordering::Relaxed);
        let has_grown = self.budget.change(&mut used, held, wanted.max(held), must_fit);
        if has_grown {
            self.held.store(wanted.max(held), Ordering::Relaxed);
        }
        has_grown
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if !self.is_empty() {
            self.budget.change(&mut self.budget.used(), *self.held.get_mut(), 0, false);
            self.budget.freed().notify_waiters();
        }
    }
}

fn overloaded(message: &str) -> Error {
    Error::new(ErrorKind::Overloaded, message).with_hint("retry shortly")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FREE: u64 = 65_536;

    #[test]
    fn a_small_body_needs_no_budget() {
        let budget = Budget::new(0);
        let (share, large) = (budget.empty_share(), budget.empty_share());
        large.charge(FREE + 1);
        assert_eq!(share.cover(FREE), Ok(()));
        assert!(share.is_empty());
        assert_eq!(share.cover(FREE + 1).unwrap_err().kind, ErrorKind::Overloaded);
    }

    #[test]
    fn a_body_is_counted_once_as_it_grows_and_until_it_is_dropped() {
        let budget = Budget::new(100);
        let (first, second) = (budget.empty_share(), budget.empty_share());
        for length in [30, 60, 60, 10] {
            assert_eq!(first.cover(FREE + length), Ok(()));
        }
        assert!(second.cover(FREE + 41).is_err());
        assert_eq!(second.cover(FREE + 40), Ok(()));
        drop(first);
        let third = budget.empty_share();
        assert!(third.cover(FREE + 61).is_err());
        assert_eq!(third.cover(FREE + 60), Ok(()));
    }

    #[tokio::test]
    async fn output_waits_for_room_and_always_fits_alone() {
        let budget = Budget::new(100);
        let (first, second) = (budget.empty_share(), budget.empty_share());
        assert_eq!(first.cover(FREE + 1), Ok(()));
        let mut waiting = std::pin::pin!(second.wait_to_cover(FREE + 1000));
        assert!(futures_util::poll!(&mut waiting).is_pending());
        drop(first);
        assert_eq!(waiting.await, Ok(()));
        assert!(budget.empty_share().cover(FREE + 1).is_err());
    }
}
