//! The operator methods for the store's data keys.

use std::sync::Arc;

use assent_engine::{Caller, Engine};
use assent_store::Store;

use crate::{
    error::Result,
    operator::{Keys, ListKeysRequest, RotateKeyRequest},
};

/// The methods that list and rotate data keys.
pub(crate) struct KeyMethods {
    pub engine: Arc<Engine>,
    pub store: Arc<Store>,
}

impl KeyMethods {
    /// Returns the data keys, and the progress of re-encryption across all nodes.
    pub async fn list_keys(&self, _: &Caller, _: ListKeysRequest) -> Result<Keys> {
        let store = &self.store;
        let nodes = self.engine.membership().list_live_nodes().await?;
        let keys = store.keys().read_state().await?;
        let mut problems = nodes.iter().flat_map(|node| &node.problems);
        let reencryption_problem = problems.find(|problem| problem.code == "REENCRYPTION_FAILED");
        Ok(Keys {
            current: keys.current,
            needed: keys.old,
            listed: store.keyring.listed_ids(),
            reencrypted: nodes.iter().map(|node| node.reencrypted_count).sum(),
            trouble: reencryption_problem.map(|problem| problem.detail.clone()).unwrap_or_default(),
        })
    }

    /// Starts a key rotation, audited with `request.reason`, and returns the keys afterwards.
    pub async fn rotate_key(&self, caller: &Caller, request: RotateKeyRequest) -> Result<Keys> {
        self.engine.key_rotation().rotate_key(caller, &request.reason).await?;
        self.list_keys(caller, ListKeysRequest {}).await
    }
}
