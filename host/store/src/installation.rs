//! What opening a store needs: its file lock, its identity, and the check of its data keys.

use std::fs::File;

use anyhow::{Context, Result, bail, ensure};
use assent_sql::Dialect;
use aws_lc_rs::hmac;

use crate::{
    Address, Keyring,
    damage::{create_missing_singleton_error, describe_damaged_singleton},
    data_dir,
    encryption::parse_key_id,
    pool::Pools,
};

/// The table whose only row is the [`Installation`].
pub(crate) const TABLE: &str = "assent_installation";
/// The associated data with which the installation's secret is encrypted.
pub(crate) const SECRET_ASSOCIATED_DATA: &str = "secret";

/// The only row of `assent_installation`.
#[derive(Clone)]
pub(crate) struct Installation {
    pub id: String,
    /// Encrypted with the current data key, which it thereby identifies.
    pub secret: Vec<u8>,
    /// The `notice` column: why the store may not be served, or empty if it may.
    pub disabled_reason: String,
    /// The space-separated ids of earlier data keys that some record may still need.
    pub old_keys: String,
    /// See [`format_audit_head`].
    pub audit_head: String,
}

/// The ids of the data keys that the store's records are encrypted with.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyState {
    /// The key for new records.
    pub current: String,
    /// Earlier keys that some record may still need.
    pub old: Vec<String>,
}

/// Locks a SQLite store against other processes until the returned file is dropped, and creates
/// the database file if it is missing. Returns `None` if `address` is a server.
pub(crate) fn lock_sqlite_store(address: &Address) -> Result<Option<File>> {
    let Address::Sqlite(path) = address else { return Ok(None) };
    // Not the database file itself: closing any handle on that drops SQLite's own locks.
    let real_path = path.canonicalize().unwrap_or_else(|_| path.into());
    let lock_file = data_dir::lock_file(&real_path.with_added_extension("lock"), path)?;
    data_dir::open_private_file(path)?;
    Ok(Some(lock_file))
}

impl Installation {
    /// Reads the row. `None` if the store is uninitialized; an error if it has data but no row.
    pub async fn read_if_initialized(pools: &Pools) -> sqlx::Result<Option<Self>> {
        let tables = match pools.dialect {
            Dialect::Sqlite => "sqlite_schema WHERE name",
            Dialect::Postgres => {
                "information_schema.tables WHERE table_schema = ANY (current_schemas(false)) AND table_name"
            }
            Dialect::MySql => {
                "information_schema.tables WHERE table_schema = DATABASE() AND table_name"
            }
        };
        let table_count_sql = format!("SELECT COUNT(*) FROM {tables} = 'assent_installation'");
        if pools.maintenance.get().await?.query_integer(&table_count_sql, &[]).await? == 0 {
            return Ok(None);
        }
        if let Some(installation) = Self::find_row(pools).await? {
            return Ok(Some(installation));
        }
        // These rows are written after the installation's, which another node may just have added.
        for sql in [
            "SELECT id FROM assent_transactions LIMIT 1",
            "SELECT pin FROM assent_versions LIMIT 1",
        ] {
            if !pools.maintenance.query_rows::<(String,)>(sql, &[]).await?.is_empty() {
                return Self::read_row(pools).await.map(Some);
            }
        }
        Ok(None)
    }

    /// Reads the row. Fails with `RECORD_DAMAGED` if it is missing.
    pub async fn read_row(pools: &Pools) -> sqlx::Result<Self> {
        Self::find_row(pools).await?.ok_or_else(|| create_missing_singleton_error(TABLE))
    }

    /// Reads the row, or returns `None` if the table is empty.
    async fn find_row(pools: &Pools) -> sqlx::Result<Option<Self>> {
        let sql = "SELECT id, secret, notice, old_keys, audit_head FROM assent_installation";
        let columns = pools.maintenance.query_rows(sql, &[]).await?.pop();
        Ok(columns.map(|(id, secret, disabled_reason, old_keys, audit_head)| Self {
            id,
            secret,
            disabled_reason,
            old_keys,
            audit_head,
        }))
    }

