//! Releases the transactions of nodes that have left the cluster.

use std::{sync::Arc, time::Duration};

use assent_store::{Owner, Store, StoreError};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{cluster::HEARTBEAT_INTERVAL, scheduling::Scheduler};

/// The scan repeats because a dead node's last write can commit after its work was released.
const ORPHAN_SCAN_INTERVAL: Duration = Duration::from_secs(10);

/// Makes orphaned transactions available to the nodes whose shards contain them.
pub(crate) struct Takeover {
    store: Arc<Store>,
    scheduler: Arc<Scheduler>,
    /// Wakes the takeover task when a node has left `assent_nodes`.
    pub node_removed: Notify,
}

impl Takeover {
    pub fn new(store: &Arc<Store>, scheduler: &Arc<Scheduler>) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            scheduler: scheduler.clone(),
            node_removed: Notify::new(),
        })
    }

    /// Releases orphaned transactions periodically, and whenever a node leaves the cluster.
    pub async fn run(self: Arc<Self>) {
        loop {
            let _ = timeout(ORPHAN_SCAN_INTERVAL, self.node_removed.notified()).await;
            while self.release_orphaned_transactions().await.is_err() {
                sleep(HEARTBEAT_INTERVAL).await;
            }
        }
    }

    /// Clears the owner of each transaction whose node has left, so that other nodes resume it.
    pub async fn release_orphaned_transactions(&self) -> Result<(), StoreError> {
        for node in self.store.owners().list_dead_nodes().await? {
            let transactions = self.store.owners().release_transactions(Owner::Node(node)).await?;
            tracing::info!(%node, transactions, "took over interrupted transactions");
            self.scheduler.transactions_due.notify_one();
        }
        Ok(())
    }
}
