//! Decodes the rows of MySQL and MariaDB into values that bind back unchanged.

use sqlx::{
    Column, Row, TypeInfo, ValueRef,
    error::BoxDynError,
    mysql::{MySqlQueryResult, MySqlRow, types::MySqlTime},
    types::chrono::{DateTime, NaiveDate, NaiveDateTime, Utc},
};

use crate::{
    Error, ResultLimit, Rows, Value,
    collect::{self, ResultStream},
};

/// Reads and decodes the rows of `results`, within `limit`.
pub async fn collect_rows(
    results: ResultStream<'_, MySqlQueryResult, MySqlRow>,
    limit: ResultLimit,
) -> Result<Rows, Error> {
    collect::collect_rows(results, limit, MySqlQueryResult::rows_affected, decode_column).await
}

/// Converts column `index` of `row` according to its MySQL type.
fn decode_column(row: &MySqlRow, index: usize) -> Result<Value, BoxDynError> {
    // Not `is_null`, which is also true for the date 0000-00-00.
    let Ok(bytes) = row.try_get_unchecked::<&[u8], _>(index) else { return Ok(Value::Null) };
    let raw = row.try_get_raw(index)?;
    let type_info = raw.type_info();
    Ok(match type_info.name() {
        // BOOLEAN is only TINYINT(1), which often holds a status from 0 to 9.
        "BOOLEAN" if <u8 as sqlx::Type<sqlx::MySql>>::compatible(&type_info) => {
            Value::Integer(row.try_get_unchecked::<u8, _>(index)?.into())
        }
        "BOOLEAN" | "TINYINT" | "SMALLINT" | "MEDIUMINT" | "INT" | "BIGINT" => {
            Value::Integer(row.try_get_unchecked(index)?)
        }
        name if name.ends_with("UNSIGNED") || matches!(name, "YEAR" | "BIT") => {
            let number: u64 = row.try_get_unchecked(index)?;
            number.try_into().map_or_else(|_| Value::from_number(number), Value::Integer)
        }
        "FLOAT" => match row.try_get::<f32, _>(index)? {
            // Its shortest form rounds up, which the server rejects as out of range.
            number if number.abs() == f32::MAX => Value::from_float(f64::from(number)),
            number => Value::from_float(number),
        },
        "DOUBLE" => Value::from_float(row.try_get::<f64, _>(index)?),
        "DECIMAL" => Value::Decimal(row.try_get_unchecked(index)?),
        "JSON" => {
            let is_table_column = row.columns()[index].origin().table_column().is_some();
            Value::from_json_column(str::from_utf8(bytes)?, is_table_column)
        }
        "TIME" => {
            let time: MySqlTime = row.try_get(index)?;
            let mut text = time.to_string();
            if time.hours() < 10 {
                text.insert(text.starts_with('-').into(), '0');
            }
            Value::Text(text)
        }
        name @ ("DATE" | "DATETIME" | "TIMESTAMP") => {
            let decoded = match name {
                "DATE" => row.try_get::<NaiveDate, _>(index).map(Value::from_time),
                "DATETIME" => row.try_get::<NaiveDateTime, _>(index).map(Value::from_time),
                _ => row.try_get::<DateTime<Utc>, _>(index).map(Value::from_time),
            };
            decoded.unwrap_or_else(|_| format_invalid_date(bytes, name != "DATE").into())
        }
        "GEOMETRY" => Value::Bytes(bytes.into()),
        _ => Value::from_bytes(bytes),
    })
}

/// Formats an invalid date, such as 0000-00-00 or 2024-00-00. `bytes` is a length, and then the
/// fields of the binary protocol without the trailing ones that are zero.
fn format_invalid_date(bytes: &[u8], has_time: bool) -> String {
    let field = |index: usize| bytes.get(index).copied().unwrap_or(0);
    let year = u16::from_le_bytes([1, 2].map(field));
    let mut text = format!("{year:04}-{:02}-{:02}", field(3), field(4));
    if has_time {
        let microseconds = u32::from_le_bytes([8, 9, 10, 11].map(field));
        text += &format!("T{:02}:{:02}:{:02}.{microseconds:06}", field(5), field(6), field(7));
    }
    text
}
