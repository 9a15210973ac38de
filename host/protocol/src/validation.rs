//! Request validation errors, and the size checks that produce them.

use crate::limits;

/// Why a request is invalid, and which field is at fault.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct ValidationError {
    /// The path of the field, such as `steps[0].input`.
    pub field: String,
    pub problem: String,
    /// Whether the field exceeds a size limit.
    pub is_too_large: bool,
}

impl ValidationError {
    /// An error in `field`, where `problem` states the cause and the remedy.
    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { field: field.into(), problem: problem.into(), is_too_large: false }
    }

    /// The error for a request with more than `MAX_STEPS` steps.
    pub fn too_many_steps() -> Self {
        Self::new(
            "steps",
            format!("a transaction has at most {} steps; split it", limits::MAX_STEPS),
        )
    }

    /// The error for too many lock keys, or a key that is empty or too long.
    pub fn locks_out_of_range() -> Self {
        let count = limits::MAX_LOCKS;
        let bytes = limits::MAX_LOCK_KEY_BYTES;
        Self::new("locks", format!("name at most {count} keys, of 1 to {bytes} bytes each"))
    }

    /// The error for an `after` list with more than `MAX_STEPS` names.
    pub fn too_many_dependencies() -> Self {
        Self::new("after", format!("list at most {} steps", limits::MAX_STEPS))
    }

    /// The error for a `bind` with more than `MAX_BINDINGS` members.
    pub fn too_many_bindings() -> Self {
        Self::new(
            "bind",
            format!("bind at most {} values, or a whole output", limits::MAX_BINDINGS),
        )
    }

    /// The error for a `field` of `size` bytes, which exceeds `limit`.
    pub(crate) fn too_long(field: &str, size: usize, limit: usize) -> Self {
        let problem = format!("the value has {size} bytes and the limit is {limit}; send less");
        Self { is_too_large: true, ..Self::new(field, problem) }
    }

    /// Prefixes the field's path with `steps[index]`.
    pub fn in_step(self, index: usize) -> Self {
        Self { field: format!("steps[{index}].{}", self.field), ..self }
    }
}

/// Fails, naming `field`, if `text` is longer than `limit` bytes.
pub fn check_size(field: &str, text: Option<&str>, limit: usize) -> Result<(), ValidationError> {
    check_length(field, text.map_or(0, str::len), limit)
}

/// Fails, naming `field`, if `size` exceeds `limit` bytes.
pub(crate) fn check_length(field: &str, size: usize, limit: usize) -> Result<(), ValidationError> {
    if size <= limit { Ok(()) } else { Err(ValidationError::too_long(field, size, limit)) }
}
