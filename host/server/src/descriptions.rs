//! The named handlers with their schemas, for the lists that callers and models read.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use handler_host::{Error, HandlerDescription, Host, Language, Request, RequestBody};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};

use crate::Catalog;
use crate::calls::shown_cause;

/// How long a handler is waited for. One that is still loading or installing then has its schemas in a later list.
const PATIENCE: Duration = Duration::from_secs(10);
/// Loading takes slots from calls.
const AT_ONCE: usize = 4;
/// After this long, a load lets the next one start.
const TURN: Duration = Duration::from_secs(1);

/// The loads in flight. Each handler has at most one, however many callers ask and hang up.
#[derive(Debug)]
pub(crate) struct Loads {
    by_name: Mutex<HashMap<String, Load>>,
    turns: Semaphore,
}

#[derive(Debug, Clone)]
struct Load {
    deadline: Instant,
    found: watch::Receiver<Option<HandlerDescription>>,
}

impl Default for Loads {
    fn default() -> Self {
        Self { by_name: Mutex::default(), turns: Semaphore::new(AT_ONCE) }
    }
}

impl Loads {
    fn by_name(&self) -> MutexGuard<'_, HashMap<String, Load>> {
        self.by_name.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Catalog {
    /// A named handler as it describes itself. One that cannot be loaded has only its name and its opening comment.
    pub(crate) async fn describe(&self, host: &Host, name: &str) -> HandlerDescription {
        let mut body = RequestBody::default();
        body.handler = Some(name.into());
        let Ok(request) = self.resolve(body).await else { return named(name) };
        let unloaded = HandlerDescription::unloaded(&request);
        let start = || self.start_load(host.clone(), name.to_owned(), request);
        let mut load = self.loads().by_name().entry(name.into()).or_insert_with(start).clone();
        let found = timeout_at(load.deadline, load.found.wait_for(Option::is_some)).await;
        found.ok().and_then(|found| found.ok()?.clone()).unwrap_or(unloaded)
    }

    fn start_load(&self, host: Host, name: String, request: Request) -> Load {
        let (catalog, (sender, found)) = (self.clone(), watch::channel(None));
        tokio::spawn(async move {
            let turn = catalog.loads().turns.acquire().await;
            let mut loading = std::pin::pin!(host.describe(request));
            let early = timeout(TURN, &mut loading).await;
            drop(turn);
            let described = match early {
                Ok(described) => described,
                Err(_) => loading.await,
            };
            catalog.loads().by_name().remove(&name);
            match described {
                Ok(description) => drop(sender.send(Some(description))),
                Err(error) => {
                    let (outcome, cause) = (error.kind.as_str(), shown_cause(&error));
                    tracing::warn!(handler = name, outcome, cause, "no schemas");
                }
            }
        });
        Load { deadline: Instant::now() + PATIENCE, found }
    }

    /// Every named handler, in order of name.
    pub(crate) async fn describe_all(&self, host: &Host) -> Result<Vec<(Language, HandlerDescription)>, Error> {
        let handlers = self.handlers().await?;
        let found = join_all(handlers.iter().map(|(name, _)| self.describe(host, name))).await;
        Ok(handlers.into_iter().map(|(_, language)| language).zip(found).collect())
    }
}

fn named(name: &str) -> HandlerDescription {
    let mut description = HandlerDescription::default();
    description.name = name.into();
    description
}
