//! The state machine's decisions: when to commit or abort, which calls to make, when to back off
//! and when to park a step for an operator.
//!
//! Every call is preceded by a journal entry that records it. A driver that stores a transition's
//! entries before it makes the transition's calls can therefore crash at any point: the stored
//! journal lists every call that may be in flight.

mod decision;
mod reconciliation;
mod recorder;
mod replies;
mod scheduler;

pub use self::recorder::Effects;
use self::{
    recorder::Recorder,
    scheduler::{CallFilter, Scheduler},
};
use crate::{
    Conflict, JournalEvent, NextAction, ParkReason, PhaseProgress, Progress, Reason, Repair,
    RepairAction, RepairError, Reply, StepEvent, StepIndex, SurveyResult, Timestamp, Transaction,
    repair::compute_moved_participant,
};

/// An input to [`Transition::handle_event`].
#[derive(Clone, Debug)]
pub enum Event {
    /// The caller requests a commit.
    Commit,
    /// The caller requests a rollback.
    Rollback,
    /// The reply to the call of `step`. Each call ends exactly once, by this or by `Recovered`.
    Replied {
        step: StepIndex,
        reply: Reply,
        log: Option<String>,
    },
    /// The process that made the calls in flight has stopped, so no replies will arrive.
    Recovered,
    /// The transaction is at the head of the queue of each of its locks.
    Locked,
    /// The transaction cannot acquire its locks yet, for the given reason.
    Blocked(Reason),
    Repair(Repair),
    /// An operator's commit, or rollback if `commit` is false. Only this replaces a lost decision.
    OperatorDecision {
        commit: bool,
    },
    Surveyed(SurveyResult),
}

/// One update of a transaction at a fixed time: any number of events, then [`Self::finish`].
pub struct Transition<'a> {
    recorder: Recorder<'a>,
    call_filter: Option<CallFilter<'a>>,
}

impl Transaction {
    /// Begins a transition at `now`, for a store that has never lost writes.
    pub fn begin_transition(&mut self, now: Timestamp) -> Transition<'_> {
        self.begin_transition_in_epoch(now, None, now)
    }

    /// Begins a transition at `now`. `epoch` is when the store was last found to have lost writes,
    /// if ever, and `clock_steady_since` is when the clock last started or jumped. A transaction
    /// from an earlier epoch makes no decision and no attempt until it is reconciled.
    pub fn begin_transition_in_epoch(
        &mut self,
        now: Timestamp,
        epoch: Option<Timestamp>,
        clock_steady_since: Timestamp,
    ) -> Transition<'_> {
        let mut recorder = Recorder { transaction: self, now, effects: Effects::default() };
        if let Some(epoch) = epoch.filter(|epoch| recorder.transaction.needs_recovery(*epoch)) {
            recorder.record_event(JournalEvent::Restored { epoch, clock_steady_since });
        }
        // An expired deadline takes precedence over the events of this transition.
        decision::try_to_decide(&mut recorder);
        Transition { recorder, call_filter: None }
    }
}

impl<'a> Transition<'a> {
    /// Starts only the calls that `filter` admits. The others get no journal entry and stay due.
    pub fn with_call_filter(self, filter: CallFilter<'a>) -> Self {
        Self { call_filter: Some(filter), ..self }
    }

    /// Applies `event`, then records the decision if one follows. The error says why a commit,
    /// rollback or repair is refused.
    pub fn handle_event(&mut self, event: Event) -> Result<(), Conflict> {
        let recorder = &mut self.recorder;
        match event {
            Event::Commit => decision::request_decision(recorder, true)?,
            Event::Rollback => decision::request_decision(recorder, false)?,
            Event::Replied { step, reply, log } => {
                replies::handle_reply(recorder, step, reply, log)
            }
            Event::Recovered => replies::interrupt_calls_in_flight(recorder),
            Event::Locked | Event::Blocked(_)
                if recorder.transaction.progress.locked || recorder.transaction.is_aborted() => {}
            Event::Locked => recorder.record_event(JournalEvent::Locked),
            Event::Blocked(reason) => self.wait_for_lock(reason),
            Event::Repair(repair) => self.apply_repair(repair)?,
            Event::OperatorDecision { commit }
                if recorder.transaction.needs_operator_decision() =>
            {
                reconciliation::replace_lost_decision(recorder, commit)?;
            }
            Event::OperatorDecision { commit } => decision::request_decision(recorder, commit)?,
            Event::Surveyed(result) => reconciliation::apply_survey_result(recorder, result),
        }
        decision::try_to_decide(&mut self.recorder);
        Ok(())
    }

    /// Restarts every pending `settle` wait from now. Call it when the clock may have jumped since
    /// the last entry.
    pub fn restart_settle_timers(&mut self) {
        let Progress { steps, recovery, finished, .. } = &self.recorder.transaction.progress;
        let mut current_phases = steps.iter().flat_map(|step| &step.current_phase);
        if current_phases.any(|phase_progress| phase_progress.in_doubt_until.is_some())
            || recovery.is_some() && !finished
        {
            self.recorder.record_event(JournalEvent::SettleRestarted);
        }
    }

    /// Ends the transition without starting calls, for a node that is stopping or is not the owner.
    pub fn finish_without_calls(self) -> Effects {
        self.recorder.effects
    }

    /// Ends the transition: starts every call that is due and computes the next wake-up time.
    pub fn finish(self) -> Effects {
        Scheduler { recorder: self.recorder, call_filter: self.call_filter }.run()
    }

    /// Records all actions of `repair`, or none if any of them is refused.
    fn apply_repair(&mut self, repair: Repair) -> Result<(), RepairError> {
        repair.check(self.recorder.transaction, self.recorder.now)?;
        for (step, _, mut repair_action) in repair.actions {
            if let RepairAction::Move(participant) = &mut repair_action {
                *participant =
                    compute_moved_participant(self.recorder.transaction, step, *participant);
            }
            let operator = repair.operator.clone();
            let reason = repair.reason.clone();
            self.recorder.record_step_event(
                step,
                StepEvent::Repaired { action: repair_action, operator, reason },
            );
            let is_stopped = |phase_progress: &PhaseProgress| {
                phase_progress.park_reason.is_none()
                    && self.recorder.transaction.get_next_action(step, phase_progress)
                        == NextAction::Stop
            };
            if self.recorder.transaction.progress.decision.is_some()
                && self.recorder.phase_progress(step).is_some_and(is_stopped)
            {
                self.recorder.record_step_event(step, StepEvent::Parked(Some(ParkReason::Refused)));
            }
        }
        Ok(())
    }

    /// Records that the transaction is blocked on a lock for `reason`. If it is decided and past
    /// its deadline, also parks the first step that has no output.
    fn wait_for_lock(&mut self, reason: Reason) {
        let Transaction { plan, progress, .. } = &*self.recorder.transaction;
        // The blocker changes often in a long queue, so only the first reason and those after the
        // deadline are stored.
        if progress.decision.is_some() && self.recorder.is_overdue() {
            let first_unstarted = plan
                .topological_order
                .iter()
                .find(|index| progress.steps[**index].output.is_none());
            if let Some(&step) = first_unstarted
                && progress.steps[step].last_error.as_ref() != Some(&reason)
            {
                self.recorder.record_event(JournalEvent::WaitingForLock(reason.clone()));
                self.recorder.record_step_event(step, StepEvent::LockTimedOut(reason));
            }
        } else if progress.lock_wait_reason.is_none() {
            self.recorder.record_event(JournalEvent::WaitingForLock(reason));
        }
    }
}
