//! OpenTelemetry spans: one for the transaction, and under it its start and each call.
//!
//! Their ids are stored, so a trace stays whole across restarts and nodes.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use assent_protocol::{Call, CallKind, Reply, State, Timestamp, Trace, Transaction};
use opentelemetry::{
    InstrumentationScope, KeyValue,
    trace::{SpanContext, SpanId, SpanKind, Status, TraceFlags, TraceId, TraceState},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{BatchSpanProcessor, SpanData, SpanProcessor},
};

/// Exports spans over OTLP. The default exports nothing.
#[derive(Default)]
pub(crate) struct Traces {
    exporter: Option<BatchSpanProcessor>,
    sample_ratio: f64,
}

impl Traces {
    /// Creates an exporter for the node named `node`. Without `settings`, tracing is disabled.
    pub fn new(settings: Option<&assent_config::Traces>, node: &str) -> anyhow::Result<Self> {
        let Some(assent_config::Traces { endpoint, sample }) = settings else {
            return Ok(Self::default());
        };
        let exporter = SpanExporter::builder().with_http().with_endpoint(endpoint).build();
        let exporter = exporter.context("check `traces.endpoint`")?;
        let mut exporter = BatchSpanProcessor::builder(exporter).build();
        let node = KeyValue::new("service.instance.id", node.to_owned());
        exporter.set_resource(
            &Resource::builder().with_service_name("assent").with_attribute(node).build(),
        );
        Ok(Self { exporter: Some(exporter), sample_ratio: *sample })
    }

    /// Creates a transaction's trace context, with the id and sampling of `caller_trace` if given.
    pub(crate) fn create_trace(&self, caller_trace: Option<Trace>) -> Trace {
        let create_root_trace = || Trace {
            id: rand::random(),
            sampled: rand::random_bool(self.sample_ratio),
            ..Trace::default()
        };
        Trace {
            span_id: rand::random_range(1..=u64::MAX),
            ..caller_trace.unwrap_or_else(create_root_trace)
        }
    }

    /// Exports the `start` span, from the arrival of `transaction` until it was durable.
    pub(crate) fn record_start(&self, transaction: &Transaction) {
        self.export_span(transaction, |span| {
            let id = rand::random_range(1..=u64::MAX);
            convert_to_child_span(span, id, "start".into(), span.start_time)
        });
    }

    /// Exports the span of `call`, which has just ended with `reply` after `duration`.
    pub(crate) fn record_call(
        &self,
        transaction: &Transaction,
        call: &Call,
        reply: &Reply,
        duration: Duration,
    ) {
        self.export_span(transaction, |span| {
            let step = &transaction.plan.steps()[call.step];
            let name = match call.kind {
                CallKind::Attempt => format!("{} {}", call.phase, step.participant),
                CallKind::Resolve => format!("resolve {}", step.participant),
            };
            convert_to_child_span(span, call.span_id, name, span.end_time - duration);
            span.span_kind = SpanKind::Client;
            span.attributes.extend([
                KeyValue::new("assent.participant", step.participant.clone()),
                KeyValue::new("assent.step", step.name.clone()),
                KeyValue::new("assent.retry_count", i64::from(call.attempt) - 1),
                KeyValue::new("assent.answer", reply.label()),
            ]);
            // Only the code: the message may quote a payload.
            if let Some(reason) = reply.reason() {
                span.status = Status::error(reason.code.to_string());
            }
        });
    }

    /// Exports the root span of `transaction`, which has reached its final state.
    pub(crate) fn record_finish(&self, transaction: &Transaction) {
        self.export_span(transaction, |span| {
            let state = transaction.state();
            span.attributes.push(KeyValue::new("assent.state", state.as_str()));
            span.attributes.push(KeyValue::new(
                "assent.retry_count",
                i64::from(transaction.progress.retry_count),
            ));
            if state != State::Committed {
                span.status = Status::error(state.as_str());
            }
        });
    }

    /// If `transaction` is sampled, builds its span so far, applies `customize` and exports it.
    fn export_span(&self, transaction: &Transaction, customize: impl FnOnce(&mut SpanData)) {
        let Trace { id, sampled, parent_span_id, span_id } = transaction.plan.trace;
        let Some(exporter) = self.exporter.as_ref().filter(|_| sampled) else { return };
        let start_time =
            SystemTime::UNIX_EPOCH + transaction.plan.created_at.duration_since(Timestamp(0));
        let mut span = SpanData {
            span_context: create_span_context(TraceId::from_bytes(id), span_id),
            parent_span_id: SpanId::from(parent_span_id),
            parent_span_is_remote: parent_span_id != 0,
            span_kind: SpanKind::Server,
            name: "transaction".into(),
            start_time,
            end_time: SystemTime::now().max(start_time),
            attributes: vec![KeyValue::new("assent.transaction", transaction.id.to_string())],
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: InstrumentationScope::builder("assent").build(),
        };
        customize(&mut span);
        exporter.on_end(span);
    }

    /// Shuts the exporter down, blocking for up to a second while it sends the queued spans.
    pub(crate) fn flush(&self) {
        let _ = self
            .exporter
            .as_ref()
            .map(|exporter| exporter.shutdown_with_timeout(Duration::from_secs(1)));
    }
}

fn create_span_context(trace: TraceId, span: u64) -> SpanContext {
    SpanContext::new(trace, SpanId::from(span), TraceFlags::SAMPLED, false, TraceState::NONE)
}

/// Turns `span` into a child of itself that has `id`, `name` and the start time `start`.
fn convert_to_child_span(span: &mut SpanData, id: u64, name: String, start: SystemTime) {
    span.parent_span_id = span.span_context.span_id();
    span.parent_span_is_remote = false;
    span.span_context = create_span_context(span.span_context.trace_id(), id);
    span.name = name.into();
    span.span_kind = SpanKind::Internal;
    span.start_time = start;
}
