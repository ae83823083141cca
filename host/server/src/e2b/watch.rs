//! Watches of a folder, as a stream or for a client that polls.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Extension, Router};
use futures_util::stream;
use handler_host::session::{FileChange, FileChangeKind, FileWatch};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::connect::{Pace, frame, only_message};
use super::failure::Failure;
use super::filesystem::About;
use super::registry::{Live, lock};
use super::{Answer, ok, parse};

const MAX_WATCHERS: usize = 32;
/// A poll waits this long for a change that is on its way, as its client may just have made one.
const QUIET: Duration = Duration::from_millis(25);
/// What one poll may take, in a folder that never falls quiet. The rest waits for the next.
const MAX_POLL: (usize, Duration) = (4096, Duration::from_millis(250));

/// Unread changes wait in the sandbox, where the kernel bounds them. A watch that has failed stays so.
pub(super) type Watcher = tokio::sync::Mutex<Result<FileWatch, Failure>>;

pub(super) fn routes() -> Router {
    Router::new()
        .route("/filesystem.Filesystem/WatchDir", post(follow))
        .route("/filesystem.Filesystem/CreateWatcher", post(create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(remove))
}

#[derive(Deserialize)]
struct Named {
    #[serde(rename = "watcherId")]
    id: String,
}

fn event(FileChange { name, kind, .. }: FileChange) -> Value {
    let kind = match kind {
        FileChangeKind::Created => "EVENT_TYPE_CREATE",
        FileChangeKind::Written => "EVENT_TYPE_WRITE",
        FileChangeKind::Removed => "EVENT_TYPE_REMOVE",
        FileChangeKind::Renamed => "EVENT_TYPE_RENAME",
        _ => "EVENT_TYPE_CHMOD",
    };
    json!({"name": name.to_string_lossy(), "type": kind})
}

async fn follow(live: Extension<Arc<Live>>, headers: HeaderMap, body: Bytes) -> Answer {
    let (pace, About { path, recursive, .. }) = (Pace::of(&headers)?, only_message(body).await?);
    let changes = stream::unfold(live.sandbox.watch(&path, recursive).await?, |mut watch| async move {
        let change = watch.next().await.transpose()?;
        Some((change.map(|change| frame(&json!({"filesystem": event(change)}))).map_err(Failure::from), watch))
    });
    Ok(pace.answer(&json!({"start": {}}), changes, &json!({"keepalive": {}})))
}

async fn create(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let About { path, recursive, .. } = parse(body).await?;
    let (watch, id) = (live.sandbox.watch(&path, recursive).await?, handler_host::new_id());
    let mut watchers = lock(&live.watchers);
    if watchers.len() >= MAX_WATCHERS {
        let message = format!("a sandbox may have {MAX_WATCHERS} watchers, so stop one first");
        return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
    }
    watchers.insert(id.clone(), Arc::new(Watcher::new(Ok(watch))));
    ok(&json!({"watcherId": id}))
}

fn no_watcher() -> Failure {
    Failure::not_found("there is no such watcher")
}

async fn poll(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let Named { id } = parse(body).await?;
    let watcher = lock(&live.watchers).get(&id).cloned().ok_or_else(no_watcher)?;
    let (mut state, mut events, started) = (watcher.lock().await, Vec::new(), Instant::now());
    while events.len() < MAX_POLL.0
        && started.elapsed() < MAX_POLL.1
        && let Ok(watch) = &mut *state
    {
        match timeout(QUIET, watch.next()).await {
            Ok(Ok(Some(change))) => events.push(event(change)),
            Ok(Err(error)) => *state = Err(error.into()),
            Ok(Ok(None)) | Err(_) => break,
        }
    }
    match &*state {
        Err(failure) if events.is_empty() => Err(failure.clone()),
        _ => ok(&json!({"events": events})),
    }
}

async fn remove(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let Named { id } = parse(body).await?;
    lock(&live.watchers).remove(&id).ok_or_else(no_watcher)?;
    ok(&json!({}))
}
