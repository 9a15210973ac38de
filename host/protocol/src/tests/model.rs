//! Model-checks every execution of a small transaction with stateright.
//!
//! Two nodes share the stored state. The owner receives the replies. The other node stores callers'
//! requests without making calls, or takes over while the owner's requests are still in transit.
//! Time advances only by [`ModelAction::Settle`], after which no earlier request can take effect.
//! With a restore, the stored state is also backed up and restored once, at any two moments.

use std::{
    hash::{Hash, Hasher},
    mem::discriminant,
    sync::Arc,
    thread,
    time::Duration,
};

use stateright::{Checker, HasDiscoveries, Model, Property};

use super::*;

const MODES: [Mode; 4] = [Mode::TwoPhase, Mode::Saga, Mode::Pivot, Mode::Deferred];
const POLICY: Policy = Policy {
    call_timeout: Duration::from_secs(1),
    settle: Duration::from_secs(1),
    backoff: Duration::ZERO,
    park_after: u32::MAX,
    reply_timeout: None,
};
/// Longer than any backoff, and far shorter than the transaction's timeout.
const SETTLE_DURATION: Duration = Duration::from_secs(120);

struct TransactionModel {
    plan: Arc<Plan>,
    /// The number of faults that one execution may contain.
    max_fault_count: u8,
    has_restore: bool,
}

#[derive(Clone, Debug)]
struct ModelState {
    stored: Transaction,
    now: Timestamp,
    wake_at: Option<Timestamp>,
    /// The other node has written, or a timer has fired, since the owner's last transition.
    is_transition_due: bool,
    /// For each step, the call that the owner awaits.
    calls: Vec<Option<PendingCall>>,
    /// Requests whose reply no node awaits, and that may still take effect.
    orphaned_requests: Vec<(StepIndex, Phase)>,
    ledgers: Vec<Ledger>,
    remaining_fault_count: u8,
    backup: Option<Transaction>,
    /// When the backup was restored.
    epoch: Option<Timestamp>,
    /// The history that the restore lost had decided to commit.
    has_lost_commit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum PendingCall {
    Attempt(Phase),
    Resolve(Phase),
    /// The participant has evaluated `resolve`, and its "not applied" is in transit.
    NotAppliedReply,
}

/// One step of an execution.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ModelAction {
    Reply(StepIndex),
    Refuse(StepIndex),
    /// The request has its effect, and the participant answers that it failed permanently.
    Fail(StepIndex),
    /// The participant answers that the request is invalid. It may still have its effect.
    Reject(StepIndex),
    RequestRetry(StepIndex),
    TimeOut(StepIndex),
    /// The orphaned request at this index reaches its participant.
    DeliverOrphan(usize),
    RequestDecision {
        commit: bool,
        via_owner: bool,
    },
    TakeOver,
    RunTransition,
    Settle,
    Expire,
    BackUp,
    Restore,
    Survey {
        can_tell: bool,
    },
    /// An operator supplies the decision that was lost, or rolls back if there was none.
    SupplyDecision,
}

impl ModelState {
    /// Runs the owner's transition with `event`, if any, and marks its calls as pending.
    fn run_transition(&mut self, event: Option<Event>) {
        let mut transition =
            self.stored.begin_transition_in_epoch(self.now, self.epoch, Timestamp(0));
        let _conflict = event.map(|event| transition.handle_event(event));
        let Effects { calls, wake_at, .. } = transition.finish();
        let deadline = self.stored.plan.deadline().filter(|deadline| *deadline > self.now);
        self.wake_at = wake_at.filter(|at| Some(*at) != deadline);
        self.is_transition_due = false;
        for Call { step, kind, phase, .. } in calls {
            let pending_call =
                if kind == CallKind::Attempt { PendingCall::Attempt } else { PendingCall::Resolve };
            assert_eq!(
                self.calls[step].replace(pending_call(phase)),
                None,
                "two calls of one step"
            );
        }
    }

    /// Ends the pending call of `step` with the result of `reply` for that call's kind.
    fn deliver_reply(&mut self, step: StepIndex, reply: impl FnOnce(CallKind) -> Reply) {
        let is_attempt = matches!(self.calls[step].take(), Some(PendingCall::Attempt(_)));
        let reply = reply(if is_attempt { CallKind::Attempt } else { CallKind::Resolve });
        self.run_transition(Some(Event::Replied { step, reply, log: None }));
    }

