//! The state of one step, derived by applying its journal events in order.

use crate::{
    CallKind, ErrorCode, Json, Mode, Outcome, ParkReason, Phase, PinnedParticipant, Reason,
    RepairAction, Reply, Resolution, StepEvent, StepState, Timestamp,
};

/// A phase that has begun, and how often it has been attempted.
pub type Attempt = (Phase, u32);

/// The state of one step that results from the journal.
#[derive(Clone, Debug, PartialEq)]
pub struct StepProgress {
    pub state: StepState,
    /// The output of the step's action, which is its first phase.
    pub output: Option<Json>,
    /// The output of a two-phase step's `commit`.
    pub commit_output: Option<Json>,
    pub last_error: Option<Reason>,
    /// The input that an operator supplied to replace the step's own.
    pub amended_input: Option<Json>,
    /// The phase that has begun and not yet succeeded.
    pub current_phase: Option<Box<PhaseProgress>>,
    /// The transaction is parked on this step until its lost decision is given.
    pub(crate) awaits_decision: bool,
    pub updated_at: Timestamp,
}

/// The state of a phase that has begun and not yet succeeded.
#[derive(Clone, Debug, PartialEq)]
pub struct PhaseProgress {
    pub phase: Phase,
    pub call_state: CallState,
    pub attempt_count: u32,
    pub first_attempt_at: Timestamp,
    /// Set while some attempt may have had an effect: the time from which a `resolve` result of
    /// "not applied" is conclusive.
    pub in_doubt_until: Option<Timestamp>,
    pub park_reason: Option<ParkReason>,
    /// The latest attempt was refused or rejected.
    pub is_refused: bool,
    /// An attempt failed permanently, and may have left a partial effect.
    pub has_failed: bool,
    /// The phase began with [`StepEvent::BeganInDoubt`].
    pub(crate) began_in_doubt: bool,
    /// The number of attempts that returned no definite answer.
    pub(crate) failure_count: u32,
    /// The number of consecutive `resolve` calls that returned no answer.
    pub(crate) resolve_failure_count: u32,
    /// How often `resolve` has returned "not applied" since the latest attempt.
    pub(crate) not_applied_count: u32,
}

/// Which call of a phase is in flight. If none is, `until` is the earliest time for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallState {
    Attempting { send_by: Timestamp },
    Resolving { started_at: Timestamp },
    Idle { until: Timestamp },
}

impl PhaseProgress {
    /// The kind of the call in flight, or `None` if the phase is idle.
    pub(crate) fn call_in_flight(&self) -> Option<CallKind> {
        match self.call_state {
            CallState::Attempting { .. } => Some(CallKind::Attempt),
            CallState::Resolving { .. } => Some(CallKind::Resolve),
            CallState::Idle { .. } => None,
        }
    }
}

impl StepProgress {
    /// The state of a step that has not begun, in a transaction created at `created_at`.
    pub(crate) fn new(created_at: Timestamp) -> Self {
        Self {
            state: StepState::Pending,
            output: None,
            commit_output: None,
            last_error: None,
            amended_input: None,
            current_phase: None,
            awaits_decision: false,
            updated_at: created_at,
        }
    }

    /// The current phase with its attempt count, or `None` if no phase is in progress.
    pub fn current_attempt(&self) -> Option<Attempt> {
        self.current_phase
            .as_ref()
            .map(|phase_progress| (phase_progress.phase, phase_progress.attempt_count))
    }

    /// Why the step is parked, or `None` if it is not.
    pub fn park_reason(&self) -> Option<ParkReason> {
        let get_phase_reason = || self.current_phase.as_ref()?.park_reason;
        self.awaits_decision.then_some(ParkReason::DecisionLost).or_else(get_phase_reason)
    }

    /// Whether the step ended as refused, or the latest attempt of its current phase was refused.
    pub fn is_refused(&self) -> bool {
        self.state == StepState::Refused
            || self.current_phase.as_ref().is_some_and(|current_phase| current_phase.is_refused)
    }

    /// Whether the action succeeded or was skipped, so that dependent steps may start.
    pub(crate) fn has_completed_action(&self) -> bool {
        self.output.is_some() || self.state == StepState::Skipped
    }

