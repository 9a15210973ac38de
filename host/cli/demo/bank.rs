//! An in-memory bank that implements the protocol of `builtin:http`.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use axum::response::{IntoResponse, Response};
use http::{Request, StatusCode};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;

#[derive(serde::Deserialize)]
struct TransferRequest {
    account: String,
    amount: u32,
    /// Apply the first request, then close the connection without a response.
    #[serde(default)]
    lose_reply: bool,
}

/// A demo participant with the operations `debit` and `credit`.
pub struct Bank {
    /// If `false`, the bank applies a repeated request again.
    is_idempotent: bool,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    balances: BTreeMap<String, i64>,
    /// Receipt numbers by idempotency key.
    receipts: HashMap<String, usize>,
}

impl Bank {
    /// Creates a bank whose only `account` holds `balance`.
    pub fn new(is_idempotent: bool, account: &str, balance: i64) -> Arc<Self> {
        let ledger = Ledger { balances: [(account.into(), balance)].into(), ..Ledger::default() };
        Arc::new(Self { is_idempotent, ledger: ledger.into() })
    }

    /// The balance of `account`. Panics if there is no such account.
    pub fn balance(&self, account: &str) -> i64 {
        self.ledger.lock().balances[account]
    }

    /// Serves the bank on a free loopback port, and returns its address.
    pub async fn start_server(self: Arc<Self>) -> std::io::Result<SocketAddr> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let bank = self.clone();
                let serve = service_fn(move |request| bank.clone().handle_request(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), serve));
            }
        });
        address
    }

    /// Handles an operation or a status lookup. An error closes the connection with no response.
    async fn handle_request(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> anyhow::Result<Response> {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(axum::body::Body::new(body), 1 << 16).await?;
        let key =
            head.headers.get("idempotency-key").and_then(|key| key.to_str().ok()).unwrap_or("");
        let ledger = &mut *self.ledger.lock();
        let previous_receipt =
            ledger.receipts.get(key).map(|receipt| json!({ "receipt": receipt }));
        let path: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let (sign, phase) = match path[..] {
            [_, _, "status"] => {
                let status =
                    json!({ "applied": previous_receipt.is_some(), "output": previous_receipt });
                return Ok(status.to_string().into_response());
            }
            ["credit", phase] => (1, phase),
            ["debit", phase] => (-1, phase),
            _ => return Ok(create_refusal("the operations are `debit` and `credit`")),
        };
        if let Some(previous_receipt) = previous_receipt.as_ref().filter(|_| self.is_idempotent) {
            return Ok(previous_receipt.to_string().into_response());
        }
        let Ok(transfer) = serde_json::from_slice::<TransferRequest>(&body) else {
            return Ok(create_refusal("send an `account` and a whole `amount`"));
        };
        let receipt = match ledger.post_entry(
            key,
            phase,
            &transfer.account,
            sign * i64::from(transfer.amount),
        ) {
            Ok(receipt) => receipt,
            Err(reason) => return Ok(create_refusal(reason)),
        };
        anyhow::ensure!(!transfer.lose_reply || previous_receipt.is_some(), "the reply is lost");
        Ok(json!({ "receipt": receipt }).to_string().into_response())
    }
}

impl Ledger {
    /// Applies `phase` of the step with idempotency `key`, and returns a receipt number or the
    /// reason for refusal. The first phase adds `change` to `account`; compensation reverses it.
    fn post_entry(
        &mut self,
        key: &str,
        phase: &str,
        account: &str,
        change: i64,
    ) -> Result<usize, &'static str> {
        let step = key.strip_suffix(phase).unwrap_or(key);
        let has_receipt = |phase| self.receipts.contains_key(&format!("{step}{phase}"));
        let is_applied = has_receipt("prepare") || has_receipt("commit");
        let change = match phase {
            "compensate" if is_applied => -change,
            "compensate" => 0,
            _ if has_receipt("compensate") => return Err("this was cancelled before it arrived"),
            "commit" if has_receipt("prepare") => 0,
            _ => change,
        };
        if change != 0 {
            let balance = self.balances.get_mut(account).ok_or("there is no such account")?;
            if *balance + change < 0 && phase != "compensate" {
                return Err("there is not enough money");
            }
            *balance += change;
        }
        let receipt = 1001 + self.receipts.len();
        self.receipts.insert(key.into(), receipt);
        Ok(receipt)
    }
}

/// Returns a 422 response whose body is `reason`.
fn create_refusal(reason: &'static str) -> Response {
    (StatusCode::UNPROCESSABLE_ENTITY, reason).into_response()
}
