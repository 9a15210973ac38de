//! The transactional outbox: events are committed with the state change that they report.
//!
//! A row is deleted once it is acknowledged, so a reader always starts at the
//! oldest, and one that commits late is not missed.
//!
//! A row's `position` is 16 hex digits of its time, 8 random ones, and 8 of its body's CRC-32.
//! Earlier releases write no checksum. A damaged row moves to the sink `damaged:NAME`.

use std::collections::BTreeMap;

use assent_common::clock::Clock;
use assent_protocol::{Timestamp, TransactionEvent};
use assent_sql::raw::Arg;

use crate::{
    error::Result,
    pool::{MAX_IN_LIST_LENGTH, PooledConnection, Pools, chunk_in_lists},
};

const COLUMNS: [&str; 5] = ["sink", "position", "events", "why", "body"];
/// A row takes no more events once its body reaches this size.
const MAX_ROW_BYTES: usize = 64 << 10;
const DEAD_LETTER_PREFIX: &str = "dead:";
const DAMAGED_PREFIX: &str = "damaged:";
const POSITION_LENGTH: usize = 32;
/// The prefix of the sink names of live watches. No sink name in a config has a colon.
pub const WATCH_SINK_PREFIX: &str = "watch:";

/// The operations on `assent_outbox`, from [`Store::outbox`](crate::Store::outbox).
#[derive(Clone, Copy)]
pub struct Outbox<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) clock: &'a Clock,
}

/// The events of one write, and the sinks that are to get them.
#[derive(Debug, Default)]
pub struct EventBatch {
    pub sinks: Vec<String>,
    /// The number of events in `lines`.
    pub count: i64,
    /// One JSON object per line.
    pub lines: Vec<u8>,
}

/// An intact row of `assent_outbox`.
pub struct OutboxRow {
    position: String,
    /// One JSON event per line.
    pub lines: String,
    /// The `why` column: why a dead letter was rejected. Empty in other rows.
    pub reason: String,
}

/// The oldest undelivered rows of one sink.
#[derive(Default)]
pub struct OutboxPage {
    pub rows: Vec<OutboxRow>,
    /// Whether the page was full, so that more rows may follow.
    pub has_more: bool,
}

/// The events that have not been delivered to one sink.
#[derive(Debug, Default)]
pub struct SinkBacklog {
    pub pending_count: i64,
    pub oldest_pending_at: Option<Timestamp>,
    pub dead_letter_count: i64,
    /// The position of its first damaged row.
    pub first_damaged_position: Option<String>,
}

impl EventBatch {
    /// The bytes that this batch adds to the outbox, over all sinks.
    pub(crate) fn size(&self) -> usize {
        self.sinks.len() * self.lines.len()
    }
}

/// The first 16 digits of a `position` that was created at `micros`.
fn format_position_prefix(micros: i64) -> String {
    format!("{micros:016x}")
}

/// A new unique `position` for a row with `body`.
fn create_position(clock: &Clock, body: &[u8]) -> String {
    let time = format_position_prefix(clock.next_sequence());
    let random = rand::random::<u32>();
    format!("{time}{random:08x}{}", compute_checksum(body))
}

/// The CRC-32 of `body`, as 8 hex digits.
fn compute_checksum(body: &[u8]) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(body);
    format!("{:08x}", crc.sum())
}

/// Returns `body` as text, or `None` if it fails the checksum in `position`. If `position` has no
/// checksum, only damage to an event's structure or id is detected.
fn verify_body(position: &str, body: Vec<u8>) -> Option<String> {
    let is_event = |line| {
        serde_json::from_str::<TransactionEvent>(line)
            .is_ok_and(|event| event.id == format!("{}/{}", event.transaction_id, event.sequence))
    };
    let lines = String::from_utf8(body).ok()?;
    let is_intact = match position.chars().count() {
        POSITION_LENGTH => position.ends_with(&compute_checksum(lines.as_bytes())),
        _ => lines.lines().all(is_event),
    };
    is_intact.then_some(lines)
}

/// Inserts the events of `batches`, merged into as few rows per sink as `MAX_ROW_BYTES` allows.
pub(crate) async fn insert_events(
    connection: &mut PooledConnection,
    batches: impl Iterator<Item = &EventBatch>,
    clock: &Clock,
) -> sqlx::Result<()> {
    // For each sink, its rows: a position, a count and the lines.
    let mut rows_by_sink = BTreeMap::<&str, Vec<(String, i64, Vec<u8>)>>::new();
    for batch in batches.filter(|batch| batch.count > 0) {
        for sink in &batch.sinks {
            let sink_rows = rows_by_sink.entry(sink).or_default();
            match sink_rows.last_mut().filter(|row| row.2.len() < MAX_ROW_BYTES) {
                Some((_, count, lines)) => {
                    *count += batch.count;
                    lines.extend_from_slice(&batch.lines);
                }
                None => sink_rows.push((String::new(), batch.count, batch.lines.clone())),
            }
        }
    }
    for (position, _, lines) in rows_by_sink.values_mut().flatten() {
        *position = create_position(clock, lines);
    }
    let rows = rows_by_sink.iter().flat_map(|(sink, sink_rows)| {
        sink_rows.iter().flat_map(|(position, count, lines)| {
            [Arg::Text(sink), position.into(), (*count).into(), "".into(), lines.into()]
        })
    });
    connection.insert_if_absent("assent_outbox", &COLUMNS, &rows.collect::<Vec<_>>()).await
}

