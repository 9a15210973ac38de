//! Parses server URLs, and requires verified TLS unless the server is local or the URL sets a mode.
//!
//! The drivers' own default accepts any certificate, or a connection without TLS.

use assent_common::safe_url::is_loopback;
use sqlx::{
    ConnectOptions,
    mysql::{MySqlConnectOptions, MySqlSslMode},
    postgres::{PgConnectOptions, PgSslMode},
};
use url::Url;

/// The advice that is appended to a TLS error.
pub(crate) const TLS_REMEDY: &str = "enable TLS on the server and give its CA in the URL as \
    `ssl-ca=PATH`, or choose a weaker `sslmode` in the URL";

/// Whether `error` is a TLS failure. The drivers report a rejected certificate as an I/O error.
pub(crate) fn is_tls_error(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Io(error) => error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()),
        other => matches!(other, sqlx::Error::Tls(_)),
    }
}

/// Parses `url`, requiring `verify-full` unless the server is local or `url` sets a mode.
pub(super) fn parse_postgres_url(url: &str) -> sqlx::Result<PgConnectOptions> {
    let mut options: PgConnectOptions = url.parse()?;
    // `hostaddr` overrides the address that the host name resolves to.
    let address = get_query_value(url, "hostaddr");
    let host = address.as_deref().unwrap_or(options.get_host());
    if options.get_socket().is_none() && requires_verification(url, host) {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    Ok(options.disable_statement_logging())
}

/// Parses `url`, requiring `VERIFY_IDENTITY` unless the server is local or `url` sets a mode.
pub(super) fn parse_mysql_url(url: &str) -> sqlx::Result<MySqlConnectOptions> {
    let mut options: MySqlConnectOptions = url.parse()?;
    if options.get_socket().is_none() && requires_verification(url, options.get_host()) {
        options = options.ssl_mode(MySqlSslMode::VerifyIdentity);
    }
    Ok(options.disable_statement_logging())
}

/// Returns a copy of `options` that reads the certificate files again. The driver caches them until
/// some TLS option is set.
pub(crate) fn reload_postgres_certificates(options: &PgConnectOptions) -> PgConnectOptions {
    options.clone().ssl_mode(options.get_ssl_mode())
}

/// Returns a copy of `options` that reads the certificate files again. The driver caches them until
/// some TLS option is set.
pub(crate) fn reload_mysql_certificates(options: &MySqlConnectOptions) -> MySqlConnectOptions {
    options.clone().ssl_mode(options.get_ssl_mode())
}

/// Whether `host` is remote and `url` sets no TLS mode.
fn requires_verification(url: &str, host: &str) -> bool {
    let sets_mode = ["sslmode", "ssl-mode"].iter().any(|key| get_query_value(url, key).is_some());
    !(sets_mode || host.starts_with('/') || is_loopback(host))
}

/// Returns the last value of the query parameter `key` in `url`, if it has one.
fn get_query_value(url: &str, key: &str) -> Option<String> {
    let url = Url::parse(url).ok()?;
    url.query_pairs().filter(|(name, _)| name == key).last().map(|(_, value)| value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_query_parameter_or_a_local_address_disables_verification() {
        let is_verified =
            |url| matches!(parse_postgres_url(url).unwrap().get_ssl_mode(), PgSslMode::VerifyFull);
        assert!(is_verified("postgres://user:sslmode=@db.example/app"));
        assert!(is_verified("postgres://localhost/app?hostaddr=192.0.2.1"));
        assert!(!is_verified("postgres://db.example/app?sslmode=require"));
        assert!(!is_verified("postgres://db.example/app?host=/run/postgresql"));
    }
}
