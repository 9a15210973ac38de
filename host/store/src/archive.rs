//! Moves finished transactions to a directory or S3, and reads them back.
//!
//! An archive is one encrypted record: a CBOR list of ids with their journals. Only after it is
//! durable does each row become a tombstone, with a negative `arrival` and the archive's name in
//! its `tail`.

use assent_protocol::Timestamp;
use assent_sql::raw::Arg;
use futures_util::future::BoxFuture;
use minicbor::bytes::{ByteSlice, ByteVec};
use object_store::{ObjectStore, ObjectStoreExt, path::Path};
use tokio::sync::Semaphore;

use crate::{
    Archive, EncryptedRow, Keyring, Shard, StoreError, UnreadableRecord,
    error::Result,
    journal_reader::JournalReader,
    pool::{MAX_IN_LIST_LENGTH, Pools, chunk_in_lists},
};

/// Bounds an archive, because reading one transaction reads its whole archive.
const MAX_ARCHIVE_ROWS: usize = 2048;
/// An archive takes no more journals once it exceeds this size.
pub(crate) const MAX_ARCHIVE_BYTES: usize = 8 << 20;
/// How many archives may be in memory for callers at once.
pub(crate) const MAX_CONCURRENT_READERS: usize = 8;

/// Transaction ids, each with its journal.
type ArchiveContent = Vec<(String, ByteVec)>;

/// The operations on the archive, from [`Store::archive`](crate::Store::archive).
#[derive(Clone, Copy)]
pub struct Archiver<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) keyring: &'a Keyring,
    pub(crate) archive: Option<&'a Archive>,
    /// One permit for each archive that is in memory for a caller.
    pub(crate) reader_permits: &'a Semaphore,
}

/// Transactions that ended before these times are archived.
#[derive(Clone, Copy)]
pub struct ArchiveCutoffs {
    pub committed: Timestamp,
    /// For transactions that rolled back or timed out.
    pub failed: Timestamp,
}

/// Whether work that proceeds in batches needs another call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SweepProgress {
    /// This batch had rows, and more may be left.
    Unfinished,
    /// No row was left.
    Finished,
}

impl SweepProgress {
    /// The progress after a batch that selected `row_count` rows.
    fn from_row_count(row_count: usize) -> Self {
        if row_count == 0 { Self::Finished } else { Self::Unfinished }
    }
}

impl<'a> Archiver<'a> {
    /// Whether `retention.archive` is configured.
    pub fn is_configured(self) -> bool {
        self.archive.is_some()
    }

