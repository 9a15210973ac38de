//! An HTTP service whose handler builds each reply itself, and edits a ledger of records.

use std::sync::Arc;

use axum::response::Response;
use http::request::Parts;
use parking_lot::Mutex;

/// A loopback HTTP server with a ledger that its handler edits.
pub struct StubService {
    pub url: String,
    ledger: Arc<Mutex<Vec<String>>>,
}

impl StubService {
    /// Starts the server. `handler` receives the head of each request, and the ledger.
    pub async fn start(
        handler: impl Fn(&Parts, &mut Vec<String>) -> Response + Clone + Send + Sync + 'static,
    ) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let ledger = Arc::<Mutex<Vec<String>>>::default();
        let shared_ledger = ledger.clone();
        let routes = axum::Router::new().fallback(async move |head: Parts, _: bytes::Bytes| {
            handler(&head, &mut shared_ledger.lock())
        });
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { url, ledger }
    }

    /// Returns a copy of the ledger.
    pub fn list_records(&self) -> Vec<String> {
        self.ledger.lock().clone()
    }

    /// Returns the TOML of a `builtin:http` participant. `settings` are the lines besides `url`.
    pub fn format_participant(&self, name: &str, settings: &str) -> String {
        let url = &self.url;
        format!(
            "[participants.{name}]\nadapter = 'builtin:http'\nallow = ['{url}']\nbackoff = '5ms'\n\
             [participants.{name}.settings]\nurl = '{url}'\n{settings}\n"
        )
    }
}
