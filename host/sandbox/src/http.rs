//! The HTTP capability. Requests from the buffered `send` and from standard `wasi:http` both go
//! through [`HttpSender::send`], which enforces the allow-list and the send deadline.

use std::{
    future::poll_fn,
    ops::ControlFlow::{Break, Continue},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
};

use assent_capabilities::{
    CallTag, Grants, MemoryReservation, Request, Response, ResponseMemory, SendError,
};
use assent_common::{lease::SendDeadline, task::yield_to_ready_tasks};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Version, header};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use wasmtime_wasi_http::{
    DEFAULT_FORBIDDEN_HEADERS, Error as WasiError, RequestOptions, WasiBody, WasiHttpHooks,
};

use crate::{bindings::http as wit, system::CallLog};

const MAX_REQUEST_BODY_BYTES: usize = 16 << 20;
const MAX_CONCURRENT_REQUESTS: usize = 16;
/// Chunk sizes for the first four unsent bodies. Until its request is sent, a body holds two chunks
/// of host memory that no limit counts.
const LARGE_CHUNK_SIZES: [usize; 4] = [1 << 20; 4];
const SMALL_CHUNK_SIZE: usize = 16 << 10;

/// One instance's HTTP state, which implements the `wasi:http` hooks.
pub(crate) struct OutboundHttp {
    pub sender: HttpSender,
    pub log: CallLog,
    /// The `wasi:http` bodies that the running call has created and not yet sent.
    unsent_body_count: usize,
    /// Each `wasi:http` request in flight holds a clone.
    in_flight: Arc<()>,
}

/// Sends a guest's requests during one call.
#[derive(Clone)]
pub(crate) struct HttpSender {
    pub grants: Arc<Grants>,
    /// The running call and its send deadline. `None` before the first call.
    current_call: Option<(CallTag, SendDeadline)>,
    slot: Arc<Mutex<RequestSlot>>,
    pub requests: Arc<RequestCounts>,
}

/// How many requests an instance has started to send, and how many of those have ended.
#[derive(Default)]
pub(crate) struct RequestCounts {
    started: AtomicU64,
    ended: AtomicU64,
    latest: Mutex<LatestExchange>,
}

/// The result of the running call's latest request.
#[derive(Default)]
pub(crate) struct LatestExchange {
    /// `None` if the reply or error is no evidence either way.
    pub is_participant_available: Option<bool>,
    /// Set for a large reply.
    pub response_memory: Option<ResponseMemory>,
}

impl RequestCounts {
    /// Whether some request has started and not yet ended.
    pub fn has_request_in_flight(&self) -> bool {
        self.started.load(Relaxed) != self.ended.load(Relaxed)
    }

    /// Returns the latest exchange, and resets it.
    pub fn take_latest_exchange(&self) -> LatestExchange {
        std::mem::take(&mut *self.latest.lock())
    }

    /// Records whether `result` shows the participant available, and takes its memory reservation.
    fn record_exchange(&self, result: &mut Result<Response, SendError>) {
        let message = result.as_mut().map(|response| &mut response.message);
        *self.latest.lock() = LatestExchange {
            is_participant_available: match message.as_ref().map(|reply| reply.status().as_u16()) {
                Err(SendError::NotSent(_)) | Ok(408 | 429 | 502..=504) => Some(false),
                // These can be about one request, or about the credentials or address of all.
                Ok(401 | 403 | 404) => None,
                Ok(202 | 400..=499) => Some(true),
                Ok(_) | Err(SendError::MaybeSent(_)) => None,
            },
            response_memory: message.ok().and_then(|message| message.extensions_mut().remove()),
        };
    }
}

/// Counts its request as ended when it is dropped.
struct PendingRequest<'a>(&'a RequestCounts);

impl<'a> PendingRequest<'a> {
    fn start(counts: &'a RequestCounts) -> Self {
        counts.started.fetch_add(1, Relaxed);
        Self(counts)
    }
}

impl Drop for PendingRequest<'_> {
    /// Counts the request as ended, whether it completed or was cancelled.
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
    }
}

/// Passes a buffered request from the guest to [`HttpSender::drive_guest`], and its reply back.
#[derive(Default)]
struct RequestSlot {
    request: Option<wit::Request>,
    reply: Option<Result<wit::Response, wit::Failure>>,
}

impl OutboundHttp {
    /// Creates the state of a guest that cannot send until [`Self::open_for_call`].
    pub fn new_closed(grants: Arc<Grants>, log: CallLog) -> Self {
        let sender = HttpSender {
            grants,
            current_call: None,
            slot: Arc::default(),
            requests: Arc::default(),
        };
        Self { sender, log, unsent_body_count: 0, in_flight: Arc::default() }
    }

