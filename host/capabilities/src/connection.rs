//! One connection to a participant, in HTTP/1 or HTTP/2.
//!
//! An HTTP/1 connection has no task: the call that uses it polls it. That saves two task switches
//! per request, and a cancelled call closes its connection immediately.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{
    HeaderMap, HeaderValue, Method, Uri,
    header::{CONTENT_LENGTH, HOST},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    body::{Body as _, Incoming},
    client::conn::{TrySendError, http1, http2},
};
use hyper_rustls::MaybeHttpsStream;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    task::coop::unconstrained,
    time::{Instant, timeout},
};
use tower::BoxError;

use crate::response_memory::{BodyLimit, LARGE_BODY_BYTES, ResponseMemory};

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Body = Full<Bytes>;
pub(crate) type Request = http::Request<Body>;
/// A response with its body and trailers. A large one has a [`ResponseMemory`] extension.
pub(crate) type Response = http::Response<(Bytes, HeaderMap)>;

/// An established connection. HTTP/1 carries one request at a time, and HTTP/2 is shared.
pub(crate) enum HttpConnection {
    Http1(Box<Http1>),
    Http2(Http2),
}

/// A handle to a shared HTTP/2 connection.
///
/// A dead connection is detected by its missing replies, not by pings: gRPC servers close a
/// connection that pings during a slow call, and a ping timeout would limit the wait for a reply.
#[derive(Clone)]
pub(crate) struct Http2 {
    sender: http2::SendRequest<Body>,
    /// When the first request since the latest reply on any stream was sent.
    unanswered_since: Arc<Mutex<Option<Instant>>>,
    unresponsive_after: Duration,
}

/// An HTTP/1 connection, which the call that uses it must poll.
pub(crate) struct Http1 {
    host: HeaderValue,
    sender: http1::SendRequest<Body>,
    /// `None` once the connection has closed.
    connection: Option<http1::Connection<Stream, Body>>,
}

/// A failed exchange, and how far it got.
pub(crate) struct ExchangeError {
    pub error: BoxError,
    /// The request, if no byte of it was written.
    pub unsent_request: Option<Box<Request>>,
    pub has_reply_started: bool,
}

impl HttpConnection {
    /// Performs the HTTP/1 handshake on `stream`. `uri` gives the `Host` header.
    pub async fn handshake_http1(stream: Stream, uri: &Uri) -> Result<Self, BoxError> {
        let (sender, connection) = http1::handshake(stream).await?;
        let host = uri.authority().map_or("", |authority| authority.as_str()).try_into()?;
        Ok(Self::Http1(Box::new(Http1 { host, sender, connection: Some(connection) })))
    }

    /// Performs the HTTP/2 handshake on `stream`, and spawns the connection's task.
    pub async fn handshake_http2(
        stream: Stream,
        unresponsive_after: Duration,
    ) -> Result<Self, BoxError> {
        let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
        tokio::spawn(connection);
        Ok(Self::Http2(Http2 { sender, unanswered_since: Arc::default(), unresponsive_after }))
    }

    /// Returns another handle to an open HTTP/2 connection. `None` for HTTP/1, or once closed.
    pub fn try_share(&self) -> Option<Self> {
        match self {
            Self::Http2(inner) if !inner.sender.is_closed() => Some(Self::Http2(inner.clone())),
            _ => None,
        }
    }

    /// Whether a shared connection has answered nothing for `unresponsive_after`. New requests
    /// then use another connection, while those in flight keep waiting.
    pub fn is_unresponsive(&self) -> bool {
        let Self::Http2(inner) = self else { return false };
        inner
            .unanswered_since
            .lock()
            .is_some_and(|since| since.elapsed() >= inner.unresponsive_after)
    }

    /// Detaches an HTTP/1 connection from the current task, and returns whether it can take another
    /// request. Always `false` for HTTP/2.
    pub fn prepare_for_reuse(&mut self) -> bool {
        let Self::Http1(inner) = self else { return false };
        // Polling with a no-op waker drops the waker of the task that used the connection.
        let is_open = |connection| unconstrained(connection).now_or_never().is_none();
        inner.connection.as_mut().is_some_and(is_open) && inner.sender.is_ready()
    }

    /// Continues writing a request that was answered early, in the background, for at most
    /// `time_limit`. Dropping the connection would truncate the request.
    pub fn finish_writing(self, time_limit: Duration) {
        if let Self::Http1(inner) = self
            && let Http1 { sender, connection: Some(connection), .. } = *inner
        {
            tokio::spawn(async move { drop((timeout(time_limit, connection).await, sender)) });
        }
    }

