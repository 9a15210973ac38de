//! A small cache for values such as tokens, shared by one participant's calls on one node.
//! Any entry can be evicted at any time. Declare it with
//! [`Description::needs_cache`](crate::Description::needs_cache).

use std::time::Duration;

use crate::host::imports;
use crate::outcome::to_milliseconds;

const MAX_ENTRY_BYTES: usize = 16 * 1024;

/// Returns the value of `key`, or `None` if it is missing, expired or evicted.
pub fn get(key: &str) -> Option<String> {
    imports::cache::get(key)
}

/// Stores `value` under `key` for at most `lifetime`. An entry above 16 KiB deletes `key`.
pub fn set(key: &str, value: &str, lifetime: Duration) {
    // The host traps on a larger entry, which would put the whole attempt in doubt.
    if key.len() + value.len() <= MAX_ENTRY_BYTES {
        imports::cache::set(key, value, to_milliseconds(lifetime));
    } else {
        delete(key);
    }
}

/// Removes the entry for `key`, if any.
pub fn delete(key: &str) {
    imports::cache::delete(key);
}
