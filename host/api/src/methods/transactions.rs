//! The methods that create, read, list and decide transactions, and that wake a job source.

use std::{sync::Arc, time::Duration};

use assent_engine::{Caller, Engine, NewTransaction};
use assent_protocol::{Request, Transaction, TransactionId, ValidationError};
use assent_store::TransactionFilter;
use futures_util::future::try_join_all;
use http::HeaderMap;

use crate::{
    error::{ApiError, Code, Result},
    fields::{parse_cursor, parse_enum_field, parse_traceparent},
    view::{ListedView, PageView, TransactionView},
};

const MAX_WAIT_SECONDS: f64 = 300.0;
const DEFAULT_DECISION_WAIT_SECONDS: f64 = 30.0;
const DEFAULT_PAGE_SIZE: u32 = 100;
const MAX_PAGE_SIZE: u32 = 1000;

/// The filters and page of a transaction listing. Empty strings mean absent.
#[derive(Debug, Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ListQuery {
    pub state: String,
    pub parked: bool,
    pub cursor: String,
    pub limit: Option<u32>,
}

/// The outcome that a caller requests for a transaction.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RequestedDecision {
    Commit,
    Rollback,
}

/// The transaction methods, which services call.
pub(crate) struct TransactionMethods {
    pub engine: Arc<Engine>,
}

impl TransactionMethods {
    /// Returns the view of `transaction`, naming any unavailable participant that it waits for.
    fn build_view(&self, transaction: &Transaction) -> TransactionView {
        TransactionView::from_transaction(transaction)
            .with_outages(self.engine.pauses().create_outage_lookup())
    }

    /// Creates a transaction from `request`, and waits up to `wait_seconds` for its outcome. Its id
    /// is `id` or the `Idempotency-Key` in `headers`, or is generated if both are absent.
    pub async fn create_transaction(
        &self,
        caller: &Caller,
        headers: HeaderMap,
        id: Option<&str>,
        request: Request,
        wait_seconds: Option<f64>,
    ) -> Result<TransactionView> {
        let creation = NewTransaction {
            id: parse_requested_id(id, &headers)?,
            request,
            trace: parse_traceparent(&headers),
        };
        // The headers borrow the connection's read buffer, which hyper cannot reuse while they exist.
        drop(headers);
        let created = self
            .engine
            .requests()
            .create(caller, creation, parse_wait_seconds(wait_seconds)?)
            .await?;
        Ok(self.build_view(&created))
    }

    /// Returns transaction `id`, after waiting up to `wait_seconds` for its outcome. With
    /// `include_history`, the view also has the transaction's history.
    pub async fn get_transaction(
        &self,
        caller: &Caller,
        id: &str,
        wait_seconds: Option<f64>,
        include_history: bool,
    ) -> Result<TransactionView> {
        let id = TransactionId::parse(id, "id")?;
        let found = self
            .engine
            .requests()
            .get_transaction(caller, &id, parse_wait_seconds(wait_seconds)?)
            .await?;
        if !include_history {
            return Ok(self.build_view(&found));
        }
        drop(found);
        let (transaction, entries) = self.engine.requests().get_history(caller, &id).await?;
        Ok(TransactionView::with_history(&transaction, entries)
            .with_outages(self.engine.pauses().create_outage_lookup()))
    }

    /// Requests `decision` for transaction `id`. Waits up to `wait_seconds`, 30 by default, for the
    /// outcome.
    pub async fn decide_transaction(
        &self,
        caller: &Caller,
        id: &str,
        decision: RequestedDecision,
        wait_seconds: Option<f64>,
    ) -> Result<TransactionView> {
        let id = TransactionId::parse(id, "id")?;
        let wait_duration =
            parse_wait_seconds(wait_seconds.or(Some(DEFAULT_DECISION_WAIT_SECONDS)))?;
        let commit = decision == RequestedDecision::Commit;
        let decided =
            self.engine.requests().request_decision(caller, &id, commit, wait_duration).await?;
        Ok(self.build_view(&decided))
    }

    /// Returns one page of the transactions that match `query` and are visible to `caller`.
    pub async fn list_transactions(&self, caller: &Caller, query: ListQuery) -> Result<PageView> {
        let limit = query.limit.unwrap_or(DEFAULT_PAGE_SIZE);
        if !(1..=MAX_PAGE_SIZE).contains(&limit) {
            return Err(ValidationError::new("limit", format!("use 1 to {MAX_PAGE_SIZE}")).into());
        }
        let state = parse_enum_field("state", &query.state)?;
        let before = parse_cursor(&query.cursor)?;
        let filter = TransactionFilter { state, before, parked: query.parked, caller: None };
        let page = self.engine.requests().list_transactions(caller, filter, limit).await?;
        let mut transactions: Vec<_> =
            page.transactions.into_iter().map(ListedView::from).collect();
        if query.parked {
            // Load three at a time, to bound the store connections and the memory used.
            for group in transactions.chunks_mut(3) {
                let load_parked_steps = async |listed: &mut ListedView| {
                    let found = self
                        .engine
                        .requests()
                        .find_readable_transaction(&listed.summary.id)
                        .await?;
                    found.inspect(|found| listed.add_parked_steps(found));
                    Ok::<_, ApiError>(())
                };
                try_join_all(group.iter_mut().map(load_parked_steps)).await?;
            }
        }
        Ok(PageView { transactions, next_cursor: page.next.map(|position| position.to_string()) })
    }

    /// Wakes the poller of job source `name`. Fails if it is unknown or not granted to `caller`.
    pub fn kick_job_source(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.authorize_kick(name)?;
        let create_not_found_error = || {
            ApiError::new(Code::JobSourceNotFound, format!("the config has no [jobs.{name:.64}]"))
        };
        self.engine
            .registry()
            .current()
            .jobs
            .get(name)
            .ok_or_else(create_not_found_error)?
            .kicked
            .notify_one();
        Ok(())
    }
}

/// Returns the transaction id from `id` or the `Idempotency-Key` in `headers`, or `None` if both
/// are absent. Fails if they differ or one is malformed.
fn parse_requested_id(id: Option<&str>, headers: &HeaderMap) -> Result<Option<TransactionId>> {
    let id = id.map(|id| TransactionId::parse(id, "id")).transpose()?;
    let Some(key) = headers.get("idempotency-key").or_else(|| headers.get("idempotency_key"))
    else {
        return Ok(id);
    };
    // The IETF draft for this header puts the key in quotes.
    let key = String::from_utf8_lossy(key.as_bytes());
    let key = TransactionId::parse(key.trim_matches('"'), "Idempotency-Key")?;
    if id.is_some_and(|id| id != key) {
        return Err(ValidationError::new(
            "id",
            "the id differs from Idempotency-Key; send only one, or make them equal",
        )
        .into());
    }
    Ok(Some(key))
}

/// Converts `seconds` to a duration, zero for `None`. Fails outside 0 to [`MAX_WAIT_SECONDS`].
fn parse_wait_seconds(seconds: Option<f64>) -> Result<Duration> {
    match seconds.unwrap_or(0.0) {
        seconds @ 0.0..=MAX_WAIT_SECONDS => Ok(Duration::from_secs_f64(seconds)),
        _ => {
            Err(ValidationError::new("wait_seconds", format!("use 0 to {MAX_WAIT_SECONDS}")).into())
        }
    }
}
