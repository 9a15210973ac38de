//! Collects the journal entries and other effects of one transition.

use crate::{
    Call, DueCall, JournalEntry, JournalEvent, PhaseProgress, StateChange, StepEvent, StepIndex,
    Timestamp, Transaction, step_status_sets::StepStatusSets,
};

/// The work that a transition leaves for its driver.
#[derive(Debug, Default)]
pub struct Effects {
    /// Entries that must be durable before the driver acts on any other field.
    pub entries: Vec<JournalEntry>,
    pub state_changes: Vec<StateChange>,
    pub calls: Vec<Call>,
    /// Calls that are due, but that the transition's call filter did not admit.
    pub blocked_calls: Vec<DueCall>,
    /// When to run another transition if no event arrives first. `None` if no timer is needed.
    pub wake_at: Option<Timestamp>,
}

/// A transaction at the fixed time `now`. It is changed only by recording events, so `effects`
/// has an entry for every change.
pub(super) struct Recorder<'a> {
    pub transaction: &'a mut Transaction,
    pub now: Timestamp,
    pub effects: Effects,
}

impl Recorder<'_> {
    /// Records `event` for the step at index `step`. See [`Self::record_event`].
    pub fn record_step_event(&mut self, step: StepIndex, event: StepEvent) {
        self.record_event(JournalEvent::Step(step, event));
    }

    /// Applies `event` to the transaction, and adds its entry and any state change to the effects.
    pub fn record_event(&mut self, event: JournalEvent) {
        let entry = JournalEntry { at: self.now, event };
        self.effects.state_changes.extend(self.transaction.apply(&entry));
        self.effects.entries.push(entry);
    }

    /// Sets `wake_at` to `time`, unless it is already earlier.
    pub fn schedule_wake_up(&mut self, time: Timestamp) {
        self.effects.wake_at = Some(self.effects.wake_at.map_or(time, |other| other.min(time)));
    }

    /// Whether the transaction has a deadline, and it has passed.
    pub fn is_overdue(&self) -> bool {
        self.transaction.plan.deadline().is_some_and(|deadline| self.now >= deadline)
    }

    /// The transaction's steps, grouped by status.
    pub fn status_sets(&self) -> &StepStatusSets {
        &self.transaction.progress.status_sets
    }

    /// The phase of `step` that has begun and not yet succeeded, if there is one.
    pub fn phase_progress(&self, step: StepIndex) -> Option<&PhaseProgress> {
        self.transaction.progress.steps[step].current_phase.as_deref()
    }
}
