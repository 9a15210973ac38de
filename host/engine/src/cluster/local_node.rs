//! This node's identity, lease and shutdown state, and whether it can accept work.

use std::sync::Arc;

use assent_common::lease::Lease;
use assent_protocol::Timestamp;
use assent_store::{ContinuityStatus, ServerChange, Store};
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{Error, cluster::ClusterSettings};

/// The state of this node that every other component consults.
pub struct LocalNode {
    store: Arc<Store>,
    settings: Arc<ClusterSettings>,
    node_info_changed: Arc<Notify>,
    name: String,
    pub(crate) started_at: Timestamp,
    /// Set by `--paused`: the node serves reads and drives no transactions.
    pub(crate) is_paused: bool,
    lease: RwLock<Arc<Lease>>,
    /// Cancelled when shutdown begins. No call starts after that.
    pub(crate) stopping: CancellationToken,
}

impl LocalNode {
    /// Creates the node `name`, whose lease becomes valid with the first heartbeat.
    pub(crate) fn new(
        store: &Arc<Store>,
        settings: &Arc<ClusterSettings>,
        node_info_changed: &Arc<Notify>,
        name: String,
        is_paused: bool,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            settings: settings.clone(),
            node_info_changed: node_info_changed.clone(),
            name,
            started_at: store.clock.now(),
            is_paused,
            lease: Lease::new().into(),
            stopping: CancellationToken::new(),
        })
    }

    /// The name that identifies the node in `assent nodes`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The node's current lease. An evicted node rejoins with another lease and node id.
    pub fn lease(&self) -> Arc<Lease> {
        self.lease.read().clone()
    }

    /// Makes `lease` the current lease, after a heartbeat has renewed or replaced it.
    pub(super) fn set_lease(&self, lease: Arc<Lease>) {
        *self.lease.write() = lease;
    }

    /// Triggers an immediate heartbeat, which publishes this node's info.
    pub(crate) fn request_heartbeat(&self) {
        self.node_info_changed.notify_one();
    }

    /// Waits for [`Self::request_heartbeat`] or a change of the cluster settings.
    pub(super) async fn wait_for_heartbeat_request(&self) {
        self.node_info_changed.notified().await;
    }

    /// Whether shutdown has begun.
    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Waits until shutdown begins.
    pub async fn wait_until_stopping(&self) {
        self.stopping.cancelled().await;
    }

    /// Succeeds if this node can accept work. The error says why it cannot.
    pub fn check_ready(&self) -> Result<(), Error> {
        if self.is_stopping() {
            Err(Error::Stopping)
        } else if self.is_paused {
            Err(Error::Paused)
        } else if self.is_held() {
            Err(Error::StoreHeld)
        } else if self.settings.is_key_missing() {
            Err(Error::KeyMissing)
        } else if !self.is_store_reachable() {
            Err(Error::StoreDown)
        } else {
            Ok(())
        }
    }

    /// Whether the store accepts writes and this node's lease is valid.
    pub fn is_store_reachable(&self) -> bool {
        self.store.is_writable() && self.lease().is_valid()
    }

    /// Whether the store takes no work, because it may have lost writes.
    pub fn is_held(&self) -> bool {
        self.store.continuity().get().is_held()
    }

    /// Whether the store may lack transactions that participants know of: while it is held, and
    /// until an operator ends the recovery.
    fn is_recovering(&self) -> bool {
        self.store.continuity().get().status != ContinuityStatus::Serving
    }

    /// Fails if this node is paused or the store is held, since neither accepts a change.
    pub fn require_changeable_store(&self) -> Result<(), Error> {
        match (self.is_paused, self.is_held()) {
            (true, _) => Err(Error::Paused),
            (_, true) => Err(Error::StoreHeld),
            _ => Ok(()),
        }
    }

    /// Returns the change of the store's server that awaits confirmation, if there is one.
    pub(crate) fn get_server_change(&self) -> Option<ServerChange> {
        match self.store.continuity().get().status {
            ContinuityStatus::Unconfirmed(change) => Some(change),
            _ => None,
        }
    }

    /// False while the store may lack decisions that its participants have acted on.
    pub(crate) fn can_maintain_databases(&self) -> bool {
        !(self.is_stopping() || self.is_paused || self.is_recovering())
    }
}
