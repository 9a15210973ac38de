//! The queries on the rows of a job table. None of them waits for a lock.

use std::collections::HashSet;

use assent_protocol::{TransactionId, limits};
use assent_sql::{Dialect, Error, Value};

use super::{
    Table,
    layout::{Index, NONCE_COLUMN},
    parameters::{PAGE_SIZE, bind_list},
    rows::{JobRow, PendingRow, Precondition, Readiness, StartedRow},
};
use crate::{
    identity::{Claim, RowContent},
    report::NEW_JOB_MARKER,
};

/// How many of the newest rows are checked for an unknown status. No index covers that search.
const STATUS_SAMPLE_SIZE: usize = 1000;

impl Table<'_> {
    /// Returns a page of the pending rows whose id is greater than `cursor`.
    pub async fn list_pending_after(&mut self, cursor: i64) -> Result<Vec<PendingRow>, Error> {
        self.list_pending(Index::Status, "j.id > ?", &[cursor.into()]).await
    }

    /// Returns the first pending row of each of the ordering `keys`, if that row is due.
    pub async fn list_due_rows_for_keys(
        &mut self,
        keys: &[String],
    ) -> Result<Vec<PendingRow>, Error> {
        let (_, keys) = bind_list(keys.iter().map(String::as_str));
        let sql = if self.connection.dialect() == Dialect::MySql {
            // A table of keys would have the connection's collation, which may not be the column's.
            let first = format!(
                "SELECT MIN(id) FROM {} {} WHERE ordering_key = ? AND status = 'pending'",
                self.name,
                self.layout.get_index_hint(Index::OrderingKey)
            );
            vec![first; keys.len()].join(" UNION ALL ")
        } else {
            // PostgreSQL takes over 100 ms to plan a union that long.
            let rows = vec!["(?)"; keys.len()].join(",");
            let key = self.layout.cast_to_key_type("k.column1");
            let first = self.select_first_of_key(&key, "pending", "");
            format!("SELECT {first} FROM (VALUES {rows}) k")
        };
        let ids = self.query_ids(&sql, &keys).await?;
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let (placeholders, ids) = bind_list(ids);
        let rows = self.list_pending(Index::Id, &format!("j.id IN ({placeholders})"), &ids).await?;
        Ok(rows.into_iter().filter(|row| row.readiness == Readiness::Due).collect())
    }

    /// Returns a page of the pending rows that meet the SQL `condition`, with `values` bound to it,
    /// using `index`. Includes rows that are not due, so that no statement reads more than a page.
    async fn list_pending(
        &mut self,
        index: Index,
        condition: &str,
        values: &[Value],
    ) -> Result<Vec<PendingRow>, Error> {
        let name = self.name;
        let layout = &self.layout;
        let [pending, running, parked, invalid] = ["pending", "running", "parked", "invalid"]
            .map(|status| self.select_first_of_key("j.ordering_key", status, ""));
        // A limit that PostgreSQL cannot see makes it follow the index. Otherwise it would sort
        // all of a backlog that its statistics do not show yet, for each page.
        let limit = match self.connection.dialect() {
            Dialect::Postgres => format!("(SELECT {PAGE_SIZE})"),
            _ => PAGE_SIZE.to_string(),
        };
        let sql = format!(
            "SELECT j.id, {}, {}, CASE WHEN j.error_message = '{NEW_JOB_MARKER}' THEN 1 END,
               CASE WHEN NOT ({}) THEN 1
                 WHEN j.id = {pending} AND {running} IS NULL AND {parked} IS NULL
                 THEN CASE WHEN j.id <= COALESCE({invalid}, j.id) THEN 1 ELSE 0 END END
             FROM {name} j {} WHERE j.status = 'pending' AND {condition} ORDER BY j.id LIMIT {limit}",
            layout.select_text("transaction_id", None),
            layout.select_text(NONCE_COLUMN, None),
            self.select_has_key(),
            layout.get_index_hint(index),
        );
        let rows = self.connection.run(&sql, values).await?.rows;
        let parse_row = |row: &Vec<Value>| {
            Some(PendingRow {
                id: row[0].as_integer()?,
                previous_claim: self.parse_claim(row),
                nonce: self.parse_nonce(&row[2]),
                precondition: match (&row[3], &row[1]) {
                    (Value::Null, Value::Null) => Precondition::NoTransactionId,
                    (Value::Null, _) => Precondition::HasTransactionId,
                    _ => Precondition::MarkedAsNew,
                },
                readiness: match row[4].as_integer() {
                    None => Readiness::Queued,
                    Some(0) => Readiness::BehindInvalidRow,
                    Some(_) => Readiness::Due,
                },
            })
        };
        Ok(rows.iter().filter_map(parse_row).collect())
    }

    /// Returns the SQL condition that row `j` has an ordering key. It compares as text, because on
    /// MySQL the integer key 0 equals the empty string.
    fn select_has_key(&self) -> String {
        format!(
            "j.ordering_key IS NOT NULL AND {} <> ''",
            self.layout.select_text("ordering_key", None)
        )
    }

    /// Returns a subquery for the lowest id with ordering key `key`, `status` and the extra SQL
    /// `condition`. It is one index probe, however long the key's queue is. With `MIN`, PostgreSQL
    /// would read all of a queue that its statistics do not show yet.
    fn select_first_of_key(&self, key: &str, status: &str, condition: &str) -> String {
        let name = self.name;
        let hint = self.layout.get_index_hint(Index::OrderingKey);
        // With `=`, PostgreSQL may search the index of all pending or started rows for each key.
        let equals = match self.connection.dialect() {
            Dialect::Postgres => format!("BETWEEN '{status}' AND"),
            _ => "=".into(),
        };
        format!(
            "(SELECT e.id FROM {name} e {hint} WHERE e.ordering_key = {key} AND e.status {equals} '{status}' {condition}
              ORDER BY e.ordering_key, e.status, e.id LIMIT 1)"
        )
    }

    /// Returns every `running` or `parked` row, without its content.
    pub async fn list_started_rows(&mut self) -> Result<Vec<StartedRow>, Error> {
        let [transaction_id, status, update_time] = ["transaction_id", "status", "update_time"]
            .map(|column| self.layout.select_text(column, None));
        let sql = format!(
            "SELECT j.id, {transaction_id}, {status}, {update_time} FROM {} j
             WHERE j.status IN ('running', 'parked')",
            self.name
        );
        let rows = self.connection.run(&sql, &[]).await?.rows;
        let parse_row = |row: &Vec<Value>| {
            Some(StartedRow {
                id: row[0].as_integer()?,
                claim: self.parse_claim(row),
                is_parked: self
                    .layout
                    .decode_text("status", &row[2])
                    .is_some_and(|status| status == "parked"),
                update_time: row[3].as_integer(),
            })
        };
        Ok(rows.iter().filter_map(parse_row).collect())
    }

    /// Reads those of the rows `ids` that are `pending`, with their content.
    pub async fn read_pending_rows(&mut self, ids: &[i64]) -> Result<Vec<JobRow>, Error> {
        self.read_rows(ids, "'pending'").await
    }

    /// Reads those of the rows `ids` that are `running` or `parked`, with their content.
    pub async fn read_started_rows(&mut self, ids: &[i64]) -> Result<Vec<JobRow>, Error> {
        self.read_rows(ids, "'running', 'parked'").await
    }

    /// Reads, in id order, those of the rows `ids` whose status is in the SQL list `statuses`.
    async fn read_rows(&mut self, ids: &[i64], statuses: &str) -> Result<Vec<JobRow>, Error> {
        let (placeholders, ids) = bind_list(ids.iter().copied());
        let columns = [
            "transaction_id",
            NONCE_COLUMN,
            "type",
            "data",
            "context",
            "ordering_key",
            "create_time",
            "update_time",
        ];
        // One character over the limit is enough to refuse the payload.
        let selected = columns.map(|column| {
            self.layout
                .select_text(column, (column == "data").then_some(limits::MAX_PAYLOAD_BYTES + 1))
        });
        let sql = format!(
            "SELECT j.id, {}, CASE WHEN {} THEN {} END FROM {} j {}
             WHERE j.id IN ({placeholders}) AND j.status IN ({statuses}) ORDER BY j.id",
            selected.join(", "),
            self.select_has_key(),
            self.select_first_of_key("j.ordering_key", "running", "AND e.id <> j.id"),
            self.name,
            self.layout.get_index_hint(Index::Id),
        );
        let rows = self.connection.run(&sql, &ids).await?.rows;
        let parse_row = |row: Vec<Value>| {
            let [flow, data, context, ordering_key] =
                [3, 4, 5, 6].map(|index| self.layout.decode_text(columns[index - 1], &row[index]));
            Some(JobRow {
                id: row[0].as_integer()?,
                claim: self.parse_claim(&row),
                nonce: self.parse_nonce(&row[2]),
                content: RowContent {
                    flow: flow.unwrap_or_default(),
                    data: data.unwrap_or_default(),
                    context,
                    ordering_key,
                    create_time: row[7].as_integer(),
                },
                update_time: row[8].as_integer(),
                has_running_sibling: row[9] != Value::Null,
            })
        };
        Ok(rows.into_iter().filter_map(parse_row).collect())
    }

    /// Returns those of `ids` that another session has locked, and locks the other rows until the
    /// current database transaction ends. SQLite has no row locks.
    pub async fn find_locked_ids(&mut self, ids: Vec<i64>) -> Result<HashSet<i64>, Error> {
        let name = self.format_name_with_id_hint();
        let mut locked = HashSet::new();
        if self.connection.dialect() == Dialect::Sqlite {
            return Ok(locked);
        }
        for (placeholders, ids) in ids.chunks(PAGE_SIZE).map(|ids| bind_list(ids.iter().copied())) {
            let sql = format!("SELECT id FROM {name} WHERE id IN ({placeholders})");
            locked.extend(self.query_ids(&sql, &ids).await?);
            for id in self.query_ids(&format!("{sql} FOR UPDATE SKIP LOCKED"), &ids).await? {
                locked.remove(&id);
            }
        }
        Ok(locked)
    }

    /// Whether a pending row has an id that the cursor cannot reach: `NULL`, text, or out of range.
    /// Each of those sorts before or after all valid ids.
    pub async fn has_unreadable_id(&mut self) -> Result<bool, Error> {
        for direction in ["ASC", "DESC"] {
            let sql = format!(
                "SELECT id FROM {} {} WHERE status = 'pending' ORDER BY id {direction} LIMIT 1",
                self.name,
                self.layout.get_index_hint(Index::Status),
            );
            let rows = self.connection.run(&sql, &[]).await?.rows;
            if rows.iter().any(|row| row[0].as_integer().is_none_or(|id| id == i64::MIN)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Returns the id of a recent row that never ran and has a status that the relay does not use.
    pub async fn find_unknown_status(&mut self) -> Result<Option<i64>, Error> {
        let sql = format!(
            "SELECT MIN(id) FROM (SELECT id, status, transaction_id FROM {} ORDER BY id DESC LIMIT {STATUS_SAMPLE_SIZE}) j
             WHERE COALESCE(transaction_id, '') = '' AND (status IS NULL
               OR status NOT IN ('pending', 'running', 'parked', 'success', 'failed', 'invalid', 'skipped'))",
            self.name
        );
        Ok(self.query_ids(&sql, &[]).await?.pop())
    }

    /// Runs `sql` with `values`, and returns the integers in the first column.
    async fn query_ids(&mut self, sql: &str, values: &[Value]) -> Result<Vec<i64>, Error> {
        let rows = self.connection.run(sql, values).await?.rows;
        Ok(rows.iter().filter_map(|row| row[0].as_integer()).collect())
    }

    /// Parses `row`, which starts with the columns `id` and `transaction_id`. Returns `None` if
    /// either is `NULL` or malformed.
    fn parse_claim(&self, row: &[Value]) -> Option<Claim> {
        let text = self.layout.decode_text("transaction_id", &row[1])?;
        let transaction_id = TransactionId::try_from(text).ok()?;
        Some(Claim { row_id: row[0].as_integer()?, transaction_id })
    }

    /// Returns the nonce in `value`, or `None` if it is `NULL`, empty or the nil UUID, which an ORM
    /// that maps the column may write in place of the default.
    fn parse_nonce(&self, value: &Value) -> Option<String> {
        let nonce = self.layout.decode_text(NONCE_COLUMN, value)?;
        nonce.contains(|character| !matches!(character, '0' | '-')).then_some(nonce)
    }
}
