//! The store's database sessions: their settings, and what the store requires of a server.

use std::{path::Path, time::Duration};

use assent_sql::{
    Dialect,
    durability::{self, BinaryLog},
    raw::{ConnectOptions, RawConnection},
};
use sqlx::{
    Executor, MySqlConnection, PgConnection, Result,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous},
};

use crate::Address;

/// Enough for the statement of every batch length, plus all other statements.
const STATEMENT_CACHE_CAPACITY: usize = 400;

/// A plan is cached, and one made while a table was empty would read all of it. A node that freezes
/// in mid-transaction must not keep its rows locked, and a statement that timed out here must not
/// keep its connection.
const POSTGRES_SETTINGS: &str = "SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
    SET idle_in_transaction_session_timeout = '2s'; SET lock_timeout = '4s'";

const MYSQL_SETTINGS: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET autocommit = 1, completion_type = 0, innodb_lock_wait_timeout = 4,
        sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION'";

/// Connects to `address` and configures the session. Fails if a server is a replica or does not
/// flush commits. SQLite is opened read-only unless `is_writable`.
pub(crate) async fn connect(address: &Address, is_writable: bool) -> Result<RawConnection> {
    let options = match address {
        Address::Sqlite(path) => build_sqlite_options(path, is_writable),
        Address::Postgres(options) => ConnectOptions::Postgres(options.clone()),
        Address::MySql(options) => ConnectOptions::MySql(options.clone()),
        Address::Custom(driver) => return Ok(RawConnection::Custom(driver.open_session())),
    };
    let mut raw_connection = options.connect(STATEMENT_CACHE_CAPACITY).await?;
    check_server(&mut raw_connection).await?;
    match &mut raw_connection {
        RawConnection::Postgres(connection) => {
            connection.execute(durability::ENABLE_SYNCHRONOUS_COMMIT).await?;
            connection.execute(POSTGRES_SETTINGS).await?;
        }
        RawConnection::MySql(connection) => _ = connection.execute(MYSQL_SETTINGS).await?,
        RawConnection::Sqlite(_) | RawConnection::Custom(_) => {}
    }
    Ok(raw_connection)
}

/// Returns the options for the SQLite store at `path`, which is read-only unless `is_writable`.
fn build_sqlite_options(path: &Path, is_writable: bool) -> ConnectOptions {
    let options = SqliteConnectOptions::new()
        .filename(path)
        .read_only(!is_writable)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .pragma("temp_store", "MEMORY")
        // Fits the inner pages of the id index. Each write clears a reader's cache.
        .pragma("cache_size", if is_writable { "-4096" } else { "-512" })
        // Every write waits while this many pages are copied.
        .pragma("wal_autocheckpoint", "2000")
        .pragma("journal_size_limit", "67108864")
        .busy_timeout(Duration::from_secs(1));
    ConnectOptions::from_sqlite(options)
}

/// Returns the script that begins a transaction in `dialect`. A server ends the transaction after
/// 2 s of inactivity.
pub(crate) fn get_begin_script(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Sqlite => "BEGIN IMMEDIATE",
        Dialect::Postgres => "BEGIN",
        // MySQL has no other way to end the transaction of a node that froze.
        Dialect::MySql => "SET wait_timeout = 2; BEGIN",
    }
}

/// Returns the script that commits a transaction which [`get_begin_script`] began in `dialect`.
pub(crate) fn get_commit_script(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Sqlite | Dialect::Postgres => "COMMIT",
        Dialect::MySql => "COMMIT; SET wait_timeout = DEFAULT",
    }
}

/// Fails if the server of `raw_connection` is not the primary, or does not flush commits.
pub(crate) async fn check_server(raw_connection: &mut RawConnection) -> Result<()> {
    match raw_connection {
        RawConnection::Postgres(connection) => check_postgres(connection).await,
        RawConnection::MySql(connection) => check_mysql(connection).await,
        RawConnection::Sqlite(_) | RawConnection::Custom(_) => Ok(()),
    }
}

/// Fails unless the PostgreSQL server is a primary that flushes commits.
async fn check_postgres(connection: &mut PgConnection) -> Result<()> {
    durability::check_postgres(connection).await?;
    require_primary(sqlx::query_scalar("SELECT pg_is_in_recovery()").fetch_one(connection).await?)
}

/// Fails unless the MySQL server is writable and flushes commits and its binary log.
async fn check_mysql(connection: &mut MySqlConnection) -> Result<()> {
    let has_durable_binlog = durability::check_mysql(connection).await? == BinaryLog::Enabled;
    durability::require_setting(has_durable_binlog, "log_bin and sync_binlog = 1")?;
    let replica_query = sqlx::query_scalar("SELECT CONCAT(@@read_only) IN ('1', 'ON')");
    require_primary(replica_query.fetch_one(connection).await?)
}

/// Fails if `is_replica`, because a replica would answer reads with stale states.
fn require_primary(is_replica: bool) -> Result<()> {
    let message = "the server is read-only; point the URL at the primary";
    if is_replica { Err(sqlx::Error::Configuration(message.into())) } else { Ok(()) }
}
