//! Reads whole transactions, by id or by owner and due time. `listing` and `finality` add the
//! queries that decrypt nothing.

use assent_common::clock::Clock;
use assent_protocol::TransactionId;
use assent_sql::raw::Arg;
use tokio::time::Instant;

use crate::{
    Archiver, EncryptedRow, LoadedTransaction, MIN_CHARGED_READ_BYTES, Owner, ReadLimits, Shard,
    StoreError,
    archive::MAX_ARCHIVE_BYTES,
    continuity::ContinuityMonitor,
    error::Result,
    journal_reader::JournalReader,
    pool::{Pools, chunk_in_lists},
};

/// The queries for transactions, from [`Store::transactions`](crate::Store::transactions).
#[derive(Clone, Copy)]
pub struct Transactions<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) clock: &'a Clock,
    pub(crate) monitor: &'a ContinuityMonitor,
    pub(crate) read_limits: &'a ReadLimits,
    pub(crate) journal_reader: JournalReader<'a>,
    pub(crate) archiver: Archiver<'a>,
}

/// The filter and order of [`Transactions::list_owned_rows`].
#[derive(Clone, Copy)]
pub enum RowOrder {
    /// Only rows that are due, earliest `due_at` first.
    LongestOverdue,
    /// Only rows that are due, latest `due_at` first.
    LeastOverdue,
    /// By `due_at`, due or not.
    Queued,
}

impl Transactions<'_> {
    /// Loads the transaction `id`, even if archived. `None` if it does not exist. Within a
    /// [`ReadScope`](crate::ReadScope), it waits for the caller's share of queries and memory.
    pub async fn read(self, id: &TransactionId) -> Result<Option<LoadedTransaction>> {
        let try_read = async || {
            let query_slot = self.read_limits.reserve_query().await;
            let rows = self.select_rows("id = ?", &[id.as_str().into()]).await?;
            let Some(row) = rows.first() else { return Ok(None) };
            let size = self.measure_journal(row).await?;
            drop(query_slot);
            let _memory = if size >= MIN_CHARGED_READ_BYTES {
                Some(self.read_limits.reserve_for_read(size, row.get_holder().get_group()).await?)
            } else {
                None
            };
            self.load_row(row, size).await.map(Some)
        };
        match try_read().await {
            // Archiving may have deleted the parts after the row was read.
            Err(StoreError::Unreadable(_)) => try_read().await,
            other => other,
        }
    }

    /// How many bytes loading `row` reads. Fails with `TooLarge` above this node's memory limit.
    pub async fn measure_journal(self, row: &EncryptedRow) -> Result<usize> {
        if row.is_tombstone() {
            Ok(MAX_ARCHIVE_BYTES)
        } else {
            self.journal_reader.measure(row).await
        }
    }

    /// Reads, decrypts and replays the journal of `row`, from the database or the archive. `size`
    /// is the result of [`Self::measure_journal`].
    pub async fn load_row(self, row: &EncryptedRow, size: usize) -> Result<LoadedTransaction> {
        let (bytes, tail_length) = if row.is_tombstone() {
            (self.archiver.read_journal(row).await?, 0)
        } else {
            self.journal_reader.read(row, Some(size)).await?
        };
        Ok(row.replay_journal(&bytes, tail_length)?)
    }

    /// The first `limit` rows by `order` in `shard` that have `owner`.
    pub async fn list_owned_rows(
        self,
        owner: Owner,
        shard: Shard,
        order: RowOrder,
        limit: usize,
    ) -> Result<Vec<EncryptedRow>> {
        let now = self.clock.now().0;
        let (due_by, clause) = match order {
            RowOrder::LongestOverdue => (Some(now), "AND due_at <= ? ORDER BY due_at"),
            RowOrder::LeastOverdue => (Some(now), "AND due_at <= ? ORDER BY due_at DESC"),
            RowOrder::Queued => (None, "ORDER BY due_at"),
        };
        let condition = format!("owner = ? AND ABS(arrival) % ? = ? {clause} LIMIT ?");
        let numbers = [shard.count, shard.index].into_iter().chain(due_by).chain([limit as i64]);
        let args = Vec::from_iter([Arg::from(owner)].into_iter().chain(numbers.map(Arg::from)));
        self.select_rows(&condition, &args).await
    }

    /// Selects the rows that match the SQL `condition`. It also synchronizes the clock, because
    /// their times may come from a node that has already seen the database's clock step.
    async fn select_rows(self, condition: &str, args: &[Arg<'_>]) -> Result<Vec<EncryptedRow>> {
        let sql = format!("{} WHERE {condition}", EncryptedRow::build_select_sql(self.pools));
        let epoch = self.monitor.get_epoch();
        let mut connection = self.pools.readers.get().await?;
        let queried_at = Instant::now();
        let mut rows: Vec<EncryptedRow> = connection.query_rows(&sql, args).await?;
        rows.iter_mut().for_each(|row| row.epoch = epoch);
        self.pools.synchronize_clock(self.clock, rows.last().map(|row| row.read_at), queried_at);
        Ok(rows)
    }

    /// The stored version of each of `ids` that exists.
    pub async fn list_row_versions(
        self,
        ids: &[TransactionId],
    ) -> Result<Vec<(TransactionId, i64)>> {
        let mut versions = Vec::new();
        for (placeholders, ids) in chunk_in_lists(ids.iter().map(TransactionId::as_str)) {
            let sql =
                format!("SELECT id, version FROM assent_transactions WHERE id IN ({placeholders})");
            for (id, version) in self.pools.readers.query_rows(&sql, &ids).await? {
                versions.push((TransactionId::from_stored(id), version));
            }
        }
        Ok(versions)
    }

    /// Up to `limit` transaction ids that are greater than `after`, in byte order.
    pub async fn list_ids_after(self, after: &str, limit: i64) -> Result<Vec<TransactionId>> {
        let sql = "SELECT id FROM assent_transactions WHERE id > ? ORDER BY id LIMIT ?";
        let ids = self.pools.readers.query_rows(sql, &[after.into(), limit.into()]).await?;
        Ok(ids.into_iter().map(|(id,)| TransactionId::from_stored(id)).collect())
    }
}
