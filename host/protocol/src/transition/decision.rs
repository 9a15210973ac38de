//! Decides whether a transaction commits or aborts.

use super::{reconciliation, recorder::Recorder};
use crate::{AbortCause, Conflict, Decision, JournalEvent, Progress};

/// Records a request to commit, or to roll back if `commit` is false. A repeat is a no-op.
pub(super) fn request_decision(recorder: &mut Recorder, commit: bool) -> Result<(), Conflict> {
    if let Some(conflict) = recorder.transaction.find_conflict(commit) {
        return Err(conflict);
    }
    if recorder.transaction.progress.decision.is_none() {
        if !commit {
            reconciliation::record_decision(recorder, Decision::Abort(AbortCause::Caller));
        } else if !recorder.transaction.should_commit() {
            recorder.record_event(JournalEvent::CommitRequested);
        }
    }
    Ok(())
}

/// Records `Prepared` and the commit or abort decision, if the current state determines them.
pub(super) fn try_to_decide(recorder: &mut Recorder) {
    if recorder.transaction.is_unreconciled() && !reconciliation::try_to_reconcile(recorder) {
        return;
    }
    let is_overdue = recorder.is_overdue() && enforces_deadline(recorder);
    let transaction = &*recorder.transaction;
    if transaction.progress.decision.is_some() || transaction.may_have_applied_pivot() {
        return;
    }
    let Progress { steps, status_sets, .. } = &transaction.progress;
    let pivot = status_sets.pivot.map(|pivot| &steps[pivot]);
    let decision = if pivot.is_some_and(|pivot| pivot.output.is_some()) {
        Decision::Commit
    } else if let Some(step) = status_sets.refused.first() {
        Decision::Abort(AbortCause::Refusal(step))
    } else if is_overdue {
        Decision::Abort(AbortCause::Deadline)
    } else if status_sets.has_all_votes() {
        let can_commit =
            transaction.should_commit() && pivot.is_none_or(|pivot| pivot.has_completed_action());
        if !transaction.progress.prepared {
            recorder.record_event(JournalEvent::Prepared);
        }
        if !can_commit {
            return;
        }
        Decision::Commit
    } else {
        return;
    };
    reconciliation::record_decision(recorder, decision);
}

/// Whether an overdue transaction aborts. One that may have committed in a lost part of the
/// history continues instead, and this parks it if it waits only for its caller's commit.
fn enforces_deadline(recorder: &mut Recorder) -> bool {
    let transaction = &*recorder.transaction;
    let may_have_committed = transaction.may_have_lost_commit();
    if may_have_committed && transaction.awaits_caller() {
        reconciliation::park_for_decision(recorder);
    }
    !may_have_committed
}
