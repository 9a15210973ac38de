//! Wrappers for the host's secrets, log, clock and random numbers. `imports` is the real
//! host on WebAssembly, and the one from `fake_host` in native builds.

#[cfg(target_family = "wasm")]
pub(crate) use crate::bindings::assent::adapter as imports;
#[cfg(not(target_family = "wasm"))]
pub(crate) use crate::fake_host::imports;
use crate::{Error, Result};

/// Returns the current value of the secret `name` in the participant's `secrets` table. Fails
/// with a retry if the host cannot provide it.
pub fn secret(name: &str) -> Result<String> {
    imports::secrets::get(name).map_err(Error::retry)
}

/// Adds `line` to the transaction's encrypted history.
pub fn log(line: impl AsRef<str>) {
    imports::system::log(line.as_ref());
}

/// Returns the milliseconds since 1970 UTC. Unlike `SystemTime`, it works on every wasm target.
pub fn now() -> u64 {
    imports::system::now()
}

/// Returns `length` cryptographically random bytes. The limit is 64 KiB.
pub fn random(length: u32) -> Vec<u8> {
    imports::system::random(length)
}
