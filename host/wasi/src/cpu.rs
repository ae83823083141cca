//! Holds a guest to a limit on processor time. A running guest yields at every tick, and is measured then.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use crate::Ending;
use crate::schedule::thread_cpu;

/// Processor time, on whichever threads it was spent.
#[derive(Default)]
pub(crate) struct Clock(AtomicU64);

impl Clock {
    /// Runs `work`, and adds the time that it takes.
    pub(crate) async fn time<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| self.add(|| work.as_mut().poll(context))).await
    }

    fn add<T>(&self, step: impl FnOnce() -> T) -> T {
        let before = thread_cpu();
        let done = step();
        self.0.fetch_add(thread_cpu().saturating_sub(before).as_nanos() as u64, Ordering::Relaxed);
        done
    }

    fn read(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed))
    }
}

/// Ends `guest` once it has taken more than `limit`. `host` has the part of its time that was the host's own work.
pub(crate) async fn limited(guest: impl Future<Output = Ending>, limit: Duration, host: &Clock) -> Ending {
    let (mut guest, whole) = (pin!(guest), Clock::default());
    poll_fn(|context| {
        let polled = whole.add(|| guest.as_mut().poll(context));
        if whole.read().saturating_sub(host.read()) > limit { Poll::Ready(Ending::CpuLimit) } else { polled }
    })
    .await
}
