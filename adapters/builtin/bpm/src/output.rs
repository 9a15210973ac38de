//! The output of `approve` and `reject`.

use assent_adapter::{Json, json};
use serde::Serialize;

/// How far one decision moved its request. The type parameters are the product's id types.
pub struct DecisionOutput<User, Node, Record> {
    /// Whether this approval ended the request. At most one step on a request reports it.
    pub finished: bool,
    /// The users who have to act after this decision.
    pub next_reviewers: Vec<User>,
    /// The node at which the decision was made.
    pub node: Option<Node>,
    /// The node that the request was at after the decision.
    pub next_node: Option<Node>,
    /// The id of the product's record of the decision.
    pub record: Record,
}

impl<User: Serialize, Node: Serialize, Record: Serialize> DecisionOutput<User, Node, Record> {
    /// Serializes the output, with the first of `next_reviewers` repeated as `next_reviewer`.
    pub fn to_json(&self) -> Json {
        Json::from(json!({
            "finished": self.finished,
            "next_reviewers": self.next_reviewers,
            "next_reviewer": self.next_reviewers.first(),
            "node": self.node,
            "next_node": self.next_node,
            "record": self.record,
        }))
    }
}
