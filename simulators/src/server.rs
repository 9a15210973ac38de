//! Serves a [`SimulatedSystem`] over HTTP/1.1, and injects faults between it and the client.

use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::sync::Arc;

use http::{HeaderMap, Method};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Fault, Faults};

const MAX_BODY_BYTES: usize = 4 << 20;
const SIGN_ON_PAGE: &str = "<!DOCTYPE html><html><body onload='document.forms[0].submit()'>\
    <form method='post' action='/saml2/idp/sso'><input type='hidden' name='SAMLRequest'>\
    </form></body></html>";

/// The state and request handling of a simulated server.
pub trait SimulatedSystem: Send + 'static {
    /// The kinds of call for which faults can be queued.
    type Call: Copy + Eq + Hash + Send;

    /// Returns the kind of `request`, or `None` for a 404.
    fn classify(request: &Request) -> Option<Self::Call>;
    /// Handles `request`, which is of kind `call`. With `must_refuse`, a write is refused.
    fn handle(&mut self, call: Self::Call, request: &Request, must_refuse: bool) -> Reply;
    /// Invalidates every token or CSRF session.
    fn expire_sessions(&mut self);
    /// Builds the system's reply for an internal error.
    fn build_internal_error() -> Reply;
}

/// A buffered HTTP request.
pub struct Request {
    pub method: Method,
    /// The path, still percent-encoded.
    pub path: String,
    pub query: HashMap<String, String>,
    headers: HeaderMap,
    pub body: String,
}

impl Request {
    /// The value of the header `name`, or `""` if it is missing.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// The value of the cookie `name`, if any.
    pub fn cookie(&self, name: &str) -> Option<&str> {
        let mut cookies = self.header("cookie").split(';');
        cookies.find_map(|cookie| cookie.trim().strip_prefix(name)?.strip_prefix('='))
    }
}

/// Parses `text` as a query string or a form body.
pub fn parse_form(text: &str) -> HashMap<String, String> {
    url::form_urlencoded::parse(text.as_bytes()).into_owned().collect()
}

/// A buffered HTTP response.
pub struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: String,
}

impl Reply {
    pub fn new(status: u16, content_type: &str, body: impl Into<String>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }.header("content-type", content_type)
    }

    /// Builds a plain text reply.
    pub fn text(status: u16, body: &str) -> Self {
        Self::new(status, "text/plain; charset=utf-8", body)
    }

    /// Builds a JSON reply.
    pub fn json(status: u16, body: Value) -> Self {
        Self::new(status, "application/json; charset=utf-8", body.to_string())
    }

    /// Adds the header `name` with `value`.
    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

/// A running HTTP server for `S`. It stops when it is dropped.
pub struct Server<S: SimulatedSystem> {
    url: String,
    shared: Arc<Shared<S>>,
    _stop: DropGuard,
}

struct Shared<S: SimulatedSystem> {
    system: Mutex<S>,
    faults: Faults<S::Call>,
}

impl<S: SimulatedSystem> Server<S> {
    /// Serves `system` on a free loopback port.
    pub async fn start(system: S) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a loopback port is free");
        let url = format!("http://{}", listener.local_addr().expect("the listener is bound"));
        let shared = Arc::new(Shared { system: Mutex::new(system), faults: Faults::new() });
        let stop = CancellationToken::new();
        let accepting = accept_connections(listener, Arc::clone(&shared), stop.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(accepting));
        Self { url, shared, _stop: stop.drop_guard() }
    }

    /// The base URL.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The fault injector.
    pub fn faults(&self) -> &Faults<S::Call> {
        &self.shared.faults
    }

    /// Locks the system's state.
    pub fn system(&self) -> MutexGuard<'_, S> {
        self.shared.system.lock()
    }
}

/// Accepts connections on `listener` forever, and serves each one until `stop` is cancelled.
async fn accept_connections<S: SimulatedSystem>(
    listener: TcpListener,
    shared: Arc<Shared<S>>,
    stop: CancellationToken,
) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The likely cause is the descriptor limit, which lasts until a connection closes.
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            continue;
        };
        stream.set_nodelay(true).ok();
        let shared = Arc::clone(&shared);
        let service = service_fn(move |request| serve_request(Arc::clone(&shared), request));
        let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
        tokio::spawn(stop.clone().run_until_cancelled_owned(connection));
    }
}

/// Buffers and handles `request`. An error closes the connection without a reply.
async fn serve_request<S: SimulatedSystem>(
    shared: Arc<Shared<S>>,
    request: http::Request<Incoming>,
) -> io::Result<http::Response<String>> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(io::Error::other)?;
    let request = Request {
        method: head.method,
        path: head.uri.path().to_owned(),
        query: parse_form(head.uri.query().unwrap_or_default()),
        headers: head.headers,
        body: String::from_utf8_lossy(&body.to_bytes()).into_owned(),
    };
    // Use a separate task, because hyper drops this future when the client disconnects.
    let reply = tokio::spawn(handle_with_fault(shared, request))
        .await?
        .ok_or(io::ErrorKind::ConnectionReset)?;
    let mut response = http::Response::builder().status(reply.status);
    for (name, value) in reply.headers {
        response = response.header(name, value);
    }
    response.body(reply.body).map_err(io::Error::other)
}

/// Handles `request` with the next fault applied. Returns `None` to drop the connection.
async fn handle_with_fault<S: SimulatedSystem>(
    shared: Arc<Shared<S>>,
    request: Request,
) -> Option<Reply> {
    let Some(call) = S::classify(&request) else { return Some(Reply::text(404, "Not Found")) };
    let fault = shared.faults.draw_fault(call);
    match fault {
        Some(Fault::Fail) => return Some(Reply::text(503, "Service Unavailable")),
        Some(Fault::Stall(duration)) => tokio::time::sleep(duration).await,
        Some(Fault::DisconnectAndActAfter(delay)) => {
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                shared.system.lock().handle(call, &request, false);
            });
            return None;
        }
        Some(Fault::SignOnPage) => return Some(Reply::new(200, "text/html", SIGN_ON_PAGE)),
        Some(Fault::Expire) => shared.system.lock().expire_sessions(),
        _ => {}
    }
    let reply = shared.system.lock().handle(call, &request, fault == Some(Fault::Refuse));
    match fault {
        Some(Fault::LoseReply) => None,
        Some(Fault::ErrorAfterActing) => Some(S::build_internal_error()),
        _ => Some(reply),
    }
}