    /// Archives one batch of the transactions in `shard` that ended before `cutoffs` and whose
    /// `arrival` is after `cursor`, and advances `cursor`.
    pub fn move_next_batch(
        self,
        cutoffs: ArchiveCutoffs,
        shard: Shard,
        cursor: &'a mut i64,
    ) -> BoxFuture<'a, Result<SweepProgress>> {
        // Boxed, so that the code is generated in this crate and not in each caller.
        Box::pin(async move {
            let sql = format!(
            "{} WHERE arrival > ? AND arrival < ? AND arrival % ? = ? AND updated_at <
               CASE state WHEN 'committed' THEN ? WHEN 'rolled_back' THEN ? WHEN 'timeout' THEN ? END
             ORDER BY arrival LIMIT {MAX_ARCHIVE_ROWS}",
            EncryptedRow::build_select_sql(self.pools)
        );
            let (Timestamp(committed), Timestamp(failed)) = (cutoffs.committed, cutoffs.failed);
            let max_arrival = 1000 * committed.max(failed);
            let args = [*cursor, max_arrival, shard.count, shard.index, committed, failed, failed];
            let rows: Vec<EncryptedRow> =
                self.pools.readers.scan_rows(&sql, &args.map(Arg::from)).await?;

            let journal_reader = JournalReader { pools: self.pools, keyring: self.keyring };
            let mut content = ArchiveContent::new();
            let mut byte_count = 0;
            for row in &rows {
                *cursor = row.arrival;
                match journal_reader.read(row, None).await {
                    Ok((journal, _)) => {
                        byte_count += journal.len();
                        content.push((row.id.to_string(), journal.into()));
                    }
                    // A node with more memory archives it.
                    Err(StoreError::TooLarge { .. }) => {}
                    Err(StoreError::Unreadable(_)) => {
                        let consequence = "the row or one of its rows in assent_parts cannot be decrypted, so it is not archived";
                        self.pools.damage_log.log_row(
                            "assent_transactions",
                            row.id.as_str(),
                            consequence,
                        );
                    }
                    Err(other) => return Err(other),
                }
                if byte_count > MAX_ARCHIVE_BYTES {
                    break;
                }
            }
            if !content.is_empty() {
                let day = Timestamp(*cursor / 1000).to_string()[..10].replace('-', "/");
                let name = format!("{day}/{}.archive", uuid::Uuid::now_v7());
                let plaintext = minicbor::to_vec(&content).expect("writing to memory cannot fail");
                self.upload_archive(&name, &plaintext).await?;
                self.write_tombstones(&name, &content, *cursor).await?;
            }
            Ok(SweepProgress::from_row_count(rows.len()))
        })
    }

    /// Turns the rows of `content` into tombstones for the archive `name`, and deletes their parts.
    ///
    /// Rows after `last_arrival` are skipped: another node may have archived the same rows first,
    /// and an id may since have expired and been reused.
    async fn write_tombstones(
        self,
        name: &str,
        content: &ArchiveContent,
        last_arrival: i64,
    ) -> Result<()> {
        for (placeholders, ids) in chunk_in_lists(content.iter().map(|(id, _)| id.as_str())) {
            let mut connection = self.pools.maintenance.get().await?;
            connection.begin().await?;
            let update_sql = format!(
                "UPDATE assent_transactions SET arrival = -ABS(arrival), parts = 0, tail = ?
                 WHERE ABS(arrival) <= ? AND id IN ({placeholders})"
            );
            let args = [&[Arg::Bytes(name.as_bytes()), last_arrival.into()], &ids[..]].concat();
            connection.execute(&update_sql, &args).await?;
            let delete_parts_sql = format!(
                "DELETE FROM assent_parts WHERE id IN ({placeholders}) AND EXISTS (SELECT 1
                 FROM assent_transactions its WHERE its.id = assent_parts.id AND ABS(its.arrival) <> its.arrival)"
            );
            connection.execute(&delete_parts_sql, &ids).await?;
            connection.commit().await?;
        }
        Ok(())
    }

    /// Deletes one page of the tombstones in `shard` of transactions created before `cutoff`.
    pub async fn delete_expired_tombstones(
        self,
        cutoff: Timestamp,
        shard: Shard,
    ) -> Result<SweepProgress> {
        let select_sql = format!(
            "SELECT id FROM assent_transactions WHERE arrival < 0 AND arrival > ? AND -arrival % ? = ?
             ORDER BY arrival DESC LIMIT {MAX_IN_LIST_LENGTH}"
        );
        let args = [-1000 * cutoff.0, shard.count, shard.index].map(Arg::from);
        let expired: Vec<(String,)> = self.pools.readers.scan_rows(&select_sql, &args).await?;
        for (placeholders, ids) in chunk_in_lists(expired.iter().map(|row| row.0.as_str())) {
            // Another node may have deleted a tombstone, and its id may have been reused.
            let delete_sql = format!(
                "DELETE FROM assent_transactions WHERE id IN ({placeholders}) AND ABS(arrival) <> arrival"
            );
            self.pools.maintenance.execute(&delete_sql, &ids).await?;
        }
        Ok(SweepProgress::from_row_count(expired.len()))
    }

    /// The journal of the transaction whose tombstone is `row`.
    pub(crate) async fn read_journal(self, row: &EncryptedRow) -> Result<Vec<u8>> {
        let Some(name) = parse_archive_name(&row.tail) else {
            let consequence =
                "the row's `arrival` marks a tombstone, but its `tail` names no archive";
            self.pools.damage_log.log_row("assent_transactions", row.id.as_str(), consequence);
            return Err(UnreadableRecord::Damaged.into());
        };
        let _permit = self.reader_permits.acquire().await;
        let mut ciphertext = self.download_archive(name).await?;
        let plaintext = self.keyring.decrypt(&format_associated_data(name), &mut ciphertext)?;
        let content: Vec<(&str, &ByteSlice)> =
            minicbor::decode(plaintext).map_err(|_| UnreadableRecord::Damaged)?;
        let entry = content.into_iter().find(|(id, _)| *id == row.id.as_str());
        Ok(entry.ok_or(UnreadableRecord::Damaged)?.1.to_vec())
    }

    /// Downloads the archive `name`, without decrypting it.
    pub(crate) async fn download_archive(self, name: &str) -> Result<Vec<u8>> {
        Ok(self.get_object_store()?.get(&Path::from(name)).await?.bytes().await?.into())
    }

    /// Encrypts `plaintext` and stores it durably as the archive `name`.
    async fn upload_archive(self, name: &str, plaintext: &[u8]) -> Result<()> {
        let _key_guard = self.keyring.acquire_key_guard();
        let ciphertext = self.keyring.encrypt(&format_associated_data(name), plaintext);
        Ok(self.get_object_store()?.put(&Path::from(name), ciphertext.into()).await.map(drop)?)
    }

    /// The archive's object store. Fails if `retention.archive` is not configured.
    pub(crate) fn get_object_store(self) -> Result<&'a dyn ObjectStore> {
        let create_unset_error =
            || StoreError::Archive("this node's config has no `retention.archive`".into());
        self.archive.map(|archive| &*archive.0).ok_or_else(create_unset_error)
    }
}

/// The name of the archive in a tombstone's `tail`. `None` if `tail` is damaged.
pub(crate) fn parse_archive_name(tail: &[u8]) -> Option<&str> {
    let is_valid = |byte: &u8| byte.is_ascii_alphanumeric() || b"/.-".contains(byte);
    str::from_utf8(tail).ok().filter(|name| name.ends_with(".archive") && tail.iter().all(is_valid))
}

/// The associated data with which the archive `name` is encrypted.
pub(crate) fn format_associated_data(name: &str) -> String {
    format!("archive/{name}")
}
