//! The pipeline that every request goes through before its handler: authentication, role and rate
//! checks, and limits on size and time. It also records metrics and logs failures.

mod authentication;
mod budget;
mod class;
mod peer;

use std::{
    num::NonZeroU32,
    sync::Arc,
    time::{Duration, Instant},
};

use assent_access::Operation;
use assent_common::{
    budgets::BUDGETS,
    fair_pool::{FairPool, Holder, Reservation},
};
use assent_engine::{Caller, Engine};
use assent_protocol::{ValidationError, limits};
use assent_store::Store;
use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use governor::{DefaultDirectRateLimiter, Quota};
use http::{HeaderName, HeaderValue, Version, header, request::Parts};
use http_body_util::{BodyExt, Limited};
use tokio::time::{sleep, timeout};

pub(crate) use self::{authentication::Authenticator, peer::Peer};
use self::{budget::CallerBudget, class::RequestClass};
use crate::{
    error::{CODE_HEADER, Code, Result},
    fields::parse_traceparent,
};

/// Timeout for reading the body of a health probe.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// Timeout for reading the body of any other request.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// Delay before a `HOST_FULL` reply, so that a client that ignores `Retry-After` wastes little CPU.
const OVERLOAD_REPLY_DELAY: Duration = Duration::from_millis(100);
const MAX_LOGGED_FAILURES_PER_SECOND: NonZeroU32 = NonZeroU32::new(20).expect("not zero");

