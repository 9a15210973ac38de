//! Reports the rows of `assent_locks` that belong to no transaction, and so are never released.
//!
//! They are not deleted: the transaction whose id was damaged may still rely on its lock.

use std::{sync::Arc, time::Duration};

use assent_store::Store;
use tokio::time::{Instant, sleep};

const TABLE: &str = "assent_locks";
const SCAN_INTERVAL: Duration = Duration::from_secs(60);
/// The minimum interval while a row is reported, so that the report clears soon after a repair.
const RESCAN_INTERVAL: Duration = Duration::from_secs(1);
/// A scan reads every lock, so the interval is at least this many times its duration.
const MIN_IDLE_RATIO: u32 = 200;

/// Periodically reports orphaned lock rows in the damage log of `store`. Never returns.
pub(crate) async fn scan_locks(store: Arc<Store>) {
    let damage_log = store.get_damage_log();
    loop {
        let started_at = Instant::now();
        if let Ok(ids) = store.locks().list_orphaned().await {
            damage_log.retain_reports(TABLE, |key| ids.iter().any(|id| id == key));
            for id in &ids {
                damage_log.report_row(
                    TABLE,
                    id,
                    "no transaction has this id, so its lock is never released",
                );
            }
        }
        let interval = match damage_log.has_reports(TABLE) {
            true => SCAN_INTERVAL.min(MIN_IDLE_RATIO * started_at.elapsed()).max(RESCAN_INTERVAL),
            false => SCAN_INTERVAL.max(MIN_IDLE_RATIO * started_at.elapsed()),
        };
        sleep(interval).await;
    }
}