    /// Whether the step is cancelled, compensated, refused or skipped.
    pub fn has_nothing_to_compensate(&self) -> bool {
        use StepState::{Cancelled, Compensated, Refused, Skipped};
        matches!(self.state, Cancelled | Compensated | Refused | Skipped)
    }

    /// Whether the action was applied, is in flight or is in doubt.
    pub(crate) fn may_have_had_effect(&self) -> bool {
        self.output.is_some()
            || matches!(self.state, StepState::Compensating | StepState::Compensated)
            || self.current_phase.as_ref().is_some_and(|phase_progress| {
                phase_progress.in_doubt_until.is_some()
                    || matches!(phase_progress.call_state, CallState::Attempting { .. })
            })
    }

    /// Updates this step, which has `mode` and calls `participant`, with `event` recorded at `at`.
    pub(crate) fn apply_event(
        &mut self,
        at: Timestamp,
        event: &StepEvent,
        mode: Mode,
        participant: &PinnedParticipant,
    ) {
        self.updated_at = at;
        match event {
            StepEvent::Attempted { phase, send_by } => {
                let current_phase = self.begin_phase(*phase, at);
                current_phase.call_state = CallState::Attempting { send_by: *send_by };
                if current_phase.attempt_count == 0 {
                    current_phase.first_attempt_at = at;
                }
                current_phase.attempt_count += 1;
                current_phase.not_applied_count = 0;
                current_phase.is_refused = false;
            }
            StepEvent::ResolveStarted => {
                self.current_phase_mut().call_state = CallState::Resolving { started_at: at }
            }
            StepEvent::Replied { reply, .. } => match reply.output() {
                Some(output) => self.record_success(output.clone(), mode),
                None => self.record_failure(at, reply, mode, participant),
            },
            StepEvent::ConfirmedNotApplied => self.current_phase_mut().in_doubt_until = None,
            StepEvent::BackedOff { until } => {
                self.current_phase_mut().call_state = CallState::Idle { until: *until };
            }
            StepEvent::Parked(reason) => self.current_phase_mut().park_reason = *reason,
            StepEvent::Skipped => self.state = StepState::Skipped,
            StepEvent::BindingFailed(reason) => {
                self.begin_phase(mode.action_phase(), at).is_refused = true;
                self.last_error = Some(reason.clone());
            }
            StepEvent::LockTimedOut(reason) => {
                self.begin_phase(mode.action_phase(), at).park_reason = Some(ParkReason::LockHeld);
                self.last_error = Some(reason.clone());
            }
            StepEvent::Repaired { action, .. } => self.apply_repair(action, at, mode),
            StepEvent::FoundApplied { phase, output } => {
                self.begin_phase(*phase, at);
                self.record_success(output.clone(), mode);
            }
            StepEvent::BeganInDoubt(phase) => self.begin_phase(*phase, at).began_in_doubt = true,
            StepEvent::DecisionLost => self.awaits_decision = true,
            StepEvent::Cancelled => {
                let refused =
                    self.current_phase.take().is_some_and(|current_phase| current_phase.is_refused);
                self.state = if refused { StepState::Refused } else { StepState::Cancelled };
            }
        }
    }

    /// Applies `repair_action`, recorded at `at`, to this step, whose mode is `mode`.
    fn apply_repair(&mut self, repair_action: &RepairAction, at: Timestamp, mode: Mode) {
        match repair_action {
            RepairAction::Move(_) => return,
            RepairAction::MarkApplied(output) => return self.record_success(output.clone(), mode),
            RepairAction::MarkNotApplied => {
                let phase_progress = self.current_phase_mut();
                phase_progress.in_doubt_until = None;
                phase_progress.has_failed = false;
            }
            RepairAction::Retry => self.current_phase_mut().is_refused = false,
            RepairAction::Amend(input) => {
                self.amended_input = Some(input.clone());
                self.current_phase_mut().is_refused = false;
            }
        }
        let phase_progress = self.current_phase_mut();
        phase_progress.park_reason = None;
        phase_progress.failure_count = 0;
        phase_progress.resolve_failure_count = 0;
        phase_progress.not_applied_count = 0;
        phase_progress.call_state = CallState::Idle { until: at };
        // A binding failure stopped the step before any attempt, so evaluate its pointers again.
        if phase_progress.attempt_count == 0 && !phase_progress.began_in_doubt {
            self.state = StepState::Pending;
            self.current_phase = None;
        }
    }

