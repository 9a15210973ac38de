//! Refuses writes to tables that cannot roll back, such as MyISAM's.
//!
//! Such a write would persist after its step is refused, and be repeated when the step is retried.

use std::sync::Arc;

use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::{Dialect, Error, Fault, Statement, durability::SERVER_CHECK_TTL, pool::Pool};

const MAX_CACHED_TABLES: usize = 1024;
const WRITE_VERBS: [&str; 4] = ["INSERT", "REPLACE", "UPDATE", "DELETE"];
/// Each ends the part of a statement that names the tables to write.
const TERMINATORS: [&str; 7] = ["(", "SET", "VALUES", "SELECT", "TABLE", "WHERE", "ON"];

/// A schema, if one is given, and a table.
type TableName = (Option<String>, String);

/// Looks up the storage engines of the tables that a MySQL database's steps write.
pub(crate) struct StorageEngineCheck {
    pool: Arc<Pool>,
    /// When each name was last found to be a transactional table, or no table.
    checked_at: Cache<TableName, Instant>,
}

impl StorageEngineCheck {
    /// Creates a check that queries through `pool`, with an empty cache.
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, checked_at: Cache::new(MAX_CACHED_TABLES) }
    }

    /// On MySQL, fails if `statement` writes to a non-transactional table. Uses another connection,
    /// because a read would start the step's snapshot early.
    pub async fn check_statement(&self, statement: &Statement<'_>) -> Result<(), Error> {
        if self.pool.dialect() != Dialect::MySql {
            return Ok(());
        }
        let select = "SELECT t.engine FROM information_schema.tables t
            JOIN information_schema.engines e ON e.engine = t.engine
            WHERE t.table_schema = COALESCE(?, DATABASE()) AND t.table_name = ?
              AND e.transactions <> 'YES'";
        let cache = &self.checked_at;
        for name in list_target_names(statement) {
            if cache.get(&name).is_some_and(|checked_at| checked_at.elapsed() < SERVER_CHECK_TTL) {
                continue;
            }
            let values = [name.0.clone().into(), name.1.as_str().into()];
            let result = self.pool.acquire_reserved().await?.run(select, &values).await;
            let rows = result.map_err(|error| error.with_fault(Fault::Unavailable))?.rows;
            if let Some(engine) = rows.first().and_then(|row| row[0].as_text()) {
                let detail = format!(
                    "table {0} uses the engine {engine}, which cannot roll back; \
                     run `ALTER TABLE {0} ENGINE = InnoDB`",
                    name.1
                );
                return Err(Error::new(Fault::Rejected, "NOT_TRANSACTIONAL", detail));
            }
            cache.insert(name, Instant::now());
        }
        Ok(())
    }
}

/// Every name that may be a table which `statement` writes. Aliases and modifiers are included.
fn list_target_names(statement: &Statement) -> Vec<TableName> {
    let is_any_of =
        |token: &str, words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(token));
    if !is_any_of(statement.verb, &WRITE_VERBS) {
        return Vec::new();
    }
    let mut tokens = statement.list_tokens(Dialect::MySql);
    tokens.truncate(
        tokens.iter().position(|token| is_any_of(token, &TERMINATORS)).unwrap_or(tokens.len()),
    );
    let unquote = |token: &str| token.trim_matches('`').to_owned();
    let names = (1..tokens.len()).filter_map(|index| match tokens[..=index] {
        [.., token] if is_any_of(token, &["INTO", "FROM", ",", "."]) => None,
        [.., schema, ".", table] => Some((Some(unquote(schema)), unquote(table))),
        [.., table] => Some((None, unquote(table))),
        [] => None,
    });
    names.collect()
}
