//! A node's lease, and the deadline after which a call may no longer send requests.

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use tokio::time::Instant;

/// Identifies a node for the duration of one lease. It is displayed as twelve hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub i64);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// A node's lease. While it is valid, no other node treats this node's calls as interrupted.
#[derive(Debug)]
pub struct Lease {
    pub node: NodeId,
    expires_at: Mutex<Instant>,
}

impl Lease {
    /// Creates a lease with a random node id. It is expired until [`Self::set_expiry`] extends it.
    pub fn new() -> Arc<Self> {
        let node = NodeId(rand::random_range(1..1 << 48));
        Arc::new(Self { node, expires_at: Instant::now().into() })
    }

    /// Whether the lease has not yet expired.
    pub fn is_valid(&self) -> bool {
        Instant::now() < *self.expires_at.lock()
    }

    /// Extends or shortens the lease so that it ends at `expires_at`.
    pub fn set_expiry(&self, expires_at: Instant) {
        *self.expires_at.lock() = expires_at;
    }
}

/// The limit on when a call may send requests: until `at`, and only while `lease` is valid.
#[derive(Clone, Debug)]
pub struct SendDeadline {
    pub at: Instant,
    /// The lease under which the call was journaled, if any.
    pub lease: Option<Arc<Lease>>,
}

impl SendDeadline {
    /// The error message for a request that is refused because the deadline has passed.
    pub const EXPIRED_MESSAGE: &str = "this attempt's time to send has passed";

    /// Whether `at` has passed or the lease has expired.
    pub fn has_passed(&self) -> bool {
        Instant::now() > self.at || self.lease.as_ref().is_some_and(|lease| !lease.is_valid())
    }
}
