//! Reads transactions from the store, caches final ones, and passes each read to its subscribers.

use std::sync::Arc;

use assent_protocol::TransactionId;
use assent_store::{LoadedTransaction, Store};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    Error, Snapshot,
    access::Caller,
    subscriptions::{MIN_POLL_INTERVAL, Subscriptions},
};

/// The expected number of cached transactions, which sizes the cache's tables.
const FINISHED_CACHE_ENTRIES: usize = 2048;
const FINISHED_CACHE_BYTES: u64 = 4 << 20;

/// Weighs cached transactions by their size in bytes.
#[derive(Clone)]
struct SizeWeighter;

impl quick_cache::Weighter<TransactionId, Snapshot> for SizeWeighter {
    /// Returns the estimated size of `transaction` in bytes, as its cache weight.
    fn weight(&self, _: &TransactionId, transaction: &Snapshot) -> u64 {
        transaction.estimate_size() as u64
    }
}

/// Reads the stored state of transactions for requests, repairs and subscriptions.
pub(crate) struct TransactionReader {
    store: Arc<Store>,
    subscriptions: Arc<Subscriptions>,
    /// Whether tombstones never expire, so that an id can never name a second transaction.
    are_ids_permanent: bool,
    /// Caches final states only, because they cannot become stale.
    finished_cache: quick_cache::sync::Cache<TransactionId, Snapshot, SizeWeighter>,
}

impl TransactionReader {
    pub fn new(
        store: &Arc<Store>,
        subscriptions: &Arc<Subscriptions>,
        are_ids_permanent: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            subscriptions: subscriptions.clone(),
            are_ids_permanent,
            finished_cache: quick_cache::sync::Cache::with_weighter(
                FINISHED_CACHE_ENTRIES,
                FINISHED_CACHE_BYTES,
                SizeWeighter,
            ),
        })
    }

    /// Returns transaction `id` from the cache or the store, without an access check.
    pub async fn find_transaction(&self, id: &TransactionId) -> Result<Option<Snapshot>, Error> {
        match self.finished_cache.get(id) {
            Some(finished) => Ok(Some(finished)),
            None => Box::pin(self.load_snapshot(id)).await,
        }
    }

    /// Reads transaction `id` from the store. Fails with `NotFound` if `caller` may not view it.
    pub async fn load_visible_transaction(
        &self,
        caller: &Caller,
        id: &TransactionId,
    ) -> Result<LoadedTransaction, Error> {
        let visible = self
            .store
            .transactions()
            .read(id)
            .await?
            .filter(|loaded| caller.can_view(&loaded.transaction.plan));
        visible.ok_or_else(|| Error::NotFound(id.clone()))
    }

    /// Reads transaction `id` from the store and notifies its subscribers. `None` if it is unknown.
    pub async fn load_snapshot(&self, id: &TransactionId) -> Result<Option<Snapshot>, Error> {
        let Some(stored) = self.store.transactions().read(id).await? else { return Ok(None) };
        let found = Arc::new(stored.transaction);
        self.subscriptions.notify(&found, stored.journal.version, None);
        // After its tombstone is deleted, the id can be reused by another transaction.
        if found.progress.finished && self.are_ids_permanent {
            self.finished_cache.insert(id.clone(), found.clone());
        }
        Ok(Some(found))
    }

    /// Empties the cache, whose entries are invalid once the store's epoch has changed.
    pub fn clear_cache(&self) {
        self.finished_cache.clear();
    }

    /// Polls the store for other nodes' writes to subscribed transactions, and loads each change.
    pub async fn poll_remote_changes(self: Arc<Self>) {
        loop {
            self.subscriptions.wait_for_subscription().await;
            sleep(MIN_POLL_INTERVAL).await;
            let known_versions = self.subscriptions.take_due_polls();
            let ids: Vec<_> = known_versions.keys().cloned().collect();
            for (id, version) in
                self.store.transactions().list_row_versions(&ids).await.unwrap_or_default()
            {
                if version > known_versions[&id] {
                    // Spawned, so that a read that waits for its caller's memory blocks no other.
                    let reader = self.clone();
                    let load_task =
                        tokio::spawn(async move { drop(reader.load_snapshot(&id).await) });
                    let _ = timeout_at(Instant::now() + MIN_POLL_INTERVAL, load_task).await;
                }
            }
        }
    }
}
