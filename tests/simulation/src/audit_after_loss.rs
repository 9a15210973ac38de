//! Checks the invariants that still hold after the store has lost writes.

use assent_protocol::{JournalEvent, Phase, State, StepEvent, StepState};
use assent_store::Store;

use crate::{audit::EventCounts, world::World};

/// Audits a run that lost writes. Histories are incomplete, so it relies on the ledgers and on
/// what callers saw: nothing is applied twice or in part, and no commit is undone.
pub async fn audit_after_loss(world: &World, store: &Store) -> Result<EventCounts, String> {
    let mut counts = EventCounts::new();
    for id in &world.ids {
        let stored =
            store.transactions().read(id).await.unwrap().ok_or(format!("{id} is not stored"))?;
        let transaction = &stored.transaction;
        let state = transaction.state();
        if state != State::Committed && world.was_shown_committed(transaction) {
            return Err(format!("{id} was shown as committed, and is {state}"));
        }
        let mut all_ledgers = world.lock_ledgers();
        let ledgers = transaction
            .plan
            .step_indexes()
            .map(|index| all_ledgers.step_record(id, index).ledger.clone());
        let ledgers = Vec::from_iter(ledgers);
        // A documented assumption: a participant can show that this id was rolled back before.
        let hides_rollback = transaction.steps().zip(&ledgers).any(|((step, _), ledger)| {
            step.participant == "mute" && ledger.reports_applied(Phase::Compensate)
        });
        if hides_rollback && transaction.plan.lost_since.is_some() && state == State::Committed {
            continue;
        }
        for ((step, progress), ledger) in transaction.steps().zip(&ledgers) {
            let is_committed = state == State::Committed && progress.state != StepState::Skipped;
            if !ledger.matches_outcome(step.mode, is_committed) {
                return Err(format!("{id}/{} is {state}, with {ledger:?}", step.name));
            }
        }
        for entry in &stored.history {
            let kind = match entry.event {
                JournalEvent::Restored { .. } if transaction.plan.lost_since.is_some() => {
                    "recreated"
                }
                JournalEvent::Restored { .. } => "restored",
                JournalEvent::Step(_, StepEvent::FoundApplied { .. }) => "adopted",
                JournalEvent::Step(_, StepEvent::DecisionLost) => "decision_lost",
                _ => continue,
            };
            *counts.entry(kind.into()).or_default() += 1;
        }
    }
    Ok(counts)
}
