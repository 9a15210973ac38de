//! Durations in the config file's syntax, such as `"10s"`.

use std::time::Duration;

/// A configured duration from 1 ms to `MAX_DAYS` days.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct ConfigDuration<const MAX_DAYS: u64 = 30>(pub Duration);

impl<const MAX_DAYS: u64> ConfigDuration<MAX_DAYS> {
    /// A duration of `day_count` days. It is not checked against `MAX_DAYS`.
    pub const fn from_days(day_count: u64) -> Self {
        Self(Duration::from_secs(day_count * 24 * 3600))
    }
}

impl<const MAX_DAYS: u64> TryFrom<String> for ConfigDuration<MAX_DAYS> {
    type Error = String;

    /// Parses a duration with a unit, such as `10s`, from 1 ms to `MAX_DAYS` days.
    fn try_from(text: String) -> Result<Self, String> {
        let range = Duration::from_millis(1)..=Self::from_days(MAX_DAYS).0;
        let duration =
            humantime::parse_duration(&text).ok().filter(|duration| range.contains(duration));
        duration.map(Self).ok_or_else(|| {
            format!("write a time from \"1ms\" to \"{MAX_DAYS}d\", with its unit, as in \"10s\"")
        })
    }
}
