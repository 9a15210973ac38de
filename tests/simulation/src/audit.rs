//! Checks the invariants against the participants' ledgers and the responses that callers got.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use assent_protocol::{
    CallKind, CommitBy, ErrorCode, JournalEntry, JournalEvent, Mode, Outcome, ParkReason, Phase,
    Progress, RepairAction, Reply, Resolution, State, StepEvent, StepIndex, StepState, Transaction,
};
use assent_store::{LoadedTransaction, OutboxPage, Store};

use crate::{
    callers::{AMOUNT, Acknowledgement, CallerResponse, Callers},
    participants::{SINK, StepRecord},
    world::World,
};

/// How often each kind of event occurred, which shows that the runs cover it.
pub type EventCounts = BTreeMap<String, u64>;

/// An error describes the violated invariant.
type CheckResult = Result<(), String>;

/// Returns the formatted message as an error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

/// A finished transaction, with its participants' record of each step.
struct AuditCase {
    transaction: Transaction,
    history: Vec<JournalEntry>,
    step_records: Vec<StepRecord>,
}

/// Checks every invariant on the transactions in `store`, and counts their events.
pub async fn audit_transactions(
    world: &World,
    callers: &Callers<'_>,
    store: &Store,
) -> Result<EventCounts, String> {
    let mut cases = Vec::new();
    for id in &world.ids {
        let Some(LoadedTransaction { transaction, history, .. }) =
            store.transactions().read(id).await.unwrap()
        else {
            continue;
        };
        let mut ledgers = world.lock_ledgers();
        let take_record =
            |step| ledgers.step_records.remove(&(id.to_string(), step)).unwrap_or_default();
        let step_records = transaction.plan.step_indexes().map(take_record).collect();
        cases.push(AuditCase { transaction, history, step_records });
    }
    check_events(store, &cases).await?;
    let is_every_call_stored = world.lock_ledgers().step_records.is_empty();
    require!(is_every_call_stored, "a call was made for a transaction that is not stored");

    let mut counts = EventCounts::new();
    let acknowledged = callers.acknowledged.lock();
    let find_case = |id| {
        let case = cases.iter().find(|case| case.transaction.id == id);
        case.ok_or(format!("{id} was shown, and is not stored"))
    };
    for snapshot in world.observed_snapshots.lock().iter() {
        let states = find_case(snapshot.id.clone())?.replay_states();
        require!(
            states.contains(&snapshot.progress),
            "{} was shown a state it never had",
            snapshot.id
        );
    }
    for Acknowledgement { id, response } in acknowledged.iter() {
        find_case(id.clone())?
            .check_response(response)
            .map_err(|error| format!("{id}: {error}"))?;
    }
    for case in &cases {
        for step in case.transaction.plan.step_indexes() {
            let result = case.check_step(step).and_then(|()| case.check_order(step));
            result.map_err(|error| format!("{}/{step}: {error}", case.transaction.id))?;
        }
        case.count_events(&mut counts);
    }
    check_locks(&cases, &acknowledged)?;
    check_adapter_locks(&cases)?;
    check_versions(&cases)?;
    Ok(counts)
}

impl AuditCase {
    fn is_committed(&self) -> bool {
        self.transaction.state() == State::Committed
    }

    /// Every state that the transaction has had, by replaying its history.
    fn replay_states(&self) -> Vec<Progress> {
        let Transaction { id, plan, .. } = &self.transaction;
        let mut replay = Transaction::new(id.clone(), plan.clone());
        let mut snapshots = vec![replay.progress.clone()];
        for entry in &self.history {
            replay.apply(entry);
            snapshots.push(replay.progress.clone());
        }
        snapshots
    }

    /// The journal events of the step with the index `step`, in order.
    fn list_step_events(&self, step: StepIndex) -> impl Iterator<Item = &StepEvent> {
        self.history.iter().filter_map(move |entry| match &entry.event {
            JournalEvent::Step(index, event) if *index == step => Some(event),
            _ => None,
        })
    }

    /// Checks that `response`, which a caller got, agrees with the stored transaction.
    fn check_response(&self, response: &CallerResponse) -> CheckResult {
        let stored = &self.transaction.plan.request.description;
        match response {
            CallerResponse::Created { description, .. } => {
                require!(description == stored, "an acknowledged request was not the stored one")
            }
            CallerResponse::IdTaken { description } => {
                require!(description != stored, "a repeat of the stored request was refused")
            }
            CallerResponse::Decision { is_commit: true, is_granted: true } => require!(
                self.transaction.progress.is_commit_requested
                    || self.transaction.plan.request.commit_by() == CommitBy::Auto,
                "a commit was granted, but not stored"
            ),
            CallerResponse::Decision { is_commit, is_granted } => {
                let must_commit = is_commit == is_granted;
                require!(self.is_committed() == must_commit, "the decision was reversed");
            }
        }
        Ok(())
    }

