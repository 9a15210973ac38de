//! Opening, binding for and reading from SQLite.

mod fraction;

use sqlx::{
    AssertSqlSafe, Executor, Row, SqliteConnection, SqlitePool, TypeInfo, ValueRef,
    error::BoxDynError,
    sqlite::{SqliteConnectOptions, SqliteQueryResult, SqliteRow, SqliteSynchronous},
};
use tokio::time::Instant;

use crate::{
    Error, Rows, Settings, Statement, Value,
    collect::{ResultLimit, collect_rows},
    pool_options::build_pool_options,
    raw::require_completion,
};

/// Creates a lazy pool that flushes every commit. The file's journal mode is left unchanged.
pub(crate) fn create_pool(options: SqliteConnectOptions, settings: &Settings) -> SqlitePool {
    let path = settings.directory.join(options.get_filename());
    let options = (options.filename(path))
        // With a rollback journal, `Full` does not flush the unlink that commits.
        .synchronous(SqliteSynchronous::Extra)
        // Large enough for the pages that one batch of job rows changes.
        .pragma("cache_size", "-8192")
        // With the default of 1,000 pages, each such batch would trigger its own checkpoint.
        .pragma("wal_autocheckpoint", "8000")
        .busy_timeout(settings.lock_timeout().min(std::time::Duration::from_secs(3600)));
    build_pool_options(settings).connect_lazy_with(options)
}

/// Runs `statement` with `values`, within `limit`, and interrupts it at `deadline`.
pub(crate) async fn run_statement(
    connection: &mut SqliteConnection,
    statement: &Statement<'_>,
    values: &[Value],
    limit: ResultLimit,
    deadline: Option<Instant>,
) -> Result<Rows, Error> {
    let sql = statement.render(|index| format!("?{} ", index + 1));
    let mut query = sqlx::query(AssertSqlSafe(sql));
    let reals = fraction::convert_to_reals(statement, values);
    for (value, real) in values.iter().zip(reals) {
        query = match value {
            _ if real.is_some() => query.bind(real),
            Value::Bytes(bytes) => query.bind(bytes),
            Value::Bool(flag) => query.bind(flag),
            Value::Integer(number) => query.bind(number),
            other => query.bind(other.as_text()),
        };
    }
    // After a query that finds nothing, SQLite repeats the count of the last write.
    let changes_before = read_total_changes(connection).await?;
    // Closing the connection does not stop a statement, which would keep the whole file locked.
    if let Some(deadline) = deadline {
        connection
            .lock_handle()
            .await?
            .set_progress_handler(10_000, move || Instant::now() < deadline);
    }
    let rows = collect_rows(
        Box::pin(require_completion(connection.fetch_many(query))),
        limit,
        SqliteQueryResult::rows_affected,
        decode_column,
    )
    .await;
    if deadline.is_some() {
        connection.lock_handle().await?.remove_progress_handler();
    }
    let mut rows = rows?;
    if rows.rows.is_empty()
        && rows.count > 0
        && read_total_changes(connection).await? == changes_before
    {
        rows.count = 0;
    }
    Ok(rows)
}

/// Returns how many rows `connection` has changed since it was opened.
async fn read_total_changes(connection: &mut SqliteConnection) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT total_changes()").fetch_one(connection).await
}

/// Converts column `index` of `row` according to its storage class.
fn decode_column(row: &SqliteRow, index: usize) -> Result<Value, BoxDynError> {
    let raw = row.try_get_raw(index)?;
    if raw.is_null() {
        return Ok(Value::Null);
    }
    Ok(match raw.type_info().name() {
        "INTEGER" => Value::Integer(row.try_get_unchecked(index)?),
        "REAL" => Value::Decimal(fraction::format_real(row.try_get_unchecked(index)?)),
        // A blob never equals text, whatever its bytes.
        "BLOB" => Value::Bytes(row.try_get_unchecked(index)?),
        _ => Value::from_bytes(row.try_get_unchecked(index)?),
    })
}
