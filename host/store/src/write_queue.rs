//! Chooses the writes of the next batch, so that one caller's load does not delay other callers.
//!
//! While only one caller writes, batches are filled in arrival order. Otherwise the caller with the
//! shortest queue is served whole, and each other gets one quantum of each batch (surplus round
//! robin). A caller's large writes form a class of their own, so they do not delay its small ones.
//!
//! The quantum is as large as it can be while a commit stays quick. So it is small on a saturated
//! node, and large where most of a commit's time is the wait for a disk or a network.

use std::{collections::BTreeMap, time::Duration};

use assent_common::{budgets::BUDGETS, fair_pool::Holder};
use tokio::time::Instant;

use crate::write::QueuedWrite;

/// The smallest quantum, in rows.
const MIN_QUANTUM: i64 = 12;
const MAX_QUANTUM: i64 = 512;
/// The quantum shrinks when a commit takes this many times as long as the quickest recent one.
const MAX_SLOWDOWN: u32 = 3;
/// This many bytes cost as much as one more row.
const BYTES_PER_ROW: usize = 4 << 10;
const LARGE_WRITE_BYTES: usize = 64 << 10;
/// How long contention is assumed to last, since a caller that awaits each reply is often absent.
const CONTENTION_WINDOW: Duration = Duration::from_millis(250);

/// A caller, and whether its write is large.
type WriteClass = (Holder, bool);

/// The writes that wait for a batch, and the scheduling state.
#[derive(Default)]
pub(crate) struct WriteQueue {
    pub writes: Vec<QueuedWrite>,
    /// The class of the first write of the previous batch.
    previous_class: Option<WriteClass>,
    contended_until: Option<Instant>,
    /// By how many rows each class has exceeded its quanta.
    deficits: BTreeMap<WriteClass, i64>,
    /// What the quantum has grown by, from [`MIN_QUANTUM`].
    quantum_growth: i64,
    /// The shortest recent commit. It rises slowly, to follow a store that has become slower.
    shortest_commit: Option<Duration>,
}

impl WriteQueue {
    /// Removes at least one write and at most `max_rows`. The queue must not be empty.
    pub fn take_batch(&mut self, max_rows: usize) -> Vec<QueuedWrite> {
        let now = Instant::now();
        let first_class = get_class(&self.writes[0]);
        if self.previous_class.replace(first_class).is_some_and(|class| class != first_class)
            || self.writes.iter().any(|write| get_class(write) != first_class)
        {
            self.contended_until = Some(now + CONTENTION_WINDOW);
        }
        let is_contended = self.contended_until.is_some_and(|until| now < until);
        let mut credits = is_contended.then(|| self.grant_quanta());
        let (mut row_count, mut byte_count) = (0, 0);
        let is_taken = |queued: &mut QueuedWrite| {
            if row_count == max_rows || byte_count >= BUDGETS.batch_bytes {
                return false;
            }
            let size = queued.0.size();
            if let Some(credit) =
                credits.as_mut().and_then(|credits| credits.get_mut(&get_class(queued)))
            {
                if *credit <= 0 {
                    return false;
                }
                *credit -= 1 + (size / BYTES_PER_ROW) as i64;
            }
            (row_count, byte_count) = (row_count + 1, byte_count + size);
            true
        };
        let batch = self.writes.extract_if(.., is_taken).collect();
        let credits = credits.into_iter().flatten().filter(|(_, credit)| *credit < 0);
        self.deficits = credits.map(|(class, credit)| (class, -credit)).collect();
        batch
    }

    /// Adapts the quantum to a commit that took `duration`.
    pub fn record_commit(&mut self, duration: Duration) {
        let shortest = self
            .shortest_commit
            .map_or(duration, |previous| duration.min(previous + previous / 4096));
        self.shortest_commit = Some(shortest);
        self.quantum_growth = match duration > MAX_SLOWDOWN * shortest {
            true => self.quantum_growth / 2,
            false => (self.quantum_growth + 4).min(MAX_QUANTUM - MIN_QUANTUM),
        };
    }

    /// The credit of each class for one batch, in rows. At least one waiting class gets some.
    fn grant_quanta(&self) -> BTreeMap<WriteClass, i64> {
        let mut row_counts = BTreeMap::<WriteClass, i64>::new();
        self.writes.iter().for_each(|write| *row_counts.entry(get_class(write)).or_default() += 1);
        let shortest = row_counts.iter().min_by_key(|(_, row_count)| **row_count);
        let shortest =
            shortest.filter(|_| row_counts.len() > 1).map(|(class, count)| (*class, *count));
        // Callers that all have long queues lose nothing by sharing larger batches.
        let quantum =
            (MIN_QUANTUM + self.quantum_growth).max(shortest.map_or(0, |(_, count)| count / 2));
        let get_deficit = |class: &WriteClass| self.deficits.get(class).copied().unwrap_or(0);
        let min_deficit = row_counts.keys().map(get_deficit).min().unwrap_or(0);
        let grant = quantum * (1 + min_deficit / quantum);
        let classes = row_counts.keys().chain(self.deficits.keys());
        let mut credits = BTreeMap::from_iter(
            classes.map(|class| (*class, (grant - get_deficit(class)).min(quantum))),
        );
        if let Some((class, row_count)) = shortest.filter(|(class, _)| get_deficit(class) == 0) {
            credits.insert(class, row_count.max(quantum));
        }
        credits
    }
}

/// The scheduling class of a queued write.
fn get_class((write, _): &QueuedWrite) -> WriteClass {
    (write.caller, write.size() >= LARGE_WRITE_BYTES)
}
