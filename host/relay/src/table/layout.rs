//! Reads a job table's definition from the database's catalog, and validates it.

use std::collections::HashMap;

use assent_config::TableName;
use assent_sql::{Connection, Dialect, Error, Fault, Value};

/// The code of an error whose `detail` describes the table and quotes no row.
pub(crate) const INVALID_TABLE: &str = "INVALID_JOB_TABLE";
/// Has a random default, which distinguishes a new row from a restored one with the same id.
pub(crate) const NONCE_COLUMN: &str = "assent_nonce";
const REQUIRED_COLUMNS: [&str; 10] = [
    "id",
    "type",
    "data",
    "context",
    "error_message",
    "retry_times",
    "update_time",
    "status",
    "ordering_key",
    "transaction_id",
];
/// The longest values that the relay writes and cannot truncate.
const MIN_WIDTHS: [(&str, usize); 2] = [("status", 7), ("transaction_id", 74)];

/// The columns and indexes of a job table, and its defects.
pub(crate) struct Layout {
    dialect: Dialect,
    columns: HashMap<String, Column>,
    /// Empty except on MySQL.
    index_hints: HashMap<Index, String>,
    /// Defects that may delay or lose rows, and do not stop the relay.
    pub warnings: Vec<String>,
    /// A defect that makes new claims unsafe. Rows that are already claimed still finish.
    pub claim_error: Option<Error>,
}

struct Column {
    /// In lower case, as the catalog prints it: `varchar(255)`, `bigint unsigned`.
    data_type: String,
    default: String,
}

/// An index that the relay's statements rely on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Index {
    Id,
    Status,
    OrderingKey,
}

impl Layout {
    /// Reads and validates the definition of `table`. Fails with [`INVALID_TABLE`] if the relay's
    /// statements cannot work on it.
    pub async fn read(connection: &mut Connection, table: &TableName) -> Result<Self, Error> {
        let mut layout = Self {
            dialect: connection.dialect(),
            columns: read_columns(connection, table).await?,
            index_hints: HashMap::new(),
            warnings: Vec::new(),
            claim_error: None,
        };
        layout.validate_columns(table).map_err(create_error)?;
        match layout.dialect {
            Dialect::MySql => layout.inspect_mysql(connection, table).await?,
            Dialect::Postgres => layout.inspect_postgres(connection, table).await?,
            Dialect::Sqlite => {}
        }
        Ok(layout)
    }

    /// Fails if `table` or a required column is missing, or `id` is not an integer. Lesser defects
    /// go to `warnings` and `claim_error`.
    fn validate_columns(&mut self, table: &TableName) -> Result<(), String> {
        if self.columns.is_empty() {
            return Err(format!(
                "table {table} does not exist, or the database user has no privileges on it; \
                 create it with `assent jobs schema`"
            ));
        }
        let missing: Vec<_> =
            REQUIRED_COLUMNS.into_iter().filter(|name| !self.has_column(name)).collect();
        if !missing.is_empty() {
            return Err(format!(
                "table {table} lacks the columns {}; see `assent jobs schema --alter`",
                missing.join(", ")
            ));
        }
        if !self.is_integer("id") {
            return Err(format!(
                "column {table}.id has type {}, but rows are ordered by an integer id; rename \
                 that column and add the `id` that `assent jobs schema` prints",
                self.get_type("id")
            ));
        }
        for (name, min_width) in MIN_WIDTHS {
            if self.get_width(name).is_some_and(|width| width < min_width) {
                self.claim_error = Some(create_error(format!(
                    "column {table}.{name} has type {}, but must hold {min_width} characters; \
                     give it the type that `assent jobs schema` prints",
                    self.get_type(name)
                )));
            }
        }
        // `--alter` sets this default first, and replaces it in a later statement.
        if self.columns["status"].default.contains("skipped") {
            self.warnings.push(format!(
                "column {table}.status defaults to 'skipped', so new rows never run; run \
                 ALTER TABLE {table} ALTER COLUMN status SET DEFAULT 'pending'"
            ));
        }
        Ok(())
    }

