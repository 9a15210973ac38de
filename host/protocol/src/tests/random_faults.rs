//! A seeded simulation of one transaction with delays, lost replies, refusals, crashes and repairs.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::*;

const POLICY: Policy = Policy {
    call_timeout: Duration::from_millis(100),
    settle: Duration::from_millis(300),
    backoff: Duration::from_millis(10),
    park_after: 4,
    reply_timeout: None,
};

enum SimulationEvent {
    /// A request reaches the participant. The number is the generation that awaits its reply.
    RequestArrives(Call, Option<u32>),
    /// A reply reaches the host: the generation that made the call, the step index and the reply.
    ReplyArrives(u32, StepIndex, Reply),
    CallerRequest(Event),
    Crash,
    /// An operator tries a random action, and marks only what the participant's ledger shows.
    Repair,
    Wake,
}

struct Simulation {
    rng: StdRng,
    now: Timestamp,
    transaction: Transaction,
    /// The original plan, before any `Move` repair.
    plan: Arc<Plan>,
    journal_bytes: Vec<u8>,
    /// The number of host restarts so far.
    generation: u32,
    event_queue: Vec<(Timestamp, SimulationEvent)>,
    wake_at: Option<Timestamp>,
    ledgers: Vec<Ledger>,
}

/// Generates a valid plan of one to five steps with random modes, dependencies and idempotence.
fn generate_plan(rng: &mut StdRng) -> Plan {
    loop {
        let steps = (0..rng.random_range(1..6)).map(|index| Step {
            participant: "p".into(),
            mode: *[Mode::TwoPhase, Mode::Saga, Mode::Saga, Mode::Pivot, Mode::Deferred]
                .choose(rng)
                .unwrap(),
            after: (index > 0 && rng.random_bool(0.4))
                .then(|| vec![format!("step-{}", rng.random_range(1..=index))]),
            ..Step::default()
        });
        let mut request =
            Request { steps: steps.collect(), timeout_seconds: Some(2), ..Request::default() };
        let pin_participant = |_: &Step| {
            let idempotent = PHASES.into_iter().filter(|_| rng.random_bool(0.6)).collect();
            Ok(PinnedParticipant {
                version_id: VersionId([0; 16]),
                idempotent,
                policy: POLICY,
                uses_locks: None,
            })
        };
        let trace = Trace::default();
        if let Ok(plan) = Plan::new(&mut request, "caller", Timestamp(0), trace, pin_participant) {
            return plan;
        }
    }
}

