//! Subscriptions to a transaction's changes, whichever node drives it.
//!
//! Local drivers notify subscribers of their writes. On a shared store, one task also polls the
//! version of each subscribed transaction: rarely while it is driven locally, and otherwise less
//! often the longer it is unchanged.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::Duration,
};

use assent_protocol::{JournalEntry, TransactionId};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::{Snapshot, drop_large_payloads};

/// The shortest time between two polls of the store.
pub(crate) const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// All subscriptions on this node, by transaction.
pub(crate) struct Subscriptions {
    by_id: Mutex<HashMap<TransactionId, SubscriptionState>>,
    first_subscribed: Notify,
    stopped: CancellationToken,
}

/// The state that the subscribers of one transaction share.
struct SubscriptionState {
    latest: watch::Sender<Option<Snapshot>>,
    subscriber_count: usize,
    /// Whether subscribers are woken by every change, and not only by quiescent states.
    wants_every_update: bool,
    /// The journal version of `latest`.
    version: i64,
    changed_at: Instant,
    next_poll_at: Instant,
}

/// Receives the states of one transaction that this node reads or writes after subscribing.
pub struct Subscription {
    subscriptions: Arc<Subscriptions>,
    id: TransactionId,
    latest: watch::Receiver<Option<Snapshot>>,
}

impl Subscriptions {
    /// Creates an empty table. Cancelling `stopped` ends every wait for quiescence.
    pub fn new(stopped: CancellationToken) -> Arc<Self> {
        Arc::new(Self { by_id: Mutex::default(), first_subscribed: Notify::new(), stopped })
    }

    /// Subscribes to the changes of transaction `id`, which need not exist yet.
    pub fn subscribe(self: &Arc<Self>, id: &TransactionId) -> Subscription {
        let mut by_id = self.by_id.lock();
        let changed_at = Instant::now();
        if by_id.is_empty() {
            self.first_subscribed.notify_one();
        }
        let state = by_id.entry(id.clone()).or_insert_with(|| SubscriptionState {
            latest: watch::Sender::default(),
            subscriber_count: 0,
            wants_every_update: false,
            version: 0,
            changed_at,
            next_poll_at: changed_at + MAX_POLL_INTERVAL,
        });
        state.subscriber_count += 1;
        Subscription {
            subscriptions: self.clone(),
            id: id.clone(),
            latest: state.latest.subscribe(),
        }
    }

    /// Publishes `snapshot` to its subscribers if `version` is newer than theirs. `driver_entries`
    /// holds the entries of this version, if a local driver will also publish the next.
    pub fn notify(
        &self,
        snapshot: &Snapshot,
        version: i64,
        driver_entries: Option<&[JournalEntry]>,
    ) {
        let mut by_id = self.by_id.lock();
        let Some(state) = by_id.get_mut(&snapshot.id).filter(|state| state.version < version)
        else {
            return;
        };
        let now = Instant::now();
        let is_next_version = state.version + 1 == version;
        state.version = version;
        state.changed_at = now;
        state.next_poll_at =
            now + if driver_entries.is_some() { MAX_POLL_INTERVAL } else { MIN_POLL_INTERVAL };
        let wants_every_update = state.wants_every_update;
        // After its tombstone is deleted, the id can be reused by another transaction.
        let is_different_transaction =
            |cached: &Snapshot| cached.plan.created_at != snapshot.plan.created_at;
        state.latest.send_if_modified(|latest| {
            match (latest.as_mut(), driver_entries) {
                // Sharing the driver's snapshot would make it clone every step in each transition.
                (Some(cached), Some(entries))
                    if is_next_version && !is_different_transaction(cached) =>
                {
                    let cached = Arc::make_mut(cached);
                    entries.iter().for_each(|entry| _ = cached.apply(entry));
                }
                (_, Some(_)) => *latest = Some(snapshot.clone()),
                // No driver's memory reservation covers the snapshot any more.
                _ if snapshot.progress.finished => *latest = Some(snapshot.clone()),
                _ => *latest = Some(drop_large_payloads(snapshot.clone())),
            }
            wants_every_update || snapshot.is_quiescent()
        });
    }

    /// Waits for a subscription, if there is none.
    pub async fn wait_for_subscription(&self) {
        if self.by_id.lock().is_empty() {
            self.first_subscribed.notified().await;
        }
    }

    /// Returns the known version of each transaction due for a poll, and schedules its next poll.
    pub fn take_due_polls(&self) -> HashMap<TransactionId, i64> {
        let mut by_id = self.by_id.lock();
        let now = Instant::now();
        let due_polls =
            by_id.iter_mut().filter(|(_, state)| state.next_poll_at <= now).map(|(id, state)| {
                state.next_poll_at = now + ((now - state.changed_at) / 4).min(MAX_POLL_INTERVAL);
                (id.clone(), state.version)
            });
        due_polls.collect()
    }
}

impl Subscription {
    pub(crate) fn id(&self) -> &TransactionId {
        &self.id
    }

    /// Makes every change wake the subscribers, and not only quiescent states.
    pub(crate) fn with_every_update(self) -> Self {
        self.subscriptions
            .by_id
            .lock()
            .entry(self.id.clone())
            .and_modify(|state| state.wants_every_update = true);
        self
    }

    /// Waits until the latest state satisfies `condition`.
    pub(crate) async fn wait_until(&mut self, condition: impl Fn(&Snapshot) -> bool) {
        let _ = self.latest.wait_for(|snapshot| snapshot.as_ref().is_some_and(&condition)).await;
    }

    /// Returns the latest state once it is quiescent, the engine stops or `deadline` passes. It may
    /// lack payloads. `initial` must have been read or written after subscribing.
    pub async fn wait_until_quiescent(&mut self, initial: Snapshot, deadline: Instant) -> Snapshot {
        if initial.is_quiescent() {
            return initial;
        }
        let initial = drop_large_payloads(initial);
        let quiescence = self
            .latest
            .wait_for(|latest| latest.as_ref().is_some_and(|snapshot| snapshot.is_quiescent()));
        let _ =
            timeout_at(deadline, self.subscriptions.stopped.run_until_cancelled(quiescence)).await;
        self.latest.borrow().clone().unwrap_or(initial)
    }

    /// Returns the latest state after the next notification, or at `deadline`. It may lack
    /// payloads. `None` if no state has been published.
    pub async fn wait_for_change(&mut self, deadline: Instant) -> Option<Snapshot> {
        let _ = timeout_at(deadline, self.latest.changed()).await;
        self.latest.borrow_and_update().clone().map(drop_large_payloads)
    }
}

impl Drop for Subscription {
    /// Unsubscribes, and removes the transaction's entry if this was its last subscriber.
    fn drop(&mut self) {
        let mut by_id = self.subscriptions.by_id.lock();
        if let Entry::Occupied(mut state) = by_id.entry(self.id.clone()) {
            state.get_mut().subscriber_count -= 1;
            if state.get().subscriber_count == 0 {
                state.remove();
            }
        }
    }
}
