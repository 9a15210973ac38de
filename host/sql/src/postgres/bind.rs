//! Binds values so that PostgreSQL reads each as it would read the same literal.
//!
//! The driver sends values in binary, and caches a statement by its text alone. So the server is
//! asked which type each string's position has, and the statement's text casts it to that type.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use sqlx::{
    AssertSqlSafe, Column, Either, Executor, PgConnection, SqlSafeStr, Statement as _, TypeInfo,
    postgres::{PgStatement, PgTypeInfo, PgTypeKind},
};

use super::decode;
use crate::{Error, Fault, ResultLimit, Rows, Statement, Value};

const MAX_CACHED_TYPINGS: usize = 1024;
/// Types with a lower OID are built in, and have the same name on every server.
const FIRST_GENERATED_OID: u32 = 10_000;

/// The inferred placeholder typing of steps' statements, shared by a database's connections.
pub struct TypingCache {
    /// By the statement's text under the default typing.
    typings: Cache<String, Typing>,
    /// Part of each statement's text. Incrementing it bypasses every connection's statement cache.
    generation: AtomicU64,
}

/// How a statement's placeholders have to differ from the default for the server to accept it.
#[derive(Clone, Default)]
struct Typing {
    /// Integers that fit are `int4`, as in `substr(text, int4)`. The default of `int8` keeps a
    /// product of two values from overflowing.
    has_narrow_integers: bool,
    /// Placeholders with one name are one parameter, so that `GROUP BY` matches the select list.
    has_shared_parameters: bool,
    /// Indexes of the parameters whose position implies no type, as in `$1 IS NULL`.
    text_parameters: BTreeSet<usize>,
}

/// A statement with its values and the typing to bind them under.
struct Binding<'a> {
    statement: &'a Statement<'a>,
    values: &'a [Value],
    typing: Typing,
}

impl Default for TypingCache {
    fn default() -> Self {
        Self { typings: Cache::new(MAX_CACHED_TYPINGS), generation: 0.into() }
    }
}

/// Runs `statement` with `values`, casting each string to the type of its position.
///
/// `cache` is given for a step's statement, which runs in a transaction and sees DDL at once.
/// The host's own statements keep their parameter types for the life of the connection.
pub async fn run_statement(
    connection: &mut PgConnection,
    statement: &Statement<'_>,
    values: &[Value],
    limit: ResultLimit,
    cache: Option<&TypingCache>,
) -> Result<Rows, Error> {
    let mut binding = Binding { statement, values, typing: Typing::default() };
    let default_text = binding.render(&[]);
    let Some(cache) = cache else {
        let described = connection.prepare(AssertSqlSafe(default_text).into_sql_str()).await?;
        return binding.execute(connection, Some(&described), "", limit).await;
    };
    let described = match cache.typings.get(&default_text) {
        Some(typing) => {
            binding.typing = typing;
            let has_strings = values.iter().any(is_untyped);
            if has_strings { binding.describe(connection).await.map(Some) } else { Ok(None) }
        }
        None => binding.infer_typing(connection).await.map(|described| {
            cache.typings.insert(default_text.clone(), binding.typing.clone());
            Some(described)
        }),
    };
    let result = match described {
        Ok(described) => {
            let columns = described.iter().flat_map(|prepared| prepared.columns());
            let oids: Vec<_> =
                columns.map(|column| column.type_info().oid().map_or(0, |oid| oid.0)).collect();
            let comment = format!("/* {} {oids:?} */ ", cache.generation.load(Relaxed));
            binding.execute(connection, described.as_ref(), &comment, limit).await
        }
        Err(error) => Err(error),
    };
    match &result {
        // DDL changed the type of a result column.
        Err(error) if error.code == "0A000" && error.fault == Fault::Contended => {
            cache.generation.fetch_add(1, Relaxed);
        }
        Err(error) if error.code.starts_with("42") => drop(cache.typings.remove(&default_text)),
        _ => {}
    }
    result
}

/// Whether the value takes its type from its position.
fn is_untyped(value: &Value) -> bool {
    matches!(value, Value::Null | Value::Text(_) | Value::Json(_))
}

