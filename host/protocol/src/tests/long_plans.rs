//! Checks the calls of plans of up to the maximum size against a naive reference scheduler.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::*;

/// `step_count` saga steps, each with up to three random dependencies. About 20% are skipped.
fn generate_transaction(rng: &mut StdRng, step_count: usize) -> Transaction {
    let mut order: Vec<_> = (0..step_count).collect();
    order.shuffle(rng);
    let mut steps = vec![Value::Null; step_count];
    for (position, &step) in order.iter().enumerate() {
        let dependency_names = (0..rng.random_range(0..=position.min(3)))
            .map(|_| format!("step-{}", order[rng.random_range(0..position)] + 1));
        steps[step] = json!({ "mode": "saga", "after": dependency_names.collect::<Vec<_>>() });
        if rng.random_bool(0.2) {
            steps[step]["unless"] = json!("/input");
        }
    }
    build_transaction(Request {
        flow: Some("f".into()),
        input: Some(parse_json("true")),
        ..build_request(steps.into())
    })
}

/// The reference scheduler: the steps whose dependencies allow a call, which must be in flight.
fn list_due_steps(Transaction { plan, progress, .. }: &Transaction) -> Vec<StepIndex> {
    let steps = &progress.steps;
    let mut has_uncompensated_dependent = vec![false; plan.topological_order.len()];
    for &step in plan.topological_order.iter().rev() {
        let blocks_compensation =
            has_uncompensated_dependent[step] || !steps[step].has_nothing_to_compensate();
        plan.dependencies[step]
            .iter()
            .for_each(|&dependency| has_uncompensated_dependent[dependency] |= blocks_compensation);
    }
    let is_due = |&step: &StepIndex| match progress.decision {
        Some(Decision::Abort(_)) => {
            !steps[step].has_nothing_to_compensate() && !has_uncompensated_dependent[step]
        }
        _ => {
            !steps[step].has_completed_action()
                && plan.dependencies[step]
                    .iter()
                    .all(|&dependency| steps[dependency].has_completed_action())
        }
    };
    plan.step_indexes().filter(is_due).collect()
}

#[test]
fn step_is_called_exactly_when_dependencies_allow() {
    for (seed, step_count) in
        (0..).zip([1, 2, 63, 64, 65, 128, 129, 200, limits::MAX_STEPS].repeat(2))
    {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut transaction = generate_transaction(rng, step_count);
        let mut in_flight = Vec::new();
        let mut event = None;
        let mut reply_count = 0;
        let refused_reply_index = (seed % 2 == 1).then_some(step_count / 2);
        loop {
            let mut transition = transaction.begin_transition(Timestamp(0));
            event.take().map(|event| transition.handle_event(event)).transpose().unwrap();
            in_flight.extend(transition.finish().calls.iter().map(|call| call.step));
            in_flight.sort_unstable();
            assert_eq!(in_flight, list_due_steps(&transaction), "seed {seed}");
            assert!(
                transaction.list_calls_in_flight().map(|call| call.0).eq(in_flight.iter().copied())
            );
            if in_flight.is_empty() {
                break;
            }
            let step = in_flight.remove(rng.random_range(0..in_flight.len()));
            let outcome = match refused_reply_index == Some(reply_count) {
                true => Outcome::Refused(build_reason()),
                false => Outcome::Applied(Json::default()),
            };
            event = Some(Event::Replied { step, reply: Reply::Outcome(outcome), log: None });
            reply_count += 1;
        }
        let was_refused = refused_reply_index.is_some_and(|at| at < reply_count);
        assert_eq!(
            transaction.state(),
            if was_refused { State::RolledBack } else { State::Committed }
        );
    }
}
