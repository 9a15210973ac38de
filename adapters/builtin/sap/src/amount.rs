//! Amounts as the caller wrote them, with exact sums.

use std::fmt;

use assent_adapter::Json;
use serde::Deserialize;

/// The limits of the service's amount type.
const WHOLE_DIGITS: usize = 22;
const FRACTION_DIGITS: usize = 6;

/// A decimal greater than zero, deserialized from a JSON number or string.
#[derive(Deserialize)]
#[serde(try_from = "Json")]
pub struct Amount {
    /// The digits as the caller wrote them.
    text: String,
    pub millionths: i128,
}

impl TryFrom<Json> for Amount {
    type Error = &'static str;

    /// Accepts a positive decimal with no exponent and at most 6 decimal places.
    fn try_from(json: Json) -> Result<Self, Self::Error> {
        let text = json.scalar_text().unwrap_or_default();
        match parse_millionths(&text) {
            Some(millionths) if millionths > 0 => Ok(Self { text, millionths }),
            _ => Err("must be a decimal above zero, with no exponent and at most 6 places"),
        }
    }
}

impl Amount {
    /// An `Edm.Decimal` literal. It has no trailing zeros, which could exceed a field's scale.
    pub fn to_odata_literal(&self) -> String {
        let text = format!("{}.{:06}", self.millionths / 1_000_000, self.millionths % 1_000_000);
        format!("{}M", text.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// Parses a plain decimal such as `-10.50` into millionths. Returns `None` for any other syntax,
/// or for too many digits.
pub fn parse_millionths(text: &str) -> Option<i128> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, "0"));
    let is_valid_part = |part: &str, max_length| {
        (1..=max_length).contains(&part.len()) && part.bytes().all(|byte| byte.is_ascii_digit())
    };
    if !is_valid_part(whole, WHOLE_DIGITS) || !is_valid_part(fraction, FRACTION_DIGITS) {
        return None;
    }
    Some(sign * format!("{whole}{fraction:0<FRACTION_DIGITS$}").parse::<i128>().ok()?)
}
