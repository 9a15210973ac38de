//! Connection pools. Every wait on a server has a timeout, and a failed connection is not reused.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use assent_common::clock::{Clock, NO_TIMEOUT};
use assent_protocol::Timestamp;
use assent_sql::{
    Dialect, Fault, durability,
    raw::{Arg, DecodableRow, RawConnection, RawRows},
};
use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult};
use parking_lot::Mutex;
use sqlx::Result;
use tokio::sync::Notify;

use crate::{Address, damage::DamageLog, session};

/// Timeout for acquiring a pooled connection, connecting and running one statement. Without it,
/// packet loss blocks indefinitely.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Connections that are idle for longer are discarded, since a firewall may have dropped them.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);
/// The most values in one `IN` list, which is also the size of a page of rows.
pub(crate) const MAX_IN_LIST_LENGTH: usize = 256;

/// One pool per workload, so that none queues behind another. On SQLite, all writers share one.
#[derive(Clone)]
pub(crate) struct Pools {
    pub dialect: Dialect,
    pub is_shared: bool,
    /// For the writer's group commits.
    pub batches: Pool,
    /// For heartbeats.
    pub lease: Pool,
    /// For all other writes.
    pub maintenance: Pool,
    pub readers: Pool,
    pub damage_log: Arc<DamageLog>,
}

/// A pool of connections to the store.
#[derive(Clone)]
pub(crate) struct Pool(managed::Pool<Connector>);

/// Creates and recycles the connections of one [`Pool`].
#[derive(Clone)]
struct Connector {
    address: Address,
    is_writable: bool,
    failures: Arc<ConnectionFailures>,
    damage_log: Arc<DamageLog>,
}

/// A connection as its pool holds it.
struct PoolEntry {
    raw_connection: RawConnection,
    verification: Option<Verification>,
}

/// The latest check of the store's continuity on one connection.
#[derive(Clone)]
pub(crate) struct Verification {
    /// The identity of the connection's server.
    pub server: Arc<str>,
    pub verified_at: tokio::time::Instant,
    /// When the connection was last taken for a batch.
    pub used_at: tokio::time::Instant,
}

/// Tracks broken connections: after one, older ones may lead to a dead or demoted server.
struct ConnectionFailures {
    latest_at: Mutex<Instant>,
    failure_signal: Notify,
}

/// A connection that is checked out of a [`Pool`]. It is returned on drop only if it is idle.
/// Otherwise it is closed, and the server rolls back its transaction.
pub(crate) struct PooledConnection {
    entry: Option<Object<Connector>>,
    pool: Pool,
    timeout: Duration,
    /// Whether the last statement failed or was cancelled.
    is_poisoned: bool,
    in_transaction: bool,
}

impl Pools {
    /// Creates the pools for `address`. Each connects on first use.
    pub fn new(address: &Address) -> Self {
        let failures = Arc::new(ConnectionFailures {
            latest_at: Instant::now().into(),
            failure_signal: Notify::new(),
        });
        let damage_log = Arc::<DamageLog>::default();
        let create_pool = |size, is_writable| {
            let connector = Connector {
                address: address.clone(),
                is_writable,
                failures: failures.clone(),
                damage_log: damage_log.clone(),
            };
            Pool(managed::Pool::builder(connector).max_size(size).build().expect("no timeouts"))
        };
        let dialect = address.dialect();
        let is_shared = address.is_shared();
        // One MySQL connection cannot keep up with a node: it flushes twice for each commit.
        let batches = create_pool(if dialect == Dialect::MySql { 2 } else { 1 }, true);
        let (lease, maintenance, readers) = match is_shared {
            false => (batches.clone(), batches.clone(), create_pool(4, false)),
            true => (create_pool(1, true), create_pool(2, true), create_pool(6, false)),
        };
        Self { dialect, is_shared, batches, lease, maintenance, readers, damage_log }
    }

