//! Converts views and events to their gRPC messages.

use assent_protocol::{
    CommitBy, Json, Mode, Reason, State, StepState, Timestamp, TransactionEvent,
};

use crate::{
    history::HistoryEntry,
    proto::{self, ParticipantState, TransactionState},
    view::{ListedView, StepView, TransactionView},
};

/// Each transaction state with its protobuf value.
pub(super) const STATE_MAPPING: [(State, TransactionState); 7] = [
    (State::Active, TransactionState::StateActive),
    (State::Prepared, TransactionState::StatePrepared),
    (State::Committing, TransactionState::StateCommitting),
    (State::Committed, TransactionState::StateCommitted),
    (State::RollingBack, TransactionState::StateRollingBack),
    (State::RolledBack, TransactionState::StateRolledBack),
    (State::Timeout, TransactionState::StateTimeout),
];

/// Returns the protobuf number of `state`.
fn convert_state(state: State) -> i32 {
    STATE_MAPPING.iter().find(|pair| pair.0 == state).map_or(0, |pair| pair.1.into())
}

/// Returns `time` in milliseconds since the Unix epoch, or 0 for `None`.
fn to_millis_or_zero(time: Option<Timestamp>) -> i64 {
    time.map_or(0, |time| time.0)
}

fn to_string_or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl From<TransactionView> for proto::TransactionStatus {
    fn from(view: TransactionView) -> Self {
        Self {
            transaction_id: view.id.to_string(),
            state: convert_state(view.state),
            participants: view.steps.into_iter().map(Into::into).collect(),
            created_at: view.created_at.0,
            updated_at: view.updated_at.0,
            parked: view.parked,
            description: to_string_or_empty(view.description),
            deadline: to_millis_or_zero(view.deadline),
            abort_reason: to_string_or_empty(view.abort_reason),
            history: view.history.into_iter().flatten().map(Into::into).collect(),
            caller: view.caller,
            flow: to_string_or_empty(view.flow),
            waiting: to_string_or_empty(view.waiting),
            payloads_omitted: view.payloads_omitted,
            commit: match view.commit {
                CommitBy::Auto => proto::CommitBy::Auto.into(),
                CommitBy::Manual => proto::CommitBy::Manual.into(),
            },
        }
    }
}

impl From<ListedView> for proto::TransactionStatus {
    fn from(ListedView { summary, parked_steps }: ListedView) -> Self {
        let parked_steps = parked_steps.into_iter().map(|step| proto::ParticipantStatus {
            service_name: step.participant,
            name: step.name,
            parked: true,
            parked_reason: step.parked_reason.to_string(),
            last_error: step.last_error.map(Into::into),
            ..Default::default()
        });
        Self {
            transaction_id: summary.id.to_string(),
            state: convert_state(summary.state),
            created_at: summary.created_at.0,
            updated_at: summary.updated_at.0,
            parked: summary.parked,
            caller: summary.caller,
            participants: parked_steps.collect(),
            ..Self::default()
        }
    }
}

impl From<TransactionEvent<'_>> for proto::TransactionEvent {
    fn from(event: TransactionEvent) -> Self {
        Self {
            id: event.id,
            version: event.version,
            event_type: event.event_type.to_string(),
            timestamp: event.timestamp.0,
            transaction_id: event.transaction_id.into(),
            sequence: event.sequence,
            state: convert_state(event.state),
            participant_id: to_string_or_empty(event.participant_id),
            details: Some(proto::transaction_event::Details {
                caller: event.details.caller.into(),
                flow: to_string_or_empty(event.details.flow),
                step: to_string_or_empty(event.details.step),
                parked_reason: to_string_or_empty(event.details.parked_reason),
                compensation_required: event.details.compensation_required,
            }),
        }
    }
}

impl From<StepView> for proto::ParticipantStatus {
    fn from(step: StepView) -> Self {
        let mode = match step.mode {
            Mode::TwoPhase => proto::StepMode::ModeTwoPhase,
            Mode::Saga => proto::StepMode::ModeSaga,
            Mode::Pivot => proto::StepMode::ModePivot,
            Mode::Deferred => proto::StepMode::ModeDeferred,
        };
        let work = step.work.as_ref();
        Self {
            state: convert_step_state(&step).into(),
            service_name: step.participant,
            resource_id: to_string_or_empty(step.resource_id),
            updated_at: step.updated_at.0,
            name: step.name,
            mode: mode.into(),
            operation: step.operation,
            step_state: step.state.to_string(),
            output_json: to_string_or_empty(step.output.as_ref().map(Json::as_str)),
            commit_output_json: to_string_or_empty(step.commit_output.as_ref().map(Json::as_str)),
            parked: step.parked,
            input_json: to_string_or_empty(step.input.as_ref().map(Json::as_str)),
            parked_reason: to_string_or_empty(step.parked_reason),
            last_error: step.last_error.map(Into::into),
            attempts: work.map_or(0, |work| work.attempts),
            in_doubt: work.is_some_and(|work| work.in_doubt),
            next_action: to_string_or_empty(work.map(|work| &work.next)),
            next_at: to_millis_or_zero(work.and_then(|work| work.next_at)),
        }
    }
}

/// Maps the state, mode and parked flag of `step` to the coarser protobuf state.
fn convert_step_state(step: &StepView) -> ParticipantState {
    let is_two_phase = step.mode == Mode::TwoPhase;
    match step.state {
        StepState::Pending if is_two_phase => ParticipantState::ParticipantPreparePending,
        StepState::Refused if is_two_phase => ParticipantState::ParticipantPrepareFailure,
        StepState::Preparing if step.parked => ParticipantState::ParticipantPrepareFailure,
        StepState::Preparing => ParticipantState::ParticipantPreparePending,
        StepState::Prepared => ParticipantState::ParticipantPrepareSuccess,
        StepState::Refused => ParticipantState::ParticipantCommitFailure,
        StepState::Committing if step.parked => ParticipantState::ParticipantCommitFailure,
        StepState::Pending | StepState::Committing => ParticipantState::ParticipantCommitPending,
        StepState::Committed => ParticipantState::ParticipantCommitSuccess,
        StepState::Compensating if step.parked => ParticipantState::ParticipantRollbackFailure,
        StepState::Compensating => ParticipantState::ParticipantRollbackPending,
        StepState::Compensated | StepState::Cancelled => {
            ParticipantState::ParticipantRollbackSuccess
        }
        StepState::Skipped => ParticipantState::ParticipantSkipped,
    }
}

impl From<Reason> for proto::Reason {
    fn from(reason: Reason) -> Self {
        Self { code: reason.code.to_string(), message: reason.message }
    }
}

impl From<HistoryEntry> for proto::HistoryEntry {
    fn from(entry: HistoryEntry) -> Self {
        Self {
            at: entry.at.0,
            event: entry.event.to_string(),
            step: to_string_or_empty(entry.step),
            phase: to_string_or_empty(entry.phase),
            attempt: entry.attempt.unwrap_or(0),
            detail: to_string_or_empty(entry.detail),
            reason: entry.reason.map(Into::into),
            log: to_string_or_empty(entry.log),
            until: to_millis_or_zero(entry.until),
        }
    }
}
