//! A database server for the simulation: in-memory SQLite on virtual time, with network faults.
//!
//! It runs the store's own statements. It allows one open transaction at a time, and rolls that
//! back after two seconds, as the real servers do with the transaction of a frozen node.

use std::{
    fmt, io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use assent_sql::{
    Dialect,
    raw::{Arg, Cell, Driver, DriverOutput, DriverSession},
};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rusqlite::{
    Connection,
    config::DbConfig,
    functions::{Context, FunctionFlags},
    types::Value,
};
use sqlx::Result;
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep},
};

const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(2);
/// The initial reading of the server's clock, in milliseconds since 1970.
const START_TIME_MILLIS: i64 = 1_800_000_000_000;
/// Returns what [`Server::replace`] last set.
const IDENTITY_QUERY: &str = "SELECT 'server/' || number FROM simulated_identity";

/// Databases of finished simulations, which are reused with their statements prepared.
static SPARE_DATABASES: Mutex<Vec<Arc<Database>>> = Mutex::new(Vec::new());

/// The simulated database server that all nodes share.
pub struct Server {
    database: Arc<Database>,
    /// Held for each statement and for the whole of a transaction.
    exclusive_lock: Arc<tokio::sync::Mutex<()>>,
    /// How often it has been replaced. Each replacement breaks all connections.
    generation: AtomicU32,
}

/// Every row of every table of the store, by the table's name.
pub struct Backup(Vec<(String, Rows)>);

struct Database {
    sqlite: Mutex<Connection>,
    /// An instant, and the database clock's reading at that instant.
    clock_origin: Arc<Mutex<(Instant, i64)>>,
}

/// The undecoded result of a statement.
struct Rows(Vec<Vec<Value>>);

/// The network between one process and the server.
pub trait Network: Send + Sync {
    /// Decides the delay and the faults of the next statement.
    fn plan_delivery(&self) -> Delivery;

    /// Waits while the process is frozen. Never returns once the process is dead.
    fn wait_until_running(&self) -> BoxFuture<'_, ()>;
}

/// How the network treats one statement.
pub struct Delivery {
    /// The time to reach the server, which may exceed the sender's timeout. `None` if it is lost.
    pub request_delay: Option<Duration>,
    pub response: Response,
}

/// What the sender of a statement observes.
pub enum Response {
    /// The result arrives this long after the statement has run.
    Answered(Duration),
    /// The connection is reset.
    Reset,
    /// Nothing ever arrives.
    Dropped,
}

/// The address of a simulated store: the server, and one process's network to it.
#[derive(Clone)]
pub struct Endpoint {
    pub server: Arc<Server>,
    pub network: Arc<dyn Network>,
}

/// One connection to the server.
struct Session {
    endpoint: Endpoint,
    /// The server's generation when the session began.
    generation: u32,
    transaction: Option<Arc<Transaction>>,
}

/// An open database transaction, which is rolled back on drop.
struct Transaction {
    server: Arc<Server>,
    /// `None` once the transaction has ended.
    exclusive_lock: Mutex<Option<OwnedMutexGuard<()>>>,
}

impl Database {
    /// Creates an in-memory database with the store's schema and a virtual clock.
    fn new() -> Arc<Self> {
        let sqlite = Connection::open_in_memory().unwrap();
        let clock_origin = Arc::new(Mutex::new((Instant::now(), START_TIME_MILLIS)));
        let shared_origin = clock_origin.clone();
        let clock = move |_: &mut Context| {
            let (instant, reading) = *shared_origin.lock();
            Ok(((reading + instant.elapsed().as_millis() as i64) as f64 + 0.5) / 1000.0)
        };
        sqlite.create_scalar_function("unixepoch", 1, FunctionFlags::SQLITE_UTF8, clock).unwrap();
        sqlite.set_prepared_statement_cache_capacity(200);
        // Otherwise SQLite plans many statements again for each set of values.
        sqlite.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).unwrap();
        for migration in assent_store::create_migrator(Dialect::Sqlite).iter() {
            // On a shared store, two nodes can give the same arrival.
            let sql =
                migration.sql.as_str().replace("arrival    INTEGER PRIMARY KEY", "arrival INTEGER");
            sqlite.execute_batch(&sql).unwrap();
        }
        sqlite.execute_batch("CREATE TABLE simulated_identity (number INTEGER)").unwrap();
        Arc::new(Self { sqlite: sqlite.into(), clock_origin })
    }

    /// Copies every row of the store's tables.
    fn back_up(&self) -> Backup {
        let sql = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name LIKE 'assent%'";
        let (_, Rows(tables)) = self.execute(sql, vec![]);
        let read = |row: Vec<Value>| {
            let Some(Value::Text(table)) = row.into_iter().next() else {
                unreachable!("a table's name is text")
            };
            let (_, rows) = self.execute(&format!("SELECT * FROM {table}"), vec![]);
            (table, rows)
        };
        Backup(tables.into_iter().map(read).collect())
    }

    /// Replaces the rows of the store's tables with those of `backup`.
    fn restore(&self, backup: &Backup) {
        for (table, rows) in &backup.0 {
            self.execute(&format!("DELETE FROM {table}"), vec![]);
            for row in &rows.0 {
                let placeholders = vec!["?"; row.len()].join(",");
                self.execute(&format!("INSERT INTO {table} VALUES ({placeholders})"), row.clone());
            }
        }
    }

    /// Runs `sql` with `args`, and returns the changed row count and the rows. Panics on error.
    fn execute(&self, sql: &str, args: Vec<Value>) -> (u64, Rows) {
        let sqlite = self.sqlite.lock();
        let rows = sqlite.prepare_cached(sql).and_then(|mut statement| {
            let column_count = statement.column_count();
            let cells =
                |row: &rusqlite::Row| (0..column_count).map(|index| row.get(index)).collect();
            statement.query_map(rusqlite::params_from_iter(args), cells)?.collect()
        });
        (sqlite.changes(), Rows(rows.unwrap_or_else(|error| panic!("{sql}: {error}"))))
    }
}

