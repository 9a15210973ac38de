//! The data keys that a node has loaded. The store determines which one encrypts new records.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use assent_common::complete_file;
use parking_lot::RwLock;

use crate::{
    DataDir, UnreadableRecord,
    encryption::{DataKey, KeyId, parse_key_id},
};

/// Encrypts with the current data key, and decrypts with any loaded key.
pub struct Keyring {
    source: KeySource,
    key_set: RwLock<KeySet>,
}

enum KeySource {
    /// Given as text, and never reloaded.
    Fixed,
    /// A file that the operator maintains.
    File(PathBuf),
    /// The file that Assent created in the data directory, and may append to.
    Managed(DataDir),
}

struct KeySet {
    /// The first is the current key. No key is removed while the node runs.
    loaded_keys: Vec<DataKey>,
    /// The keys that the source lists now, in its order.
    listed_ids: Vec<KeyId>,
}

impl FromStr for Keyring {
    type Err = anyhow::Error;

    /// Parses the data keys in `text` into a fixed keyring, which is never reloaded.
    fn from_str(text: &str) -> Result<Self> {
        Ok(Self::new(KeySource::Fixed, parse_keys(text)?))
    }
}

/// Parses base64 keys separated by commas or whitespace. Fails if `text` has none.
fn parse_keys(text: &str) -> Result<Vec<DataKey>> {
    let keys =
        text.split([',', '\n', '\r', ' ', '\t', '\u{feff}']).filter(|token| !token.is_empty());
    let keys =
        keys.map(str::parse).collect::<Result<Vec<_>, _>>().map_err(|error| anyhow!("{error}"))?;
    ensure!(!keys.is_empty(), "the key list is empty; add a data key: `openssl rand -base64 32`");
    Ok(keys)
}

/// Reads the keys in `path`. A file that was just modified is an error unless `is_managed`.
fn read_key_file(path: &Path, is_managed: bool) -> Result<Vec<DataKey>> {
    let text = match complete_file::read_to_string(path).map_err(anyhow::Error::from) {
        // Assent replaces its own file by a rename, and needs the new key at once.
        Err(error) if is_managed && complete_file::is_in_quiet_period(&error) => {
            std::fs::read_to_string(path).map_err(Into::into)
        }
        text => text,
    };
    (text.and_then(|text| parse_keys(&text)))
        .with_context(|| format!("cannot read the data keys from {}", path.display()))
}

impl Keyring {
    /// Returns a new random data key, in base64.
    pub fn generate_key() -> String {
        DataKey::generate()
    }

    /// Loads the operator's key file at `path`, after waiting until it is completely written.
    pub fn from_file(path: PathBuf) -> Result<Self> {
        complete_file::wait_until_complete(&[&path]);
        read_key_file(&path, false).map(|keys| Self::new(KeySource::File(path), keys))
    }

    /// Loads the key file that Assent manages in `data_directory`.
    pub fn from_data_dir(data_directory: &DataDir) -> Result<Self> {
        let path = data_directory.path(DataDir::KEY);
        complete_file::wait_until_complete(&[&path]);
        Ok(Self::new(KeySource::Managed(data_directory.clone()), read_key_file(&path, true)?))
    }

    /// The last of `loaded_keys`, which must not be empty, becomes the current key.
    fn new(source: KeySource, mut loaded_keys: Vec<DataKey>) -> Self {
        let listed_ids = loaded_keys.iter().map(|key| key.id).collect();
        loaded_keys.reverse();
        Self { source, key_set: KeySet { loaded_keys, listed_ids }.into() }
    }

    /// Loads the keys that have been added to the key file. Skips a file that is being written.
    pub fn reload_keys(&self) -> Result<()> {
        let keys = match &self.source {
            KeySource::Fixed => return Ok(()),
            KeySource::File(path) => match read_key_file(path, false) {
                Err(error) if complete_file::is_in_quiet_period(&error) => return Ok(()),
                keys => keys?,
            },
            KeySource::Managed(data_directory) => {
                read_key_file(&data_directory.path(DataDir::KEY), true)?
            }
        };
        let key_set = &mut *self.key_set.write();
        key_set.listed_ids = keys.iter().map(|key| key.id).collect();
        for key in keys {
            if key_set.loaded_keys.iter().all(|loaded_key| loaded_key.id != key.id) {
                key_set.loaded_keys.push(key);
            }
        }
        Ok(())
    }

