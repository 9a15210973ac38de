//! Counts the possible side effects of the current call, which determine whether an
//! [`Error`](crate::Error) becomes `unknown`.
//!
//! [`http`](crate::http) maintains the count automatically. Call [`record`] before
//! acting on the participant in any other way, such as through `wasi:http`.

use std::cell::Cell;

thread_local! {
    static POSSIBLE_EFFECT_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// A possible change to the participant. It stays counted when it is dropped.
#[derive(Debug)]
pub struct Effect(());

impl Effect {
    /// Removes this effect from the count. Call it only with proof that it did not happen.
    pub fn rule_out(self) {
        POSSIBLE_EFFECT_COUNT.set(POSSIBLE_EFFECT_COUNT.get().saturating_sub(1));
    }
}

/// Counts one possible change to the participant. Call it before making the change.
pub fn record() -> Effect {
    POSSIBLE_EFFECT_COUNT.set(POSSIBLE_EFFECT_COUNT.get() + 1);
    Effect(())
}

/// Whether this call may have changed the participant.
pub fn possible() -> bool {
    POSSIBLE_EFFECT_COUNT.get() > 0
}

/// Sets the count to zero, at the start of a call.
pub(crate) fn reset() {
    POSSIBLE_EFFECT_COUNT.set(0);
}
