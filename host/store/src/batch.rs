//! Commits the writes of many transactions with one flush. A write is applied only if its version
//! directly follows the stored one.

use std::collections::HashSet;

use assent_common::clock::Clock;
use assent_sql::{Dialect, raw::Arg};
use sqlx::Result;

use crate::{
    Owner, Write,
    journal::MAX_PART_BYTES,
    locks::{self, LockStatus},
    outbox,
    pool::{PooledConnection, chunk_in_lists},
};

const MAX_ROWS_PER_STATEMENT: usize = 128;
/// On SQLite, the row count of a large upsert is padded to a multiple of this.
const ROW_COUNT_MULTIPLE: usize = 8;
const COLUMNS: [&str; 14] = [
    "id",
    "arrival",
    "caller",
    "created_at",
    "write_id",
    "version",
    "state",
    "parked",
    "updated_at",
    "owner",
    "due_at",
    "pins",
    "parts",
    "tail",
];
/// The index in `COLUMNS` of the first column that an update changes.
const FIRST_MUTABLE_COLUMN: usize = 4;

/// The result of [`commit_batch`].
pub(crate) struct BatchResult {
    /// A write of the batch is durable if and only if its `write_id` is here.
    pub durable_write_ids: HashSet<i64>,
    /// The status of each lock waiter that the batch affected.
    pub lock_statuses: Vec<LockStatus>,
}

/// Atomically commits the `writes` that do not conflict, with their parts, events and lock changes.
pub(crate) async fn commit_batch(
    connection: &mut PooledConnection,
    writes: &[&Write],
    clock: &Clock,
) -> Result<BatchResult> {
    // Nodes that lock rows in one order seldom deadlock, and no statement may change a row twice.
    let mut rows = writes.to_vec();
    rows.sort_by_key(|write| write.summary.id.as_str());
    rows.dedup_by_key(|write| &write.summary.id);

    let changes_locks = rows.iter().any(|write| write.lock_action.is_some());
    let may_be_deleted =
        |write: &&Write| write.deletable_at.is_some_and(|time| time <= clock.now());
    let possibly_deleted_ids: HashSet<_> = rows
        .iter()
        .copied()
        .filter(may_be_deleted)
        .map(|write| write.summary.id.as_str())
        .collect();
    let is_one_statement = rows.len() <= MAX_ROWS_PER_STATEMENT
        && possibly_deleted_ids.is_empty()
        && !changes_locks
        && rows.iter().all(|write| write.new_parts.is_empty() && write.events.size() == 0);
    if !is_one_statement {
        connection.begin().await?;
    }
    if changes_locks {
        connection.lock_and_advance_sequence(writes.len() as i64).await?;
    }
    // A deleted row causes no conflict, so a late write would recreate its transaction.
    let mut deleted_ids = possibly_deleted_ids.clone();
    for (placeholders, ids) in chunk_in_lists(possibly_deleted_ids) {
        let sql = format!("SELECT id FROM assent_transactions WHERE id IN ({placeholders})");
        connection
            .query_rows::<(String,)>(&sql, &ids)
            .await?
            .iter()
            .for_each(|(id,)| _ = deleted_ids.remove(&**id));
    }
    rows.retain(|write| !deleted_ids.contains(write.summary.id.as_str()));
    let mut result = BatchResult { durable_write_ids: HashSet::new(), lock_statuses: Vec::new() };
    for rows in rows.chunks(MAX_ROWS_PER_STATEMENT) {
        result.durable_write_ids.extend(upsert_transactions(connection, rows).await?);
    }
    if !is_one_statement {
        let mut durable_writes = writes.to_vec();
        durable_writes.retain(|write| result.durable_write_ids.contains(&write.write_id));
        insert_parts(connection, &durable_writes).await?;
        outbox::insert_events(connection, durable_writes.iter().map(|write| &write.events), clock)
            .await?;
        if changes_locks {
            result.lock_statuses =
                locks::update_lock_queues(connection, &durable_writes, clock.now()).await?;
        }
        connection.commit().await?;
    }
    Ok(result)
}

