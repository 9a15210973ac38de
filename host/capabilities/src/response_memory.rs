//! The memory for one reply from a participant, while it is read, decoded, copied by the guest and
//! written to the store as an output.

use std::sync::Arc;

use assent_common::fair_pool::{Holder, Reservation};
use parking_lot::Mutex;

use crate::shared_resources::RESPONSE_MEMORY;

/// A larger body needs a reservation. A smaller one is covered by each call's fixed charge.
pub(crate) const LARGE_BODY_BYTES: usize = 64 << 10;
/// A body is copied into the guest, into the output and out of the guest.
const BODY_COPIES: usize = 4;

/// Bounds the body of a reply.
#[derive(Clone, Copy, Default)]
pub(crate) struct BodyLimit {
    pub bytes: usize,
    /// Whose share of memory a large body waits for.
    pub participant: Holder,
}

/// The memory reservation for a large reply, carried in the reply's extensions. Clones refer to the
/// same reservation.
#[derive(Clone, Default)]
pub struct ResponseMemory(Arc<Mutex<Option<Reservation>>>);

impl ResponseMemory {
    /// Waits until the reservation covers a body of `size` bytes, from the share of `participant`.
    pub(crate) async fn reserve(&self, participant: Holder, size: usize) {
        let cost = BODY_COPIES.saturating_mul(size);
        // Waiting while holding a smaller reservation could deadlock with other replies.
        let mut held = self.0.lock().take().filter(|held| held.covers(cost));
        if held.is_none() {
            held = Some(RESPONSE_MEMORY.reserve(participant, cost).await);
        }
        *self.0.lock() = held;
    }

    /// Releases the memory that a body of `size` bytes does not need.
    pub(crate) fn shrink_to(&self, size: usize) {
        self.0.lock().iter_mut().for_each(|held| held.shrink_to(BODY_COPIES * size));
    }
}
