//! The operator methods for a store that has lost writes.

use std::sync::Arc;

use assent_engine::{Caller, Engine};
use assent_protocol::{ParkReason, State, Transaction, ValidationError};
use assent_store::{ContinuityStatus, Store};

use crate::{
    error::Result,
    history::describe_findings,
    operator::{
        ReconcileRequest, ReconcileResponse, ReconciledTransaction, StoreRequest, StoreResponse,
    },
};

/// The methods that hold, reconcile and release the store.
pub(crate) struct RecoveryMethods {
    pub engine: Arc<Engine>,
    pub store: Arc<Store>,
}

impl RecoveryMethods {
    /// Reconciles one page of open transactions from `cursor`. With `dry_run`, stores nothing.
    pub async fn reconcile_store(
        &self,
        caller: &Caller,
        ReconcileRequest { reason, dry_run, cursor }: ReconcileRequest,
    ) -> Result<ReconcileResponse> {
        let cursor = (!cursor.is_empty()).then(|| cursor.parse()).transpose();
        let cursor = cursor
            .map_err(|()| ValidationError::new("cursor", "pass on a `next_cursor` unchanged"))?;
        let (reconciled, next) =
            self.engine.reconciler().reconcile_page(caller, cursor, &reason, dry_run).await?;
        Ok(ReconcileResponse {
            transactions: reconciled.into_iter().map(describe_reconciled).collect(),
            next_cursor: next.map(|cursor| cursor.to_string()).unwrap_or_default(),
        })
    }

    /// Holds the store until it is reconciled, for lost writes that the nodes cannot detect.
    pub async fn hold_store(
        &self,
        caller: &Caller,
        request: StoreRequest,
    ) -> Result<StoreResponse> {
        self.engine.store_recovery().hold_store(caller, &request.reason).await?;
        Ok(self.get_store_status())
    }

    /// Releases a store that is held only because it was moved to another server.
    pub async fn confirm_store_move(
        &self,
        caller: &Caller,
        request: StoreRequest,
    ) -> Result<StoreResponse> {
        self.engine.store_recovery().confirm_move(caller, &request.reason).await?;
        Ok(self.get_store_status())
    }

    /// Ends the recovery, so that new transactions are no longer looked up before they run.
    pub async fn end_recovery(
        &self,
        caller: &Caller,
        request: StoreRequest,
    ) -> Result<StoreResponse> {
        self.engine.store_recovery().end_recovery(caller, &request.reason).await?;
        Ok(self.get_store_status())
    }

    /// Returns whether the store is serving, held or recovering.
    fn get_store_status(&self) -> StoreResponse {
        let status = match self.store.continuity().get().status {
            ContinuityStatus::Serving => "serving",
            ContinuityStatus::Held { .. } | ContinuityStatus::Unconfirmed(_) => "held",
            ContinuityStatus::Recovering { .. } => "recovering",
        };
        StoreResponse { status: status.into() }
    }
}

/// Converts a reconciled transaction to its API message. An unreadable one is `damaged`.
fn describe_reconciled(
    assent_engine::ReconciledTransaction { id, transaction }: assent_engine::ReconciledTransaction,
) -> ReconciledTransaction {
    let transaction = transaction.as_deref();
    let next_survey_at = transaction.and_then(Transaction::get_next_survey_time);
    ReconciledTransaction {
        id: id.to_string(),
        result: transaction.map_or("damaged", get_reconciliation_result).into(),
        findings: transaction.map(describe_findings).unwrap_or_default(),
        next_survey_at: next_survey_at.map(|time| time.to_string()).unwrap_or_default(),
    }
}

/// Returns the API's `result` string for `transaction` after it was surveyed.
fn get_reconciliation_result(transaction: &Transaction) -> &'static str {
    let is_decision_lost = transaction
        .progress
        .steps
        .iter()
        .any(|step| step.park_reason() == Some(ParkReason::DecisionLost));
    match transaction.state() {
        State::Committing | State::Committed => "commit",
        State::RollingBack | State::RolledBack | State::Timeout => "rollback",
        _ if is_decision_lost => "parked",
        _ if transaction.is_unreconciled() => "waiting",
        State::Active | State::Prepared => "running",
    }
}
