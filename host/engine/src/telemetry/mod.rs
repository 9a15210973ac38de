//! Reports writes and calls to metrics, traces and the log.
//!
//! Reasons may quote payloads, so only their codes are reported.

mod metrics;
mod traces;

use std::{sync::Arc, time::Duration};

use assent_protocol::{
    Call, JournalEntry, JournalEvent, ParkReason, Reply, StepEvent, Transaction,
};

pub use self::metrics::Metrics;
pub(crate) use self::traces::Traces;

/// Logs a line with the transaction's id, trace id and span id.
macro_rules! log {
    ($level:ident, $transaction:expr, $span:expr, $($rest:tt)+) => {
        tracing::$level!(
            transaction = $transaction.id.as_str(),
            trace_id = hex::encode($transaction.plan.trace.id),
            span_id = format!("{:016x}", $span),
            $($rest)+
        )
    };
}

/// This node's metrics and trace exporter.
pub(crate) struct Telemetry {
    pub metrics: Metrics,
    pub traces: Traces,
}

impl Telemetry {
    /// Reports the durable write of `entries`, which produced `snapshot` at journal `version`.
    pub fn report_write(&self, snapshot: &Transaction, version: i64, entries: &[JournalEntry]) {
        let span = snapshot.plan.trace.span_id;
        if version == 1 {
            self.traces.record_start(snapshot);
        }
        if snapshot.progress.finished {
            self.metrics.record_finished_transaction(snapshot);
            self.traces.record_finish(snapshot);
            let duration = snapshot.progress.updated_at.duration_since(snapshot.plan.created_at);
            log!(
                debug,
                snapshot,
                span,
                duration_ms = duration.as_millis() as u64,
                "{}",
                snapshot.state()
            );
        }
        for entry in entries {
            let (index, reason) = match entry.event {
                JournalEvent::Step(index, StepEvent::Parked(Some(reason))) => (index, reason),
                JournalEvent::Step(index, StepEvent::LockTimedOut(_)) => {
                    (index, ParkReason::LockHeld)
                }
                JournalEvent::Step(index, StepEvent::DecisionLost) => {
                    (index, ParkReason::DecisionLost)
                }
                _ => continue,
            };
            let spec = &snapshot.plan.steps()[index];
            let (step, participant) = (&spec.name, &spec.participant);
            log!(error, snapshot, span, code = "PARKED", step, participant, %reason, "the step is parked and needs an operator");
        }
    }

    /// Records `call`, which ended with `reply` after `duration`, in the metrics, trace and log.
    pub fn report_call(
        &self,
        transaction: &Transaction,
        participant: &Arc<String>,
        call: &Call,
        reply: &Reply,
        duration: Duration,
    ) {
        self.metrics.record_call(participant, call, reply, duration);
        self.traces.record_call(transaction, call, reply, duration);
        log!(
            debug,
            transaction,
            call.span_id,
            step = transaction.plan.steps()[call.step].name,
            participant = **participant,
            operation = %call.phase,
            cause = reply.reason().map(|reason| tracing::field::display(reason.code)),
            duration_ms = duration.as_secs_f64() * 1e3,
            "{}",
            reply.label()
        );
    }
}
