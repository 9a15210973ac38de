//! Where a database is and how to connect to it, parsed from a URL of any dialect.

use futures_util::future::BoxFuture;
use sqlx::{
    ConnectOptions as _, mysql::MySqlConnectOptions, postgres::PgConnectOptions,
    sqlite::SqliteConnectOptions,
};

use super::{Handle, RawConnection, tls};
use crate::Dialect;

/// The options for connecting to a database. No statement is logged, as it may hold a payload.
pub enum ConnectOptions {
    Sqlite(Box<SqliteConnectOptions>),
    Postgres(Box<PgConnectOptions>),
    MySql(Box<MySqlConnectOptions>),
}

/// Why a URL was rejected. It holds nothing of the URL, which may contain a password.
#[derive(Debug)]
pub enum UrlError {
    /// The scheme selects none of the dialects.
    UnknownScheme,
    /// The dialect's driver cannot parse the URL.
    Malformed,
}

impl ConnectOptions {
    /// Parses `url`. A remote server needs verified TLS, unless `url` sets another mode.
    pub fn parse(url: &str) -> Result<Self, UrlError> {
        let options = match url.split_once(':').map(|(scheme, _)| scheme) {
            Some("sqlite") => url.parse().map(Self::from_sqlite),
            Some("postgres" | "postgresql") => {
                tls::parse_postgres_url(url).map(|options| Self::Postgres(options.into()))
            }
            Some("mysql" | "mariadb") => {
                tls::parse_mysql_url(url).map(|options| Self::MySql(options.into()))
            }
            _ => return Err(UrlError::UnknownScheme),
        };
        options.map_err(|_| UrlError::Malformed)
    }

    /// Adds the settings that every SQLite connection needs to `options`.
    pub fn from_sqlite(options: SqliteConnectOptions) -> Self {
        // A plain fsync on macOS stops short of the disk.
        Self::Sqlite(options.pragma("fullfsync", "ON").disable_statement_logging().into())
    }

    /// The SQL dialect of the database.
    pub(crate) fn dialect(&self) -> Dialect {
        match self {
            Self::Sqlite(_) => Dialect::Sqlite,
            Self::Postgres(_) => Dialect::Postgres,
            Self::MySql(_) => Dialect::MySql,
        }
    }

    /// Opens a connection that caches up to `cache_capacity` prepared statements. Certificate files
    /// are read again.
    // Boxed, so that the drivers' handshakes are generated only in this crate.
    pub fn connect(self, cache_capacity: usize) -> BoxFuture<'static, sqlx::Result<RawConnection>> {
        Box::pin(async move {
            Ok(match self {
                Self::Sqlite(options) => {
                    let options = options.statement_cache_capacity(cache_capacity);
                    RawConnection::Sqlite(Handle::Owned(options.connect().await?))
                }
                Self::Postgres(options) => {
                    let options = tls::reload_postgres_certificates(&options)
                        .statement_cache_capacity(cache_capacity);
                    RawConnection::Postgres(Handle::Owned(options.connect().await?))
                }
                Self::MySql(options) => {
                    let options = tls::reload_mysql_certificates(&options)
                        .statement_cache_capacity(cache_capacity);
                    RawConnection::MySql(Handle::Owned(options.connect().await?))
                }
            })
        })
    }
}
