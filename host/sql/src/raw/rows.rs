//! The rows of a query as its driver returned them, and their decoding into tuples and structs.

use serde::de::DeserializeOwned;
use sqlx::{FromRow, Result, mysql::MySqlRow, postgres::PgRow, sqlite::SqliteRow};

use super::cell::{Cell, decode_cells, read_cells};

/// The undecoded result of a query.
pub enum RawRows {
    Sqlite(Vec<SqliteRow>),
    Postgres(Vec<PgRow>),
    MySql(Vec<MySqlRow>),
    Custom(Vec<Vec<Cell>>),
}

/// A type that a row of any supported database can be decoded into.
pub trait DecodableRow:
    for<'r> FromRow<'r, SqliteRow>
    + for<'r> FromRow<'r, PgRow>
    + for<'r> FromRow<'r, MySqlRow>
    + DeserializeOwned
{
}

impl<T> DecodableRow for T where
    T: for<'r> FromRow<'r, SqliteRow>
        + for<'r> FromRow<'r, PgRow>
        + for<'r> FromRow<'r, MySqlRow>
        + DeserializeOwned
{
}

impl RawRows {
    /// Decodes every row as a `T`.
    pub fn decode<T: DecodableRow>(&self) -> Result<Vec<T>> {
        match self {
            Self::Sqlite(rows) => {
                // sqlx rejects text that is not UTF-8, which `read_cells` escapes.
                let decode_row = |row| T::from_row(row).or_else(|_| decode_cells(read_cells(row)?));
                rows.iter().map(decode_row).collect()
            }
            Self::Postgres(rows) => rows.iter().map(T::from_row).collect(),
            Self::MySql(rows) => rows.iter().map(T::from_row).collect(),
            Self::Custom(rows) => {
                rows.iter().map(|row| decode_cells(row.iter().cloned())).collect()
            }
        }
    }
}
