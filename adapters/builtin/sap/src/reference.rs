//! The short keys by which a write is looked up.
//!
//! They are stored in SAP, so a change here would hide every earlier document.

use assent_adapter::Call;
use sha2::{Digest, Sha256};

use crate::settings::Settings;

/// The length of `Reference1InDocumentHeader` and `Reference2InDocumentHeader`.
const KEY_LENGTH: usize = 20;

/// Returns the key for a caller's `reference`. One that SAP could truncate, convert to upper
/// case or trim is hashed, so that two references never collide.
pub fn build_business_key(settings: &Settings, reference: &str) -> String {
    let text = format!("{}{reference}", settings.reference_prefix);
    let is_preserved = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || "-_./".contains(c);
    if text.len() <= KEY_LENGTH && text.chars().all(is_preserved) {
        text
    } else {
        hash_key('=', &text)
    }
}

/// Returns the key that identifies the transaction and step of `call`.
pub fn build_step_key(settings: &Settings, call: &Call) -> String {
    hash_key(':', &format!("{}/{}/{}", settings.reference_prefix, call.transaction, call.step))
}

/// Whether `text` has the form of a key from [`build_step_key`].
pub fn is_step_key(text: &str) -> bool {
    text.len() == KEY_LENGTH && text.starts_with(':')
}

/// Returns the SOAP message id, which is the same for every attempt of the phase of `call`.
/// `prefix` distinguishes the messages of one phase.
pub fn build_message_id(settings: &Settings, call: &Call, prefix: char) -> String {
    hash_key(prefix, &format!("{}/{}", settings.reference_prefix, call.idempotency_key))
}

/// Returns `prefix` followed by 95 bits of the SHA-256 of `text` in base 32.
fn hash_key(prefix: char, text: &str) -> String {
    const ALPHABET: &[u8; 32] = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ";
    let digits = Sha256::digest(text).into_iter().map(|byte| ALPHABET[usize::from(byte % 32)]);
    [prefix].into_iter().chain(digits.map(char::from)).take(KEY_LENGTH).collect()
}
