//! Reads and decrypts the journals that are in the database, as opposed to the archive.

use assent_common::budgets::BUDGETS;

use crate::{
    EncryptedRow, Keyring, StoreError, UnreadableRecord,
    error::Result,
    journal::{format_part_associated_data, format_tail_associated_data},
    pool::Pools,
};

/// Bounds the memory that the database driver buffers while a long journal is read.
const PARTS_PER_QUERY: i64 = 8;

/// Reads the journal of a row that is not a tombstone.
#[derive(Clone, Copy)]
pub(crate) struct JournalReader<'a> {
    pub pools: &'a Pools,
    pub keyring: &'a Keyring,
}

impl JournalReader<'_> {
    /// The stored bytes of the journal of `row`. Fails with `TooLarge` above this node's limit.
    pub async fn measure(self, row: &EncryptedRow) -> Result<usize> {
        let mut size = row.tail.len();
        if row.has_parts() {
            let sql = format!(
                "SELECT CAST(COALESCE(SUM(LENGTH(body)), 0) AS {}) FROM assent_parts WHERE id = ?",
                self.pools.integer_type()
            );
            let sums =
                self.pools.readers.scan_rows::<(i64,)>(&sql, &[row.id.as_str().into()]).await?;
            size += sums.iter().map(|(sum,)| *sum as usize).sum::<usize>();
        }
        let limit = BUDGETS.transaction_bytes;
        if size > limit { Err(StoreError::TooLarge { size, limit }) } else { Ok(size) }
    }

    /// The decrypted journal of `row`, and the length of its tail in bytes. `measured_size` is the
    /// result of [`Self::measure`], if the caller has it. Otherwise a long journal is measured here.
    pub async fn read(
        self,
        row: &EncryptedRow,
        measured_size: Option<usize>,
    ) -> Result<(Vec<u8>, usize)> {
        let capacity = match measured_size {
            _ if row.part_count <= PARTS_PER_QUERY => 0,
            Some(size) => size,
            None => self.measure(row).await?,
        };
        let mut bytes = Vec::with_capacity(capacity);
        let sql = "SELECT body FROM assent_parts WHERE id = ? AND number > ? AND number <= ? ORDER BY number";
        let mut part_count = 0;
        while part_count < row.part_count {
            let last = row.part_count.min(part_count + PARTS_PER_QUERY);
            let args = [row.id.as_str().into(), part_count.into(), last.into()];
            let parts = self.pools.readers.scan_rows::<(Vec<u8>,)>(sql, &args).await?;
            if parts.len() as i64 != last - part_count {
                return Err(UnreadableRecord::Damaged.into());
            }
            bytes.reserve(parts.iter().map(|(part,)| part.len()).sum::<usize>() + row.tail.len());
            for (mut part,) in parts {
                part_count += 1;
                let associated_data = format_part_associated_data(row.id.as_str(), part_count);
                bytes.extend_from_slice(self.keyring.decrypt(&associated_data, &mut part)?);
            }
        }
        let tail_start = bytes.len();
        let associated_data = format_tail_associated_data(row.id.as_str(), part_count);
        bytes.extend_from_slice(self.keyring.decrypt(&associated_data, &mut row.tail.clone())?);
        let tail_length = bytes.len() - tail_start;
        Ok((bytes, tail_length))
    }
}
