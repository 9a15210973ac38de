//! Memory limits: for one instance, and for all of a participant's together.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use assent_common::fair_pool::{Holder, Reservation};

use crate::shared_resources::{GUEST_MEMORY, IDLE_INSTANCES};

/// Counts the growth of one participant's instances, and the bodies that the host buffers for them.
#[derive(Debug)]
pub struct MemoryPool {
    /// The participant, in the pools that all participants share.
    holder: Holder,
    instance_limit: usize,
    total_limit: usize,
    reserved_bytes: AtomicUsize,
}

impl MemoryPool {
    /// Creates the pool of `holder`. `instance_limit` is the bytes for one instance, and
    /// `total_limit` the bytes for all of them together.
    pub fn new(holder: Holder, instance_limit: usize, total_limit: usize) -> Self {
        Self { holder, instance_limit, total_limit, reserved_bytes: AtomicUsize::new(0) }
    }

    /// The bytes that one instance may use: the participant's `limits.memory`.
    pub fn instance_limit(&self) -> usize {
        self.instance_limit
    }

    /// The bytes that all reservations may use together: the participant's `limits.total_memory`.
    pub fn total_limit(&self) -> usize {
        self.total_limit
    }

    /// The sum of all reservations, which exceeds the total limit after a failed `try_grow`.
    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes.load(Relaxed)
    }

    /// Whether over half of the total limit, or of the participant's share of the node's memory, is
    /// in use. New calls then wait, so that running ones can finish.
    pub fn is_under_pressure(&self) -> bool {
        let reserved_bytes = self.reserved_bytes();
        reserved_bytes > self.total_limit / 2
            || reserved_bytes > GUEST_MEMORY.get_available(self.holder)
    }

    /// Whether at most a quarter of the total limit, and of the node's memory, is in use.
    pub fn has_low_usage(&self) -> bool {
        self.reserved_bytes() <= self.total_limit.min(GUEST_MEMORY.capacity()) / 4
    }

    /// Reserves a slot for one idle instance. `None` if the participant's share of slots is in use.
    pub fn try_reserve_idle_slot(&self) -> Option<Reservation> {
        IDLE_INSTANCES.try_reserve(self.holder, 1)
    }
}

/// Bytes that count against a pool until this is dropped.
pub struct MemoryReservation {
    pool: Arc<MemoryPool>,
    bytes: usize,
    node_share: Reservation,
}

impl MemoryReservation {
    /// Creates an empty reservation in `pool`.
    pub fn new(pool: Arc<MemoryPool>) -> Self {
        Self { node_share: GUEST_MEMORY.create_empty_reservation(pool.holder), pool, bytes: 0 }
    }

    /// The pool that this reservation counts against.
    pub fn pool(&self) -> &MemoryPool {
        &self.pool
    }

    /// The size of this reservation.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds `bytes`. Returns `false` if the pool then exceeds its limit or its share of the node's
    /// memory. The bytes count against the pool either way.
    pub fn try_grow(&mut self, bytes: usize) -> bool {
        self.bytes += bytes;
        self.pool.reserved_bytes.fetch_add(bytes, Relaxed) + bytes <= self.pool.total_limit
            && self.node_share.try_grow(bytes)
    }
}

impl Drop for MemoryReservation {
    /// Returns the reserved bytes to the pool.
    fn drop(&mut self) {
        self.pool.reserved_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