    /// Appends a new key to the key file if Assent manages that file, and then reloads the keys.
    pub fn add_generated_key(&self) -> Result<()> {
        if let KeySource::Managed(data_directory) = &self.source {
            // A partial file must not be written back without its last keys.
            read_key_file(&data_directory.path(DataDir::KEY), true)?;
            let existing_text = data_directory.read_file(DataDir::KEY)?.unwrap_or_default();
            data_directory
                .write_file(DataDir::KEY, &format!("{existing_text}\n{}", Self::generate_key()))?;
        }
        self.reload_keys()
    }

    /// The ids of the keys that its source lists, the newest last.
    pub fn listed_ids(&self) -> Vec<String> {
        self.key_set.read().listed_ids.iter().map(hex::encode).collect()
    }

    /// The id of the key that encrypts new records.
    pub fn current_key_id(&self) -> String {
        hex::encode(self.key_set.read().loaded_keys[0].id)
    }

    /// Marks the current key as in use. Acquire the guard before encrypting, and keep it until the
    /// record is stored or can no longer be.
    pub(crate) fn acquire_key_guard(&self) -> Arc<()> {
        self.key_set.read().loaded_keys[0].guard.clone()
    }

    /// The ids of the current key and of each earlier key that still has a guard.
    pub fn list_key_ids_in_use(&self) -> Vec<String> {
        let key_set = self.key_set.read();
        let earlier_keys =
            key_set.loaded_keys[1..].iter().filter(|key| Arc::strong_count(&key.guard) > 1);
        key_set.loaded_keys[..1].iter().chain(earlier_keys).map(|key| hex::encode(key.id)).collect()
    }

    /// Makes `id` the current key. Returns `false` if that key is not loaded.
    pub(crate) fn set_current_key(&self, id: &str) -> bool {
        let loaded_keys = &mut self.key_set.write().loaded_keys;
        loaded_keys
            .iter()
            .position(|key| hex::encode(key.id) == id)
            .map(|index| loaded_keys.swap(0, index))
            .is_some()
    }

    /// Encrypts `plaintext` with the current key. Decryption needs the same `associated_data`.
    pub(crate) fn encrypt(&self, associated_data: &str, plaintext: &[u8]) -> Vec<u8> {
        self.key_set.read().loaded_keys[0].encrypt(associated_data, plaintext)
    }

    /// Like [`Self::encrypt`], with the key `id`. `None` if that key is not loaded.
    pub(crate) fn encrypt_with_key(
        &self,
        id: &str,
        associated_data: &str,
        plaintext: &[u8],
    ) -> Option<Vec<u8>> {
        let key_set = self.key_set.read();
        key_set
            .loaded_keys
            .iter()
            .find(|key| hex::encode(key.id) == id)
            .map(|key| key.encrypt(associated_data, plaintext))
    }

    /// Whether the header of `ciphertext` does not name the current key.
    pub(crate) fn needs_reencryption(&self, ciphertext: &[u8]) -> bool {
        parse_key_id(ciphertext) != Some(self.key_set.read().loaded_keys[0].id)
    }

    /// Decrypts `ciphertext` in place, with the key that its header names and `associated_data`.
    pub(crate) fn decrypt<'a>(
        &self,
        associated_data: &str,
        ciphertext: &'a mut [u8],
    ) -> Result<&'a [u8], UnreadableRecord> {
        let loaded_keys = &self.key_set.read().loaded_keys;
        loaded_keys
            .iter()
            .find(|key| Some(key.id) == parse_key_id(ciphertext))
            .unwrap_or(&loaded_keys[0])
            .decrypt(associated_data, ciphertext)
    }
}
