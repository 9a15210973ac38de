//! Recovers from a store that may have lost writes: holds it, then reconciles its open
//! transactions with their participants.

mod continuity;
mod reconciliation;

pub(crate) use self::continuity::Confirmation;
pub use self::{
    continuity::StoreRecovery,
    reconciliation::{ReconciledTransaction, Reconciler, ReconciliationCursor},
};
