//! Limits each caller to a fair share of the connections, and of request and reply memory.
//!
//! A request's [`RequestClass`] selects the pools.

use std::{collections::HashMap, sync::Arc, time::Duration};

use assent_access::Operation;
use assent_common::{
    budgets::BUDGETS,
    fair_pool::{FairPool, Holder, Reservation},
};
use assent_protocol::{ValidationError, limits};
use axum::{body::Body, response::Response};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Body as _;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use super::{
    class::RequestClass,
    peer::{ConnectionSlot, Peer},
};
use crate::error::{ApiError, Code, Result};

/// Charged for each request on top of its body, so that the request count is bounded too.
const OVERHEAD_BYTES: usize = 8 << 10;
/// The maximum body size of a health probe.
const MAX_PROBE_BODY_BYTES: usize = 512;
/// The size from which a request is subject to [`OVERLOAD_COOLDOWN`]. Less is cheap to parse.
const COOLDOWN_REQUEST_BYTES: usize = 64 << 10;
/// The size from which a reply is charged to its caller. Less fits in the socket buffer.
const CHARGED_REPLY_BYTES: usize = 64 << 10;
/// Timeout for sending a large reply. The TCP timeout detects neither a slow reader nor a stream
/// that HTTP/2 flow control has stalled.
const SEND_TIMEOUT: Duration = Duration::from_secs(120);
/// After a large request was parsed and then rejected with `HOST_FULL`, its caller's large requests
/// are rejected without parsing for this long.
const OVERLOAD_COOLDOWN: Duration = Duration::from_millis(250);

/// The pools of connections and memory that callers share.
pub(super) struct CallerBudget {
    services: Pools,
    operators: Pools,
    replies: FairPool,
    /// When each caller's cooldown ends.
    cooldowns: Mutex<HashMap<Holder, Instant>>,
}

/// The pools of either services or operators.
struct Pools {
    connections: FairPool,
    request_bytes: FairPool,
}

/// Holds a reply's memory reservation until its last byte is sent. The connection is closed if the
/// guard outlives [`SEND_TIMEOUT`].
struct ReplyGuard {
    memory: Mutex<Reservation>,
    _sent_signal: oneshot::Sender<()>,
}

/// A chunk of a reply that keeps the reply's guard alive until the chunk is dropped.
struct GuardedBytes {
    bytes: Bytes,
    _guard: Arc<ReplyGuard>,
}

impl CallerBudget {
    /// Creates the pools. `replies` is the reply memory, which is shared with the store's reads.
    pub fn new(replies: FairPool) -> Self {
        let create_pools = |connections, request_bytes| Pools {
            connections: FairPool::new(connections),
            request_bytes: FairPool::new(request_bytes),
        };
        Self {
            services: create_pools(BUDGETS.service_connections, BUDGETS.request_bytes),
            operators: create_pools(BUDGETS.operator_connections, BUDGETS.operator_request_bytes),
            replies,
            cooldowns: Mutex::default(),
        }
    }

    /// Counts the connection of `peer` against `caller`, unless it is counted already. A connection
    /// in the operators' reserve leaves it when `class` is a service method. Fails with
    /// `HOST_FULL` if `caller` has no share left.
    pub fn admit_connection(&self, peer: &Peer, caller: Holder, class: RequestClass) -> Result<()> {
        let mut slot = peer.slot.lock();
        let is_operator = class == RequestClass::Operator;
        if slot.as_ref().is_some_and(|slot| is_operator || !slot.is_in_reserve) {
            return Ok(());
        }
        let reserve = |pools: &Pools, is_in_reserve| {
            let _reservation = pools.connections.try_reserve(caller, 1)?;
            Some(ConnectionSlot { _reservation, is_in_reserve })
        };
        let reserved_slot = reserve(&self.services, false)
            .or_else(|| is_operator.then(|| reserve(&self.operators, true)).flatten());
        *slot = Some(
            reserved_slot
                .ok_or_else(|| create_share_error("connections; close one, or reuse one"))?,
        );
        peer.authenticated.cancel();
        Ok(())
    }

