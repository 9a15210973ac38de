//! Enforces the memory limits of one instance, as a wasmtime resource limiter.

use std::sync::Arc;

use assent_capabilities::{MemoryPool, MemoryReservation};
use assent_protocol::ErrorCode;
use bytesize::ByteSize;

use crate::trap::build_trap;

/// Allowance for the stack and initial heap that compilers reserve, of which a call touches little.
const STACK_BYTES: usize = 2 << 20;

/// The limit on the elements of one WebAssembly table.
pub(crate) const MAX_TABLE_ELEMENTS: usize = 65_536;

/// Enforces the memory limits on one instance.
pub(crate) struct MemoryLimiter {
    /// The current size of its linear memories.
    pub memory_bytes: usize,
    /// Initial memory that is not counted, because all instances share it as an image.
    image_bytes: usize,
    reservation: MemoryReservation,
}

impl MemoryLimiter {
    /// Creates the limiter for an instance of a component of `component_bytes`.
    pub fn new(pool: Arc<MemoryPool>, component_bytes: usize) -> Self {
        Self {
            memory_bytes: 0,
            image_bytes: component_bytes + STACK_BYTES,
            reservation: MemoryReservation::new(pool),
        }
    }

    /// Whether the instance may be kept for another call: its growth, and that of its pool, are
    /// each within a quarter of their limit.
    pub fn is_reusable(&self) -> bool {
        let pool = self.reservation.pool();
        let grown_bytes = self.reservation.bytes();
        let initial_bytes = self.memory_bytes - grown_bytes;
        grown_bytes <= pool.instance_limit().saturating_sub(initial_bytes) / 4
            && pool.has_low_usage()
    }
}

impl wasmtime::ResourceLimiter for MemoryLimiter {
    // A refusal traps. Returning `false` would let JavaScript report it as an ordinary error.
    fn memory_growing(
        &mut self,
        current_bytes: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let build_limit_trap = |key, limit: usize| {
            let limit = ByteSize(limit as u64);
            let message = format!("the adapter needs more than its `limits.{key}` of {limit}");
            build_trap(ErrorCode::MemoryLimit, message)
        };
        let added_bytes = desired - current_bytes;
        let instance_limit = self.reservation.pool().instance_limit();
        if added_bytes > instance_limit - self.memory_bytes {
            return Err(build_limit_trap("memory", instance_limit));
        }
        self.memory_bytes += added_bytes;
        let shared_bytes = if current_bytes == 0 { added_bytes.min(self.image_bytes) } else { 0 };
        self.image_bytes -= shared_bytes;
        if added_bytes > shared_bytes && !self.reservation.try_grow(added_bytes - shared_bytes) {
            let pool = self.reservation.pool();
            let message = "the adapter needs more than its share of the node's memory limit";
            return Err(match pool.reserved_bytes() > pool.total_limit() {
                true => build_limit_trap("total_memory", pool.total_limit()),
                false => build_trap(ErrorCode::MemoryLimit, message.to_owned()),
            });
        }
        Ok(true)
    }

    /// Allows a WebAssembly table to grow to at most `MAX_TABLE_ELEMENTS`.
    fn table_growing(
        &mut self,
        _: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        Ok(desired <= MAX_TABLE_ELEMENTS)
    }
}

#[cfg(test)]
mod tests {
    use assent_common::fair_pool::Holder;
    use wasmtime::ResourceLimiter;

    use super::*;

    #[test]
    fn initial_memory_beyond_the_component_image_is_counted() {
        let pool = Arc::new(MemoryPool::new(Holder::default(), 64 << 20, 100 << 20));
        let mut limiters = [0, 0].map(|bytes| MemoryLimiter::new(pool.clone(), bytes));
        let results =
            limiters.each_mut().map(|limiter| limiter.memory_growing(0, 64 << 20, None).is_ok());
        assert_eq!(results, [true, false]);
        drop(limiters);
        assert_eq!(pool.reserved_bytes(), 0);
    }
}
