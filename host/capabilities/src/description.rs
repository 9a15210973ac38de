//! What an adapter declares about its operations and its required grants.

use assent_protocol::{Mode, Phase};

/// The prefix that marks an entry of an adapter's `needs.urls` as a database name.
pub const DATABASE_SCHEME: &str = "database:";

/// An adapter's operations and required grants under given settings, as `describe` returns them.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Description {
    /// Why the settings are invalid. Empty if they are valid.
    pub problems: Vec<String>,
    pub operations: Vec<Operation>,
    pub urls: Vec<String>,
    pub secrets: Vec<String>,
    pub cache: bool,
    /// Whether an instance may run more than one call.
    pub reusable: bool,
    /// The shortest `settle` that the adapter considers safe.
    pub minimum_settle_ms: Option<u64>,
    /// Whether its steps have lock keys.
    pub uses_locks: bool,
}

/// An operation that an adapter supports, with its allowed modes and idempotent phases.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Operation {
    /// `None` matches every name that no other entry has.
    pub name: Option<String>,
    pub modes: Vec<Mode>,
    pub idempotent: Vec<Phase>,
}

impl Description {
    /// Returns the operation called `name`, or else the catch-all entry, if there is one.
    pub fn find_operation(&self, name: &str) -> Option<&Operation> {
        let find_by_name =
            |name| self.operations.iter().find(|entry| entry.name.as_deref() == name);
        find_by_name(Some(name)).or_else(|| find_by_name(None))
    }
}
