//! Makes a large store in minutes, by copying finished transactions in SQL.
//!
//! A journal decrypts only under its own id, so a copy can be listed but not read.

use anyhow::{Context, Result};
use assent_sql::Dialect;

use super::{server::Server, store};

const BATCH_ROWS: i64 = 200_000;
const COPIED_COLUMNS: &str =
    "caller, state, parked, created_at, updated_at, version, write_id, pins, parts, tail";

/// Stops `server`, fills its store to `row_count` transactions and restarts it. Every transaction
/// in the store must be final.
pub async fn fill_store(row_count: i64, server: &mut Server) -> Result<()> {
    server.stop().await?;
    let file = format!("sqlite:{}", server.path("assent-data/assent.db").display());
    copy_rows(row_count, server.store.url.as_ref().unwrap_or(&file)).await?;
    server.restart().await
}

/// Copies rows of `assent_transactions` at `url`, with new ids, until there are `row_count`.
async fn copy_rows(row_count: i64, url: &str) -> Result<()> {
    let database = store::open_database(url)?;
    let mut connection = database.acquire().await?;
    // Each id is as long as a random UUID, and as evenly spread.
    let (setup_sql, id, cleanup_sql) = match database.dialect() {
        Dialect::Sqlite => (
            Some(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000",
            ),
            "lower(hex(randomblob(18)))",
            // This flushes the file, which the first round would otherwise pay for.
            "PRAGMA synchronous = FULL; PRAGMA journal_mode = WAL",
        ),
        Dialect::Postgres => (None, "gen_random_uuid()", "VACUUM ANALYZE assent_transactions"),
        Dialect::MySql => {
            (None, "LOWER(HEX(RANDOM_BYTES(18)))", "ANALYZE TABLE assent_transactions")
        }
    };
    if let Some(setup_sql) = setup_sql {
        connection.run_script(setup_sql).await?;
    }
    let mut query_integer = async |expression: &str| {
        let result =
            connection.run(&format!("SELECT {expression} FROM assent_transactions"), &[]).await?;
        result.rows[0][0].as_integer().context("the store has no transaction to copy")
    };
    let original_count = query_integer("COUNT(*)").await?;
    let last_arrival = query_integer("MAX(arrival)").await?;
    let mut current_count = original_count;
    while current_count < row_count {
        let count = BATCH_ROWS.min(current_count).min(row_count - current_count);
        let arrival = last_arrival + current_count - original_count;
        let insert_sql = format!(
            "INSERT INTO assent_transactions (arrival, id, {COPIED_COLUMNS})
             SELECT {arrival} + ROW_NUMBER() OVER (), {id}, {COPIED_COLUMNS}
             FROM (SELECT {COPIED_COLUMNS} FROM assent_transactions LIMIT {count}) originals"
        );
        connection.run_script(&insert_sql).await?;
        current_count += count;
    }
    connection.run_script(cleanup_sql).await?;
    Ok(())
}
