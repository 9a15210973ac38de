//! The capabilities and limits that the config grants to a participant.

use std::{collections::HashMap, sync::Arc};

use assent_common::secret::Secret;
use assent_sql::{Databases, MarkerCodec};

use crate::{Egress, MemoryPool};

/// Everything that one participant's adapter may access.
pub struct Grants {
    pub participant: String,
    pub egress: Egress,
    pub secrets: HashMap<String, Secret>,
    /// Whether the token cache may be used.
    pub cache: bool,
    pub sql: SqlGrant,
    pub memory: Arc<MemoryPool>,
}

/// The databases that a participant may use through the SQL capability.
#[derive(Clone)]
pub struct SqlGrant {
    pub codec: Arc<MarkerCodec>,
    pub databases: Databases,
    /// The maximum size of one statement's result.
    pub max_result_bytes: usize,
}

impl Grants {
    /// Returns a copy with the same limits and no secrets, cache or databases. `egress` can stay,
    /// because a guest can send only during an attempt or a `resolve`.
    pub fn without_capabilities(&self) -> Arc<Self> {
        Arc::new(Self {
            participant: self.participant.clone(),
            egress: self.egress.clone(),
            secrets: HashMap::new(),
            cache: false,
            sql: SqlGrant::default(),
            memory: self.memory.clone(),
        })
    }
}

impl Default for SqlGrant {
    fn default() -> Self {
        Self {
            codec: MarkerCodec::for_standalone(),
            databases: Databases::new(),
            max_result_bytes: 0,
        }
    }
}

impl PartialEq for SqlGrant {
    fn eq(&self, other: &Self) -> bool {
        self.max_result_bytes == other.max_result_bytes
            && self
                .databases
                .values()
                .map(Arc::as_ptr)
                .eq(other.databases.values().map(Arc::as_ptr))
    }
}