    /// Closes an HTTP/1 connection gracefully. Dropping it would send a TCP reset.
    pub fn close(self) {
        if let Self::Http1(inner) = self {
            let Http1 { sender, connection, .. } = *inner;
            drop(sender);
            connection.and_then(|connection| unconstrained(connection).now_or_never());
        }
    }

    /// Sends `request`, and reads the whole response within `limit`.
    pub async fn exchange(
        &mut self,
        request: Request,
        limit: BodyLimit,
    ) -> Result<Response, ExchangeError> {
        match self {
            Self::Http1(inner) => inner.exchange(request, limit).await,
            Self::Http2(inner) => Box::pin(inner.exchange(request, limit)).await,
        }
    }
}

impl Http2 {
    /// Sends `request` on a new stream, and reads the whole response within `limit`.
    async fn exchange(
        &mut self,
        request: Request,
        limit: BodyLimit,
    ) -> Result<Response, ExchangeError> {
        self.unanswered_since.lock().get_or_insert_with(Instant::now);
        let reply =
            read_response(self.sender.try_send_request(request), limit, &AtomicBool::new(false))
                .await;
        *self.unanswered_since.lock() = None;
        reply
    }
}

impl Http1 {
    /// Sends `request`, and polls the connection until it has read the response within `limit`.
    async fn exchange(
        &mut self,
        mut request: Request,
        limit: BodyLimit,
    ) -> Result<Response, ExchangeError> {
        let path = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
        let absolute_uri = std::mem::replace(request.uri_mut(), path);
        request.headers_mut().insert(HOST, self.host.clone());
        // hyper leaves this out, and some servers then answer 411.
        if request.body().is_end_stream()
            && matches!(*request.method(), Method::POST | Method::PUT | Method::PATCH)
        {
            request.headers_mut().insert(CONTENT_LENGTH, 0.into());
        }
        // hyper reads before it writes, so a connection closed while idle returns the request.
        let head = self.sender.try_send_request(request);
        let is_large = AtomicBool::new(false);
        let mut reply = pin!(unconstrained(read_response(head, limit, &is_large)));
        let reply = poll_fn(|cx| {
            self.connection.take_if(|connection| connection.poll_unpin(cx).is_ready());
            // The connection is polled first, so the reply needs a waker only to wait for memory.
            match reply.as_mut().now_or_never() {
                Some(reply) => Poll::Ready(reply),
                None if is_large.load(Relaxed) => reply.as_mut().poll(cx),
                None => Poll::Pending,
            }
        });
        reply.await.map_err(|mut exchange_error| {
            if let Some(request) = &mut exchange_error.unsent_request {
                *request.uri_mut() = absolute_uri;
                request.headers_mut().remove(HOST);
            }
            exchange_error
        })
    }
}

/// Awaits `head`, then reads the body and trailers within `limit`. Sets `is_large` before it waits
/// for memory.
async fn read_response(
    head: impl Future<Output = Result<http::Response<Incoming>, TrySendError<Request>>>,
    limit: BodyLimit,
    is_large: &AtomicBool,
) -> Result<Response, ExchangeError> {
    let (mut head, body) =
        (head.await.map(http::Response::into_parts)).map_err(|mut send_error| ExchangeError {
            unsent_request: send_error.take_message().map(Box::new),
            error: send_error.into_error().into(),
            has_reply_started: false,
        })?;
    let length = body.size_hint().exact().map(|length| limit.bytes.min(length as usize));
    let mut body = Limited::new(body, limit.bytes);
    let mut bytes = Vec::new();
    let mut trailers = None;
    let mut covered_size = LARGE_BODY_BYTES;
    loop {
        if length.unwrap_or(bytes.len()) > covered_size {
            // A body of unknown length reserves in steps, so that a slow one holds little.
            covered_size = length.unwrap_or(limit.bytes.min(4 * bytes.len()));
            is_large.store(true, Relaxed);
            let memory = head.extensions.get_or_insert_default::<ResponseMemory>();
            memory.reserve(limit.participant, covered_size).await;
            bytes.reserve_exact(covered_size - bytes.len());
        }
        let Some(frame) = body.frame().await else {
            return Ok(Response::from_parts(head, (bytes.into(), trailers.unwrap_or_default())));
        };
        match frame
            .map_err(|error| ExchangeError {
                error,
                unsent_request: None,
                has_reply_started: true,
            })?
            .into_data()
        {
            Ok(data) => bytes.extend_from_slice(&data),
            Err(frame) => trailers = frame.into_trailers().ok(),
        }
    }
}
