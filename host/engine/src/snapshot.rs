//! Shared copies of a transaction's state.

use std::sync::Arc;

use assent_protocol::Transaction;
use assent_store::MIN_CHARGED_READ_BYTES;

/// A shared, immutable copy of a transaction's state.
pub type Snapshot = Arc<Transaction>;

/// Returns `snapshot` if it is small, and otherwise a copy without payloads to hold during a wait.
pub fn drop_large_payloads(snapshot: Snapshot) -> Snapshot {
    let step_bytes = 1024 * snapshot.plan.steps().len();
    if snapshot.estimate_size() < step_bytes + MIN_CHARGED_READ_BYTES {
        snapshot
    } else {
        snapshot.without_payloads().into()
    }
}
