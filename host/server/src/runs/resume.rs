//! Takes up what an earlier server left unfinished.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::Runs;
use super::drive::{Run, cut_off};
use super::live::Phase;
use crate::Sidecar;

impl Runs {
    /// Ends the runs that were cut off, and has those that were queued join the queue again. Await it once, before
    /// serving any request.
    ///
    /// `find_sidecar` gives the current sidecar of a tenant, or with None the operator's. It is kept.
    pub(crate) async fn resume(
        self: &Arc<Self>,
        find_sidecar: impl Fn(Option<&str>) -> Option<Arc<Sidecar>> + Send + Sync + 'static,
    ) {
        let is_first = self.find_sidecar.set(Box::new(find_sidecar)).is_ok();
        let (true, Ok(store), Some(operator)) = (is_first, &self.store, self.sidecar(None)) else { return };
        let unfinished = match store.unfinished().await {
            Ok(unfinished) => unfinished,
            Err(error) => return tracing::error!(cause = error.message, "cannot resume the stored runs"),
        };
        let (mut ending, mut queued, mut last_of_tenant) = (Vec::new(), 0, HashMap::new());
        for record in unfinished {
            let Ok(claim) = self.live.claim(&record.key) else { continue };
            claim.live.phase.send_replace(Phase::Stored);
            let mut run = Run {
                runs: self.clone(),
                draining: operator.draining.clone(),
                claim,
                record,
                secret_body: None,
                secrets: BTreeMap::new(),
                share: operator.admitted_bodies.empty_share(),
            };
            if run.record.started.is_some() {
                ending.push(run.claim.live.clone());
                operator.tasks.spawn(async move { run.finish(run.fail(cut_off())).await });
                continue;
            }
            // A tenant's runs go in one after another, which keeps their order, and only one tries a full queue.
            let turn = CancellationToken::new();
            let before = last_of_tenant.insert(run.record.key.tenant.clone(), turn.clone());
            operator.tasks.spawn(async move {
                let turn = turn.drop_guard();
                if let Some(before) = &before {
                    run.claim.live.cancel.run_until_cancelled(before.cancelled()).await;
                }
                let attempt = run.requeue().await;
                if let Some(attempt) = attempt {
                    drop(turn);
                    run.follow(attempt).await;
                } else if let Some(before) = before {
                    // A cancelled run must not let the next one jump the line.
                    drop(run);
                    before.cancelled().await;
                }
            });
            queued += 1;
        }
        if queued + ending.len() > 0 {
            tracing::info!(queued, cut_off = ending.len(), "resuming");
        }
        for live in ending {
            live.wait_for(|phase| matches!(phase, Phase::Unwritten(_) | Phase::Released)).await;
        }
    }
}