    /// Checks the ledger, the calls and the park reasons of the step at `index`.
    fn check_step(&self, index: StepIndex) -> CheckResult {
        let step = &self.transaction.plan.steps()[index];
        let record = &self.step_records[index];
        if self.transaction.progress.steps[index].state == StepState::Skipped {
            require!(record.requests.is_empty(), "the step was skipped, but was called");
            return Ok(());
        }
        let state = self.transaction.state();
        let ledger = &record.ledger;
        require!(
            ledger.matches_outcome(step.mode, self.is_committed()),
            "{state}, with {ledger:?}"
        );

        let mut sent_attempts = BTreeSet::new();
        for call in record.requests.iter().map(|request| &request.call) {
            require!(call.input.as_str().contains(AMOUNT), "the step's input lost digits");
            if call.kind == CallKind::Resolve {
                continue;
            }
            let phase = call.phase;
            let is_vote = phase == step.mode.action_phase() && step.mode != Mode::Deferred;
            require!(
                is_vote || self.is_committed() == (phase == Phase::Commit),
                "{phase} when {state}"
            );
            let attempt_event = StepEvent::Attempted { phase, send_by: call.send_by };
            require!(
                self.list_step_events(index).any(|event| *event == attempt_event),
                "{phase} was never stored"
            );
            require!(
                sent_attempts.insert((phase as u8, call.attempt)),
                "one attempt was sent twice"
            );
        }
        let has_event =
            |predicate: fn(&StepEvent) -> bool| self.list_step_events(index).any(predicate);
        // The youngest transaction of a deadlock parks if it has a step in doubt.
        let was_deadlocked = has_event(|event| {
            matches!(event, StepEvent::Replied { reply, .. }
                if reply.reason().is_some_and(|reason| reason.code == ErrorCode::LockHeld)
                    && matches!(reply, Reply::Outcome(Outcome::Refused(_))
                        | Reply::Resolution(Resolution::CannotTell(_))))
        });
        require!(
            !has_event(|event| *event == StepEvent::Parked(Some(ParkReason::Refused)))
                || was_deadlocked
                || record.was_refused
                || has_event(|event| matches!(event, StepEvent::BindingFailed(_))),
            "the step was parked for a refusal that nobody gave"
        );
        require!(
            !has_event(|event| *event == StepEvent::Parked(Some(ParkReason::CannotTell)))
                || was_deadlocked
                || step.participant == "mute",
            "the step was parked although its participant can resolve it"
        );
        Ok(())
    }

    /// Checks that the step at `index` ran after its dependencies, and was compensated before them.
    fn check_order(&self, index: StepIndex) -> CheckResult {
        let plan = &self.transaction.plan;
        let get_action_phase = |step: StepIndex| plan.steps()[step].mode.action_phase();
        let find_sent_at = |step: StepIndex, phase| {
            self.step_records[step]
                .requests
                .iter()
                .find(|request| request.call.phase == phase)
                .map(|request| request.sent_at)
        };
        let find_applied_at = |step: StepIndex, phase| {
            self.step_records[step]
                .effects
                .iter()
                .find(|effect| effect.0 == phase)
                .map(|effect| effect.1)
        };
        let started_at = find_sent_at(index, get_action_phase(index));
        for &dependency in &plan.dependencies[index] {
            if self.transaction.progress.steps[dependency].state == StepState::Skipped {
                continue;
            }
            let dependency_applied_at = find_applied_at(dependency, get_action_phase(dependency));
            require!(
                started_at.is_none()
                    || dependency_applied_at.is_some() && dependency_applied_at < started_at,
                "the step was sent before step {dependency} was applied"
            );
            let compensated_at = find_applied_at(index, Phase::Compensate);
            require!(
                compensated_at.is_none()
                    || compensated_at < find_sent_at(dependency, Phase::Compensate),
                "step {dependency} was compensated before this dependent step"
            );
        }
        Ok(())
    }

    /// The event log positions of the transaction's first and last effect. `None` if it has none.
    fn find_effect_range(&self) -> Option<(usize, usize)> {
        let positions =
            || self.step_records.iter().flat_map(|record| &record.effects).map(|effect| effect.1);
        positions().min().zip(positions().max())
    }

    /// Adds the transaction's notable events and its final state to `counts`.
    fn count_events(&self, counts: &mut EventCounts) {
        let kinds = self.history.iter().filter_map(|entry| match &entry.event {
            JournalEvent::WaitingForLock(_) => Some("waited"),
            JournalEvent::Step(_, StepEvent::ConfirmedNotApplied) => Some("cleared"),
            JournalEvent::Step(_, StepEvent::Skipped) => Some("skipped"),
            JournalEvent::Step(_, StepEvent::Parked(Some(_))) => Some("parked"),
            JournalEvent::Step(_, StepEvent::Repaired { action, .. }) => Some(action.name()),
            JournalEvent::Step(_, StepEvent::Replied { reply, .. }) => match reply.reason()?.code {
                ErrorCode::Interrupted => Some("interrupted"),
                ErrorCode::LockHeld => Some("lock_held"),
                _ if reply.is_rejected() => Some("rejected"),
                _ => reply.has_failed().then_some("failed"),
            },
            _ => None,
        });
        for kind in kinds.chain([self.transaction.state().as_str()]) {
            *counts.entry(kind.into()).or_default() += 1;
        }
    }
}

