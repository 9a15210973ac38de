//! Renews this node's lease, publishes its status, and evicts nodes whose lease has expired.

use std::{sync::Arc, time::Duration};

use assent_common::{
    clock::NO_TIMEOUT,
    lease::{Lease, NodeId},
};
use assent_protocol::Timestamp;
use assent_sql::MARKER_FORMAT;
use assent_store::{LeaseRenewal, Owner, Store, StoreError};
use tokio::time::{Instant, timeout};

use crate::{
    cluster::{
        ClusterSettings, HEARTBEAT_INTERVAL, KeyRotation, LEASE_DURATION, LocalNode, Membership,
        NodeInfo, NodeStatus, Takeover,
    },
    deployment::Registry,
    health::HealthMonitor,
    reader::TransactionReader,
    recovery::{Confirmation, StoreRecovery},
    watch::Watchers,
};

/// A lease with more time left is damaged, and would block the takeover of a dead node's work.
const MAX_REMAINING_LEASE: Duration = Duration::from_secs(60);
/// Subtracted from the lease locally, to allow for clocks that run at slightly different rates.
const CLOCK_DRIFT_MARGIN: Duration = Duration::from_millis(100);

/// The state that one heartbeat passes to the next.
#[derive(Default)]
pub(crate) struct HeartbeatState {
    stored_info: Option<NodeInfo>,
    /// The start of the current run of successful heartbeats.
    connected_since: Option<Instant>,
    known_nodes: Vec<NodeId>,
    epoch: Option<Timestamp>,
}

/// The heartbeat task, with the components whose state it publishes or updates.
pub(crate) struct Heartbeat {
    pub store: Arc<Store>,
    pub node: Arc<LocalNode>,
    pub settings: Arc<ClusterSettings>,
    pub membership: Arc<Membership>,
    pub registry: Arc<Registry>,
    pub reader: Arc<TransactionReader>,
    pub watchers: Arc<Watchers>,
    pub health: Arc<HealthMonitor>,
    pub key_rotation: Arc<KeyRotation>,
    pub store_recovery: Arc<StoreRecovery>,
    pub takeover: Arc<Takeover>,
}

impl Heartbeat {
    /// Releases quarantined and orphaned transactions, then sends the first heartbeat.
    pub async fn join_cluster(&self) -> Result<HeartbeatState, StoreError> {
        // These come first, since they may take longer than a lease lasts.
        self.store.owners().release_transactions(Owner::Quarantined).await?;
        self.takeover.release_orphaned_transactions().await?;
        let mut state = HeartbeatState::default();
        self.send_heartbeat(&mut state).await?;
        // A change of settings made before this node had a row did not wait for this node.
        self.settings.refresh().await?;
        Ok(state)
    }

    /// Sends a heartbeat at each interval, and whenever this node's info changes.
    pub async fn run(self: Arc<Self>, mut state: HeartbeatState) {
        loop {
            // Each round of confirmations adds to the length of a failover.
            let interval = if self.node.get_server_change().is_some() {
                HEARTBEAT_INTERVAL / 4
            } else {
                HEARTBEAT_INTERVAL
            };
            let _ = timeout(interval, self.node.wait_for_heartbeat_request()).await;
            let had_lease = self.node.lease().is_valid();
            // Shorter than the statement timeout, so that a new connection can still renew in time.
            let heartbeat_timeout =
                if self.store.is_shared() { LEASE_DURATION / 2 } else { NO_TIMEOUT };
            if !matches!(
                timeout(heartbeat_timeout, self.send_heartbeat(&mut state)).await,
                Ok(Ok(()))
            ) {
                let was_connected = state.connected_since.take().is_some();
                if was_connected && self.store.is_shared() {
                    tracing::warn!(
                        code = "LEASE_NOT_RENEWED",
                        "the store did not answer the lease renewal"
                    );
                }
            } else if !had_lease {
                tracing::info!(node = %self.node.lease().node, "this node has a lease again");
            }
        }
    }

