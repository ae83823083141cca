//! Sends spans to an OTLP receiver in batches. Calls only add to a bounded queue, so a slow receiver loses spans and
//! holds up nothing.

use std::collections::VecDeque;
use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use reqwest::Client;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::otlp::{self, Span};
use super::settings::{Sampler, Settings};

/// How long the last spans may take when the server ends.
const LAST_SPANS: Duration = Duration::from_secs(2);
/// The pauses before a batch is sent again.
const RETRY_SECONDS: [u64; 3] = [1, 2, 4];
const MAX_RETRY_SECONDS: u64 = 30;
const MAX_ANSWER: usize = 64 << 10;

/// One for the process, as the log is, so that it outlasts a reload.
static QUEUE: OnceLock<Queue> = OnceLock::new();

/// None unless spans are exported.
pub(super) fn queue() -> Option<&'static Queue> {
    QUEUE.get()
}

pub(super) struct Queue {
    pub(super) sampler: Sampler,
    spans: Mutex<VecDeque<Span>>,
    max_spans: usize,
    max_batch: usize,
    has_batch: Notify,
    dropped: AtomicUsize,
}

impl Queue {
    pub(super) fn push(&self, span: Span) {
        let mut spans = self.spans();
        if spans.len() == self.max_spans {
            self.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        spans.push_back(span);
        if spans.len() == self.max_batch {
            self.has_batch.notify_one();
        }
    }

    fn take_batch(&self) -> Vec<Span> {
        let mut spans = self.spans();
        let count = spans.len().min(self.max_batch);
        spans.drain(..count).collect()
    }

    fn spans(&self) -> MutexGuard<'_, VecDeque<Span>> {
        self.spans.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn report_dropped(&self) {
        let spans = self.dropped.swap(0, Ordering::Relaxed);
        if spans > 0 {
            tracing::warn!(spans, "the receiver of spans fell behind, and spans were dropped");
        }
    }
}

/// The export of a span for each call that this process serves.
pub struct SpanExport {
    queue: &'static Queue,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl SpanExport {
    /// Starts it if the `OTEL_*` variables ask for that. If they cannot be followed, it logs why and gives none.
    pub fn from_env() -> Option<Self> {
        let started = Settings::from_env().and_then(|settings| settings.map(Self::start).transpose());
        started.inspect_err(|cause| tracing::warn!(cause, "spans are not exported")).ok().flatten()
    }

    fn start(settings: Settings) -> Result<Self, String> {
        let client = client(&settings).map_err(|why| format!("cannot set up HTTP: {}", causes(why)))?;
        // The rest of the URL may hold a credential.
        tracing::info!(receiver = settings.url.origin().ascii_serialization(), "exporting spans");
        let queue = QUEUE.get_or_init(|| Queue {
            sampler: settings.sampler,
            spans: Mutex::default(),
            max_spans: settings.max_queue,
            max_batch: settings.max_batch,
            has_batch: Notify::new(),
            dropped: AtomicUsize::new(0),
        });
        let stop = CancellationToken::new();
        let sender = Sender { client, settings, stop: stop.clone() };
        Ok(Self { queue, stop, task: AbortOnDropHandle::new(tokio::spawn(sender.run(queue))) })
    }

    /// Sends the last spans, and waits briefly for that.
    pub async fn finish(self) {
        self.stop.cancel();
        if timeout(LAST_SPANS, self.task).await.is_err() {
            tracing::warn!("the receiver of spans did not take the last ones in time");
        }
        self.queue.report_dropped();
    }
}

fn client(settings: &Settings) -> reqwest::Result<Client> {
    #[allow(deprecated, reason = "the other provider needs a C toolchain of its own")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = Client::builder()
        .user_agent(concat!("handler/", env!("CARGO_PKG_VERSION")))
        .default_headers(settings.headers.clone())
        // A redirect would carry the headers to a host that nobody named.
        .redirect(reqwest::redirect::Policy::none())
        .timeout(settings.timeout);
    // Plain HTTP must work in an image that has no certificates.
    if settings.url.scheme() == "http" { builder.tls_certs_only([]).build() } else { builder.build() }
}

struct Sender {
    client: Client,
    settings: Settings,
    stop: CancellationToken,
}

struct Failure {
    cause: String,
    /// The least pause before another try, in seconds. None if that would not help, or could repeat the spans.
    retry_after: Option<u64>,
}

impl Sender {
    async fn run(self, queue: &Queue) {
        loop {
            let is_last = tokio::select! {
                () = self.stop.cancelled() => true,
                () = queue.has_batch.notified() => false,
                () = sleep(self.settings.delay) => false,
            };
            loop {
                let batch = queue.take_batch();
                let spans = batch.len();
                if spans > 0
                    && let Err(cause) = self.send(batch).await
                {
                    tracing::warn!(spans, cause, "cannot export spans");
                }
                queue.report_dropped();
                if spans < queue.max_batch {
                    break;
                }
            }
            if is_last {
                return;
            }
        }
    }

    async fn send(&self, batch: Vec<Span>) -> Result<(), String> {
        let body = Bytes::from(otlp::encode(&self.settings.resource, batch));
        let mut pauses = RETRY_SECONDS.into_iter();
        loop {
            let Err(Failure { cause, retry_after }) = self.post(body.clone()).await else { return Ok(()) };
            let Some((ours, theirs)) = pauses.next().zip(retry_after).filter(|_| !self.stop.is_cancelled()) else {
                return Err(cause);
            };
            let pause = Duration::from_secs(ours.max(theirs).min(MAX_RETRY_SECONDS));
            self.stop.run_until_cancelled(sleep(pause)).await;
        }
    }

    async fn post(&self, body: Bytes) -> Result<(), Failure> {
        let request = self.client.post(self.settings.url.clone()).header(CONTENT_TYPE, "application/x-protobuf");
        let failed = |why: reqwest::Error| Failure { retry_after: why.is_connect().then_some(0), cause: causes(why) };
        let mut response = request.body(body).send().await.map_err(failed)?;
        let status = response.status();
        let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        // Reading to the end keeps the connection. The text stays out of the log, as it may quote a header.
        let mut answer = Vec::new();
        while let Ok(Some(piece)) = response.chunk().await {
            answer.extend(piece.into_iter().take(MAX_ANSWER - answer.len()));
        }
        if status.is_success() {
            if let spans @ 1.. = otlp::rejected_spans(&answer) {
                tracing::warn!(spans, "the receiver rejected some spans");
            }
            return Ok(());
        }
        let retry_after = matches!(status.as_u16(), 429 | 502..=504).then_some(asked.unwrap_or(0));
        Err(Failure { cause: format!("the receiver answered {status}"), retry_after })
    }
}

fn causes(error: reqwest::Error) -> String {
    let error = error.without_url();
    let sources = std::iter::successors(error.source(), |&cause| cause.source());
    sources.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}
