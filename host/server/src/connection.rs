//! One client's connection, and its time limits.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};

use crate::accounts::Accounts;
use crate::client::upgrade::Upgraded;
use crate::client::{self, Peer};
use crate::{Sidecar, Stream, e2b};

/// Bounds a request's headers, and so what a connection holds before its token is seen.
const READ_BUFFER: usize = 64 << 10;
/// How long a client that was refused may pause before we stop discarding its body.
const LINGER: Duration = Duration::from_secs(1);
/// How long a drain waits for a client to hear that its E2B sandbox is gone. An SDK may leave a stream unread.
const LAST_EVENTS: Duration = Duration::from_secs(3);

/// Serves requests until the client leaves. A hang-up drops the request's future, which cancels its call.
pub(crate) async fn serve(mut stream: Stream, accounts: &Accounts, sidecar: &Sidecar) {
    let (patience, upgraded) = (sidecar.options.client_timeout, OnceLock::new());
    {
        let is_in_sandbox = AtomicBool::new(false);
        let io = TokioIo::new(TimedStream { stream: &mut stream, patience, stalled: None });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(READ_BUFFER);
        let service = service_fn(|request: hyper::Request<Incoming>| {
            is_in_sandbox.store(e2b::is_for_sandbox(request.uri(), request.headers()), Ordering::Relaxed);
            let is_read = Arc::new(AtomicBool::new(request.body().is_end_stream()));
            let (request, upgraded) = (request.map(|body| NotedBody { body, is_read: is_read.clone() }), &upgraded);
            accounts.answer(request).map(move |mut response| {
                // The rest of the body may end the connection, and a client that was not told would send on it again.
                if !is_read.load(Ordering::Relaxed) {
                    response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
                }
                if let Some(Upgraded(caller)) = response.extensions_mut().remove() {
                    let _ = upgraded.set(caller);
                }
                Ok::<_, Infallible>(response)
            })
        });
        let mut connection = pin!(builder.serve_connection(io, service));
        let ended = tokio::select! {
            biased;
            ended = connection.as_mut() => ended,
            () = sidecar.draining.cancelled() => {
                connection.as_mut().graceful_shutdown();
                match is_in_sandbox.load(Ordering::Relaxed) {
                    true => timeout(LAST_EVENTS, connection).await.unwrap_or(Ok(())),
                    false => connection.await,
                }
            }
        };
        if let Err(why) = ended {
            tracing::debug!(%why, "a connection failed");
            return;
        }
    }
    if let Some(caller) = upgraded.into_inner() {
        return client::serve(stream, caller, Peer::Remote).await;
    }
    sidecar.draining.run_until_cancelled(timeout(patience, discard(&mut stream))).await;
}

/// Closing a socket with unread data resets it, and a client that is still sending would never see its 401 or 413.
async fn discard(stream: &mut Stream) {
    let mut sink = Vec::with_capacity(READ_BUFFER);
    while let Ok(Ok(1..)) = timeout(LINGER, stream.read_buf(&mut sink)).await {
        sink.clear();
    }
}

/// A request's body, which notes that it has been read to its end.
struct NotedBody {
    body: Incoming,
    is_read: Arc<AtomicBool>,
}

impl Body for NotedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.is_read.store(frame.is_none() || self.body.is_end_stream(), Ordering::Relaxed);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A stream whose writes fail once the peer has taken nothing for too long.
struct TimedStream<'a> {
    stream: &'a mut Stream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for TimedStream<'_> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for TimedStream<'_> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = match &mut *self.stream {
            Stream::Left(tcp) => Pin::new(tcp).poll_write_vectored(cx, slices),
            Stream::Right(unix) => Pin::new(unix).poll_write_vectored(cx, slices),
        };
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        let patience = self.patience;
        ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(cx));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
