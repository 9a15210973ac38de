//! The status that each node publishes in its row of `assent_nodes`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use assent_common::health_indicator::Problem;
use assent_protocol::Timestamp;
use assent_store::{NodeRow, TransactionCounts};
use serde::{Deserialize, Serialize};

/// The status that a node publishes with each heartbeat. Its JSON field names are stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    pub name: String,
    pub release: String,
    /// Equal on nodes that run the same config and components.
    #[serde(rename = "config")]
    pub config_digest: String,
    pub status: NodeStatus,
    pub started_at: Option<Timestamp>,
    pub problems: Vec<Problem>,
    /// The ids of the data keys in the node's key ring.
    #[serde(rename = "keys")]
    pub key_ids: Vec<String>,
    /// The ids of the keys that the node may still encrypt with.
    #[serde(rename = "writes_under")]
    pub active_key_ids: Vec<String>,
    /// Records rewritten by the node's latest re-encryption.
    #[serde(rename = "reencrypted")]
    pub reencrypted_count: u64,
    #[serde(rename = "paused")]
    pub paused_participants: Vec<String>,
    /// The outbox sink that feeds the node's watchers, while it has any.
    #[serde(rename = "watch")]
    pub watch_sink: Option<String>,
    /// The watch sinks and other nodes' sinks for which this node writes events.
    #[serde(rename = "writes_for")]
    pub subscribed_sinks: Vec<String>,
    /// The callers whose events `watch_sink` needs. `None` means all callers.
    pub watched_callers: Option<BTreeSet<String>>,
    /// The callers whose events each of `subscribed_sinks` gets. An absent sink gets all.
    pub sink_filters: BTreeMap<String, BTreeSet<String>>,
    /// Equal across restarts of a node that keeps an unbroken record of its writes.
    pub witness_id: String,
    /// After a change of the store's server: the server on which the node found all its writes.
    pub confirmed_server: Option<String>,
    /// Whether the node's record of its writes covers the previous server.
    pub is_witness: bool,
    /// The sinks in the node's config. Every node writes events for them, whatever its own config.
    pub sinks: Vec<String>,
    /// The newest format of SQL markers that it reads.
    pub marker_format: u8,
}

/// Whether a node takes on work, and if not, why.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeStatus {
    Serving,
    Paused,
    /// The node lacks the store's current data key.
    #[serde(rename = "keyless")]
    KeyMissing,
    /// The store is held, because it may have lost writes.
    Held,
    Stopping,
    /// Never published: readers substitute it once the node's lease has expired.
    #[serde(rename = "lapsed")]
    LeaseExpired,
    /// The node runs a later release, or its row is damaged.
    #[default]
    #[serde(other)]
    Unknown,
}

impl fmt::Display for NodeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A cluster member, as `assent nodes` lists it.
#[derive(Debug)]
pub struct Node {
    pub id: String,
    pub info: NodeInfo,
    /// The number of transactions for which the node has calls in flight.
    pub owned_count: i64,
}

impl NodeInfo {
    /// Parses the info in `row`. Damaged JSON gives the status `Unknown`.
    pub(crate) fn from_row(row: &NodeRow) -> Self {
        let info: Self = serde_json::from_str(&row.node_info).unwrap_or_default();
        if row.is_alive { info } else { Self { status: NodeStatus::LeaseExpired, ..info } }
    }
}

impl Node {
    /// Combines `row` with the node's count in `transaction_counts`.
    pub(crate) fn from_row(row: &NodeRow, transaction_counts: &TransactionCounts) -> Self {
        let owned_count = transaction_counts.count_owned(row.id);
        Self { id: row.id.to_string(), info: NodeInfo::from_row(row), owned_count }
    }
}
