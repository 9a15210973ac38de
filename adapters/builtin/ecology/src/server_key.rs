//! Encrypts the secret and the user id with the server's public key.

use std::convert::Infallible;

use assent_adapter::{Error, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rsa::pkcs8::DecodePublicKey;
use rsa::rand_core::{TryCryptoRng, TryRng};
use rsa::sha2::{Digest, Sha256};
use serde::Deserialize;

/// The server's RSA public key: the `spk` that registration returned.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct ServerKey {
    key: rsa::PublicKey,
    /// Identifies the key in cache keys.
    pub fingerprint: String,
}

impl TryFrom<String> for ServerKey {
    type Error = &'static str;

    /// Parses a base64 DER RSA public key, ignoring whitespace, and computes its fingerprint.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let der = BASE64.decode(text.split_whitespace().collect::<String>()).unwrap_or_default();
        let key = rsa::PublicKey::from_public_key_der(&der)
            .map_err(|_| "must be the `spk` from registration: an RSA public key in base64")?;
        Ok(Self { key, fingerprint: BASE64.encode(&Sha256::digest(&der)[..12]) })
    }
}

impl ServerKey {
    /// Encrypts `text` with PKCS #1 v1.5, and returns it in base64.
    pub fn encrypt(&self, text: &str) -> Result<String> {
        match self.key.pkcs1v15_encrypt_with_rng(&mut HostRandom, text.as_bytes()) {
            Ok(encrypted) => Ok(BASE64.encode(encrypted)),
            Err(error) => Err(Error::retry(format!("encrypting with public_key: {error}"))),
        }
    }
}

/// A random number generator backed by the host's `random` import.
struct HostRandom;

impl TryRng for HostRandom {
    type Error = Infallible;

    /// Returns a random `u32` from the host.
    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        self.try_next_u64().map(|number| number as u32)
    }

    /// Returns a random `u64` from the host.
    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        let mut bytes = [0; 8];
        self.try_fill_bytes(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    /// Fills `bytes` from the host's random source, 1 KiB at a time.
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        for chunk in bytes.chunks_mut(1024) {
            chunk.copy_from_slice(&assent_adapter::random(chunk.len() as u32));
        }
        Ok(())
    }
}

impl TryCryptoRng for HostRandom {}
