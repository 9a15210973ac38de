//! A test model of a participant, which simulations and the model checker use as their oracle.
//!
//! This module is test support. It is public only so that the simulation crate can use it.

use crate::{Idempotence, Mode, Phase};

/// The effects that a simulated participant has applied for one step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ledger {
    /// The applied phases in order, with any duplicates.
    pub effects: Vec<Phase>,
    /// A compensation arrived first, and keeps the action from ever having an effect.
    is_action_blocked: bool,
}

impl Ledger {
    /// Applies a request for `phase` of a step in `mode`, deduplicating only as far as `idempotent`
    /// guarantees. Returns whether the request had an effect.
    pub fn apply_request(&mut self, mode: Mode, idempotent: Idempotence, phase: Phase) -> bool {
        self.is_action_blocked |= phase == Phase::Compensate
            && self.effects.is_empty()
            && [mode.action_phase(), phase].iter().all(|phase| idempotent.contains(*phase));
        let is_ignored =
            self.is_action_blocked || idempotent.contains(phase) && self.has_effect(phase);
        self.effects.extend((!is_ignored).then_some(phase));
        !is_ignored
    }

    /// Whether `resolve` reports `phase` as applied. A compensation that blocked its action counts.
    pub fn reports_applied(&self, phase: Phase) -> bool {
        self.has_effect(phase) || self.is_action_blocked && phase == Phase::Compensate
    }

    /// Whether `phase` has been applied at least once.
    pub fn has_effect(&self, phase: Phase) -> bool {
        self.effects.contains(&phase)
    }

    /// Whether the effects are correct for a finished step in `mode`: each forward phase exactly
    /// once if `is_committed`, and otherwise either none or the action and its compensation.
    pub fn matches_outcome(&self, mode: Mode, is_committed: bool) -> bool {
        match (is_committed, mode) {
            (true, Mode::TwoPhase) => self.effects == [Phase::Prepare, Phase::Commit],
            (true, _) => self.effects == [Phase::Commit],
            (false, _) => {
                self.effects.is_empty()
                    || mode.is_voting() && self.effects == [mode.action_phase(), Phase::Compensate]
            }
        }
    }
}