    /// Lets the guest send for `call` until `send_by`. Returns the sender that drives it.
    pub fn open_for_call(&mut self, call: CallTag, send_by: SendDeadline) -> HttpSender {
        self.sender.current_call = Some((call, send_by));
        self.unsent_body_count = 0;
        self.sender.clone()
    }

    /// The number of `wasi:http` requests that have not completed.
    pub fn requests_in_flight(&self) -> usize {
        Arc::strong_count(&self.in_flight) - 1
    }
}

impl HttpSender {
    /// Polls `guest` to completion, sending its buffered requests from this thread's stack. Each
    /// guest has its own stack, which is rarely in the CPU cache, so little work is done there.
    pub async fn drive_guest<T>(&self, mut guest: Pin<&mut impl Future<Output = T>>) -> T {
        loop {
            let next_event = poll_fn(|cx| match guest.as_mut().poll(cx) {
                Poll::Ready(output) => Poll::Ready(Break(output)),
                Poll::Pending => {
                    self.slot.lock().request.take().map(Continue).map_or(Poll::Pending, Poll::Ready)
                }
            });
            let request = match next_event.await {
                Break(output) => return output,
                Continue(request) => request,
            };
            yield_to_ready_tasks().await;
            let reply = self.send_buffered(request).await;
            yield_to_ready_tasks().await;
            self.slot.lock().reply = Some(reply);
        }
    }

    /// Sends `request` to `url` if the allow-list permits it and the send deadline has not passed.
    async fn send(&self, url: &str, mut request: Request) -> Result<Response, SendError> {
        let Grants { egress, participant, .. } = &*self.grants;
        let (uri, network) = egress.route_url(url, participant).map_err(SendError::NotSent)?;
        *request.uri_mut() = uri;
        // A tunnel would bypass the allow-list.
        if request.method() == Method::CONNECT {
            return Err(SendError::NotSent("CONNECT is not allowed".into()));
        }
        // Checked last, and again after connecting: past the deadline, the host may have accepted
        // a "not applied" result for this attempt.
        match &self.current_call {
            Some((call, send_by)) if !send_by.has_passed() => {
                let _pending = PendingRequest::start(&self.requests);
                // Waiting for memory while holding some could deadlock with other calls.
                self.requests.take_latest_exchange();
                let mut result = egress.send(*call, request, network, send_by).await;
                self.requests.record_exchange(&mut result);
                result
            }
            _ => Err(SendError::NotSent(SendDeadline::EXPIRED_MESSAGE.into())),
        }
    }

    /// Validates and sends a request of the WIT `http` interface.
    async fn send_buffered(&self, request: wit::Request) -> Result<wit::Response, wit::Failure> {
        let wit::Request { method, url, headers, body, http2 } = request;
        let mut request = Request::new(body.into());
        *request.method_mut() = (method.parse())
            .map_err(|_| wit::Failure::NotSent(format!("{method:?} is not an HTTP method")))?;
        *request.headers_mut() = parse_headers(headers).map_err(wit::Failure::NotSent)?;
        if http2 {
            *request.version_mut() = Version::HTTP_2;
        }
        match self.send(&url, request).await {
            Ok(Response { message, trailers }) => Ok(wit::Response {
                status: message.status().as_u16(),
                headers: list_headers(message.headers()),
                body: message.into_body().into(),
                trailers: list_headers(&trailers),
            }),
            Err(SendError::NotSent(reason)) => Err(wit::Failure::NotSent(reason)),
            Err(SendError::MaybeSent(reason)) => Err(wit::Failure::MaybeSent(reason)),
        }
    }
}

