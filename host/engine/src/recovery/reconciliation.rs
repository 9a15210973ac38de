//! Surveys all open transactions of a held store, and ends the hold.

use std::{fmt, str::FromStr, sync::Arc};

use assent_protocol::{Event, State, Timestamp, TransactionId};
use assent_store::{ContinuityStatus, Cursor, Store, StoreError, TransactionFilter};
use futures_util::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use serde_json::json;

use crate::{
    Error, Snapshot,
    access::Caller,
    audit::AuditLog,
    cluster::LocalNode,
    dispatch::{CallPurpose, Dispatcher},
    driver::begin_transition,
    drop_large_payloads,
    recovery::StoreRecovery,
    requests::Requests,
};

const PAGE_SIZE: u32 = 200;
const CONCURRENT_SURVEYS: usize = 16;
/// A survey moves a transaction only to a state that is listed earlier, so none is seen twice.
const OPEN_STATES: [State; 4] =
    [State::Committing, State::RollingBack, State::Prepared, State::Active];

/// Where the next page of a reconciliation starts.
#[derive(Clone, Debug, Default)]
pub struct ReconciliationCursor {
    /// An index into [`OPEN_STATES`].
    state_index: usize,
    before: Option<Cursor>,
}

/// The transactions of one page, and the cursor of the next page if there is one.
type ReconciliationPage = (Vec<ReconciledTransaction>, Option<ReconciliationCursor>);

/// One transaction after its survey.
pub struct ReconciledTransaction {
    pub id: TransactionId,
    /// `None` if its record is damaged.
    pub transaction: Option<Snapshot>,
}

/// Executes an operator's reconciliation of the open transactions, a page at a time.
pub struct Reconciler {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    audit_log: Arc<AuditLog>,
    store_recovery: Arc<StoreRecovery>,
    dispatcher: Arc<Dispatcher>,
    requests: Arc<Requests>,
}

impl Reconciler {
    pub(crate) fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        audit_log: &Arc<AuditLog>,
        store_recovery: &Arc<StoreRecovery>,
        dispatcher: &Arc<Dispatcher>,
        requests: &Arc<Requests>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            audit_log: audit_log.clone(),
            store_recovery: store_recovery.clone(),
            dispatcher: dispatcher.clone(),
            requests: requests.clone(),
        })
    }

    /// Surveys one page of the open transactions and, unless `dry_run`, adopts the results. The
    /// last page, which has no next cursor, ends the hold.
    pub fn reconcile_page<'a>(
        &'a self,
        caller: &'a Caller,
        cursor: Option<ReconciliationCursor>,
        reason: &'a str,
        dry_run: bool,
    ) -> BoxFuture<'a, Result<ReconciliationPage, Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            if self.node.is_paused {
                return Err(Error::Paused);
            }
            if self.store.continuity().verify().await?.status == ContinuityStatus::Serving {
                return Err(Error::RecoveryRefused(
                    "the store is not held; if it has lost writes, run `assent store hold` first",
                ));
            }
            if !dry_run {
                if cursor.is_none() {
                    self.audit_log
                        .audit_operator_action(caller, "store_reconciled", reason, json!({}))
                        .await?;
                }
                self.store_recovery.prepare_for_recovery_records().await?;
            }
            // A dry run shows what a hold that began now would find.
            let epoch = self
                .store
                .continuity()
                .get()
                .epoch
                .filter(|_| self.node.get_server_change().is_none());
            let epoch = epoch.unwrap_or(self.store.clock.now());

            let ReconciliationCursor { state_index, before } = cursor.unwrap_or_default();
            let filter = TransactionFilter {
                state: Some(OPEN_STATES[state_index]),
                before,
                ..TransactionFilter::default()
            };
            let page = self.store.transactions().list(&filter, PAGE_SIZE).await?;
            let ids = Vec::from_iter(page.transactions.into_iter().map(|summary| summary.id));
            let surveys =
                ids.into_iter().map(|id| self.reconcile_transaction(caller, id, epoch, dry_run));
            let reconciled =
                stream::iter(surveys).buffered(CONCURRENT_SURVEYS).try_collect().await?;

            let state_index = state_index + usize::from(page.next.is_none());
            let next = ReconciliationCursor { state_index, before: page.next };
            let is_complete = state_index == OPEN_STATES.len();
            if is_complete && !dry_run {
                self.store.continuity().begin_recovery(epoch).await?;
                self.store_recovery.announce_continuity().await;
            }
            Ok((reconciled, (!is_complete).then_some(next)))
        })
    }

    /// Surveys transaction `id` in `epoch` and, unless `dry_run`, stores the result.
    async fn reconcile_transaction(
        &self,
        caller: &Caller,
        id: TransactionId,
        epoch: Timestamp,
        dry_run: bool,
    ) -> Result<ReconciledTransaction, Error> {
        let mut transaction = match self.store.transactions().read(&id).await {
            Ok(Some(stored)) => stored.transaction,
            // It is reconciled when it can be read again.
            Ok(None) | Err(StoreError::Unreadable(_) | StoreError::TooLarge { .. }) => {
                return Ok(ReconciledTransaction { id, transaction: None });
            }
            Err(error) => return Err(error.into()),
        };
        begin_transition(&self.store, &mut transaction, Some(epoch)).finish_without_calls();
        let purpose = if dry_run { CallPurpose::DryRunSurvey } else { CallPurpose::Survey };
        let transaction =
            match self.dispatcher.run_survey(&transaction, purpose).await.map(Event::Surveyed) {
                Some(event) if dry_run => {
                    begin_transition(&self.store, &mut transaction, Some(epoch))
                        .handle_event(event)?;
                    transaction.into()
                }
                Some(event) => self.requests.submit_event(caller, &id, event).await?,
                None => transaction.into(),
            };
        Ok(ReconciledTransaction { id, transaction: Some(drop_large_payloads(transaction)) })
    }
}

impl fmt::Display for ReconciliationCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/", self.state_index)?;
        self.before.iter().try_for_each(|cursor| cursor.fmt(f))
    }
}

impl FromStr for ReconciliationCursor {
    type Err = ();

    /// Parses `STATE_INDEX/CURSOR`, where the index is into `OPEN_STATES` and the cursor may be
    /// empty.
    fn from_str(text: &str) -> Result<Self, ()> {
        let (state_index, before) = text.split_once('/').ok_or(())?;
        let state_index =
            state_index.parse().ok().filter(|index| *index < OPEN_STATES.len()).ok_or(())?;
        let before = (!before.is_empty()).then(|| before.parse()).transpose()?;
        Ok(Self { state_index, before })
    }
}
