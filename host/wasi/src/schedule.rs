//! Where a guest runs.
//!
//! Most calls take less time than handing them to another thread would, so a guest starts on its caller's. Once it
//! waits, touches a file or has run for two ticks, it moves to a thread of its own. There it may block, and the kernel
//! shares the processors between it, other guests and the caller's runtime.

use std::io;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::oneshot;

use crate::interrupt::GuestThread;
use crate::ticker::Ticking;

/// One tick could come at once, so two make sure of a whole one.
pub(crate) const TICKS_ON_THE_CALLERS_THREAD: u64 = 2;
/// How long a stopped guest may take to let go. Only a system call that no signal interrupts takes that long.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) struct Ran<T> {
    /// `None` if the guest was stopped.
    pub(crate) output: Option<T>,
    pub(crate) cpu: Option<Duration>,
}

/// Runs `guest` until it ends, `stop` completes or this future is dropped.
pub(crate) async fn run<T: Send + 'static>(
    guest: impl Future<Output = T> + Send + 'static,
    stop: impl Future<Output = ()>,
) -> io::Result<Ran<T>> {
    let ticking = Ticking::start()?;
    let mut guest = Box::pin(guest);
    let started = thread_cpu();
    // No waker is needed, as a guest that is not done is polled again straight away.
    let first_poll = guest.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    let cpu_so_far = thread_cpu() - started;
    if let Poll::Ready(output) = first_poll {
        return Ok(Ran { output: Some(output), cpu: Some(cpu_so_far) });
    }

    let (keep_going, stopped) = oneshot::channel::<()>();
    let (report, mut ran) = oneshot::channel();
    let runtime = tokio::runtime::Handle::current();
    let thread = std::thread::Builder::new().name("wasi-guest".into()).spawn(move || {
        let output = runtime.block_on(async move {
            tokio::select! {
                biased;
                _ = stopped => None,
                output = guest => Some(output),
            }
        });
        let _ = report.send(Ran { output, cpu: Some(cpu_so_far + thread_cpu()) });
    })?;
    let thread = GuestThread::new(thread, ticking);
    tokio::select! {
        biased;
        ran = &mut ran => {
            thread.detach();
            ran.map_err(|_| io::Error::other("the guest's thread panicked"))
        }
        () = stop => {
            drop((keep_going, thread));
            let ran = tokio::time::timeout(GRACE, ran).await.ok().and_then(Result::ok);
            Ok(Ran { output: None, cpu: ran.and_then(|ran| ran.cpu) })
        }
    }
}

/// Moves the guest to its own thread, if it is not there yet, before something that may block.
pub(crate) async fn leave_callers_thread() {
    let mut yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

pub(crate) fn thread_cpu() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
