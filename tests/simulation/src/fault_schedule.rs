//! Which faults one run has, how often, and until when.

use std::time::Duration;

use tokio::time::Instant;

use crate::rng::{choose_random, random_bool, random_millis, random_number};

/// The fault parameters of one run.
pub struct FaultSchedule {
    pub started_at: Instant,
    pub faults_end_at: Instant,
    /// The probability that a statement, or a call, has a fault before `faults_end_at`.
    pub store_fault_rate: f64,
    pub call_fault_rate: f64,
    /// Whether the database's clock may step. Otherwise, participants may answer slowly. Both at
    /// once would break the assumption that `docs/promises.md` makes of that clock.
    pub has_clock_steps: bool,
    pub server_fault: Option<ServerFault>,
}

/// What happens to the store's server in one world.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerFault {
    /// A failover that loses nothing, after which the cluster must recover without an operator.
    LosslessFailover,
    /// A failover to a lagging standby, while the nodes keep running.
    LossyFailover,
    /// The nodes are killed, and start again with or without their high-water marks.
    Restore { keeps_marks: bool },
    /// The server keeps its identity, so only the mark of the one node shows the loss.
    RestoreInPlace,
}

impl ServerFault {
    /// Chooses the fault for a cluster of `node_count` nodes. `None` in 60% of runs.
    fn choose_random(node_count: usize) -> Option<Self> {
        random_bool(0.4).then(|| match random_number(0..5) {
            0 => Self::LosslessFailover,
            1 if node_count == 1 => Self::RestoreInPlace,
            1 | 2 => Self::LossyFailover,
            _ => Self::Restore { keeps_marks: random_bool(0.5) },
        })
    }
}

impl FaultSchedule {
    /// Chooses random parameters for a run of `node_count` nodes that starts now.
    pub fn choose_random(node_count: usize) -> Self {
        Self {
            started_at: Instant::now(),
            faults_end_at: Instant::now() + random_millis(500..4000),
            store_fault_rate: choose_random(&[0.0, 0.01, 0.05]),
            call_fault_rate: choose_random(&[0.1, 0.3, 0.5]),
            has_clock_steps: random_bool(0.5),
            server_fault: ServerFault::choose_random(node_count),
        }
    }

    /// Whether `faults_end_at` is still in the future.
    pub fn is_injecting_faults(&self) -> bool {
        Instant::now() < self.faults_end_at
    }

    /// Returns `true` with `probability` while faults are being injected, and `false` afterwards.
    pub fn should_inject_fault(&self, probability: f64) -> bool {
        self.is_injecting_faults() && random_bool(probability)
    }

    /// Whether this run's server fault loses acknowledged writes.
    pub fn loses_writes(&self) -> bool {
        self.server_fault.is_some_and(|fault| fault != ServerFault::LosslessFailover)
    }

    /// A random delay that ends within the first 80% of the fault period, counted from its start.
    pub fn choose_delay(&self) -> Duration {
        (self.faults_end_at - self.started_at).mul_f64(random_number(0..80) as f64 / 100.0)
    }
}
