//! Deletes the SQL markers of transactions that have been final for `keep_markers`.
//!
//! Markers are the evidence from which a restored store is reconciled. So the markers of open or
//! unknown transactions are kept, as are all that are newer than the oldest open transaction.

use std::{sync::Arc, time::Duration};

use assent_protocol::Timestamp;
use assent_sql::{Database, MarkerCodec, MarkerScan};
use assent_store::Store;
use tokio::time::timeout;

use crate::cluster::{LocalNode, Membership};

const MIN_INTERVAL: Duration = Duration::from_millis(200);
const MAX_INTERVAL: Duration = Duration::from_secs(3600);

/// Timeout for one pass, so that a hung server does not stop pruning for its database.
const PRUNE_TIMEOUT: Duration = Duration::from_secs(3600);

/// Returns a tenth of the `keep_markers` of `database`, clamped to the interval limits.
pub(super) fn get_prune_interval(database: &Database) -> Duration {
    (database.settings.keep_markers() / 10).clamp(MIN_INTERVAL, MAX_INTERVAL)
}

/// Deletes expired markers from participants' databases.
pub(crate) struct MarkerPruner {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    membership: Arc<Membership>,
    marker_codec: Arc<MarkerCodec>,
}

impl MarkerPruner {
    pub fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        membership: &Arc<Membership>,
        marker_codec: &Arc<MarkerCodec>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            membership: membership.clone(),
            marker_codec: marker_codec.clone(),
        })
    }

    /// Runs one pass of `prune_markers` on `database`, and logs an error or a timeout.
    pub async fn prune_and_log(self: Arc<Self>, database: Arc<Database>) {
        match timeout(PRUNE_TIMEOUT, self.prune_markers(&database)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!(
                code = "PRUNE_FAILED",
                database = database.name,
                %error,
                "old markers were not deleted; the database's user needs DELETE on assent_markers"
            ),
            Err(_) => tracing::warn!(
                code = "PRUNE_FAILED",
                database = database.name,
                "deleting old markers timed out after {} s; check that the database responds",
                PRUNE_TIMEOUT.as_secs()
            ),
        }
    }

    /// Deletes the expired markers in `database`. Only the node with shard 0 does so.
    async fn prune_markers(&self, database: &Database) -> anyhow::Result<()> {
        if self.membership.get_shard().is_none_or(|shard| shard.index != 0) {
            return Ok(());
        }
        let retention_cutoff = self.store.clock.now() - database.settings.keep_markers();
        let oldest_open = self.store.transactions().find_oldest_open_time().await?;
        let cutoff =
            oldest_open.map_or(retention_cutoff, |created_at| created_at.min(retention_cutoff));
        let mut scan = MarkerScan::new(database, &self.marker_codec, cutoff.max(Timestamp(0)));
        loop {
            let ids = scan.read_page().await?;
            let prunable = self.store.transactions().filter_final_before(&ids, cutoff).await?;
            if ids.is_empty() || !self.node.can_maintain_databases() {
                return Ok(());
            }
            scan.delete_markers(&prunable).await?;
        }
    }
}
