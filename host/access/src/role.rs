//! The privilege levels of callers.

use serde::{Deserialize, Serialize};

/// A caller's privilege level. Each role includes the permissions of those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Sees its own transactions and uses what it was granted.
    #[default]
    Service,
    /// Sees health and metrics, which hold no payloads.
    Monitor,
    /// Sees every transaction.
    Viewer,
    /// Decides and repairs every transaction.
    Operator,
    /// Has every grant.
    Admin,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
