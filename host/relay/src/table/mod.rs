//! Every statement that the relay runs on the rows of a job table.
//!
//! Reads wait for no lock, and writes go by primary key, so the relay never waits
//! for an application's uncommitted insert.
//!
//! `layout` reads the table's definition, `reads` and `writes` hold the statements on its
//! rows, and `schema` generates its DDL.

mod layout;
mod parameters;
mod reads;
mod rows;
mod schema;
mod writes;

use std::sync::Arc;

use assent_config::TableName;
use assent_sql::{Connection, Dialect, Error};

use self::layout::{Index, NONCE_COLUMN};
pub use self::schema::{format_schema, format_schema_upgrade};
pub(crate) use self::{
    layout::{INVALID_TABLE, Layout},
    parameters::PAGE_SIZE,
    rows::{JobRow, PendingRow, Precondition, Readiness, StartedRow},
};

/// A connection to one job table.
pub(crate) struct Table<'a> {
    name: &'a TableName,
    layout: Arc<Layout>,
    connection: Connection,
    is_batching: bool,
}

/// Returns the current time as `update_time` stores it: milliseconds since the Unix epoch.
pub(crate) fn get_current_time() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

impl<'a> Table<'a> {
    /// Wraps `connection` for statements on the table `name`, which has `layout`.
    pub fn new(name: &'a TableName, layout: Arc<Layout>, connection: Connection) -> Self {
        Self { name, layout, connection, is_batching: false }
    }

    /// On SQLite, groups all writes until [`Self::end_batch`] into one commit. SQLite writes whole
    /// pages, and a key's finishing row often shares a page with its next row.
    pub async fn begin_batch(&mut self) -> Result<(), Error> {
        self.is_batching = self.connection.dialect() == Dialect::Sqlite;
        if self.is_batching { self.connection.begin().await } else { Ok(()) }
    }

    /// Commits the open batch, if any. Afterwards, all earlier writes are committed.
    pub async fn end_batch(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.is_batching) { self.connection.commit().await } else { Ok(()) }
    }

    /// Whether the nonce column has been added since the layout was read.
    pub async fn has_new_nonce_column(&mut self) -> Result<bool, Error> {
        Ok(!self.layout.has_column(NONCE_COLUMN)
            && layout::has_nonce_column(&mut self.connection, self.name).await?)
    }

    /// Returns the table name with a hint for the id index. Through the status index, InnoDB would
    /// lock the gaps that the application inserts into.
    fn format_name_with_id_hint(&self) -> String {
        format!("{} {}", self.name, self.layout.get_index_hint(Index::Id))
    }
}