/// Upserts the rows of `writes` in one statement. The returned write ids include those of all
/// applied writes, and that of no conflicting write.
async fn upsert_transactions(
    connection: &mut PooledConnection,
    writes: &[&Write],
) -> Result<Vec<i64>> {
    let mut args = Vec::with_capacity((writes.len() + ROW_COUNT_MULTIPLE) * COLUMNS.len());
    writes.iter().for_each(|write| args.extend(build_row_args(write)));
    // SQLite caches a large program for each row count, so pad. A repeated row changes nothing.
    if connection.dialect() == Dialect::Sqlite && writes.len() > ROW_COUNT_MULTIPLE {
        for _ in writes.len()..writes.len().next_multiple_of(ROW_COUNT_MULTIPLE) {
            args.extend_from_within(..COLUMNS.len());
        }
    }
    let conflict_clause = build_conflict_clause(connection.dialect());
    let changed_count =
        connection.upsert("assent_transactions", &COLUMNS, &args, &conflict_clause).await?;
    // MySQL reports the same count for a conflicting row as for an inserted one.
    if changed_count == writes.len() as u64 && connection.dialect() != Dialect::MySql {
        return Ok(writes.iter().map(|write| write.write_id).collect());
    }
    // An unchanged row is either a conflict, or a write whose earlier acknowledgement was lost.
    let (placeholders, ids) =
        chunk_in_lists(writes.iter().map(|write| write.summary.id.as_str())).remove(0);
    let sql = format!("SELECT write_id FROM assent_transactions WHERE id IN ({placeholders})");
    Ok(connection.query_rows::<(i64,)>(&sql, &ids).await?.into_iter().map(|row| row.0).collect())
}

/// The values of `COLUMNS` for `write`.
fn build_row_args(write: &Write) -> [Arg<'_>; COLUMNS.len()] {
    let Write { summary, ownership, .. } = write;
    let is_open = !summary.state.is_final();
    // The state alone determines whether the row is final.
    let owner = match ownership.owner {
        _ if !is_open => Owner::Final,
        Owner::Final => Owner::Unowned,
        owner => owner,
    };
    [
        summary.id.as_str().into(),
        write.arrival.into(),
        (&summary.caller).into(),
        summary.created_at.0.into(),
        write.write_id.into(),
        write.version.into(),
        summary.state.as_str().into(),
        i64::from(summary.parked).into(),
        summary.updated_at.0.into(),
        owner.into(),
        Arg::Int(ownership.due_at.filter(|_| is_open).map(|time| time.0)),
        (&write.version_ids).into(),
        write.part_count.into(),
        (&write.tail).into(),
    ]
}

/// The upsert clause that updates a row only if it is open and the new version follows its own.
fn build_conflict_clause(dialect: Dialect) -> String {
    let format_assignments = |columns: &[&str], format_value: fn(&str) -> String| {
        columns
            .iter()
            .map(|column| format!("{column} = {}", format_value(column)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    match dialect {
        // Each assignment sees those before it, so the first one decides for all.
        Dialect::MySql => format!(
            "ON DUPLICATE KEY UPDATE write_id =
                IF(version = VALUES(version) - 1 AND owner IS NOT NULL, VALUES(write_id), write_id), {}",
            format_assignments(&COLUMNS[FIRST_MUTABLE_COLUMN + 1..], |column| {
                format!("IF(write_id = VALUES(write_id), VALUES({column}), {column})")
            })
        ),
        _ => format!(
            "ON CONFLICT (id) DO UPDATE SET {} WHERE assent_transactions.owner IS NOT NULL
                AND assent_transactions.version = excluded.version - 1",
            format_assignments(&COLUMNS[FIRST_MUTABLE_COLUMN..], |column| format!("excluded.{column}"))
        ),
    }
}

/// Inserts the new parts of `writes`, in statements of about `MAX_PART_BYTES` each.
async fn insert_parts(connection: &mut PooledConnection, writes: &[&Write]) -> Result<()> {
    let mut statements = vec![Vec::<Arg>::new()];
    let mut byte_count = 0;
    for write in writes {
        let first_number = write.part_count + 1 - write.new_parts.len() as i64;
        for (number, part) in (first_number..).zip(&write.new_parts) {
            byte_count += part.len();
            if byte_count > MAX_PART_BYTES {
                statements.push(Vec::new());
                byte_count = part.len();
            }
            let row_args = [Arg::Text(write.summary.id.as_str()), number.into(), part.into()];
            statements.last_mut().expect("`statements` is never empty").extend(row_args);
        }
    }
    for rows in statements {
        connection.insert_if_absent("assent_parts", &["id", "number", "body"], &rows).await?;
    }
    Ok(())
}
