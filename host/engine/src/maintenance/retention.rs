//! Archives the expired transactions in this node's shard, and prunes the audit log.

use std::{sync::Arc, time::Duration};

use assent_common::health_indicator::HealthIndicator;
use assent_config::Retention;
use assent_store::{ArchiveCutoffs, Shard, Store, StoreError, SweepProgress};
use tokio::time::sleep;

use crate::cluster::Membership;

/// Passes are infrequent because each rereads the failed transactions that have not yet expired.
const MAX_INTERVAL: Duration = Duration::from_secs(600);
const MIN_INTERVAL: Duration = Duration::from_millis(200);

/// Applies the `[retention]` table of the config to the store.
pub(crate) struct RetentionTask {
    store: Arc<Store>,
    membership: Arc<Membership>,
    retention: Retention,
    /// Set while archiving fails.
    pub health: HealthIndicator,
}

impl RetentionTask {
    pub fn new(
        store: &Arc<Store>,
        membership: &Arc<Membership>,
        retention: Retention,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            membership: membership.clone(),
            retention,
            health: HealthIndicator::new("ARCHIVE_FAILED", ""),
        })
    }

    /// Applies `retention` periodically, and reports a failure as `ARCHIVE_FAILED`. Never returns.
    pub async fn run(self: Arc<Self>) {
        let retention = &self.retention;
        let shortest_retention =
            retention.committed.0.min(retention.failed.0).min(retention.audit.0);
        let interval = (shortest_retention / 10).clamp(MIN_INTERVAL, MAX_INTERVAL);
        loop {
            if let Some(shard) = self.membership.get_shard() {
                self.health.set_error(self.apply_retention(shard).await.err());
            }
            sleep(interval).await;
        }
    }

    /// Archives the expired transactions in `shard` and deletes its expired tombstones. Shard 0
    /// also deletes expired audit records and the events of abandoned watches.
    async fn apply_retention(&self, shard: Shard) -> Result<(), StoreError> {
        let retention = &self.retention;
        let get_cutoff = |duration: Duration| self.store.clock.now() - duration;
        if shard.index == 0 {
            self.store.audit().prune(get_cutoff(retention.audit.0)).await?;
            self.store.outbox().delete_expired_watch_rows(get_cutoff(MAX_INTERVAL)).await?;
        }
        if !self.store.archive().is_configured() {
            return Ok(());
        }
        let cutoffs = ArchiveCutoffs {
            committed: get_cutoff(retention.committed.0),
            failed: get_cutoff(retention.failed.0),
        };
        let mut cursor = 0;
        while let SweepProgress::Unfinished =
            self.store.archive().move_next_batch(cutoffs, shard, &mut cursor).await?
        {}
        if let Some(duration) = retention.tombstones {
            let cutoff = get_cutoff(duration.0);
            self.store.continuity().announce_deletion(cutoff).await?;
            while let SweepProgress::Unfinished =
                self.store.archive().delete_expired_tombstones(cutoff, shard).await?
            {}
        }
        Ok(())
    }
}
