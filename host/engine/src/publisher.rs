//! Publishes each write: as events in the outbox, and to subscribers and telemetry.

use std::sync::Arc;

use assent_protocol::{JournalEntry, StateChange, Transaction};
use assent_store::EventBatch;

use crate::{
    Snapshot, cluster::Membership, deployment::Registry, subscriptions::Subscriptions,
    telemetry::Telemetry,
};

/// Builds the events that a write adds to the outbox, and reports the write once it is durable.
pub(crate) struct Publisher {
    membership: Arc<Membership>,
    registry: Arc<Registry>,
    subscriptions: Arc<Subscriptions>,
    telemetry: Arc<Telemetry>,
}

impl Publisher {
    pub fn new(
        membership: &Arc<Membership>,
        registry: &Arc<Registry>,
        subscriptions: &Arc<Subscriptions>,
        telemetry: &Arc<Telemetry>,
    ) -> Arc<Self> {
        Arc::new(Self {
            membership: membership.clone(),
            registry: registry.clone(),
            subscriptions: subscriptions.clone(),
            telemetry: telemetry.clone(),
        })
    }

    /// Serializes `state_changes` of `transaction` as JSON lines, after a start event if `is_new`.
    /// The batch is empty if no sink needs the events.
    pub fn build_event_batch(
        &self,
        transaction: &Transaction,
        is_new: bool,
        state_changes: &[StateChange],
    ) -> EventBatch {
        let sinks = self.membership.list_cluster_sinks(&transaction.plan.caller);
        let mut batch = EventBatch { sinks, ..EventBatch::default() };
        batch.sinks.extend(self.registry.current().sinks.keys().cloned());
        batch.sinks.sort_unstable();
        batch.sinks.dedup();
        if !batch.sinks.is_empty() {
            batch.lines.reserve(320 * (1 + state_changes.len()));
            for state_change in is_new
                .then(|| StateChange::from_plan(&transaction.plan))
                .iter()
                .chain(state_changes)
            {
                serde_json::to_writer(&mut batch.lines, &state_change.to_event(transaction))
                    .expect("an event has only string keys");
                batch.lines.push(b'\n');
                batch.count += 1;
            }
        }
        batch
    }

    /// Reports the durable write of `entries`, which produced `snapshot` at journal `version`.
    pub fn publish_write(
        &self,
        snapshot: &Snapshot,
        version: i64,
        entries: &[JournalEntry],
        has_calls_in_flight: bool,
    ) {
        self.subscriptions.notify(snapshot, version, has_calls_in_flight.then_some(entries));
        self.telemetry.report_write(snapshot, version, entries);
    }
}