    /// Adds the pending attempt of `step`, if there is one, to `orphaned_requests`.
    fn orphan_request(&mut self, step: StepIndex) {
        if let Some(PendingCall::Attempt(phase)) = self.calls[step] {
            self.orphaned_requests.push((step, phase));
            self.orphaned_requests.sort_by_key(|(step, phase)| (*step, *phase as u8));
        }
    }

    /// Applies a request for `phase` to the ledger of `step`.
    fn apply_request(&mut self, step: StepIndex, phase: Phase) {
        let plan = &self.stored.plan;
        self.ledgers[step].apply_request(
            plan.steps()[step].mode,
            plan.participants[step].idempotent,
            phase,
        );
    }

    /// Answers the pending call of `step` truthfully. A "not applied" arrives on a second call.
    fn answer_call(&mut self, step: StepIndex) {
        let reply = match self.calls[step].expect("the step has a pending call") {
            PendingCall::Attempt(phase) => {
                self.apply_request(step, phase);
                Reply::Outcome(Outcome::Applied(Json::default()))
            }
            PendingCall::Resolve(phase) if self.ledgers[step].has_effect(phase) => {
                Reply::Resolution(Resolution::Applied(Json::default()))
            }
            PendingCall::Resolve(_) => {
                return self.calls[step] = Some(PendingCall::NotAppliedReply);
            }
            PendingCall::NotAppliedReply => Reply::Resolution(Resolution::NotApplied),
        };
        self.deliver_reply(step, |_| reply);
    }

    /// Runs a whole survey. Participants answer from their ledgers if `can_tell`.
    fn run_survey(&mut self, can_tell: bool) {
        let mut survey = Survey::start(&self.stored, self.now).expect("a survey is due");
        while let Some(Call { step, phase, .. }) = survey.get_next_call(self.now) {
            survey.record_reply(Reply::Resolution(
                match self.ledgers[step].reports_applied(phase) {
                    _ if !can_tell => Resolution::CannotTell(build_reason()),
                    true => Resolution::Applied(Json::default()),
                    false => Resolution::NotApplied,
                },
            ));
        }
        self.run_transition(Some(Event::Surveyed(survey.finish())));
    }

    fn is_overdue(&self) -> bool {
        self.stored.plan.deadline() <= Some(self.now)
    }

    /// The key by which states are deduplicated. It omits counters, and keeps only time ordering.
    fn to_state_key(&self) -> impl Hash + PartialEq {
        let stored = self.build_transaction_key(&self.stored);
        let backup = self.backup.as_ref().map(|backup| self.build_transaction_key(backup));
        let flags = (
            self.is_transition_due,
            self.wake_at.is_some(),
            self.remaining_fault_count,
            self.has_lost_commit,
        );
        (stored, backup, flags, &self.calls, &self.orphaned_requests, &self.ledgers)
    }

    /// The part of the state key that describes `phase_progress`.
    fn build_phase_key(&self, phase_progress: &PhaseProgress) -> impl Hash + PartialEq + use<> {
        let PhaseProgress { phase, call_state, in_doubt_until, attempt_count, .. } =
            *phase_progress;
        let reference_time = match call_state {
            CallState::Resolving { started_at } => started_at,
            _ => self.now,
        };
        let doubt_expiry = in_doubt_until.map(|until| (until <= reference_time, until <= self.now));
        let is_backing_off = matches!(call_state, CallState::Idle { until } if until > self.now);
        let flags = (phase_progress.is_refused, phase_progress.has_failed, attempt_count > 0);
        (phase, discriminant(&call_state), is_backing_off, doubt_expiry, flags)
    }

    /// The part of the state key that describes `transaction`.
    fn build_transaction_key(&self, transaction: &Transaction) -> impl Hash + PartialEq + use<> {
        let Progress { is_commit_requested, prepared, finished, steps, .. } = &transaction.progress;
        let build_step_key = |step: &StepProgress| {
            let phase_progress =
                step.current_phase.as_deref().map(|phase| self.build_phase_key(phase));
            (discriminant(&step.state), step.output.is_some(), step.awaits_decision, phase_progress)
        };
        let steps: Vec<_> = steps.iter().map(build_step_key).collect();
        let recovery = transaction.progress.recovery.as_ref().map(|recovery| {
            let is_settled = recovery.get_settling_time(&transaction.plan) <= self.now;
            let is_final = recovery.has_final_findings(&transaction.plan);
            (recovery.is_reconciled, recovery.findings.clone(), is_settled, is_final)
        });
        let is_overdue = transaction.plan.deadline() <= Some(self.now);
        let state = transaction.state().as_str();
        (*is_commit_requested, *prepared, *finished, state, steps, recovery, is_overdue)
    }
}