    /// Reads `body` and returns it with its memory reservation, which is `None` if `class` is a
    /// probe. Fails if `body` exceeds the size limit or the share of `caller`.
    pub async fn read_body(
        &self,
        body: &mut Body,
        caller: Holder,
        class: RequestClass,
    ) -> Result<(Bytes, Option<Reservation>)> {
        let is_probe = class == RequestClass::Probe;
        let is_operator = class == RequestClass::Operator;
        let limit = if is_probe { MAX_PROBE_BODY_BYTES } else { limits::MAX_REQUEST_BYTES };
        let pools = if is_operator { &self.operators } else { &self.services };
        let create_memory_error =
            || create_share_error("the memory for requests; try again shortly");
        let mut bytes = Vec::new();
        let mut memory: Option<Reservation> = None;
        loop {
            // Reserve the full declared length before reading any of it.
            let size = bytes.len().saturating_add(body.size_hint().lower() as usize);
            if size > limit {
                let problem = format!("a request has at most {limit} bytes; send less");
                return Err(ValidationError {
                    is_too_large: true,
                    ..ValidationError::new("body", problem)
                }
                .into());
            }
            let cost = OVERHEAD_BYTES + size;
            if !is_probe && !memory.as_ref().is_some_and(|held| held.covers(cost)) {
                if size >= COOLDOWN_REQUEST_BYTES && !is_operator && self.is_cooling_down(caller) {
                    return Err(create_memory_error());
                }
                drop(memory);
                memory = Some(
                    pools
                        .request_bytes
                        .try_reserve(caller, cost)
                        .ok_or_else(create_memory_error)?,
                );
                bytes.reserve(size - bytes.len());
            }
            let Some(frame) = body.frame().await else { return Ok((bytes.into(), memory)) };
            let frame = frame.map_err(|error| ValidationError::new("body", error.to_string()))?;
            bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        }
    }

    /// Starts the cooldown of `caller`, whose request was parsed and then rejected with
    /// `HOST_FULL`. Does nothing if the body's `size` is below [`COOLDOWN_REQUEST_BYTES`].
    pub fn record_overload(&self, caller: Holder, size: usize) {
        if size >= COOLDOWN_REQUEST_BYTES {
            let mut cooldowns = self.cooldowns.lock();
            let now = Instant::now();
            cooldowns.retain(|_, end| *end > now);
            cooldowns.insert(caller, now + OVERLOAD_COOLDOWN);
        }
    }

    fn is_cooling_down(&self, caller: Holder) -> bool {
        self.cooldowns.lock().get(&caller).is_some_and(|end| *end > Instant::now())
    }

    /// Charges a large `reply` to `caller` until `peer` has received it. `memory` is what the
    /// request has already reserved for the reply. Fails with `HOST_FULL` only if `operation` is
    /// read-only and `class` is not an operator method.
    pub async fn track_reply(
        &self,
        reply: Response,
        memory: Option<Reservation>,
        caller: Holder,
        operation: Operation,
        class: RequestClass,
        peer: &Peer,
    ) -> Result<Response> {
        let size = reply.body().size_hint().exact().map(|size| size as usize);
        if size.is_some_and(|size| size < CHARGED_REPLY_BYTES) || operation.is_stream() {
            return Ok(reply);
        }
        let (head, body) = reply.into_parts();
        let has_capacity =
            || self.replies.get_available(caller) >= size.unwrap_or(CHARGED_REPLY_BYTES);
        if memory.is_none()
            && operation.is_read_only()
            && class != RequestClass::Operator
            && !has_capacity()
        {
            // The size of a gRPC reply is not known in advance.
            let small_body = Limited::new(body, CHARGED_REPLY_BYTES).collect().await;
            let small_body = small_body
                .map_err(|_| create_share_error("the memory for replies; try again shortly"))?;
            return Ok(Response::from_parts(head, Body::new(small_body)));
        }
        let pool = self.replies.clone();
        let close_signal = peer.close_signal.clone();
        let create_guard = move |memory: Option<Reservation>| {
            let (_sent_signal, sending) = oneshot::channel();
            let close_signal = close_signal.clone();
            tokio::spawn(async move {
                timeout(SEND_TIMEOUT, sending).await.map_err(|_| close_signal.cancel())
            });
            let memory = memory.unwrap_or_else(|| pool.create_empty_reservation(caller)).into();
            Arc::new(ReplyGuard { memory, _sent_signal })
        };
        let mut guard = memory.map(|memory| create_guard(Some(memory)));
        let mut count_bytes = move |bytes: Bytes| {
            if bytes.len() < CHARGED_REPLY_BYTES {
                return bytes;
            }
            let guard = guard.get_or_insert_with(|| create_guard(None));
            guard.memory.lock().grow_toward(bytes.len());
            Bytes::from_owner(GuardedBytes { bytes, _guard: guard.clone() })
        };
        let body = match size {
            Some(_) => count_bytes(
                body.collect().await.expect("a body of known size is in memory").to_bytes(),
            )
            .into(),
            None => Body::new(body.map_frame(move |frame| frame.map_data(&mut count_bytes))),
        };
        Ok(Response::from_parts(head, body))
    }
}

impl AsRef<[u8]> for GuardedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Returns a `HOST_FULL` error. `resource` names what the caller has used up, and the remedy.
fn create_share_error(resource: &str) -> ApiError {
    ApiError::new(Code::HostFull, format!("you have used your share of {resource}"))
}