    /// The SQL expression for the database's current time, in milliseconds since 1970.
    pub fn time_expression(&self) -> &'static str {
        Self::get_time_expression(self.dialect)
    }

    /// Like [`Self::time_expression`], for `dialect`.
    pub fn get_time_expression(dialect: Dialect) -> &'static str {
        match dialect {
            Dialect::Sqlite => "CAST(unixepoch('subsec') * 1000 AS INTEGER)",
            Dialect::Postgres => "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)",
            Dialect::MySql => "CAST(UNIX_TIMESTAMP(NOW(3)) * 1000 AS SIGNED)",
        }
    }

    /// The SQL type for casting a sum to a 64-bit integer.
    pub fn integer_type(&self) -> &'static str {
        if self.dialect == Dialect::MySql { "SIGNED" } else { "BIGINT" }
    }

    /// Corrects `clock` with `database_time`, from a query sent at `queried_at`. Does nothing on
    /// SQLite, whose clock is the system's and is read only at startup.
    pub fn synchronize_clock(
        &self,
        clock: &Clock,
        database_time: Option<i64>,
        queried_at: tokio::time::Instant,
    ) {
        if let Some(database_time) = database_time.filter(|_| self.is_shared) {
            clock.synchronize(Timestamp(database_time), queried_at);
        }
    }

    /// Gracefully closes every idle connection.
    pub async fn close(&self) {
        for Pool(pool) in [&self.readers, &self.maintenance, &self.lease, &self.batches] {
            for PoolEntry { raw_connection, .. } in pool.retain(|_, _| false).removed {
                let _ = run_with_timeout(STATEMENT_TIMEOUT, raw_connection.close()).await;
            }
        }
    }
}

impl managed::Manager for Connector {
    type Type = PoolEntry;
    type Error = sqlx::Error;

    /// Opens a store connection that has had no continuity check yet.
    async fn create(&self) -> Result<PoolEntry> {
        // Boxed, because this large future would otherwise be moved with every use of the pool.
        let raw_connection = Box::pin(session::connect(&self.address, self.is_writable)).await?;
        Ok(PoolEntry { raw_connection, verification: None })
    }

    /// Checks a connection before reuse. Rejects a server connection that predates the latest
    /// failure or was idle too long, and rechecks the server once per `SERVER_CHECK_TTL`.
    async fn recycle(
        &self,
        PoolEntry { raw_connection, .. }: &mut PoolEntry,
        metrics: &Metrics,
    ) -> RecycleResult<sqlx::Error> {
        let (age, idle) = (metrics.age(), metrics.last_used());
        let is_stale = metrics.created < *self.failures.latest_at.lock() || idle > MAX_IDLE_TIME;
        // Recheck on this connection: it must survive a server that accepts no new ones.
        let get_period_index =
            |age: Duration| age.as_secs() / durability::SERVER_CHECK_TTL.as_secs();
        let needs_recheck = get_period_index(age) != get_period_index(age.saturating_sub(idle));
        match raw_connection {
            RawConnection::Postgres(_) | RawConnection::MySql(_) if is_stale => {
                Err(RecycleError::message("stale"))
            }
            _ if needs_recheck => Ok(Box::pin(session::check_server(raw_connection)).await?),
            _ => Ok(()),
        }
    }
}

impl Pool {
    /// The most connections that this pool opens.
    pub fn max_size(&self) -> usize {
        self.0.status().max_size
    }

    /// Checks out a connection, connecting if needed. On a server this has a timeout.
    pub async fn get(&self) -> Result<PooledConnection> {
        // SQLite gets no timeout, because a slow disk eventually responds.
        let timeout =
            if self.0.manager().address.is_shared() { STATEMENT_TIMEOUT } else { NO_TIMEOUT };
        let entry = run_with_timeout(timeout, async {
            self.0.get().await.map_err(|error| match error {
                PoolError::Backend(error) => error,
                _ => sqlx::Error::PoolClosed,
            })
        });
        let entry = Some(entry.await?);
        let pool = self.clone();
        Ok(PooledConnection { entry, pool, timeout, is_poisoned: false, in_transaction: false })
    }

