//! Rotates the data key while the store is in use.
//!
//! The current key is the one that encrypts the installation's secret. Earlier keys stay listed in
//! `old_keys` until a pass over every record finds none that needs them.
//!
//! An archive is never rewritten: another installation, a copy of this store or a backup may name
//! it and lack the new key. It is copied under a new name, and this store's tombstones are updated.

use std::collections::BTreeMap;

use assent_sql::raw::Arg;
use futures_util::future::BoxFuture;
use object_store::{ObjectStoreExt, path::Path};

use crate::{
    Archiver, Keyring, StoreError, archive, audit,
    encryption::HEADER_BYTES,
    error::Result,
    installation::{Installation, KeyState, SECRET_ASSOCIATED_DATA},
    journal::{format_part_associated_data, format_tail_associated_data},
    pool::Pools,
    versions,
};

/// Logged for a record that no key of the store can decrypt.
const NOT_REENCRYPTED: &str = "the record cannot be decrypted, so it is not encrypted again";

/// The operations on the store's data keys, from [`Store::keys`](crate::Store::keys).
#[derive(Clone, Copy)]
pub struct Keys<'a> {
    pub(crate) pools: &'a Pools,
    pub(crate) keyring: &'a Keyring,
    pub(crate) archiver: Archiver<'a>,
}

/// A column of encrypted records, whose rows are identified by a text column and a number column.
struct EncryptedColumn {
    table: &'static str,
    /// The SQL expression for the text part of a row's identity.
    text: &'static str,
    /// The column with the number part.
    number: &'static str,
    /// The column with the ciphertext.
    body: &'static str,
    /// The `ORDER BY` list for paging.
    order: &'static str,
    /// A column that is negative only in a tombstone, whose `body` is not encrypted.
    arrival: &'static str,
    page_size: usize,
    format_associated_data: fn(&str, i64) -> String,
    /// The row's primary key, for the log.
    format_key: fn(&str, i64) -> String,
}

const COLUMN_DEFAULTS: EncryptedColumn = EncryptedColumn {
    table: "",
    text: "id",
    number: "number",
    body: "body",
    order: "id",
    arrival: "number",
    page_size: 256,
    format_associated_data: |_, _| String::new(),
    format_key: |text, _| text.into(),
};

const ENCRYPTED_COLUMNS: [EncryptedColumn; 4] = [
    EncryptedColumn {
        table: "assent_transactions",
        number: "parts",
        body: "tail",
        arrival: "arrival",
        format_associated_data: format_tail_associated_data,
        ..COLUMN_DEFAULTS
    },
    EncryptedColumn {
        table: "assent_parts",
        order: "id, number",
        page_size: 16,
        format_associated_data: format_part_associated_data,
        format_key: |id, number| format!("{id}/{number}"),
        ..COLUMN_DEFAULTS
    },
    EncryptedColumn {
        table: "assent_versions",
        text: "pin",
        number: "used_at",
        body: "settings",
        order: "pin",
        arrival: "used_at",
        format_associated_data: |version_id, _| versions::format_associated_data(version_id),
        ..COLUMN_DEFAULTS
    },
    EncryptedColumn {
        table: "assent_audit",
        text: "''",
        order: "number",
        format_associated_data: |_, number| audit::format_associated_data(number),
        format_key: |_, number| number.to_string(),
        ..COLUMN_DEFAULTS
    },
];

/// What one pass has found out about an archive that a tombstone names.
enum ArchiveStatus {
    /// It has the current key, or no key of this store decrypts it.
    Unchanged,
    /// It was re-encrypted into the archive with this name.
    CopiedTo(String),
    /// It does not exist. Holds the id of a tombstone that names it.
    Missing(String),
}

impl<'a> Keys<'a> {
    /// Reads the ids of the store's current and earlier data keys.
    pub async fn read_state(self) -> Result<KeyState> {
        Ok(Installation::read_row(self.pools).await?.get_key_state())
    }

