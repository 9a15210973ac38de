//! Executes operators' repairs: selects the steps, then validates, audits and applies the actions.

use std::{collections::BTreeMap, sync::Arc};

use assent_protocol::{
    Event, Json, ParkReason, Repair, RepairAction, State, StepIndex, Transaction, TransactionId,
};
use assent_store::{Cursor, Store, TransactionFilter};
use futures_util::future::{BoxFuture, join_all};
use serde_json::json;

use crate::{
    Error, Snapshot,
    access::Caller,
    audit::AuditLog,
    cluster::LocalNode,
    deployment::{Deployment, Registry},
    reader::TransactionReader,
    recovery::StoreRecovery,
    requests::Requests,
};

/// The number of transactions that one filtered repair request examines.
const PAGE_SIZE: u32 = 200;
/// The transactions of a page are repaired in groups of about this size, to bound their memory.
const GROUP_BYTES: usize = 2 << 20;

/// An operator's repair. Each of `step`, `participant`, `parked_reason` and `flow` filters if set.
pub struct RepairCommand {
    pub action: RepairKind,
    pub step: Option<String>,
    pub participant: Option<String>,
    pub parked_reason: Option<ParkReason>,
    pub flow: Option<String>,
    pub reason: String,
    pub dry_run: bool,
}

/// What a repair does to each selected step.
pub enum RepairKind {
    Retry,
    /// Holds the step's output.
    MarkApplied(Json),
    MarkNotApplied,
    /// An optional replacement for the whole input, and then values to set by JSON pointer.
    Amend(Option<Json>, BTreeMap<String, Json>),
    /// Pins the step to the participant's current version and policy.
    Move,
}

/// The results of one page, and the cursor of the next page if there is one.
type RepairPage = (Vec<RepairResult>, Option<Cursor>);

/// The outcome of a repair for one transaction.
pub struct RepairResult {
    pub id: TransactionId,
    /// The names of the selected steps.
    pub steps: Vec<String>,
    /// Why the repair was rejected. `None` if it was applied, or would be in a dry run.
    pub error: Option<String>,
}

/// Executes operators' repairs.
pub struct Repairs {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    registry: Arc<Registry>,
    audit_log: Arc<AuditLog>,
    store_recovery: Arc<StoreRecovery>,
    reader: Arc<TransactionReader>,
    requests: Arc<Requests>,
}

impl Repairs {
    pub(crate) fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        registry: &Arc<Registry>,
        audit_log: &Arc<AuditLog>,
        store_recovery: &Arc<StoreRecovery>,
        reader: &Arc<TransactionReader>,
        requests: &Arc<Requests>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            registry: registry.clone(),
            audit_log: audit_log.clone(),
            store_recovery: store_recovery.clone(),
            reader: reader.clone(),
            requests: requests.clone(),
        })
    }

    /// Applies `command` to transaction `id`. If no step matches, the result's `error` says so.
    pub fn repair_transaction<'a>(
        &'a self,
        caller: &'a Caller,
        id: &'a TransactionId,
        command: &'a RepairCommand,
    ) -> BoxFuture<'a, Result<RepairResult, Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let found = self
                .reader
                .find_transaction(id)
                .await?
                .ok_or_else(|| Error::NotFound(id.clone()))?;
            let create_no_match_result = || {
                RepairResult {
            id: id.clone(),
            steps: Vec::new(),
            error: Some(match command.action {
                RepairKind::Move => {
                    "the transaction has no step that matches and is still on an earlier version"
                        .into()
                }
                _ => format!(
                    "the transaction is {}, and no step of it that matches is parked",
                    found.state()
                ),
            }),
        }
            };
            let mut results = self
                .repair_transactions(caller, std::slice::from_ref(&found), command, true)
                .await?;
            Ok(results.pop().unwrap_or_else(create_no_match_result))
        })
    }

    /// Applies `command` to one page of the transactions that match `state` and `parked`, starting
    /// at the cursor `before`. Returns the results and the next page's cursor.
    pub fn repair_page<'a>(
        &'a self,
        caller: &'a Caller,
        state: Option<State>,
        parked: bool,
        before: Option<Cursor>,
        command: &'a RepairCommand,
    ) -> BoxFuture<'a, Result<RepairPage, Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let page = self
                .store
                .transactions()
                .list(&TransactionFilter { state, parked, caller: None, before }, PAGE_SIZE)
                .await?;
            let mut results = Vec::new();
            let mut group = Vec::new();
            let mut group_bytes = 0;
            for summary in &page.transactions {
                let Some(found) = self.requests.find_readable_transaction(&summary.id).await?
                else {
                    continue;
                };
                group_bytes += found.estimate_size();
                group.push(found);
                if group_bytes > GROUP_BYTES {
                    results.extend(
                        self.repair_transactions(
                            caller,
                            &std::mem::take(&mut group),
                            command,
                            false,
                        )
                        .await?,
                    );
                    group_bytes = 0;
                }
            }
            results.extend(self.repair_transactions(caller, &group, command, false).await?);
            Ok((results, page.next))
        })
    }

    /// Audits and applies `command`, and omits those of `transactions` in which no step matches.
    /// `by_id` says that the operator named the transaction.
    async fn repair_transactions(
        &self,
        caller: &Caller,
        transactions: &[Snapshot],
        command: &RepairCommand,
        by_id: bool,
    ) -> Result<Vec<RepairResult>, Error> {
        // A mark only adds to what is known, which a reconciliation then takes into account.
        match command.action {
            _ if command.dry_run => {}
            RepairKind::MarkApplied(_) | RepairKind::MarkNotApplied if !self.node.is_paused => {
                self.store_recovery.prepare_for_marks().await?;
            }
            _ => self.node.require_changeable_store()?,
        }
        // Held until the end, so that the versions that steps are moved to are not collected.
        let deployment = self.registry.current();
        let now = self.store.clock.now();
        let mut planned = Vec::new();
        for transaction in transactions {
            let selected_steps = command.select_steps(transaction, &deployment, by_id);
            let steps =
                selected_steps.iter().map(|&index| transaction.plan.steps()[index].name.clone());
            let create_step_action = |&index: &StepIndex| {
                let attempt = transaction.progress.steps[index].current_attempt();
                Ok((index, attempt, command.create_action(transaction, index, &deployment)?))
            };
            let repair = selected_steps
                .iter()
                .map(create_step_action)
                .collect::<Result<_, String>>()
                .and_then(|actions| {
                    let repair = Repair {
                        operator: caller.name.clone(),
                        reason: command.reason.clone(),
                        actions,
                    };
                    repair
                        .check(transaction, now)
                        .map(|()| repair)
                        .map_err(|problem| problem.to_string())
                });
            if !selected_steps.is_empty() {
                planned.push((transaction.id.clone(), steps.collect::<Vec<_>>(), repair));
            }
        }
        let allowed = planned.iter().filter(|(_, _, repair)| repair.is_ok() && !command.dry_run);
        let allowed: BTreeMap<_, _> = allowed.map(|(id, steps, _)| (id.as_str(), steps)).collect();
        if let Some(Ok(repair)) = planned
            .iter()
            .map(|(_, _, repair)| repair)
            .find(|repair| repair.is_ok() && !command.dry_run)
        {
            let detail = json!({ "action": repair.actions[0].2.name(), "steps": allowed });
            self.audit_log.audit_operator_action(caller, "repair", &command.reason, detail).await?;
        }
        let execute = async |(id, steps, repair): (_, _, Result<Repair, String>)| {
            let error = match repair {
                Ok(_) if command.dry_run => None,
                Ok(repair) => {
                    match self.requests.submit_event(caller, &id, Event::Repair(repair)).await {
                        Ok(_) => None,
                        Err(Error::Conflict(problem)) => Some(problem.to_string()),
                        Err(other) => return Err(other),
                    }
                }
                Err(problem) => Some(problem),
            };
            Ok(RepairResult { id, steps, error })
        };
        join_all(planned.into_iter().map(execute)).await.into_iter().collect()
    }
}

