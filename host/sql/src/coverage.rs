//! Tracks the time from which the absence of a marker proves that a step did not run.
//!
//! It proves nothing if the `[databases]` entry pointed at another database when the step was
//! attempted, or if the marker has been pruned. Two rows with an empty transaction id record both
//! times, in milliseconds of the store's clock: `since`, for each entry, and `pruned`.

use assent_protocol::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Connection, Error, MarkerCodec, Value,
    marker::{self, InsertOutcome, KEY_CONDITION},
};

const SINCE: &str = "since";
const PRUNED: &str = "pruned";
/// The `created_at` of both rows, which keeps them out of any deletion by age.
const NEVER_EXPIRES: &str = "'9999-01-01 00:00:00'";

/// Writes and reads the `since` row of one `[databases]` entry.
pub(crate) struct Coverage {
    /// The entry's name in the config.
    entry: String,
    /// The time since which the entry has pointed at this database, while its `since` row may be
    /// missing. `None` once that row is known to exist.
    unregistered_since: Mutex<Option<Instant>>,
}

impl Coverage {
    /// Starts tracking `entry`, which is unregistered as of now.
    pub fn new(entry: &str) -> Self {
        Self { entry: entry.into(), unregistered_since: Some(Instant::now()).into() }
    }

    /// Forces another registration: the table may have been dropped, or the database replaced.
    pub fn invalidate_registration(&self) {
        self.unregistered_since.lock().get_or_insert_with(Instant::now);
    }

    /// Whether the marker table and this entry's `since` row are known to exist.
    pub fn is_registered(&self) -> bool {
        self.unregistered_since.lock().is_none()
    }

    /// Creates the marker table and this entry's `since` row, unless they exist.
    /// `clock` is the same instant on the store's clock and on this process's.
    pub async fn register(
        &self,
        connection: &mut Connection,
        codec: &MarkerCodec,
        clock: (Timestamp, Instant),
    ) -> Result<(), Error> {
        let Some(opened_at) = *self.unregistered_since.lock() else { return Ok(()) };
        let since = clock.0 - clock.1.duration_since(opened_at);
        marker::create_table(connection).await?;
        let key = build_key(codec, &self.entry, SINCE);
        if read_time(connection, &key).await?.is_none() {
            let since =
                if predates_registration(connection, codec).await? { Timestamp(0) } else { since };
            marker::insert_row(connection, &key, format_time(since), Some(NEVER_EXPIRES)).await?;
        }
        *self.unregistered_since.lock() = None;
        Ok(())
    }

    /// The time from which this database has all of this entry's markers.
    /// `None` if the entry has never used it.
    pub async fn read_start(
        &self,
        connection: &mut Connection,
        codec: &MarkerCodec,
    ) -> Result<Option<Timestamp>, Error> {
        let since = match read_time(connection, &build_key(codec, &self.entry, SINCE)).await? {
            Some(since) => since,
            None if predates_registration(connection, codec).await? => Timestamp(0),
            None => return Ok(None),
        };
        Ok(read_time(connection, &build_key(codec, "", PRUNED)).await?.max(Some(since)))
    }
}

/// Records that markers of transactions which were created before `cutoff` may be missing.
pub(crate) async fn record_pruning(
    connection: &mut Connection,
    codec: &MarkerCodec,
    cutoff: Timestamp,
) -> Result<(), Error> {
    let key = build_key(codec, "", PRUNED);
    let cutoff = format_time(cutoff);
    let outcome = marker::insert_row(connection, &key, cutoff.clone(), Some(NEVER_EXPIRES)).await?;
    if outcome == InsertOutcome::Duplicate {
        let update =
            format!("UPDATE assent_markers SET output = ? WHERE output < ? AND {KEY_CONDITION}");
        connection.run(&update, &[&[cutoff.clone(), cutoff][..], &key].concat()).await?;
    }
    Ok(())
}

/// Whether the installation wrote markers here under release 0.1.0, which has no `since` rows.
async fn predates_registration(
    connection: &mut Connection,
    codec: &MarkerCodec,
) -> Result<bool, Error> {
    let select = "SELECT 1 FROM assent_markers WHERE installation = ?";
    let installation = Value::from(&*codec.installation);
    let has_marker = format!("{select} AND transaction_id > '' LIMIT 1");
    let is_registered = format!("{select} AND transaction_id = '' AND work = ? AND output > ?");
    let values = [installation, SINCE.into(), format_time(Timestamp(0))];
    Ok(connection.run(&has_marker, &values[..1]).await?.count > 0
        && connection.run(&is_registered, &values).await?.count == 0)
}

/// Builds the primary key of the `since` or `pruned` row (`work`) of the config entry `entry`.
fn build_key(codec: &MarkerCodec, entry: &str, work: &str) -> [Value; 4] {
    [&codec.installation, "", entry, work].map(Value::from)
}

/// Formats `time` with zero padding, so that the text sorts as the number does.
fn format_time(time: Timestamp) -> Value {
    format!("{:016}", time.0).into()
}

/// Reads the timestamp in the row with `key`. `None` if there is no such row.
async fn read_time(
    connection: &mut Connection,
    key: &[Value; 4],
) -> Result<Option<Timestamp>, Error> {
    let output = marker::read_row(connection, key).await?;
    Ok(output.and_then(|output| output.as_integer()).map(Timestamp))
}
