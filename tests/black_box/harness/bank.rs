//! A mock HTTP participant that follows a script, and keeps its own ledger of applied effects.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};

use super::json;

/// How the mock handles one request.
#[derive(Clone, Debug)]
pub enum MockAction {
    /// Applies the request and echoes its body with 200. A status request is answered correctly.
    Normal,
    /// Responds with this status and body, without applying the request.
    Respond(u16, String),
    /// Applies the request, then closes the connection without responding.
    LoseReply,
    /// Closes the connection without applying the request.
    Disconnect,
    /// Applies the request after this delay, even if the client has disconnected.
    Delay(Duration),
    /// Applies the request and responds once the test calls `release`.
    Block,
    /// Responds with this status, header name and value, without applying the request.
    RespondWithHeader(u16, &'static str, String),
}

/// A request that the mock received. `transaction`, `step` and `phase` are its idempotency key.
#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub transaction: String,
    pub step: String,
    pub phase: String,
    /// Whether the request only asks for the status of that key.
    pub is_status: bool,
    /// The number of earlier requests with the same key and `is_status`.
    pub repeat_count: usize,
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    pub bytes: bytes::Bytes,
}

/// Chooses the action for each request.
type Script = Arc<dyn Fn(&RecordedRequest) -> MockAction + Send + Sync>;

/// A scripted participant on loopback. Clones share its state.
#[derive(Clone)]
pub struct MockBank {
    pub url: String,
    idempotent: bool,
    state: Arc<Mutex<BankState>>,
    released: tokio_util::sync::CancellationToken,
}

struct BankState {
    script: Script,
    requests: Vec<RecordedRequest>,
    /// The number of requests for each idempotency key and `is_status`.
    request_counts: HashMap<(String, bool), usize>,
    /// The phases that took effect for each transaction and step, in order.
    ledger: HashMap<(String, String), Vec<String>>,
}

impl MockAction {
    /// Responds with `code` and a fixed body, without applying the request.
    pub fn from_status(code: u16) -> Self {
        Self::Respond(code, "as scripted".into())
    }
}

impl MockBank {
    /// Starts a mock. If `idempotent`, it ignores duplicates and any action that arrives after its
    /// compensation. Otherwise it applies every request.
    pub async fn start(idempotent: bool) -> Self {
        Self::start_with_acceptor(idempotent, async |stream| Some(stream)).await
    }

