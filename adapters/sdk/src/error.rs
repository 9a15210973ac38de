//! The [`Error`] that ends an attempt early. `outcome` converts it to an answer for the host.

use std::fmt;
use std::time::Duration;

/// A result whose error the SDK converts to an outcome that accounts for possible effects.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The reason that an attempt stopped early. Any standard error converts into a retryable one.
///
/// | when | [`Error::retry`] | [`Error::refused`] |
/// |---|---|---|
/// | nothing can have happened | `retry` | `refused` |
/// | something may have ([`effects`](crate::effects)) | `unknown` | `unknown` |
/// | in `resolve` | `retry` | `cannot-tell` |
#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub(crate) reason: String,
    pub(crate) retry_policy: RetryPolicy,
    pub(crate) is_participant_available: Option<bool>,
}

/// Whether an error is retryable, and after what minimum delay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RetryPolicy {
    Retry(Option<Duration>),
    Never,
}

impl Error {
    /// Creates a transient error with `reason`.
    pub fn retry(reason: impl Into<String>) -> Self {
        Self::retry_after(reason, None)
    }

    /// Creates a transient error whose retry waits at least `delay`, even if it becomes `unknown`.
    pub fn retry_after(reason: impl Into<String>, delay: Option<Duration>) -> Self {
        Self {
            reason: reason.into(),
            retry_policy: RetryPolicy::Retry(delay),
            is_participant_available: None,
        }
    }

    /// Creates a permanent error with `reason`, such as an invalid input.
    pub fn refused(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            retry_policy: RetryPolicy::Never,
            is_participant_available: None,
        }
    }

    /// Prefixes the reason with `action`, which says what was being done.
    pub fn context(self, action: impl fmt::Display) -> Self {
        Self { reason: format!("{action}: {}", self.reason), ..self }
    }

    /// Like [`Outcome::with_participant_available`](crate::Outcome::with_participant_available),
    /// for the answer that this error becomes.
    #[must_use]
    pub fn with_participant_available(self, is_available: bool) -> Self {
        Self { is_participant_available: Some(is_available), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.reason)
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::retry(error.to_string())
    }
}
