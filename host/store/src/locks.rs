//! Business locks: one queue for each key, changed in the same commit as its transaction.
//!
//! A transaction joins all of its queues with one sequence number (`ticket`), so any two have the
//! same order in every queue, and none can deadlock. Batches that change a queue are serialized, so
//! sequence numbers commit in order, and the head of a queue is never displaced.

use std::collections::{BTreeMap, BTreeSet};

use assent_protocol::{Timestamp, TransactionId};
use assent_sql::raw::Arg;
use aws_lc_rs::hmac;
use sqlx::Result;
use tokio::sync::{Mutex, mpsc};

use crate::{
    MAX_REPORTED_ROWS, StoreError, TAKEOVER_DELAY, Write,
    installation::compute_keyed_digest,
    pool::{PooledConnection, Pools, chunk_in_lists},
    write::LockAction,
};

/// The operations on business locks, from [`Store::locks`](crate::Store::locks).
#[derive(Clone, Copy)]
pub struct Locks<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) secret: &'a hmac::Key,
    pub(crate) status_receiver: &'a Mutex<mpsc::UnboundedReceiver<LockStatus>>,
}

/// Whether a waiter holds its locks, after its own write or the end of a transaction ahead of it.
#[derive(Debug, PartialEq)]
pub struct LockStatus {
    pub id: TransactionId,
    /// `None` if it is first in all of its queues.
    pub blocking_lock: Option<BlockingLock>,
}

/// A lock that a waiter needs and another transaction holds.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockingLock {
    /// The result of [`Locks::compute_name`].
    pub name: String,
    /// The id of the transaction that holds the lock.
    pub holder: String,
}

impl Locks<'_> {
    /// The stored name of `lock_key`: a keyed digest, since the key comes from a private payload.
    pub fn compute_name(self, lock_key: &str) -> String {
        compute_lock_name(self.secret, lock_key)
    }

    /// Waits for the next lock status that this node's writes produce. `None` if the writer
    /// has stopped.
    pub async fn receive_status(self) -> Option<LockStatus> {
        self.status_receiver.lock().await.recv().await
    }

    /// Up to [`MAX_REPORTED_ROWS`] ids in `assent_locks` that no transaction has. Scans every lock.
    pub async fn list_orphaned(self) -> Result<Vec<String>, StoreError> {
        let sql = format!(
            "SELECT DISTINCT id FROM assent_locks
             WHERE NOT EXISTS (SELECT 1 FROM assent_transactions its WHERE its.id = assent_locks.id)
             LIMIT {MAX_REPORTED_ROWS}"
        );
        Ok(self.pools.readers.scan_rows(&sql, &[]).await?.into_iter().map(|(id,)| id).collect())
    }
}

/// The stored name of `lock_key`, under the installation's `secret`.
pub(crate) fn compute_lock_name(secret: &hmac::Key, lock_key: &str) -> String {
    compute_keyed_digest(secret, &format!("lock/{lock_key}"))
}

/// Applies the lock actions of `writes`, which are in arrival order, and returns the status of each
/// affected waiter. `connection` must have called `lock_and_advance_sequence` for all of `writes`.
pub(crate) async fn update_lock_queues(
    connection: &mut PooledConnection,
    writes: &[&Write],
    now: Timestamp,
) -> Result<Vec<LockStatus>> {
    let last_ticket =
        connection.query_integer("SELECT tickets FROM assent_installation", &[]).await?;
    let mut new_row_args = Vec::<Arg>::new();
    let mut waiters = BTreeSet::new();
    let mut finished_ids = Vec::new();
    for (ticket, write) in (last_ticket + 1 - writes.len() as i64..).zip(writes) {
        let id = write.summary.id.as_str();
        if let Some(LockAction::Join(names)) = &write.lock_action {
            new_row_args
                .extend(names.iter().flat_map(|name| [Arg::Text(id), name.into(), ticket.into()]));
        }
        match write.lock_action {
            Some(LockAction::Join(_) | LockAction::Wait) => _ = waiters.insert(id.to_owned()),
            Some(LockAction::Leave) => finished_ids.push(id),
            None => {}
        }
    }
    connection.insert_if_absent("assent_locks", &["id", "name", "ticket"], &new_row_args).await?;

    for (placeholders, ids) in chunk_in_lists(finished_ids) {
        let successors_sql = format!(
            "SELECT {} FROM assent_locks mine WHERE mine.id IN ({placeholders})",
            build_holder_subquery(&format!("AND other.id NOT IN ({placeholders})"))
        );
        let successors =
            connection.query_rows::<(Option<String>,)>(&successors_sql, &ids.repeat(2)).await?;
        waiters.extend(successors.into_iter().filter_map(|row| row.0));
        connection
            .execute(&format!("DELETE FROM assent_locks WHERE id IN ({placeholders})"), &ids)
            .await?;
    }
    let statuses = read_lock_statuses(connection, &waiters).await?;

    // This node wakes the unblocked waiters. They also become due, in case it crashes first.
    let unblocked = statuses.iter().filter(|status| status.blocking_lock.is_none());
    for (placeholders, ids) in chunk_in_lists(unblocked.map(|status| status.id.as_str())) {
        let wake_sql = format!(
            "UPDATE assent_transactions SET due_at = CASE WHEN owner = 0 THEN ? ELSE due_at END
             WHERE id IN ({placeholders})"
        );
        connection
            .execute(&wake_sql, &[&[(now + TAKEOVER_DELAY).0.into()], &ids[..]].concat())
            .await?;
    }
    Ok(statuses)
}

/// The status of each of `waiters` that is in a queue, with its first blocking lock by name.
async fn read_lock_statuses(
    connection: &mut PooledConnection,
    waiters: &BTreeSet<String>,
) -> Result<Vec<LockStatus>> {
    let mut blocking_locks = BTreeMap::new();
    for (placeholders, ids) in chunk_in_lists(waiters.iter().map(String::as_str)) {
        let holders_sql = format!(
            "SELECT mine.id, mine.name, {} FROM assent_locks mine WHERE mine.id IN ({placeholders})
             ORDER BY mine.id, mine.name",
            build_holder_subquery("")
        );
        for (id, name, holder) in
            connection.query_rows::<(String, String, String)>(&holders_sql, &ids).await?
        {
            let blocking_lock = (holder != id).then_some(BlockingLock { name, holder });
            let first_blocking_lock: &mut Option<_> = blocking_locks.entry(id).or_default();
            *first_blocking_lock = first_blocking_lock.take().or(blocking_lock);
        }
    }
    let to_status =
        |(id, blocking_lock)| LockStatus { id: TransactionId::from_stored(id), blocking_lock };
    Ok(blocking_locks.into_iter().map(to_status).collect())
}

/// A subquery for the id at the head of the queue `mine.name`, among the rows `other` that satisfy
/// `extra_condition` (`AND …` or empty). It is one index probe, however long the queue is.
pub(crate) fn build_holder_subquery(extra_condition: &str) -> String {
    format!(
        "(SELECT other.id FROM assent_locks other WHERE other.name = mine.name {extra_condition}
          ORDER BY other.ticket LIMIT 1)"
    )
}
