//! Reports damaged rows, by table and key, in the log and in the node's health.

use std::collections::{BTreeMap, HashMap};

use assent_common::health_indicator::Problem;
use assent_sql::raw::format_key;
use parking_lot::Mutex;
use tokio::time::{Duration, Instant};

/// A row that is read repeatedly is logged once per this interval.
const LOG_INTERVAL: Duration = Duration::from_mins(10);
const MAX_LOGGED_ROWS: usize = 4096;
/// Bounds the reported rows, since each is a metric label and is stored in the node's `NodeInfo`.
pub const MAX_REPORTED_ROWS: usize = 16;

/// A rate-limited log of damaged rows. Each `consequence` is a constant, so no payload is logged.
#[derive(Default)]
pub struct DamageLog {
    logged_at: Mutex<HashMap<(RowKey, &'static str), Instant>>,
    /// The rows that need an operator, each with its consequence.
    reported: Mutex<BTreeMap<RowKey, &'static str>>,
}

/// A table and a key.
type RowKey = (&'static str, String);

impl DamageLog {
    /// Logs that the row `key` of `table` is damaged, with its `consequence`, but lists no problem.
    /// For a row that needs no operator, or for which another problem is reported.
    pub fn log_row(&self, table: &'static str, key: &str, consequence: &'static str) {
        let mut logged_at = self.logged_at.lock();
        let now = Instant::now();
        if logged_at.len() >= MAX_LOGGED_ROWS {
            logged_at.clear();
        }
        let entry = ((table, key.to_owned()), consequence);
        if logged_at.get(&entry).is_none_or(|time| now - *time >= LOG_INTERVAL) {
            logged_at.insert(entry, now);
            tracing::error!(code = "RECORD_DAMAGED", table, key = format_key(key), "{consequence}");
        }
    }

    /// Logs the row, and returns the problem that names it.
    pub fn create_problem(
        &self,
        table: &'static str,
        key: &str,
        consequence: &'static str,
    ) -> Problem {
        self.log_row(table, key, consequence);
        Problem::new("RECORD_DAMAGED", &format!("{table} {}", format_key(key)), consequence)
    }

    /// Logs the row, and lists it as a problem until [`Self::retain_reports`] removes it.
    pub fn report_row(&self, table: &'static str, key: &str, consequence: &'static str) {
        self.log_row(table, key, consequence);
        self.reported.lock().insert((table, key.into()), consequence);
    }

    /// Keeps the reports of `table` only for the keys for which `is_damaged` is true.
    pub fn retain_reports(&self, table: &str, is_damaged: impl Fn(&str) -> bool) {
        self.reported.lock().retain(|row, _| row.0 != table || is_damaged(&row.1));
    }

    /// Whether any row of `table` is currently reported.
    pub fn has_reports(&self, table: &str) -> bool {
        self.reported.lock().keys().any(|row| row.0 == table)
    }

    /// The health problems for up to [`MAX_REPORTED_ROWS`] reported rows.
    pub fn list_problems(&self) -> Vec<Problem> {
        let reported = self.reported.lock();
        let rows = reported.iter().take(MAX_REPORTED_ROWS);
        rows.map(|((table, key), consequence)| self.create_problem(table, key, consequence))
            .collect()
    }
}

/// The message for a damaged `table` that must have one row, without which no node can run.
pub(crate) fn describe_damaged_singleton(table: &str) -> String {
    format!("RECORD_DAMAGED: the row of {table} is damaged or missing; restore it from a backup")
}

/// The error for a missing row of the single-row `table`.
pub(crate) fn create_missing_singleton_error(table: &str) -> sqlx::Error {
    sqlx::Error::Decode(describe_damaged_singleton(table).into())
}
