//! Flowable's timestamps. They carry the server's offset, which changes with daylight
//! saving, so their text does not sort.

use jiff::Timestamp;
use serde::Deserialize;

/// Milliseconds since 1970 UTC, parsed from text such as `2024-03-01T08:00:00.123+08:00`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct Instant(i64);

impl TryFrom<String> for Instant {
    type Error = &'static str;

    /// Parses an ISO 8601 time with a UTC offset, to millisecond precision.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let timestamp: Timestamp =
            text.parse().map_err(|_| "must be an ISO 8601 time with an offset")?;
        Ok(Self(timestamp.as_millisecond()))
    }
}