impl wit::Host for HttpSender {
    /// Hands `request` to `drive_guest`, and waits for the reply.
    /// Fails with `NotSent` outside a call.
    async fn send(&mut self, request: wit::Request) -> Result<wit::Response, wit::Failure> {
        let Self { current_call, slot, .. } = self;
        // During instantiation, `drive_guest` is not running, so no reply would arrive.
        current_call
            .as_ref()
            .ok_or_else(|| wit::Failure::NotSent(SendDeadline::EXPIRED_MESSAGE.into()))?;
        slot.lock().request = Some(request);
        // No waker is needed: `drive_guest` polls the guest once the reply is in the slot.
        poll_fn(|_| slot.lock().reply.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

/// Converts a guest's `headers`. An error means that one is invalid or reserved for the host.
fn parse_headers(headers: wit::Headers) -> Result<HeaderMap, String> {
    let mut map =
        HeaderMap::try_with_capacity(headers.len() + 2).map_err(|error| error.to_string())?;
    for (name, value) in headers {
        let name = HeaderName::try_from(&name)
            .map_err(|_| format!("{name:?} is not a valid header name"))?;
        if name == header::CONTENT_LENGTH || DEFAULT_FORBIDDEN_HEADERS.contains(&name) {
            return Err(format!("only the host may set the header {name}"));
        }
        let value = HeaderValue::try_from(value)
            .map_err(|_| format!("the header {name} contains a control character"))?;
        map.try_append(name, value).map_err(|error| error.to_string())?;
    }
    Ok(map)
}

/// Converts `headers` to WIT pairs, replacing invalid UTF-8.
fn list_headers(headers: &HeaderMap) -> wit::Headers {
    let to_text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    headers.iter().map(|(name, value)| (name.as_str().into(), to_text(value))).collect()
}

/// A `wasi:http` body. It is in the host's memory, and counts against `limits.total_memory`.
struct BufferedBody {
    bytes: Vec<u8>,
    reservation: MemoryReservation,
}

impl BufferedBody {
    fn new(grants: &Grants) -> Self {
        Self { bytes: Vec::new(), reservation: MemoryReservation::new(grants.memory.clone()) }
    }

    /// Appends `chunk`. `None` if the body would exceed `limit` bytes or the participant's memory.
    fn try_append(&mut self, chunk: &[u8], limit: usize) -> Option<()> {
        (self.bytes.len() + chunk.len() <= limit && self.reservation.try_grow(chunk.len()))
            .then(|| self.bytes.extend_from_slice(chunk))
    }
}

impl AsRef<[u8]> for BufferedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

type IoCompletion = Box<dyn Future<Output = Result<(), WasiError>> + Send>;

impl WasiHttpHooks for OutboundHttp {
    /// Returns `false`, so that `wasi:http` adds no `Host` header to the guest's requests.
    fn set_host_header(&mut self) -> bool {
        false
    }

    /// Counts one more unsent request body, and returns its maximum chunk size in bytes.
    /// Only the first few unsent bodies get large chunks, which bounds their memory.
    fn p2_outgoing_body_chunk_size(&mut self) -> usize {
        self.unsent_body_count += 1;
        LARGE_CHUNK_SIZES.get(self.unsent_body_count - 1).copied().unwrap_or(SMALL_CHUNK_SIZE)
    }

    /// Buffers the body of `request`, sends it through `sender`, and returns the buffered response.
    /// Enforces the limits on concurrency and body size, and ignores the guest's request options.
    fn send_request(
        &mut self,
        request: http::Request<WasiBody>,
        _: Option<RequestOptions>,
        _: IoCompletion,
    ) -> Box<dyn Future<Output = Result<(http::Response<WasiBody>, IoCompletion), WasiError>> + Send>
    {
        let has_body = !hyper::body::Body::is_end_stream(request.body());
        self.unsent_body_count = self.unsent_body_count.saturating_sub(has_body.into());
        let sender = self.sender.clone();
        let log = self.log.clone();
        let in_flight = self.in_flight.clone();
        Box::new(async move {
            if Arc::strong_count(&in_flight) - 1 > MAX_CONCURRENT_REQUESTS {
                return Err(WasiError::ConnectionLimitReached);
            }
            let (mut head, mut body) = request.into_parts();
            head.headers.remove(header::CONTENT_LENGTH);
            let mut buffer = BufferedBody::new(&sender.grants);
            while let Some(frame) = body.frame().await {
                buffer
                    .try_append(&frame?.into_data().unwrap_or_default(), MAX_REQUEST_BODY_BYTES)
                    .ok_or(WasiError::HttpRequestBodySize(None))?;
            }
            let body = Bytes::from_owner(buffer);
            let url = head.uri.to_string();
            let result = sender.send(&url, Request::from_parts(head, body)).await;
            let Response { message, trailers } = result.map_err(|failure| {
                let (reason, code) = match failure {
                    SendError::NotSent(reason) => (reason, WasiError::ConnectionRefused),
                    SendError::MaybeSent(reason) => (reason, WasiError::ConnectionTerminated),
                };
                // The `wasi:http` error codes cannot carry the reason.
                let _ = log.append_line(&format!("wasi:http: {reason}"));
                code
            })?;
            let trailers = std::future::ready((!trailers.is_empty()).then_some(Ok(trailers)));
            let mut buffer = BufferedBody::new(&sender.grants);
            buffer
                .try_append(message.body(), usize::MAX)
                .ok_or(WasiError::HttpResponseBodySize(None))?;
            let body = |_| {
                Full::new(Bytes::from_owner(buffer))
                    .map_err(|never| match never {})
                    .with_trailers(trailers)
                    .boxed_unsync()
            };
            Ok((message.map(body), Box::new(std::future::ready(Ok(()))) as IoCompletion))
        })
    }
}
