//! Lists old markers a page at a time, and deletes those that the engine selects.

use std::collections::HashSet;

use assent_protocol::{Timestamp, TransactionId};

use crate::{Database, Dialect, Error, MarkerCodec, Value, coverage};

const PAGE_ROWS: usize = 256;

/// A pass over the markers that one installation wrote before `cutoff`, oldest first.
pub struct MarkerScan<'a> {
    database: &'a Database,
    codec: &'a MarkerCodec,
    cutoff: Timestamp,
    /// The `created_at` from which the next page starts, and how many rows with it were kept.
    cursor: (Value, usize),
    /// The transaction id, step, work and `created_at` of each row.
    page: Vec<Vec<Value>>,
}

impl<'a> MarkerScan<'a> {
    /// Starts a scan of `database` at the oldest marker of the installation of `codec`.
    pub fn new(database: &'a Database, codec: &'a MarkerCodec, cutoff: Timestamp) -> Self {
        Self { database, codec, cutoff, cursor: (format_utc(Timestamp(0)), 0), page: Vec::new() }
    }

    /// Reads the next page, and returns each row's transaction id. Empty once the scan is complete.
    pub async fn read_page(&mut self) -> Result<Vec<TransactionId>, Error> {
        // An expression keeps the planner from reading the whole installation by primary key.
        let installation_column = match self.database.dialect() {
            Dialect::MySql => "CONCAT(installation)",
            _ => "installation || ''",
        };
        let select = format!(
            "SELECT transaction_id, step, work, created_at FROM assent_markers
             WHERE {installation_column} = ? AND created_at >= ? AND created_at < ?
             ORDER BY created_at, installation, transaction_id, step, work
             LIMIT {PAGE_ROWS} OFFSET ?"
        );
        let (start, offset) = self.cursor.clone();
        let installation = Value::from(&*self.codec.installation);
        let values = [installation, start, format_utc(self.cutoff), (offset as i64).into()];
        self.page = match self.database.acquire().await?.run(&select, &values).await {
            Err(error) if error.is_missing_table() => Vec::new(),
            result => result?.rows,
        };
        Ok(self.page.iter().map(|row| get_transaction_id(row)).collect())
    }

    /// Deletes the page's markers that belong to `transactions`, and moves past the others.
    pub async fn delete_markers(
        &mut self,
        transactions: &HashSet<TransactionId>,
    ) -> Result<(), Error> {
        let mut values = vec![Value::from(&*self.codec.installation)];
        for row in std::mem::take(&mut self.page) {
            if self.cursor.0 != row[3] {
                self.cursor = (row[3].clone(), 0);
            }
            if transactions.contains(&get_transaction_id(&row)) {
                values.extend_from_slice(&row[..3]);
            } else {
                self.cursor.1 += 1;
            }
        }
        if values.len() == 1 {
            return Ok(());
        }
        // By whole primary key: a scan would wait for the rows of prepared branches on MySQL.
        let target = match self.database.dialect() {
            Dialect::MySql => "assent_markers FROM assent_markers FORCE INDEX (PRIMARY)",
            _ => "FROM assent_markers",
        };
        let keys = vec!["(transaction_id = ? AND step = ? AND work = ?)"; values.len() / 3];
        let statement =
            format!("DELETE {target} WHERE installation = ? AND ({})", keys.join(" OR "));
        let connection = &mut self.database.acquire().await?;
        coverage::record_pruning(connection, self.codec, self.cutoff).await?;
        connection.run(&statement, &values).await.map(drop)
    }
}

/// Returns the transaction id in the first column of `row`.
fn get_transaction_id(row: &[Value]) -> TransactionId {
    TransactionId::from_stored(row[0].as_text().unwrap_or_default().into())
}

/// Formats `time` as SQLite formats `CURRENT_TIMESTAMP`, because SQLite compares it as text.
fn format_utc(time: Timestamp) -> Value {
    time.to_string()[..19].replace('T', " ").into()
}
