//! Participants' versions and their components, so that any node can finish any transaction.

use std::collections::HashMap;

use assent_common::clock::Clock;
use assent_protocol::{Json, Timestamp, VersionId};
use assent_sql::raw::Arg;
use futures_util::future::BoxFuture;

use crate::{
    Keyring, StoreError, UnreadableRecord,
    error::Result,
    installation::Installation,
    journal::MAX_PART_BYTES,
    pool::{PooledConnection, Pools},
};

/// The table of participants' versions.
pub const VERSIONS_TABLE: &str = "assent_versions";
/// The table of the versions' WebAssembly components, by digest.
pub const COMPONENTS_TABLE: &str = "assent_components";
const REPAIRED: &str = "the row was damaged or missing, and is repaired";

/// The operations on versions and components, from [`Store::versions`](crate::Store::versions).
#[derive(Clone, Copy)]
pub struct Versions<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) clock: &'a Clock,
    pub(crate) keyring: &'a Keyring,
}

/// One participant with one component and one set of settings.
#[derive(Clone, Debug)]
pub struct VersionRecord {
    pub version_id: VersionId,
    pub participant: String,
    pub digest: String,
    pub settings: Json,
}

/// A row of `assent_versions`, which may be damaged.
pub struct VersionRow {
    /// Its `pin` column.
    pub key: String,
    pub participant: String,
    pub digest: String,
    /// `None` if the row is damaged.
    pub record: Option<VersionRecord>,
}

/// The result of [`Versions::touch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionPresence {
    Stored,
    /// The version has no row: it was never saved, or was deleted as unused.
    Missing,
}

