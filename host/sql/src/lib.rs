//! The operator's own databases, by name: MySQL or MariaDB, PostgreSQL and SQLite behind one API.
//!
//! Connections are lazy, so a database that is down affects only its own users. A [`Connection`]
//! returns to its pool only when idle: one that is dropped during a statement or a transaction is
//! closed, and the server rolls it back. Start at [`Database::acquire`]. `step` builds
//! exactly-once steps on that, from `marker` rows and `xa` branches. [`raw`] is the connection
//! layer below it, which the store uses too.

mod branch;
mod branch_marker;
mod collect;
mod connection;
mod coverage;
mod database;
mod dialect;
pub mod durability;
mod error;
mod marker;
mod marker_codec;
mod mysql;
mod pool;
mod pool_options;
mod postgres;
mod prune;
pub mod raw;
mod resolve;
mod session;
mod settings;
mod sqlite;
mod statement;
mod step;
mod step_error;
mod step_transaction;
mod storage_engines;
#[cfg(test)]
mod tests;
mod value;
mod xa;

pub use self::{
    branch::Branch,
    collect::ResultLimit,
    connection::Connection,
    database::{Database, Databases},
    dialect::Dialect,
    error::{Error, Fault, MALFORMED_URL, classify_error},
    marker::{MARKER_TABLE, StepId},
    marker_codec::{MARKER_FORMAT, MarkerCodec},
    pool::POOL_BUSY,
    postgres::Listener,
    prune::MarkerScan,
    settings::Settings,
    statement::Statement,
    step::{Attempt, BeginOutcome},
    step_transaction::StepTransaction,
    value::{Rows, Value},
};