impl RepairCommand {
    /// Returns the indexes of the steps of `transaction` that this command applies to. With
    /// `by_id`, a retry also selects pending steps that are not parked.
    fn select_steps(
        &self,
        transaction: &Transaction,
        deployment: &Deployment,
        by_id: bool,
    ) -> Vec<StepIndex> {
        let Transaction { plan, progress, .. } = transaction;
        let matches = |expected: &Option<String>, name: Option<&String>| {
            expected.is_none() || expected.as_ref() == name
        };
        let selected_steps =
            StepIndex::enumerate(transaction.steps()).filter(|(index, (step, step_progress))| {
                let is_eligible = match self.action {
                    RepairKind::Move => {
                        let current = deployment.participants.get(&step.participant);
                        let pinned =
                            current.and_then(|participant| participant.pin_step(step).ok());
                        let old = &plan.participants[*index];
                        !progress.finished
                            && !step_progress.has_nothing_to_compensate()
                            && pinned.is_none_or(|new| {
                                (new.version_id, new.policy) != (old.version_id, old.policy)
                            })
                    }
                    RepairKind::Retry if by_id => step_progress.current_phase.is_some(),
                    _ => step_progress.park_reason().is_some(),
                };
                is_eligible
                    && matches(&self.step, Some(&step.name))
                    && matches(&self.participant, Some(&step.participant))
                    && matches(&self.flow, plan.request.flow.as_ref())
                    && (self.parked_reason.is_none()
                        || self.parked_reason == step_progress.park_reason())
            });
        selected_steps.map(|(index, _)| index).collect()
    }

    /// Builds the action for step `index` of `transaction`. `Err` holds a message for the operator.
    fn create_action(
        &self,
        transaction: &Transaction,
        index: StepIndex,
        deployment: &Deployment,
    ) -> Result<RepairAction, String> {
        let step = &transaction.plan.steps()[index];
        Ok(match &self.action {
            RepairKind::Retry => RepairAction::Retry,
            RepairKind::MarkApplied(output) => RepairAction::MarkApplied(output.clone()),
            RepairKind::MarkNotApplied => RepairAction::MarkNotApplied,
            RepairKind::Amend(whole_input, values) => {
                let input = whole_input.clone().or_else(|| transaction.bind_input(index).ok());
                let input = input
                    .ok_or("the step's `bind` pointers found nothing; give the whole input")?;
                let values =
                    values.iter().map(|(pointer, value)| (&**pointer, value.as_str())).collect();
                RepairAction::Amend(
                    input.with_values("set", &values).map_err(|problem| problem.to_string())?,
                )
            }
            RepairKind::Move => {
                let create_removed_error =
                    || format!("{} is not in the config; put it back", step.participant);
                let current = deployment
                    .participants
                    .get(&step.participant)
                    .ok_or_else(create_removed_error)?;
                RepairAction::Move(current.pin_step(step).map_err(|problem| problem.to_string())?)
            }
        })
    }
}
