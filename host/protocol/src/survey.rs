//! A survey queries the participants of a transaction in recovery for the phases that were applied.
//!
//! It consists only of `resolve` calls, which have no side effects. So its calls are not journaled,
//! and any node may run or abandon one. A transition consumes its result.

use crate::{
    Call, CallKind, Finding, JournalEntry, JournalEvent, Json, Phase, Reply, Resolution, StepEvent,
    StepFindings, StepIndex, Timestamp, Transaction, backoff, binding::Condition,
};

/// The findings of a completed [`Survey`].
#[derive(Clone, Debug)]
pub struct SurveyResult {
    pub(crate) epoch: Timestamp,
    pub(crate) started_at: Timestamp,
    /// One for each step.
    pub(crate) findings: Vec<StepFindings>,
    /// The step, phase and output of each phase that was found to be applied, in plan order.
    pub(crate) outputs: Vec<(StepIndex, Phase, Json)>,
}

/// A survey in progress. Alternate [`Self::get_next_call`] and [`Self::record_reply`].
pub struct Survey {
    /// A copy that receives each output that is found, so that later steps can bind their inputs.
    transaction: Transaction,
    /// The steps and phases that remain to be queried, in reverse order.
    remaining: Vec<(StepIndex, Phase)>,
    result: SurveyResult,
}

impl Survey {
    /// Starts a survey at `now`. `None` unless `transaction` is waiting to be reconciled.
    pub fn start(transaction: &Transaction, now: Timestamp) -> Option<Self> {
        let recovery =
            transaction.progress.recovery.as_ref().filter(|recovery| !recovery.is_reconciled)?;
        let plan = &transaction.plan;
        let list_phases = |&step: &StepIndex| {
            plan.steps()[step].mode.get_phases().iter().map(move |phase| (step, *phase))
        };
        Some(Self {
            transaction: transaction.clone(),
            remaining: plan.topological_order.iter().flat_map(list_phases).rev().collect(),
            result: SurveyResult {
                epoch: recovery.epoch,
                started_at: now,
                findings: vec![StepFindings::default(); plan.steps().len()],
                outputs: Vec::new(),
            },
        })
    }

    /// Returns the next `resolve` call to make, or `None` once the survey is complete. Advances
    /// past each phase that needs no call, and records its finding: the one already known,
    /// `Skipped` if its condition is not met, or `CannotTell` if its condition or input cannot be
    /// evaluated.
    pub fn get_next_call(&mut self, now: Timestamp) -> Option<Call> {
        while let Some(&(step, phase)) = self.remaining.last() {
            let transaction = &self.transaction;
            let recorded_finding = transaction.get_recorded_finding(step, phase);
            let finding = match (
                recorded_finding,
                transaction.evaluate_condition(step),
                transaction.bind_input(step),
            ) {
                (Some(finding), ..) => finding,
                (None, Ok(Condition::Met), Ok(input)) => {
                    return Some(self.build_call(step, phase, input, now));
                }
                (None, Ok(Condition::NotMet), _) => Finding::Skipped,
                // The step's pointers need an output that no participant returned.
                (None, ..) => Finding::CannotTell,
            };
            self.record_finding(finding);
        }
        None
    }

    /// Records `reply` to the call that [`Self::get_next_call`] returned last.
    pub fn record_reply(&mut self, reply: Reply) {
        let &(step, phase) =
            self.remaining.last().expect("a survey gets a reply only while a phase remains");
        let finding = match reply {
            Reply::Resolution(Resolution::Applied(output)) => {
                self.record_output(step, phase, output);
                Finding::Applied
            }
            Reply::Resolution(Resolution::NotApplied) => Finding::NotApplied,
            Reply::Resolution(Resolution::CannotTell(_)) => Finding::CannotTell,
            Reply::Resolution(Resolution::Retry(..)) | Reply::Outcome(_) => Finding::Unreachable,
        };
        self.record_finding(finding);
    }

    /// Returns the result. Panics unless [`Self::get_next_call`] has returned `None`.
    pub fn finish(self) -> SurveyResult {
        assert!(
            self.remaining.is_empty(),
            "{}: the survey was finished before every phase had a finding",
            self.transaction.id
        );
        self.result
    }

    /// Stores `finding` for the next remaining phase, and removes that phase from `remaining`.
    fn record_finding(&mut self, finding: Finding) {
        let (step, phase) = self.remaining.pop().expect("a finding is about a remaining phase");
        let mode = self.transaction.plan.steps()[step].mode;
        *self.result.findings[step].get_mut(mode, phase) = finding;
    }

    /// Stores the `output` of an applied `phase` of `step`. An applied commit implies its prepare.
    fn record_output(&mut self, step: StepIndex, phase: Phase, output: Json) {
        let action = self.transaction.plan.steps()[step].mode.action_phase();
        if phase == action {
            let event =
                JournalEvent::Step(step, StepEvent::FoundApplied { phase, output: output.clone() });
            self.transaction.apply(&JournalEntry { at: self.result.started_at, event });
        } else if phase == Phase::Commit && self.result.findings[step].action != Finding::Applied {
            // A participant may forget a reservation once it has confirmed it.
            self.result.findings[step].action = Finding::Applied;
            self.record_output(step, action, Json::default());
        }
        self.result.outputs.push((step, phase, output));
    }

    /// Builds the `resolve` call for `phase` of `step`, whose bound input is `input`.
    fn build_call(&self, step: StepIndex, phase: Phase, input: Json, now: Timestamp) -> Call {
        let Transaction { plan, progress, .. } = &self.transaction;
        let phase_progress = progress.steps[step]
            .current_phase
            .as_ref()
            .filter(|phase_progress| phase_progress.phase == phase);
        let earliest_attempt_time = plan.get_earliest_attempt_time();
        Call {
            step,
            kind: CallKind::Resolve,
            phase,
            attempt: phase_progress.map_or(0, |phase_progress| phase_progress.attempt_count),
            first_attempt_at: phase_progress
                .map_or(earliest_attempt_time, |phase_progress| phase_progress.first_attempt_at),
            input,
            output: progress.steps[step].output.clone(),
            send_by: now + plan.participants[step].policy.call_timeout,
            is_second_phase: phase != plan.steps()[step].mode.action_phase(),
            span_id: backoff::hash_seed((plan.trace.span_id, step, phase, now)).max(1),
        }
    }
}
