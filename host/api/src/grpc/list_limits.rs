//! Checks the lengths of the lists in an encoded `CreateTransactionRequest`, without allocating.
//! Decoding first would expand each two-byte element into tens or hundreds of bytes.

use assent_protocol::{ValidationError, limits};
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

/// Field numbers of `CreateTransactionRequest`.
const PARTICIPANTS_FIELD: u32 = 3;
const LOCKS_FIELD: u32 = 9;
/// Field numbers of `TransactionParticipant`.
const AFTER_FIELD: u32 = 9;
const BIND_FIELD: u32 = 10;
/// Field number of `StepNames`.
const NAMES_FIELD: u32 = 1;

/// Fails if the encoded `request` has too many steps, locks, predecessors or bindings.
pub(super) fn check_list_limits(request: &[u8]) -> Result<(), ValidationError> {
    if list_fields(request, PARTICIPANTS_FIELD).nth(limits::MAX_STEPS).is_some() {
        return Err(ValidationError::too_many_steps());
    }
    if list_fields(request, LOCKS_FIELD).nth(limits::MAX_LOCKS).is_some() {
        return Err(ValidationError::locks_out_of_range());
    }
    for (index, step) in list_fields(request, PARTICIPANTS_FIELD).enumerate() {
        // Protobuf merges repeated occurrences of a message field, so count across all of them.
        let mut names =
            list_fields(step, AFTER_FIELD).flat_map(|after| list_fields(after, NAMES_FIELD));
        if names.nth(limits::MAX_STEPS).is_some() {
            return Err(ValidationError::too_many_dependencies().in_step(index));
        }
        if list_fields(step, BIND_FIELD).nth(limits::MAX_BINDINGS).is_some() {
            return Err(ValidationError::too_many_bindings().in_step(index));
        }
    }
    Ok(())
}

/// Yields the content of each length-delimited field `field_number` in `message`. Stops at the
/// first malformed field, on which decoding fails too.
fn list_fields(mut message: &[u8], field_number: u32) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        while !message.is_empty() {
            let (tag, wire_type) = decode_key(&mut message).ok()?;
            if (tag, wire_type) == (field_number, WireType::LengthDelimited) {
                let length = usize::try_from(decode_varint(&mut message).ok()?).ok()?;
                return message.split_off(..length);
            }
            skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()?;
        }
        None
    })
}