    /// Switches this node to the store's current key, if it is loaded, and returns the key state.
    pub async fn synchronize_current_key(self) -> Result<KeyState> {
        loop {
            let keys = self.read_state().await?;
            let node_key_id = self.keyring.current_key_id();
            if keys.current == node_key_id || keys.old.contains(&node_key_id) {
                self.keyring.set_current_key(&keys.current);
                return Ok(keys);
            }
            // This node missed a whole rotation, and writes under its key may still be applied.
            let previous_old_keys = keys.old.join(" ");
            let sql = "UPDATE assent_installation SET old_keys = ? WHERE old_keys = ?";
            let extended_old_keys = format!("{previous_old_keys} {node_key_id}");
            self.pools
                .maintenance
                .execute(sql, &[extended_old_keys.trim().into(), (&previous_old_keys).into()])
                .await?;
        }
    }

    /// Makes `id` the store's current key. Returns `false` if this node lacks that key, or a
    /// concurrent change came first.
    pub async fn try_switch_key(self, id: &str) -> Result<bool> {
        let installation = Installation::read_row(self.pools).await?;
        let secret = self
            .keyring
            .decrypt(SECRET_ASSOCIATED_DATA, &mut installation.secret.clone())?
            .to_vec();
        let Some(ciphertext) = self.keyring.encrypt_with_key(id, SECRET_ASSOCIATED_DATA, &secret)
        else {
            return Ok(false);
        };
        let KeyState { current, mut old } = installation.get_key_state();
        old.push(current);
        old.retain(|old_id| old_id != id);
        let sql = "UPDATE assent_installation SET secret = ?, old_keys = ? WHERE secret = ?";
        let old = old.join(" ");
        let args = [(&ciphertext).into(), (&old).into(), (&installation.secret).into()];
        Ok(self.pools.maintenance.execute(sql, &args).await? == 1)
    }

    /// Records that no record needs the earlier keys of `state`. Returns `false`, and changes
    /// nothing, if the store's list of earlier keys no longer equals that of `state`.
    pub async fn try_clear_old_keys(self, state: &KeyState) -> Result<bool> {
        let sql = "UPDATE assent_installation SET old_keys = '' WHERE old_keys = ?";
        Ok(self.pools.maintenance.execute(sql, &[(&state.old.join(" ")).into()]).await? == 1)
    }