impl Server {
    /// Creates a server with an empty store, reusing a spare database if there is one.
    pub fn new() -> Arc<Self> {
        let spare = SPARE_DATABASES.lock().pop();
        let database = spare.unwrap_or_else(Database::new);
        static EMPTY_STORE: OnceLock<Backup> = OnceLock::new();
        // The first server has a new database.
        database.restore(EMPTY_STORE.get_or_init(|| database.back_up()));
        database.execute("DELETE FROM simulated_identity", vec![]);
        database.execute("INSERT INTO simulated_identity VALUES (0)", vec![]);
        *database.clock_origin.lock() = (Instant::now(), START_TIME_MILLIS);
        Arc::new(Self { database, exclusive_lock: Arc::default(), generation: 0.into() })
    }

    /// Copies the store, after waiting for the open transaction to end.
    pub async fn back_up(&self) -> Backup {
        let _guard = self.exclusive_lock.lock().await;
        self.database.back_up()
    }

    /// Breaks all connections, and restores `backup` if it is given. The server gets a new identity
    /// unless `keeps_identity`.
    pub async fn replace(&self, backup: Option<&Backup>, keeps_identity: bool) {
        let _guard = self.exclusive_lock.lock().await;
        self.generation.fetch_add(1, Relaxed);
        backup.inspect(|backup| self.database.restore(backup));
        if !keeps_identity {
            self.database.execute("UPDATE simulated_identity SET number = number + 1", vec![]);
        }
    }

    /// Fails with a connection reset if the server was replaced since `generation`.
    fn check_generation(&self, generation: u32) -> Result<()> {
        if self.generation.load(Relaxed) == generation { Ok(()) } else { Err(create_reset_error()) }
    }

    /// Moves the database's clock by `millis`, which may be negative.
    pub fn step_clock(&self, millis: i64) {
        self.database.clock_origin.lock().1 += millis;
    }
}

impl Drop for Server {
    /// Returns the database to `SPARE_DATABASES` for reuse.
    fn drop(&mut self) {
        SPARE_DATABASES.lock().push(self.database.clone());
    }
}

impl Rows {
    /// Converts every value to the connection layer's type.
    fn into_cells(self) -> Vec<Vec<Cell>> {
        let to_cell = |value| match value {
            Value::Null => Cell::Int(None),
            Value::Integer(number) => Cell::Int(Some(number)),
            Value::Real(_) => unreachable!("no statement of the store returns a REAL"),
            Value::Text(text) => Cell::Text(text),
            Value::Blob(bytes) => Cell::Bytes(bytes),
        };
        self.0.into_iter().map(|row| row.into_iter().map(to_cell).collect()).collect()
    }
}

impl Driver for Endpoint {
    /// Opens a session that is tied to the simulated server's current generation.
    fn open_session(&self) -> Box<dyn DriverSession> {
        let generation = self.server.generation.load(Relaxed);
        Box::new(Session { endpoint: self.clone(), generation, transaction: None })
    }

    /// Returns the SQL that reads the simulated server's identity.
    fn identity_query(&self) -> &'static str {
        IDENTITY_QUERY
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("simulated")
    }
}

impl Endpoint {
    /// Waits until the process is running, and then plans the delivery of a statement.
    async fn begin_delivery(&self) -> Delivery {
        self.network.wait_until_running().await;
        self.network.plan_delivery()
    }

    /// Runs `operation` on the server, with the delays and faults of the given [`Delivery`].
    async fn deliver<T: Send + 'static>(
        &self,
        Delivery { request_delay, response }: Delivery,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        // Spawned, because a statement still runs after its sender has timed out.
        let task = tokio::spawn(async move {
            sleep_unless_zero(request_delay.ok_or_else(create_reset_error)?).await;
            operation.await
        });
        let result = match response {
            Response::Answered(response_delay) => {
                let result = task.await.expect("the statement is valid");
                sleep_unless_zero(response_delay).await;
                result
            }
            Response::Reset => {
                sleep(Duration::from_millis(1)).await;
                Err(create_reset_error())
            }
            Response::Dropped => std::future::pending().await,
        };
        self.network.wait_until_running().await;
        result
    }
}

