//! Transactions that wait in the store's queues, and the rate at which they are loaded again.
//!
//! A transaction is queued when one of its calls is blocked (by a pause, an open breaker or too
//! many waiting calls) or when there is no memory for it. A queue costs one index probe per poll.
//! Its rows are loaded when their own timers fire, and otherwise as their participant has capacity.

use std::{sync::Arc, time::Duration};

use assent_store::{Owner, QueueHead, QueueId, RowOrder, Shard, Store, StoreError};
use tokio::time::{Instant, sleep, timeout};

use super::{Blocker, DrainToken, QueueTable, Scheduler, queues::PAGE_SIZE};
use crate::{
    admission::Admission,
    cluster::{ClusterSettings, LocalNode, Membership},
    deployment::Registry,
};

/// How often the list of queues is read, and blocked queues are checked.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often a queue that is draining is checked for capacity.
const DRAIN_INTERVAL: Duration = Duration::from_millis(10);

/// Drains the store's queues as their participants have capacity.
pub(crate) struct Backlog {
    pub store: Arc<Store>,
    pub node: Arc<LocalNode>,
    pub settings: Arc<ClusterSettings>,
    pub membership: Arc<Membership>,
    pub registry: Arc<Registry>,
    pub admission: Arc<Admission>,
    pub queues: Arc<QueueTable>,
    pub scheduler: Arc<Scheduler>,
}

impl Backlog {
    /// Loads queued transactions, one page of each queue in turn, until the engine stops.
    pub async fn run(self: Arc<Self>) {
        let mut heads = Vec::new();
        let mut next_poll_at = Instant::now();
        loop {
            let mut interval = POLL_INTERVAL;
            if let Some(shard) =
                self.membership.get_shard().filter(|_| self.node.check_ready().is_ok())
            {
                if Instant::now() >= next_poll_at {
                    heads = self.store.owners().list_queues().await.unwrap_or_default();
                    self.queues.retain_queues(&heads);
                    next_poll_at = Instant::now() + POLL_INTERVAL;
                }
                let mut remaining = Vec::new();
                for mut head in heads {
                    if let Ok(Some(delay)) = self.drain_queue(&mut head, shard).await {
                        interval = interval.min(delay);
                        remaining.push(head);
                    }
                }
                heads = remaining;
            }
            if !interval.is_zero()
                && timeout(interval, self.queues.changed.notified()).await.is_ok()
            {
                next_poll_at = Instant::now();
            }
        }
    }

    /// Loads one page of the rows in `shard` of the queue `head`. Returns the delay before the next
    /// page, or `None` if no row is left.
    async fn drain_queue(
        &self,
        head: &mut QueueHead,
        shard: Shard,
    ) -> Result<Option<Duration>, StoreError> {
        let started_at = Instant::now();
        let admitted_count = self.admission.get_admitted_count();
        let (capacity, token) = self.get_queue_capacity(head.id);
        let retry_delay = if capacity.is_some() { DRAIN_INTERVAL } else { POLL_INTERVAL };
        let has_due_rows = head.due_at.is_some_and(|time| time <= self.store.clock.now());
        let (order, limit) = match capacity {
            _ if has_due_rows => (RowOrder::LongestOverdue, PAGE_SIZE),
            None | Some(0) => return Ok(Some(retry_delay)),
            Some(capacity) => (RowOrder::Queued, capacity.min(PAGE_SIZE)),
        };
        if !self.queues.can_query(head.id) {
            return Ok(Some(retry_delay));
        }
        let rows = self
            .store
            .transactions()
            .list_owned_rows(Owner::Queue(head.id), shard, order, limit)
            .await?;
        // A short page means that the query also scanned all rows of the other nodes' shards.
        let is_exhaustive = rows.len() < limit && shard.count > 1;
        self.queues.record_query(head.id, is_exhaustive.then(|| started_at.elapsed()));
        let unloaded_count = self.scheduler.resume_rows(&rows, Some(&token)).await?.len();
        if self.admission.get_admitted_count() != admitted_count {
            // While callers are creating transactions, the backlog gets half of the time at most.
            sleep(started_at.elapsed().min(POLL_INTERVAL)).await;
        }
        Ok(match rows.len() {
            row_count if row_count < limit && has_due_rows => {
                head.due_at = None;
                Some(Duration::ZERO)
            }
            row_count if row_count < limit && unloaded_count == 0 => None,
            row_count if row_count == unloaded_count => Some(5 * DRAIN_INTERVAL),
            PAGE_SIZE => Some(Duration::ZERO),
            _ => Some(retry_delay),
        })
    }

    /// How many rows of queue `id` may be loaded now, or `None` while a pause or a breaker blocks
    /// it. Each loaded transaction must hold a clone of the returned token.
    fn get_queue_capacity(&self, id: QueueId) -> (Option<usize>, DrainToken) {
        let cluster_settings = self.settings.current();
        let get_blocker_capacity = |Blocker { participant: name, class }: &Blocker,
                                    loaded_count| {
            // The steps of a participant that was removed are loaded to be parked.
            let participant = self.registry.get_participant(name);
            match participant.as_ref().map(|participant| &participant.limiter) {
                limiter if cluster_settings.paused_participants.contains(name) => {
                    limiter.inspect(|limiter| limiter.restart_drain());
                    None
                }
                Some(limiter) => limiter.get_drain_capacity(*class, loaded_count),
                None => Some(PAGE_SIZE),
            }
        };
        self.queues.get_capacity(id, get_blocker_capacity)
    }
}
