//! A client of the JSON API, with helpers that wait for a transaction's state.

use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::{Method, header::HeaderMap};

use super::{Value, json, merge_json, wait_for_value};

/// A client of a server's JSON API. Clones share the address, so they survive restarts.
#[derive(Clone)]
pub struct ApiClient {
    http: reqwest::Client,
    address: Arc<Mutex<String>>,
    token: String,
}

/// An HTTP response from the API.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// The body parsed as JSON, or null if it is not JSON.
    pub json: Value,
}

impl ApiClient {
    /// Creates a client that authenticates with `token`. It has no address until `set_address`.
    pub(super) fn new(token: &str) -> Self {
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { http, address: Arc::default(), token: token.into() }
    }

    /// Points this client and its clones at `address`, a `host:port`.
    pub(super) fn set_address(&self, address: &str) {
        *self.address.lock() = address.into();
    }

    /// The server's current `host:port`.
    pub fn address(&self) -> String {
        self.address.lock().clone()
    }

    /// Returns a client of the same server that authenticates with `token`.
    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.into(), ..self.clone() }
    }

    /// Builds an authenticated request for `path`, without sending it.
    pub fn build_request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        self.http
            .request(method, format!("http://{}{path}", self.address()))
            .bearer_auth(&self.token)
    }

    /// Sends the request in `builder`. Returns `None` if no complete response arrives.
    pub async fn try_send(builder: reqwest::RequestBuilder) -> Option<Reply> {
        let response = builder.send().await.ok()?;
        let status = response.status().as_u16();
        let headers = response.headers().clone();
        let text = response.text().await.ok()?;
        Some(Reply { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text })
    }

    /// Posts `body` to `path`. Returns `None` if no complete response arrives.
    pub async fn try_post(&self, path: &str, body: impl ToString) -> Option<Reply> {
        Self::try_send(self.build_request(Method::POST, path).body(body.to_string())).await
    }

    /// Posts `body` to `path`. Panics if no complete response arrives.
    pub async fn post(&self, path: &str, body: impl ToString) -> Reply {
        self.try_post(path, body).await.expect("no response to the POST request")
    }

    /// Gets `path`. Panics if no complete response arrives.
    pub async fn get(&self, path: &str) -> Reply {
        Self::try_send(self.build_request(Method::GET, path))
            .await
            .expect("no response to the GET request")
    }

    /// Creates a transaction from `body`, and returns it once it is durable.
    pub async fn begin_transaction(&self, body: Value) -> Value {
        self.post("/v1/transactions", body).await.expect_ok()
    }

    /// Creates a transaction from `body`, and returns it once it is final, parked or waiting for
    /// the caller's decision. Waits up to 60 s.
    pub async fn run_transaction(&self, body: Value) -> Value {
        self.begin_transaction(merge_json(json!({ "wait_seconds": 60 }), body)).await
    }

    /// Posts `decision`, which is `commit` or `rollback`, for transaction `id`.
    pub async fn send_decision(&self, id: &str, decision: &str) -> Reply {
        self.post(&format!("/v1/transactions/{id}/{decision}"), "").await
    }

    /// Returns transaction `id` with its history.
    pub async fn get_transaction(&self, id: &str) -> Value {
        self.get(&format!("/v1/transactions/{id}?history=true")).await.expect_ok()
    }

    /// Polls transaction `id` until it satisfies `predicate`, and returns it.
    pub async fn wait_for_transaction(
        &self,
        id: &str,
        predicate: impl Fn(&Value) -> bool,
    ) -> Value {
        wait_for_value(&format!("{id} satisfies the predicate"), async || {
            Some(self.get_transaction(id).await).filter(&predicate)
        })
        .await
    }

    /// Waits until transaction `id` is in a final state, and returns it.
    pub async fn wait_until_finished(&self, id: &str) -> Value {
        self.wait_for_transaction(id, |transaction| {
            ["committed", "rolled_back", "timeout"]
                .iter()
                .any(|state| transaction["state"] == *state)
        })
        .await
    }

    /// Returns the value of `series` (metric name and labels), or `None` if it is not exported.
    pub async fn get_metric(&self, series: &str) -> Option<f64> {
        let text = self.get("/metrics").await.text;
        text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Returns the ids of all transactions that match the query string `query`, across pages.
    pub async fn list_transaction_ids(&self, query: &str) -> Vec<String> {
        let mut ids = Vec::new();
        let mut cursor = Some(String::new());
        while let Some(after) = cursor {
            let page = self
                .get(&format!("/v1/transactions?limit=1000&cursor={after}&{query}"))
                .await
                .expect_ok();
            ids.extend(
                page["transactions"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|transaction| transaction["id"].as_str().unwrap().into()),
            );
            cursor = page["next_cursor"].as_str().map(Into::into);
        }
        ids
    }

    /// Waits until the body of `/health` contains `text`.
    pub async fn wait_until_health_contains(&self, text: &str) {
        super::wait_until(&format!("/health has {text}"), async || {
            self.get("/health").await.text.contains(text)
        })
        .await;
    }

    /// Returns the number of transactions that the node has in memory.
    pub async fn count_in_memory(&self) -> usize {
        self.get_metric("assent_transactions_in_memory").await.unwrap() as usize
    }

    /// Waits until no transaction is open. On timeout, panics with one that is stuck.
    pub async fn wait_until_none_open(&self) {
        let start = std::time::Instant::now();
        while self.get("/health").await.json["transactions"]["open"] != 0 {
            if start.elapsed() > super::TEST_TIMEOUT {
                for state in ["active", "prepared", "committing", "rolling_back"] {
                    let page =
                        self.get(&format!("/v1/transactions?state={state}")).await.expect_ok();
                    if let Some(id) = page["transactions"][0]["id"].as_str() {
                        panic!("{id} is stuck: {}", self.get_transaction(id).await);
                    }
                }
                panic!("/health counts an open transaction, but none is listed");
            }
            tokio::time::sleep(std::time::Duration::from_millis(15)).await;
        }
    }
}

impl Reply {
    /// Asserts that the status is 200, and returns the JSON body.
    #[track_caller]
    pub fn expect_ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json
    }

    /// Asserts that this is an error response with HTTP `status` and error `code`.
    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str) {
        assert_eq!(
            (self.status, self.json["error"]["code"].as_str()),
            (status, Some(code)),
            "{}",
            self.text
        );
    }
}
