//! Group commit: the writes that are queued during one flush are committed by the next.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use assent_common::{clock::Clock, supervisor::supervise};
use futures_util::{StreamExt, TryFutureExt, stream::FuturesUnordered};
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};

use crate::{
    LockStatus, Write, WriteOutcome, batch,
    continuity::ContinuityMonitor,
    pool::{Pool, PooledConnection, Verification},
    write::QueuedWrite,
    write_queue::WriteQueue,
};

/// A commit costs about as much as this many rows.
const TARGET_BATCH_ROWS: usize = 64;
const MAX_BATCH_ROWS: usize = 1024;
const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// Loading a dump into a shared store breaks no connection, but blocks batches while it runs. So
/// a connection is verified again after this long between the starts of two batches.
const REVERIFY_AFTER_GAP: Duration = Duration::from_millis(50);
/// A verification that is younger than this is not repeated.
const MIN_VERIFY_INTERVAL: Duration = Duration::from_millis(100);

/// The task that commits queued writes in batches.
pub(crate) struct Writer {
    pub pool: Pool,
    pub clock: Arc<Clock>,
    pub writable: Arc<WritableFlag>,
    pub monitor: Arc<ContinuityMonitor>,
    pub lock_status_sender: mpsc::UnboundedSender<LockStatus>,
}

/// Whether the store accepts writes. It avoids tokio's `watch`, which wakes its waiters in an order
/// that the simulation cannot replay from a seed.
#[derive(Default)]
pub(crate) struct WritableFlag {
    is_down: AtomicBool,
    changed: Notify,
}

impl WritableFlag {
    /// `true` unless the store is down.
    pub fn get(&self) -> bool {
        !self.is_down.load(SeqCst)
    }

    /// Sets the flag to `writable`, and wakes all waiters.
    fn set(&self, writable: bool) {
        self.is_down.store(!writable, SeqCst);
        self.changed.notify_waiters();
    }

    /// Waits until the flag equals `expected`.
    pub async fn wait_for_value(&self, expected: bool) {
        loop {
            let changed = self.changed.notified();
            if self.get() == expected {
                return;
            }
            changed.await;
        }
    }
}

impl Writer {
    /// Runs the writer, restarting it after a panic. The writes that it had taken from `queue` then
    /// have an unknown outcome, and their senders repeat them.
    pub async fn run_supervised(self, queue: mpsc::UnboundedReceiver<QueuedWrite>) {
        let queue = tokio::sync::Mutex::new(queue);
        supervise("writer", || async { self.run(&mut *queue.lock().await).await }).await;
    }

    /// Commits writes until `queue` closes. It is bounded, as each sender has one write at most.
    async fn run(&self, queue: &mut mpsc::UnboundedReceiver<QueuedWrite>) {
        let mut write_queue = WriteQueue::default();
        let mut commits = FuturesUnordered::new();
        let mut previous_batch_length = 0;
        if !self.writable.get() {
            self.wait_until_writable(queue).await;
        }
        loop {
            let waiting = &mut write_queue.writes;
            let has_free_connection = commits.len() < self.pool.max_size();
            if has_free_connection
                && waiting.len() >= if commits.is_empty() { 1 } else { TARGET_BATCH_ROWS }
            {
                // Yield, so that tasks that are ready can add their writes to this batch.
                let mut previous_queue_length = None;
                while waiting.len() + queue.len() < TARGET_BATCH_ROWS
                    && previous_queue_length.replace(queue.len()) != Some(queue.len())
                {
                    tokio::task::yield_now().await;
                }
                waiting.extend(std::iter::from_fn(|| queue.try_recv().ok()));
                // With all senders in one batch, they and the database would idle alternately.
                let max_rows = (previous_batch_length + waiting.len())
                    .div_ceil(2)
                    .clamp(TARGET_BATCH_ROWS, MAX_BATCH_ROWS);
                let batch = write_queue.take_batch(max_rows);
                previous_batch_length = batch.len();
                let started_at = Instant::now();
                let commit = self.commit_with_bisection(batch);
                commits.push(commit.map_ok(move |()| started_at.elapsed()));
                continue;
            }
            tokio::select! {
                biased;
                Some(result) = commits.next() => match result {
                    Ok(duration) => write_queue.record_commit(duration),
                    Err((error, unanswered)) => {
                        tracing::error!(code = "STORE_DOWN", %error, "the store takes no writes");
                        self.writable.set(false);
                        // Dropping a write's sender reports its outcome as unknown.
                        drop((unanswered, std::mem::take(&mut write_queue.writes)));
                        commits.clear();
                        self.wait_until_writable(queue).await;
                    }
                },
                1.. = queue.recv_many(waiting, MAX_BATCH_ROWS), if has_free_connection => {}
                else => return,
            }
        }
    }