/// Checks that the outbox has exactly the state changes of `cases`. It may consume the outbox.
async fn check_events(store: &Store, cases: &[AuditCase]) -> CheckResult {
    let mut stored_events = BTreeSet::new();
    let mut expected_events = BTreeSet::new();
    loop {
        let OutboxPage { rows, has_more } = store.outbox().read_pending_rows(SINK).await.unwrap();
        stored_events.extend(rows.iter().flat_map(|row| row.lines.lines()).map(str::to_owned));
        if !has_more {
            break;
        }
        store.outbox().acknowledge_rows(SINK, &rows, &[]).await.unwrap();
    }
    for AuditCase { transaction, history, .. } in cases {
        let events = transaction
            .list_state_changes(history)
            .into_iter()
            .map(|change| change.to_event(transaction));
        expected_events.extend(events.map(|event| serde_json::to_string(&event).unwrap()));
    }
    let mismatches: Vec<_> = stored_events.symmetric_difference(&expected_events).collect();
    require!(mismatches.is_empty(), "these events were lost or invented: {mismatches:#?}");
    Ok(())
}

/// Checks that transactions that share a lock had their effects one after the other, in order.
fn check_locks(cases: &[AuditCase], acknowledged: &[Acknowledgement]) -> CheckResult {
    let find_creation_range = |case: &AuditCase| {
        let own = acknowledged.iter().filter(|entry| entry.id == case.transaction.id);
        let positions = own.filter_map(|entry| match entry.response {
            CallerResponse::Created { requested_at, answered_at, .. } => {
                Some((requested_at, answered_at))
            }
            _ => None,
        });
        positions.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)))
    };
    for (a, b) in cases.iter().flat_map(|a| cases.iter().map(move |b| (a, b))) {
        let transaction_a = &a.transaction;
        let transaction_b = &b.transaction;
        let shares_lock = transaction_a
            .plan
            .request
            .locks
            .iter()
            .any(|key| transaction_b.plan.request.locks.contains(key));
        let Some((first, second)) = a
            .find_effect_range()
            .zip(b.find_effect_range())
            .filter(|ranges| shares_lock && ranges.0.0 < ranges.1.0)
        else {
            continue;
        };
        require!(
            first.1 < second.0,
            "{} and {} held one lock at once",
            transaction_a.id,
            transaction_b.id
        );
        let is_out_of_order =
            find_creation_range(a).zip(find_creation_range(b)).is_some_and(|(a, b)| b.1 < a.0);
        require!(
            !is_out_of_order,
            "{} got a lock ahead of the earlier {}",
            transaction_a.id,
            transaction_b.id
        );
    }
    Ok(())
}

/// Checks that, from a transaction's first effect under an adapter lock key until its last effect,
/// no other transaction has an effect under that key.
fn check_adapter_locks(cases: &[AuditCase]) -> CheckResult {
    let list_keyed_effects = |case: &AuditCase| {
        let steps = case.transaction.plan.steps().iter().zip(&case.step_records);
        let first_effects = steps.filter_map(|(step, record)| {
            Some((step.resource_id.clone()?, record.effects.first()?.1))
        });
        Vec::from_iter(first_effects)
    };
    for (a, b) in cases.iter().flat_map(|a| cases.iter().map(move |b| (a, b))) {
        let holder = &a.transaction.id;
        let other = &b.transaction.id;
        let Some((_, last_effect)) = a.find_effect_range().filter(|_| holder != other) else {
            continue;
        };
        for (key, first_effect) in list_keyed_effects(a) {
            let is_conflicting = |effect: &(String, usize)| {
                effect.0 == key && (first_effect..last_effect).contains(&effect.1)
            };
            let has_conflict = list_keyed_effects(b).iter().any(is_conflicting);
            require!(!has_conflict, "{other} acted under the key {key} while {holder} held it");
        }
    }
    Ok(())
}

/// Checks that each call used its step's pinned version, unless moved, and that version's settings.
fn check_versions(cases: &[AuditCase]) -> CheckResult {
    let mut settings = HashMap::new();
    for case in cases {
        for (step, record) in StepIndex::enumerate(&case.step_records) {
            let is_move = |event: &StepEvent| {
                matches!(event, StepEvent::Repaired { action: RepairAction::Move(_), .. })
            };
            let was_moved = case.list_step_events(step).any(is_move);
            for request in &record.requests {
                let known_settings =
                    *settings.entry(request.version_id).or_insert(&request.settings);
                let has_pinned_version = was_moved
                    || request.version_id == case.transaction.plan.participants[step].version_id;
                require!(
                    has_pinned_version && *known_settings == request.settings,
                    "{} made a call with the wrong version or settings",
                    case.transaction.id
                );
            }
        }
    }
    Ok(())
}