    /// Inserts this as the store's row, unless it has one.
    pub async fn insert_if_absent(&self, pools: &Pools) -> sqlx::Result<()> {
        let Self { id, secret, disabled_reason, old_keys, audit_head } = self;
        let columns = ["only_row", "tickets", "id", "secret", "notice", "old_keys", "audit_head"];
        let args = [
            1.into(),
            0.into(),
            id.into(),
            secret.into(),
            disabled_reason.into(),
            old_keys.into(),
            audit_head.into(),
        ];
        pools
            .maintenance
            .get()
            .await?
            .insert_if_absent("assent_installation", &columns, &args)
            .await
    }

    /// Returns the store's row, first creating one with a new id and secret if there is none.
    /// Nodes that call this concurrently all get the same row.
    pub async fn get_or_create(pools: &Pools, keyring: &Keyring) -> sqlx::Result<Self> {
        let secret = rand::random::<[u8; 32]>();
        let candidate = Self {
            id: hex::encode(rand::random::<[u8; 8]>()),
            secret: keyring.encrypt(SECRET_ASSOCIATED_DATA, &secret),
            disabled_reason: String::new(),
            old_keys: String::new(),
            audit_head: format_audit_head(&hmac::Key::new(hmac::HMAC_SHA256, &secret), 0, ""),
        };
        candidate.insert_if_absent(pools).await?;
        Self::read_row(pools).await
    }

    /// The ids of the current and earlier data keys.
    pub fn get_key_state(&self) -> KeyState {
        let current = hex::encode(parse_key_id(&self.secret).unwrap_or_default());
        KeyState { current, old: self.old_keys.split_whitespace().map(Into::into).collect() }
    }

    /// Switches `keyring` to the store's current key, and returns the decrypted secret. Fails if
    /// the store is disabled, the row is damaged, or `keyring` lacks a key that the store needs.
    pub fn decrypt_secret(&self, keyring: &Keyring) -> Result<hmac::Key> {
        ensure!(self.disabled_reason.is_empty(), "{}", self.disabled_reason);
        let KeyState { current, old } = self.get_key_state();
        let is_hex = |text: &String, length| text.len() == length && hex::decode(text).is_ok();
        ensure!(
            is_hex(&self.id, 16) && old.iter().chain([&current]).all(|id| is_hex(id, 8)),
            describe_damaged_singleton(TABLE)
        );
        let damage_hint = format!("If no key ever had that id, the row of {TABLE} is damaged");
        let remedy = "give that key in ASSENT_KEY or in the key file";
        ensure!(
            keyring.set_current_key(&current),
            "the store was encrypted with another key, whose id is {current}; {remedy}. {damage_hint}"
        );
        if let Some(id) = old.iter().find(|id| !keyring.listed_ids().contains(id)) {
            bail!(
                "some records are still encrypted with the earlier key {id}; also {remedy}. {damage_hint}"
            );
        }
        let mut ciphertext = self.secret.clone();
        let secret = keyring
            .decrypt(SECRET_ASSOCIATED_DATA, &mut ciphertext)
            .with_context(|| describe_damaged_singleton(TABLE))?;
        Ok(hmac::Key::new(hmac::HMAC_SHA256, secret))
    }
}

/// The `audit_head` value: the last audit record's `number` and `hash`, with an HMAC by `secret`.
pub(crate) fn format_audit_head(secret: &hmac::Key, number: i64, hash: &str) -> String {
    let tag = hmac::sign(secret, format!("audit/{number}/{hash}").as_bytes());
    format!("{number} {hash} {}", hex::encode(tag))
}

/// The first 32 hex digits of the HMAC of `message` under the installation's `secret`.
pub(crate) fn compute_keyed_digest(secret: &hmac::Key, message: &str) -> String {
    hex::encode(&hmac::sign(secret, message.as_bytes()).as_ref()[..16])
}
