//! Charges the store reads of one API request to its caller.
//!
//! A scope holds memory for the largest transaction that its request has read, until the reply is
//! sent. Code that reads many transactions for one request must not retain the large ones.

use std::{sync::Arc, time::Duration};

use assent_common::{
    budgets::BUDGETS,
    fair_pool::{FairPool, Holder, Reservation},
};
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};

use crate::{StoreError, error::Result};

/// The size from which a transaction is charged to a scope, beyond the fixed cost of a request.
pub const MIN_CHARGED_READ_BYTES: usize = 16 << 10;
/// Maximum queries running or queued for a connection, which bounds the wait of other callers.
const CONCURRENT_QUERIES: usize = 8;
/// A transaction is in memory twice while it is decoded, and again while its reply is encoded.
const COPY_COUNT: usize = 2;
const MEMORY_TIMEOUT: Duration = Duration::from_secs(10);

tokio::task_local! {
    static CURRENT_SCOPE: ReadScope;
}

/// The memory reservation of one API request. Clones refer to the same scope.
#[derive(Clone)]
pub struct ReadScope {
    holder: Holder,
    is_operator: bool,
    memory: Arc<Mutex<Option<Reservation>>>,
}

/// The query slots and memory that all read scopes share.
pub struct ReadLimits {
    queries: FairPool,
    memory: FairPool,
    /// One large transaction can fill half of a pool, so operators have their own.
    operator_memory: FairPool,
}

/// Held while a large transaction is decoded, so that a scope decodes one at a time.
pub(crate) type DecodeGuard = OwnedMutexGuard<Option<Reservation>>;

impl Default for ReadLimits {
    fn default() -> Self {
        let [memory, operator_memory] = [(); 2].map(|()| FairPool::new(BUDGETS.reply_bytes));
        Self { queries: FairPool::new(CONCURRENT_QUERIES), memory, operator_memory }
    }
}

impl ReadLimits {
    /// The memory pool for operators if `is_operator`, and otherwise the one for services.
    fn get_memory_pool(&self, is_operator: bool) -> &FairPool {
        if is_operator { &self.operator_memory } else { &self.memory }
    }

    /// The pool for transactions that requests have read, and for large replies.
    pub fn reply_memory(&self) -> &FairPool {
        &self.memory
    }

    /// Waits for a query slot for the current caller. Returns `None` at once outside a request.
    pub async fn reserve_query(&self) -> Option<Reservation> {
        let holder = CURRENT_SCOPE.try_with(|scope| scope.holder).ok()?;
        Some(self.queries.reserve(holder, 1).await)
    }

    /// Charges the current scope for `bytes` that are in memory already. Returns `false`, and
    /// charges nothing, if they exceed the caller's share.
    pub fn try_charge_scope(&self, bytes: usize) -> bool {
        let Ok(scope) = CURRENT_SCOPE.try_with(ReadScope::clone) else { return true };
        let Ok(mut memory) = scope.memory.try_lock() else { return false };
        // What was reserved to read a transaction is enough, although its size in memory is a
        // little more than that of its journal.
        if !memory.as_ref().is_some_and(|reservation| reservation.covers(bytes)) {
            *memory = None;
            let pool = self.get_memory_pool(scope.is_operator);
            *memory = pool.try_reserve(scope.holder, COPY_COUNT * bytes);
        }
        memory.is_some()
    }

    /// Releases the current scope's reservation. Call it before the request begins a long wait.
    pub fn release_scope_memory(&self) {
        let _ = CURRENT_SCOPE.try_with(ReadScope::take_memory);
    }

    /// Waits until the current scope has memory for a journal of `bytes`. Outside a request it is
    /// charged to `owner`, the caller of its transaction.
    pub(crate) async fn reserve_for_read(
        &self,
        bytes: usize,
        owner: Holder,
    ) -> Result<DecodeGuard> {
        let scope = ReadScope::get_current(owner);
        let bytes = COPY_COUNT * bytes;
        let mut memory = scope.memory.lock_owned().await;
        // Waiting while holding the smaller reservation could deadlock with other requests.
        if memory.take_if(|reservation| !reservation.covers(bytes)).is_some() || memory.is_none() {
            let reserve = self.get_memory_pool(scope.is_operator).reserve(scope.holder, bytes);
            *memory = Some(timeout(MEMORY_TIMEOUT, reserve).await.map_err(|_| StoreError::Busy)?);
        }
        Ok(memory)
    }
}

impl ReadScope {
    /// Creates a scope that is charged to `holder`, in the operators' pool if `is_operator`.
    pub fn new(holder: Holder, is_operator: bool) -> Self {
        Self { holder, is_operator, memory: Arc::default() }
    }

    /// Charges the reads of `future` to this scope.
    pub fn enter<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT_SCOPE.scope(self.clone(), future)
    }

    /// Removes and returns the scope's reservation. `None` if it has none, or a read is using it.
    pub fn take_memory(&self) -> Option<Reservation> {
        self.memory.try_lock().ok()?.take()
    }

    /// The current request's scope or, outside a request, a temporary scope for `fallback`.
    fn get_current(fallback: Holder) -> Self {
        CURRENT_SCOPE.try_with(Self::clone).unwrap_or_else(|_| Self::new(fallback, false))
    }
}