    /// Runs `sql` with `args` on any connection, and returns the matched row count.
    pub async fn execute(&self, sql: &str, args: &[Arg<'_>]) -> Result<u64> {
        self.get().await?.execute(sql, args).await
    }

    /// Runs the query `sql` with `args` on any connection, and decodes its rows.
    pub async fn query_rows<T: DecodableRow>(&self, sql: &str, args: &[Arg<'_>]) -> Result<Vec<T>> {
        self.get().await?.query_rows(sql, args).await
    }

    /// Like [`Self::query_rows`] for a query that may read millions of rows. Its timeout is 120 s,
    /// or `STATEMENT_TIMEOUT` from when another connection to the server breaks.
    pub async fn scan_rows<T: DecodableRow>(&self, sql: &str, args: &[Arg<'_>]) -> Result<Vec<T>> {
        let mut connection = self.get().await?;
        connection.timeout = connection.timeout.max(Duration::from_secs(120));
        let Connector { address, failures, .. } = self.0.manager();
        let failure_deadline = async {
            failures.failure_signal.notified().await;
            tokio::time::sleep(STATEMENT_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            rows = connection.query_rows(sql, args) => rows,
            () = failure_deadline, if address.is_shared() => {
                Err(io::Error::other("another connection to the server broke").into())
            }
        }
    }
}

/// Calls a [`RawConnection`] method with the connection's timeout, and records its result.
macro_rules! call_with_timeout {
    ($connection:ident.$method:ident($($argument:expr),*)) => {{
        // The flag stays set if this future is dropped.
        $connection.is_poisoned = true;
        let raw_connection = &mut $connection.entry.as_mut().expect("taken only on drop").raw_connection;
        let result = run_with_timeout($connection.timeout, raw_connection.$method($($argument),*)).await;
        $connection.record_result(result)
    }};
}

impl PooledConnection {
    /// The SQL dialect of the database.
    pub fn dialect(&self) -> Dialect {
        self.get_address().dialect()
    }

    /// The address of the store.
    pub fn get_address(&self) -> &Address {
        &self.pool.0.manager().address
    }

    /// The node's log of damaged rows.
    pub fn get_damage_log(&self) -> &DamageLog {
        &self.pool.0.manager().damage_log
    }

    /// The latest continuity check, kept for the life of the connection. `None` before the first.
    pub fn get_verification_mut(&mut self) -> &mut Option<Verification> {
        &mut self.entry.as_mut().expect("taken only on drop").verification
    }

    /// Runs `sql` with `args`, and returns the matched row count.
    pub async fn execute(&mut self, sql: &str, args: &[Arg<'_>]) -> Result<u64> {
        call_with_timeout!(self.execute(sql, args))
    }

    /// Runs the query `sql` with `args`, and returns its undecoded rows.
    pub async fn fetch_rows(&mut self, sql: &str, args: &[Arg<'_>]) -> Result<RawRows> {
        call_with_timeout!(self.fetch_rows(sql, args))
    }

    /// Runs the query `sql` with `args`, and decodes its rows.
    pub async fn query_rows<T: DecodableRow>(
        &mut self,
        sql: &str,
        args: &[Arg<'_>],
    ) -> Result<Vec<T>> {
        self.fetch_rows(sql, args).await?.decode()
    }

    /// Runs a query that returns one integer. Fails with `RowNotFound` if it returns no row.
    pub async fn query_integer(&mut self, sql: &str, args: &[Arg<'_>]) -> Result<i64> {
        let rows = self.query_rows::<(i64,)>(sql, args).await?;
        rows.first().map(|row| row.0).ok_or(sqlx::Error::RowNotFound)
    }

    /// Inserts `args`, one value per column and row after row, into `columns` of `table`. Skips
    /// rows whose key exists.
    pub async fn insert_if_absent(
        &mut self,
        table: &str,
        columns: &[&str],
        args: &[Arg<'_>],
    ) -> Result<()> {
        let conflict_clause = match self.dialect() {
            // INSERT IGNORE would hide every other error too.
            Dialect::MySql => format!("ON DUPLICATE KEY UPDATE {0} = {0}", columns[0]),
            _ => "ON CONFLICT DO NOTHING".into(),
        };
        for args in args.chunks(64 * columns.len()) {
            self.upsert(table, columns, args, &conflict_clause).await?;
        }
        Ok(())
    }

    /// Inserts `args` into `columns` of `table` in one statement, with `conflict_clause` for rows
    /// whose key exists. Returns the affected row count.
    pub async fn upsert(
        &mut self,
        table: &str,
        columns: &[&str],
        args: &[Arg<'_>],
        conflict_clause: &str,
    ) -> Result<u64> {
        call_with_timeout!(self.insert(table, columns, args, conflict_clause))
    }

    /// Begins a transaction, which is rolled back if the connection is dropped before `commit`.
    pub async fn begin(&mut self) -> Result<()> {
        self.in_transaction = true;
        let script = session::get_begin_script(self.dialect());
        call_with_timeout!(self.begin(script))
    }

    /// Advances the store's sequence (`tickets`) by `count`. The row lock serializes all database
    /// transactions that call this.
    pub async fn lock_and_advance_sequence(&mut self, count: i64) -> Result<()> {
        let sql = "UPDATE assent_installation SET tickets = tickets + ?";
        self.execute(sql, &[count.into()]).await.map(drop)
    }

    /// Commits the transaction that [`Self::begin`] began.
    pub async fn commit(&mut self) -> Result<()> {
        self.in_transaction = false;
        let script = session::get_commit_script(self.dialect());
        call_with_timeout!(self.commit(script))
    }

    /// Returns `result`, after poisoning this connection if it is an error and notifying all pools
    /// if the server is unavailable.
    fn record_result<T>(&mut self, result: Result<T>) -> Result<T> {
        self.is_poisoned = result.is_err();
        if result
            .as_ref()
            .is_err_and(|error| assent_sql::classify_error(error) == Fault::Unavailable)
        {
            let failures = &self.pool.0.manager().failures;
            *failures.latest_at.lock() = Instant::now();
            failures.failure_signal.notify_waiters();
        }
        result
    }
}

impl Drop for PooledConnection {
    /// Closes the connection instead of pooling it if it is poisoned or in a transaction.
    fn drop(&mut self) {
        if self.is_poisoned || self.in_transaction {
            drop(self.entry.take().map(Object::take));
        }
    }
}

/// Runs `operation`, and fails with a `TimedOut` I/O error after `timeout`.
async fn run_with_timeout<T>(
    timeout: Duration,
    operation: impl Future<Output = Result<T>>,
) -> Result<T> {
    let to_timeout_error = |_| {
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("no answer from the database in {timeout:?}"),
        )
    };
    tokio::time::timeout(timeout, operation).await.map_err(to_timeout_error)?
}

/// Splits `values` into chunks of [`MAX_IN_LIST_LENGTH`], each as `?,?,…` and its arguments. The
/// last value is repeated up to a power of two, which keeps the distinct statements few.
pub(crate) fn chunk_in_lists<'a>(
    values: impl IntoIterator<Item = &'a str>,
) -> Vec<(String, Vec<Arg<'a>>)> {
    let values: Vec<_> = values.into_iter().map(Arg::Text).collect();
    let build_in_list = |chunk: &[Arg<'a>]| {
        let mut args = chunk.to_vec();
        args.resize(chunk.len().next_power_of_two(), chunk[chunk.len() - 1]);
        (vec!["?"; args.len()].join(","), args)
    };
    values.chunks(MAX_IN_LIST_LENGTH).map(build_in_list).collect()
}
