//! The updates of a job table's rows. Each goes by primary key, and repeats its precondition.

use assent_sql::{Error, Value};

use super::{
    Table, get_current_time,
    parameters::{bind_list, pad_list},
    rows::Precondition,
};
use crate::{
    identity::Claim,
    report::{JobStatus, NEW_JOB_MARKER, Report},
};

/// The width of `error_message` as `format_schema` creates it.
const MAX_MESSAGE_LENGTH: usize = 255;

impl Table<'_> {
    /// Marks the rows of `claims` as running. Returns how many still met `precondition`.
    pub async fn write_claims(
        &mut self,
        claims: &[&Claim],
        precondition: Precondition,
        update_time: i64,
    ) -> Result<usize, Error> {
        let rows = claims
            .iter()
            .map(|claim| (claim.row_id, claim.transaction_id.as_str().into()))
            .collect();
        let assignments = "status = 'running', error_message = NULL, transaction_id";
        self.update_pending(assignments, rows, precondition, update_time).await
    }

    /// Parks the rows of `earlier_jobs`, each with a message that names that job's transaction.
    pub async fn park_duplicates(
        &mut self,
        earlier_jobs: &[&Claim],
        precondition: Precondition,
    ) -> Result<(), Error> {
        let format_row = |claim: &&Claim| {
            (claim.row_id, self.format_message(&Report::for_duplicate(&claim.transaction_id)))
        };
        let rows = earlier_jobs.iter().map(format_row).collect();
        let assignments = "status = 'parked', transaction_id = NULL, error_message";
        self.update_pending(assignments, rows, precondition, get_current_time()).await.map(drop)
    }

    /// Applies `assignments` to the pending `rows` that meet `precondition`, and returns how many
    /// changed. `assignments` ends with the column that gets each row's value from `rows`.
    async fn update_pending(
        &mut self,
        assignments: &str,
        rows: Vec<(i64, Value)>,
        precondition: Precondition,
        update_time: i64,
    ) -> Result<usize, Error> {
        let (placeholders, ids) = bind_list(rows.iter().map(|(id, _)| *id));
        let precondition = match precondition {
            Precondition::MarkedAsNew => format!("error_message = '{NEW_JOB_MARKER}'"),
            Precondition::NoTransactionId => "transaction_id IS NULL".into(),
            Precondition::HasTransactionId => "transaction_id IS NOT NULL".into(),
        };
        let sql = format!(
            "UPDATE {} SET update_time = ?, {assignments} = CASE id {} END
             WHERE id IN ({placeholders}) AND status = 'pending' AND {precondition}",
            self.format_name_with_id_hint(),
            "WHEN ? THEN ? ".repeat(ids.len()),
        );
        let cases = pad_list(rows).into_iter().flat_map(|(id, value)| [id.into(), value]);
        let values: Vec<_> = [update_time.into()].into_iter().chain(cases).chain(ids).collect();
        Ok(self.connection.run(&sql, &values).await?.count as usize)
    }

    /// Resets the row of `claim`, whose transaction has not begun, to `pending`. The row keeps its
    /// transaction id, in case another node begins that transaction.
    pub async fn release_claim(&mut self, claim: &Claim) -> Result<(), Error> {
        let sql = format!(
            "UPDATE {} SET status = 'pending' WHERE id = ? AND transaction_id = ? AND status = 'running'",
            self.format_name_with_id_hint()
        );
        let values = [claim.row_id.into(), claim.transaction_id.as_str().into()];
        self.connection.run(&sql, &values).await.map(drop)
    }

    /// Writes `report` to the rows of `claims`. Skips a row that has since been given to another
    /// transaction, as after a truncate.
    pub async fn write_report(&mut self, report: &Report, claims: &[&Claim]) -> Result<(), Error> {
        let (placeholders, row_ids) = bind_list(claims.iter().map(|claim| claim.row_id));
        let (_, transaction_ids) =
            bind_list(claims.iter().map(|claim| claim.transaction_id.as_str()));
        let sql = format!(
            "UPDATE {} SET status = ?, error_message = ?, retry_times = ?, update_time = ?{}
             WHERE id IN ({placeholders}) AND transaction_id IN ({placeholders})
               AND status IN ('running', 'parked')",
            self.format_name_with_id_hint(),
            if report.status == JobStatus::Duplicate { ", transaction_id = NULL" } else { "" },
        );
        let assigned = [
            report.status.as_str().into(),
            self.format_message(report),
            i64::from(report.retry_count).into(),
            get_current_time().into(),
        ];
        let values = [&assigned[..], &row_ids, &transaction_ids].concat();
        self.connection.run(&sql, &values).await.map(drop)
    }

    /// Returns the error of `report`, truncated to the width of `error_message`. A longer value
    /// would fail the statement for all rows.
    fn format_message(&self, report: &Report) -> Value {
        let width = self.layout.get_width("error_message").unwrap_or(MAX_MESSAGE_LENGTH);
        report.error.as_ref().map(|error| error.chars().take(width).collect::<String>()).into()
    }
}
