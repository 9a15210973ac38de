//! The limits on a request, as `docs/api.md` states them.

/// The number of steps in one transaction.
pub const MAX_STEPS: usize = 256;
/// The size of one step's input, before or after `bind`, and of one output.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;
/// The size of one request body.
pub const MAX_REQUEST_BYTES: usize = 8 << 20;
/// The length of a transaction id.
pub const MAX_ID_LENGTH: usize = 128;
/// The length of a step, participant or operation name.
pub const MAX_NAME_LENGTH: usize = 64;
/// The size of a description, context, resource id, endpoint URL or pointer.
pub const MAX_TEXT_BYTES: usize = 2048;
/// The number of members in one step's `bind`.
pub const MAX_BINDINGS: usize = 64;
/// The number of tokens in one JSON Pointer.
pub const MAX_POINTER_DEPTH: usize = 32;
/// The size of a reason's message. A longer one is truncated.
pub const MAX_REASON_BYTES: usize = 4096;
/// The value of `timeout_seconds`.
pub const MAX_TIMEOUT_SECONDS: u32 = 366 * 24 * 3600;
/// The number of lock keys in one request.
pub const MAX_LOCKS: usize = 64;
/// The size of one lock key.
pub const MAX_LOCK_KEY_BYTES: usize = 256;
