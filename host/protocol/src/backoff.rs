//! Computes the delay between calls of one phase.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

/// The upper bound of exponential backoff.
pub(crate) const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// The upper bound of a delay that a participant requests, and of a parked step's delay.
pub(crate) const MAX_REQUESTED_DELAY: Duration = Duration::from_secs(3600);

/// `initial_delay`, doubled for each failure after the first. The result is capped at
/// [`MAX_BACKOFF`], or at `initial_delay` if that is longer.
pub(crate) fn exponential_delay(initial_delay: Duration, failure_count: u32) -> Duration {
    initial_delay
        .saturating_mul(1 << failure_count.saturating_sub(1).min(30))
        .min(MAX_BACKOFF.max(initial_delay))
}

/// The minimum delay between calls of a parked phase that began `age` ago.
pub(crate) fn compute_parked_delay(age: Duration) -> Duration {
    (age / 20).min(MAX_REQUESTED_DELAY)
}

/// Varies `delay` by up to 20%. The factor derives from `seed`, so one build can replay a run.
pub(crate) fn add_jitter(delay: Duration, seed: impl Hash) -> Duration {
    delay.mul_f64(0.8 + (hash_seed(seed) % 401) as f64 / 1000.0)
}

/// Hashes `seed` to a pseudorandom number, which is deterministic within one build.
pub(crate) fn hash_seed(seed: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish()
}
