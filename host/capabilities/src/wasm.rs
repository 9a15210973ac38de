//! The bytes of a component, and their digest.

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;

/// A component's bytes, and their expected digest.
#[derive(Clone)]
pub struct Wasm {
    pub bytes: Bytes,
    pub digest: String,
}

/// Returns the SHA-256 of `bytes` as `sha256:HEX`.
pub fn compute_digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(digest(&SHA256, bytes)))
}
