//! Starts the calls that are due, finishes a transaction that needs no more, and computes the next
//! wake-up time.

use super::{
    decision, reconciliation,
    recorder::{Effects, Recorder},
};
use crate::{
    Call, CallKind, CallState, Decision, DueCall, JournalEvent, NextAction, ParkReason, Phase,
    PhaseProgress, Progress, StepEvent, StepIndex, Timestamp, Transaction, backoff,
    binding::Condition, step_set::StepSet,
};

/// Returns whether a call may start. Each admitted call is added to [`Effects::calls`], in order.
pub(super) type CallFilter<'a> = &'a mut (dyn FnMut(DueCall) -> bool + Send);

/// The last stage of a transition, which runs after all of its events.
pub(super) struct Scheduler<'a> {
    pub recorder: Recorder<'a>,
    /// `None` admits every call.
    pub call_filter: Option<CallFilter<'a>>,
}

impl Scheduler<'_> {
    /// Advances every step as far as it can go now, and returns the transition's effects.
    pub fn run(mut self) -> Effects {
        if self.recorder.transaction.is_unreconciled() {
            self.recorder.effects.wake_at = self.recorder.transaction.get_next_survey_time();
            return self.recorder.effects;
        }
        // Skipping or cancelling a step can unblock other steps, or lead to the decision.
        while !self.recorder.transaction.progress.finished {
            let entry_count = self.recorder.effects.entries.len();
            self.recorder.effects.wake_at = None;
            self.recorder.effects.blocked_calls.clear();
            decision::try_to_decide(&mut self.recorder);
            match self.recorder.transaction.progress.decision {
                Some(Decision::Abort(_)) => self.advance_rollback(),
                _ if self.recorder.transaction.progress.locked => self.advance_toward_commit(),
                _ => {}
            }
            if self.recorder.effects.entries.len() == entry_count {
                break;
            }
        }
        let Transaction { plan, progress, .. } = &*self.recorder.transaction;
        if let Some(deadline) = plan.deadline().filter(|deadline| *deadline > self.recorder.now)
            && (progress.decision.is_none() || !progress.locked)
        {
            self.recorder.schedule_wake_up(deadline);
        }
        self.recorder.effects
    }

    /// Starts the action and commit calls that are due, and finishes a fully committed transaction.
    fn advance_toward_commit(&mut self) {
        let Progress { decision, prepared, ref status_sets, .. } =
            self.recorder.transaction.progress;
        let is_committing = decision.is_some();
        let is_second_phase_done =
            is_committing && status_sets.unfinished.is_subset(status_sets.deferred);
        // Excludes the steps that may not start yet, and then each step that has been evaluated.
        let mut excluded_steps =
            if is_second_phase_done { StepSet::default() } else { status_sets.deferred };
        if let Some(pivot) = status_sets.pivot {
            excluded_steps.set(pivot, !(prepared && self.recorder.transaction.should_commit()));
        }

        // Evaluate all preconditions first, so that no call is started in a transition that then
        // aborts.
        let mut due_steps = StepSet::default();
        let entry_count = self.recorder.effects.entries.len();
        while let Some(step) =
            (self.recorder.status_sets().get_ready_steps() - excluded_steps).first()
        {
            excluded_steps.set(step, true);
            due_steps.set(step, self.evaluate_preconditions(step));
        }
        if self.recorder.effects.entries.len() > entry_count {
            return;
        }
        for step in due_steps.iter() {
            self.start_attempt(
                step,
                self.recorder.transaction.plan.steps()[step].mode.action_phase(),
            );
        }
        if is_committing {
            self.recorder
                .status_sets()
                .prepared
                .iter()
                .for_each(|step| self.start_attempt(step, Phase::Commit));
        }
        self.recorder.status_sets().idle.iter().for_each(|step| self.resume_phase(step));
        if is_committing && self.recorder.status_sets().unfinished.is_empty() {
            self.recorder.record_event(JournalEvent::Finished);
        }
    }

    /// Evaluates `when`, `unless` and `bind` of `step`. Returns `true` if the step is to run, and
    /// otherwise records why it is not.
    fn evaluate_preconditions(&mut self, step: StepIndex) -> bool {
        let transaction = &*self.recorder.transaction;
        let recovery = transaction.progress.recovery.as_ref();
        let condition = match transaction.evaluate_condition(step) {
            Ok(Condition::Met) => transaction.bind_input(step).map(|_| Condition::Met),
            other => other,
        };
        match condition {
            Ok(Condition::Met) => return true,
            Ok(Condition::NotMet) => self.recorder.record_step_event(step, StepEvent::Skipped),
            // A refusal would abort without compensating what the step did in the lost history.
            Err(_) if recovery.is_some_and(|recovery| recovery.may_have_run(step)) => {
                let action = transaction.plan.steps()[step].mode.action_phase();
                self.recorder.record_step_event(step, StepEvent::BeganInDoubt(action));
            }
            Err(reason) => {
                self.recorder.record_step_event(step, StepEvent::BindingFailed(reason));
                if self.recorder.transaction.progress.decision.is_some() {
                    self.recorder
                        .record_step_event(step, StepEvent::Parked(Some(ParkReason::Refused)));
                }
            }
        }
        false
    }

    /// Starts the compensations that are due, and finishes the transaction once none remains.
    fn advance_rollback(&mut self) {
        self.recorder.status_sets().idle.iter().for_each(|step| self.resume_phase(step));
        self.recorder
            .status_sets()
            .get_compensable_steps()
            .iter()
            .for_each(|step| self.start_attempt(step, Phase::Compensate));
        if self.recorder.status_sets().uncompensated.is_empty() {
            self.recorder.record_event(JournalEvent::Finished);
        }
    }

    /// Takes the next action for the current phase of `step`, unless it has a call in flight.
    fn resume_phase(&mut self, step: StepIndex) {
        let Some(phase_progress) = self.recorder.phase_progress(step) else { return };
        let PhaseProgress { call_state: CallState::Idle { until }, phase, .. } = *phase_progress
        else {
            return;
        };
        let next_action = self.recorder.transaction.get_next_action(step, phase_progress);
        // If the participant does not block late requests, compensate only after they have settled.
        let blocks_late_action = self.recorder.transaction.plan.participants[step]
            .idempotent
            .blocks_late_action(phase_progress.phase);
        let unsettled_until = phase_progress
            .in_doubt_until
            .filter(|until| !blocks_late_action && *until > self.recorder.now);
        match next_action {
            NextAction::Stop => {}
            NextAction::Cancel => self.recorder.record_step_event(step, StepEvent::Cancelled),
            _ if reconciliation::park_if_input_is_lost(&mut self.recorder, step, next_action) => {}
            NextAction::CompensateUnconfirmed
                if !self.recorder.status_sets().are_dependents_compensated(step) => {}
            NextAction::CompensateUnconfirmed if let Some(until) = unsettled_until => {
                self.recorder.schedule_wake_up(until)
            }
            NextAction::CompensateUnconfirmed => self.start_attempt(step, Phase::Compensate),
            NextAction::Attempt(_) | NextAction::Resolve if until > self.recorder.now => {
                self.recorder.schedule_wake_up(until)
            }
            NextAction::Attempt(phase) => self.start_attempt(step, phase),
            NextAction::Resolve if !self.admit_call(step, phase) => {}
            NextAction::Resolve => {
                self.recorder.record_step_event(step, StepEvent::ResolveStarted);
                self.queue_call(step, CallKind::Resolve);
            }
        }
    }

    /// Returns whether the call filter admits a call for `phase` of `step`. If not, adds the call
    /// to `blocked_calls`.
    fn admit_call(&mut self, step: StepIndex, phase: Phase) -> bool {
        let phase_progress = self
            .recorder
            .phase_progress(step)
            .filter(|phase_progress| phase_progress.phase == phase);
        let due_call = DueCall {
            step,
            is_second_phase: phase
                != self.recorder.transaction.plan.steps()[step].mode.action_phase(),
            is_repeat: phase_progress.is_some_and(|phase_progress| {
                phase_progress.failure_count + phase_progress.resolve_failure_count > 0
            }),
            is_parked: phase_progress
                .is_some_and(|phase_progress| phase_progress.park_reason.is_some()),
        };
        let is_admitted = self.call_filter.as_mut().is_none_or(|filter| filter(due_call));
        self.recorder.effects.blocked_calls.extend((!is_admitted).then_some(due_call));
        is_admitted
    }

    /// Journals and queues an attempt of `phase` of `step`, if the call filter admits it. If the
    /// store may have lost an earlier attempt, begins the phase in doubt instead.
    fn start_attempt(&mut self, step: StepIndex, phase: Phase) {
        if self.recorder.transaction.may_have_lost_attempt(step, phase) {
            return self.recorder.record_step_event(step, StepEvent::BeganInDoubt(phase));
        }
        if !self.admit_call(step, phase) {
            return;
        }
        self.recorder.record_step_event(
            step,
            StepEvent::Attempted { phase, send_by: self.compute_send_deadline(step) },
        );
        self.queue_call(step, CallKind::Attempt);
    }

    /// Adds a call of `kind` for the current phase of `step` to the effects.
    fn queue_call(&mut self, step: StepIndex, kind: CallKind) {
        let transaction = &*self.recorder.transaction;
        let phase_progress =
            self.recorder.phase_progress(step).expect("a call is journaled before it is queued");
        let input = transaction.bind_input(step);
        let span_seed = (
            transaction.plan.trace.span_id,
            step,
            phase_progress.phase,
            phase_progress.attempt_count,
            kind as u8,
            self.recorder.now,
        );
        let call = Call {
            step,
            kind,
            phase: phase_progress.phase,
            attempt: phase_progress.attempt_count,
            first_attempt_at: phase_progress.first_attempt_at,
            input: input.expect("a step begins only if its input can be bound"),
            output: transaction.progress.steps[step].output.clone(),
            send_by: self.compute_send_deadline(step),
            is_second_phase: phase_progress.phase
                != transaction.plan.steps()[step].mode.action_phase(),
            span_id: backoff::hash_seed(span_seed).max(1),
        };
        self.recorder.effects.calls.push(call);
    }

    /// The latest time at which a call of `step` that starts now may send a request.
    fn compute_send_deadline(&self, step: StepIndex) -> Timestamp {
        self.recorder.now + self.recorder.transaction.plan.participants[step].policy.call_timeout
    }
}
