//! The marker table, whose rows commit in the same transaction as a step's statements.
//!
//! A step has at most two rows, `action` and `undo`. The attempt that inserts a row runs that
//! phase; any other waits on the primary key, and then finds a duplicate. An `action` row with no
//! output was inserted by a compensation, to block the action. Rows are claimed only by inserting:
//! on MySQL, locking a missing row takes a gap lock, and two transactions that do so and then
//! insert deadlock. `marker_codec` defines the format of an output, and `coverage` the rows that
//! belong to no step.

use std::sync::Arc;

use assent_protocol::{Transaction, TransactionId};

use crate::{
    Branch, Connection, Dialect, Error, Fault, MarkerCodec, Value,
    marker_codec::{Fingerprint, MarkerState},
};

/// The name of the marker table, which adapters' statements may not mention.
pub const MARKER_TABLE: &str = "assent_markers";
/// The output of a newly claimed row. A phase with this output needs no second statement.
pub(crate) const EMPTY_OUTPUT: &str = "{}";
/// The `WHERE` condition that selects one row by its primary key.
pub(crate) const KEY_CONDITION: &str =
    "installation = ? AND transaction_id = ? AND step = ? AND work = ?";

/// Identifies a step, and the request that it belongs to, in the marker table.
#[derive(Clone)]
pub struct StepId {
    pub(crate) codec: Arc<MarkerCodec>,
    pub(crate) transaction: TransactionId,
    pub(crate) fingerprint: Fingerprint,
    name: String,
    pub(crate) index: usize,
}

impl StepId {
    /// Identifies step `index` of `transaction` in the installation of `codec`. `None` if there is
    /// no such step.
    pub fn new(codec: &Arc<MarkerCodec>, transaction: &Transaction, index: usize) -> Option<Self> {
        Some(Self {
            codec: codec.clone(),
            transaction: transaction.id.clone(),
            fingerprint: codec.get_fingerprint(transaction),
            name: transaction.plan.steps().get(index)?.name.clone(),
            index,
        })
    }

    /// The request's fingerprint and the step's index, which identify the step in memory.
    pub(crate) fn key(&self) -> (Fingerprint, usize) {
        (self.fingerprint, self.index)
    }
}

/// Which of a step's two rows to access.
#[derive(Clone, Copy)]
pub(crate) enum Marker {
    Action,
    Undo,
}

/// The result of inserting a row into the marker table.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InsertOutcome {
    Inserted,
    /// A row with the same key exists, and is unchanged.
    Duplicate,
}

impl Marker {
    /// The primary key of this row of `step`.
    fn key(self, step: &StepId) -> [Value; 4] {
        let work = match self {
            Self::Action => "action",
            Self::Undo => "undo",
        };
        [&step.codec.installation, step.transaction.as_str(), &step.name, work].map(Value::from)
    }

    /// Inserts this row of `step` with an empty output, unless it exists.
    pub async fn claim(
        self,
        connection: &mut Connection,
        step: &StepId,
        branch: Option<&Branch>,
    ) -> Result<InsertOutcome, Error> {
        let stored = step.codec.encode(step.fingerprint, branch, EMPTY_OUTPUT);
        insert_row(connection, &self.key(step), stored.into(), None).await
    }

    /// Inserts this row with no output, which blocks its phase, unless it exists.
    pub async fn block(
        self,
        connection: &mut Connection,
        step: &StepId,
    ) -> Result<InsertOutcome, Error> {
        insert_row(connection, &self.key(step), Value::Null, None).await
    }

    /// Stores `output` in the row that [`Self::claim`] inserted.
    pub async fn record(
        self,
        connection: &mut Connection,
        step: &StepId,
        branch: Option<&Branch>,
        output: &str,
    ) -> Result<(), Error> {
        if output != EMPTY_OUTPUT {
            let update = format!("UPDATE assent_markers SET output = ? WHERE {KEY_CONDITION}");
            let stored = step.codec.encode(step.fingerprint, branch, output);
            connection.run(&update, &[&[stored.into()][..], &self.key(step)].concat()).await?;
        }
        Ok(())
    }

    /// On MySQL, updates the row to make it durable. Without a binary log, InnoDB makes a commit
    /// visible before it is flushed, and a later write flushes both.
    pub async fn flush(self, connection: &mut Connection, step: &StepId) -> Result<(), Error> {
        if connection.dialect() == Dialect::MySql {
            let update = "UPDATE assent_markers SET created_at = created_at + INTERVAL 1 SECOND";
            connection.run(&format!("{update} WHERE {KEY_CONDITION}"), &self.key(step)).await?;
        }
        Ok(())
    }

    /// Reads and decodes this row of `step`.
    pub async fn read(
        self,
        connection: &mut Connection,
        step: &StepId,
    ) -> Result<MarkerState, Error> {
        let Some(output) = read_row(connection, &self.key(step)).await? else {
            return Ok(MarkerState::Absent);
        };
        output
            .as_text()
            .map_or(Ok(MarkerState::Blocked), |stored| step.codec.decode(step.fingerprint, stored))
    }
}

/// Inserts the row with `key` and `output`, unless it exists.
/// `created_at` is an SQL literal that replaces the current time.
pub(crate) async fn insert_row(
    connection: &mut Connection,
    key: &[Value; 4],
    output: Value,
    created_at: Option<&str>,
) -> Result<InsertOutcome, Error> {
    let into = format!(
        "INTO assent_markers (installation, transaction_id, step, work, output, created_at)
         VALUES (?, ?, ?, ?, ?, {})",
        created_at.unwrap_or("CURRENT_TIMESTAMP")
    );
    let insert = match connection.dialect() {
        Dialect::MySql => format!("INSERT IGNORE {into}"),
        _ => format!("INSERT {into} ON CONFLICT DO NOTHING"),
    };
    let row_count = connection.run(&insert, &[&key[..], &[output]].concat()).await?.count;
    Ok(if row_count == 1 { InsertOutcome::Inserted } else { InsertOutcome::Duplicate })
}

/// Returns the `output` of the row with `key`, or `None` if there is no such row.
pub(crate) async fn read_row(
    connection: &mut Connection,
    key: &[Value; 4],
) -> Result<Option<Value>, Error> {
    let select = format!("SELECT output FROM assent_markers WHERE {KEY_CONDITION}");
    Ok(connection.run(&select, key).await?.rows.pop().and_then(|mut row| row.pop()))
}

/// Creates the marker table unless it exists. On failure, the error includes the DDL to run.
pub(crate) async fn create_table(connection: &mut Connection) -> Result<(), Error> {
    // A user who may not create tables is refused even `IF NOT EXISTS`.
    let probe = "SELECT output FROM assent_markers WHERE 1 = 0";
    match connection.run(probe, &[]).await {
        Err(error) if !error.is_transient() => {}
        other => return other.map(drop),
    }
    let ddl = get_table_ddl(connection.dialect());
    // Another call may have won a race to create it.
    if let Err(error) = connection.run_script(ddl).await
        && connection.run(probe, &[]).await.is_err()
    {
        let remedy =
            format!("create this table, and grant SELECT, INSERT, UPDATE and DELETE on it:\n{ddl}");
        return Err(error.with_fault(Fault::Unavailable).with_remedy(&remedy));
    }
    Ok(())
}

/// Returns the marker table's DDL. Ids must compare as bytes, and the index lets old rows be
/// deleted without locking new ones.
fn get_table_ddl(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::MySql => include_str!("markers/mysql.sql"),
        Dialect::Postgres => include_str!("markers/postgres.sql"),
        Dialect::Sqlite => include_str!("markers/sqlite.sql"),
    }
}
