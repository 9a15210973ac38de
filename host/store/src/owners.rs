//! Lists the owners of transactions, and reassigns transactions without loading them.

use assent_common::lease::NodeId;
use assent_protocol::{Timestamp, TransactionId};
use assent_sql::raw::Arg;

use crate::{
    EncryptedRow, Owner, QueueId,
    error::Result,
    pool::{MAX_IN_LIST_LENGTH, Pools, chunk_in_lists},
};

/// The operations on the `owner` column, from [`Store::owners`](crate::Store::owners).
#[derive(Clone, Copy)]
pub struct Owners<'a> {
    pub(crate) pools: &'a Pools,
}

/// A queue that is not empty.
#[derive(Clone, Copy)]
pub struct QueueHead {
    pub id: QueueId,
    /// The earliest `due_at` of its rows.
    pub due_at: Option<Timestamp>,
}

impl Owners<'_> {
    /// The nodes that own transactions but have no row. A node registers before it owns any, so
    /// these are dead.
    pub async fn list_dead_nodes(self) -> Result<Vec<NodeId>> {
        let sql = "SELECT DISTINCT owner FROM assent_transactions
                   WHERE owner > 0 AND owner NOT IN (SELECT id FROM assent_nodes)";
        let owners = self.pools.readers.scan_rows(sql, &[]).await?;
        Ok(owners.into_iter().map(|(owner,)| NodeId(owner)).collect())
    }

    /// Makes every transaction of `owner` unowned and due now, and returns their count. It advances
    /// their versions, so that a late write of `owner` conflicts.
    pub async fn release_transactions(self, owner: Owner) -> Result<u64> {
        let mut released_count = 0;
        loop {
            let mut connection = self.pools.maintenance.get().await?;
            let select_sql = "SELECT id FROM assent_transactions WHERE owner = ? LIMIT ?";
            let owned: Vec<(String,)> = connection
                .query_rows(select_sql, &[owner.into(), (MAX_IN_LIST_LENGTH as i64).into()])
                .await?;
            let Some((placeholders, mut args)) =
                chunk_in_lists(owned.iter().map(|row| row.0.as_str())).pop()
            else {
                return Ok(released_count);
            };
            // Given `owner = ?`, SQLite would read all of that owner's rows for each page.
            let sql = format!(
                "UPDATE assent_transactions SET owner = 0, due_at = 0, version = version + 1, write_id = 0
                 WHERE id IN ({placeholders}) AND owner + 0 = ?"
            );
            args.push(owner.into());
            released_count += connection.execute(&sql, &args).await?;
        }
    }

    /// Assigns `id` to [`Owner::Quarantined`]. It stays open, and keeps its locks and versions.
    pub async fn quarantine_transaction(self, id: &TransactionId) -> Result<()> {
        let sql = "UPDATE assent_transactions SET owner = ?, version = version + 1, write_id = 0
                   WHERE id = ? AND owner IS NOT NULL";
        self.pools
            .maintenance
            .execute(sql, &[Owner::Quarantined.into(), id.as_str().into()])
            .await?;
        Ok(())
    }

    /// Lists the non-empty queues, with one index probe for each, however long it is.
    pub async fn list_queues(self) -> Result<Vec<QueueHead>> {
        let sql = "SELECT owner, due_at FROM assent_transactions WHERE owner > ? AND owner < ?
                   ORDER BY owner, due_at LIMIT 1";
        let mut heads = Vec::<QueueHead>::new();
        loop {
            let after =
                heads.last().map_or(Arg::from(i64::MIN), |head| Owner::Queue(head.id).into());
            let range = [after, Owner::Quarantined.into()];
            let row = self
                .pools
                .readers
                .query_rows::<(Option<i64>, Option<i64>)>(sql, &range)
                .await?
                .pop();
            let Some((owner, due_at)) = row else { return Ok(heads) };
            let Owner::Queue(id) = Owner::decode(owner) else { return Ok(heads) };
            heads.push(QueueHead { id, due_at: due_at.map(Timestamp) });
        }
    }

    /// Moves those of `rows` that still have no owner to `queue`, without reading them.
    pub async fn move_to_queue(self, rows: &[&EncryptedRow], queue: QueueId) -> Result<()> {
        for (placeholders, ids) in chunk_in_lists(rows.iter().map(|row| row.id.as_str())) {
            // Given `owner = 0`, SQLite would read every row that has no owner.
            let sql = format!(
                "UPDATE assent_transactions SET owner = ? WHERE id IN ({placeholders}) AND owner + 0 = 0"
            );
            self.pools
                .maintenance
                .execute(&sql, &[&[Owner::Queue(queue).into()], &ids[..]].concat())
                .await?;
        }
        Ok(())
    }
}
