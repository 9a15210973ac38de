//! Commits or rolls back prepared branches that have outlived their transaction.
//!
//! The driver completes the branches of an open transaction. A branch can still appear later, when
//! a database is restored or fails over, or an operator marks a step's outcome. Only the stored
//! decision determines what happens to it.

use std::{sync::Arc, time::Duration};

use assent_protocol::{State, TransactionId};
use assent_sql::{Branch, Database, MarkerCodec, StepId};
use assent_store::{Store, StoreError};
use tokio::time::timeout;

use crate::{cluster::LocalNode, reader::TransactionReader};

/// Timeout for one pass, so that a hung server does not stop recovery for its database.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(120);

/// Completes orphaned prepared branches in participants' databases.
pub(crate) struct XaRecovery {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    reader: Arc<TransactionReader>,
    marker_codec: Arc<MarkerCodec>,
}

impl XaRecovery {
    pub fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        reader: &Arc<TransactionReader>,
        marker_codec: &Arc<MarkerCodec>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            reader: reader.clone(),
            marker_codec: marker_codec.clone(),
        })
    }

    /// Recovers each prepared branch of this installation in `database`, and logs any failure.
    pub async fn recover_database_branches(self: Arc<Self>, database: Arc<Database>) {
        let recovery = async {
            // If this fails, the first step on the database reports the error and its remedy.
            let _ = database.register_early(&self.marker_codec, self.store.clock.now()).await;
            for branch in database.list_prepared_branches(self.store.installation_id()).await? {
                if let Err(error) = self.recover_branch(&database, &branch).await {
                    let database = &database.name;
                    tracing::warn!(code = "SWEEP_FAILED", database, %branch, %error, "cannot complete the branch, so it stays prepared");
                }
            }
            anyhow::Ok(())
        };
        if let Err(error) = timeout(RECOVERY_TIMEOUT, recovery).await.map_err(Into::into).flatten()
        {
            let database = &database.name;
            tracing::warn!(code = "SWEEP_FAILED", database, %error, "cannot list prepared branches");
        }
    }

    /// Commits or rolls back `branch` if its transaction is final. A branch of an unknown
    /// transaction is logged and stays prepared.
    async fn recover_branch(&self, database: &Database, branch: &Branch) -> anyhow::Result<()> {
        let name = &database.name;
        let found = match self.find_branch_transaction_id(branch).await? {
            Some(id) => self.reader.find_transaction(&id).await?,
            None => None,
        };
        // A transaction is stored before it prepares anything, so this store is an older copy. The
        // lost decision may have been either commit or rollback.
        let Some(transaction) = found else {
            tracing::error!(code = "BRANCH_UNKNOWN", database = name, %branch, "the store has no transaction for the branch; commit or roll it back manually");
            return Ok(());
        };
        if !transaction.state().is_final() {
            return Ok(());
        }
        let is_foreign = match StepId::new(&self.marker_codec, &transaction, branch.step_index) {
            Some(step) => database.is_foreign_branch(&step, branch).await?,
            None => true,
        };
        let commit = transaction.state() == State::Committed;
        if is_foreign {
            tracing::error!(code = "BRANCH_UNKNOWN", database = name, %branch, "the branch belongs to another request with this id");
        } else if self.node.can_maintain_databases()
            && database.complete_branch(branch, commit, None).await?
        {
            tracing::warn!(code = "BRANCH_SWEPT", database = name, %branch, commit, "completed an orphaned branch");
        }
        Ok(())
    }

    /// Returns the id of the transaction of `branch`, searching the store if the branch holds only
    /// a prefix of it. `None` if no stored id matches.
    async fn find_branch_transaction_id(
        &self,
        branch: &Branch,
    ) -> Result<Option<TransactionId>, StoreError> {
        let id_prefix = match branch.get_transaction_id() {
            Ok(id) => return Ok(Some(id)),
            Err(id_prefix) => id_prefix,
        };
        let is_match =
            |id: &&TransactionId| id.as_str().starts_with(id_prefix) && branch.belongs_to(id);
        let mut after = id_prefix.to_owned();
        loop {
            let page = self.store.transactions().list_ids_after(&after, 1024).await?;
            match (page.iter().find(is_match), page.last()) {
                (None, Some(last)) if last.as_str().starts_with(id_prefix) => {
                    after = last.to_string()
                }
                (found, _) => return Ok(found.cloned()),
            }
        }
    }
}