impl DriverSession for Session {
    /// Runs `sql` with `args` over the simulated network, and returns its rows and matched count.
    fn execute<'a>(
        &'a mut self,
        sql: &'a str,
        args: &'a [Arg<'a>],
    ) -> BoxFuture<'a, Result<DriverOutput>> {
        Box::pin(async move {
            let (matched_count, rows) = self.send_statement(sql, args).await?;
            Ok(DriverOutput { matched_count, rows: rows.into_cells() })
        })
    }

    /// Begins a transaction over the simulated network.
    fn begin(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.send_begin())
    }

    /// Commits the open transaction over the simulated network.
    fn commit(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.send_commit())
    }
}

impl Session {
    /// Runs `sql` with `args` over the network. Returns the changed row count and the rows.
    async fn send_statement(&mut self, sql: &str, args: &[Arg<'_>]) -> Result<(u64, Rows)> {
        let value = |arg: &Arg| match *arg {
            Arg::Int(number) => number.into(),
            Arg::Text(text) => Value::Text(text.into()),
            Arg::Bytes(bytes) => Value::Blob(bytes.into()),
        };
        let args = args.iter().map(value).collect();
        let delivery = self.endpoint.begin_delivery().await;
        let generation = self.generation;
        // Most statements are polls that find nothing, so skip the task and the timer for those.
        if let Delivery { request_delay: Some(delay), response: Response::Answered(Duration::ZERO) } =
            delivery
            && sql.starts_with("SELECT")
            && self.endpoint.server.exclusive_lock.try_lock().is_ok()
            && self.transaction.is_none()
            && self.endpoint.server.check_generation(generation).is_ok()
        {
            let (changed_count, rows) = self.endpoint.server.database.execute(sql, args);
            if !rows.0.is_empty() {
                sleep_unless_zero(delay).await;
                self.endpoint.network.wait_until_running().await;
            }
            return Ok((changed_count, rows));
        }
        let sql = sql.to_owned();
        let server = self.endpoint.server.clone();
        let transaction = self.transaction.clone();
        let execute = async move {
            let _guard = match &transaction {
                None => Some(server.exclusive_lock.lock().await),
                Some(transaction) if transaction.exclusive_lock.lock().is_some() => None,
                Some(_) => return Err(create_reset_error()),
            };
            server.check_generation(generation)?;
            Ok(server.database.execute(&sql, args))
        };
        self.endpoint.deliver(delivery, execute).await
    }

    /// Begins a transaction, which the server rolls back after `TRANSACTION_TIMEOUT`.
    async fn send_begin(&mut self) -> Result<()> {
        let server = self.endpoint.server.clone();
        let generation = self.generation;
        let begin = async move {
            let exclusive_lock = Some(server.exclusive_lock.clone().lock_owned().await).into();
            server.check_generation(generation)?;
            server.database.execute("BEGIN", vec![]);
            let transaction = Arc::new(Transaction { server, exclusive_lock });
            let weak_transaction = Arc::downgrade(&transaction);
            tokio::spawn(async move {
                sleep(TRANSACTION_TIMEOUT).await;
                weak_transaction.upgrade().map(|transaction| transaction.end("ROLLBACK"))
            });
            Ok(transaction)
        };
        self.transaction =
            Some(self.endpoint.deliver(self.endpoint.begin_delivery().await, begin).await?);
        Ok(())
    }

    /// Commits the open transaction. Fails if the server has rolled it back.
    async fn send_commit(&mut self) -> Result<()> {
        let transaction = self.transaction.take().expect("`begin` precedes `commit`");
        self.endpoint
            .deliver(self.endpoint.begin_delivery().await, async move { transaction.end("COMMIT") })
            .await
    }
}

impl Transaction {
    /// Runs `sql`, a `COMMIT` or `ROLLBACK`. Fails with a connection reset if it has ended already.
    fn end(&self, sql: &str) -> Result<()> {
        let _guard = self.exclusive_lock.lock().take().ok_or_else(create_reset_error)?;
        self.server.database.execute(sql, vec![]);
        Ok(())
    }
}

impl Drop for Transaction {
    /// Rolls back the transaction if it is still open.
    fn drop(&mut self) {
        let _ = self.end("ROLLBACK");
    }
}

/// Sleeps for `duration`. A zero `duration` does not yield.
async fn sleep_unless_zero(duration: Duration) {
    if !duration.is_zero() {
        sleep(duration).await;
    }
}

/// The error of a reset connection.
fn create_reset_error() -> sqlx::Error {
    io::Error::from(io::ErrorKind::ConnectionReset).into()
}
