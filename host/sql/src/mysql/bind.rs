//! Binds values for MySQL and MariaDB, which do not report the type of a placeholder's position.

use std::collections::BTreeSet;

use sqlx::{AssertSqlSafe, Executor, MySqlConnection, types::BigDecimal};

use super::decode::collect_rows;
use crate::{Error, Fault, ResultLimit, Rows, Statement, Value, value::parse_exact_double};

const MAX_DECIMAL_DIGITS: u64 = 65;
const MAX_MYSQL_SCALE: i64 = 30;
const MAX_MARIADB_SCALE: i64 = 38;

/// Runs `statement` with `values`. `is_step` is false for the host's own statements.
///
/// A `TIMESTAMP` returns with the suffix `Z`, which the servers reject in a date and time but which
/// a text column has to keep. So the suffix is removed only from a value that the server rejects.
/// A failed statement is rolled back by itself, and can be repeated in the same transaction.
pub async fn run_statement(
    connection: &mut MySqlConnection,
    statement: &Statement<'_>,
    values: &[Value],
    limit: ResultLimit,
    is_step: bool,
) -> Result<Rows, Error> {
    let sql = statement.render(|_| "?".into());
    // MySQL keeps a cached statement's parameter types after `ALTER TABLE`, and would go on
    // converting '007' to 7 for a column that has become text.
    let is_cached = !is_step || values.is_empty();
    let mut trimmed_indexes = BTreeSet::new();
    let mut result = execute(connection, &sql, values, &trimmed_indexes, limit, is_cached).await;
    'errors: while let Err(error) = &result
        && matches!(&*error.code, "1292" | "1525")
    {
        let detail = error.detail.clone();
        let is_rejected = |index: &usize| match &values[*index] {
            Value::Text(text) => is_utc_timestamp(text) && detail.contains(text),
            _ => false,
        };
        let candidates: Vec<_> = (0..values.len())
            .filter(|index| !trimmed_indexes.contains(index))
            .filter(is_rejected)
            .collect();
        if candidates.is_empty() {
            break;
        }
        // The message has the value and not its position, so equal values are tried one by one.
        for index in &candidates {
            trimmed_indexes.insert(*index);
            result = execute(connection, &sql, values, &trimmed_indexes, limit, is_cached).await;
            if !result.as_ref().is_err_and(|error| error.detail == detail) {
                continue 'errors;
            }
            trimmed_indexes.remove(index);
        }
        trimmed_indexes.extend(candidates);
        result = execute(connection, &sql, values, &trimmed_indexes, limit, is_cached).await;
    }
    result
}

/// Whether `text` is an ISO 8601 timestamp with the suffix `Z`.
fn is_utc_timestamp(text: &str) -> bool {
    text.ends_with('Z') && text.parse::<jiff::Timestamp>().is_ok()
}

/// Binds `values` and runs `sql` once. The values at `trimmed_indexes` are bound without their `Z`.
async fn execute(
    connection: &mut MySqlConnection,
    sql: &str,
    values: &[Value],
    trimmed_indexes: &BTreeSet<usize>,
    limit: ResultLimit,
    is_cached: bool,
) -> Result<Rows, Error> {
    let mut query = sqlx::query(AssertSqlSafe(sql)).persistent(is_cached);
    for (index, value) in values.iter().enumerate() {
        query = match value {
            Value::Null => query.bind(None::<&str>),
            Value::Bool(flag) => query.bind(flag),
            Value::Integer(number) => query.bind(number),
            Value::Decimal(digits) => match parse_number(digits)? {
                Number::Unsigned(number) => query.bind(number),
                Number::Decimal(number) => query.bind(number),
                Number::Double(number) => query.bind(number),
            },
            Value::Text(text) if trimmed_indexes.contains(&index) => {
                query.bind(text.trim_end_matches('Z'))
            }
            Value::Text(text) | Value::Json(text) => query.bind(text),
            Value::Bytes(bytes) => query.bind(bytes),
        };
    }
    collect_rows(connection.fetch_many(query), limit).await
}

/// A number in the type that binds it without loss.
enum Number {
    Unsigned(u64),
    Decimal(BigDecimal),
    Double(f64),
}

/// Parses `digits` into the first type that holds it exactly. The server would silently round or
/// clamp a number that its DECIMAL cannot hold, and would convert a string to a double.
fn parse_number(digits: &str) -> Result<Number, Error> {
    let fits = |number: &BigDecimal, max_scale| {
        let scale = number.fractional_digit_count();
        let digit_count = number.digits().saturating_add(scale.min(0).unsigned_abs());
        scale <= max_scale && digit_count <= MAX_DECIMAL_DIGITS
    };
    if let Ok(number) = digits.parse() {
        return Ok(Number::Unsigned(number));
    }
    let exact = digits.parse::<BigDecimal>().ok().and_then(|number| {
        if fits(&number, MAX_MYSQL_SCALE) {
            return Some(Number::Decimal(number));
        }
        let number = number.normalized();
        match parse_exact_double(digits) {
            Some(double) if !fits(&number, MAX_MYSQL_SCALE) => Some(Number::Double(double)),
            _ => fits(&number, MAX_MARIADB_SCALE).then_some(Number::Decimal(number)),
        }
    });
    exact.ok_or_else(|| {
        let detail = "a number fits neither DECIMAL (65 digits, 38 after the point) nor DOUBLE";
        Error::new(Fault::Rejected, "BAD_VALUE", detail)
    })
}
