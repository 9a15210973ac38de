//! The connection pool of one database, with separate permits for statements and for completions.

use std::{sync::Arc, time::Duration};

use sqlx::{MySqlPool, PgPool, SqlitePool};
use tokio::{sync::Semaphore, time::timeout};

use crate::{
    Connection, Dialect, Error, Fault, Listener, MALFORMED_URL, Settings,
    durability::LastDurabilityError,
    mysql,
    pool_options::{ACQUIRE_TIMEOUT, COMPLETION_CONNECTIONS},
    postgres,
    raw::{self, ConnectOptions, Handle, RawConnection, UrlError},
    session::SessionConfig,
    sqlite,
};

/// The error code for a timeout in the queue for a connection. Nothing reached the database.
pub const POOL_BUSY: &str = "POOL_BUSY";

/// Opens connections on demand, and limits how many each kind of work may hold.
pub(crate) struct Pool {
    /// The database's name in the config, for error messages.
    name: String,
    driver: DriverPool,
    session: Arc<SessionConfig>,
    durability_error: LastDurabilityError,
    /// Limits the connections that run statements to `settings.pool`.
    statement_permits: Arc<Semaphore>,
    /// Limits the connections that commit, roll back or inspect branches.
    completion_permits: Arc<Semaphore>,
}

/// The sqlx pool of each dialect.
enum DriverPool {
    MySql(MySqlPool),
    Postgres(PgPool),
    Sqlite(SqlitePool),
}

impl DriverPool {
    /// Makes new connections read their certificate files again.
    fn reload_certificates(&self) {
        match self {
            Self::MySql(pool) => {
                pool.set_connect_options(raw::reload_mysql_certificates(&pool.connect_options()));
            }
            Self::Postgres(pool) => {
                pool.set_connect_options(raw::reload_postgres_certificates(
                    &pool.connect_options(),
                ));
            }
            Self::Sqlite(_) => {}
        }
    }
}

impl Pool {
    /// Creates the pool of the database `name` at `url`, without connecting. The error never quotes
    /// `url`.
    pub fn new(name: &str, url: &str, settings: &Settings) -> Result<Self, String> {
        let durability_error = LastDurabilityError::default();
        let options = ConnectOptions::parse(url).map_err(|error| match error {
            UrlError::UnknownScheme => {
                "start the URL with mysql://, mariadb://, postgres:// or sqlite:"
            }
            UrlError::Malformed => MALFORMED_URL,
        })?;
        let session = Arc::new(SessionConfig::new(options.dialect(), settings));
        let setup = &session.setup;
        let driver = match options {
            ConnectOptions::MySql(options) => DriverPool::MySql(mysql::create_pool(
                *options,
                settings,
                setup,
                durability_error.clone(),
            )),
            ConnectOptions::Postgres(options) => DriverPool::Postgres(postgres::create_pool(
                *options,
                settings,
                setup,
                durability_error.clone(),
            )),
            ConnectOptions::Sqlite(options) => {
                DriverPool::Sqlite(sqlite::create_pool(*options, settings))
            }
        };
        Ok(Self {
            name: name.into(),
            driver,
            session,
            durability_error,
            statement_permits: Semaphore::new(settings.pool.get().into()).into(),
            completion_permits: Semaphore::new(COMPLETION_CONNECTIONS).into(),
        })
    }

    pub fn dialect(&self) -> Dialect {
        match self.driver {
            DriverPool::MySql(_) => Dialect::MySql,
            DriverPool::Postgres(_) => Dialect::Postgres,
            DriverPool::Sqlite(_) => Dialect::Sqlite,
        }
    }

    /// Acquires a connection for statements. Fails with `POOL_BUSY` if none is free within
    /// `permit_timeout`.
    pub async fn acquire(&self, permit_timeout: Duration) -> Result<Connection, Error> {
        self.acquire_from(&self.statement_permits, permit_timeout).await
    }

    /// Acquires a reserved connection, for statements that never wait for a branch's locks.
    pub async fn acquire_reserved(&self) -> Result<Connection, Error> {
        self.acquire_from(&self.completion_permits, ACQUIRE_TIMEOUT).await
    }

    /// Waits up to `permit_timeout` for one of `permits`, and then acquires a connection.
    async fn acquire_from(
        &self,
        permits: &Arc<Semaphore>,
        permit_timeout: Duration,
    ) -> Result<Connection, Error> {
        let Ok(Ok(permit)) = timeout(permit_timeout, permits.clone().acquire_owned()).await else {
            let message = format!(
                "every connection to {0} is in use after {permit_timeout:?}; check that the database is \
                 up, or increase `databases.{0}.pool`",
                self.name
            );
            return Err(Error::new(Fault::Unavailable, POOL_BUSY, message));
        };
        let acquired = match &self.driver {
            DriverPool::MySql(pool) => {
                pool.acquire().await.map(Handle::Pooled).map(RawConnection::MySql)
            }
            DriverPool::Postgres(pool) => {
                pool.acquire().await.map(Handle::Pooled).map(RawConnection::Postgres)
            }
            DriverPool::Sqlite(pool) => {
                pool.acquire().await.map(Handle::Pooled).map(RawConnection::Sqlite)
            }
        };
        if acquired.is_err() {
            self.driver.reload_certificates();
        }
        // A wrong password or database name is no reason to refuse the step, so it is retried.
        let raw_connection = acquired.map_err(|driver_error| {
            let is_tls_error = raw::is_tls_error(&driver_error);
            let error =
                self.durability_error.convert_error(driver_error).with_fault(Fault::Unavailable);
            if is_tls_error { error.with_remedy(raw::TLS_REMEDY) } else { error }
        })?;
        Ok(Connection::new(raw_connection, permit, self.session.clone()))
    }

    /// Subscribes to a `NOTIFY` channel. `None` unless this is PostgreSQL.
    pub async fn listen(&self, channel: &str) -> Result<Option<Listener>, Error> {
        let DriverPool::Postgres(pool) = &self.driver else { return Ok(None) };
        Listener::open(pool, channel).await.map(Some)
    }
}
