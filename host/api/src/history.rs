//! Converts a transaction's journal entries to the history that the APIs return.

use std::fmt;

use assent_protocol::{
    AbortCause, Decision, JournalEntry, JournalEvent, ParkReason, Phase, Reason, StepEvent,
    Timestamp, Transaction,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One event in a transaction's history.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    pub at: Timestamp,
    // Later releases may add event types, so the schema does not list them.
    #[schemars(with = "String")]
    pub event: HistoryEventType,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<Phase>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    /// The reply, the abort reason, the final state, the park reason or who made the repair.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// What the adapter logged during the call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// When the backoff ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

/// The type of a [`HistoryEntry`]. The variants' names, in snake case, are API strings.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryEventType {
    CommitAsked,
    Prepared,
    DecidedCommit,
    DecidedAbort,
    Finished,
    Recovered,
    Waiting,
    Locked,
    Attempted,
    Asked,
    Answered,
    Cleared,
    BackedOff,
    Parked,
    Unparked,
    Skipped,
    Unbound,
    Dropped,
    Repaired,
    Restored,
    Surveyed,
    Adopted,
    Doubted,
    Reconciled,
    /// A type from a later release of the server.
    #[serde(other)]
    Other,
}

impl fmt::Display for HistoryEventType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl HistoryEntry {
    /// Applies `entry` to `replay`, which must hold the state after all earlier entries, and
    /// returns the history entry that describes it.
    pub(crate) fn from_entry(entry: JournalEntry, replay: &mut Transaction) -> Self {
        let index = if let JournalEvent::Step(index, _) = entry.event { Some(index) } else { None };
        let get_attempt = |replay: &Transaction| {
            let work = replay.progress.steps[index?].current_phase.as_ref()?;
            Some((work.phase, work.attempt_count))
        };
        let previous_attempt = get_attempt(replay);
        replay.apply(&entry);
        let (phase, attempt) = get_attempt(replay).or(previous_attempt).unzip();
        let mut view = Self {
            at: entry.at,
            event: HistoryEventType::Other,
            step: index.map(|index| replay.plan.steps()[index].name.clone()),
            phase,
            attempt,
            detail: None,
            reason: None,
            log: None,
            until: None,
        };
        let (event, detail) = match entry.event {
            JournalEvent::CommitRequested => (HistoryEventType::CommitAsked, None),
            JournalEvent::Prepared => (HistoryEventType::Prepared, None),
            JournalEvent::Decided(Decision::Commit) => (HistoryEventType::DecidedCommit, None),
            JournalEvent::Decided(abort) => {
                (HistoryEventType::DecidedAbort, describe_abort_reason(replay, abort))
            }
            JournalEvent::Finished => {
                (HistoryEventType::Finished, Some(replay.state().to_string()))
            }
            JournalEvent::SettleRestarted => (HistoryEventType::Recovered, None),
            JournalEvent::WaitingForLock(reason) => {
                (HistoryEventType::Waiting, Some(reason.message))
            }
            JournalEvent::Locked => (HistoryEventType::Locked, None),
            JournalEvent::Restored { .. } => (HistoryEventType::Restored, None),
            JournalEvent::Surveyed { .. } => {
                (HistoryEventType::Surveyed, Some(describe_findings(replay)))
            }
            JournalEvent::Reconciled => (HistoryEventType::Reconciled, None),
            JournalEvent::Step(_, step_event) => view.apply_step_event(step_event),
        };
        Self { event, detail, ..view }
    }

    /// Copies the fields of `event` into `self`, and returns its type and detail.
    fn apply_step_event(&mut self, event: StepEvent) -> (HistoryEventType, Option<String>) {
        match event {
            StepEvent::Attempted { .. } => (HistoryEventType::Attempted, None),
            StepEvent::ResolveStarted => (HistoryEventType::Asked, None),
            StepEvent::Replied { reply, log } => {
                (self.reason, self.log) = (reply.reason().cloned(), log);
                (HistoryEventType::Answered, Some(reply.label().into()))
            }
            StepEvent::ConfirmedNotApplied => (HistoryEventType::Cleared, None),
            StepEvent::BackedOff { until } => {
                self.until = Some(until);
                (HistoryEventType::BackedOff, None)
            }
            StepEvent::Parked(Some(reason)) => (HistoryEventType::Parked, Some(reason.to_string())),
            StepEvent::Parked(None) => (HistoryEventType::Unparked, None),
            StepEvent::Skipped => (HistoryEventType::Skipped, None),
            StepEvent::BindingFailed(reason) => {
                self.reason = Some(reason);
                (HistoryEventType::Unbound, None)
            }
            StepEvent::LockTimedOut(_) => {
                (HistoryEventType::Parked, Some(ParkReason::LockHeld.to_string()))
            }
            StepEvent::FoundApplied { phase, .. } => {
                self.phase = Some(phase);
                (HistoryEventType::Adopted, None)
            }
            StepEvent::BeganInDoubt(_) => (HistoryEventType::Doubted, None),
            StepEvent::DecisionLost => {
                (HistoryEventType::Parked, Some(ParkReason::DecisionLost.to_string()))
            }
            StepEvent::Cancelled => (HistoryEventType::Dropped, None),
            StepEvent::Repaired { action, operator, reason } => (
                HistoryEventType::Repaired,
                Some(format!("{} by {operator}: {reason}", action.name())),
            ),
        }
    }
}

/// Formats each phase's result in the latest survey of `transaction`: `pay: commit applied, …`.
pub(crate) fn describe_findings(transaction: &Transaction) -> String {
    let steps = transaction.plan.steps().iter().zip(transaction.list_findings());
    let steps = steps.map(|(step, findings)| {
        let phases = step.mode.get_phases().iter();
        let phases =
            phases.map(|phase| format!("{phase} {}", findings.get(step.mode, *phase).as_str()));
        format!("{}: {}", step.name, Vec::from_iter(phases).join(", "))
    });
    Vec::from_iter(steps).join("; ")
}

/// Explains why `transaction` was aborted. Returns `None` if `decision` is a commit.
pub(crate) fn describe_abort_reason(
    transaction: &Transaction,
    decision: Decision,
) -> Option<String> {
    let Decision::Abort(cause) = decision else { return None };
    Some(match cause {
        AbortCause::Caller => "the caller rolled it back".into(),
        AbortCause::Deadline => "its deadline passed".into(),
        AbortCause::Restore => "the store lost writes, and it had not committed by then".into(),
        AbortCause::Refusal(step) => {
            // A step that failed or was rejected may have had an effect, so it was not refused.
            let is_refused = transaction.progress.steps[step]
                .last_error
                .as_ref()
                .is_none_or(|error| !error.is_final_failure());
            let verb = if is_refused { "was refused" } else { "was rejected or failed" };
            format!("{} {verb}", transaction.plan.steps()[step].name)
        }
    })
}
