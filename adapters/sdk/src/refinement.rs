//! The values of the `refinements` export for the current call.
//!
//! The WIT variants have no field for them, so they are stored here, keyed by the
//! answer's reason. An answer that the adapter creates and discards thus does not
//! refine an answer with another reason.

use std::cell::RefCell;
use std::time::Duration;

use crate::{Later, Outcome, Resolution};

thread_local! {
    static BY_REASON: RefCell<Vec<(String, Refinements)>> = const { RefCell::new(Vec::new()) };
}

/// What the `refinements` export returns to the host after one call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Refinements {
    /// Set by [`Outcome::failed`].
    pub has_failed: bool,
    /// Set by [`Outcome::rejected`].
    pub is_rejected: bool,
    /// The minimum delay after an `unknown`. A `retry` has its own field for it.
    pub retry_delay: Option<Duration>,
    /// Set by [`Outcome::with_participant_available`] and its equivalents.
    pub is_participant_available: Option<bool>,
}

impl Refinements {
    /// Returns the refinements stored for `outcome`. `applied` and `refused` have none.
    pub(crate) fn from_outcome(outcome: &Outcome) -> Self {
        match outcome {
            Outcome::Unknown(reason) => get_by_reason(reason),
            Outcome::Retry(later) => Self::from_retry(later),
            Outcome::Applied(_) | Outcome::Refused(_) => Self::default(),
        }
    }

    /// Returns the refinements stored for `resolution`. Only `retry` has any.
    pub(crate) fn from_resolution(resolution: &Resolution) -> Self {
        match resolution {
            Resolution::Retry(later) => Self::from_retry(later),
            _ => Self::default(),
        }
    }

    /// Returns the refinements of a `retry`, which has only the participant's availability.
    fn from_retry(later: &Later) -> Self {
        let Self { is_participant_available, .. } = get_by_reason(&later.reason);
        Self { is_participant_available, ..Self::default() }
    }
}

/// Returns the refinements of the answer that has `reason`, or the defaults.
fn get_by_reason(reason: &str) -> Refinements {
    BY_REASON.with_borrow(|entries| {
        let entry = entries.iter().find(|(key, _)| key == reason);
        entry.map(|(_, refinements)| *refinements).unwrap_or_default()
    })
}

/// Applies `update` to the refinements of the answer that has `reason`.
pub(crate) fn update_by_reason(reason: &str, update: impl FnOnce(&mut Refinements)) {
    BY_REASON.with_borrow_mut(|entries| {
        let index = entries.iter().position(|(key, _)| key == reason).unwrap_or_else(|| {
            entries.push((reason.to_owned(), Refinements::default()));
            entries.len() - 1
        });
        update(&mut entries[index].1);
    });
}

/// Discards all stored refinements, at the start of a call.
pub(crate) fn clear_all() {
    BY_REASON.with_borrow_mut(Vec::clear);
}
