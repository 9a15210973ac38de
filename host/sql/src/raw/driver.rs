//! The interface of a custom database driver. No URL selects one: only code can supply it.

use std::fmt;

use futures_util::future::BoxFuture;
use sqlx::Result;

use super::{Arg, Cell};

/// A database server that speaks SQLite's dialect and already has its schema. `Display` names it in
/// error messages.
pub trait Driver: fmt::Display + Send + Sync {
    /// Opens a session. A server that is unreachable fails the session's statements instead.
    fn open_session(&self) -> Box<dyn DriverSession>;

    /// A query for one text value that changes when the server is replaced or restored.
    fn identity_query(&self) -> &'static str;
}

/// One connection of a [`Driver`]. Dropping it rolls back its open transaction.
pub trait DriverSession: Send + Sync {
    /// Runs `sql`, which has one `?` for each of `args`.
    fn execute<'a>(
        &'a mut self,
        sql: &'a str,
        args: &'a [Arg<'a>],
    ) -> BoxFuture<'a, Result<DriverOutput>>;

    /// Begins a transaction.
    fn begin(&mut self) -> BoxFuture<'_, Result<()>>;

    /// Commits the open transaction.
    fn commit(&mut self) -> BoxFuture<'_, Result<()>>;
}

/// The result of [`DriverSession::execute`].
pub struct DriverOutput {
    /// How many rows an `INSERT`, `UPDATE` or `DELETE` matched.
    pub matched_count: u64,
    /// The rows that the statement returned.
    pub rows: Vec<Vec<Cell>>,
}
