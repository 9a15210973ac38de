//! The parts of a run that exist outside the nodes, and so survive their crashes.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    database::Server, event_log::EventLog, fault_schedule::FaultSchedule, participants::Ledgers,
};

/// What every simulated process shares.
pub struct Environment {
    pub schedule: FaultSchedule,
    pub log: EventLog,
    /// The database server that holds the store.
    pub server: Arc<Server>,
    pub ledgers: Mutex<Ledgers>,
}

impl Environment {
    /// Creates an empty environment with a random fault schedule for `node_count` nodes.
    pub fn new(node_count: usize) -> Self {
        Self {
            schedule: FaultSchedule::choose_random(node_count),
            log: EventLog::start(),
            server: Server::new(),
            ledgers: Mutex::default(),
        }
    }
}
