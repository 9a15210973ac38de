//! The ids of process instances, users and nodes.

use assent_adapter::Json;
use serde::Deserialize;

/// A non-blank id, deserialized from a JSON string or number.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Json")]
pub struct Id(pub String);

impl TryFrom<Json> for Id {
    type Error = &'static str;

    /// Accepts a number, or a string of up to 1024 bytes that is not blank.
    fn try_from(json: Json) -> Result<Self, Self::Error> {
        // An empty id would disable a query's filter.
        let text = json.scalar_text().filter(|text| !text.trim().is_empty() && text.len() <= 1024);
        text.map(Self).ok_or("must be a number, or a string of 1 to 1024 bytes")
    }
}
