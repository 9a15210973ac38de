//! Bounds the memory that transactions hold while they have a driver.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use assent_common::{
    budgets::BUDGETS,
    fair_pool::{FairPool, Holder, Reservation},
};
use assent_protocol::{ValidationError, limits};
use parking_lot::Mutex;

use crate::Error;

/// What a driver holds besides its transaction: its task, inbox and journal tail.
const DRIVER_BYTES: usize = 4 << 10;
/// A smaller output is covered by what [`Transaction::estimate_size`] counts for each step.
///
/// [`Transaction::estimate_size`]: assent_protocol::Transaction::estimate_size
const MIN_COUNTED_OUTPUT_BYTES: usize = 512;

/// The memory pools for driven transactions. New and resumed transactions have separate pools, so
/// that neither kind starves the other.
pub(crate) struct Admission {
    open_slots: FairPool,
    open_bytes: FairPool,
    max_open_bytes: usize,
    resumed_bytes: FairPool,
    admitted_count: AtomicU64,
}

/// The memory of one driven transaction. Its driver and its running calls share it.
pub(crate) struct TransactionMemory {
    /// The transaction's size in bytes, and the reservation for it.
    bytes: Mutex<(usize, Reservation)>,
    is_exceeded: AtomicBool,
    _count: Option<Reservation>,
}

impl Admission {
    pub fn new(limits: &assent_config::Server) -> Self {
        let max_count = (limits.max_open.get() as usize).min(BUDGETS.open_bytes / DRIVER_BYTES);
        Self {
            open_slots: FairPool::new(max_count),
            open_bytes: FairPool::new(limits.max_open_bytes.min(BUDGETS.open_bytes)),
            max_open_bytes: limits.max_open_bytes,
            resumed_bytes: FairPool::new(BUDGETS.resumed_bytes),
            admitted_count: AtomicU64::new(0),
        }
    }

    /// Reserves `size` bytes for a new transaction. Fails if `holder` has exhausted its share.
    pub fn admit(&self, holder: Holder, size: usize) -> Result<Arc<TransactionMemory>, Error> {
        if size > self.max_open_bytes {
            return Err(Error::Overloaded("max_open_bytes"));
        } else if size > BUDGETS.transaction_bytes {
            let problem = format!(
                "the transaction has {size} bytes, and this node's memory limit allows {}; send less",
                BUDGETS.transaction_bytes
            );
            return Err(ValidationError {
                is_too_large: true,
                ..ValidationError::new("body", problem)
            }
            .into());
        }
        let count = self.open_slots.try_reserve(holder.get_group(), 1);
        let count = count.ok_or(Error::Overloaded("max_open"))?;
        let bytes =
            self.open_bytes.try_reserve(holder, size).ok_or(Error::Overloaded("max_open_bytes"))?;
        self.admitted_count.fetch_add(1, Relaxed);
        Ok(TransactionMemory::new(size, bytes, Some(count)))
    }

    /// Reserves `size` bytes for a stored transaction. `None` if `holder` has exhausted its share.
    pub fn try_resume(&self, holder: Holder, size: usize) -> Option<Arc<TransactionMemory>> {
        let size = size + DRIVER_BYTES;
        Some(TransactionMemory::new(size, self.resumed_bytes.try_reserve(holder, size)?, None))
    }

    /// How many new transactions were admitted since the start.
    pub fn get_admitted_count(&self) -> u64 {
        self.admitted_count.load(Relaxed)
    }
}

impl TransactionMemory {
    fn new(size: usize, bytes: Reservation, count: Option<Reservation>) -> Arc<Self> {
        Arc::new(Self {
            bytes: Mutex::new((size, bytes)),
            is_exceeded: false.into(),
            _count: count,
        })
    }

    /// Counts an output of `length` bytes that a call has returned.
    pub fn add_output(&self, length: usize) {
        if length >= MIN_COUNTED_OUTPUT_BYTES {
            let (size, reservation) = &mut *self.bytes.lock();
            *size += length;
            if !reservation.grow_toward(*size) || *size > BUDGETS.transaction_bytes {
                self.is_exceeded.store(true, Relaxed);
            }
        }
    }

    /// How many calls with `bind` may be in flight, since each has its own copy of what it binds.
    pub fn get_max_bound_calls(&self) -> usize {
        let copy_bytes = self.bytes.lock().0.clamp(1, limits::MAX_PAYLOAD_BYTES);
        (BUDGETS.transaction_bytes / 8 / copy_bytes).max(1)
    }

    /// Whether the transaction's outputs exceed its share of memory. It then starts no call, is
    /// unloaded, and is loaded again once memory is available.
    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded.load(Relaxed)
    }
}
