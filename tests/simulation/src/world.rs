//! The state that the callers, the operator, the fault injectors and the audit share.

use std::{fmt::Display, sync::Arc};

use assent_engine::Snapshot;
use assent_protocol::{Decision, Transaction, TransactionId};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    cluster::Cluster, environment::Environment, fault_schedule::FaultSchedule,
    participants::Ledgers, rng::random_number,
};

/// The state of one simulation run.
pub struct World {
    pub environment: Arc<Environment>,
    pub cluster: Arc<Cluster>,
    /// The transactions that callers try to create.
    pub ids: Vec<TransactionId>,
    /// Every state that a caller or the operator was shown.
    pub observed_snapshots: Mutex<Vec<Snapshot>>,
}

impl World {
    /// Creates a world with random parameters, from the thread's seed.
    pub fn new() -> Arc<Self> {
        let create_id = |number| TransactionId::parse(&format!("t{number}"), "id").unwrap();
        let node_count = random_number(1..4);
        let environment = Arc::new(Environment::new(node_count));
        Arc::new(Self {
            cluster: Cluster::new(environment.clone(), node_count),
            environment,
            ids: (0..random_number(1..7)).map(create_id).collect(),
            observed_snapshots: Mutex::default(),
        })
    }

    /// The fault parameters of this run.
    pub fn schedule(&self) -> &FaultSchedule {
        &self.environment.schedule
    }

    /// Locks the participants' ledgers.
    pub fn lock_ledgers(&self) -> MutexGuard<'_, Ledgers> {
        self.environment.ledgers.lock()
    }

    /// Appends `event` to the log, and returns its position.
    pub fn log_event(&self, event: impl Display) -> usize {
        self.environment.log.append(event)
    }

    /// Whether a caller or the operator saw a commit decision for `transaction`.
    pub fn was_shown_committed(&self, transaction: &Transaction) -> bool {
        let observed = self.observed_snapshots.lock();
        let mut snapshots = observed.iter().filter(|snapshot| snapshot.id == transaction.id);
        snapshots.any(|snapshot| snapshot.progress.decision == Some(Decision::Commit))
    }
}