    /// Collects the index hints of `table`, and records missing indexes or an unsafe engine.
    async fn inspect_mysql(
        &mut self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<(), Error> {
        let filter = format!("table_schema = DATABASE() AND table_name = '{table}'");
        let sql = format!(
            "SELECT CAST(index_name AS CHAR), CAST(GROUP_CONCAT(column_name ORDER BY seq_in_index) AS CHAR)
             FROM information_schema.statistics WHERE {filter}
             GROUP BY index_name ORDER BY index_name <> 'PRIMARY', COUNT(*), index_name"
        );
        let indexes = query_text(connection, &sql).await?;
        for (index, columns) in [
            (Index::Id, "id"),
            (Index::Status, "status,id"),
            (Index::OrderingKey, "ordering_key,status,id"),
        ] {
            let has_prefix = |row: &&Vec<String>| {
                format!("{},", row[1].to_lowercase()).starts_with(&format!("{columns},"))
            };
            match indexes.iter().find(has_prefix) {
                Some(row) => {
                    let hint = format!("FORCE INDEX (`{}`)", row[0].replace('`', "``"));
                    self.index_hints.insert(index, hint);
                }
                None => self.warnings.push(format!(
                    "table {table} has no index on ({columns}), so the relay reads and locks \
                     unrelated rows; create the index that `assent jobs schema` prints"
                )),
            }
        }
        let sql = format!(
            "SELECT CAST(t.engine AS CHAR) FROM information_schema.tables t
             JOIN information_schema.engines e ON e.engine = t.engine
             WHERE {filter} AND e.transactions = 'NO'"
        );
        if let Some(row) = query_text(connection, &sql).await?.first() {
            self.claim_error = Some(create_error(format!(
                "table {table} uses the {} engine, which keeps the rows of a rolled-back \
                 transaction; run ALTER TABLE {table} ENGINE = InnoDB",
                row[0]
            )));
        }
        Ok(())
    }

    /// Adds a warning if `table` is unlogged, or row-level security may hide its rows.
    async fn inspect_postgres(
        &mut self,
        connection: &mut Connection,
        table: &TableName,
    ) -> Result<(), Error> {
        // Role 0 is PUBLIC. A restrictive policy hides rows whatever the permissive ones allow.
        let read_policy = "SELECT 1 FROM pg_policy WHERE polrelid = c.oid AND polcmd IN ('*', 'r')
             AND EXISTS (SELECT 1 FROM unnest(polroles) r WHERE r = 0 OR pg_has_role(r, 'USAGE'))";
        let sql = format!(
            "SELECT CAST(relpersistence = 'u' AS TEXT), CAST(row_security_active(c.oid) AND (
               NOT EXISTS ({read_policy} AND polpermissive AND pg_get_expr(polqual, polrelid) = 'true')
               OR EXISTS ({read_policy} AND NOT polpermissive)) AS TEXT)
             FROM pg_class c WHERE c.oid = to_regclass('{table}')"
        );
        for row in query_text(connection, &sql).await? {
            if row[0] == "true" {
                self.warnings.push(format!(
                    "table {table} is unlogged, so a crash deletes its pending rows; run \
                     ALTER TABLE {table} SET LOGGED"
                ));
            }
            if row[1] == "true" {
                self.warnings.push(format!(
                    "row-level security may hide rows of {table} from the relay; give its \
                     database user BYPASSRLS, or a policy with USING (true)"
                ));
            }
        }
        Ok(())
    }

    /// Whether the table has the column `name`, given in lower case.
    pub fn has_column(&self, name: &str) -> bool {
        self.columns.contains_key(name)
    }

    /// Returns the type of column `name`, or the empty string if there is no such column.
    fn get_type(&self, name: &str) -> &str {
        self.columns.get(name).map_or("", |column| &column.data_type)
    }

    /// Returns the length of character column `name`, or `None` if the database enforces none.
    pub fn get_width(&self, name: &str) -> Option<usize> {
        let (base_type, length) = self.get_type(name).split_once('(')?;
        let is_enforced = self.dialect != Dialect::Sqlite && base_type.contains("char");
        length.split(')').next()?.parse().ok().filter(|_| is_enforced)
    }

    fn is_integer(&self, name: &str) -> bool {
        let data_type = self.get_type(name);
        match data_type.split(['(', ' ']).next().unwrap_or_default() {
            "tinyint" | "smallint" | "mediumint" | "int" | "integer" | "bigint" => true,
            "numeric" | "decimal" => !data_type.contains(',') || data_type.contains(",0)"),
            // SQLite's rule for integer affinity. A column without a type stores what it is given.
            other => self.dialect == Dialect::Sqlite && (other.is_empty() || other.contains("int")),
        }
    }

    fn is_binary(&self, name: &str) -> bool {
        let data_type = self.get_type(name);
        self.dialect != Dialect::Sqlite
            && ["blob", "binary", "bytea"].iter().any(|word| data_type.contains(word))
    }

    /// Returns the `FORCE INDEX` clause for `index`, which is empty except on MySQL. Without it,
    /// MySQL scans finished rows in id order, expecting to stop early.
    pub fn get_index_hint(&self, index: Index) -> &str {
        self.index_hints.get(&index).map_or("", String::as_str)
    }

    /// Casts the text `expression` to the type of `ordering_key`, where PostgreSQL needs that.
    pub fn cast_to_key_type(&self, expression: &str) -> String {
        match (self.dialect, self.get_type("ordering_key")) {
            (Dialect::Postgres, "uuid") => format!("CAST({expression} AS uuid)"),
            (Dialect::Postgres, _) if self.is_integer("ordering_key") => {
                format!("CAST({expression} AS bigint)")
            }
            _ => expression.into(),
        }
    }

    /// Returns the SQL for [`Self::decode_text`] that reads column `name` of alias `j`, whatever
    /// its type, up to `max_length` characters. It is `NULL` if the table has no such column.
    pub fn select_text(&self, name: &str, max_length: Option<usize>) -> String {
        let truncate = |expression: String| match max_length {
            Some(length) => format!("SUBSTR({expression}, 1, {length})"),
            None => expression,
        };
        let column = format!("j.{name}");
        match (self.dialect, self.is_binary(name)) {
            _ if !self.has_column(name) => "NULL".into(),
            (Dialect::MySql, true) => format!("HEX({})", truncate(column)),
            (Dialect::MySql, false) => format!("CAST({} AS CHAR)", truncate(column)),
            (_, true) => format!("encode({}, 'hex')", truncate(column)),
            (_, false) => truncate(format!("CAST({column} AS TEXT)")),
        }
    }

    /// Decodes the `value` that [`Self::select_text`] read from column `name`. Returns `None` for
    /// `NULL` and the empty string. Bytes that are not UTF-8 become text that is neither empty nor
    /// JSON, so that such a payload makes its row invalid.
    pub fn decode_text(&self, name: &str, value: &Value) -> Option<String> {
        let text = value.as_text().unwrap_or("\u{fffd}");
        if *value == Value::Null || text.is_empty() {
            return None;
        }
        if !self.is_binary(name) {
            return Some(text.into());
        }
        let decoded = hex::decode(text).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        Some(decoded.unwrap_or_else(|| format!("\\x{text}")))
    }
}

