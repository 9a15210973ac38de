//! A transaction in memory, and the questions that its state answers.

use std::sync::Arc;

use crate::{
    CallState, CommitBy, Conflict, Decision, JournalEntry, JournalEvent, Json, NextAction, Phase,
    PhaseProgress, Plan, Progress, Reason, RepairAction, Request, State, StateChange, Step,
    StepEvent, StepIndex, StepProgress, Timestamp, TransactionId,
    binding::{Condition, PointerScope},
};

/// Identifies a call in flight by its step index, phase, attempt count and call state.
pub type InFlightCall = (StepIndex, Phase, u32, CallState);

/// A transaction in memory: its plan, and its progress through that plan.
#[derive(Clone, Debug)]
pub struct Transaction {
    pub id: TransactionId,
    pub plan: Arc<Plan>,
    pub progress: Progress,
}

impl Transaction {
    /// Creates a transaction with an empty journal, in which every step of `plan` is pending.
    pub fn new(id: TransactionId, plan: Arc<Plan>) -> Self {
        Self { id, progress: Progress::new(&plan), plan }
    }

    /// Applies `entry` to the progress. Returns the state change to publish, if there is one.
    /// Panics if `entry` violates a protocol invariant.
    pub fn apply(&mut self, entry: &JournalEntry) -> Option<StateChange> {
        if let JournalEvent::Step(
            index,
            StepEvent::Repaired { action: RepairAction::Move(target), .. },
        ) = entry.event
        {
            Arc::make_mut(&mut self.plan).participants[index] = target;
        }
        let state_before = entry.event.step_index().map(|index| self.progress.steps[index].state);
        self.progress.apply_entry(&self.id, &self.plan, entry);
        let state_change = StateChange::from_entry(entry, state_before, &self.progress)?;
        self.progress.last_event_sequence = state_change.sequence;
        Some(state_change)
    }

    /// Replays `history`, this transaction's whole journal, and returns every state change.
    pub fn list_state_changes(&self, history: &[JournalEntry]) -> Vec<StateChange> {
        let mut replay = Self::new(self.id.clone(), self.plan.clone());
        let later_changes = history.iter().filter_map(|entry| replay.apply(entry));
        [StateChange::from_plan(&self.plan)].into_iter().chain(later_changes).collect()
    }

    /// Each step's definition with its progress, in request order.
    pub fn steps(&self) -> impl Iterator<Item = (&Step, &StepProgress)> {
        self.plan.steps().iter().zip(&self.progress.steps)
    }

    /// The state that the API reports.
    pub fn state(&self) -> State {
        self.progress.state()
    }

    /// Estimates the transaction's memory use in bytes.
    pub fn estimate_size(&self) -> usize {
        let estimate_step = |(step, progress): (&Step, &StepProgress)| {
            let payloads =
                [Some(&step.input), progress.output.as_ref(), progress.commit_output.as_ref()];
            let texts = [&step.when, &step.unless, &step.resource_id, &step.endpoint_url];
            let texts = (texts.into_iter().flatten().chain(step.after.iter().flatten()))
                .chain(step.bind.iter().flat_map(|(target, source)| [target, source]));
            1024 + payloads.into_iter().flatten().map(|json| json.as_str().len()).sum::<usize>()
                + texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
        };
        let Request { input, locks, .. } = &self.plan.request;
        let request_texts = input.iter().map(Json::as_str).chain(locks.iter().map(String::as_str));
        self.steps().map(estimate_step).chain(request_texts.map(str::len)).sum()
    }

    /// A copy whose inputs and outputs are `{}`. It is for display, and must not run a transition.
    pub fn without_payloads(&self) -> Self {
        let mut copy = self.clone();
        let empty = Json::default();
        let Request { steps, input, .. } = &mut Arc::make_mut(&mut copy.plan).request;
        let inputs = steps.iter_mut().map(|step| &mut step.input).chain(input);
        let results = copy.progress.steps.iter_mut().flat_map(|step| {
            [&mut step.output, &mut step.commit_output, &mut step.amended_input]
                .into_iter()
                .flatten()
        });
        inputs.chain(results).for_each(|payload| *payload = empty.clone());
        copy.progress.has_payloads = false;
        copy
    }

    /// Whether any step is parked, which means that it needs an operator's attention.
    pub fn is_parked(&self) -> bool {
        !self.progress.status_sets.parked.is_empty()
    }

    /// Whether the transaction is prepared and waits for its caller to commit or roll back.
    pub fn awaits_caller(&self) -> bool {
        self.state() == State::Prepared && !self.should_commit() && !self.is_unreconciled()
    }

