//! The state of a transaction, derived by applying its journal entries in order. This module
//! records no entries: `transition` does that.

use crate::{
    AbortCause, CallState, Decision, JournalEntry, JournalEvent, Mode, Phase, Plan, Reason,
    Recovery, State, StepEvent, StepIndex, StepProgress, StepState, Timestamp, TransactionId,
    step_status_sets::StepStatusSets,
};

/// The state that results from a transaction's journal entries.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub is_commit_requested: bool,
    /// Every voting step has completed its action.
    pub prepared: bool,
    pub decision: Option<Decision>,
    pub finished: bool,
    /// The transaction holds its locks, or needs none.
    pub locked: bool,
    /// Why the transaction has not acquired its locks.
    pub lock_wait_reason: Option<Reason>,
    /// The number of attempts after the first, summed over all phases.
    pub retry_count: u32,
    /// The sequence number of the latest [`StateChange`](crate::StateChange).
    pub last_event_sequence: u32,
    pub updated_at: Timestamp,
    pub steps: Vec<StepProgress>,
    /// Set once the store may have lost part of the transaction's history.
    pub recovery: Option<Box<Recovery>>,
    /// False in a copy from [`without_payloads`](crate::Transaction::without_payloads).
    pub has_payloads: bool,
    pub(crate) status_sets: StepStatusSets,
}

impl Progress {
    /// The progress of an empty journal, in which every step of `plan` is pending.
    pub(crate) fn new(plan: &Plan) -> Self {
        Self {
            is_commit_requested: false,
            prepared: false,
            decision: None,
            finished: false,
            locked: plan.request.locks.is_empty(),
            lock_wait_reason: None,
            retry_count: 0,
            last_event_sequence: 1,
            updated_at: plan.created_at,
            steps: vec![StepProgress::new(plan.created_at); plan.steps().len()],
            recovery: None,
            has_payloads: true,
            status_sets: StepStatusSets::new(plan),
        }
    }

    /// The state that the API reports.
    pub(crate) fn state(&self) -> State {
        match (self.decision, self.finished) {
            (None, _) if self.prepared => State::Prepared,
            (None, _) => State::Active,
            (Some(Decision::Commit), false) => State::Committing,
            (Some(Decision::Commit), true) => State::Committed,
            (Some(Decision::Abort(_)), false) => State::RollingBack,
            (Some(Decision::Abort(AbortCause::Deadline)), true) => State::Timeout,
            (Some(Decision::Abort(_)), true) => State::RolledBack,
        }
    }

    /// Whether the decision is to abort.
    pub(crate) fn is_aborted(&self) -> bool {
        matches!(self.decision, Some(Decision::Abort(_)))
    }

    /// Applies `entry` of the transaction `id` with `plan`. Panics if it violates a protocol
    /// invariant.
    pub(crate) fn apply_entry(&mut self, id: &TransactionId, plan: &Plan, entry: &JournalEntry) {
        let JournalEntry { at, ref event } = *entry;
        assert!(!self.finished, "{id}: changed after its final state");
        self.updated_at = at;
        match event {
            JournalEvent::CommitRequested => self.is_commit_requested = true,
            JournalEvent::Prepared => self.prepared = true,
            JournalEvent::Finished => self.finished = true,
            JournalEvent::WaitingForLock(reason) => self.lock_wait_reason = Some(reason.clone()),
            JournalEvent::Locked => self.mark_locked(),
            JournalEvent::Decided(decision) => {
                assert!(self.decision.is_none(), "{id}: decided twice");
                self.set_decision(*decision);
            }
            JournalEvent::Restored { epoch, clock_steady_since } => {
                self.begin_recovery(plan, Recovery::new(*epoch, *clock_steady_since, at), at);
            }
            JournalEvent::Surveyed { findings, started_at, next_at } => {
                self.recovery_mut().set_findings(findings, *started_at, *next_at);
            }
            JournalEvent::Reconciled => {
                self.recovery_mut().is_reconciled = true;
                self.unpark_decision();
            }
            JournalEvent::SettleRestarted => self.restart_settle_timers(plan, at),
            &JournalEvent::Step(index, ref event) => {
                let mode = plan.steps()[index].mode;
                if let StepEvent::Attempted { phase, .. } = *event {
                    self.assert_attempt_allowed(id, index, mode, phase);
                    let is_retry = self.steps[index].current_attempt().is_some_and(
                        |(previous_phase, attempt_count)| {
                            previous_phase == phase && attempt_count > 0
                        },
                    );
                    self.retry_count += u32::from(is_retry);
                }
                self.steps[index].apply_event(at, event, mode, &plan.participants[index]);
                if let StepEvent::BeganInDoubt(_) = event {
                    self.put_in_doubt(plan, index, at);
                }
                self.status_sets.update_step(index, &self.steps[index]);
            }
        }
    }