    /// Makes `phase` the current phase, starting at `at` unless it already is, and returns it.
    fn begin_phase(&mut self, phase: Phase, at: Timestamp) -> &mut PhaseProgress {
        self.state = match phase {
            Phase::Prepare => StepState::Preparing,
            Phase::Commit => StepState::Committing,
            Phase::Compensate => StepState::Compensating,
        };
        self.current_phase.take_if(|current_phase| current_phase.phase != phase);
        self.current_phase.get_or_insert_with(|| {
            Box::new(PhaseProgress {
                phase,
                call_state: CallState::Idle { until: at },
                attempt_count: 0,
                first_attempt_at: at,
                in_doubt_until: None,
                park_reason: None,
                is_refused: false,
                has_failed: false,
                began_in_doubt: false,
                failure_count: 0,
                resolve_failure_count: 0,
                not_applied_count: 0,
            })
        })
    }

    /// Ends the current phase as applied, and keeps `output` unless the phase is a compensation.
    fn record_success(&mut self, output: Json, mode: Mode) {
        let phase = self.current_phase_mut().phase;
        self.current_phase = None;
        self.state = match phase {
            Phase::Prepare => StepState::Prepared,
            Phase::Commit => StepState::Committed,
            Phase::Compensate => StepState::Compensated,
        };
        if phase == mode.action_phase() {
            self.output = Some(output);
        } else if phase == Phase::Commit {
            self.commit_output = Some(output);
        }
    }

    /// Updates the current phase for a `reply`, received at `at`, that did not report success:
    /// its in-doubt time, refusal flags and failure counts.
    fn record_failure(
        &mut self,
        at: Timestamp,
        reply: &Reply,
        mode: Mode,
        participant: &PinnedParticipant,
    ) {
        if let Some(reason) = reply.reason() {
            self.last_error = Some(reason.clone());
        }
        let current_phase = self.current_phase_mut();
        let error_code = reply.reason().map(|reason| reason.code);
        if reply.has_failed() && current_phase.phase == mode.action_phase() {
            current_phase.has_failed = true;
            current_phase.is_refused = true;
            // The participant has answered this attempt, so only earlier ones can still apply.
            current_phase.in_doubt_until = current_phase.in_doubt_until.max(Some(at));
        } else if reply.is_rejected() {
            // The answer closed the exchange, so `settle` counts from now.
            current_phase.in_doubt_until =
                current_phase.in_doubt_until.max(Some(at + participant.policy.settle));
        } else if let (Reply::Outcome(Outcome::Unknown(_)), CallState::Attempting { send_by }) =
            (reply, current_phase.call_state)
        {
            // After a crash, the time at which the connection closed is unknown.
            let max_open_duration = match error_code {
                Some(ErrorCode::Interrupted) => {
                    participant.get_reply_timeout(mode, current_phase.phase)
                }
                _ => participant.policy.call_timeout,
            };
            // Counted from now too, in case the clock jumped while the call was in flight.
            let settled_at = at.max(send_by + max_open_duration) + participant.policy.settle;
            current_phase.in_doubt_until = current_phase.in_doubt_until.max(Some(settled_at));
        }
        match reply {
            _ if reply.rules_out_repeat() => current_phase.is_refused = true,
            // A restart, or a wait for a limit, a breaker or a lock, is not a failure of the step.
            _ if matches!(
                error_code,
                Some(
                    ErrorCode::Interrupted
                        | ErrorCode::Busy
                        | ErrorCode::BreakerOpen
                        | ErrorCode::LockHeld
                )
            ) => {}
            Reply::Outcome(_) => current_phase.failure_count += 1,
            Reply::Resolution(Resolution::NotApplied) => {
                current_phase.not_applied_count += 1;
                current_phase.resolve_failure_count = 0;
            }
            Reply::Resolution(_) => current_phase.resolve_failure_count += 1,
        }
        current_phase.call_state = CallState::Idle { until: at };
    }

    /// The phase in progress. Panics if there is none.
    pub(crate) fn current_phase_mut(&mut self) -> &mut PhaseProgress {
        self.current_phase
            .as_mut()
            .expect("this journal entry requires a step with a current phase")
    }
}
