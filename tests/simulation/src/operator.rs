//! A simulated operator, who tries any repair at any time, but marks a step as applied or not only
//! according to its participant's ledger.

use std::sync::Arc;

use assent_engine::{Caller, RepairCommand, RepairKind};
use assent_protocol::{ErrorCode, Mode, ParkReason, Phase, StepIndex, Transaction};
use tokio::time::sleep;

use crate::{
    participants::{CALL_TIMEOUT, get_step_output},
    rng::{choose_random, random_bool, random_millis, random_number},
    world::World,
};

/// Repeatedly reads a random transaction, and decides or repairs it. Never returns.
pub async fn run_operator(world: Arc<World>) {
    loop {
        sleep(random_millis(10..300)).await;
        let id = &choose_random(&world.ids);
        let lookup = world.cluster.send_request(CALL_TIMEOUT, |engine| async move {
            engine.requests().get_transaction(&Caller::admin(), id, Default::default()).await
        });
        world.lock_ledgers().under_repair = Some(id.clone());
        if let Some(Ok(snapshot)) = lookup.await {
            let has_lost_decision = snapshot
                .progress
                .steps
                .iter()
                .any(|step| step.park_reason() == Some(ParkReason::DecisionLost));
            if has_lost_decision {
                let is_commit = has_committed(&world, &snapshot);
                world.log_event(format_args!("the operator decides {id} to commit: {is_commit}"));
                let decide = world.cluster.send_request(CALL_TIMEOUT, |engine| async move {
                    engine
                        .requests()
                        .request_decision(&Caller::admin(), id, is_commit, Default::default())
                        .await
                });
                decide.await;
            }
            if let Some(command) = choose_repair(&world, &snapshot) {
                // The host allows this long between reading the ledger and marking the step.
                let repair = world.cluster.send_request(CALL_TIMEOUT, |engine| async move {
                    engine.repairs().repair_transaction(&Caller::admin(), id, &command).await
                });
                repair.await;
            }
            world.observed_snapshots.lock().push(snapshot);
        }
        world.lock_ledgers().under_repair = None;
    }
}

/// Chooses a repair for a parked step of `transaction` or, while faults are injected, sometimes
/// for a random step. `None` if no step is chosen.
fn choose_repair(world: &World, transaction: &Transaction) -> Option<RepairCommand> {
    let steps = &transaction.progress.steps;
    let needs_operator = |index: &StepIndex| {
        let reason = steps[*index]
            .current_phase
            .as_ref()
            .and_then(|phase_progress| phase_progress.park_reason);
        matches!(reason, Some(ParkReason::Refused | ParkReason::CannotTell))
    };
    // After the faults end, every other step must finish without a repair.
    let random_index = world
        .schedule()
        .should_inject_fault(0.5)
        .then(|| StepIndex::new(random_number(0..steps.len())));
    let index = random_index.or(StepIndex::range(steps.len()).find(needs_operator))?;
    let step = &transaction.plan.steps()[index];
    let is_amendable = steps[index]
        .current_phase
        .as_ref()
        .is_some_and(|phase_progress| phase_progress.in_doubt_until.is_none());
    let is_deadlocked =
        steps[index].last_error.as_ref().is_some_and(|error| error.code == ErrorCode::LockHeld);
    let has_no_effect =
        world.lock_ledgers().step_record(&transaction.id, index).ledger.effects.is_empty();
    let action = match steps[index].current_attempt() {
        // The step never acquired its lock, so there is nothing to compensate.
        Some((Phase::Compensate, _))
            if needs_operator(&index) && is_deadlocked && has_no_effect =>
        {
            RepairKind::MarkApplied(get_step_output(step))
        }
        Some(_) if needs_operator(&index) && is_amendable && random_bool(0.6) => {
            RepairKind::Amend(Some(step.input.clone()), Default::default())
        }
        Some((phase, _)) if needs_operator(&index) && random_bool(0.7) => {
            match world.lock_ledgers().step_record(&transaction.id, index).ledger.has_effect(phase)
            {
                true => RepairKind::MarkApplied(get_step_output(step)),
                false => RepairKind::MarkNotApplied,
            }
        }
        _ => match random_number(0..if random_index.is_some() { 5 } else { 2 }) {
            0 => RepairKind::Retry,
            1 => RepairKind::Amend(Some(step.input.clone()), Default::default()),
            _ => RepairKind::Move,
        },
    };
    Some(RepairCommand {
        action,
        step: Some(step.name.clone()),
        participant: None,
        parked_reason: steps[index].park_reason(),
        flow: None,
        reason: "looked it up".into(),
        dry_run: false,
    })
}

/// Whether an operator who asks the caller and participants finds that `transaction` committed.
fn has_committed(world: &World, transaction: &Transaction) -> bool {
    let mut ledgers = world.lock_ledgers();
    let mut steps = StepIndex::enumerate(transaction.plan.steps());
    world.was_shown_committed(transaction)
        || steps.any(|(index, step)| {
            step.mode != Mode::Saga
                && ledgers.step_record(&transaction.id, index).ledger.has_effect(Phase::Commit)
        })
}