const SECURITY_HEADERS: [(HeaderName, &str); 6] = [
    (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::X_FRAME_OPTIONS, "DENY"),
    (header::STRICT_TRANSPORT_SECURITY, "max-age=31536000"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// Admits or rejects each JSON and gRPC request. See [`Self::handle_request`].
pub(crate) struct RequestPipeline {
    engine: Arc<Engine>,
    authenticator: Arc<Authenticator>,
    budget: CallerBudget,
    /// Bounds how many bodies of rejected requests are being drained at once.
    discard_slots: FairPool,
    log_rate_limiter: DefaultDirectRateLimiter,
}

/// A request that has passed authentication, authorization and the limits.
pub(crate) struct AdmittedRequest {
    pub caller: Arc<Caller>,
    pub head: Parts,
    pub body: Bytes,
    /// Replaces `body` for `ServerReflectionInfo`, the only method with a streaming request.
    pub stream: Option<Body>,
}

impl RequestPipeline {
    /// Creates the pipeline of `engine`, in which `authenticator` identifies callers. Replies
    /// share their memory pool with the reads of `store`.
    pub fn new(engine: Arc<Engine>, store: &Store, authenticator: Arc<Authenticator>) -> Self {
        Self {
            budget: CallerBudget::new(store.read_limits().reply_memory().clone()),
            engine,
            authenticator,
            discard_slots: FairPool::new(4 * BUDGETS.service_connections),
            log_rate_limiter: DefaultDirectRateLimiter::direct(Quota::per_second(
                MAX_LOGGED_FAILURES_PER_SECOND,
            )),
        }
    }

    /// Checks `request` for `operation`, runs `handler` if it is admitted, and converts any error
    /// to a JSON or gRPC response. Nothing else creates an [`AdmittedRequest`].
    pub async fn handle_request<F: Future<Output = Result<Response>>>(
        &self,
        operation: Operation,
        request: http::Request<Body>,
        handler: impl FnOnce(AdmittedRequest) -> F,
    ) -> Response {
        let started_at = Instant::now();
        let (mut head, mut body) = request.into_parts();
        let content_type = head.headers.get(header::CONTENT_TYPE);
        let is_grpc = content_type
            .is_some_and(|content_type| content_type.as_bytes().starts_with(b"application/grpc"));
        let peer: Arc<Peer> =
            head.extensions.remove().expect("`server` adds a `Peer` to each request");
        let trace = parse_traceparent(&head.headers);
        let version = head.version;
        let mut known_caller = None;
        let pending_response = async {
            let caller = known_caller
                .insert(self.authenticator.identify_caller(operation, &peer, &head.headers).await?)
                .clone();
            self.authenticator.authorize_caller(&caller, operation).await?;
            let class = RequestClass::new(operation, caller.role());
            if class != RequestClass::Probe {
                self.budget.admit_connection(&peer, caller.holder, class)?;
            }
            if operation == Operation::ServerReflectionInfo {
                let stream = Some(Body::new(Limited::new(
                    std::mem::take(&mut body),
                    limits::MAX_PAYLOAD_BYTES,
                )));
                return handler(AdmittedRequest { caller, head, body: Bytes::new(), stream }).await;
            }
            let read_timeout =
                if class == RequestClass::Probe { PROBE_TIMEOUT } else { BODY_TIMEOUT };
            let create_timeout_error = |_| {
                ValidationError::new(
                    "body",
                    format!("send the request body within {read_timeout:?}"),
                )
            };
            let read = self.budget.read_body(&mut body, caller.holder, class);
            let (body, _body_memory) =
                timeout(read_timeout, read).await.map_err(create_timeout_error)??;
            let holder = class.get_read_holder(caller.holder);
            let scope = class.create_read_scope(holder);
            let body_size = body.len();
            let reply =
                scope.enter(handler(AdmittedRequest { caller, head, body, stream: None })).await;
            let code = reply.as_ref().map_or_else(|error| Some(error.code()), get_error_code);
            if code == Some(Code::HostFull) {
                self.budget.record_overload(holder, body_size);
            }
            self.budget
                .track_reply(reply?, scope.take_memory(), holder, operation, class, &peer)
                .await
        };
        let mut response = pending_response.await.unwrap_or_else(|error| {
            let holder = known_caller.as_ref().map_or_else(Holder::default, |caller| caller.holder);
            if let Some(slot) = self.discard_slots.try_reserve(holder, 1) {
                tokio::spawn(discard_body(body, slot));
            }
            match is_grpc {
                true => tonic::Status::from(error).into_http(),
                false => error.into_response(),
            }
        });
        let code = get_error_code(&response);
        if code == Some(Code::HostFull) {
            // Close a surplus connection, which would otherwise idle in a slot that others need.
            let is_surplus = peer.slot.lock().is_none() || operation.is_stream();
            if !is_surplus {
                sleep(OVERLOAD_REPLY_DELAY).await;
            } else if version < Version::HTTP_2 {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
        }
        response
            .headers_mut()
            .extend(SECURITY_HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));

        let elapsed = started_at.elapsed();
        let is_probe = operation.role().is_none();
        let operation = operation.name();
        self.engine.metrics().record_request(operation, code.map_or("OK", Code::name), elapsed);
        let Some(code) = code.filter(|_| !is_probe) else { return response };
        self.engine.metrics().record_error(code.class());
        let caller =
            known_caller.map_or_else(|| peer.address.to_string(), |caller| caller.name.clone());
        if self.log_rate_limiter.check().is_ok() {
            tracing::warn!(
                code = code.name(),
                class = code.class(),
                operation,
                caller,
                trace_id = trace.map(|trace| hex::encode(trace.id)),
                span_id = trace.map(|trace| format!("{:016x}", trace.parent_span_id)),
                duration_ms = elapsed.as_secs_f64() * 1e3,
                "a request failed"
            );
        }
        if matches!(code, Code::Unauthenticated | Code::Forbidden) {
            self.engine.audit_log().record_refusal(code.name(), caller, operation);
        }
        response
    }
}

/// Returns the error code in the headers of `response`, or `None` if it has none.
fn get_error_code(response: &Response) -> Option<Code> {
    let name = response.headers().get(CODE_HEADER)?;
    Code::ALL.iter().copied().find(|code| name == code.name())
}

/// Drains `body`, within limits on size and time. Closing the connection while the client is still
/// sending would reset it, and the client would not see the error response.
async fn discard_body(body: Body, _slot: Reservation) {
    let mut body = Limited::new(body, 8 * limits::MAX_REQUEST_BYTES);
    let read_to_end = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = timeout(Duration::from_secs(5), read_to_end).await;
}
