//! The trace context in a request's headers. The task that answers the request holds it, so no route need pass it on.

use axum::extract::Request;
use axum::http::HeaderMap;
use axum::middleware::Next;
use axum::response::Response;
use handler_host::TraceContext;

tokio::task_local! {
    static CONTEXT: Option<TraceContext>;
}

pub(crate) async fn layer(request: Request, next: Next) -> Response {
    within(from_headers(request.headers()), next.run(request)).await
}

/// Makes `context` the parent of the calls that `work` starts. A task that it spawns does not inherit that.
pub(crate) fn within<F: Future>(context: Option<TraceContext>, work: F) -> impl Future<Output = F::Output> {
    CONTEXT.scope(context, work)
}

pub(crate) fn current() -> Option<TraceContext> {
    CONTEXT.try_with(Clone::clone).ok().flatten()
}

/// The standard has a header that is not valid ignored. A `tracestate` may come in pieces, and a `traceparent` may not.
pub(crate) fn from_headers(headers: &HeaderMap) -> Option<TraceContext> {
    let mut parents = headers.get_all("traceparent").iter();
    let parent: TraceContext = parents.next().filter(|_| parents.next().is_none())?.to_str().ok()?.parse().ok()?;
    let pieces: Option<Vec<_>> = headers.get_all("tracestate").iter().map(|piece| piece.to_str().ok()).collect();
    pieces.and_then(|pieces| parent.with_tracestate(&pieces.join(",")).ok()).or(Some(parent))
}
