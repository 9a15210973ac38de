//! One conditional write of a transaction's row, and its outcome.

use std::sync::Arc;

use assent_common::fair_pool::Holder;
use assent_protocol::Timestamp;
use tokio::sync::oneshot;

use crate::{EventBatch, Ownership, Summary};

/// A write, and the channel for its outcome. Dropping the sender reports `Unknown`.
pub(crate) type QueuedWrite = (Arc<Write>, oneshot::Sender<WriteOutcome>);

/// One version of a transaction's row. It can be sent again after a failure.
#[derive(Debug)]
pub struct Write {
    pub(crate) summary: Summary,
    pub(crate) caller: Holder,
    pub(crate) ownership: Ownership,
    pub(crate) arrival: i64,
    pub(crate) version: i64,
    /// A random number, by which a repeated write recognizes that it was already applied.
    pub(crate) write_id: i64,
    pub(crate) epoch: Option<Timestamp>,
    pub(crate) version_ids: Vec<u8>,
    pub(crate) part_count: i64,
    pub(crate) tail: Vec<u8>,
    /// The parts that this write adds, the last of which has the number `part_count`.
    pub(crate) new_parts: Vec<Vec<u8>>,
    pub(crate) lock_action: Option<LockAction>,
    pub(crate) events: EventBatch,
    /// The earliest time at which its row can have been archived and then deleted.
    pub(crate) deletable_at: Option<Timestamp>,
    /// Keeps the data key marked as in use while this write can still be applied.
    pub(crate) _key_guard: Arc<()>,
}

/// How a write changes its transaction's position in the lock queues.
#[derive(Debug)]
pub(crate) enum LockAction {
    /// Enters the queues of the locks with these names.
    Join(Vec<String>),
    /// Stays queued, and asks for its current status.
    Wait,
    /// Releases all of its locks.
    Leave,
}

/// The result of [`Store::write`](crate::Store::write).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriteOutcome {
    /// The write is committed and flushed.
    Durable,
    /// The row does not hold this write. It may have been applied and then overwritten.
    Conflict,
    /// The write may or may not have been applied. Sending it again determines which.
    Unknown,
}

impl Write {
    /// The bytes of its tail, events and new parts.
    pub(crate) fn size(&self) -> usize {
        self.tail.len() + self.events.size() + self.new_parts.iter().map(Vec::len).sum::<usize>()
    }
}
