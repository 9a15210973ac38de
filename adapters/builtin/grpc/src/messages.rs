//! Converts between the SDK's types and the messages of `participant.proto`.

use std::borrow::Cow;
use std::time::Duration;

use assent_adapter::{Call, Json, Mode, Outcome, Phase, Resolution};
use prost::Message;

use crate::protobuf::{self, Applied, Later, OutcomeCase, Reason, ResolutionCase};

/// Encodes `call` as a protobuf `Call` message.
pub fn encode_call(call: &Call) -> Vec<u8> {
    let mode = match call.mode {
        Mode::TwoPhase => protobuf::Mode::TwoPhase,
        Mode::Saga => protobuf::Mode::Saga,
        Mode::Pivot => protobuf::Mode::Pivot,
        Mode::Deferred => protobuf::Mode::Deferred,
    };
    let phase = match call.phase {
        Phase::Prepare => protobuf::Phase::Prepare,
        Phase::Commit => protobuf::Phase::Commit,
        Phase::Compensate => protobuf::Phase::Compensate,
    };
    let message = protobuf::Call {
        transaction: call.transaction.clone(),
        step: call.step.clone(),
        mode: mode.into(),
        phase: phase.into(),
        operation: call.operation.clone(),
        attempt: call.attempt,
        idempotency_key: call.idempotency_key.clone(),
        input_json: call.input.as_str().to_owned(),
        output_json: call.output.clone().map(Json::into_string),
        context: call.context.clone(),
        resource_id: call.resource_id.clone(),
    };
    message.encode_to_vec()
}

/// Decodes an `Outcome` message. Returns `None` if it is malformed or sets no case.
/// `header_delay` is the reply's `Retry-After`, which applies if `message` has no delay.
pub fn decode_outcome(message: &[u8], header_delay: Option<Duration>) -> Option<Outcome> {
    Some(match protobuf::Outcome::decode(message).ok()?.case? {
        OutcomeCase::Applied(Applied { output_json }) => {
            Outcome::applied(decode_output(&output_json))
        }
        OutcomeCase::Refused(Reason { reason }) => Outcome::refused(decode_text(&reason)),
        OutcomeCase::Retry(Later { reason, delay_ms }) => {
            Outcome::retry_after(decode_text(&reason), decode_delay(delay_ms).or(header_delay))
        }
        OutcomeCase::Unknown(Reason { reason }) => {
            Outcome::unknown_after(decode_text(&reason), header_delay)
        }
    })
}

/// Decodes a `Resolution` message, like [`decode_outcome`].
pub fn decode_resolution(message: &[u8], header_delay: Option<Duration>) -> Option<Resolution> {
    Some(match protobuf::Resolution::decode(message).ok()?.case? {
        ResolutionCase::Applied(Applied { output_json }) => {
            Resolution::applied(decode_output(&output_json))
        }
        ResolutionCase::NotApplied(_) => Resolution::NotApplied,
        ResolutionCase::Retry(Later { reason, delay_ms }) => {
            Resolution::retry_after(decode_text(&reason), decode_delay(delay_ms).or(header_delay))
        }
        ResolutionCase::CannotTell(Reason { reason }) => {
            Resolution::cannot_tell(decode_text(&reason))
        }
    })
}

/// Decodes `output_json`. The step was applied, so invalid JSON is kept as a string.
fn decode_output(output_json: &[u8]) -> Json {
    match str::from_utf8(output_json) {
        Ok("") => ().into(),
        Ok(text) => Json::new(text).unwrap_or_else(|_| Json::string(text)),
        // A corrupted id must not be addressable by a pointer: it names another resource.
        Err(_) => Json::string(&decode_text(output_json)),
    }
}

/// Decodes `bytes` as UTF-8, replacing invalid sequences with U+FFFD.
fn decode_text(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

/// Converts `delay_ms` to a delay. Zero means that the participant gave none.
fn decode_delay(delay_ms: u64) -> Option<Duration> {
    (delay_ms > 0).then(|| Duration::from_millis(delay_ms))
}
