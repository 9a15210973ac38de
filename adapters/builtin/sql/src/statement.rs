//! One configured statement: its text, its required row count and the output member it sets.

use std::fmt;

use assent_adapter::sql::Rows;
use assent_adapter::{Error, Json, Result};
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A statement, deserialized from a string or a table.
#[derive(Default, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Statement {
    pub sql: String,
    /// The exact row count that is required.
    rows: Option<u64>,
    min_rows: Option<u64>,
    max_rows: Option<u64>,
    /// The reason to give when the count is wrong.
    refusal: Option<String>,
    /// The member of the output that gets the rows.
    returns: Option<String>,
}

impl Statement {
    /// Checks the row count, and returns the output member named by `returns`, if set. Refuses a
    /// count that is out of bounds, with `label` identifying the statement in the reason.
    pub fn check_rows(
        &self,
        Rows { count, rows }: Rows,
        label: &str,
    ) -> Result<Option<(&str, Json)>> {
        let (min_count, max_count) = self.row_count_bounds();
        if !(min_count..=max_count).contains(&count) {
            let bound = if count < min_count {
                format!("least {min_count}")
            } else {
                format!("most {max_count}")
            };
            let build_default_reason =
                || format!("{label} matched {count} rows, and needs at {bound}");
            return Err(Error::refused(self.refusal.clone().unwrap_or_else(build_default_reason)));
        }
        let rows =
            if max_count == 1 { rows.pointer("/0").unwrap_or_else(|| ().into()) } else { rows };
        Ok(self.returns.as_deref().map(|name| (name, rows)))
    }

    /// The inclusive minimum and maximum row count.
    fn row_count_bounds(&self) -> (u64, u64) {
        (self.rows.or(self.min_rows).unwrap_or(0), self.rows.or(self.max_rows).unwrap_or(u64::MAX))
    }

    /// Describes the first configuration error, if any. `earlier` are the preceding statements.
    fn find_problem(&self, earlier: &[Self]) -> Option<&'static str> {
        let (min_count, max_count) = self.row_count_bounds();
        Some(if self.sql.trim().is_empty() {
            "the statement is empty"
        } else if self.rows.is_some() && self.min_rows.or(self.max_rows).is_some() {
            "give either `rows`, or `min_rows` and `max_rows`"
        } else if min_count > max_count {
            "`min_rows` is above `max_rows`"
        } else if self.refusal.is_some() && (min_count, max_count) == (0, u64::MAX) {
            "`refusal` needs `rows`, `min_rows` or `max_rows`"
        } else if self.returns.is_some()
            && earlier.iter().any(|other| other.returns == self.returns)
        {
            "an earlier statement `returns` the same name"
        } else {
            return None;
        })
    }
}

/// Yields a message for each invalid one of `statements`, prefixed with its index.
pub fn list_problems(statements: &[Statement]) -> impl Iterator<Item = String> {
    statements.iter().enumerate().filter_map(|(index, statement)| {
        statement.find_problem(&statements[..index]).map(|problem| format!("[{index}]: {problem}"))
    })
}

/// A string or a table. An untagged enum would hide which key of a table is wrong.
impl<'de> Deserialize<'de> for Statement {
    /// Accepts either a string of SQL or a table of the statement's fields.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StatementVisitor)
    }
}

struct StatementVisitor;

impl<'de> Visitor<'de> for StatementVisitor {
    type Value = Statement;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a statement, or a table with `sql`")
    }

    /// Creates a statement from `sql`, with defaults for the other fields.
    fn visit_str<E>(self, sql: &str) -> Result<Statement, E> {
        Ok(Statement { sql: sql.to_owned(), ..Statement::default() })
    }

    /// Reads the statement's fields from `table` with the derived deserializer.
    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Statement, A::Error> {
        Statement::deserialize(MapAccessDeserializer::new(table))
    }
}
