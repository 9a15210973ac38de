//! The supported SQL dialects.

/// The SQL dialect of a database, which its URL's scheme selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Also MariaDB.
    MySql,
    Postgres,
    Sqlite,
}
