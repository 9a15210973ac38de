//! What each of the store's queues waits for, and how many of its transactions are loaded.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use assent_common::fair_pool::Holder;
use assent_store::{QueueHead, QueueId};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::limiter::{CallClass, INITIAL_WINDOW_SIZE};

/// Rows loaded at once. It is small, because their writes share a batch with new transactions.
pub(super) const PAGE_SIZE: usize = 64;
/// A scan of a whole queue is repeated only after this many times its duration.
const SCAN_DELAY_FACTOR: u32 = 50;
const MAX_SCAN_DELAY: Duration = Duration::from_secs(10);

/// What one call of a queued transaction waits for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Blocker {
    pub participant: String,
    pub class: CallClass,
}

/// Counts as one loaded transaction of its queue for as long as it exists.
pub(crate) type DrainToken = Arc<()>;

/// This node's in-memory state for each of the store's queues.
#[derive(Default)]
pub(crate) struct QueueTable {
    queues: Mutex<BTreeMap<QueueId, Queue>>,
    /// Notified when a queue may have become drainable.
    pub changed: Notify,
}

#[derive(Default)]
struct Queue {
    /// The queue drains when any of these has capacity. Empty if this node does not know them.
    blockers: Vec<Blocker>,
    token: DrainToken,
    /// Whether a transaction was queued since the list of queues was last read.
    is_recently_used: bool,
    /// Whether this node has loaded any of it. The first rows show what the queue waits for.
    is_sampled: bool,
    /// The earliest time of the next query, after a full scan that returned few rows.
    next_query_at: Option<Instant>,
}

impl QueueTable {
    /// Returns the queue for transactions whose calls wait for `blockers`, which is not empty.
    pub fn register_queue(&self, mut blockers: Vec<Blocker>) -> QueueId {
        blockers.sort_unstable();
        blockers.dedup();
        let id = QueueId::new(&blockers[0].participant, &blockers);
        let mut queues = self.queues.lock();
        let queue = queues.entry(id).or_default();
        queue.is_recently_used = true;
        // Two sets of blockers can hash to the same id.
        blockers.retain(|blocker| !queue.blockers.contains(blocker));
        queue.blockers.append(&mut blockers);
        id
    }

    /// The queue for transactions of `holder` that wait for memory.
    pub fn get_overflow_queue(holder: Holder) -> QueueId {
        QueueId::new("", holder)
    }

    /// Whether the delay after the last full scan of queue `id` has passed.
    pub(super) fn can_query(&self, id: QueueId) -> bool {
        let next_query_at = self.queues.lock().get(&id).and_then(|queue| queue.next_query_at);
        next_query_at.is_none_or(|time| time <= Instant::now())
    }

    /// Records a query of queue `id`. `scan_duration` is set if the query read the whole queue.
    pub(super) fn record_query(&self, id: QueueId, scan_duration: Option<Duration>) {
        let delay =
            scan_duration.map(|duration| (SCAN_DELAY_FACTOR * duration).min(MAX_SCAN_DELAY));
        self.queues.lock().entry(id).and_modify(|queue| {
            queue.is_sampled = true;
            queue.next_query_at = delay.map(|delay| Instant::now() + delay);
        });
    }

    /// Removes the queues that are neither among `heads` nor recently used.
    pub(super) fn retain_queues(&self, heads: &[QueueHead]) {
        self.queues.lock().retain(|id, queue| {
            let is_listed = heads.binary_search_by_key(id, |head| head.id).is_ok();
            std::mem::take(&mut queue.is_recently_used) || is_listed
        });
    }

    /// How many rows of queue `id` may be loaded now, or `None` while it is blocked. Each loaded
    /// transaction must hold a clone of the returned token. `get_blocker_capacity` gives the same
    /// for one blocker, from the number of the queue's transactions that are already loaded.
    pub(super) fn get_capacity(
        &self,
        id: QueueId,
        get_blocker_capacity: impl Fn(&Blocker, usize) -> Option<usize>,
    ) -> (Option<usize>, DrainToken) {
        let mut queues = self.queues.lock();
        let Queue { blockers, token, is_sampled, .. } = queues.entry(id).or_default();
        let loaded_count = Arc::strong_count(token) - 1;
        let capacity = match blockers.is_empty() {
            true if !*is_sampled => Some(INITIAL_WINDOW_SIZE),
            true => Some(PAGE_SIZE.saturating_sub(loaded_count)),
            false => blockers
                .iter()
                .filter_map(|blocker| get_blocker_capacity(blocker, loaded_count))
                .max(),
        };
        (capacity, token.clone())
    }
}
