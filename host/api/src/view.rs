//! The API's views of a transaction. They are the JSON response bodies, and the CLI parses them.

use assent_protocol::{
    CallState, CommitBy, JournalEntry, Json, Mode, NextAction, ParkReason, Phase, PhaseProgress,
    Reason, State, StepIndex, StepState, Timestamp, Transaction, TransactionId,
};
use assent_store::Summary;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::history::{HistoryEntry, describe_abort_reason};

/// A transaction and its steps.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct TransactionView {
    pub id: TransactionId,
    pub state: State,
    pub parked: bool,
    pub commit: CommitBy,
    pub caller: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flow: Option<String>,
    /// What it waits for: its locks, a paused or failing participant, or reconciliation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub abort_reason: Option<String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// When the transaction times out. Present only while it is undecided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<Timestamp>,
    /// The steps' inputs and outputs are left out, because the node had no memory for them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub payloads_omitted: bool,
    pub steps: Vec<StepView>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<Vec<HistoryEntry>>,
}

/// One step of a transaction.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StepView {
    pub name: String,
    pub participant: String,
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub operation: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_id: Option<String>,
    pub state: StepState,
    pub parked: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parked_reason: Option<ParkReason>,
    /// The input as it is sent to the participant. Present only for a parked step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit_output: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<Reason>,
    /// Present while a phase has started and has not succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub work: Option<WorkView>,
    pub updated_at: Timestamp,
}

/// The progress of a step's current phase.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkView {
    pub attempts: u32,
    /// Whether an attempt may have taken effect without confirmation.
    pub in_doubt: bool,
    /// One of `answer`, `prepare`, `commit`, `compensate`, `resolve`, `lock` or `operator`.
    pub next: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_at: Option<Timestamp>,
}

/// One page of transactions.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PageView {
    pub transactions: Vec<ListedView>,
    /// The `cursor` of the next page, or null on the last page.
    pub next_cursor: Option<String>,
}

/// A transaction in a list.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListedView {
    #[serde(flatten)]
    pub summary: Summary,
    /// Present only in a list of parked transactions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parked_steps: Vec<ParkedView>,
}

/// A parked step of a listed transaction.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ParkedView {
    pub name: String,
    pub participant: String,
    pub parked_reason: ParkReason,
    pub last_error: Option<Reason>,
}

impl From<Summary> for ListedView {
    fn from(summary: Summary) -> Self {
        Self { summary, parked_steps: Vec::new() }
    }
}

impl ListedView {
    /// Appends the parked steps of `transaction` to `parked_steps`.
    pub(crate) fn add_parked_steps(&mut self, transaction: &Transaction) {
        self.parked_steps.extend(transaction.steps().filter_map(|(step, step_progress)| {
            let (name, participant) = (step.name.clone(), step.participant.clone());
            Some(ParkedView {
                name,
                participant,
                parked_reason: step_progress.park_reason()?,
                last_error: step_progress.last_error.clone(),
            })
        }));
    }
}

