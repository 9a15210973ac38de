//! Loads waiting transactions from the store when they are due.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use assent_store::{EncryptedRow, Owner, RowOrder, Shard, Store, StoreError};
use futures_util::future::join_all;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::{DrainToken, QueueTable};
use crate::{
    admission::Admission,
    cluster::{LocalNode, Membership},
    driver::{DriverMessage, DriverTable},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const PAGE_SIZE: usize = 512;
/// Bounds the wait for a page's writes, so that a failing write does not block later pages.
const PAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long, the remaining large transactions of a page are not loaded.
const LOAD_TIME_LIMIT: Duration = Duration::from_millis(100);

/// Whether transactions may still be due after a page of them was resumed.
#[derive(PartialEq)]
enum PageOutcome {
    MoreDue,
    Exhausted,
}

/// Starts drivers for stored transactions.
pub(crate) struct Scheduler {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    membership: Arc<Membership>,
    admission: Arc<Admission>,
    drivers: Arc<DriverTable>,
    /// Wakes the scheduler before its next poll.
    pub transactions_due: Notify,
}

impl Scheduler {
    pub fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        membership: &Arc<Membership>,
        admission: &Arc<Admission>,
        drivers: &Arc<DriverTable>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            membership: membership.clone(),
            admission: admission.clone(),
            drivers: drivers.clone(),
            transactions_due: Notify::new(),
        })
    }

    /// Polls for due transactions that this node owns or that are in its shard. Never returns.
    pub async fn run(self: Arc<Self>) {
        loop {
            let mut has_more = false;
            if self.node.check_ready().is_ok() {
                // A transaction owned by this node is due when another has stored a request for it.
                let shards = [
                    (Owner::Node(self.node.lease().node), Some(Shard::ALL)),
                    (Owner::Unowned, self.membership.get_shard()),
                ];
                for (owner, shard) in shards {
                    let Some(shard) = shard else { continue };
                    // A timer that has just fired must not wait behind many overdue ones.
                    for order in [RowOrder::LongestOverdue, RowOrder::LeastOverdue] {
                        if self.resume_due_page(owner, shard, order).await.ok()
                            != Some(PageOutcome::MoreDue)
                        {
                            break;
                        }
                        has_more = true;
                    }
                }
            }
            if !has_more {
                let _ = timeout(POLL_INTERVAL, self.transactions_due.notified()).await;
            }
        }
    }

    /// Resumes one page of the due transactions of `owner` in `shard`, taken in `order`, so that
    /// they are no longer due.
    async fn resume_due_page(
        &self,
        owner: Owner,
        shard: Shard,
        order: RowOrder,
    ) -> Result<PageOutcome, StoreError> {
        let rows =
            self.store.transactions().list_owned_rows(owner, shard, order, PAGE_SIZE).await?;
        let unloaded = self.resume_rows(&rows, None).await?;
        let outcome =
            if rows.len() == PAGE_SIZE { PageOutcome::MoreDue } else { PageOutcome::Exhausted };
        if owner != Owner::Unowned {
            return Ok(if unloaded.is_empty() { outcome } else { PageOutcome::Exhausted });
        }
        // Unless they are moved to a queue, the unloaded rows would fill every later page.
        let mut rows_by_queue = BTreeMap::<_, Vec<_>>::new();
        for row in unloaded {
            rows_by_queue
                .entry(QueueTable::get_overflow_queue(row.get_holder()))
                .or_default()
                .push(row);
        }
        for (queue, rows) in rows_by_queue {
            self.store.owners().move_to_queue(&rows, queue).await?;
        }
        Ok(outcome)
    }

    /// Runs a transition for each of `rows` and waits for the writes. Returns the rows that there
    /// was no memory or time to load. Each driver holds a clone of `token` while it has calls.
    pub(super) async fn resume_rows<'a>(
        &self,
        rows: &'a [EncryptedRow],
        token: Option<&DrainToken>,
    ) -> Result<Vec<&'a EncryptedRow>, StoreError> {
        let mut replies = Vec::new();
        let mut unloaded = Vec::<&EncryptedRow>::new();
        let started_at = Instant::now();
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| row.has_parts());
        for row in rows {
            let (message, reply) = DriverMessage::with_reply(None);
            // Measuring a large row takes a query. Skip it if its holder's last row did not fit.
            let should_skip = || {
                unloaded.last().is_some_and(|last| last.get_holder() == row.get_holder())
                    || !replies.is_empty() && started_at.elapsed() > LOAD_TIME_LIMIT
            };
            if let Some(handle) = self.drivers.get_handle(&row.id) {
                handle.send(message);
            } else if row.has_parts() && should_skip() {
                unloaded.push(row);
            } else {
                match self.try_resume_row(row, message, token).await {
                    Ok(true) => {}
                    Ok(false) => unloaded.push(row),
                    Err(error @ StoreError::Database(_)) => return Err(error),
                    Err(error) => {
                        if !matches!(error, StoreError::TooLarge { .. }) {
                            let consequence =
                                "the transaction or one of its rows in assent_parts cannot be used";
                            let damage_log = self.store.get_damage_log();
                            damage_log.log_row("assent_transactions", row.id.as_str(), consequence);
                        }
                        self.drivers.quarantine_transaction(&row.id, &error.to_string()).await;
                    }
                }
            }
            replies.push(reply);
        }
        let _ = timeout(PAGE_TIMEOUT, join_all(replies)).await;
        Ok(unloaded)
    }

    /// Starts a driver for `row` with `message`. Returns `false` if there is no memory for it.
    async fn try_resume_row(
        &self,
        row: &EncryptedRow,
        message: DriverMessage,
        token: Option<&DrainToken>,
    ) -> Result<bool, StoreError> {
        let size = self.store.transactions().measure_journal(row).await?;
        let Some(memory) = self.admission.try_resume(row.get_holder(), size) else {
            return Ok(false);
        };
        let stored = self.store.transactions().load_row(row, size).await?;
        self.drivers.resume(stored, memory, token.cloned(), message);
        Ok(true)
    }
}
