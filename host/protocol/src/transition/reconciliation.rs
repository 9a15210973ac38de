//! Records what surveys find after a loss of writes, and the decision that follows from them.

use super::recorder::Recorder;
use crate::{
    AbortCause, Conflict, Decision, JournalEvent, NextAction, ParkReason, Phase, State, StepEvent,
    StepIndex, SurveyResult, backoff,
    evidence::{Conclusion, Evidence},
};

/// Records `result`, and each phase that it found applied. If a step was unreachable, schedules the
/// next survey with exponential backoff. A stale result is ignored.
pub(super) fn apply_survey_result(recorder: &mut Recorder, result: SurveyResult) {
    let SurveyResult { epoch, started_at, findings, outputs } = result;
    let transaction = &*recorder.transaction;
    let Some(recovery) = transaction.progress.recovery.as_ref().filter(|recovery| {
        !recovery.is_reconciled
            && recovery.epoch == epoch
            && recovery.survey_started_at <= Some(started_at)
    }) else {
        return;
    };
    let evidence = Evidence::from_findings(transaction, &findings);
    let shows_commit = evidence.shows_commit();
    let initial_backoff =
        transaction.plan.participants.iter().map(|participant| participant.policy.backoff).max();
    let delay =
        backoff::exponential_delay(initial_backoff.unwrap_or_default(), recovery.survey_count + 1)
            .max(backoff::compute_parked_delay(
                recorder.now.duration_since(epoch.max(transaction.plan.created_at)),
            ));
    let next_at = evidence.has_unreachable_step(|_| true).then(|| recorder.now + delay);
    recorder.record_event(JournalEvent::Surveyed {
        findings: evidence.findings,
        started_at,
        next_at,
    });

    for (step, phase, output) in outputs {
        let has_applied_action = recorder.transaction.progress.steps[step].output.is_some();
        // Otherwise the action could still land after its compensation counts as done.
        let is_premature_compensation =
            phase == Phase::Compensate && (shows_commit || !has_applied_action);
        if is_premature_compensation
            || recorder.transaction.get_recorded_finding(step, phase).is_some()
        {
            continue;
        }
        if !recorder.transaction.progress.locked && !recorder.transaction.is_recreated() {
            // A step ran from this queue position, so all earlier lock holders had finished.
            recorder.record_event(JournalEvent::Locked);
        }
        recorder.record_step_event(step, StepEvent::FoundApplied { phase, output });
    }
}

/// Ends the reconciliation if the evidence allows that, and returns whether it did.
pub(super) fn try_to_reconcile(recorder: &mut Recorder) -> bool {
    let conclusion =
        Evidence::collect(recorder.transaction).map(|evidence| evidence.infer_decision());
    match conclusion.unwrap_or(Conclusion::AwaitSurvey) {
        Conclusion::Decide(decision) => finish_reconciliation(recorder, Some(decision)),
        Conclusion::Continue => finish_reconciliation(recorder, None),
        Conclusion::AwaitSurvey => {}
        Conclusion::AwaitOperator => park_for_decision(recorder),
    }
    !recorder.transaction.is_unreconciled()
}

/// Records an operator's commit, or rollback if `commit` is false, as the lost decision.
/// A rollback fails if a participant shows a commit, or if the pivot has a partial effect.
pub(super) fn replace_lost_decision(recorder: &mut Recorder, commit: bool) -> Result<(), Conflict> {
    let evidence = Evidence::collect(recorder.transaction)
        .expect("a transaction parks for its decision only after a survey");
    let shows_commit = evidence.shows_commit();
    // A job has no deadline, so it can resume and reach a decision normally.
    let can_resume = evidence.rules_out_commit()
        && !shows_commit
        && recorder.transaction.plan.deadline().is_none();
    match commit {
        true if can_resume => finish_reconciliation(recorder, None),
        true => finish_reconciliation(recorder, Some(Decision::Commit)),
        false if shows_commit => return Err(Conflict::Decided(State::Committing)),
        false => finish_reconciliation(recorder, Some(Decision::Abort(AbortCause::Restore))),
    }
    if recorder.transaction.is_unreconciled() { Err(Conflict::PivotInDoubt) } else { Ok(()) }
}

/// Records `Reconciled`, and `decision` if there is one. Records nothing for an abort while the
/// pivot may have a partial effect.
fn finish_reconciliation(recorder: &mut Recorder, decision: Option<Decision>) {
    if decision == Some(Decision::Commit) {
        if !recorder.transaction.should_commit() {
            recorder.record_event(JournalEvent::CommitRequested);
        }
        if !recorder.transaction.progress.prepared {
            recorder.record_event(JournalEvent::Prepared);
        }
    } else if decision.is_some()
        && let Some(pivot) = recorder.transaction.progress.status_sets.pivot
        && let Some(phase_progress) = recorder
            .phase_progress(pivot)
            .filter(|phase_progress| phase_progress.in_doubt_until.is_some())
    {
        if phase_progress.has_failed {
            // The pivot is parked until an operator resolves its partial effect.
            return;
        }
        // An applied pivot would have been a commit.
        recorder.record_step_event(pivot, StepEvent::ConfirmedNotApplied);
    }
    recorder.record_event(JournalEvent::Reconciled);
    if let Some(decision) = decision {
        record_decision(recorder, decision);
    }
}

/// Records `decision`. An abort cancels the steps that have not begun, so those that may have
/// begun in a lost part of the history are put in doubt first.
pub(super) fn record_decision(recorder: &mut Recorder, decision: Decision) {
    let evidence = Evidence::collect(recorder.transaction).filter(|_| decision != Decision::Commit);
    let in_doubt_steps = evidence.map(|evidence| evidence.list_possibly_begun_steps());
    for (step, phase) in in_doubt_steps.into_iter().flatten() {
        recorder.record_step_event(step, StepEvent::BeganInDoubt(phase));
    }
    recorder.record_event(JournalEvent::Decided(decision));
}

/// Parks `step` and returns `true` if its `next_action` needs an output that the store lost
/// and no participant returned.
pub(super) fn park_if_input_is_lost(
    recorder: &mut Recorder,
    step: StepIndex,
    next_action: NextAction,
) -> bool {
    let transaction = &*recorder.transaction;
    let starts_step =
        next_action == NextAction::Attempt(transaction.plan.steps()[step].mode.action_phase());
    let is_lost = transaction.progress.recovery.is_some()
        && (transaction.bind_input(step).is_err()
            || starts_step && transaction.evaluate_condition(step).is_err());
    if is_lost
        && recorder
            .phase_progress(step)
            .is_some_and(|phase_progress| phase_progress.park_reason.is_none())
    {
        recorder.record_step_event(step, StepEvent::Parked(Some(ParkReason::CannotTell)));
    }
    is_lost
}

/// Parks the transaction on its first step until an operator supplies the lost decision.
pub(super) fn park_for_decision(recorder: &mut Recorder) {
    let step = recorder.transaction.plan.topological_order[0];
    if !recorder.transaction.progress.steps[step].awaits_decision {
        recorder.record_step_event(step, StepEvent::DecisionLost);
    }
}
