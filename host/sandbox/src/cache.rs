//! The cache capability: a small in-memory cache for access tokens.
//!
//! Each version of a participant has its own, so that a token for the old
//! settings' server is never sent to the new one.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use assent_capabilities::Grants;
use assent_protocol::ErrorCode;

use crate::{bindings::cache::Host, trap::build_trap};

const MAX_ENTRIES: usize = 1024;
const MAX_ENTRY_BYTES: usize = 16 << 10;

/// The cached tokens of one participant version, shared by all its instances.
pub(crate) struct TokenCache(quick_cache::sync::Cache<String, Token>);

/// One instance's implementation of the WIT `cache` interface.
pub(crate) struct CacheCapability {
    pub grants: Arc<Grants>,
    pub tokens: Arc<TokenCache>,
}

#[derive(Clone)]
struct Token {
    value: String,
    set_at: Instant,
    ttl: Duration,
}

impl Default for TokenCache {
    fn default() -> Self {
        Self(quick_cache::sync::Cache::new(MAX_ENTRIES))
    }
}

impl CacheCapability {
    /// Returns the cache. The error, which traps the guest, means that it is not granted.
    fn get_granted_cache(&self) -> wasmtime::Result<&TokenCache> {
        let Self { grants, tokens } = self;
        grants.cache.then_some(&**tokens).ok_or_else(|| {
            let name = &grants.participant;
            let message =
                format!("the adapter used the cache; set participants.{name}.cache = true");
            build_trap(ErrorCode::NotGranted, message)
        })
    }
}

impl Host for CacheCapability {
    /// Returns the unexpired value cached under `key`. Traps if the cache is not granted.
    fn get(&mut self, key: String) -> wasmtime::Result<Option<String>> {
        let token = self.get_granted_cache()?.0.get(&key);
        Ok(token.filter(|token| token.set_at.elapsed() < token.ttl).map(|token| token.value))
    }

    /// Caches `value` under `key` for `ttl_ms`, and registers it as a secret for redaction.
    /// Traps if the entry exceeds `MAX_ENTRY_BYTES` or the cache is not granted.
    fn set(&mut self, key: String, value: String, ttl_ms: u64) -> wasmtime::Result<()> {
        wasmtime::ensure!(
            key.len() + value.len() <= MAX_ENTRY_BYTES,
            "a cache entry exceeds 16 KiB"
        );
        self.grants.egress.register_secret(&value);
        let token = Token { value, set_at: Instant::now(), ttl: Duration::from_millis(ttl_ms) };
        self.get_granted_cache()?.0.insert(key, token);
        Ok(())
    }

    /// Removes `key` from the cache. Traps if the cache is not granted.
    fn delete(&mut self, key: String) -> wasmtime::Result<()> {
        self.get_granted_cache()?.0.remove(&key);
        Ok(())
    }
}