    /// Panics, naming the transaction `id`, unless the decision and the locks allow an attempt of
    /// `phase` of step `index`, whose mode is `mode`.
    fn assert_attempt_allowed(
        &self,
        id: &TransactionId,
        index: StepIndex,
        mode: Mode,
        phase: Phase,
    ) {
        // A lost part of the history may have taken the locks and every vote.
        let is_recovering = self.recovery.is_some();
        let is_allowed = match (self.decision, phase) {
            (None, phase) => phase == mode.action_phase() && mode != Mode::Deferred,
            (Some(Decision::Commit), Phase::Prepare) => is_recovering,
            (Some(Decision::Commit), phase) => phase == Phase::Commit,
            (Some(Decision::Abort(_)), phase) => phase == Phase::Compensate,
        };
        assert!(is_allowed, "{id}: {phase} goes against the decision");
        assert!(
            self.locked || is_recovering && phase == Phase::Compensate,
            "{id}: {phase} of step {index} was attempted without the transaction's locks"
        );
    }

    /// Marks the locks as held, and resets any step that was parked while it waited for them.
    fn mark_locked(&mut self) {
        self.locked = true;
        self.lock_wait_reason = None;
        for index in self.status_sets.idle.iter() {
            let step = &mut self.steps[index];
            step.state = StepState::Pending;
            step.current_phase = None;
            step.last_error = None;
            self.status_sets.update_step(index, step);
        }
    }

    /// Stores `decision`. An abort cancels every pending step.
    fn set_decision(&mut self, decision: Decision) {
        self.decision = Some(decision);
        for (index, step) in StepIndex::enumerate(&mut self.steps) {
            if decision != Decision::Commit && step.state == StepState::Pending {
                step.state = StepState::Cancelled;
                self.status_sets.update_step(index, step);
            }
        }
        self.unpark_decision();
    }

    /// Keeps each in-doubt phase in doubt until at least its `settle` in `plan` after `now`.
    fn restart_settle_timers(&mut self, plan: &Plan, now: Timestamp) {
        if let Some(recovery) = &mut self.recovery {
            recovery.clock_steady_since = now;
        }
        for (step, participant) in self.steps.iter_mut().zip(&plan.participants) {
            if let Some(until) = step
                .current_phase
                .as_mut()
                .and_then(|phase_progress| phase_progress.in_doubt_until.as_mut())
            {
                *until = (now + participant.policy.settle).max(*until);
            }
        }
    }

    /// The recovery state. Panics unless the journal has a `Restored` entry.
    fn recovery_mut(&mut self) -> &mut Recovery {
        self.recovery.as_mut().expect("this entry follows `Restored`")
    }

    /// Starts `recovery` at `now`, and puts every attempted phase of `plan` in doubt.
    fn begin_recovery(&mut self, plan: &Plan, recovery: Recovery, now: Timestamp) {
        self.recovery = Some(Box::new(recovery));
        for step in plan.step_indexes() {
            // A phase that was stopped before its first attempt begins again, and then in doubt.
            let phase_progress = self.steps[step].current_phase.as_ref();
            if phase_progress.is_some_and(|phase_progress| {
                phase_progress.attempt_count > 0 || phase_progress.began_in_doubt
            }) {
                self.put_in_doubt(plan, step, now);
                self.status_sets.update_step(step, &self.steps[step]);
            }
        }
    }

    /// Marks the current phase of `step` as possibly attempted, and as having no call in flight.
    fn put_in_doubt(&mut self, plan: &Plan, step: StepIndex, now: Timestamp) {
        let settling_time = self.recovery_mut().get_step_settling_time(plan, step);
        let earliest_attempt_time = plan.get_earliest_attempt_time();
        let phase_progress = self.steps[step].current_phase_mut();
        phase_progress.in_doubt_until = phase_progress.in_doubt_until.max(Some(settling_time));
        phase_progress.call_state = CallState::Idle { until: now };
        if phase_progress.attempt_count == 0 {
            phase_progress.first_attempt_at = earliest_attempt_time;
        }
    }

    /// Unparks any step that `StepEvent::DecisionLost` parked.
    fn unpark_decision(&mut self) {
        for index in self.status_sets.parked.iter() {
            self.steps[index].awaits_decision = false;
            self.status_sets.update_step(index, &self.steps[index]);
        }
    }
}