impl Hash for ModelState {
    /// Hashes only the state key, so that the checker merges equivalent states.
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.to_state_key().hash(hasher);
    }
}

impl PartialEq for ModelState {
    fn eq(&self, other: &Self) -> bool {
        self.to_state_key() == other.to_state_key()
    }
}

impl Model for TransactionModel {
    type State = ModelState;
    type Action = ModelAction;

    /// Returns the only initial state: a new transaction, with no call made and no fault used.
    fn init_states(&self) -> Vec<ModelState> {
        let step_count = self.plan.steps().len();
        vec![ModelState {
            stored: Transaction::new(TransactionId::parse("t", "id").unwrap(), self.plan.clone()),
            now: self.plan.created_at,
            wake_at: None,
            is_transition_due: true,
            calls: vec![None; step_count],
            orphaned_requests: Vec::new(),
            ledgers: vec![Ledger::default(); step_count],
            remaining_fault_count: self.max_fault_count,
            backup: None,
            epoch: None,
            has_lost_commit: false,
        }]
    }

    /// Appends to `actions` every event that can happen in `model_state`, including faults.
    fn actions(&self, model_state: &ModelState, actions: &mut Vec<ModelAction>) {
        actions.extend((0..model_state.orphaned_requests.len()).map(ModelAction::DeliverOrphan));
        actions.extend(model_state.backup.is_some().then_some(ModelAction::Restore));
        if model_state.stored.progress.finished {
            return;
        }
        if self.has_restore && model_state.backup.is_none() && model_state.epoch.is_none() {
            actions.push(ModelAction::BackUp);
        }
        if model_state.stored.get_next_survey_time().is_some_and(|time| time <= model_state.now) {
            actions.extend([true, false].map(|can_tell| ModelAction::Survey { can_tell }));
        }
        actions.extend(
            model_state.stored.needs_operator_decision().then_some(ModelAction::SupplyDecision),
        );
        actions.push(ModelAction::Settle);
        actions.extend(model_state.is_transition_due.then_some(ModelAction::RunTransition));
        for (step, pending_call) in StepIndex::enumerate(&model_state.calls)
            .filter_map(|(index, call)| Some((index, (*call)?)))
        {
            actions.push(ModelAction::Reply(step));
            if model_state.remaining_fault_count > 0 {
                actions.extend([
                    ModelAction::RequestRetry(step),
                    ModelAction::TimeOut(step),
                    ModelAction::TakeOver,
                ]);
                actions.extend(
                    matches!(pending_call, PendingCall::Attempt(_))
                        .then_some(ModelAction::Refuse(step)),
                );
                // If its reply is lost, the model cannot tell a partial effect from a complete one.
                let action = model_state.stored.plan.steps()[step].mode.action_phase();
                let may_fail =
                    pending_call == PendingCall::Attempt(action) && model_state.backup.is_none();
                actions.extend(may_fail.then_some(ModelAction::Fail(step)));
                actions.extend(
                    (pending_call == PendingCall::Attempt(action))
                        .then_some(ModelAction::Reject(step)),
                );
            }
        }
        if model_state.stored.progress.decision.is_none() {
            actions.extend((!model_state.is_overdue()).then_some(ModelAction::Expire));
            for via_owner in [true, false] {
                actions.extend(
                    [true, false].map(|commit| ModelAction::RequestDecision { commit, via_owner }),
                );
            }
        }
    }

