//! The unencrypted fields of a transaction.

use assent_protocol::{State, Timestamp, Transaction, TransactionId};
use schemars::JsonSchema;

/// The fields of a transaction that are stored unencrypted.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize, JsonSchema)]
pub struct Summary {
    pub id: TransactionId,
    pub caller: String,
    pub state: State,
    pub parked: bool,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

impl Summary {
    /// Extracts the unencrypted fields of `transaction`.
    pub(crate) fn from_transaction(transaction: &Transaction) -> Self {
        Self {
            id: transaction.id.clone(),
            caller: transaction.plan.caller.clone(),
            state: transaction.state(),
            parked: transaction.is_parked(),
            created_at: transaction.plan.created_at,
            updated_at: transaction.progress.updated_at,
        }
    }
}
