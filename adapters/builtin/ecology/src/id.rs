//! e-cology's numeric ids, which it writes as strings in some replies and as numbers
//! in others.

use std::fmt;

use assent_adapter::Json;
use serde::{Deserialize, Serialize};

/// A positive id. Deserialized from a number or a string, and serialized as a string.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(try_from = "Json", into = "String")]
pub struct Id(pub u64);

impl Id {
    /// Parses `text`. Returns `None` unless it is a positive integer.
    pub fn parse(text: &str) -> Option<Self> {
        text.trim().parse().ok().filter(|number| *number > 0).map(Self)
    }

    /// Parses a JSON number or string. Returns `None` for a blank, `0` and `-1`, which mean no id.
    pub fn from_json(json: &Json) -> Option<Self> {
        Self::parse(&json.scalar_text()?)
    }
}

impl TryFrom<Json> for Id {
    type Error = &'static str;

    /// Accepts a positive integer, as a JSON number or string.
    fn try_from(json: Json) -> Result<Self, Self::Error> {
        Self::from_json(&json)
            .ok_or("must be a whole number above zero, or a string that holds one")
    }
}

/// A workflow node's id. An ad hoc node, which a user adds to one request, has a negative one.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, Serialize)]
#[serde(try_from = "Json", into = "String")]
pub struct NodeId(pub i64);

impl NodeId {
    /// Parses a JSON number or string. Returns `None` for a blank, `0` and `-1` (no node).
    pub fn from_json(json: &Json) -> Option<Self> {
        let number = json.scalar_text()?.trim().parse().ok()?;
        (!matches!(number, -1 | 0)).then_some(Self(number))
    }
}

impl TryFrom<Json> for NodeId {
    type Error = &'static str;

    /// Accepts an integer other than 0 and -1, as a JSON number or string.
    fn try_from(json: Json) -> Result<Self, Self::Error> {
        Self::from_json(&json).ok_or("must be an integer other than 0 and -1, or a string of one")
    }
}

impl From<NodeId> for String {
    fn from(id: NodeId) -> Self {
        id.0.to_string()
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
