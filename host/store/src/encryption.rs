//! Encryption at rest.
//!
//! An encrypted record is `format (1) | key id (4) | salt (16) | ciphertext | tag`.
//! Each is AES-256-GCM under its own key, derived from the data key and the
//! salt: random nonces under one key would be unsafe after 2^32 writes, which
//! is two days of full load.

use std::str::FromStr;

use aws_lc_rs::{aead, hkdf, hmac};
use base64::prelude::{BASE64_STANDARD, Engine};

const FORMAT_VERSION: u8 = 1;
const KEY_ID_RANGE: std::ops::Range<usize> = 1..5;
/// The length of a record's format, key id and salt.
pub(crate) const HEADER_BYTES: usize = 21;

/// Identifies a data key, and is derived from it.
pub(crate) type KeyId = [u8; 4];

/// A root key, from which each record's own key is derived.
pub(crate) struct DataKey {
    root: hkdf::Prk,
    pub id: KeyId,
    /// Each write that is encrypted with this key and may still be applied holds a clone.
    pub guard: std::sync::Arc<()>,
}

/// Why a stored record cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnreadableRecord {
    #[error("the record has format {0}, from a newer release; upgrade Assent")]
    NewerFormat(u8),
    #[error("the record was encrypted with another key")]
    OtherKey,
    #[error("the record is damaged; restore the store from a backup")]
    Damaged,
}

impl FromStr for DataKey {
    type Err = &'static str;

    /// Parses 32 bytes in base64, and derives the root key and the key's id from them.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = BASE64_STANDARD.decode(text.trim()).ok().filter(|bytes| bytes.len() == 32);
        let bytes = bytes.ok_or("a data key is 32 bytes in base64: `openssl rand -base64 32`")?;
        // HKDF's extract step. The library's own `extract` would run again for each record.
        let root = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"assent data key"), &bytes);
        let root = hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, root.as_ref());
        let mut id = [0; 32];
        (root.expand(&[b"id"], hkdf::HKDF_SHA256).and_then(|key| key.fill(&mut id)))
            .expect("32 bytes is one HKDF block");
        Ok(Self { root, id: [id[0], id[1], id[2], id[3]], guard: Default::default() })
    }
}

/// The key id in the header of `ciphertext`. `None` if it is too short.
pub(crate) fn parse_key_id(ciphertext: &[u8]) -> Option<KeyId> {
    ciphertext.get(KEY_ID_RANGE)?.try_into().ok()
}

impl DataKey {
    /// Returns a new random key, in base64.
    pub fn generate() -> String {
        BASE64_STANDARD.encode(rand::random::<[u8; 32]>())
    }

    /// Encrypts `plaintext`. `associated_data` binds the record to its location in the store.
    pub(crate) fn encrypt(&self, associated_data: &str, plaintext: &[u8]) -> Vec<u8> {
        let mut ciphertext = Vec::with_capacity(HEADER_BYTES + plaintext.len() + aead::MAX_TAG_LEN);
        ciphertext.push(FORMAT_VERSION);
        ciphertext.extend(self.id);
        ciphertext.extend(rand::random::<[u8; HEADER_BYTES - KEY_ID_RANGE.end]>());
        let (key, nonce) = self.derive_record_key(&ciphertext);
        ciphertext.extend_from_slice(plaintext);
        let tag = key.seal_in_place_separate_tag(
            nonce,
            aead::Aad::from(associated_data),
            &mut ciphertext[HEADER_BYTES..],
        );
        ciphertext.extend(tag.expect("records are far below GCM's limit").as_ref());
        ciphertext
    }

    /// Decrypts `ciphertext` in place. Fails with `Damaged` if it or `associated_data` differs.
    pub(crate) fn decrypt<'a>(
        &self,
        associated_data: &str,
        ciphertext: &'a mut [u8],
    ) -> Result<&'a [u8], UnreadableRecord> {
        let (header, body) =
            ciphertext.split_at_mut_checked(HEADER_BYTES).ok_or(UnreadableRecord::Damaged)?;
        if header[0] > FORMAT_VERSION {
            return Err(UnreadableRecord::NewerFormat(header[0]));
        }
        if header[KEY_ID_RANGE] != self.id {
            return Err(UnreadableRecord::OtherKey);
        }
        let (key, nonce) = self.derive_record_key(header);
        let plaintext = key.open_in_place(nonce, aead::Aad::from(associated_data), body);
        plaintext.map(|plaintext| &*plaintext).map_err(|_| UnreadableRecord::Damaged)
    }

    /// Derives the key of the record with `header`. Each key is used once, so the nonce is fixed.
    fn derive_record_key(&self, header: &[u8]) -> (aead::LessSafeKey, aead::Nonce) {
        let info = [header];
        let key = self.root.expand(&info, &aead::AES_256_GCM).expect("32 bytes is one HKDF block");
        (aead::LessSafeKey::new(key.into()), aead::Nonce::assume_unique_for_key([0; 12]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_key() -> DataKey {
        DataKey::generate().parse().unwrap()
    }

    #[test]
    fn record_decrypts_only_with_its_key_and_associated_data() {
        let (right_key, wrong_key) = (generate_key(), generate_key());
        let ciphertext = right_key.encrypt("here", b"10.50");
        assert_ne!(ciphertext, right_key.encrypt("here", b"10.50"));
        assert_eq!(right_key.decrypt("here", &mut ciphertext.clone()), Ok(&b"10.50"[..]));
        assert_eq!(
            right_key.decrypt("there", &mut ciphertext.clone()),
            Err(UnreadableRecord::Damaged)
        );
        assert_eq!(
            wrong_key.decrypt("here", &mut ciphertext.clone()),
            Err(UnreadableRecord::OtherKey)
        );
    }

    #[test]
    fn changed_or_truncated_record_fails_to_decrypt() {
        let key = generate_key();
        let ciphertext = key.encrypt("here", b"10.50");
        for index in 0..ciphertext.len() {
            let mut changed = ciphertext.clone();
            changed[index] ^= 1;
            assert!(key.decrypt("here", &mut changed).is_err(), "byte {index} changed");
            assert!(
                key.decrypt("here", &mut ciphertext.clone()[..index]).is_err(),
                "cut at {index}"
            );
        }
    }
}
