//! Why a commit, a rollback or a repair is refused.

use crate::{Attempt, Phase, State, Timestamp};

/// Why a commit, rollback or repair is refused in the transaction's current state.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    #[error(
        "the opposite was already decided, and the transaction is {0}; start a new transaction"
    )]
    Decided(State),
    #[error("the pivot step may have taken effect, and its outcome is the decision; wait for it")]
    PivotInDoubt,
    #[error(
        "the store lost part of this transaction's history, and it may have been decided already; \
         wait until it is reconciled, or until it parks and an operator decides it"
    )]
    Unreconciled,
    #[error(transparent)]
    RepairRefused(#[from] RepairError),
}

/// Why a repair action is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RepairError {
    #[error(
        "step {step} changed after it was read (expected {}, found {}); read it again and retry",
        format_attempt(*.expected),
        format_attempt(*.actual)
    )]
    StaleAttempt {
        /// The step's name.
        step: String,
        /// The attempt that the operator saw.
        expected: Option<Attempt>,
        /// The step's attempt now. `None` if it has none, or is about to be cancelled.
        actual: Option<Attempt>,
    },
    #[error("a call of the step is in flight; wait for its answer, or pause the participant")]
    InFlight,
    #[error("the step is not parked; wait until it is")]
    NotParked,
    #[error("the step waits for a lock; settle the transaction that holds it")]
    WaitsForLock,
    #[error("the step is known to have had no effect; retry it instead")]
    NotInDoubt,
    #[error("the step's last request could take effect until {0}; check again after that")]
    Settling(Timestamp),
    #[error(
        "the step's input has, or may have, taken effect; only an input that was never applied \
         can be amended"
    )]
    MayHaveApplied,
    #[error(
        "cannot move step {step}: it is compensating an unconfirmed {phase}, and the target \
         version does not declare {phase} and compensate idempotent"
    )]
    UnconfirmedCompensation {
        /// The step's name.
        step: String,
        /// The step's action.
        phase: Phase,
    },
    #[error(
        "the step failed and may have left a partial effect; complete or remove that by hand, \
         then use mark-applied or mark-not-applied"
    )]
    PartialEffect,
    #[error(
        "the store lost the transaction's decision; find out what its caller was told, then run \
         `assent tx commit` or `assent tx rollback`"
    )]
    DecisionLost,
}

/// Formats `attempt` for an error message, such as `commit attempt 2`.
fn format_attempt(attempt: Option<Attempt>) -> String {
    match attempt {
        Some((phase, attempt_count)) => format!("{phase} attempt {attempt_count}"),
        None => "no phase in progress".into(),
    }
}