/// Queries whether `table` has [`NONCE_COLUMN`] now, bypassing any cached [`Layout`].
pub(crate) async fn has_nonce_column(
    connection: &mut Connection,
    table: &TableName,
) -> Result<bool, Error> {
    Ok(read_columns(connection, table).await?.contains_key(NONCE_COLUMN))
}

/// Returns the columns of `table` by lower-case name. The map is empty if `table` is not found.
async fn read_columns(
    connection: &mut Connection,
    table: &TableName,
) -> Result<HashMap<String, Column>, Error> {
    let sql = match connection.dialect() {
        Dialect::MySql => format!(
            "SELECT CAST(column_name AS CHAR), CAST(column_type AS CHAR), CAST(column_default AS CHAR)
             FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = '{table}'"
        ),
        Dialect::Postgres => format!(
            "SELECT CAST(attname AS TEXT), CASE WHEN typtype = 'd' THEN format_type(typbasetype, typtypmod)
               ELSE format_type(atttypid, atttypmod) END, pg_get_expr(adbin, adrelid)
             FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
               LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
             WHERE attrelid = to_regclass('{table}') AND attnum > 0 AND NOT attisdropped"
        ),
        Dialect::Sqlite => format!("SELECT name, type, dflt_value FROM pragma_table_xinfo('{table}')"),
    };
    let parse_column = |row: Vec<String>| {
        let column = Column { data_type: row[1].to_lowercase(), default: row[2].clone() };
        (row[0].to_lowercase(), column)
    };
    Ok(query_text(connection, &sql).await?.into_iter().map(parse_column).collect())
}

/// Runs `sql` and returns every value as text. `NULL` becomes the empty string.
async fn query_text(connection: &mut Connection, sql: &str) -> Result<Vec<Vec<String>>, Error> {
    let convert_row = |row: Vec<Value>| {
        row.iter().map(|value| value.as_text().unwrap_or_default().to_owned()).collect()
    };
    Ok(connection.run(sql, &[]).await?.rows.into_iter().map(convert_row).collect())
}

/// Returns an [`INVALID_TABLE`] error with `detail`.
fn create_error(detail: String) -> Error {
    Error::new(Fault::Rejected, INVALID_TABLE, detail)
}
