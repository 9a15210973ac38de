//! Statement parameters and results, and their JSON forms. No number is rounded.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sqlx::types::BigDecimal;

/// One parameter or column value. It has no `Debug`, so that a stray `{:?}` cannot log a payload.
#[derive(Clone, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    /// The digits of a JSON number.
    Decimal(String),
    /// Also dates and times, in ISO 8601.
    Text(String),
    /// Binary data that would change if it were bound as text. In JSON it is `{"$hex": "00ff"}`.
    Bytes(Vec<u8>),
    /// From a column of a JSON type. It binds as text.
    Json(String),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct HexObject {
    #[serde(rename = "$hex")]
    digits: String,
}

/// Decodes `{"$hex": "…"}`. `None` if `json` is anything else, or its digits are invalid.
fn parse_hex_object(json: &str) -> Option<Vec<u8>> {
    // A derived `Deserialize` also accepts an array.
    let object: HexObject = json.starts_with('{').then(|| serde_json::from_str(json).ok())??;
    hex::decode(object.digits).ok()
}

/// `digits` as a double, if the shortest form of that double has the same value.
pub(crate) fn parse_exact_double(digits: &str) -> Option<f64> {
    let normalize =
        |text: &str| Some(text.parse::<BigDecimal>().ok()?.normalized().into_bigint_and_exponent());
    let double = digits.parse::<f64>().ok().filter(|double| double.is_finite())?;
    (normalize(digits)? == normalize(&format!("{double:e}"))?).then_some(double)
}

/// The result of one statement.
#[derive(Default)]
pub struct Rows {
    /// Rows returned or, if there are none, rows that the statement matched.
    pub count: u64,
    /// Empty when no row is returned.
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
}

impl Value {
    /// Converts a JSON value to a parameter. Arrays and objects stay JSON text, except for `$hex`.
    pub fn from_json(json: &RawValue) -> serde_json::Result<Self> {
        let text = json.get();
        Ok(match text.as_bytes()[0] {
            b'n' => Self::Null,
            b't' | b'f' => Self::Bool(text == "true"),
            b'"' => Self::Text(serde_json::from_str(text)?),
            b'[' | b'{' => {
                parse_hex_object(text).map_or_else(|| Self::Json(text.into()), Self::Bytes)
            }
            _ => text.parse().map_or_else(|_| Self::Decimal(text.into()), Self::Integer),
        })
    }

    /// The text of a `Decimal`, `Text` or `Json` value. `None` for the other variants.
    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Decimal(text) | Self::Text(text) | Self::Json(text) => Some(text),
            Self::Null | Self::Bool(_) | Self::Integer(_) | Self::Bytes(_) => None,
        }
    }

    /// The value as an integer, converting a boolean or numeric text. `None` if it is neither.
    pub fn as_integer(&self) -> Option<i64> {
        match self {
            Self::Integer(number) => Some(*number),
            Self::Bool(flag) => Some((*flag).into()),
            other => other.as_text()?.parse().ok(),
        }
    }

    /// Converts the value to JSON. `Bytes` becomes a `$hex` object.
    pub fn to_json(&self) -> Box<RawValue> {
        use serde_json::value::to_raw_value;
        let json = match self {
            Self::Null => to_raw_value(&()),
            Self::Bool(flag) => to_raw_value(flag),
            Self::Integer(number) => to_raw_value(number),
            Self::Text(text) => to_raw_value(text),
            Self::Bytes(bytes) => to_raw_value(&HexObject { digits: hex::encode(bytes) }),
            // JSON has no NaN or infinity, so those become strings.
            Self::Decimal(text) | Self::Json(text) => {
                RawValue::from_string(text.clone()).or_else(|_| to_raw_value(text))
            }
        };
        json.expect("every scalar is JSON")
    }

    /// Returns `Text` if `bytes` is UTF-8, and otherwise `Bytes`.
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        str::from_utf8(bytes).map_or_else(|_| Self::Bytes(bytes.into()), Self::from)
    }

    /// Converts a JSON column. A stored document that is not an array or object becomes `Text`.
    /// Otherwise `null` would bind back as SQL's `NULL`, and `"5"` as the document `5`.
    pub(crate) fn from_json_column(text: &str, is_table_column: bool) -> Self {
        let document = text.trim_ascii_start();
        let binds_as_json =
            document.starts_with(['[', '{']) && parse_hex_object(document).is_none();
        if binds_as_json || !is_table_column { Self::Json(text.into()) } else { text.into() }
    }

    /// Replaces `Bytes` with `Text`. Bytes that are not UTF-8 become `\x` and hex.
    pub(crate) fn convert_bytes_to_text(&mut self) {
        if let Self::Bytes(bytes) = self {
            let to_hex = |_| format!("\\x{}", hex::encode(&*bytes));
            *self = Self::Text(str::from_utf8(bytes).map_or_else(to_hex, Into::into));
        }
    }

    /// Returns a `Decimal` with the digits of `number`.
    pub(crate) fn from_number(number: impl fmt::Display) -> Self {
        Self::Decimal(number.to_string())
    }

    /// Formats `number` with an exponent where JavaScript does, because some JSON parsers reject
    /// 300 digits.
    pub(crate) fn from_float(number: impl Into<f64> + Copy + fmt::Display + fmt::LowerExp) -> Self {
        let magnitude = number.into().abs();
        let is_plain = magnitude == 0.0 || (1e-7..1e21).contains(&magnitude);
        Self::Decimal(if is_plain { number.to_string() } else { format!("{number:e}") })
    }

    /// Returns `time` as ISO 8601 text, which `chrono` writes only in its `Debug` form.
    pub(crate) fn from_time(time: impl fmt::Debug) -> Self {
        Self::Text(format!("{time:?}"))
    }

    /// The approximate memory that the value takes, in bytes.
    pub(crate) fn estimate_size(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Bytes(bytes) => 2 * bytes.len(),
                other => other.as_text().map_or(0, str::len),
            }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl Rows {
    /// Returns a name that two columns share with different values. JSON could keep only one.
    pub fn find_ambiguous_column(&self) -> Option<&str> {
        let mut index_by_name = BTreeMap::new();
        self.columns.iter().enumerate().find_map(|(index, name)| {
            let earlier_index = index_by_name.insert(name, index)?;
            self.rows.iter().any(|row| row[earlier_index] != row[index]).then_some(name.as_str())
        })
    }

    /// Serializes the rows as a JSON array with one object for each row.
    pub fn to_json(&self) -> String {
        let object = |row: &Vec<Value>| -> BTreeMap<_, _> {
            self.columns.iter().zip(row.iter().map(Value::to_json)).collect()
        };
        let objects: Vec<_> = self.rows.iter().map(object).collect();
        serde_json::to_string(&objects).expect("the keys are strings")
    }
}