impl TransactionView {
    /// Returns the view of `transaction`, without its history.
    pub(crate) fn from_transaction(transaction: &Transaction) -> Self {
        let (plan, progress) = (&transaction.plan, &transaction.progress);
        let filter_payload = |payload: Option<Json>| payload.filter(|_| progress.has_payloads);
        let steps =
            StepIndex::enumerate(transaction.steps()).map(|(index, (step, step_progress))| {
                StepView {
                    name: step.name.clone(),
                    participant: step.participant.clone(),
                    mode: step.mode,
                    operation: step.operation.clone(),
                    resource_id: step.resource_id.clone(),
                    state: step_progress.state,
                    parked: step_progress.park_reason().is_some(),
                    parked_reason: step_progress.park_reason(),
                    input: filter_payload(
                        step_progress
                            .park_reason()
                            .and_then(|_| transaction.bind_input(index).ok()),
                    ),
                    output: filter_payload(step_progress.output.clone()),
                    commit_output: filter_payload(step_progress.commit_output.clone()),
                    last_error: step_progress.last_error.clone(),
                    work: step_progress
                        .current_phase
                        .as_ref()
                        .map(|work| WorkView::new(work, transaction.get_next_action(index, work))),
                    updated_at: step_progress.updated_at,
                }
            });
        Self {
            id: transaction.id.clone(),
            state: transaction.state(),
            parked: transaction.is_parked(),
            commit: plan.request.commit_by(),
            caller: plan.caller.clone(),
            flow: plan.request.flow.clone(),
            waiting: describe_wait(transaction),
            description: plan.request.description.clone(),
            abort_reason: progress
                .decision
                .and_then(|decision| describe_abort_reason(transaction, decision)),
            created_at: plan.created_at,
            updated_at: progress.updated_at,
            deadline: plan
                .deadline()
                .filter(|_| progress.decision.is_none() && !transaction.may_have_lost_commit()),
            payloads_omitted: !progress.has_payloads,
            steps: steps.collect(),
            history: None,
        }
    }

    /// Sets `waiting`, if unset, to the first outage of a participant that still has to be called.
    /// `describe_outage` maps a participant's name to a phrase such as "is paused", or to `None`.
    pub(crate) fn with_outages(
        mut self,
        describe_outage: impl Fn(&str) -> Option<&'static str>,
    ) -> Self {
        let has_pending_calls = |step: &&StepView| match step.state {
            StepState::Committed => self.state == State::RollingBack,
            StepState::Compensated
            | StepState::Skipped
            | StepState::Refused
            | StepState::Cancelled => false,
            _ => true,
        };
        let describe = |step: &StepView| {
            describe_outage(&step.participant)
                .map(|outage| format!("{} {outage}", step.participant))
        };
        self.waiting =
            self.waiting.or(self.steps.iter().filter(has_pending_calls).find_map(describe));
        self
    }

    /// Returns the view of `transaction`, with a history built from its journal `entries`.
    pub fn with_history(transaction: &Transaction, entries: Vec<JournalEntry>) -> Self {
        // The entries do not store their phase and attempt, so replay them to recover those.
        let mut replay = Transaction::new(transaction.id.clone(), transaction.plan.clone());
        let history = entries.into_iter().map(|entry| HistoryEntry::from_entry(entry, &mut replay));
        Self { history: Some(history.collect()), ..Self::from_transaction(transaction) }
    }
}

/// Describes what blocks `transaction` as a whole: reconciliation or locks. `None` if nothing does.
fn describe_wait(transaction: &Transaction) -> Option<String> {
    match transaction.get_next_survey_time() {
        Some(time) => Some(format!("to be reconciled; its participants are asked again at {time}")),
        None if transaction.is_unreconciled() => {
            Some("for an operator to give its lost decision".into())
        }
        None => transaction.progress.lock_wait_reason.as_ref().map(|reason| reason.message.clone()),
    }
}

impl WorkView {
    /// Returns the view of `work`, whose next action is `next_action`.
    fn new(work: &PhaseProgress, next_action: NextAction) -> Self {
        let (next, next_at) = match (work.call_state, next_action) {
            _ if work.park_reason == Some(ParkReason::LockHeld) => ("lock".into(), None),
            (CallState::Attempting { .. } | CallState::Resolving { .. }, _) => {
                ("answer".into(), None)
            }
            (CallState::Idle { until }, NextAction::Attempt(phase)) => {
                (phase.to_string(), Some(until))
            }
            (CallState::Idle { until }, NextAction::Resolve) => ("resolve".into(), Some(until)),
            (_, NextAction::CompensateUnconfirmed | NextAction::Cancel) => {
                (Phase::Compensate.to_string(), None)
            }
            (_, NextAction::Stop) => ("operator".into(), None),
        };
        Self {
            attempts: work.attempt_count,
            in_doubt: work.in_doubt_until.is_some(),
            next,
            next_at,
        }
    }
}
