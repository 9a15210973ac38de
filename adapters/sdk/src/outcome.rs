//! Constructors for [`Outcome`] and [`Resolution`], and the conversion of an [`Error`] to them.

use std::time::Duration;

use crate::error::{Error, RetryPolicy};
use crate::refinement::{self, Refinements};
use crate::{Json, Later, Outcome, Resolution, effects};

impl Error {
    /// Converts the error to `unknown` if the call may have had an effect, and otherwise to
    /// `retry` or `refused`.
    pub(crate) fn into_outcome(self) -> Outcome {
        self.store_refinements();
        match self.retry_policy {
            _ if effects::possible() => Outcome::Unknown(self.reason),
            RetryPolicy::Retry(delay) => Outcome::retry_after(self.reason, delay),
            RetryPolicy::Never => Outcome::Refused(self.reason),
        }
    }

    /// Converts a transient error to `retry`, and a permanent one to `cannot-tell`.
    pub(crate) fn into_resolution(self) -> Resolution {
        self.store_refinements();
        match self.retry_policy {
            RetryPolicy::Retry(delay) => Resolution::retry_after(self.reason, delay),
            RetryPolicy::Never => Resolution::CannotTell(self.reason),
        }
    }

    /// Replaces the refinements of any discarded answer that had the same reason.
    fn store_refinements(&self) {
        let retry_delay = match self.retry_policy {
            RetryPolicy::Retry(delay) => delay,
            RetryPolicy::Never => None,
        };
        let is_participant_available = self.is_participant_available;
        refinement::update_by_reason(&self.reason, |stored| {
            *stored =
                Refinements { retry_delay, is_participant_available, ..Refinements::default() };
        });
    }
}

impl Outcome {
    /// The phase took effect, with `output`. Pass `()` for no output.
    pub fn applied(output: impl Into<Json>) -> Self {
        Self::Applied(output.into().into_string())
    }

    /// The participant permanently refused the phase for `reason`, and this attempt had no effect.
    pub fn refused(reason: impl Into<String>) -> Self {
        Self::Refused(reason.into())
    }

    /// This attempt had no effect; try again later.
    pub fn retry(reason: impl Into<String>) -> Self {
        Self::retry_after(reason, None)
    }

    /// This attempt had no effect; try again, but not before `delay`.
    pub fn retry_after(reason: impl Into<String>, delay: Option<Duration>) -> Self {
        Self::Retry(build_later(reason.into(), delay))
    }

    /// The phase may or may not have taken effect. `reason` says why that is not known.
    pub fn unknown(reason: impl Into<String>) -> Self {
        Self::Unknown(reason.into())
    }

    /// Like [`Outcome::unknown`], and the step's next call waits for at least `delay`.
    pub fn unknown_after(reason: impl Into<String>, delay: Option<Duration>) -> Self {
        let refinements = Refinements { retry_delay: delay, ..Refinements::default() };
        Self::build_unknown(reason.into(), refinements)
    }

    /// The participant answered that the step's first phase has failed permanently,
    /// and it may have left a partial effect. The host aborts at once and
    /// compensates the step. In any other phase this is plain [`Outcome::unknown`].
    pub fn failed(reason: impl Into<String>) -> Self {
        let refinements = Refinements { has_failed: true, ..Refinements::default() };
        Self::build_unknown(reason.into(), refinements)
    }

    /// The participant answered that the request is invalid, so that no repeat can
    /// succeed, but the answer does not prove that it had no effect. The host aborts
    /// an undecided transaction at once, and settles the step like any other
    /// [`Outcome::unknown`]. It implies that the participant is available.
    pub fn rejected(reason: impl Into<String>) -> Self {
        let refinements = Refinements { is_rejected: true, ..Refinements::default() };
        Self::build_unknown(reason.into(), refinements).with_participant_available(true)
    }

    /// Sets the minimum delay before the step's next call. It has no effect on
    /// `applied` and `refused`.
    #[must_use]
    pub fn with_retry_delay(mut self, delay: Option<Duration>) -> Self {
        match &mut self {
            Self::Retry(later) => later.delay_ms = delay.map(to_milliseconds),
            Self::Unknown(reason) => {
                refinement::update_by_reason(reason, |stored| stored.retry_delay = delay)
            }
            Self::Applied(_) | Self::Refused(_) => {}
        }
        self
    }

    /// Tells the circuit breaker that only this request failed (`true`), or that the
    /// whole participant is unavailable (`false`). Without it, the host judges by the
    /// call's last HTTP exchange or SQL statement. It has no effect on `applied` and
    /// `refused`.
    #[must_use]
    pub fn with_participant_available(self, is_available: bool) -> Self {
        if let Self::Retry(Later { reason, .. }) | Self::Unknown(reason) = &self {
            store_availability(reason, is_available);
        }
        self
    }

    /// Whether [`Outcome::failed`] created this value during the latest call.
    pub fn is_failed(&self) -> bool {
        Refinements::from_outcome(self).has_failed
    }

    /// Whether [`Outcome::rejected`] created this value during the latest call.
    pub fn is_rejected(&self) -> bool {
        Refinements::from_outcome(self).is_rejected
    }

    /// Builds an `Unknown` with `reason`, and stores `refinements` for it.
    fn build_unknown(reason: String, refinements: Refinements) -> Self {
        refinement::update_by_reason(&reason, |stored| *stored = refinements);
        Self::Unknown(reason)
    }
}

impl Resolution {
    /// The phase took effect, with `output`. Pass `()` for no output.
    pub fn applied(output: impl Into<Json>) -> Self {
        Self::Applied(output.into().into_string())
    }

    /// The participant could not be queried. The host resolves again, but not before `delay`.
    pub fn retry_after(reason: impl Into<String>, delay: Option<Duration>) -> Self {
        Self::Retry(build_later(reason.into(), delay))
    }

    /// Whether the phase took effect cannot be determined, for `reason`.
    pub fn cannot_tell(reason: impl Into<String>) -> Self {
        Self::CannotTell(reason.into())
    }

    /// Like [`Outcome::with_participant_available`]. It affects only `retry`.
    #[must_use]
    pub fn with_participant_available(self, is_available: bool) -> Self {
        if let Self::Retry(later) = &self {
            store_availability(&later.reason, is_available);
        }
        self
    }
}

/// Stores `is_available` in the refinements of the answer that has `reason`.
fn store_availability(reason: &str, is_available: bool) {
    refinement::update_by_reason(reason, |stored| {
        stored.is_participant_available = Some(is_available)
    });
}

fn build_later(reason: String, delay: Option<Duration>) -> Later {
    Later { reason, delay_ms: delay.map(to_milliseconds) }
}

/// Converts `duration` to milliseconds, saturating at `u64::MAX`.
pub(crate) fn to_milliseconds(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}
