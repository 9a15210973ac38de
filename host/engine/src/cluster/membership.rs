//! This node's view of the other nodes, from which its shard follows.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use assent_common::lease::NodeId;
use assent_store::{NodeRow, Shard, Store, StoreError};
use parking_lot::RwLock;
use tokio::time::{Instant, sleep};

use crate::{
    Error,
    cluster::{LocalNode, Node, NodeInfo, NodeStatus},
};

/// How long a lease is valid after its renewal.
pub(crate) const LEASE_DURATION: Duration = Duration::from_secs(3);
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(400);

/// Maps each sink to the callers whose events it needs, or to `None` for all callers.
type SinkSubscriptions = BTreeMap<String, Option<BTreeSet<String>>>;

/// The members of the cluster as of the last heartbeat, and queries of their stored rows.
pub struct Membership {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    /// The nodes whose status is `Serving`, sorted by id. A node's index is its shard.
    serving_nodes: RwLock<Vec<NodeId>>,
    /// The watch sinks of all nodes, and the configured sinks of other nodes.
    sink_subscriptions: RwLock<SinkSubscriptions>,
}

impl Membership {
    pub(crate) fn new(store: &Arc<Store>, node: &Arc<LocalNode>) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            serving_nodes: RwLock::default(),
            sink_subscriptions: RwLock::default(),
        })
    }

    /// The sinks of live watches and of other nodes that need the events of `caller`.
    pub(crate) fn list_cluster_sinks(&self, caller: &str) -> Vec<String> {
        let sink_subscriptions = self.sink_subscriptions.read();
        let needed = sink_subscriptions
            .iter()
            .filter(|(_, callers)| callers.as_ref().is_none_or(|names| names.contains(caller)));
        needed.map(|(sink, _)| sink.clone()).collect()
    }

    /// Reads the info of each node whose lease has not expired.
    pub async fn list_live_nodes(&self) -> Result<Vec<NodeInfo>, StoreError> {
        Ok(self
            .store
            .nodes()
            .list()
            .await?
            .iter()
            .filter(|row| row.is_alive)
            .map(NodeInfo::from_row)
            .collect())
    }

    /// Waits up to `LEASE_DURATION` for all live nodes to satisfy `condition`. Returns the name of
    /// one that still does not, or `None` if all do.
    pub(crate) async fn find_lagging_node(
        &self,
        condition: impl Fn(&NodeInfo) -> bool,
    ) -> Result<Option<String>, StoreError> {
        let started_at = Instant::now();
        loop {
            let lagging_node =
                self.list_live_nodes().await?.into_iter().find(|info| !condition(info));
            if lagging_node.is_none() || started_at.elapsed() > LEASE_DURATION {
                return Ok(lagging_node.map(|info| info.name));
            }
            sleep(HEARTBEAT_INTERVAL / 8).await;
        }
    }

    /// Waits for all live nodes to satisfy `condition`, or fails with `NodeUnresponsive`.
    pub(crate) async fn wait_for_all_nodes(
        &self,
        condition: impl Fn(&NodeInfo) -> bool,
    ) -> Result<(), Error> {
        self.find_lagging_node(condition)
            .await?
            .map_or(Ok(()), |node| Err(Error::NodeUnresponsive(node)))
    }

    /// Returns this node's shard of the unowned transactions, or `None` if it is not serving.
    pub fn get_shard(&self) -> Option<Shard> {
        let serving_nodes = self.serving_nodes.read();
        let index = serving_nodes
            .binary_search(&self.node.lease().node)
            .ok()
            .filter(|_| !self.node.is_held())?;
        Some(Shard { index: index as i64, count: serving_nodes.len() as i64 })
    }

    /// Lists all registered nodes, oldest first, including those whose lease has expired.
    pub async fn list_nodes(&self) -> Result<Vec<Node>, Error> {
        let rows = self.store.nodes().list().await?;
        let transaction_counts = self.store.transactions().count().await?;
        let mut members: Vec<_> =
            rows.iter().map(|row| Node::from_row(row, &transaction_counts)).collect();
        members.sort_by_key(|node| node.info.started_at);
        Ok(members)
    }

    /// Returns the sinks of the cluster that this node writes events for.
    pub(super) fn get_sink_subscriptions(&self) -> SinkSubscriptions {
        self.sink_subscriptions.read().clone()
    }

    /// Replaces the serving nodes and the sink subscriptions with those of `nodes`.
    pub(super) fn update_view(&self, nodes: &[NodeRow]) {
        let node_infos = nodes.iter().map(|node| (node.id, NodeInfo::from_row(node)));
        let mut serving_nodes = Vec::new();
        let mut sink_subscriptions = BTreeMap::new();
        for (id, info) in node_infos {
            serving_nodes.extend((info.status == NodeStatus::Serving).then_some(id));
            sink_subscriptions.extend(info.watch_sink.map(|sink| (sink, info.watched_callers)));
            let other_sinks = info.sinks.into_iter().filter(|_| id != self.node.lease().node);
            sink_subscriptions.extend(other_sinks.map(|sink| (sink, None)));
        }
        *self.serving_nodes.write() = serving_nodes;
        if std::mem::replace(&mut *self.sink_subscriptions.write(), sink_subscriptions.clone())
            != sink_subscriptions
        {
            self.node.request_heartbeat();
        }
    }
}
