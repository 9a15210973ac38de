//! Parses the `Retry-After` header.

use std::time::{Duration, UNIX_EPOCH};

/// Returns the delay that `header` gives as a count of seconds or as an HTTP date, or `None` if it
/// is neither. A date in the past is a delay of zero.
pub(crate) fn parse_delay(header: &str) -> Option<Duration> {
    let header = header.trim();
    if let Ok(seconds) = header.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let retry_at = httpdate::parse_http_date(header).ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some(retry_at.saturating_sub(Duration::from_millis(crate::now())))
}