    /// Probes the store until it accepts a write or `queue` closes, dropping the queued writes.
    async fn wait_until_writable(&self, queue: &mut mpsc::UnboundedReceiver<QueuedWrite>) {
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            while queue.try_recv().is_ok() {}
            if queue.is_closed() || self.probe_store().await.is_ok() {
                break;
            }
        }
        tracing::info!("the store takes writes again");
        self.writable.set(true);
    }

    /// Commits `batch`, bisecting it after a failure to isolate the write that causes it. Fails,
    /// with the unanswered writes, only if the store as a whole is failing.
    async fn commit_with_bisection(
        &self,
        mut batch: Vec<QueuedWrite>,
    ) -> Result<(), (sqlx::Error, Vec<QueuedWrite>)> {
        let mut pending_lengths = vec![batch.len()];
        while let Some(length) = pending_lengths.pop() {
            let Err(error) = self.commit_prefix(&mut batch, length).await else { continue };
            if let Err(error) = self.probe_store().await {
                return Err((error, batch));
            } else if length > 1 {
                pending_lengths.extend([length / 2, length - length / 2]);
            } else if self.commit_prefix(&mut batch, 1).await.is_err() {
                let transaction = batch.remove(0).0.summary.id.to_string();
                tracing::error!(code = "WRITE_FAILED", transaction, %error, "a write failed");
            }
        }
        Ok(())
    }

    /// Tests the store with a real write, which also waits until any commit with an unknown outcome
    /// is flushed and replicated.
    async fn probe_store(&self) -> sqlx::Result<()> {
        self.get_verified_connection().await?.0.lock_and_advance_sequence(1).await
    }

    /// A connection to a server that may be written to, and that server's identity.
    async fn get_verified_connection(&self) -> sqlx::Result<(PooledConnection, Arc<str>)> {
        let mut connection = self.pool.get().await?;
        let is_shared = connection.get_address().is_shared();
        let now = Instant::now();
        if let Some(Verification { server, verified_at, used_at }) =
            connection.get_verification_mut()
        {
            let gap = now - std::mem::replace(used_at, now);
            let is_current =
                !is_shared || gap < REVERIFY_AFTER_GAP || now - *verified_at < MIN_VERIFY_INTERVAL;
            if is_current && self.monitor.accepts_writes(server) {
                let server = server.clone();
                return Ok((connection, server));
            }
        }
        let server = Arc::<str>::from(Box::pin(self.monitor.verify_store(&mut connection)).await?);
        *connection.get_verification_mut() =
            Some(Verification { server: server.clone(), verified_at: now, used_at: now });
        if self.monitor.accepts_writes(&server) {
            Ok((connection, server))
        } else {
            Err(create_unconfirmed_error())
        }
    }

    /// Commits the first `length` writes of `batch`, then removes them and sends their outcomes.
    async fn commit_prefix(&self, batch: &mut Vec<QueuedWrite>, length: usize) -> sqlx::Result<()> {
        let (mut connection, server) = self.get_verified_connection().await?;
        // A write of another epoch follows a version that the store may have lost.
        let epoch = self.monitor.get_epoch();
        let writes = batch[..length].iter().map(|(write, _)| &**write);
        let writes: Vec<&Write> = writes.filter(|write| write.epoch == epoch).collect();
        let result = batch::commit_batch(&mut connection, &writes, &self.clock).await?;
        drop(connection);
        let last_durable_write =
            writes.iter().rfind(|write| result.durable_write_ids.contains(&write.write_id));
        if last_durable_write.is_some_and(|write| !self.monitor.acknowledge_write(&server, write)) {
            return Err(create_unconfirmed_error());
        }
        for (write, outcome_sender) in batch.drain(..length) {
            let is_durable = result.durable_write_ids.contains(&write.write_id);
            let _ = outcome_sender.send(if is_durable {
                WriteOutcome::Durable
            } else {
                WriteOutcome::Conflict
            });
        }
        result
            .lock_statuses
            .into_iter()
            .for_each(|status| _ = self.lock_status_sender.send(status));
        Ok(())
    }
}

/// The error for a write to a server that not every node has confirmed.
fn create_unconfirmed_error() -> sqlx::Error {
    std::io::Error::other("the store is on another server, and not every node has confirmed it")
        .into()
}
