//! Decides under which transaction id each due row runs, or that it may be a duplicate.

use std::{collections::HashSet, sync::Arc, time::Duration};

use assent_engine::{Caller, Engine, Error};
use assent_protocol::{State, TransactionId};
use assent_store::Store;

use crate::{
    blocked::BlockReason,
    identity::{Claim, ClaimFactory, ClaimOwner},
    table::{PendingRow, Precondition},
};

/// What to do with a due row.
pub(crate) enum Decision {
    /// Write `claim` to the row, and run the job.
    Claim {
        claim: Claim,
        /// The claim derived from the row's nonce or content. `None` if the row ran before.
        identity: Option<Claim>,
    },
    /// The row has no nonce, and its id and content equal those of the job with this claim.
    ParkAsDuplicate(Claim),
    /// Leave the row pending.
    Skip(BlockReason),
}

/// Decides about rows by looking up their transactions in the store and among tracked jobs.
pub(crate) struct Decider<'a> {
    pub engine: &'a Arc<Engine>,
    pub store: &'a Store,
    pub claim_factory: &'a ClaimFactory,
    /// Whether this node tracks the transaction, and so may be about to create it.
    pub is_tracked: &'a (dyn Fn(&TransactionId) -> bool + Sync),
}

/// Whether deciding about `row` reads the store.
pub(crate) fn needs_store_lookup(row: &PendingRow) -> bool {
    row.nonce.is_none() || row.precondition != Precondition::NoTransactionId
}

/// Returns the state of transaction `id`, or `None` if the store does not have it.
pub(crate) async fn get_transaction_state(
    engine: &Arc<Engine>,
    id: &TransactionId,
) -> Result<Option<State>, Error> {
    match engine.requests().get_transaction(&Caller::admin(), id, Duration::ZERO).await {
        Err(Error::NotFound(_)) => Ok(None),
        found => Ok(Some(found?.state())),
    }
}

impl Decider<'_> {
    /// Returns a decision for each of `rows`, which pairs a row with the claim derived from its
    /// nonce or content. A row whose lookup fails is skipped.
    pub async fn decide_rows(&self, rows: Vec<(PendingRow, Claim)>) -> Vec<(PendingRow, Decision)> {
        let rows_without_nonce = rows.iter().filter(|(row, _)| row.nonce.is_none());
        let ids = rows_without_nonce.map(|(_, claim)| claim.transaction_id.clone()).collect();
        let existing_ids = self.find_existing_ids(ids).await;
        let mut decisions = Vec::with_capacity(rows.len());
        for (row, identity) in rows {
            let decision = match &existing_ids {
                Ok(existing_ids) => self.decide_row(&row, identity, existing_ids).await.ok(),
                Err(_) => None,
            };
            decisions.push((row, decision.unwrap_or(Decision::Skip(BlockReason::StoreReadFailed))));
        }
        decisions
    }

    /// Decides about `row`, whose derived claim is `identity`. `existing_ids` holds the derived
    /// ids of rows without a nonce that already have a transaction.
    async fn decide_row(
        &self,
        row: &PendingRow,
        identity: Claim,
        existing_ids: &HashSet<TransactionId>,
    ) -> Result<Decision, Error> {
        let previous =
            row.previous_claim.as_ref().map(|claim| (claim, self.claim_factory.get_owner(claim)));
        Ok(match previous {
            Some((previous, ClaimOwner::ThisInstallation)) => {
                Decision::Claim { claim: self.choose_next_claim(previous).await?, identity: None }
            }
            _ if row.precondition == Precondition::MarkedAsNew => {
                let claim = self.find_unused_claim(identity.clone()).await?;
                Decision::Claim { claim, identity: Some(identity) }
            }
            Some((_, ClaimOwner::OtherInstallation)) => {
                Decision::Skip(BlockReason::OtherInstallation)
            }
            _ if existing_ids.contains(&identity.transaction_id) => {
                Decision::ParkAsDuplicate(identity)
            }
            // With a nonce, an existing transaction is this row's own, and `create` returns it.
            _ => Decision::Claim { claim: identity.clone(), identity: Some(identity) },
        })
    }

    /// Returns the claim for a row that was reset to pending: a new one if the transaction of
    /// `previous` was rolled back, and `previous` otherwise. A transaction that is not found keeps
    /// its id, because its creation may be in flight or the store may have been restored, and
    /// participants know the job by that id.
    async fn choose_next_claim(&self, previous: &Claim) -> Result<Claim, Error> {
        let id = &previous.transaction_id;
        let has_failed = !(self.is_tracked)(id)
            && matches!(
                get_transaction_state(self.engine, id).await?,
                Some(State::RolledBack | State::Timeout)
            );
        Ok(if has_failed { self.claim_factory.derive_retry(previous) } else { previous.clone() })
    }

    /// Returns `claim`, or the first claim derived from it whose transaction does not exist.
    async fn find_unused_claim(&self, mut claim: Claim) -> Result<Claim, Error> {
        while !self.find_existing_ids(vec![claim.transaction_id.clone()]).await?.is_empty() {
            claim = self.claim_factory.derive_distinct(&claim);
        }
        Ok(claim)
    }

    /// Returns those of `ids` that are stored, archived or tracked by this node. Does not read the
    /// archive.
    async fn find_existing_ids(
        &self,
        mut ids: Vec<TransactionId>,
    ) -> Result<HashSet<TransactionId>, Error> {
        let stored = self.store.transactions().list_row_versions(&ids).await?;
        ids.retain(self.is_tracked);
        Ok(stored.into_iter().map(|(id, _)| id).chain(ids).collect())
    }
}
