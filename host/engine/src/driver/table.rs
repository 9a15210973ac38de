//! Spawns drivers, and ensures that a transaction has at most one on this node.

use std::{
    collections::{HashMap, hash_map::Entry},
    panic::AssertUnwindSafe,
    sync::Arc,
};

use assent_protocol::{Transaction, TransactionId};
use assent_store::LoadedTransaction;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::{DriverContext, DriverHandle, DriverMessage, ReplyReceiver, task::Driver};
use crate::{admission::TransactionMemory, deployment::Version, scheduling::DrainToken};

/// The result of starting a driver for a new transaction.
pub(crate) enum StartOutcome {
    /// The reply follows the first write, and is `IdTaken` if the store has the id.
    Started(ReplyReceiver),
    /// Another driver on this node already has the id.
    AlreadyDriven(DriverHandle),
}

/// The result of adding a driver to the table.
enum Registration {
    Spawned(DriverHandle),
    /// Holds the driver that already has the id. The new one was dropped.
    Occupied(DriverHandle),
}

/// The transactions that have a driver on this node.
pub(crate) struct DriverTable {
    context: Arc<DriverContext>,
    handles: Mutex<HashMap<TransactionId, DriverHandle>>,
    tasks: TaskTracker,
}

impl DriverTable {
    /// Creates an empty table, whose drivers share `context`.
    pub fn new(context: DriverContext) -> Arc<Self> {
        Arc::new(Self {
            context: context.into(),
            handles: Mutex::default(),
            tasks: TaskTracker::new(),
        })
    }

    /// The number of drivers.
    pub fn count(&self) -> usize {
        self.handles.lock().len()
    }

    /// Returns the driver of transaction `id`, or `None` if it has none on this node.
    pub fn get_handle(&self, id: &TransactionId) -> Option<DriverHandle> {
        self.handles.lock().get(id).cloned()
    }

    /// Spawns a driver for the new `transaction`, which is pinned to `versions` and holds `memory`.
    pub fn start_new(
        self: &Arc<Self>,
        transaction: Transaction,
        versions: Vec<Arc<Version>>,
        memory: Arc<TransactionMemory>,
    ) -> StartOutcome {
        let (driver, reply) = Driver::for_new(&self.context, transaction, versions, memory);
        match self.spawn_driver(driver) {
            Registration::Spawned(_) => StartOutcome::Started(reply),
            Registration::Occupied(handle) => StartOutcome::AlreadyDriven(handle),
        }
    }

    /// Sends `message` to this node's driver for `stored`, spawning one if there is none. No other
    /// node may own the transaction.
    pub fn resume(
        self: &Arc<Self>,
        stored: LoadedTransaction,
        memory: Arc<TransactionMemory>,
        drain_token: Option<DrainToken>,
        message: DriverMessage,
    ) {
        let driver = Driver::for_stored(&self.context, stored, memory, drain_token);
        let (Registration::Spawned(handle) | Registration::Occupied(handle)) =
            self.spawn_driver(driver);
        handle.send(message);
    }

    /// Registers `driver` and spawns its task, unless its transaction already has a driver.
    fn spawn_driver(self: &Arc<Self>, mut driver: Driver) -> Registration {
        // Neither generic nor async, so that the task's code is generated once, in this crate.
        let table = self.clone();
        let handle = driver.handle().clone();
        match self.handles.lock().entry(driver.id().clone()) {
            Entry::Occupied(other) => return Registration::Occupied(other.get().clone()),
            Entry::Vacant(vacant_entry) => vacant_entry.insert(handle.clone()),
        };
        self.tasks.spawn(async move {
            // A violated invariant stops only this transaction.
            if AssertUnwindSafe(driver.run()).catch_unwind().await.is_err() {
                Box::pin(table.quarantine_transaction(driver.id(), "the driver task panicked"))
                    .await;
            }
            table.handles.lock().remove(driver.id());
        });
        Registration::Spawned(handle)
    }

    /// Logs `reason` and quarantines transaction `id`. No node drives it until some node starts.
    pub async fn quarantine_transaction(&self, id: &TransactionId, reason: &str) {
        tracing::error!(
            code = "QUARANTINED",
            transaction = id.as_str(),
            reason,
            "the transaction is quarantined"
        );
        // If this fails, the transaction becomes due and is quarantined again.
        let _ = self.context.store.owners().quarantine_transaction(id).await;
    }

    /// Wakes every driver, and waits until all have exited. The node must be stopping.
    pub async fn drain(&self) {
        // Each driver stores its transaction as due, so that another node resumes it at once.
        self.handles
            .lock()
            .values()
            .for_each(|handle| handle.send(DriverMessage::with_reply(None).0));
        self.tasks.close();
        self.tasks.wait().await;
    }
}
