//! Which transactions are final and since when, without decrypting any.

use std::collections::HashSet;

use assent_protocol::{Timestamp, TransactionId};
use assent_sql::raw::Arg;

use crate::{Transactions, error::Result, pool::chunk_in_lists};

const FINAL_STATES: &str = "'committed', 'rolled_back', 'timeout'";
const OPEN_STATES: &str = "'active', 'prepared', 'committing', 'rolling_back'";

impl Transactions<'_> {
    /// When the oldest open transaction was created. `None` if none is open.
    pub async fn find_oldest_open_time(self) -> Result<Option<Timestamp>> {
        // The first condition is that of the partial index.
        let sql = format!(
            "SELECT created_at FROM assent_transactions
             WHERE state <> 'committed' AND state IN ({OPEN_STATES}) ORDER BY created_at LIMIT 1"
        );
        let rows: Vec<(i64,)> = self.pools.readers.scan_rows(&sql, &[]).await?;
        Ok(rows.first().map(|row| Timestamp(row.0)))
    }

    /// Those of `ids` that became final before `cutoff`, archived or not.
    pub async fn filter_final_before(
        self,
        ids: &[TransactionId],
        cutoff: Timestamp,
    ) -> Result<HashSet<TransactionId>> {
        let mut final_ids = HashSet::new();
        for (placeholders, ids) in chunk_in_lists(ids.iter().map(TransactionId::as_str)) {
            let sql = format!(
                "SELECT id FROM assent_transactions
                 WHERE updated_at < ? AND state IN ({FINAL_STATES}) AND id IN ({placeholders})"
            );
            let args = [&[Arg::from(cutoff.0)], &ids[..]].concat();
            let rows: Vec<(String,)> = self.pools.readers.query_rows(&sql, &args).await?;
            final_ids.extend(rows.into_iter().map(|(id,)| TransactionId::from_stored(id)));
        }
        Ok(final_ids)
    }
}