impl Outbox<'_> {
    /// Returns the oldest page of rows for `sink`. Damaged rows are moved out of its queue.
    pub async fn read_pending_rows(self, sink: &str) -> Result<OutboxPage> {
        let (intact_rows, damaged_positions) = self.read_verified_rows(sink).await?;
        let damaged_sink = format!("{DAMAGED_PREFIX}{sink}");
        // A watch ends with its connection, so nothing is kept for it.
        let (statement_prefix, args) = match sink.starts_with(WATCH_SINK_PREFIX) {
            true => ("DELETE FROM assent_outbox", vec![sink.into()]),
            false => {
                ("UPDATE assent_outbox SET sink = ?", vec![(&damaged_sink).into(), sink.into()])
            }
        };
        for (placeholders, positions) in
            chunk_in_lists(damaged_positions.iter().map(String::as_str))
        {
            let sql = format!("{statement_prefix} WHERE sink = ? AND position IN ({placeholders})");
            self.pools.maintenance.execute(&sql, &[&args[..], &positions].concat()).await?;
        }
        let has_more = intact_rows.len() + damaged_positions.len() == MAX_IN_LIST_LENGTH;
        Ok(OutboxPage { rows: intact_rows, has_more })
    }

    /// Reads the oldest page of `sink`. Returns its intact rows, and the damaged rows' positions.
    async fn read_verified_rows(self, sink: &str) -> Result<(Vec<OutboxRow>, Vec<String>)> {
        let sql = format!(
            "SELECT position, why, body FROM assent_outbox WHERE sink = ? ORDER BY position LIMIT {MAX_IN_LIST_LENGTH}"
        );
        let rows: Vec<(String, _, _)> = self.pools.readers.scan_rows(&sql, &[sink.into()]).await?;
        let (mut intact_rows, mut damaged_positions) = (Vec::new(), Vec::new());
        for (position, reason, body) in rows {
            match verify_body(&position, body) {
                Some(lines) => intact_rows.push(OutboxRow { position, reason, lines }),
                None => {
                    let key = format!("{sink}/{position}");
                    self.pools.damage_log.log_row(
                        "assent_outbox",
                        &key,
                        "the row is damaged, so its events are not sent",
                    );
                    damaged_positions.push(position);
                }
            }
        }
        Ok((intact_rows, damaged_positions))
    }

    /// Deletes `outbox_rows` of `sink`, and stores each `(event, reason)` of `rejected` as a dead
    /// letter.
    pub async fn acknowledge_rows(
        self,
        sink: &str,
        outbox_rows: &[OutboxRow],
        rejected: &[(&str, String)],
    ) -> Result<()> {
        // The dead letters are stored first, so that a failure in between loses no event.
        if !rejected.is_empty() {
            self.insert_dead_letters(sink, rejected).await?;
        }
        for (placeholders, positions) in
            chunk_in_lists(outbox_rows.iter().map(|outbox_row| &*outbox_row.position))
        {
            let sql = format!(
                "DELETE FROM assent_outbox WHERE sink = ? AND position IN ({placeholders})"
            );
            self.pools
                .maintenance
                .execute(&sql, &[&[sink.into()], &positions[..]].concat())
                .await?;
        }
        Ok(())
    }

    /// Stores each `(event, reason)` of `rejected` as a dead letter of `sink`.
    async fn insert_dead_letters(self, sink: &str, rejected: &[(&str, String)]) -> Result<()> {
        let dead_letter_sink = format!("{DEAD_LETTER_PREFIX}{sink}");
        let mut connection = self.pools.maintenance.get().await?;
        let positions = Vec::from_iter(
            rejected.iter().map(|(event, _)| create_position(self.clock, event.as_bytes())),
        );
        let args = positions.iter().zip(rejected).flat_map(|(position, (event, reason))| {
            [
                (&dead_letter_sink).into(),
                position.into(),
                1.into(),
                Arg::Text(reason),
                Arg::Bytes(event.as_bytes()),
            ]
        });
        Ok(connection.insert_if_absent("assent_outbox", &COLUMNS, &Vec::from_iter(args)).await?)
    }

    /// The oldest page of the dead letters of `sink`.
    pub async fn list_dead_letters(self, sink: &str) -> Result<Vec<OutboxRow>> {
        Ok(self.read_verified_rows(&format!("{DEAD_LETTER_PREFIX}{sink}")).await?.0)
    }

    /// Queues the dead letters of `sink` for delivery again, and returns their count.
    pub async fn replay_dead_letters(self, sink: &str) -> Result<u64> {
        let statement_prefix = "UPDATE assent_outbox SET sink = ?, why = ''";
        self.apply_to_sink_rows(
            &format!("{DEAD_LETTER_PREFIX}{sink}"),
            statement_prefix,
            &[sink.into()],
        )
        .await
    }

    /// Deletes the dead letters and damaged rows of `sink` and, if `includes_pending`, its
    /// undelivered events too. Returns the number of events deleted.
    pub async fn discard_events(self, sink: &str, includes_pending: bool) -> Result<u64> {
        let mut event_count = 0;
        for sink in [format!("{DEAD_LETTER_PREFIX}{sink}"), format!("{DAMAGED_PREFIX}{sink}")]
            .into_iter()
            .chain(includes_pending.then(|| sink.into()))
        {
            event_count += self.apply_to_sink_rows(&sink, "DELETE FROM assent_outbox", &[]).await?;
        }
        Ok(event_count)
    }

    /// Runs `statement_prefix`, an `UPDATE` or `DELETE` with `args` and no `WHERE`, on the rows of
    /// `sink`, a page at a time. Skips rows written meanwhile. Returns the affected event count.
    async fn apply_to_sink_rows(
        self,
        sink: &str,
        statement_prefix: &str,
        args: &[Arg<'_>],
    ) -> Result<u64> {
        // Not the current time, which a damaged position may be far ahead of.
        let last_position_sql = "SELECT MAX(position) FROM assent_outbox WHERE sink = ?";
        let last = self
            .pools
            .maintenance
            .query_rows::<(Option<String>,)>(last_position_sql, &[sink.into()])
            .await?
            .pop();
        let Some((Some(last_position),)) = last else { return Ok(0) };
        let mut event_count = 0;
        let page_sql = format!(
            "SELECT position, events FROM assent_outbox WHERE sink = ? AND position <= ?
             ORDER BY position LIMIT {MAX_IN_LIST_LENGTH}"
        );
        loop {
            let mut connection = self.pools.maintenance.get().await?;
            let rows: Vec<(String, i64)> =
                connection.query_rows(&page_sql, &[sink.into(), (&last_position).into()]).await?;
            let Some((placeholders, positions)) =
                chunk_in_lists(rows.iter().map(|row| &*row.0)).pop()
            else {
                return Ok(event_count);
            };
            let sql = format!("{statement_prefix} WHERE sink = ? AND position IN ({placeholders})");
            connection.execute(&sql, &[args, &[sink.into()], &positions].concat()).await?;
            event_count += rows.iter().map(|row| row.1.unsigned_abs()).sum::<u64>();
        }
    }

    /// The backlog of each sink that has rows, including the sinks of live watches.
    pub async fn list_sink_backlogs(self) -> Result<BTreeMap<String, SinkBacklog>> {
        let sql = format!(
            "SELECT sink, CAST(SUM(events) AS {}), MIN(position) FROM assent_outbox GROUP BY sink",
            self.pools.integer_type()
        );
        let mut backlogs_by_sink = BTreeMap::<String, SinkBacklog>::new();
        for (sink, event_count, first_position) in
            self.pools.readers.scan_rows::<(String, i64, String)>(&sql, &[]).await?
        {
            let name =
                sink.trim_start_matches(DEAD_LETTER_PREFIX).trim_start_matches(DAMAGED_PREFIX);
            let backlog = backlogs_by_sink.entry(name.into()).or_default();
            if sink.starts_with(DAMAGED_PREFIX) {
                backlog.first_damaged_position = Some(first_position);
            } else if sink.starts_with(DEAD_LETTER_PREFIX) {
                backlog.dead_letter_count = event_count;
            } else {
                let micros = first_position
                    .get(..16)
                    .and_then(|digits| i64::from_str_radix(digits, 16).ok());
                (backlog.pending_count, backlog.oldest_pending_at) =
                    (event_count, micros.map(|micros| Timestamp(micros / 1000)));
            }
        }
        Ok(backlogs_by_sink)
    }

    /// Deletes the rows for watches that were written before `cutoff`, whose node must be gone.
    pub async fn delete_expired_watch_rows(self, cutoff: Timestamp) -> Result<()> {
        let sql = "DELETE FROM assent_outbox WHERE sink > ? AND sink < ? AND position < ?";
        let prefix_end = WATCH_SINK_PREFIX.replace(':', ";");
        let cutoff = format_position_prefix(1000 * cutoff.0);
        self.pools
            .maintenance
            .execute(sql, &[WATCH_SINK_PREFIX.into(), (&prefix_end).into(), (&cutoff).into()])
            .await?;
        Ok(())
    }
}