impl<'a> Versions<'a> {
    /// Stores `record` and its component `wasm`, or repairs them where the stored ones differ.
    pub fn save(self, record: &'a VersionRecord, wasm: &'a [u8]) -> BoxFuture<'a, Result<()>> {
        // Boxed, so that the code is generated in this crate and not in each caller.
        Box::pin(self.insert_or_repair(record, wasm))
    }

    /// The body of [`Self::save`].
    async fn insert_or_repair(self, record: &VersionRecord, wasm: &[u8]) -> Result<()> {
        let key = record.version_id.to_string();
        let digest = Arg::from(&record.digest);
        let has_row = self.touch(record.version_id).await? == VersionPresence::Stored;
        let is_intact = |row: &VersionRow| {
            row.record.as_ref().is_some_and(|stored| {
                (stored.version_id, &stored.participant, &stored.digest, &stored.settings)
                    == (record.version_id, &record.participant, &record.digest, &record.settings)
            })
        };
        let is_row_damaged = has_row
            && match self.read_versions("WHERE pin = ?", &[(&key).into()]).await {
                Err(StoreError::Unreadable(UnreadableRecord::OtherKey)) => false,
                rows => !rows?.iter().any(is_intact),
            };
        let stored = self.read_component(&record.digest).await?;
        let is_component_damaged = stored != wasm && (has_row || !stored.is_empty());
        drop(stored);
        if has_row && !is_row_damaged && !is_component_damaged {
            return Ok(());
        }
        let _key_guard = self.keyring.acquire_key_guard();
        let mut connection = self.pools.maintenance.get().await?;
        connection.begin().await?;
        // Another node may be deleting the same component.
        connection.lock_and_advance_sequence(1).await?;
        if is_component_damaged {
            connection.execute("DELETE FROM assent_components WHERE digest = ?", &[digest]).await?;
        }
        let count_sql = "SELECT COUNT(*) FROM assent_components WHERE digest = ?";
        if connection.query_integer(count_sql, &[digest]).await? == 0 {
            for (number, chunk) in (1..).zip(wasm.chunks(MAX_PART_BYTES)) {
                let row = [digest, Arg::Int(Some(number)), Arg::Bytes(chunk)];
                connection
                    .insert_if_absent(COMPONENTS_TABLE, &["digest", "number", "body"], &row)
                    .await?;
            }
        }
        self.write_version(&mut connection, record, is_row_damaged).await?;
        connection.commit().await?;
        if is_row_damaged {
            self.pools.damage_log.log_row(VERSIONS_TABLE, &key, REPAIRED);
        }
        if is_component_damaged {
            self.pools.damage_log.log_row(COMPONENTS_TABLE, &record.digest, REPAIRED);
        }
        Ok(())
    }

    /// Rewrites the row of `record`, and leaves its component as it is.
    pub async fn repair(self, record: &VersionRecord) -> Result<()> {
        let _key_guard = self.keyring.acquire_key_guard();
        self.write_version(&mut self.pools.maintenance.get().await?, record, true).await?;
        self.pools.damage_log.log_row(VERSIONS_TABLE, &record.version_id.to_string(), REPAIRED);
        Ok(())
    }

    /// Inserts the row for `record`. An existing row is kept unless `overwrites` is set.
    async fn write_version(
        self,
        connection: &mut PooledConnection,
        record: &VersionRecord,
        overwrites: bool,
    ) -> Result<()> {
        let version_id = record.version_id.to_string();
        let settings = self
            .keyring
            .encrypt(&format_associated_data(&version_id), record.settings.as_str().as_bytes());
        let columns = ["participant", "digest", "settings", "used_at", "pin"];
        let (participant, digest) = (Arg::from(&record.participant), Arg::from(&record.digest));
        let row = [
            participant,
            digest,
            (&settings).into(),
            self.clock.now().0.into(),
            (&version_id).into(),
        ];
        let update_sql =
            "UPDATE assent_versions SET participant = ?, digest = ?, settings = ?, used_at = ?
                      WHERE pin = ?";
        if !overwrites || connection.execute(update_sql, &row).await? == 0 {
            connection.insert_if_absent(VERSIONS_TABLE, &columns, &row).await?;
        }
        Ok(())
    }

    /// Sets the `used_at` of `version_id` to now.
    pub async fn touch(self, version_id: VersionId) -> Result<VersionPresence> {
        let sql = "UPDATE assent_versions SET used_at = ? WHERE pin = ?";
        let version_id = version_id.to_string();
        let args = [self.clock.now().0.into(), (&version_id).into()];
        let row_count = self.pools.maintenance.execute(sql, &args).await?;
        Ok(if row_count == 1 { VersionPresence::Stored } else { VersionPresence::Missing })
    }

    /// Lists every stored version, including damaged rows.
    pub async fn list(self) -> Result<Vec<VersionRow>> {
        self.read_versions("", &[]).await
    }

    /// Reads the versions that match `filter`, a `WHERE` clause with `args` or an empty string.
    ///
    /// Fails with [`UnreadableRecord::OtherKey`] on a node that lacks the current data key, since that
    /// node cannot tell a damaged row from an intact one.
    async fn read_versions(self, filter: &str, args: &[Arg<'_>]) -> Result<Vec<VersionRow>> {
        let sql =
            format!("SELECT pin, participant, digest, settings FROM assent_versions {filter}");
        let stored: Vec<(String, String, String, Vec<u8>)> =
            self.pools.readers.query_rows(&sql, args).await?;
        let mut rows = Vec::new();
        for (key, participant, digest, mut ciphertext) in stored {
            let settings = self.keyring.decrypt(&format_associated_data(&key), &mut ciphertext);
            if settings == Err(UnreadableRecord::OtherKey) {
                let current_key = Installation::read_row(self.pools).await?.get_key_state().current;
                if current_key != self.keyring.current_key_id()
                    && !self.keyring.listed_ids().contains(&current_key)
                {
                    return Err(UnreadableRecord::OtherKey.into());
                }
            }
            let settings = settings.ok().and_then(|json| serde_json::from_slice(json).ok());
            let version_id = hex::FromHex::from_hex(&key).ok().map(VersionId);
            let record = version_id.zip(settings).map(|(version_id, settings)| VersionRecord {
                version_id,
                participant: participant.clone(),
                digest: digest.clone(),
                settings,
            });
            rows.push(VersionRow { key, participant, digest, record });
        }
        Ok(rows)
    }

    /// The bytes of the component with `digest`. Empty if it is not stored.
    pub async fn read_component(self, digest: &str) -> Result<Vec<u8>> {
        let sql = "SELECT body FROM assent_components WHERE digest = ? ORDER BY number";
        let chunks = self.pools.readers.scan_rows::<(Vec<u8>,)>(sql, &[digest.into()]).await?;
        Ok(chunks.into_iter().map(|row| row.0).collect::<Vec<_>>().concat())
    }

    /// Counts the open transactions that are pinned to each version. It scans all of them.
    pub async fn count_pinned_transactions(self) -> Result<HashMap<VersionId, i64>> {
        let sql =
            "SELECT pins, COUNT(*) FROM assent_transactions WHERE owner IS NOT NULL GROUP BY pins";
        let mut counts = HashMap::new();
        for (version_ids, count) in self.pools.readers.scan_rows::<(Vec<u8>, i64)>(sql, &[]).await?
        {
            for version_id in version_ids.as_chunks().0 {
                *counts.entry(VersionId(*version_id)).or_default() += count;
            }
        }
        Ok(counts)
    }

    /// Deletes `version` unless it was used after `unused_since`, and its component unless another
    /// version has that.
    pub async fn delete_unused(self, version: &VersionRow, unused_since: Timestamp) -> Result<()> {
        let (version_id, digest) = (Arg::from(&version.key), Arg::from(&version.digest));
        let mut connection = self.pools.maintenance.get().await?;
        connection.begin().await?;
        connection.lock_and_advance_sequence(1).await?;
        let delete_version_sql = "DELETE FROM assent_versions WHERE pin = ? AND used_at <= ?";
        connection.execute(delete_version_sql, &[version_id, unused_since.0.into()]).await?;
        let delete_component_sql = "DELETE FROM assent_components
                        WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM assent_versions WHERE digest = ?)";
        connection.execute(delete_component_sql, &[digest, digest]).await?;
        Ok(connection.commit().await?)
    }
}

/// The associated data with which the settings of `version_id` are encrypted.
pub(crate) fn format_associated_data(version_id: &str) -> String {
    format!("settings/{version_id}")
}