    /// Makes one pass over every record and archive, re-encrypting those with an earlier key.
    /// `report_progress` receives the count for each page that had any. Fails if an archive is
    /// missing.
    pub fn reencrypt_records(
        self,
        report_progress: impl FnMut(usize) + Send + 'a,
    ) -> BoxFuture<'a, Result<()>> {
        self.reencrypt_columns(Box::new(report_progress))
    }

    /// The body of [`Self::reencrypt_records`], which is not generic.
    fn reencrypt_columns(
        self,
        mut report_progress: Box<dyn FnMut(usize) + Send + 'a>,
    ) -> BoxFuture<'a, Result<()>> {
        // Boxed, so that the code is generated in this crate and not in each caller.
        Box::pin(async move {
            let mut archives = BTreeMap::new();
            for column in &ENCRYPTED_COLUMNS {
                let mut next_cursor = Some((String::new(), -1));
                while let Some(cursor) = next_cursor {
                    next_cursor = self
                        .reencrypt_page(column, cursor, &mut report_progress, &mut archives)
                        .await?;
                }
            }
            for (name, status) in archives {
                if let ArchiveStatus::Missing(id) = status {
                    return Err(StoreError::Archive(format!(
                        "`retention.archive` lacks {name}, which may need an old key; put it back, \
                     or correct the `tail` of {id} in assent_transactions"
                    )));
                }
            }
            Ok(())
        })
    }

    /// Re-encrypts the page of `column` after `(after_text, after_number)`. Returns the next
    /// cursor, or `None` after the last page. `archives` caches each archive's status by name.
    async fn reencrypt_page(
        self,
        column: &EncryptedColumn,
        (after_text, after_number): (String, i64),
        report_progress: &mut (dyn FnMut(usize) + Send),
        archives: &mut BTreeMap<String, ArchiveStatus>,
    ) -> Result<Option<(String, i64)>> {
        let EncryptedColumn {
            table,
            text,
            number,
            body,
            order,
            arrival,
            page_size,
            format_associated_data,
            format_key,
        } = column;
        // An index can serve only a bound that is outside the `OR`.
        let (bound_column, lower_bound) = match order == number {
            true => (number, after_number.into()),
            false => (text, (&after_text).into()),
        };
        let sql = format!(
            "SELECT {text}, {number}, {body}, {arrival} FROM {table}
             WHERE {bound_column} >= ? AND ({text} > ? OR {number} > ?) ORDER BY {order} LIMIT {page_size}"
        );
        let args = [lower_bound, (&after_text).into(), after_number.into()];
        let rows: Vec<(String, i64, Vec<u8>, i64)> =
            self.pools.readers.scan_rows(&sql, &args).await?;
        let mut updates = Vec::new();
        for (key, number, old, arrival) in &rows {
            if *arrival < 0
                && let Some(name) = archive::parse_archive_name(old)
            {
                if !archives.contains_key(name) {
                    archives.insert(name.into(), self.reencrypt_archive(name, key).await?);
                }
                if let ArchiveStatus::CopiedTo(copy_name) = &archives[name] {
                    updates.push((copy_name.clone().into_bytes(), key, *number, old));
                }
                continue;
            }
            if !self.keyring.needs_reencryption(old) {
                continue;
            }
            let associated_data = format_associated_data(key, *number);
            match self.keyring.decrypt(&associated_data, &mut old.clone()) {
                Ok(plaintext) => updates.push((
                    self.keyring.encrypt(&associated_data, plaintext),
                    key,
                    *number,
                    old,
                )),
                Err(_) => {
                    self.pools.damage_log.log_row(table, &format_key(key, *number), NOT_REENCRYPTED)
                }
            }
        }
        if !updates.is_empty() {
            let sql = format!(
                "UPDATE {table} SET {body} = ? WHERE {text} = ? AND {number} = ? AND {body} = ?"
            );
            let mut connection = self.pools.maintenance.get().await?;
            connection.begin().await?;
            for (new, key, number, old) in &updates {
                connection
                    .execute(&sql, &[new.into(), Arg::Text(key), (*number).into(), (*old).into()])
                    .await?;
            }
            connection.commit().await?;
            report_progress(updates.len());
        }
        Ok(rows.last().filter(|_| rows.len() == *page_size).map(|row| (row.0.clone(), row.1)))
    }

    /// If the archive `name` has an earlier key, writes a durable copy under the current one. `id`
    /// is a tombstone that names the archive, and is reported if the archive is missing.
    async fn reencrypt_archive(self, name: &str, id: &str) -> Result<ArchiveStatus> {
        let object_store = self.archiver.get_object_store()?;
        match object_store.get_range(&Path::from(name), 0..HEADER_BYTES as u64).await {
            Err(object_store::Error::NotFound { .. }) => {
                return Ok(ArchiveStatus::Missing(id.into()));
            }
            Ok(header) if !self.keyring.needs_reencryption(&header) => {
                return Ok(ArchiveStatus::Unchanged);
            }
            header => header?,
        };
        let associated_data = archive::format_associated_data(name);
        let mut ciphertext = self.archiver.download_archive(name).await?;
        let plaintext = match self.keyring.decrypt(&associated_data, &mut ciphertext) {
            Ok(plaintext) => plaintext,
            Err(_) => {
                self.pools.damage_log.log_row("archive", name, NOT_REENCRYPTED);
                return Ok(ArchiveStatus::Unchanged);
            }
        };
        // The name determines the content and the key, so writing it twice harms no reader.
        let key_id = self.keyring.current_key_id();
        let copy_name = format!("{}.{key_id}.archive", name.split('.').next().unwrap_or(name));
        let copy = self.keyring.encrypt_with_key(
            &key_id,
            &archive::format_associated_data(&copy_name),
            plaintext,
        );
        let copy = copy.expect("no key is dropped while the node runs");
        object_store.put(&Path::from(&*copy_name), copy.into()).await?;
        Ok(ArchiveStatus::CopiedTo(copy_name))
    }
}
