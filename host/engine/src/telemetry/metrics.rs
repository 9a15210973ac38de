//! The metrics served at `/metrics`. Label values come from the config or from fixed lists.

use std::{sync::Arc, time::Duration};

use assent_protocol::{Call, Reply, Timestamp, Transaction};
use prometheus_client::{
    encoding::{EncodeLabelSet, text},
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::{Metric, Registry},
};

use crate::health::Health;

/// Histogram bounds. They include the thresholds of the alert rules.
const DURATION_BUCKETS_SECONDS: [f64; 14] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0, 30.0, 300.0];

type StaticLabels<const N: usize> = [(&'static str, &'static str); N];
type DynamicLabels<const N: usize> = [(&'static str, String); N];

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct ParticipantLabels {
    participant: Arc<String>,
}

#[derive(Clone, Debug, Hash, PartialEq, Eq, EncodeLabelSet)]
struct CallLabels {
    participant: Arc<String>,
    answer: &'static str,
    repeat: bool,
}

/// This node's counters and histograms.
pub struct Metrics {
    transaction_durations: Family<StaticLabels<1>, Histogram>,
    request_durations: Family<StaticLabels<1>, Histogram>,
    requests: Family<StaticLabels<2>, Counter>,
    call_durations: Family<ParticipantLabels, Histogram>,
    calls: Family<CallLabels, Counter>,
    errors: Family<StaticLabels<1>, Counter>,
    registry: Registry,
}

/// Registers `metric` in `registry` under `name`, and returns a handle to it.
fn register_metric<M: Metric + Clone>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    metric: M,
) -> M {
    registry.register(name, help, metric.clone());
    metric
}

fn create_histogram_family<L: Clone + std::hash::Hash + Eq>() -> Family<L, Histogram> {
    Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS_SECONDS))
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("assent");
        let registry_ref = &mut registry;
        let metrics = Self {
            transaction_durations: register_metric(
                registry_ref,
                "transaction_seconds",
                "From creation to final state",
                create_histogram_family(),
            ),
            request_durations: register_metric(
                registry_ref,
                "request_seconds",
                "Duration of a request, including its wait",
                create_histogram_family(),
            ),
            requests: register_metric(
                registry_ref,
                "requests",
                "Requests of both APIs",
                Family::default(),
            ),
            call_durations: register_metric(
                registry_ref,
                "call_seconds",
                "Duration of a call, including queueing",
                create_histogram_family(),
            ),
            calls: register_metric(registry_ref, "calls", "Calls of adapters", Family::default()),
            errors: register_metric(
                registry_ref,
                "errors",
                "Failed requests and calls",
                Family::default(),
            ),
            registry,
        };
        // Prometheus sees no increase in the first value of a series.
        for class in ["domain", "validation", "infrastructure", "external"] {
            drop(metrics.errors.get_or_create(&[("class", class)]));
        }
        for state in ["committed", "rolled_back", "timeout"] {
            drop(metrics.transaction_durations.get_or_create(&[("state", state)]));
        }
        metrics
    }
}

impl Metrics {
    pub(crate) fn record_finished_transaction(&self, transaction: &Transaction) {
        let duration = transaction.progress.updated_at.duration_since(transaction.plan.created_at);
        let state = [("state", transaction.state().as_str())];
        self.transaction_durations.get_or_create(&state).observe(duration.as_secs_f64());
    }

    /// Counts a `call` to `participant` that ended with `reply` after `duration`.
    pub(crate) fn record_call(
        &self,
        participant: &Arc<String>,
        call: &Call,
        reply: &Reply,
        duration: Duration,
    ) {
        let labels = ParticipantLabels { participant: participant.clone() };
        self.call_durations.get_or_create(&labels).observe(duration.as_secs_f64());
        let participant = labels.participant;
        let answer = reply.label();
        self.calls
            .get_or_create(&CallLabels { participant, answer, repeat: call.attempt > 1 })
            .inc();
        if reply.reason().is_some() {
            self.record_error(if reply.is_failure() { "external" } else { "domain" });
        }
    }

    /// Counts an API request for `operation` that was answered with `code` after `duration`.
    pub fn record_request(&self, operation: &'static str, code: &'static str, duration: Duration) {
        self.request_durations
            .get_or_create(&[("operation", operation)])
            .observe(duration.as_secs_f64());
        self.requests.get_or_create(&[("operation", operation), ("code", code)]).inc();
    }

    /// Counts an error of `class`: `domain`, `validation`, `infrastructure` or `external`.
    pub fn record_error(&self, class: &'static str) {
        self.errors.get_or_create(&[("class", class)]).inc();
    }

    /// Renders all metrics in the OpenMetrics text format, with gauges from `health` as of `now`.
    pub fn render(&self, health: &Health, driver_count: usize, now: Timestamp) -> String {
        let mut gauges = Registry::with_prefix("assent");
        let mut set_gauge = |name, help, value| {
            _ = register_metric(&mut gauges, name, help, <Gauge>::default()).set(value)
        };
        set_gauge(
            "transactions_in_memory",
            "Transactions that this node is driving",
            driver_count as i64,
        );
        if let Some(transaction_counts) = &health.transaction_counts {
            set_gauge(
                "open_transactions",
                "Transactions in the whole store that are not final",
                transaction_counts.open,
            );
            set_gauge(
                "parked_transactions",
                "Transactions in the whole store that need an operator",
                transaction_counts.parked,
            );
            set_gauge(
                "nodes",
                "The nodes that this one knows of",
                1 + health.other_nodes.len() as i64,
            );
        }
        let mut register_sink_gauge = |name, help| {
            register_metric(&mut gauges, name, help, Family::<DynamicLabels<1>, Gauge>::default())
        };
        let pending_events =
            register_sink_gauge("outbox_events", "Events that a sink has not received yet");
        let age = register_sink_gauge(
            "outbox_age_seconds",
            "How long a sink's oldest undelivered event has waited",
        );
        let dead_letters = register_sink_gauge("dead_letters", "Events that a sink has rejected");
        for (sink, backlog) in &health.backlogs {
            let sink = [("sink", sink.clone())];
            pending_events.get_or_create(&sink).set(backlog.pending_count);
            age.get_or_create(&sink).set(
                backlog
                    .oldest_pending_at
                    .map_or(0, |oldest| now.duration_since(oldest).as_secs() as i64),
            );
            dead_letters.get_or_create(&sink).set(backlog.dead_letter_count);
        }
        let problems = Family::<DynamicLabels<2>, Gauge>::default();
        for problem in &health.problems {
            problems
                .get_or_create(&[
                    ("code", problem.code.clone()),
                    ("subject", problem.subject.clone()),
                ])
                .set(1);
        }
        gauges.register("problem", "What `assent status` would list", problems);
        let mut output = String::new();
        (text::encode_registry(&mut output, &self.registry))
            .and_then(|()| text::encode(&mut output, &gauges))
            .expect("writing to memory cannot fail");
        output
    }
}
