//! Injects one fault into one outbound HTTP request.

use std::{collections::HashMap, sync::Arc};

use assent_capabilities::{CallTag, HttpInterceptor, Network, Request, Response, SendError};
use assent_protocol::{CallKind, Phase};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::recording::HttpBackend;

/// A fault, and the request to inject it into.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub phase: Phase,
    /// The zero-based index of the request within the phase's first attempt.
    pub request_index: usize,
    pub kind: FaultKind,
}

/// How a request fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// The participant acts, and the connection breaks.
    ReplyDropped,
    /// The participant acts, and the call times out.
    CallTimedOut,
    /// The connection breaks before the participant receives the request.
    RequestLost,
    /// The request is delayed until the transaction is rolling back.
    RequestDelayed,
}

/// Intercepts an adapter's requests, counts them, and applies the scenario's fault.
pub struct FaultInjector {
    backend: Arc<HttpBackend>,
    fault: Option<Fault>,
    /// How many requests each phase's first attempt made.
    pub request_counts: Mutex<HashMap<Phase, usize>>,
    /// The request that [`FaultKind::RequestDelayed`] has delayed, for the runner to deliver.
    pub held_request: Mutex<Option<(Request, Network)>>,
    /// Notified once `held_request` is set.
    pub request_held: Notify,
    /// Notified by the runner to fail the call whose request is held.
    pub break_connection: Notify,
}

impl FaultInjector {
    /// Creates an injector that applies `fault`, if any, and forwards requests to `backend`.
    pub fn new(backend: Arc<HttpBackend>, fault: Option<Fault>) -> Self {
        Self {
            backend,
            fault,
            request_counts: Mutex::default(),
            held_request: None.into(),
            request_held: Notify::new(),
            break_connection: Notify::new(),
        }
    }

    /// Counts a request of `call`, and returns the fault to inject into it, if any. Only first
    /// attempts are counted and get faults.
    fn select_fault(&self, call: CallTag) -> Option<FaultKind> {
        if call.kind != CallKind::Attempt || call.attempt > 1 {
            return None;
        }
        let mut request_counts = self.request_counts.lock();
        let request_count = request_counts.entry(call.phase).or_default();
        *request_count += 1;
        self.fault
            .filter(|fault| fault.phase == call.phase && fault.request_index + 1 == *request_count)
            .map(|fault| fault.kind)
    }
}

impl HttpInterceptor for FaultInjector {
    /// Forwards `request` to the backend, unless a fault is selected for `call`: that loses or
    /// delays the request, or drops or withholds its reply.
    fn intercept_request(
        &self,
        call: CallTag,
        request: Request,
        network: Network,
    ) -> BoxFuture<'_, Result<Response, SendError>> {
        Box::pin(async move {
            match self.select_fault(call) {
                None => return self.backend.send_request(call.kind, request, &network).await,
                Some(FaultKind::ReplyDropped) => {
                    _ = self.backend.send_request(call.kind, request, &network).await
                }
                Some(FaultKind::CallTimedOut) => {
                    let _ = self.backend.send_request(call.kind, request, &network).await;
                    std::future::pending().await
                }
                Some(FaultKind::RequestLost) => {}
                Some(FaultKind::RequestDelayed) => {
                    *self.held_request.lock() = Some((request, network));
                    self.request_held.notify_one();
                    self.break_connection.notified().await;
                }
            }
            Err(SendError::MaybeSent("the connection broke, as injected by the test".into()))
        })
    }

    /// Records `value` in the backend's secrets, for redaction.
    fn register_secret(&self, value: &str) {
        self.backend.secrets.lock().add(value);
    }
}
