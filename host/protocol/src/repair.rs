//! The actions that an operator may apply to a step, and their preconditions.
//!
//! An action only changes the recorded state of one step. The normal transition rules then choose
//! the next call, so no action can reverse a decision or cause an unsafe repeat.

use crate::{
    Attempt, CallState, NextAction, ParkReason, Phase, PinnedParticipant, RepairAction,
    RepairError, StepIndex, Timestamp, Transaction,
};

/// An operator's actions on one transaction, which are applied atomically.
#[derive(Clone, Debug)]
pub struct Repair {
    pub operator: String,
    pub reason: String,
    /// Each action, after its step index and the attempt that the operator saw on that step.
    pub actions: Vec<(StepIndex, Option<Attempt>, RepairAction)>,
}

impl Repair {
    /// Checks that every action is allowed on `transaction` at `now`, and returns the first
    /// refusal.
    pub fn check(&self, transaction: &Transaction, now: Timestamp) -> Result<(), RepairError> {
        self.actions.iter().try_for_each(|&(index, expected, ref repair_action)| {
            let actual = transaction.progress.steps[index].current_attempt();
            // This also keeps an action that is submitted twice from applying to a later attempt.
            if transaction.progress.finished || actual != expected {
                let step = transaction.plan.steps()[index].name.clone();
                return Err(RepairError::StaleAttempt { step, expected, actual });
            }
            check_action(transaction, index, repair_action, now)
        })
    }
}

/// Checks that `repair_action` is safe to apply to step `index` of `transaction` at `now`.
fn check_action(
    transaction: &Transaction,
    index: StepIndex,
    repair_action: &RepairAction,
    now: Timestamp,
) -> Result<(), RepairError> {
    let awaits_decision = transaction.progress.steps[index].awaits_decision;
    let Some(phase_progress) = &transaction.progress.steps[index].current_phase else {
        return match repair_action {
            RepairAction::Move(_) => Ok(()),
            _ if awaits_decision => Err(RepairError::DecisionLost),
            _ => Err(RepairError::NotParked),
        };
    };
    let step = &transaction.plan.steps()[index];
    let action = step.mode.action_phase();
    let is_idempotent =
        transaction.plan.participants[index].idempotent.contains(phase_progress.phase);
    let is_unconfirmed_compensation = phase_progress.phase == Phase::Compensate
        && transaction.progress.steps[index].output.is_none();
    Err(match (repair_action, phase_progress.in_doubt_until) {
        _ if !matches!(phase_progress.call_state, CallState::Idle { .. }) => RepairError::InFlight,
        (RepairAction::Move(target), _)
            if is_unconfirmed_compensation && !target.idempotent.blocks_late_action(action) =>
        {
            RepairError::UnconfirmedCompensation { step: step.name.clone(), phase: action }
        }
        (RepairAction::Move(_), _) => return Ok(()),
        _ if phase_progress.park_reason == Some(ParkReason::LockHeld) => RepairError::WaitsForLock,
        _ if transaction.get_next_action(index, phase_progress) == NextAction::Cancel => {
            let expected = transaction.progress.steps[index].current_attempt();
            RepairError::StaleAttempt { step: step.name.clone(), expected, actual: None }
        }
        (RepairAction::Retry, _) if awaits_decision => RepairError::DecisionLost,
        _ if awaits_decision && phase_progress.park_reason.is_none() => RepairError::DecisionLost,
        (RepairAction::Retry, _) if phase_progress.has_failed && !is_idempotent => {
            RepairError::PartialEffect
        }
        (RepairAction::Retry, _) => return Ok(()),
        _ if phase_progress.park_reason.is_none() => RepairError::NotParked,
        (RepairAction::MarkNotApplied, None) => RepairError::NotInDoubt,
        (RepairAction::MarkNotApplied, Some(until)) if now < until => RepairError::Settling(until),
        // After a restore, only an operator may know the values that the step had bound.
        (RepairAction::Amend(_), _)
            if transaction.bind_input(index).is_err()
                || transaction.evaluate_condition(index).is_err() =>
        {
            return Ok(());
        }
        (RepairAction::Amend(_), in_doubt_until)
            if in_doubt_until.is_some() || phase_progress.phase != action =>
        {
            RepairError::MayHaveApplied
        }
        _ => return Ok(()),
    })
}

/// The participant version to pin when step `index` of `transaction` is moved to `target`,
/// adjusted so that requests sent and locks taken by the current version stay safe.
pub(crate) fn compute_moved_participant(
    transaction: &Transaction,
    index: StepIndex,
    mut target: PinnedParticipant,
) -> PinnedParticipant {
    // A repeat is harmless only if the version that sent the first request agrees.
    if transaction.progress.steps[index]
        .current_phase
        .as_ref()
        .is_some_and(|phase_progress| phase_progress.in_doubt_until.is_some())
    {
        target.idempotent =
            target.idempotent.intersect(transaction.plan.participants[index].idempotent);
    }
    // The locks that the earlier version took are released only if this stays set.
    target.uses_locks = target.uses_locks.or(transaction.plan.participants[index].uses_locks);
    target
}
