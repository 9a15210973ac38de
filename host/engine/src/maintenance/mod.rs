//! Periodic tasks that clean up the store and participants' databases.

mod databases;
mod lock_scan;
mod marker_pruning;
mod retention;
mod xa_recovery;

pub use self::databases::DatabaseMaintenance;
pub(crate) use self::{
    lock_scan::scan_locks, marker_pruning::MarkerPruner, retention::RetentionTask,
    xa_recovery::XaRecovery,
};
