//! The location of the store, as given by `--store`.

use std::{fmt, path::PathBuf, str::FromStr, sync::Arc};

use assent_sql::{
    Dialect, MALFORMED_URL,
    raw::{ConnectOptions, Driver, UrlError},
};
use sqlx::{mysql::MySqlConnectOptions, postgres::PgConnectOptions};

/// A SQLite path or a server's connection options. `Display` omits the credentials.
#[derive(Clone)]
pub enum Address {
    Sqlite(PathBuf),
    Postgres(Box<PgConnectOptions>),
    MySql(Box<MySqlConnectOptions>),
    /// A database that code supplies, such as the simulation's. No URL parses to it.
    Custom(Arc<dyn Driver>),
}

impl Address {
    /// The SQL dialect of the database.
    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Sqlite(_) | Self::Custom(_) => Dialect::Sqlite,
            Self::Postgres(_) => Dialect::Postgres,
            Self::MySql(_) => Dialect::MySql,
        }
    }

    /// Whether other nodes may be using the same database.
    pub fn is_shared(&self) -> bool {
        !matches!(self, Self::Sqlite(_))
    }
}

impl FromStr for Address {
    /// The message never quotes the URL, which may hold a password.
    type Err = &'static str;

    /// Parses a PostgreSQL, MySQL, MariaDB or SQLite `url`.
    /// A MySQL or MariaDB URL must name a database, and its sessions use UTC.
    fn from_str(url: &str) -> Result<Self, Self::Err> {
        if let Some(path) = url.strip_prefix("sqlite:") {
            return parse_sqlite_path(path).map(Self::Sqlite);
        }
        match ConnectOptions::parse(url) {
            Ok(ConnectOptions::Postgres(options)) => Ok(Self::Postgres(options)),
            Ok(ConnectOptions::MySql(options)) => {
                options.get_database().ok_or("name a database after the host: …/assent")?;
                // With daylight saving time, one hour of `NOW()` values is ambiguous each year.
                Ok(Self::MySql(options.timezone(Some("+00:00".into())).into()))
            }
            Err(UrlError::Malformed) => Err(MALFORMED_URL),
            _ => Err("start the store's URL with postgres://, mysql://, mariadb:// or sqlite:"),
        }
    }
}

/// Parses the part of a URL after `sqlite:`. Rejects options and in-memory databases.
fn parse_sqlite_path(path: &str) -> Result<PathBuf, &'static str> {
    let path = path.strip_prefix("//").unwrap_or(path);
    let has_options = path.contains('?') || path.contains(":memory:") || path.starts_with("file:");
    if path.is_empty() || has_options {
        return Err("give the path of a file, with no options; the store is always durable");
    }
    Ok(path.into())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, host, port, name) = match self {
            Self::Sqlite(path) => return path.display().fmt(f),
            Self::Postgres(options) => {
                ("postgres", options.get_host(), options.get_port(), options.get_database())
            }
            Self::MySql(options) => {
                ("mysql", options.get_host(), options.get_port(), options.get_database())
            }
            Self::Custom(driver) => return driver.fmt(f),
        };
        write!(f, "{scheme}://{host}:{port}/{}", name.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use sqlx::{mysql::MySqlSslMode, postgres::PgSslMode};

    use super::*;

    #[test]
    fn remote_host_verifies_tls_unless_url_overrides() {
        let is_tls_verified = |url: &str| match url.parse().unwrap() {
            Address::Postgres(options) => matches!(options.get_ssl_mode(), PgSslMode::VerifyFull),
            Address::MySql(options) => {
                matches!(options.get_ssl_mode(), MySqlSslMode::VerifyIdentity)
            }
            _ => false,
        };
        assert!(
            is_tls_verified("postgres://u:p@db.example/a")
                && is_tls_verified("mysql://u:p@10.0.0.1/a")
        );
        assert!(
            !is_tls_verified("postgres://127.0.0.1/a") && !is_tls_verified("mariadb://[::1]/a")
        );
        assert!(!is_tls_verified("postgres://db.example/a?sslmode=disable"));
    }
}