    /// Applies `next_action` to a copy of `before`. A fault decrements `remaining_fault_count`.
    fn next_state(&self, before: &ModelState, next_action: ModelAction) -> Option<ModelState> {
        let mut model_state = before.clone();
        let is_fault = matches!(
            next_action,
            ModelAction::Refuse(_)
                | ModelAction::Fail(_)
                | ModelAction::Reject(_)
                | ModelAction::RequestRetry(_)
                | ModelAction::TimeOut(_)
                | ModelAction::TakeOver
        );
        model_state.remaining_fault_count -= u8::from(is_fault);
        match next_action {
            ModelAction::Reply(step) => model_state.answer_call(step),
            ModelAction::Refuse(step) => model_state
                .deliver_reply(step, |_| Reply::Outcome(Outcome::Refused(build_reason()))),
            ModelAction::Fail(step) => {
                model_state
                    .apply_request(step, model_state.stored.plan.steps()[step].mode.action_phase());
                model_state.deliver_reply(step, |_| Reply::failed(build_reason()));
            }
            ModelAction::Reject(step) => {
                model_state.orphan_request(step);
                model_state.deliver_reply(step, |_| Reply::rejected(build_reason()));
            }
            ModelAction::BackUp => model_state.backup = Some(model_state.stored.clone()),
            ModelAction::Restore => {
                self.plan.step_indexes().for_each(|step| model_state.orphan_request(step));
                model_state.calls.fill(None);
                model_state.has_lost_commit =
                    model_state.stored.progress.decision == Some(Decision::Commit);
                model_state.stored = model_state.backup.take()?;
                model_state.epoch = Some(model_state.now);
                model_state.run_transition(None);
            }
            ModelAction::Survey { can_tell } => model_state.run_survey(can_tell),
            ModelAction::SupplyDecision => {
                let has_applied_pivot = model_state
                    .stored
                    .progress
                    .status_sets
                    .pivot
                    .is_some_and(|pivot| model_state.ledgers[pivot].has_effect(Phase::Commit));
                let commit = model_state.has_lost_commit || has_applied_pivot;
                model_state.run_transition(Some(Event::OperatorDecision { commit }));
            }
            ModelAction::RequestRetry(step) => {
                model_state.deliver_reply(step, |kind| Reply::not_sent(kind, build_reason()))
            }
            ModelAction::TimeOut(step) => {
                model_state.orphan_request(step);
                model_state.deliver_reply(step, |kind| Reply::interrupted(kind, build_reason()));
            }
            ModelAction::DeliverOrphan(index) => {
                let (step, phase) = model_state.orphaned_requests.remove(index);
                model_state.apply_request(step, phase);
            }
            ModelAction::RequestDecision { commit, via_owner } => {
                let event = if commit { Event::Commit } else { Event::Rollback };
                if via_owner {
                    model_state.run_transition(Some(event));
                } else {
                    let _conflict =
                        model_state.stored.begin_transition(model_state.now).handle_event(event);
                    model_state.is_transition_due |=
                        model_state.stored.progress != before.stored.progress;
                }
            }
            ModelAction::TakeOver => {
                self.plan.step_indexes().for_each(|step| model_state.orphan_request(step));
                model_state.calls.fill(None);
                model_state.run_transition(Some(Event::Recovered));
            }
            ModelAction::RunTransition => model_state.run_transition(None),
            ModelAction::Settle => {
                model_state.orphaned_requests.clear();
                model_state.now = model_state.now + SETTLE_DURATION;
                model_state.is_transition_due |= model_state.wake_at.take().is_some();
            }
            // Move the deadline to now, since advancing time would also settle every request.
            ModelAction::Expire => {
                let plan = Arc::make_mut(&mut model_state.stored.plan);
                plan.created_at =
                    model_state.now - Duration::from_secs(limits::MAX_TIMEOUT_SECONDS.into());
                model_state.is_transition_due = true;
            }
        }
        Some(model_state)
    }

    /// Lists the properties to check, such as atomicity and the absence of duplicate effects.
    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always(
                "the outcome is atomic, with no duplicate effect",
                |_, model_state: &ModelState| {
                    let committed = model_state.stored.state() == State::Committed;
                    let mut steps =
                        model_state.stored.plan.steps().iter().zip(&model_state.ledgers);
                    !model_state.stored.progress.finished
                        || steps.all(|(step, ledger)| ledger.matches_outcome(step.mode, committed))
                },
            ),
            Property::always("a lost commit is never aborted", |_, model_state: &ModelState| {
                !(model_state.has_lost_commit && model_state.stored.is_aborted())
            }),
            Property::always(
                "the transaction is quiescent or can progress",
                |_, model_state: &ModelState| {
                    let ModelState { stored, is_transition_due, wake_at, calls, .. } = model_state;
                    stored.is_quiescent()
                        || *is_transition_due
                        || wake_at.is_some()
                        || calls.iter().any(Option::is_some)
                },
            ),
            Property::sometimes("the transaction commits", |_, model_state: &ModelState| {
                model_state.stored.state() == State::Committed
            }),
        ]
    }
}

