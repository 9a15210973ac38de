//! One connection to any of the databases, and the statements that run on it.

use sqlx::{AssertSqlSafe, Executor, MySql, Postgres, Result, SqlSafeStr, SqlStr, Sqlite};

use super::{
    Arg, DriverSession, Handle, RawRows, arg::bind_args, placeholders::number_placeholders, sqlite,
};
use crate::Dialect;

/// A connection with no timeouts and no record of its transaction.
pub enum RawConnection {
    Sqlite(Handle<Sqlite>),
    Postgres(Handle<Postgres>),
    MySql(Handle<MySql>),
    /// A session of a [`Driver`](super::Driver).
    Custom(Box<dyn DriverSession>),
}

impl RawConnection {
    /// The SQL dialect of the database.
    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Sqlite(_) | Self::Custom(_) => Dialect::Sqlite,
            Self::Postgres(_) => Dialect::Postgres,
            Self::MySql(_) => Dialect::MySql,
        }
    }

    /// Runs `sql`, and returns the matched row count. `sql` has exactly one `?` for each of `args`.
    pub async fn execute(&mut self, sql: &str, args: &[Arg<'_>]) -> Result<u64> {
        Ok(match self {
            Self::Sqlite(connection) => {
                sqlite::build_query(sql, args).execute(&mut **connection).await?.rows_affected()
            }
            Self::Postgres(connection) => bind_args!(number_placeholders(sql), args)
                .execute(&mut **connection)
                .await?
                .rows_affected(),
            Self::MySql(connection) => {
                bind_args!(sql, args).execute(&mut **connection).await?.rows_affected()
            }
            Self::Custom(session) => session.execute(sql, args).await?.matched_count,
        })
    }

    /// Inserts `args`, one value per column and row after row, into `columns` of `table`.
    /// `suffix` ends the statement. Returns the affected row count.
    pub async fn insert(
        &mut self,
        table: &str,
        columns: &[&str],
        args: &[Arg<'_>],
        suffix: &str,
    ) -> Result<u64> {
        let insert_clause = format!("INSERT INTO {table} ({})", columns.join(", "));
        let column_count = columns.len();
        let placeholders = vec!["?"; column_count].join(",");
        let Self::Postgres(connection) = self else {
            let rows = vec![placeholders.as_str(); args.len() / column_count].join("),(");
            return self.execute(&format!("{insert_clause} VALUES ({rows}) {suffix}"), args).await;
        };
        // An array for each column makes one small plan serve any number of rows.
        let sql = number_placeholders(&format!(
            "{insert_clause} SELECT * FROM unnest({placeholders}) {suffix}"
        ));
        macro_rules! array {
            ($index:ident, $kind:ident) => {{
                let cells = args[$index..].iter().step_by(column_count);
                cells
                    .map(|arg| if let Arg::$kind(value) = *arg { value.into() } else { None })
                    .collect()
            }};
        }
        let query = (0..column_count).fold(sqlx::query(AssertSqlSafe(sql)), |query, index| {
            match args[index] {
                Arg::Int(_) => query.bind::<Vec<Option<i64>>>(array!(index, Int)),
                Arg::Text(_) => query.bind::<Vec<Option<&str>>>(array!(index, Text)),
                Arg::Bytes(_) => query.bind::<Vec<Option<&[u8]>>>(array!(index, Bytes)),
            }
        });
        Ok(query.execute(&mut **connection).await?.rows_affected())
    }

    /// Runs the query `sql` with `args`, and returns its undecoded rows.
    pub async fn fetch_rows(&mut self, sql: &str, args: &[Arg<'_>]) -> Result<RawRows> {
        Ok(match self {
            Self::Sqlite(connection) => {
                RawRows::Sqlite(sqlite::fetch_all(connection, sql, args).await?)
            }
            Self::Postgres(connection) => RawRows::Postgres(
                bind_args!(number_placeholders(sql), args).fetch_all(&mut **connection).await?,
            ),
            Self::MySql(connection) => {
                RawRows::MySql(bind_args!(sql, args).fetch_all(&mut **connection).await?)
            }
            Self::Custom(session) => RawRows::Custom(session.execute(sql, args).await?.rows),
        })
    }

    /// Sends `script` unprepared, so it may be DDL or several statements. Discards any rows.
    pub async fn execute_script(&mut self, script: SqlStr) -> Result<()> {
        match self {
            Self::Sqlite(connection) => connection.execute(script).await.map(drop),
            Self::Postgres(connection) => connection.execute(script).await.map(drop),
            Self::MySql(connection) => connection.execute(script).await.map(drop),
            Self::Custom(session) => session.execute(script.as_str(), &[]).await.map(drop),
        }
    }

    /// Begins a transaction by running `script`. A custom driver uses its own method instead.
    pub async fn begin(&mut self, script: &'static str) -> Result<()> {
        match self {
            Self::Custom(session) => session.begin().await,
            _ => self.execute_script(script.into_sql_str()).await,
        }
    }

    /// Commits the transaction by running `script`. A custom driver uses its own method instead.
    pub async fn commit(&mut self, script: &'static str) -> Result<()> {
        match self {
            Self::Custom(session) => session.commit().await,
            _ => self.execute_script(script.into_sql_str()).await,
        }
    }

    /// Closes the connection gracefully.
    pub async fn close(self) -> Result<()> {
        match self {
            Self::Sqlite(connection) => connection.close().await,
            Self::Postgres(connection) => connection.close().await,
            Self::MySql(connection) => connection.close().await,
            Self::Custom(_) => Ok(()),
        }
    }

    /// Keeps the connection from returning to a sqlx pool, so that the server ends its session.
    pub(crate) fn close_on_drop(&mut self) {
        match self {
            Self::Sqlite(connection) => connection.close_on_drop(),
            Self::Postgres(connection) => connection.close_on_drop(),
            Self::MySql(connection) => connection.close_on_drop(),
            Self::Custom(_) => {}
        }
    }
}
