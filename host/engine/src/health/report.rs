//! The result of a health check.

use std::collections::BTreeMap;

use assent_common::health_indicator::Problem;
use assent_store::{SinkBacklog, TransactionCounts};

use crate::cluster::Node;

/// The data behind `assent status` and the gauges of `/metrics`.
#[derive(Default)]
pub struct Health {
    /// `None` if the store is unreachable.
    pub transaction_counts: Option<TransactionCounts>,
    /// The outbox backlog of each sink, by name.
    pub backlogs: BTreeMap<String, SinkBacklog>,
    /// The problems of this node and of the shared store.
    pub problems: Vec<Problem>,
    pub other_nodes: Vec<Node>,
}
