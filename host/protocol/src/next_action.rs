//! The rules for when a phase is repeated, resolved, compensated or stopped.

use crate::{Decision, Idempotence, Mode, Phase, PhaseProgress};

/// What a step that has begun a phase needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextAction {
    Attempt(Phase),
    Resolve,
    /// Compensate an action that may or may not have taken effect.
    CompensateUnconfirmed,
    /// The transaction aborted, and the step has nothing to compensate.
    Cancel,
    /// The phase was refused, and is retried only if an operator requests it.
    Stop,
}

impl NextAction {
    /// Chooses the action for a step in `mode` whose current phase is `phase_progress`.
    /// `idempotent` is what its participant declares, and `decision` is that of its transaction.
    pub(crate) fn choose(
        mode: Mode,
        idempotent: Idempotence,
        phase_progress: &PhaseProgress,
        decision: Option<Decision>,
    ) -> Self {
        let is_idempotent = idempotent.contains(phase_progress.phase);
        let is_aborted = matches!(decision, Some(Decision::Abort(_)));
        let in_doubt = phase_progress.in_doubt_until.is_some();
        if is_aborted && phase_progress.phase != Phase::Compensate {
            // A compensation may overtake its action only if it also blocks that action.
            return match in_doubt {
                false => Self::Cancel,
                true if phase_progress.has_failed => Self::CompensateUnconfirmed,
                true if idempotent.blocks_late_action(phase_progress.phase) => {
                    Self::CompensateUnconfirmed
                }
                true => Self::Resolve,
            };
        }
        // `resolve` cannot describe a partial effect, so only a repeat or an operator can continue.
        if phase_progress.has_failed {
            let may_repeat = is_idempotent && !phase_progress.is_refused;
            return if may_repeat { Self::Attempt(phase_progress.phase) } else { Self::Stop };
        }
        // A refusal covers only its own attempt, and a pivot cannot be compensated as a precaution.
        let pivot_refused = phase_progress.is_refused && mode == Mode::Pivot;
        if in_doubt && (!is_idempotent || pivot_refused) {
            return Self::Resolve;
        }
        // An operator may apply refused work manually, so only an idempotent phase is retried.
        let repeatable = is_idempotent && phase_progress.attempt_count > 0;
        if phase_progress.is_refused && !(repeatable && decision.is_some()) {
            return Self::Stop;
        }
        Self::Attempt(phase_progress.phase)
    }
}