    /// Like `start`, but `accept` wraps each connection, as in TLS, or returns `None` to drop it.
    pub async fn start_with_acceptor<S, F>(
        idempotent: bool,
        accept: impl Fn(tokio::net::TcpStream) -> F + Send + 'static,
    ) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        F: Future<Output = Option<S>> + Send + 'static,
    {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state = BankState {
            script: Arc::new(|_: &RecordedRequest| MockAction::Normal),
            requests: Vec::new(),
            request_counts: HashMap::new(),
            ledger: HashMap::new(),
        };
        let url = format!("http://{}", listener.local_addr().unwrap());
        let bank =
            Self { url, idempotent, state: Arc::new(state.into()), released: Default::default() };
        let listening_bank = bank.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let bank = listening_bank.clone();
                let accepted = accept(stream);
                tokio::spawn(async move {
                    let stream = TokioIo::new(accepted.await?);
                    let serve = service_fn(move |request| bank.clone().handle_request(request));
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(stream, serve)
                        .await
                        .ok()
                });
            }
        });
        bank
    }

    /// Returns the TOML of a `builtin:http` participant `name` that declares this mock's actual
    /// idempotency, followed by `extra_toml`.
    pub fn format_participant(&self, name: &str, extra_toml: &str) -> String {
        self.format_participant_with_settings(
            name,
            &format!("idempotent = {}", self.idempotent),
            extra_toml,
        )
    }

    /// Like `format_participant`, but with the given adapter `settings` besides `url`.
    pub fn format_participant_with_settings(
        &self,
        name: &str,
        settings: &str,
        extra_toml: &str,
    ) -> String {
        let url = &self.url;
        format!(
            "[participants.{name}]\nadapter = 'builtin:http'\nallow = ['{url}']\n\
             settings = {{ url = '{url}', {settings} }}\nbackoff = '5ms'\n{extra_toml}\n"
        )
    }

    /// Returns the TOML of a sink `name` that posts to this mock, with the secret in `HOOK`.
    pub fn format_webhook_sink(&self, name: &str) -> String {
        format!("[sinks.{name}.webhook]\nurl = '{}/hook'\nsecret.env = 'HOOK'\n", self.url)
    }

    /// Returns the events that the mock has received as a webhook.
    pub fn list_events(&self) -> Vec<super::Value> {
        self.list_requests()
            .iter()
            .flat_map(|request| serde_json::from_str::<Vec<_>>(&request.body).unwrap())
            .collect()
    }

    /// Makes `choose_action` decide how each later request is handled.
    pub fn set_script(
        &self,
        choose_action: impl Fn(&RecordedRequest) -> MockAction + Send + Sync + 'static,
    ) {
        self.state.lock().script = Arc::new(choose_action);
    }

    /// Replaces the script: requests for `path` get `action`, and all others `Normal`.
    pub fn set_action(&self, path: &'static str, action: MockAction) {
        self.set_script(
            move |request| if request.path == path { action.clone() } else { MockAction::Normal },
        );
    }

    /// Unblocks every current and future `MockAction::Block`.
    pub fn release(&self) {
        self.released.cancel();
    }

    /// Returns every request received, in order of arrival.
    pub fn list_requests(&self) -> Vec<RecordedRequest> {
        self.state.lock().requests.clone()
    }

    pub fn request_count(&self) -> usize {
        self.state.lock().requests.len()
    }

    /// Returns the path of every request received, in order of arrival.
    pub fn list_paths(&self) -> Vec<String> {
        self.state.lock().requests.iter().map(|request| request.path.clone()).collect()
    }

    /// Waits until a request for `path` has been received.
    pub async fn wait_for_request(&self, path: &str) {
        super::wait_until(&format!("{path} arrives"), async || {
            self.list_paths().iter().any(|received| received == path)
        })
        .await;
    }

    /// Returns the phases applied for `step` of `transaction`, in order. `barrier` is a
    /// compensation that had nothing to undo.
    pub fn list_effects(&self, transaction: &str, step: &str) -> Vec<String> {
        self.state
            .lock()
            .ledger
            .get(&(transaction.into(), step.into()))
            .cloned()
            .unwrap_or_default()
    }

    /// Records `request` and runs the scripted action. An error closes the connection.
    async fn handle_request(self, request: http::Request<Incoming>) -> anyhow::Result<Response> {
        let (head, body) = request.into_parts();
        let bytes = axum::body::to_bytes(axum::body::Body::new(body), usize::MAX).await?;
        let path = head.uri.path().to_owned();
        if path == "/totals" {
            return Ok(self.build_totals_response());
        }
        let header =
            head.headers.get("idempotency-key").map(|key| key.to_str().unwrap().to_owned());
        let key = header.unwrap_or_else(|| format!("-/-/{}", path.rsplit('/').next().unwrap()));
        let [transaction, step, phase] =
            [0, 1, 2].map(|index| key.split('/').nth(index).unwrap().into());
        let is_status = path.ends_with("/status");
        let body = String::from_utf8_lossy(&bytes).into();
        let (recorded, choose_action) = {
            let state = &mut *self.state.lock();
            let count = state.request_counts.entry((key, is_status)).or_default();
            let repeat_count = std::mem::replace(count, *count + 1);
            let recorded = RecordedRequest {
                transaction,
                step,
                phase,
                is_status,
                repeat_count,
                path,
                headers: head.headers,
                body,
                bytes,
            };
            state.requests.push(recorded.clone());
            (recorded, state.script.clone())
        };
        let action = choose_action(&recorded);
        // hyper drops this future when the client disconnects, but a real server would continue.
        tokio::spawn(async move {
            match action {
                MockAction::Normal => {}
                MockAction::Respond(status, body) => {
                    return Ok((StatusCode::from_u16(status)?, body).into_response());
                }
                MockAction::RespondWithHeader(status, name, value) => {
                    return Ok((StatusCode::from_u16(status)?, [(name, value)]).into_response());
                }
                MockAction::LoseReply => {
                    anyhow::bail!("{}", self.apply_request(&recorded).status())
                }
                MockAction::Disconnect => anyhow::bail!("scripted disconnect"),
                MockAction::Delay(delay) => tokio::time::sleep(delay).await,
                MockAction::Block => self.released.cancelled().await,
            }
            Ok(self.apply_request(&recorded))
        })
        .await?
    }

    /// Adds the effect of `request` to the ledger, or answers it if it is a status request.
    fn apply_request(&self, request: &RecordedRequest) -> Response {
        let state = &mut *self.state.lock();
        let phases =
            state.ledger.entry((request.transaction.clone(), request.step.clone())).or_default();
        let is_applied = phases.contains(&request.phase);
        if request.is_status {
            return json!({ "applied": is_applied, "output": { "found": true } })
                .to_string()
                .into_response();
        }
        let is_blocked = phases.iter().any(|phase| phase == "compensate" || phase == "barrier");
        if !self.idempotent || !(is_applied || is_blocked) {
            let nothing_to_undo =
                self.idempotent && request.phase == "compensate" && phases.is_empty();
            phases.push(if nothing_to_undo { "barrier".into() } else { request.phase.clone() });
        }
        request.body.clone().into_response()
    }

    /// Answers `/totals` with the number of prepares and commits, less the compensations.
    fn build_totals_response(&self) -> Response {
        let state = self.state.lock();
        let count = |phase| {
            state.ledger.values().flatten().filter(|applied| *applied == phase).count() as i64
        };
        let net_count = count("prepare") + count("commit") - count("compensate");
        json!({ "standing": net_count }).to_string().into_response()
    }
}
