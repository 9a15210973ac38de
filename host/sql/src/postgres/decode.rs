//! Decodes PostgreSQL's rows into values that bind back unchanged.
//!
//! The driver receives every column in binary. A value with no decoder here is sent back to the
//! server, which returns it in the type's own text format.

use std::ops::RangeInclusive;

use sqlx::{
    AssertSqlSafe, Encode, Executor, PgConnection, Postgres, Row, Type, TypeInfo, ValueRef,
    encode::IsNull,
    error::BoxDynError,
    postgres::{PgArgumentBuffer, PgArguments, PgQueryResult, PgRow, PgTypeInfo, PgTypeKind},
    query::Query,
    types::{
        BigDecimal, Uuid,
        chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime, Utc},
    },
};

use crate::{Error, ResultLimit, Rows, Value, collect::collect_rows};

const MICROSECONDS_PER_DAY: i64 = 86_400_000_000;
/// The years 1 to 9999, in days from 2000-01-01. ISO 8601 and PostgreSQL spell other years differently.
const ISO_DAYS: RangeInclusive<i64> = -730_119..=2_921_939;
/// Below the server's limit of 1,664 result columns.
const VALUES_PER_CONVERSION: usize = 1000;

/// A value in its type's binary format.
struct BinaryValue {
    type_info: PgTypeInfo,
    bytes: Vec<u8>,
}

impl Type<Postgres> for BinaryValue {
    /// Returns `bytea` as a fallback. `produces` supplies the value's real type.
    fn type_info() -> PgTypeInfo {
        <Vec<u8> as Type<Postgres>>::type_info()
    }
}

impl Encode<'_, Postgres> for BinaryValue {
    /// Appends the bytes unchanged, since they are already in PostgreSQL's binary format.
    fn encode_by_ref(&self, buffer: &mut PgArgumentBuffer) -> Result<IsNull, BoxDynError> {
        buffer.extend_from_slice(&self.bytes);
        Ok(IsNull::No)
    }

    /// Returns the value's own PostgreSQL type, to bind the parameter as that type.
    fn produces(&self) -> Option<PgTypeInfo> {
        Some(self.type_info.clone())
    }
}

/// Runs `query` and decodes its rows within `limit`. The server converts unknown types to text.
pub(super) async fn fetch_rows(
    connection: &mut PgConnection,
    query: Query<'_, Postgres, PgArguments>,
    limit: ResultLimit,
) -> Result<Rows, Error> {
    let mut undecoded = Vec::new();
    let mut row_count = 0;
    let decode_or_defer = |row: &PgRow, column: usize| {
        row_count += usize::from(column == 0);
        if let Some(value) = decode_column(row, column)? {
            return Ok(value);
        }
        let raw = row.try_get_raw(column)?;
        let (type_info, bytes) = (raw.type_info().into_owned(), raw.as_bytes()?.to_vec());
        undecoded.push((row_count - 1, column, BinaryValue { type_info, bytes: bytes.clone() }));
        Ok(Value::Bytes(bytes))
    };
    let results = (&mut *connection).fetch_many(query);
    let mut rows =
        collect_rows(results, limit, PgQueryResult::rows_affected, decode_or_defer).await?;

    let mut byte_count = 0;
    for chunk in undecoded.chunks(VALUES_PER_CONVERSION) {
        let columns: Vec<_> =
            (1..=chunk.len()).map(|number| format!("pg_catalog.format('%s', ${number})")).collect();
        let query = sqlx::query(AssertSqlSafe(format!("SELECT {}", columns.join(", "))));
        let query = chunk.iter().fold(query, |query, (_, _, value)| query.bind(value));
        let converted = query.persistent(false).fetch_one(&mut *connection).await?;
        for (index, (row, column, _)) in chunk.iter().enumerate() {
            let text: String = converted.try_get(index)?;
            byte_count += text.len();
            rows.rows[*row][*column] = Value::Text(text);
        }
        limit.check(row_count, byte_count)?;
    }
    Ok(rows)
}

/// Decodes column `index` of `row`. `None` if the server has to convert the value to text.
fn decode_column(row: &PgRow, index: usize) -> Result<Option<Value>, BoxDynError> {
    let raw = row.try_get_raw(index)?;
    if raw.is_null() {
        return Ok(Some(Value::Null));
    }
    let type_info = raw.type_info();
    let bytes = raw.as_bytes()?;
    let is_table_column = row.columns()[index].relation_id().is_some();
    let get_integer = || row.try_get_unchecked::<i64, _>(index);
    Ok(Some(match type_info.name() {
        "VOID" => Value::Null,
        "BOOL" => Value::Bool(row.try_get(index)?),
        "INT2" | "INT4" | "INT8" => Value::Integer(get_integer()?),
        "FLOAT4" => Value::from_float(row.try_get::<f32, _>(index)?),
        "FLOAT8" => Value::from_float(row.try_get::<f64, _>(index)?),
        "NUMERIC" => match *bytes {
            // The sign is neither NaN nor infinite. The driver would pad 10.50 to 10.5000.
            [_, _, _, _, 0x00 | 0x40, _, high, low, ..] => {
                let scale = u16::from_be_bytes([high, low]).into();
                let number: BigDecimal = row.try_get(index)?;
                Value::Decimal(number.with_scale(scale).to_plain_string())
            }
            _ => return Ok(None),
        },
        "JSON" => Value::from_json_column(raw.as_str()?, is_table_column),
        // The first byte is the format's version.
        "JSONB" => {
            Value::from_json_column(raw.as_str()?.trim_start_matches('\u{1}'), is_table_column)
        }
        "UUID" => Value::Text(row.try_get::<Uuid, _>(index)?.to_string()),
        "DATE" if ISO_DAYS.contains(&get_integer()?) => {
            Value::from_time(row.try_get::<NaiveDate, _>(index)?)
        }
        // The driver would wrap 24:00:00 to midnight.
        "TIME" if get_integer()? < MICROSECONDS_PER_DAY => {
            Value::from_time(row.try_get::<NaiveTime, _>(index)?)
        }
        "TIMESTAMP" | "TIMESTAMPTZ"
            if !ISO_DAYS.contains(&get_integer()?.div_euclid(MICROSECONDS_PER_DAY)) =>
        {
            return Ok(None);
        }
        "TIMESTAMP" => Value::from_time(row.try_get::<NaiveDateTime, _>(index)?),
        "TIMESTAMPTZ" => Value::from_time(row.try_get::<DateTime<Utc>, _>(index)?),
        // In a string that is bound to `bytea`, a backslash starts an escape and NUL is invalid.
        "BYTEA" if bytes.iter().any(|byte| matches!(byte, b'\\' | 0)) => Value::Bytes(bytes.into()),
        "BYTEA" | "TEXT" | "VARCHAR" | "CHAR" | "NAME" | "UNKNOWN" => Value::from_bytes(bytes),
        _ if matches!(type_info.kind(), PgTypeKind::Enum(_)) => Value::from_bytes(bytes),
        // The server cannot read a row that has no named type.
        "RECORD" | "RECORD[]" => return Err("the value is an anonymous record".into()),
        _ => return Ok(None),
    }))
}
