//! Conversions between the state machine's types and the WIT package's.

use std::time::Duration;

use assent_capabilities::{Description, Operation};
use assent_protocol::{
    Call, CallKind, ErrorCode, Json, Mode, Outcome, Phase, Reason, Reply, Resolution, Transaction,
    limits,
};

use crate::bindings::types as wit;

/// Implements `From` in both directions between two enums with the same variants.
macro_rules! impl_enum_conversions {
    ($name:ident: $($case:ident),+) => {
        impl From<wit::$name> for $name {
            fn from(value: wit::$name) -> Self {
                match value { $(wit::$name::$case => Self::$case),+ }
            }
        }

        impl From<$name> for wit::$name {
            fn from(value: $name) -> Self {
                match value { $($name::$case => Self::$case),+ }
            }
        }
    };
}

impl_enum_conversions!(Mode: TwoPhase, Saga, Pivot, Deferred);
impl_enum_conversions!(Phase: Prepare, Commit, Compensate);

impl From<wit::Description> for Description {
    fn from(wit::Description { problems, operations, needs, reusable }: wit::Description) -> Self {
        let convert_operation = |entry: wit::Operation| Operation {
            name: entry.name,
            modes: entry.modes.into_iter().map(Into::into).collect(),
            idempotent: entry.idempotent.into_iter().map(Into::into).collect(),
        };
        let operations = operations.into_iter().map(convert_operation).collect();
        let wit::Needs { urls, secrets, cache } = needs;
        Self { problems, operations, urls, secrets, cache, reusable, ..Self::default() }
    }
}

/// Builds the argument that the adapter's exports receive for `call`.
pub(crate) fn to_wit_call(transaction: &Transaction, call: &Call, settings: &Json) -> wit::Call {
    let id = transaction.id.as_str();
    let plan = &transaction.plan;
    let step = &plan.steps()[call.step];
    wit::Call {
        transaction: id.into(),
        step: step.name.clone(),
        mode: step.mode.into(),
        operation: step.operation.clone(),
        attempt: call.attempt,
        first_attempt_at: call.first_attempt_at.0.unsigned_abs(),
        idempotency_key: [id, &step.name, call.phase.as_str()].join("/"),
        input: call.input.as_str().into(),
        output: call.output.as_ref().map(|output| output.as_str().into()),
        settings: settings.as_str().into(),
        context: plan.request.context.clone(),
        resource_id: step.resource_id.clone(),
        endpoint_url: step.endpoint_url.clone(),
        traceparent: plan.trace.format_traceparent(call.span_id),
    }
}

/// Converts an attempt's `outcome` to a reply. An invalid output makes the outcome unknown.
pub(crate) fn convert_outcome(outcome: wit::Outcome) -> Reply {
    Reply::Outcome(match outcome {
        wit::Outcome::Applied(text) => {
            parse_output(text).map_or_else(Outcome::Unknown, Outcome::Applied)
        }
        wit::Outcome::Refused(message) => Outcome::Refused(build_adapter_reason(message)),
        wit::Outcome::Retry(later) => return build_retry_reply(CallKind::Attempt, later),
        wit::Outcome::Unknown(message) => Outcome::Unknown(build_adapter_reason(message)),
    })
}

/// Converts the result of `resolve` to a reply. An invalid output makes it `CannotTell`.
pub(crate) fn convert_resolution(resolution: wit::Resolution) -> Reply {
    Reply::Resolution(match resolution {
        wit::Resolution::Applied(text) => {
            parse_output(text).map_or_else(Resolution::CannotTell, Resolution::Applied)
        }
        wit::Resolution::NotApplied => Resolution::NotApplied,
        wit::Resolution::Retry(later) => return build_retry_reply(CallKind::Resolve, later),
        wit::Resolution::CannotTell(message) => {
            Resolution::CannotTell(build_adapter_reason(message))
        }
    })
}

/// Converts an adapter's `retry` answer, `later`, to the reply for a call of `kind`.
fn build_retry_reply(kind: CallKind, later: wit::Later) -> Reply {
    Reply::retry_after(
        kind,
        build_adapter_reason(later.reason),
        later.delay_ms.map(Duration::from_millis),
    )
}

/// Wraps a `message` that the adapter returned.
fn build_adapter_reason(message: String) -> Reason {
    Reason::new(ErrorCode::Adapter, message)
}

/// Parses an adapter's output. An error means that `text` is too large or not JSON.
fn parse_output(text: String) -> Result<Json, Reason> {
    let build_bad_output_reason = |problem| {
        Reason::new(ErrorCode::BadOutput, format!("the adapter answered applied, but {problem}"))
    };
    if text.len() > limits::MAX_PAYLOAD_BYTES {
        return Err(build_bad_output_reason(format!(
            "its output has {} bytes and the limit is 1 MiB",
            text.len()
        )));
    }
    Json::parse(text)
        .map_err(|error| build_bad_output_reason(format!("its output is not JSON: {error}")))
}