impl Simulation {
    /// Generates a plan and schedules caller requests, crashes and repairs, all from `seed`.
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let plan = Arc::new(generate_plan(&mut rng));
        let ledgers = vec![Ledger::default(); plan.steps().len()];
        let transaction = Transaction::new(
            TransactionId::parse(&format!("seed-{seed}"), "id").unwrap(),
            plan.clone(),
        );
        let now = Timestamp(0);
        let event_queue = Vec::new();
        let mut simulation = Self {
            rng,
            now,
            transaction,
            plan,
            journal_bytes: vec![],
            generation: 0,
            event_queue,
            wake_at: Some(now),
            ledgers,
        };
        for (probability, simulation_event) in [
            (0.9, SimulationEvent::CallerRequest(Event::Commit)),
            (0.3, SimulationEvent::CallerRequest(Event::Rollback)),
            (0.5, SimulationEvent::Crash),
            (0.5, SimulationEvent::Crash),
        ]
        .into_iter()
        .chain(std::iter::repeat_with(|| (0.5, SimulationEvent::Repair)).take(40))
        {
            if simulation.rng.random_bool(probability) {
                let max_delay_millis =
                    if let SimulationEvent::Repair = simulation_event { 2000 } else { 800 };
                simulation.schedule_event(1..max_delay_millis, simulation_event);
            }
        }
        simulation
    }

    /// Schedules `simulation_event` after a random delay in `delay_range_millis`.
    fn schedule_event(
        &mut self,
        delay_range_millis: std::ops::Range<i64>,
        simulation_event: SimulationEvent,
    ) {
        self.event_queue.push((
            Timestamp(self.now.0 + self.rng.random_range(delay_range_millis)),
            simulation_event,
        ));
    }

    /// Processes events and timers until none remains, including late requests.
    fn run_until_idle(&mut self) {
        for _ in 0..10_000 {
            let next = (0..self.event_queue.len()).min_by_key(|&index| self.event_queue[index].0);
            let (time, simulation_event) = match (next, self.wake_at) {
                (Some(next), wake) if wake.is_none_or(|wake| self.event_queue[next].0 <= wake) => {
                    self.event_queue.remove(next)
                }
                (_, Some(wake)) => (wake, SimulationEvent::Wake),
                _ => return,
            };
            self.now = time;
            match simulation_event {
                SimulationEvent::RequestArrives(call, generation) => {
                    self.handle_request(&call, generation)
                }
                SimulationEvent::ReplyArrives(generation, _, _)
                    if generation != self.generation => {}
                SimulationEvent::ReplyArrives(_, step, reply) => {
                    self.run_transition(Some(Event::Replied { step, reply, log: None }))
                }
                SimulationEvent::CallerRequest(event) => self.run_transition(Some(event)),
                SimulationEvent::Wake => self.run_transition(None),
                SimulationEvent::Crash => self.crash_and_recover(),
                SimulationEvent::Repair => self.apply_random_repair(),
            }
        }
        panic!("transaction {} is still active after 10,000 events", self.transaction.id);
    }

    /// Submits a random repair action for a random step. A refusal is ignored.
    fn apply_random_repair(&mut self) {
        let step = StepIndex::new(self.rng.random_range(0..self.ledgers.len()));
        let current_attempt = self.transaction.progress.steps[step].current_attempt();
        let is_applied =
            current_attempt.is_some_and(|(phase, _)| self.ledgers[step].has_effect(phase));
        let action = match self.rng.random_range(0..5) {
            0 => RepairAction::Retry,
            1 => RepairAction::Amend(Json::default()),
            2 => {
                let claimed = PHASES.into_iter().filter(|_| self.rng.random_bool(0.5)).collect();
                let idempotent = self.plan.participants[step].idempotent.intersect(claimed);
                RepairAction::Move(PinnedParticipant {
                    version_id: VersionId([1; 16]),
                    idempotent,
                    policy: Policy { park_after: 1, ..POLICY },
                    uses_locks: None,
                })
            }
            _ if is_applied => RepairAction::MarkApplied(Json::default()),
            _ => RepairAction::MarkNotApplied,
        };
        let (operator, reason) = Default::default();
        self.run_transition(Some(Event::Repair(Repair {
            operator,
            reason,
            actions: vec![(step, current_attempt, action)],
        })));
    }

    /// Checks that replaying the journal reproduces the progress, then simulates a restart.
    fn crash_and_recover(&mut self) {
        let mut replayed = Transaction::new(self.transaction.id.clone(), self.plan.clone());
        let mut decoder = minicbor::Decoder::new(&self.journal_bytes);
        while decoder.position() < self.journal_bytes.len() {
            replayed.apply(&decoder.decode().unwrap());
        }
        assert_eq!(replayed.progress, self.transaction.progress, "{}", replayed.id);
        self.generation += 1;
        self.run_transition(Some(Event::Recovered));
    }

    /// Runs a transition with `event`, if any, stores its entries and schedules its calls.
    fn run_transition(&mut self, event: Option<Event>) {
        if self.transaction.state().is_final() {
            return;
        }
        let mut transition = self.transaction.begin_transition(self.now);
        let _conflict = event.map(|event| transition.handle_event(event));
        let Effects { entries, calls, wake_at, .. } = transition.finish();
        entries.iter().for_each(|entry| minicbor::encode(entry, &mut self.journal_bytes).unwrap());
        self.wake_at = wake_at;
        for call in calls {
            if self.rng.random_bool(0.7) {
                self.schedule_event(
                    1..40,
                    SimulationEvent::RequestArrives(call, Some(self.generation)),
                );
                continue;
            }
            // The call times out. Its request arrives as late as `settle` allows, or never.
            self.schedule_event(
                100..101,
                SimulationEvent::ReplyArrives(
                    self.generation,
                    call.step,
                    Reply::interrupted(call.kind, build_reason()),
                ),
            );
            if self.rng.random_bool(0.6) {
                self.schedule_event(1..400, SimulationEvent::RequestArrives(call, None));
            }
        }
    }

    /// Simulates the participant for `call`, and schedules a reply if a `generation` awaits it.
    fn handle_request(&mut self, call: &Call, generation: Option<u32>) {
        let plan = &self.plan;
        let mode = plan.steps()[call.step].mode;
        let idempotent = plan.participants[call.step].idempotent;
        let ledger = &mut self.ledgers[call.step];
        let is_applied = ledger.has_effect(call.phase);
        let may_refuse = call.phase == mode.action_phase() && mode != Mode::Deferred;
        let reply = match call.kind {
            CallKind::Resolve if is_applied => {
                Reply::Resolution(Resolution::Applied(Json::default()))
            }
            CallKind::Resolve => Reply::Resolution(Resolution::NotApplied),
            _ if may_refuse && self.rng.random_bool(0.1) => {
                Reply::Outcome(Outcome::Refused(build_reason()))
            }
            _ if self.rng.random_bool(0.1) => Reply::not_sent(call.kind, build_reason()),
            CallKind::Attempt => {
                ledger.apply_request(mode, idempotent, call.phase);
                Reply::Outcome(Outcome::Applied(Json::default()))
            }
        };
        if let Some(generation) = generation {
            self.schedule_event(1..40, SimulationEvent::ReplyArrives(generation, call.step, reply));
        }
    }
}

#[test]
fn random_faults_preserve_atomicity_without_duplicate_effects() {
    let mut final_states = Vec::new();
    for seed in 0..5000 {
        let mut simulation = Simulation::new(seed);
        simulation.run_until_idle();
        let state = simulation.transaction.state();
        assert!(state.is_final(), "seed {seed} stopped at {:#?}", simulation.transaction.progress);
        for (step, ledger) in simulation.transaction.plan.steps().iter().zip(&simulation.ledgers) {
            let is_consistent = ledger.matches_outcome(step.mode, state == State::Committed);
            assert!(
                is_consistent,
                "seed {seed}: {state}, and the {} step had {ledger:?}",
                step.mode
            );
        }
        final_states.push(state);
    }
    for state in [State::Committed, State::RolledBack, State::Timeout] {
        assert!(
            final_states.iter().filter(|final_state| **final_state == state).count() > 100,
            "at most 100 transactions ended as {state}"
        );
    }
}
