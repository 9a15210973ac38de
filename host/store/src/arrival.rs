//! Finds the latest `arrival` in `assent_transactions`, ignoring damaged values.

use sqlx::Result;

use crate::pool::PooledConnection;

/// How far an intact `arrival` can be ahead of both its `created_at` and the previous `arrival`.
const MAX_LEAD_MILLIS: i64 = 3_600_000;

/// Returns the highest intact `arrival`, in microseconds, or 0 for an empty table.
///
/// An arrival is ahead of its `created_at` only after the clock has stepped back, and then it
/// closely follows the previous arrival. One that is far ahead of both is damaged.
pub(crate) async fn find_last_arrival(connection: &mut PooledConnection) -> Result<i64> {
    let sql =
        "SELECT id, arrival, created_at FROM assent_transactions ORDER BY arrival DESC LIMIT 16";
    let rows: Vec<(String, i64, i64)> = connection.query_rows(sql, &[]).await?;
    for (index, (id, arrival, created_at)) in rows.iter().enumerate() {
        let previous_millis = rows.get(index + 1).map_or(0, |row| row.1 / 1000);
        if arrival / 1000 - MAX_LEAD_MILLIS <= previous_millis.max(*created_at) {
            return Ok(*arrival);
        }
        let consequence = "the row's `arrival` is far ahead of its `created_at`, and is ignored";
        connection.get_damage_log().log_row("assent_transactions", id, consequence);
    }
    Ok(0)
}
