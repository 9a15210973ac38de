//! Calendar dates and timestamps in the formats that SAP uses.

use std::fmt;

use jiff::{SignedDuration, civil};
use serde::Deserialize;

const UNIX_EPOCH: civil::DateTime = civil::datetime(1970, 1, 1, 0, 0, 0, 0);

/// A calendar date, which is parsed from and displayed as `YYYY-MM-DD`.
#[derive(Clone, Copy, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct Date(civil::Date);

impl Date {
    /// Returns the date at `unix_ms` in the time zone that is `offset_minutes` east of UTC.
    pub fn from_unix_ms(unix_ms: u64, offset_minutes: i16) -> Self {
        Self(to_local_time(unix_ms, offset_minutes).date())
    }

    /// Parses an `Edm.DateTime` in OData 2's JSON form, such as `/Date(1709251200000)/`.
    pub fn parse_odata(text: &str) -> Option<Self> {
        const END_OF_YEAR_9999: u64 = 253_402_300_800_000;
        let unix_ms = text.strip_prefix("/Date(")?.strip_suffix(")/")?.parse().ok()?;
        (unix_ms < END_OF_YEAR_9999).then(|| Self::from_unix_ms(unix_ms, 0))
    }
}

/// Formats `unix_ms` as an `xsd:dateTime` in UTC, in whole seconds.
pub fn format_timestamp(unix_ms: u64) -> String {
    format!("{}Z", to_local_time(unix_ms, 0))
}

/// Returns the time at `unix_ms`, in whole seconds, in the zone `offset_minutes` east of UTC.
/// `jiff::Timestamp` is not used, because its range excludes SAP's maximum date, 9999-12-31.
fn to_local_time(unix_ms: u64, offset_minutes: i16) -> civil::DateTime {
    let seconds = (unix_ms / 1000).cast_signed() + i64::from(offset_minutes) * 60;
    UNIX_EPOCH.saturating_add(SignedDuration::from_secs(seconds))
}

impl TryFrom<String> for Date {
    type Error = &'static str;

    /// Accepts only a valid date in the form `YYYY-MM-DD`.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        // jiff also parses other ISO 8601 forms, such as `20240301` and a date with a time.
        let is_canonical = |date: &civil::Date| date.year() >= 0 && date.to_string() == text;
        text.parse().ok().filter(is_canonical).map(Self).ok_or("must be a date, YYYY-MM-DD")
    }
}

impl fmt::Display for Date {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