/// Every valid plan of `step_count` steps: each mode, idempotence set and dependency set.
fn enumerate_plans(step_count: usize) -> Vec<Plan> {
    let mut lists = vec![Vec::<(Step, Idempotence)>::new()];
    for index in 0..step_count {
        let mut choices = Vec::new();
        for mode in MODES {
            let phases = match mode {
                Mode::TwoPhase => &[Phase::Prepare, Phase::Commit, Phase::Compensate][..],
                Mode::Saga => &[Phase::Commit, Phase::Compensate],
                Mode::Pivot | Mode::Deferred => &[Phase::Commit],
            };
            // Past two steps, a participant is idempotent in every phase or in none.
            let idempotence_sets = enumerate_subsets(phases)
                .filter(|subset| step_count < 3 || subset.len() % phases.len() == 0);
            let earlier_names: Vec<_> =
                (1..=index).map(|number| format!("step-{number}")).collect();
            for idempotent_phases in idempotence_sets {
                choices.extend(enumerate_subsets(&earlier_names).map(|after| {
                    let step = Step {
                        participant: "p".into(),
                        mode,
                        after: Some(after),
                        ..Step::default()
                    };
                    (step, idempotent_phases.iter().copied().collect())
                }));
            }
        }
        let extend_list = |list: Vec<_>| {
            choices.iter().map(move |choice| [&list[..], std::slice::from_ref(choice)].concat())
        };
        lists = lists.into_iter().flat_map(extend_list).collect();
    }
    let plan_steps = |list: Vec<(Step, Idempotence)>| {
        let (steps, idempotence_sets): (_, Vec<_>) = list.into_iter().unzip();
        let commit = Some(CommitBy::Manual);
        let timeout_seconds = Some(limits::MAX_TIMEOUT_SECONDS);
        let mut request = Request { steps, commit, timeout_seconds, ..Request::default() };
        let mut idempotence_sets = idempotence_sets.into_iter();
        let pin_participant = |_: &Step| {
            Ok(PinnedParticipant {
                idempotent: idempotence_sets.next().unwrap(),
                policy: POLICY,
                ..PinnedParticipant::default()
            })
        };
        Plan::new(&mut request, "caller", Timestamp(0), Trace::default(), pin_participant).ok()
    };
    lists.into_iter().filter_map(plan_steps).collect()
}

fn enumerate_subsets<T: Clone>(items: &[T]) -> impl Iterator<Item = Vec<T>> {
    (0..1 << items.len()).map(move |bits: usize| {
        (0..items.len())
            .filter(|index| bits >> index & 1 == 1)
            .map(|index| items[index].clone())
            .collect()
    })
}

/// Checks every plan of `step_count` steps with up to `max_fault_count` faults, and one restore if
/// `has_restore`. Panics with the counterexample if a property is violated.
fn check_model(step_count: usize, max_fault_count: u8, has_restore: bool) {
    let plans = enumerate_plans(step_count);
    let thread_count = thread::available_parallelism().unwrap().get();
    let check_plan = |plan: &Plan| {
        let checker =
            TransactionModel { plan: plan.clone().into(), max_fault_count, has_restore }.checker();
        let checker = checker.finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
        for (name, path) in checker.discoveries() {
            let actions = path.into_actions();
            assert!(
                name == "the transaction commits",
                "property violated: {name}\n{actions:?}\n{plan:?}"
            );
        }
        checker.assert_any_discovery("the transaction commits");
        checker.unique_state_count()
    };
    let check_share =
        |first| plans.iter().skip(first).step_by(thread_count).map(check_plan).sum::<usize>();
    let state_count: usize = thread::scope(|scope| {
        let shares =
            Vec::from_iter((0..thread_count).map(|first| scope.spawn(move || check_share(first))));
        shares.into_iter().map(|share| share.join().unwrap()).sum()
    });
    let restore = if has_restore { " and a restore" } else { "" };
    println!(
        "{step_count} steps, {max_fault_count} faults{restore}: {} plans, {state_count} states",
        plans.len()
    );
}

/// `MODEL=3,2` searches three steps with two faults, and `MODEL=2,1,restore` adds a restore.
#[test]
fn model_check_finds_no_property_violation() {
    let sizes = std::env::var("MODEL").unwrap_or("1,5 2,1 1,1,restore".into());
    for size in sizes.split(' ') {
        let has_restore = size.ends_with(",restore");
        let size = size.trim_end_matches(",restore").split_once(',').and_then(
            |(step_text, fault_text)| step_text.parse().ok().zip(fault_text.parse().ok()),
        );
        let (step_count, max_fault_count) = size.expect("write MODEL as STEPS,FAULTS");
        check_model(step_count, max_fault_count, has_restore);
    }
}
