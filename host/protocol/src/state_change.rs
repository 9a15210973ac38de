//! State changes as they are published to event sinks. They hold names and codes, never a payload.
//!
//! They are derived from the journal alone, so replaying a journal yields the same changes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Decision, JournalEntry, JournalEvent, ParkReason, Plan, Progress, State, StepEvent, StepIndex,
    StepProgress, StepState, Timestamp,
};

/// A publishable change of a transaction or step. [`Self::to_event`] gives its external form.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateChange {
    /// The position among the transaction's state changes, from 1.
    pub sequence: u32,
    pub(crate) at: Timestamp,
    pub(crate) event_type: EventType,
    pub(crate) state: State,
    pub(crate) step: Option<StepIndex>,
    pub(crate) park_reason: Option<ParkReason>,
    pub(crate) compensation_required: bool,
}

/// The kind of a state change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventType {
    TransactionStarted,
    TransactionPrepared,
    TransactionCommitting,
    TransactionCommitted,
    TransactionRollingBack,
    TransactionRolledBack,
    ParticipantPrepared,
    ParticipantCommitted,
    ParticipantCompensated,
    ParticipantRefused,
    ParticipantSkipped,
    ParticipantParked,
}

impl std::fmt::Display for EventType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl StateChange {
    /// The first state change, `TransactionStarted`, of a transaction with `plan`.
    pub fn from_plan(plan: &Plan) -> Self {
        Self {
            sequence: 1,
            at: plan.created_at,
            event_type: EventType::TransactionStarted,
            state: State::Active,
            step: None,
            park_reason: None,
            compensation_required: false,
        }
    }

    /// The state change that `entry` made, or `None` if it made none that is published. `progress`
    /// is the state after `entry`, and `state_before` is the earlier state of the entry's step.
    pub(crate) fn from_entry(
        entry: &JournalEntry,
        state_before: Option<StepState>,
        progress: &Progress,
    ) -> Option<Self> {
        let step = entry.event.step_index();
        let step_after = step.map(|index| &progress.steps[index]);
        let event_type = match &entry.event {
            JournalEvent::Prepared => EventType::TransactionPrepared,
            JournalEvent::Decided(Decision::Commit) => EventType::TransactionCommitting,
            JournalEvent::Decided(_) => EventType::TransactionRollingBack,
            JournalEvent::Finished if progress.is_aborted() => EventType::TransactionRolledBack,
            JournalEvent::Finished => EventType::TransactionCommitted,
            JournalEvent::Step(
                _,
                StepEvent::Parked(Some(_)) | StepEvent::LockTimedOut(_) | StepEvent::DecisionLost,
            ) => EventType::ParticipantParked,
            _ => match step_after
                .map(|step| step.state)
                .filter(|state| Some(*state) != state_before)?
            {
                StepState::Prepared => EventType::ParticipantPrepared,
                StepState::Committed => EventType::ParticipantCommitted,
                StepState::Compensated => EventType::ParticipantCompensated,
                StepState::Refused => EventType::ParticipantRefused,
                StepState::Skipped => EventType::ParticipantSkipped,
                _ => return None,
            },
        };
        Some(Self {
            sequence: progress.last_event_sequence + 1,
            at: entry.at,
            event_type,
            state: progress.state(),
            step,
            park_reason: step_after.and_then(StepProgress::park_reason),
            compensation_required: progress.is_aborted()
                && progress.steps.iter().any(StepProgress::may_have_had_effect),
        })
    }
}
