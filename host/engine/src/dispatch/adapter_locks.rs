//! Takes the lock keys that an adapter names for a step, before each call of that step.

use std::time::Duration;

use assent_capabilities::{Invocation, LoadedAdapter};
use assent_protocol::{CallKind, ErrorCode, Outcome, Reason, Reply, Resolution};
use assent_store::{AdapterLockStatus, Store};
use tokio::time::{Instant, sleep};

use crate::cluster::LocalNode;

const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Waits until the transaction holds the lock keys of `invocation`, or until `deadline`. `Err`
/// holds the reply to store instead of making the call.
pub(super) async fn acquire_adapter_locks(
    store: &Store,
    node: &LocalNode,
    adapter: &dyn LoadedAdapter,
    invocation: Invocation<'_>,
    deadline: Instant,
) -> Result<(), Reply> {
    let kind = invocation.call.kind;
    let keys = adapter.get_lock_keys(&invocation).await;
    let keys = keys.map_err(|reason| Reply::not_sent(kind, reason))?;
    let mut interval = FIRST_POLL_INTERVAL;
    loop {
        let status = store.locks().acquire_adapter_locks(&invocation.transaction.id, &keys).await;
        let reason = match status {
            Ok(AdapterLockStatus::Acquired) => return Ok(()),
            Ok(AdapterLockStatus::Deadlocked { key_index, holder }) => {
                let message = format!(
                    "{holder} has the lock {:?} and waits for one of this transaction's; \
                     give both the same order of steps",
                    keys[key_index]
                );
                let reason = Reason::new(ErrorCode::LockHeld, message);
                // An in-doubt step cannot be abandoned automatically, so it is parked.
                return Err(match kind {
                    CallKind::Attempt => Reply::Outcome(Outcome::Refused(reason)),
                    CallKind::Resolve => Reply::Resolution(Resolution::CannotTell(reason)),
                });
            }
            Ok(AdapterLockStatus::Blocked { key_index, holder }) => Reason::new(
                ErrorCode::LockHeld,
                format!("{holder} has the lock {:?}", keys[key_index]),
            ),
            Err(error) => {
                Reason::new(ErrorCode::Busy, format!("cannot take the step's locks: {error}"))
            }
        };
        if Instant::now() + interval >= deadline || node.is_stopping() {
            return Err(Reply::not_sent(kind, reason));
        }
        sleep(interval).await;
        interval = MAX_POLL_INTERVAL.min(2 * interval);
    }
}
