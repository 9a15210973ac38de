//! Data key rotation: every node must have the new key, and then one node re-encrypts the store.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use assent_common::health_indicator::HealthIndicator;
use assent_store::{KeyState, Store};
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    Error,
    access::Caller,
    audit::{AuditLog, check_reason},
    cluster::{ClusterSettings, LocalNode, Membership},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(10);

/// Switches the current data key, and re-encrypts the records that use an older one.
pub struct KeyRotation {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    settings: Arc<ClusterSettings>,
    membership: Arc<Membership>,
    audit_log: Arc<AuditLog>,
    /// Set while re-encryption fails.
    pub(crate) health: HealthIndicator,
    /// Records rewritten by this node's latest re-encryption.
    reencrypted_count: AtomicU64,
}

impl KeyRotation {
    pub(crate) fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        settings: &Arc<ClusterSettings>,
        membership: &Arc<Membership>,
        audit_log: &Arc<AuditLog>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            settings: settings.clone(),
            membership: membership.clone(),
            audit_log: audit_log.clone(),
            health: HealthIndicator::new("REENCRYPTION_FAILED", ""),
            reencrypted_count: AtomicU64::new(0),
        })
    }

    /// The number of records that this node's latest re-encryption has rewritten.
    pub(crate) fn get_reencrypted_count(&self) -> u64 {
        self.reencrypted_count.load(Relaxed)
    }

    /// Makes the last key in this node's key ring the current data key, and returns its id.
    pub fn rotate_key<'a>(
        &'a self,
        caller: &'a Caller,
        reason: &'a str,
    ) -> BoxFuture<'a, Result<String, Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            check_reason(reason)?;
            self.node.require_changeable_store()?;
            self.settings.refresh().await?;
            let key_ring = &self.store.keyring;
            let current = self.settings.current().keys.current.clone();
            if key_ring.listed_ids().last() == Some(&current) && !self.store.is_shared() {
                key_ring
                    .add_generated_key()
                    .map_err(|problem| Error::CannotRotate(format!("{problem:#}")))?;
            }
            let new = key_ring.listed_ids().pop().filter(|id| *id != current).ok_or_else(|| {
            let problem = "there is no newer key; on every node add one, after the others: `openssl rand -base64 32`";
            Error::CannotRotate(problem.into())
        })?;
            self.node.request_heartbeat();
            if let Some(node) =
                self.membership.find_lagging_node(|node| node.key_ids.contains(&new)).await?
            {
                return Err(Error::CannotRotate(format!(
                    "{node} lacks the key {new}; add it there"
                )));
            }
            self.audit_log
                .audit_operator_action(
                    caller,
                    "key_rotated",
                    reason,
                    json!({ "from": current, "to": new }),
                )
                .await?;
            if !self.store.keys().try_switch_key(&new).await? {
                return Err(Error::CannotRotate(
                    "another rotation came first; check `assent key status`".into(),
                ));
            }
            self.settings.refresh().await?;
            Ok(new)
        })
    }

    /// Re-encrypts the store while old keys remain, if this node has shard 0. Never returns.
    pub(crate) async fn run(self: Arc<Self>) {
        loop {
            sleep(POLL_INTERVAL).await;
            let keys = self.settings.current().keys.clone();
            let is_first_shard = self.membership.get_shard().is_some_and(|shard| shard.index == 0);
            let started_at = Instant::now();
            let result = match is_first_shard && !keys.old.is_empty() {
                true => self.reencrypt_all_records(&keys).await,
                false => Ok(()),
            };
            self.health.set_error(result.as_ref().err());
            // One missing archive fails every pass, and each reads the whole store.
            if let Err(Error::Store(_)) = result {
                sleep(MAX_RETRY_DELAY.min(4 * started_at.elapsed())).await;
            }
        }
    }

    /// Rewrites every record under `keys.current` once all nodes use it, then retires `keys.old`.
    async fn reencrypt_all_records(&self, keys: &KeyState) -> Result<(), Error> {
        if let Some(node) = self
            .membership
            .find_lagging_node(|node| node.active_key_ids == [&*keys.current])
            .await?
        {
            return Err(Error::CannotRotate(format!("{node} still writes under an old key")));
        }
        self.reencrypted_count.store(0, Relaxed);
        // A record may be rewritten behind the scan, so repeat until a pass finds nothing.
        let mut rewritten_count = 1;
        while std::mem::take(&mut rewritten_count) > 0 {
            let add_count = |record_count| {
                rewritten_count += record_count;
                self.reencrypted_count.fetch_add(record_count as u64, Relaxed);
            };
            self.store.keys().reencrypt_records(add_count).await?;
        }
        if self.store.keys().try_clear_old_keys(keys).await? {
            self.store
                .audit()
                .append_record("assent", "keys_retired", json!({ "keys": keys.old }))
                .await?;
        }
        Ok(self.settings.refresh().await?)
    }
}
