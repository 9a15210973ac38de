//! Opens the store, with the defaults that the data directory supplies.

use anyhow::{Result, ensure};
use assent_config::Config;
use assent_store::{Address, Archive, ArchiveLocation, DataDir, Keyring, MarkFile, Store};

/// Opens the store at `address` with `key`, and attaches its high-water mark and archive. Both
/// default to files in `data`, but a shared store requires `key`.
pub async fn open_store(
    address: Option<Address>,
    key: Option<Keyring>,
    data: &DataDir,
    config: &Config,
) -> Result<Store> {
    let address = address.unwrap_or_else(|| Address::Sqlite(data.path(DataDir::STORE)));
    let is_local = !address.is_shared();
    ensure!(
        is_local || key.is_some(),
        "a shared store needs the same ASSENT_KEY on every node; make one with `openssl rand -base64 32`"
    );
    let store =
        Store::open(&address, |is_new| key.map_or_else(|| load_or_create_key(data, is_new), Ok))
            .await?;
    let store = store.with_mark_storage(MarkFile::open(&data.path(DataDir::HIGH_WATER_MARK))?);
    // A shared store has no default archive, because other nodes cannot read this directory.
    let default = is_local.then(|| ArchiveLocation::Directory(data.path(DataDir::ARCHIVE)));
    let archive_location = config.retention.archive.clone().or(default);
    if archive_location.is_none() {
        tracing::warn!("finished transactions stay in the store until `retention.archive` is set");
    }
    let tombstones = config.retention.tombstones.map(|duration| duration.0);
    Ok(store.with_retention(archive_location.as_ref().map(Archive::open).transpose()?, tombstones))
}

/// Reads the data key from `data`. If there is none, generates one only if `store_is_new`.
fn load_or_create_key(data: &DataDir, store_is_new: bool) -> Result<Keyring> {
    if data.read_file(DataDir::KEY)?.is_none() {
        let file = data.path(DataDir::KEY).display().to_string();
        ensure!(store_is_new, "the store's key is missing; set ASSENT_KEY, or restore {file}");
        data.write_file(DataDir::KEY, &Keyring::generate_key())?;
        tracing::warn!(
            file,
            "generated a data key; back it up, because the store cannot be read without it"
        );
    }
    Keyring::from_data_dir(data)
}
