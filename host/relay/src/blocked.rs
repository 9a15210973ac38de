//! Finds job rows that will not run or finish without an operator, and reports them in `/health`.

use std::{collections::BTreeMap, time::Duration};

use assent_sql::Error;
use tokio::time::Instant;

use crate::{
    identity::{ClaimFactory, ClaimOwner},
    report::NEW_JOB_MARKER,
    table::{Layout, StartedRow, Table, get_current_time},
};

/// A pending row is reported once scans this far apart have both failed to start it.
const MIN_BLOCKED_DURATION: Duration = Duration::from_secs(3);
/// The `update_time` age at which another installation's row is presumed to be abandoned.
const ABANDONED_AFTER_MINUTES: i64 = 10;

/// Why a pending row was not started.
#[derive(Clone, Copy)]
pub(crate) enum BlockReason {
    /// An earlier row with its ordering key has the status `invalid`.
    BehindInvalidRow,
    /// Another database session holds a lock on the row.
    Locked,
    /// Another installation claimed the row, and may have run it.
    OtherInstallation,
    /// The store could not be asked about the row's earlier transaction.
    StoreReadFailed,
    /// The `UPDATE` that claims or parks the row did not change it.
    UpdateIgnored,
}

struct BlockedRow {
    reason: BlockReason,
    first_seen: Instant,
    last_seen: Instant,
    is_seen_in_this_scan: bool,
}

/// The problems of one job table that need an operator.
#[derive(Default)]
pub(crate) struct BlockedRows {
    /// The pending rows that recent scans could not start, by id.
    pending: BTreeMap<i64, BlockedRow>,
    table_problems: Vec<String>,
    started_row_problems: Vec<String>,
}

impl BlockedRows {
    /// Records that the pending row `id` could not be started in this scan, because of `reason`.
    pub fn record_row(&mut self, id: i64, reason: BlockReason) {
        let now = Instant::now();
        let first_seen = self.pending.get(&id).map_or(now, |row| row.first_seen);
        let row = BlockedRow { reason, first_seen, last_seen: now, is_seen_in_this_scan: true };
        self.pending.insert(id, row);
    }

    /// Stops tracking row `id`, which has started.
    pub fn remove_row(&mut self, id: i64) {
        self.pending.remove(&id);
    }

    /// Removes the rows that the previous scan did not record.
    pub fn begin_scan(&mut self) {
        self.pending.retain(|_, row| std::mem::take(&mut row.is_seen_in_this_scan));
    }

    /// Records the warnings of `layout`, and the rows of `table` that the search cannot find
    /// because their id or status is invalid.
    pub async fn check_table(
        &mut self,
        table: &mut Table<'_>,
        layout: &Layout,
    ) -> Result<(), Error> {
        let mut problems = layout.warnings.clone();
        if table.has_unreadable_id().await? {
            problems.push(
                "a pending row's id is NULL or not a signed 64-bit integer; give it a valid id, \
                 and define `id` as `assent jobs schema` does"
                    .into(),
            );
        }
        if let Some(id) = table.find_unknown_status().await? {
            problems.push(format!(
                "row {id} has a NULL or unknown status; set it to 'pending' or 'skipped'"
            ));
        }
        self.table_problems = problems;
        Ok(())
    }

    /// Records the started `rows` that no node of this installation will finish. Sorts `rows`.
    pub fn check_started_rows(&mut self, rows: &mut [StartedRow], claim_factory: &ClaimFactory) {
        rows.sort_unstable_by_key(|row| row.id);
        rows.iter().for_each(|row| self.remove_row(row.id));
        let get_owner =
            |row: &StartedRow| row.claim.as_ref().map(|claim| claim_factory.get_owner(claim));
        let is_duplicate = |row: &StartedRow| row.is_parked && row.claim.is_none();
        let is_unclaimed = |row: &StartedRow| {
            !is_duplicate(row) && get_owner(row).is_none_or(|owner| owner == ClaimOwner::Nobody)
        };
        let cutoff = get_current_time() - ABANDONED_AFTER_MINUTES * 60_000;
        let is_abandoned = |row: &StartedRow| {
            get_owner(row) == Some(ClaimOwner::OtherInstallation)
                && row.update_time.is_none_or(|time| time < cutoff)
        };
        let find_id = |predicate: &dyn Fn(&StartedRow) -> bool| {
            rows.iter().find(|row| predicate(row)).map(|row| row.id)
        };
        let repeated_id = rows.windows(2).find(|pair| pair[0].id == pair[1].id);
        let problems = [
            find_id(&is_duplicate).map(|id| {
                format!(
                    "row {id} is parked because it may repeat an earlier job; if it was restored \
                     or copied, set its status to 'skipped', and otherwise {}",
                    format_new_job_instruction()
                )
            }),
            find_id(&is_unclaimed).map(|id| {
                format!(
                    "row {id} is started, but its transaction_id is not a claim of that row; set \
                     its status to 'pending' to run it, or to 'skipped'"
                )
            }),
            find_id(&is_abandoned).map(|id| {
                format!(
                    "row {id} was claimed by another installation and has not changed for \
                     {ABANDONED_AFTER_MINUTES} minutes; finish it there, or set its status to 'skipped'"
                )
            }),
            repeated_id.map(|pair| {
                format!("several rows have the id {}; give each a unique id", pair[0].id)
            }),
        ];
        self.started_row_problems = problems.into_iter().flatten().collect();
    }

    /// Describes each problem. Names only the first row of each kind, so that the text, which is
    /// logged on every change, seldom changes.
    pub fn list_problems(&self) -> impl Iterator<Item = String> {
        let is_blocked = |row: &BlockedRow| row.last_seen - row.first_seen >= MIN_BLOCKED_DURATION;
        let pending = self.pending.iter().find(|(_, row)| is_blocked(row)).map(|(id, row)| {
            let explanation = match row.reason {
                BlockReason::BehindInvalidRow => "an earlier row of its ordering key is invalid; \
                    correct that row and set its status to 'pending', or set it to 'skipped'"
                    .into(),
                BlockReason::Locked => {
                    "another session holds a lock on it; end that session's transaction".into()
                }
                BlockReason::OtherInstallation => format!(
                    "another installation claimed it and may have run it; to run it here, {}",
                    format_new_job_instruction()
                ),
                BlockReason::StoreReadFailed => {
                    "its earlier transaction cannot be read; check the store and the archive".into()
                }
                BlockReason::UpdateIgnored => "the relay's UPDATE does not change it; check the \
                    table's triggers, rules and row-level security policies"
                    .into(),
            };
            format!("row {id} stays pending because {explanation}")
        });
        self.table_problems.iter().chain(&self.started_row_problems).cloned().chain(pending)
    }
}

/// Returns the instruction with which an operator forces a row to run as a new job.
fn format_new_job_instruction() -> String {
    format!("set its status to 'pending' and its error_message to '{NEW_JOB_MARKER}'")
}
