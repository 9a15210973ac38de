//! Delivers the store's lock grants and conflicts to their transactions.

use std::sync::Arc;

use assent_protocol::{ErrorCode, Event, Plan, Reason};
use assent_store::{LockStatus, Store};

use crate::{admission::Admission, cluster::LocalNode, driver::DriverTable};

/// Passes changes of lock status from the store to drivers.
pub(crate) struct LockUpdates {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    admission: Arc<Admission>,
    drivers: Arc<DriverTable>,
}

impl LockUpdates {
    pub fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        admission: &Arc<Admission>,
        drivers: &Arc<DriverTable>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            admission: admission.clone(),
            drivers: drivers.clone(),
        })
    }

    /// Forwards each lock status to its transaction, and loads one whose locks are granted.
    pub async fn run(self: Arc<Self>) {
        while let Some(status) = self.store.locks().receive_status().await {
            if let Some(handle) = self.drivers.get_handle(&status.id) {
                handle.send(self.create_lock_event(&handle.plan, status).into());
            } else if status.blocking_lock.is_none() && self.node.check_ready().is_ok() {
                let updates = self.clone();
                // If this fails, the transaction soon becomes due anyway.
                tokio::spawn(async move {
                    if let Ok(Some(stored)) = updates.store.transactions().read(&status.id).await
                        && !stored.transaction.progress.locked
                        && !stored.transaction.progress.finished
                        && stored.ownership.owner.is_claimable()
                        && let Some(memory) = updates
                            .admission
                            .try_resume(stored.journal.holder, stored.transaction.estimate_size())
                    {
                        updates.drivers.resume(stored, memory, None, Event::Locked.into());
                    }
                });
            }
        }
    }

    /// Converts `status` to `Locked`, or to `Blocked` with the contended key from `plan`.
    fn create_lock_event(&self, plan: &Plan, status: LockStatus) -> Event {
        let Some(blocking_lock) = status.blocking_lock else { return Event::Locked };
        let key = plan
            .request
            .locks
            .iter()
            .find(|key| self.store.locks().compute_name(key) == blocking_lock.name);
        let message = format!(
            "{} has the lock {:?}",
            blocking_lock.holder,
            key.unwrap_or(&blocking_lock.name)
        );
        Event::Blocked(Reason::new(ErrorCode::LockHeld, message))
    }
}
