//! A participant that only counts calls. Every result is verified against it.
//!
//! An operation's prefix selects its behaviour: `hang` never responds, `slow` is delayed, `flaky`
//! fails once with 429, `refuse` gets 409, `invalid` 400 and `broken` 500.

use std::{
    collections::HashMap,
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The position of the transaction id in a body from `build_payload`.
const ID_RANGE: std::ops::Range<usize> = 7..43;
/// How long to wait for an expected call.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The response delay of a `slow` operation.
pub const SLOW_CALL_DELAY: Duration = Duration::from_millis(100);

/// A loopback HTTP server that serves as both participant and webhook.
pub struct Participant {
    pub address: SocketAddr,
    /// The calls that are still expected, by transaction id.
    expected: Mutex<HashMap<Bytes, ExpectedCalls>>,
    /// The number of calls answered, including failures.
    pub calls: AtomicUsize,
    /// When set, `refuse` operations succeed.
    pub accepts_refused: AtomicBool,
    /// The number of calls that were duplicates, compensations or not expected.
    pub unexpected_calls: AtomicUsize,
    /// The number of calls to `/hang`, which are never answered.
    pub hanging_calls: AtomicUsize,
    /// The number of events posted to `/events`.
    pub events: AtomicUsize,
}

/// The progress of one transaction. `waiter` is notified once `seen` has `calls` paths.
struct ExpectedCalls {
    seen: Vec<String>,
    /// The paths that have had their one failure.
    failed: Vec<String>,
    calls: usize,
    waiter: oneshot::Sender<()>,
}

/// Returns a JSON object of about `bytes` bytes, which starts with the transaction's `id`.
pub fn build_payload(id: &str, bytes: usize) -> String {
    format!(r#"{{"id":"{id}","amount":10.50,"memo":"{}"}}"#, "x".repeat(bytes - 70))
}

impl Participant {
    /// Starts a participant on a free loopback port.
    pub async fn start() -> Result<Arc<Self>> {
        Self::start_at("127.0.0.1:0".parse()?).await
    }

    /// Starts a participant on `address`. It runs until the runtime stops.
    pub async fn start_at(address: SocketAddr) -> Result<Arc<Self>> {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(address)?;
        let listener = socket.listen(4096)?;
        let address = listener.local_addr()?;
        let participant = Arc::new(Self {
            address,
            expected: Mutex::default(),
            calls: 0.into(),
            accepts_refused: false.into(),
            unexpected_calls: 0.into(),
            hanging_calls: 0.into(),
            events: 0.into(),
        });
        let served = participant.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                let participant = served.clone();
                let serve = service_fn(move |request| participant.clone().handle_request(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), serve));
            }
        });
        Ok(participant)
    }

    /// Returns the TOML of an idempotent `builtin:http` participant `name`.
    pub fn format_config(&self, name: &str) -> String {
        self.format_adapter_config(name, "builtin:http", &["idempotent = true"])
    }

    /// Like `format_config`, but non-idempotent, so a refused step stays parked until repaired.
    pub fn format_parking_config(&self, name: &str) -> String {
        self.format_adapter_config(name, "builtin:http", &["idempotent = false"])
    }

    /// Returns the TOML of participant `name` on `adapter`, with `extra_settings` besides `url`.
    pub fn format_adapter_config(
        &self,
        name: &str,
        adapter: &str,
        extra_settings: &[&str],
    ) -> String {
        let url = format!("http://{}", self.address);
        let settings = [&[&*format!("url = '{url}'")], extra_settings].concat().join(", ");
        format!(
            "[participants.{name}]\nadapter = '{adapter}'\nallow = ['{url}']\n\
             settings = {{ {settings} }}\n"
        )
    }

    /// Returns the body of a sink's TOML table that posts to `/events`.
    pub fn format_webhook_config(&self) -> String {
        format!(
            "webhook = {{ url = 'http://{}/events', secret.env = 'ASSENT_KEY' }}\n",
            self.address
        )
    }

    /// Returns a receiver that resolves once transaction `id` has called `calls` distinct paths.
    pub fn expect_calls(&self, id: &str, calls: usize) -> oneshot::Receiver<()> {
        let (waiter, done) = oneshot::channel();
        if calls == 0 {
            let _ = waiter.send(());
        } else {
            let expected = ExpectedCalls { seen: vec![], failed: vec![], calls, waiter };
            self.expected.lock().insert(Bytes::copy_from_slice(id.as_bytes()), expected);
        }
        done
    }

    /// Returns whether transaction `id` still has expected calls outstanding.
    pub fn is_pending(&self, id: &str) -> bool {
        self.expected.lock().contains_key(id.as_bytes())
    }

    /// Fails unless every expected call has arrived, and no other.
    pub fn verify_calls(&self) -> Result<()> {
        let pending_count = self.expected.lock().len();
        let unexpected_calls = self.unexpected_calls.load(Relaxed);
        ensure!(pending_count == 0, "{pending_count} transactions never reached the participant");
        ensure!(unexpected_calls == 0, "{unexpected_calls} calls were duplicated or unexpected");
        Ok(())
    }

    /// Routes `request`: `/events` is the webhook, `/calls` the call count, and the rest are calls.
    async fn handle_request(
        self: Arc<Self>,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Full<Bytes>>, Infallible> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let mut response = http::Response::new(Full::from("{}"));
        if head.uri.path() == "/events" {
            self.events.fetch_add(count_event_ids(&body), Relaxed);
        } else if head.uri.path() == "/calls" {
            *response.body_mut() = format!(r#"{{"calls":{}}}"#, self.calls.load(Relaxed)).into();
        } else {
            *response.status_mut() = self.handle_call(head.uri.path(), &body).await;
            self.calls.fetch_add(1, Relaxed);
        }
        Ok(response)
    }

    /// Applies the behaviour that the prefix of `path` selects, and returns the response status.
    async fn handle_call(&self, path: &str, body: &[u8]) -> StatusCode {
        if path.starts_with("/hang") {
            self.hanging_calls.fetch_add(1, Relaxed);
            std::future::pending::<()>().await;
        } else if path.starts_with("/invalid") {
            return StatusCode::BAD_REQUEST;
        } else if path.starts_with("/broken") {
            return StatusCode::INTERNAL_SERVER_ERROR;
        } else if path.starts_with("/slow") {
            tokio::time::sleep(SLOW_CALL_DELAY).await;
        } else if path.starts_with("/refuse") && !self.accepts_refused.load(Relaxed) {
            return StatusCode::CONFLICT;
        }
        self.record_call(path, body).unwrap_or_else(|| {
            self.unexpected_calls.fetch_add(1, Relaxed);
            StatusCode::OK
        })
    }

    /// Records a call to `path` and returns its status, or `None` if it is unexpected.
    fn record_call(&self, path: &str, body: &[u8]) -> Option<StatusCode> {
        let id = body.get(ID_RANGE)?;
        let mut expected = self.expected.lock();
        // A transaction that is rolling back must not count as complete.
        if ["/u", "/cancel", "/compensate"].iter().any(|undo| path.contains(undo)) {
            return None;
        }
        let is_in = |paths: &[String]| paths.iter().any(|recorded| recorded == path);
        let entry = expected.get_mut(id).filter(|entry| !is_in(&entry.seen))?;
        if path.starts_with("/flaky") && !is_in(&entry.failed) {
            entry.failed.push(path.into());
            return Some(StatusCode::TOO_MANY_REQUESTS);
        }
        entry.seen.push(path.into());
        if entry.seen.len() == entry.calls {
            let _ = expected.remove(id)?.waiter.send(());
        }
        Some(StatusCode::OK)
    }
}

/// Counts the event ids in `text` by their slashes, which no other field contains.
pub fn count_event_ids(text: &[u8]) -> usize {
    text.iter().filter(|byte| **byte == b'/').count()
}
