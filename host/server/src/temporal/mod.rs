//! A Temporal worker that serves the `run_handler` activity. Temporal queues, retries and distributes.
//!
//! It drives the SDK's core, which polls, counts slots and throttles heartbeats. The `Worker` of temporalio-sdk 1.1
//! above it never forgets a task's token, so it would grow with every activity.

mod activity;
mod connect;
mod payload;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use handler_host::{Error, ErrorKind, Host};
use temporalio_common::protos::coresdk::activity_task::activity_task::Variant;
use temporalio_common::worker::WorkerTaskTypes;
use temporalio_sdk_core::{CoreRuntime, PollError, RuntimeOptions, WorkerConfig, WorkerVersioningStrategy};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::activity::{Activities, HEARTBEAT, Recall};
pub use self::connect::{Target, Tls};
use crate::Catalog;

/// How long the failures of the calls that a drain has killed may take to reach Temporal.
const LAST_REPORTS: Duration = Duration::from_secs(5);
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What a worker serves, and how it stops.
#[derive(Debug, Clone)]
pub struct Options {
    /// The task queue to poll.
    pub task_queue: String,
    /// How long calls in flight may go on once the worker is told to stop.
    pub drain_timeout: Duration,
}

/// Serves until `stop` resolves, and lets calls finish until the drain's time is up or `stop` resolves again.
///
/// The caller shuts the host down afterwards.
pub async fn serve(
    host: Host,
    catalog: Catalog,
    target: &Target,
    options: &Options,
    mut stop: impl AsyncFnMut(),
) -> Result<(), Error> {
    let runtime = RuntimeOptions::builder().disable_environment_info(true).build().map_err(cannot_start)?;
    let runtime = CoreRuntime::new_assume_tokio(runtime).map_err(cannot_start)?;
    let (address, namespace, task_queue) = (&target.address, &target.namespace, &options.task_queue);
    let slots = host.load().slots;
    let config = WorkerConfig::builder()
        .namespace(namespace)
        .task_queue(task_queue)
        .task_types(WorkerTaskTypes::activity_only())
        .max_outstanding_activities(slots)
        .default_heartbeat_throttle_interval(HEARTBEAT)
        .max_heartbeat_throttle_interval(HEARTBEAT)
        .versioning_strategy(WorkerVersioningStrategy::None { build_id: format!("handler-{VERSION}") });
    let (worker, max_payload) = tokio::select! {
        connected = connect::connect(target, &runtime, config.build().map_err(cannot_start)?) => connected?,
        () = stop() => return Ok(()),
    };
    tracing::info!(address, namespace, task_queue, slots, max_payload, version = VERSION, "polling");

    let activities = Arc::new(Activities { worker, host, catalog, max_payload, abandon: CancellationToken::new() });
    let mut cancelled = 0;
    let drain = async {
        stop().await;
        activities.worker.initiate_shutdown();
        tracing::info!(calls = activities.host.calls().len(), "draining");
        tokio::select! {
            () = sleep(options.drain_timeout) => {}
            () = stop() => {}
        }
        cancelled = activities.host.calls().len();
        activities.abandon.cancel();
        sleep(LAST_REPORTS).await;
    };
    tokio::select! {
        polled = poll(&activities) => polled.map_err(|status| target.refused(&status))?,
        () = drain => {}
    }
    tracing::info!(cancelled, "stopped");
    Ok(())
}

/// Starts and cancels attempts until the worker has shut down and the last one is reported.
async fn poll(activities: &Arc<Activities>) -> Result<(), temporalio_client::tonic::Status> {
    let (mut attempts, mut recalls) = (JoinSet::new(), HashMap::new());
    loop {
        let task = match activities.worker.poll_activity_task().await {
            Ok(task) => task,
            Err(PollError::ShutDown) => break,
            Err(PollError::TonicError(status)) => return Err(status),
        };
        while let Some(ended) = attempts.try_join_next() {
            ended.iter().for_each(|token| drop(recalls.remove(token)));
        }
        match task.variant {
            Some(Variant::Start(start)) => {
                let (activities, token, recall) = (activities.clone(), task.task_token, Arc::new(Recall::default()));
                recalls.insert(token.clone(), recall.clone());
                attempts.spawn(async move {
                    activities.attempt(&token, start, &recall).await;
                    token
                });
            }
            Some(Variant::Cancel(cancel)) => {
                if let Some(recall) = recalls.get(&task.task_token) {
                    recall.give(cancel.reason());
                }
            }
            None => {}
        }
    }
    while attempts.join_next().await.is_some() {}
    activities.worker.shutdown().await;
    Ok(())
}

fn cannot_start(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, format!("cannot start the Temporal worker: {why}"))
}