impl Binding<'_> {
    /// Returns the value index of each parameter, and the parameter index of each placeholder.
    fn assign_parameters(&self) -> (Vec<usize>, Vec<usize>) {
        let names = &self.statement.names;
        let mut by_name = BTreeMap::new();
        let mut parameters = Vec::new();
        let placeholders = names.iter().enumerate().map(|(index, name)| {
            let key = (name, (!self.typing.has_shared_parameters).then_some(index));
            *by_name.entry(key).or_insert_with(|| {
                parameters.push(index);
                parameters.len() - 1
            })
        });
        let placeholders = placeholders.collect();
        (parameters, placeholders)
    }

    /// Returns the SQL with a cast `$n` for each placeholder. `casts` has the name of each
    /// parameter's type, unless that is text.
    fn render(&self, casts: &[Option<String>]) -> String {
        let (_, placeholders) = self.assign_parameters();
        self.statement.render(|index| {
            let (parameter, number) = (placeholders[index], placeholders[index] + 1);
            match (&self.values[index], casts.get(parameter)) {
                (Value::Bool(_), _) => format!("(${number}::bool)"),
                (Value::Integer(value), _)
                    if self.typing.has_narrow_integers && i32::try_from(*value).is_ok() =>
                {
                    format!("(${number}::int8::int4)")
                }
                (Value::Integer(_), _) => format!("(${number}::int8)"),
                (Value::Decimal(_), _) => format!("(${number}::text::numeric)"),
                (Value::Bytes(_), _) => format!("(${number}::bytea)"),
                (_, Some(Some(cast))) => format!("(${number}::text::{cast})"),
                _ if self.typing.text_parameters.contains(&parameter) => {
                    format!("(${number}::text)")
                }
                _ => format!("(${number})"),
            }
        })
    }

    /// Asks the server for the statement's current types. A cached statement keeps its types after
    /// `ALTER TABLE`, and the driver describes only through its cache, so a unique comment forces
    /// a cache miss.
    async fn describe(&self, connection: &mut PgConnection) -> Result<PgStatement, Error> {
        let text = format!("/* {:x} */ {}", rand::random::<u64>(), self.render(&[]));
        Ok(connection.prepare(AssertSqlSafe(text).into_sql_str()).await?)
    }

    /// Adjusts `typing` until the server accepts the statement. Nothing is executed.
    async fn infer_typing(&mut self, connection: &mut PgConnection) -> Result<PgStatement, Error> {
        connection.execute("SAVEPOINT assent_describe").await?;
        loop {
            match self.describe(connection).await {
                Ok(described) => {
                    connection.execute("RELEASE assent_describe").await?;
                    return Ok(described);
                }
                Err(error) if self.typing.adjust(&error) => {
                    connection.execute("ROLLBACK TO assent_describe").await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Runs the statement with casts to the parameter types in `described`. `comment` is prepended
    /// to the SQL, and so becomes part of the driver's cache key.
    async fn execute(
        &self,
        connection: &mut PgConnection,
        described: Option<&PgStatement>,
        comment: &str,
        limit: ResultLimit,
    ) -> Result<Rows, Error> {
        let types = described.and_then(|prepared| prepared.parameters()).and_then(Either::left);
        let (parameters, _) = self.assign_parameters();
        let mut casts = Vec::new();
        for (index, type_info) in parameters.iter().zip(types.unwrap_or_default()) {
            let needs_cast = is_untyped(&self.values[*index]);
            casts.push(if needs_cast { get_cast_name(connection, type_info).await? } else { None });
        }
        let mut query = sqlx::query(AssertSqlSafe(comment.to_owned() + &self.render(&casts)));
        for index in parameters {
            query = match &self.values[index] {
                Value::Bool(flag) => query.bind(flag),
                Value::Integer(number) => query.bind(number),
                Value::Bytes(bytes) => query.bind(bytes),
                other => query.bind(other.as_text()),
            };
        }
        decode::fetch_rows(connection, query, limit).await
    }
}

impl Typing {
    /// Changes the typing to avoid `error`. Returns `false` if no further change could.
    fn adjust(&mut self, error: &Error) -> bool {
        match &*error.code {
            // No function, operator or cast matches the argument types.
            "42883" | "42725" | "42804" | "42846" => {
                !std::mem::replace(&mut self.has_narrow_integers, true)
            }
            // An expression is missing from `GROUP BY` or from the list of `SELECT DISTINCT`.
            "42803" | "42P10" if !self.has_shared_parameters => {
                self.text_parameters.clear();
                self.has_shared_parameters = true;
                true
            }
            // The type of a parameter is indeterminate. Only the message has its number.
            "42P18" => {
                let digits = error.detail.rsplit('$').next().unwrap_or_default();
                let digits = digits.split(|c: char| !c.is_ascii_digit()).next();
                let index = digits.and_then(|number| number.parse::<usize>().ok()?.checked_sub(1));
                index.is_some_and(|index| self.text_parameters.insert(index))
            }
            _ => false,
        }
    }
}

/// The type to cast a string to, without a length: an explicit cast would silently truncate to one.
/// `None` for text.
async fn get_cast_name(
    connection: &mut PgConnection,
    mut type_info: &PgTypeInfo,
) -> Result<Option<String>, Error> {
    static BUILT_IN_NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    while let PgTypeKind::Domain(base) = type_info.kind() {
        type_info = base;
    }
    let is_text = matches!(type_info.name(), "TEXT" | "VARCHAR" | "UNKNOWN");
    let Some(oid) = type_info.oid().filter(|_| !is_text) else { return Ok(None) };
    if let Some(name) = BUILT_IN_NAMES.lock().get(&oid.0) {
        return Ok(Some(name.clone()));
    }
    // Not cached for other types: the name depends on `search_path`, and DDL can change it.
    let lookup = sqlx::query_scalar("SELECT pg_catalog.format_type($1, -1)").bind(oid);
    let name: String = lookup.fetch_one(connection).await?;
    if oid.0 < FIRST_GENERATED_OID {
        BUILT_IN_NAMES.lock().insert(oid.0, name.clone());
    }
    Ok(Some(name))
}
