//! The search for due rows: a cursor that moves through a job table, one time slice per round.

use std::time::Duration;

use assent_sql::Error;
use tokio::time::Instant;

use crate::{
    blocked::{BlockReason, BlockedRows},
    table::{PAGE_SIZE, PendingRow, Readiness, Table},
};

/// How many ids a kick searches behind the cursor, for rows that committed out of order.
const KICK_LOOKBACK: i64 = 1000;
/// The maximum search time in one round. A scan reads every row that waits for its ordering key.
/// Each expired slice delays the next scan by ten slices, so that a backlog does not slow its own
/// draining.
const TIME_SLICE: Duration = Duration::from_millis(50);
const MAX_SCAN_DELAY: Duration = Duration::from_secs(30);

/// The position and pending request of the search in one job table.
#[derive(Default)]
pub(crate) struct Search {
    /// The id of the last row examined.
    cursor: i64,
    progress: Progress,
    request: RestartRequest,
    /// Accumulated by the slices that expired since the last scan.
    scan_delay: Duration,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Progress {
    #[default]
    AtEnd,
    /// There may be due rows past the cursor.
    Incomplete,
    /// Incomplete because the time slice expired. A restart now might never get further.
    SliceExpired,
}

/// A pending request to restart the search. Each variant includes those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum RestartRequest {
    None,
    /// Served once the cursor has reached the end, which frequent kicks would otherwise prevent.
    Kick,
    /// Served after the first slice that does not expire.
    #[default]
    Scan,
}

impl Search {
    /// Requests a search for new rows, starting [`KICK_LOOKBACK`] ids behind the cursor.
    pub fn request_kick(&mut self) {
        self.request = self.request.max(RestartRequest::Kick);
    }

    /// Requests a search of the whole table, and resets the scan delay.
    pub fn request_scan(&mut self) {
        (self.request, self.scan_delay) = (RestartRequest::Scan, Duration::ZERO);
    }

    /// Whether the cursor is at the end of the table and no search is requested.
    pub fn is_idle(&self) -> bool {
        self.progress == Progress::AtEnd && self.request == RestartRequest::None
    }

    /// The minimum time from the last scan to the next.
    pub fn get_scan_delay(&self) -> Duration {
        self.scan_delay.min(MAX_SCAN_DELAY)
    }

    /// Returns up to `capacity` due rows, advancing the cursor until `table` or the time slice
    /// ends. A pending restart request first rewinds the cursor, and an expired slice adds to
    /// `scan_delay`. Rows that wait behind an invalid row are recorded in `blocked_rows`.
    pub async fn find_due_rows(
        &mut self,
        table: &mut Table<'_>,
        capacity: usize,
        blocked_rows: &mut BlockedRows,
    ) -> Result<Vec<PendingRow>, Error> {
        let restart = match (self.request, self.progress) {
            (RestartRequest::Scan, Progress::AtEnd | Progress::Incomplete) => {
                blocked_rows.begin_scan();
                Some(i64::MIN)
            }
            (RestartRequest::Kick, Progress::AtEnd) => {
                Some(self.cursor.saturating_sub(KICK_LOOKBACK))
            }
            _ => None,
        };
        if let Some(cursor) = restart {
            (self.cursor, self.progress, self.request) =
                (cursor, Progress::Incomplete, RestartRequest::None);
        }
        let start = Instant::now();
        let mut due_rows = Vec::new();
        while self.progress != Progress::AtEnd && due_rows.len() < capacity {
            if start.elapsed() > TIME_SLICE {
                self.progress = Progress::SliceExpired;
                self.scan_delay += 10 * start.elapsed();
                break;
            }
            let page = table.list_pending_after(self.cursor).await?;
            self.progress =
                if page.len() == PAGE_SIZE { Progress::Incomplete } else { Progress::AtEnd };
            for row in page {
                if due_rows.len() == capacity {
                    self.progress = Progress::Incomplete;
                    break;
                }
                self.cursor = row.id;
                match row.readiness {
                    Readiness::Due => due_rows.push(row),
                    Readiness::BehindInvalidRow => {
                        blocked_rows.record_row(row.id, BlockReason::BehindInvalidRow);
                    }
                    Readiness::Queued => {}
                }
            }
        }
        Ok(due_rows)
    }
}
