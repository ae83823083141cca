//! What the library's tests share.

use std::time::{Duration, Instant, SystemTime};

use handler_host::{ErrorKind, Language, Outcome, Request};

pub(crate) fn python(source: &str) -> Request {
    Request::new(Language::Python, source)
}

pub(crate) fn kind(outcome: &Outcome) -> Option<ErrorKind> {
    outcome.error.as_ref().map(|error| error.kind)
}

/// Text that no other process has in its command line.
pub(crate) fn marker() -> String {
    format!("marker-{}-{}", std::process::id(), SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos())
}

pub(crate) fn is_running(marker: &str) -> bool {
    let mut commands =
        std::fs::read_dir("/proc").unwrap().filter_map(|entry| std::fs::read(entry.ok()?.path().join("cmdline")).ok());
    commands.any(|command| String::from_utf8_lossy(&command).contains(marker))
}

/// Waits until the condition holds. The bound only guards against a hang.
pub(crate) async fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(60), "the condition never held");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
