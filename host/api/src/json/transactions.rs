//! The JSON routes for transactions.

use assent_access::Operation;
use assent_protocol::{
    CommitBy, Json, Request, Step, TruncatedList, deserialize_bounded_steps, limits,
};
use schemars::JsonSchema;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    reply::Reply,
    routes::{Empty, RequestContext, Routes},
    sse,
};
use crate::{
    error::Result,
    methods::{ListQuery, RequestedDecision},
    view::{PageView, TransactionView},
};

/// Adds the transaction, event and job routes to `routes`.
pub(crate) fn add_routes(routes: &mut Routes) {
    routes.add_route(Operation::CreateTransaction, "POST /v1/transactions", create_transaction);
    routes.add_route(Operation::ListTransactions, "GET /v1/transactions", list_transactions);
    routes.add_route(Operation::GetTransactionStatus, "GET /v1/transactions/{id}", get_transaction);
    routes.add_route(
        Operation::CommitTransaction,
        "POST /v1/transactions/{id}/commit",
        |context| decide_transaction(context, RequestedDecision::Commit),
    );
    routes.add_route(
        Operation::RollbackTransaction,
        "POST /v1/transactions/{id}/rollback",
        |context| decide_transaction(context, RequestedDecision::Rollback),
    );
    routes.add_route(
        Operation::WatchTransactions,
        "GET /v1/events",
        sse::stream_server_sent_events,
    );
    routes.add_route(Operation::KickJobs, "POST /v1/jobs/{source}/kick", kick_job_source);
}

/// A request to create a transaction.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Create")]
struct CreateRequest {
    id: Option<String>,
    #[serde(default, deserialize_with = "deserialize_bounded_steps")]
    #[schemars(with = "Option<Vec<Step>>")]
    steps: Vec<Step>,
    flow: Option<String>,
    input: Option<Json>,
    #[schemars(with = "Option<Vec<String>>")]
    locks: Option<TruncatedList<{ limits::MAX_LOCKS }>>,
    commit: Option<CommitBy>,
    timeout_seconds: Option<u32>,
    description: Option<String>,
    /// The acting user.
    context: Option<String>,
    wait_seconds: Option<f64>,
    #[serde(rename = "created_at")]
    #[schemars(with = "Option<serde_json::Value>", description = "Ignored.")]
    _ignored_created_at: Option<IgnoredAny>,
}

/// How long to wait for the outcome before responding.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Wait")]
struct WaitOptions {
    wait_seconds: Option<f64>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct StatusQuery {
    wait_seconds: Option<f64>,
    history: bool,
}

/// Handles `POST /v1/transactions`. `wait_seconds` in the body overrides the one in the query.
async fn create_transaction(
    RequestContext { api, caller, headers, query, body, .. }: RequestContext<
        WaitOptions,
        CreateRequest,
    >,
) -> Result<TransactionView> {
    let CreateRequest {
        steps,
        flow,
        input,
        locks,
        commit,
        timeout_seconds,
        description,
        context,
        ..
    } = body;
    let request = Request {
        steps,
        flow,
        input,
        locks: locks.unwrap_or_default().0,
        commit,
        timeout_seconds,
        description,
        context,
        from_job: false,
    };
    let wait_seconds = body.wait_seconds.or(query.wait_seconds);
    api.transactions
        .create_transaction(&caller, headers, body.id.as_deref(), request, wait_seconds)
        .await
}

/// Handles `GET /v1/transactions/{id}`.
async fn get_transaction(
    RequestContext { api, caller, id, query, .. }: RequestContext<StatusQuery>,
) -> Result<TransactionView> {
    api.transactions.get_transaction(&caller, &id, query.wait_seconds, query.history).await
}

/// Handles `POST /v1/transactions/{id}/commit` or `…/rollback`, according to `decision`.
async fn decide_transaction(
    RequestContext { api, caller, id, query, body, .. }: RequestContext<WaitOptions, WaitOptions>,
    decision: RequestedDecision,
) -> Result<TransactionView> {
    api.transactions
        .decide_transaction(&caller, &id, decision, body.wait_seconds.or(query.wait_seconds))
        .await
}

/// Handles `GET /v1/transactions`.
async fn list_transactions(
    RequestContext { api, caller, query, .. }: RequestContext<ListQuery>,
) -> Result<Reply<PageView>> {
    api.transactions.list_transactions(&caller, query).await.map(Reply)
}

/// Handles `POST /v1/jobs/{source}/kick`.
async fn kick_job_source(
    RequestContext { api, caller, id, .. }: RequestContext,
) -> Result<Reply<Empty>> {
    api.transactions.kick_job_source(&caller, &id).map(|()| Reply(Empty {}))
}
