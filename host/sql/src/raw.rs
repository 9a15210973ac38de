//! The connection layer that both the store and [`Database`](crate::Database) are built on.
//!
//! It parses a URL into [`ConnectOptions`], and runs statements on a [`RawConnection`] of any
//! dialect. It has no pool, timeouts, session settings or transaction state: each of its two users
//! has its own rules for those. A [`Driver`] replaces the database, as the simulation does.

mod arg;
mod cell;
mod connection;
mod driver;
mod escape;
mod handle;
mod options;
mod placeholders;
mod rows;
mod sqlite;
mod tls;

pub use self::{
    arg::Arg,
    cell::{Cell, read_cells},
    connection::RawConnection,
    driver::{Driver, DriverOutput, DriverSession},
    escape::{format_key, replace_invalid_bytes, unescape_text},
    handle::Handle,
    options::{ConnectOptions, UrlError},
    rows::{DecodableRow, RawRows},
};
pub(crate) use self::{
    placeholders::join_fragments,
    sqlite::require_completion,
    tls::{TLS_REMEDY, is_tls_error, reload_mysql_certificates, reload_postgres_certificates},
};