    /// Whether the transaction is final, parked or awaiting its caller. `wait_seconds` ends then.
    pub fn is_quiescent(&self) -> bool {
        self.progress.finished || self.awaits_caller() || self.is_parked()
    }

    /// Whether the caller has requested a commit, or the request commits automatically.
    pub(crate) fn should_commit(&self) -> bool {
        self.progress.is_commit_requested || self.plan.request.commit_by() == CommitBy::Auto
    }

    /// Whether the decision is to abort.
    pub(crate) fn is_aborted(&self) -> bool {
        self.progress.is_aborted()
    }

    /// What step `index`, whose current phase is `phase_progress`, needs once no call is in flight.
    pub fn get_next_action(&self, index: StepIndex, phase_progress: &PhaseProgress) -> NextAction {
        let mode = self.plan.steps()[index].mode;
        let idempotent = self.plan.participants[index].idempotent;
        NextAction::choose(mode, idempotent, phase_progress, self.progress.decision)
    }

    /// The input for step `index`: its amended input, or its own with the `bind` values inserted.
    /// Fails if a source is missing, a target cannot be set or the result is too large.
    pub fn bind_input(&self, index: StepIndex) -> Result<Json, Reason> {
        self.pointer_scope().bind_input(index)
    }

    /// Evaluates `when` and `unless` of step `index`. Fails if one does not refer to a boolean.
    pub(crate) fn evaluate_condition(&self, index: StepIndex) -> Result<Condition, Reason> {
        self.pointer_scope().evaluate_condition(index)
    }

    fn pointer_scope(&self) -> PointerScope<'_> {
        PointerScope { plan: &self.plan, steps: &self.progress.steps }
    }

    /// Why a request to commit (or to roll back, if `commit` is false) must be refused, if it must.
    pub fn find_conflict(&self, commit: bool) -> Option<Conflict> {
        match self.progress.decision {
            Some(decision) if (decision == Decision::Commit) != commit => {
                Some(Conflict::Decided(self.state()))
            }
            None if !commit && self.is_unreconciled() => Some(Conflict::Unreconciled),
            None if !commit && self.may_have_applied_pivot() => Some(Conflict::PivotInDoubt),
            _ => None,
        }
    }

    /// Lists the calls that have been journaled and have no reply yet, in step order.
    pub fn list_calls_in_flight(&self) -> impl Iterator<Item = InFlightCall> {
        self.progress.status_sets.in_flight.iter().filter_map(|step| {
            let phase_progress = self.progress.steps[step].current_phase.as_deref()?;
            Some((
                step,
                phase_progress.phase,
                phase_progress.attempt_count,
                phase_progress.call_state,
            ))
        })
    }

    /// Whether the pivot step is in doubt or has a call in flight.
    pub(crate) fn may_have_applied_pivot(&self) -> bool {
        let phase_progress = self
            .progress
            .status_sets
            .pivot
            .and_then(|pivot| self.progress.steps[pivot].current_phase.as_ref());
        phase_progress.is_some_and(|phase_progress| {
            phase_progress.in_doubt_until.is_some() || phase_progress.call_in_flight().is_some()
        })
    }

    /// Whether the transaction must be reconciled before it may decide or make an attempt.
    pub fn is_unreconciled(&self) -> bool {
        self.progress.recovery.as_ref().is_some_and(|recovery| !recovery.is_reconciled)
    }

    /// When the next survey is due. `None` if the transaction needs no further survey.
    pub fn get_next_survey_time(&self) -> Option<Timestamp> {
        self.progress.recovery.as_ref()?.get_next_survey_time(&self.plan)
    }

    /// Whether the transaction is affected by the loss at `epoch`, and has not begun to recover.
    pub(crate) fn needs_recovery(&self, epoch: Timestamp) -> bool {
        !self.progress.finished
            && match &self.progress.recovery {
                Some(recovery) => recovery.epoch < epoch,
                None => self.plan.epoch < Some(epoch) || self.plan.lost_since.is_some(),
            }
    }

    /// Whether the transaction was created after the loss, possibly with the id of a lost one.
    pub(crate) fn is_recreated(&self) -> bool {
        self.progress
            .recovery
            .as_ref()
            .is_some_and(|recovery| Some(recovery.epoch) == self.plan.epoch)
    }

    /// Whether `phase` of `step` has not begun, but may have in the lost part of the history.
    pub(crate) fn may_have_lost_attempt(&self, step: StepIndex, phase: Phase) -> bool {
        self.progress.recovery.is_some()
            && self.progress.steps[step]
                .current_phase
                .as_ref()
                .is_none_or(|phase_progress| phase_progress.phase != phase)
    }
}
