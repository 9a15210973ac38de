//! Who is responsible for a transaction, and how the `owner` column encodes that.
//!
//! | `owner` | [`Owner`] |
//! |---|---|
//! | `NULL` | `Final` |
//! | positive | `Node` |
//! | 0 | `Unowned` |
//! | -1 | `Quarantined` |
//! | below -1 | `Queue` |
//!
//! In a queue, transactions wait unloaded until a participant or memory is free. Each queue is one
//! range of the index on `(owner, due_at)`. Its id says nothing reliable about why its rows wait: a
//! node that does not know a queue loads its rows, and they either continue or are queued again.

use std::{hash::Hash, time::Duration};

use assent_common::{fair_pool::compute_hash, lease::NodeId};
use assent_protocol::Timestamp;
use assent_sql::raw::Arg;

/// How long a node that intends to act on a transaction has before it becomes due for other nodes.
pub const TAKEOVER_DELAY: Duration = Duration::from_millis(500);
const UNOWNED_VALUE: i64 = 0;
const QUARANTINED_VALUE: i64 = -1;
const MAX_QUEUE_VALUE: i64 = QUARANTINED_VALUE - 1;

/// Who is responsible for a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Owner {
    /// Any node may claim the transaction.
    #[default]
    Unowned,
    /// This node has calls in flight for the transaction.
    Node(NodeId),
    /// The transaction waits in this queue for a participant or for memory. Any node may claim it.
    Queue(QueueId),
    /// The transaction is open, but no node drives it until it is released.
    Quarantined,
    /// The transaction has a final state, and its row accepts no more writes.
    Final,
}

/// Who drives a transaction, and when.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ownership {
    pub owner: Owner,
    /// When the owning node, or any node if there is none, must next process the transaction.
    pub due_at: Option<Timestamp>,
}

/// Identifies a queue. The upper half is derived from a hash of a participant's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(i64);

impl Owner {
    /// Whether neither a node nor the quarantine holds the transaction.
    pub fn is_claimable(self) -> bool {
        !matches!(self, Self::Node(_) | Self::Quarantined)
    }

    /// The queue in which the transaction waits, if any.
    pub fn queue(self) -> Option<QueueId> {
        match self {
            Self::Queue(queue) => Some(queue),
            _ => None,
        }
    }

    /// Replaces `Queue` with `Unowned`, and returns any other owner unchanged.
    pub fn without_queue(self) -> Self {
        match self {
            Self::Queue(_) => Self::Unowned,
            other => other,
        }
    }

    /// Decodes `value`, from the `owner` column.
    pub(crate) fn decode(value: Option<i64>) -> Self {
        match value {
            None => Self::Final,
            Some(UNOWNED_VALUE) => Self::Unowned,
            Some(QUARANTINED_VALUE) => Self::Quarantined,
            Some(node @ 1..) => Self::Node(NodeId(node)),
            Some(queue @ ..=MAX_QUEUE_VALUE) => Self::Queue(QueueId(queue)),
        }
    }

    /// The value of the `owner` column.
    fn encode(self) -> Option<i64> {
        match self {
            Self::Final => None,
            Self::Unowned => Some(UNOWNED_VALUE),
            Self::Quarantined => Some(QUARANTINED_VALUE),
            Self::Node(NodeId(value)) | Self::Queue(QueueId(value)) => Some(value),
        }
    }
}

impl From<Owner> for Arg<'_> {
    fn from(owner: Owner) -> Self {
        Self::Int(owner.encode())
    }
}

impl QueueId {
    /// The queue for `key`, which is counted as waiting for `participant`.
    pub fn new(participant: &str, key: impl Hash) -> Self {
        let bits = (Self::hash_name(participant) << 32) | (compute_hash(key) >> 32);
        Self(MAX_QUEUE_VALUE - bits as i64)
    }

    /// Whether this queue was created for `participant`, judged by the hash of that name.
    pub fn is_for_participant(self, participant: &str) -> bool {
        (MAX_QUEUE_VALUE - self.0) as u64 >> 32 == Self::hash_name(participant)
    }

    /// A 30-bit hash of `participant` that is the same in every build.
    fn hash_name(participant: &str) -> u64 {
        let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, participant.as_bytes());
        u64::from_be_bytes(*digest.as_ref().first_chunk().expect("a SHA-256 digest has 32 bytes"))
            >> 34
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owner_round_trips_through_its_stored_value() {
        for (owner, value) in [
            (Owner::Final, None),
            (Owner::Node(NodeId(1)), Some(1)),
            (Owner::Unowned, Some(0)),
            (Owner::Quarantined, Some(-1)),
            (Owner::Queue(QueueId(-2)), Some(-2)),
        ] {
            assert_eq!((owner.encode(), Owner::decode(value)), (value, owner));
        }
        let queue = Owner::Queue(QueueId::new("participant", 7));
        assert_eq!(Owner::decode(queue.encode()), queue);
    }
}