    /// Renews the lease, or rejoins under a new id if it was lost. Then evicts expired nodes and
    /// updates this node's view of the cluster.
    async fn send_heartbeat(&self, state: &mut HeartbeatState) -> Result<(), StoreError> {
        if self.store.is_shared() {
            self.store.continuity().verify().await?;
        }
        let epoch = self.store.continuity().get().epoch;
        if std::mem::replace(&mut state.epoch, epoch) != epoch {
            self.reader.clear_cache();
        }
        let store = &self.store;
        let info = self.build_node_info();
        if !store.is_shared() && state.stored_info.as_ref() == Some(&info) {
            return Ok(());
        }
        let info_json = serde_json::to_string(&info).expect("node info has only string keys");
        let lease_duration = if store.is_shared() { LEASE_DURATION } else { NO_TIMEOUT };
        let mut lease = self.node.lease();
        let requested_at = Instant::now();
        if !lease.is_valid() {
            state.connected_since = None;
        }
        if let LeaseRenewal::Evicted =
            store.nodes().renew_lease(lease.node, &info_json, lease_duration).await?
        {
            if state.stored_info.is_some() {
                tracing::warn!(code = "LEASE_LOST", node = %lease.node, "this node was evicted, and other nodes have taken its work");
            }
            lease.set_expiry(requested_at);
            lease = Lease::new();
            store.nodes().register(lease.node, &info_json, lease_duration).await?;
        }
        lease.set_expiry(requested_at + lease_duration - CLOCK_DRIFT_MARGIN);
        self.node.set_lease(lease);
        state.stored_info = Some(info);

        let mut nodes = store.nodes().list_for_heartbeat().await?;
        for node in nodes
            .iter()
            .filter(|row| store.is_shared() && row.remaining_lease > MAX_REMAINING_LEASE)
        {
            store.nodes().shorten_lease(node.id, LEASE_DURATION).await?;
        }
        // After a database outage every lease has expired, so each node gets time to renew.
        let can_evict =
            state.connected_since.get_or_insert(requested_at).elapsed() > LEASE_DURATION;
        // An expired node's row stays until it has confirmed its writes, which may have been lost.
        if self.store_recovery.collect_confirmations(&nodes).await? != Confirmation::Pending
            && can_evict
        {
            for expired_node in nodes.extract_if(.., |node| !node.is_alive).collect::<Vec<_>>() {
                if store.nodes().try_evict(expired_node.id).await? {
                    let name = NodeInfo::from_row(&expired_node).name;
                    tracing::warn!(code = "NODE_LOST", node = %expired_node.id, name, "evicted a node whose lease expired");
                }
            }
        }
        let formats = nodes.iter().map(|node| NodeInfo::from_row(node).marker_format);
        self.registry.marker_codec.set_cluster_format(formats.min().unwrap_or(MARKER_FORMAT));
        self.membership.update_view(&nodes);
        let previous_nodes =
            std::mem::replace(&mut state.known_nodes, nodes.iter().map(|node| node.id).collect());
        if previous_nodes.iter().any(|node| !state.known_nodes.contains(node)) {
            self.takeover.node_removed.notify_one();
        }
        Ok(())
    }

    /// Collects the status that the next heartbeat publishes.
    fn build_node_info(&self) -> NodeInfo {
        let status = match (self.node.is_stopping(), self.node.is_paused) {
            (true, _) => NodeStatus::Stopping,
            (_, true) => NodeStatus::Paused,
            _ if self.node.is_held() => NodeStatus::Held,
            _ if self.settings.is_key_missing() => NodeStatus::KeyMissing,
            _ => NodeStatus::Serving,
        };
        let server_change = self.node.get_server_change();
        let (watch_sink, watched_callers) = self.watchers.get_sink_subscription().unzip();
        let sink_subscriptions = self.membership.get_sink_subscriptions();
        NodeInfo {
            name: self.node.name().into(),
            release: env!("CARGO_PKG_VERSION").into(),
            config_digest: self.registry.current().digest.clone(),
            status,
            marker_format: MARKER_FORMAT,
            started_at: Some(self.node.started_at),
            problems: self.health.list_local_problems(),
            key_ids: self.store.keyring.listed_ids(),
            active_key_ids: self.store.keyring.list_key_ids_in_use(),
            reencrypted_count: self.key_rotation.get_reencrypted_count(),
            paused_participants: self.settings.current().paused_participants.clone(),
            watch_sink,
            watched_callers: watched_callers.flatten(),
            subscribed_sinks: sink_subscriptions.keys().cloned().collect(),
            sink_filters: sink_subscriptions
                .into_iter()
                .filter_map(|(sink, callers)| Some((sink, callers?)))
                .collect(),
            witness_id: self.store.continuity().get_witness_id(),
            is_witness: server_change.as_ref().is_some_and(|change| change.is_witness),
            confirmed_server: server_change.map(|change| change.server),
            sinks: self.registry.current().sinks.keys().cloned().collect(),
        }
    }
}
