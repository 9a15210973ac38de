//! Cluster membership. Nodes communicate only through the store.
//!
//! Each node renews its lease, evicts nodes whose lease has expired, and releases their
//! transactions to the nodes whose shards contain them. On SQLite the only lease never expires.

mod heartbeat;
mod key_rotation;
mod local_node;
mod membership;
mod node_info;
mod pauses;
mod settings;
mod takeover;

pub(crate) use self::{
    heartbeat::Heartbeat,
    membership::{HEARTBEAT_INTERVAL, LEASE_DURATION},
    takeover::Takeover,
};
pub use self::{
    key_rotation::KeyRotation,
    local_node::LocalNode,
    membership::Membership,
    node_info::{Node, NodeInfo, NodeStatus},
    pauses::Pauses,
    settings::{ClusterSettings, SettingsSnapshot},
};
