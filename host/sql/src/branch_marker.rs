//! The marker of a prepared branch, which other connections cannot see until the branch commits.

use crate::{
    Branch, Dialect, Error, StepId, Value,
    marker::Marker,
    marker_codec::{MarkerState, format_prefix},
    pool::Pool,
};

/// Reads the marker of `branch`, which was prepared for `step`. MySQL reads its uncommitted row.
/// PostgreSQL has the copy from [`publish_marker`], unless release 0.1.0 prepared the branch.
pub(crate) async fn read_marker(
    pool: &Pool,
    step: &StepId,
    branch: &Branch,
) -> Result<MarkerState, Error> {
    let connection = &mut pool.acquire_reserved().await?;
    if pool.dialect() == Dialect::MySql {
        let begin = "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED; START TRANSACTION";
        connection.begin_with(begin).await?;
    }
    // By prefix: another request may have given the step at this index another name.
    let select = "SELECT output FROM assent_markers
                      WHERE installation = ? AND transaction_id = ? AND output LIKE ?";
    let pattern = format_prefix(Some(branch)) + "%";
    let values = [&step.codec.installation, step.transaction.as_str(), &pattern];
    let rows = connection.run(select, &values.map(Value::from)).await?.rows;
    let marker_state = match rows.first().and_then(|row| row[0].as_text()) {
        Some(stored) => step.codec.decode(step.fingerprint, stored),
        None => Marker::Action.read(connection, step).await,
    };
    connection.rollback().await;
    marker_state
}

/// On PostgreSQL, commits a copy of the marker that `branch` hides until it commits.
/// The commit is not flushed: `PREPARE TRANSACTION` follows it in the log, and flushes both.
pub(crate) async fn publish_marker(
    pool: &Pool,
    step: &StepId,
    branch: &Branch,
    output: &str,
) -> Result<(), Error> {
    if pool.dialect() != Dialect::Postgres {
        return Ok(());
    }
    let insert = "INSERT INTO assent_markers (installation, transaction_id, step, work, output)
                      SELECT ?, ?, ?, 'branch', ? FROM set_config('synchronous_commit', 'off', true)";
    let StepId { codec, transaction, fingerprint, .. } = step;
    let attempt = branch.format_attempt();
    let encrypted = codec.encrypt(*fingerprint, Some(branch), output);
    let values = [&codec.installation, transaction.as_str(), &attempt, &encrypted].map(Value::from);
    let inserted = pool.acquire_reserved().await?.run(insert, &values).await;
    inserted.map(drop).map_err(|error| Error { in_doubt: false, ..error })
}
