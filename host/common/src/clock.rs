//! The clock for deadlines, backoff and leases, which is synchronized with the store's.

use std::{
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Duration,
};

use assent_protocol::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A duration of about a century, which stands in for an unlimited wait.
pub const NO_TIMEOUT: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
/// A correction larger than this is a clock jump, not drift.
const JUMP_THRESHOLD_MILLIS: i64 = 1000;

/// The store's time, extrapolated with the monotonic clock between readings. The node's system
/// time is not used, so changing it cannot shorten a `settle` wait.
#[derive(Debug)]
pub struct Clock {
    start_instant: Instant,
    /// The store's time at `start_instant`. Corrections adjust it.
    start_millis: AtomicI64,
    steady_since: AtomicI64,
    last_sequence: AtomicI64,
    /// Serializes corrections: two concurrent ones would each add the whole offset.
    correction_lock: Mutex<()>,
}

impl Clock {
    /// Starts at the store's time `now`. [`Self::next_sequence`] will exceed `last_sequence`.
    pub fn start(now: Timestamp, last_sequence: i64) -> Self {
        Self {
            start_instant: Instant::now(),
            start_millis: now.0.into(),
            steady_since: now.0.into(),
            last_sequence: last_sequence.into(),
            correction_lock: Mutex::default(),
        }
    }

    /// The current estimate of the store's time.
    pub fn now(&self) -> Timestamp {
        Timestamp(self.start_millis.load(Relaxed)) + self.start_instant.elapsed()
    }

    /// The monotonic instant at which [`Self::now`] reaches `time`.
    pub fn to_instant(&self, time: Timestamp) -> Instant {
        self.start_instant
            + time.duration_since(Timestamp(self.start_millis.load(Relaxed))).min(NO_TIMEOUT)
    }

    /// Returns a strictly increasing number, which tracks microseconds since 1970.
    pub fn next_sequence(&self) -> i64 {
        let now = 1000 * self.start_millis.load(Relaxed)
            + self.start_instant.elapsed().as_micros() as i64;
        now.max(self.last_sequence.update(Relaxed, Relaxed, |last| now.max(last + 1)) + 1)
    }

    /// When the clock last started or jumped. Earlier timestamps may appear older than they are.
    pub fn steady_since(&self) -> Timestamp {
        Timestamp(self.steady_since.load(Relaxed))
    }

    /// Corrects the clock by the least offset that is consistent with `store_time`, which the store
    /// read at some moment since `requested_at`. A slow reply therefore causes no correction.
    pub fn synchronize(&self, store_time: Timestamp, requested_at: Instant) {
        let _guard = self.correction_lock.lock();
        let now = self.now();
        let offset_millis = now.clamp(store_time, store_time + requested_at.elapsed()).0 - now.0;
        if offset_millis.abs() > JUMP_THRESHOLD_MILLIS {
            self.steady_since.store(now.0 + offset_millis, Relaxed);
        }
        self.start_millis.fetch_add(offset_millis, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn synchronize_applies_only_the_offset_that_a_reading_proves() {
        let clock = Clock::start(Timestamp(1_000_000), 0);
        let one_minute_ago = Instant::now() - Duration::from_secs(60);
        clock.synchronize(Timestamp(950_000), one_minute_ago);
        assert!(clock.now() >= Timestamp(1_000_000), "a slow reply moved the clock back");
        assert_eq!(clock.steady_since(), Timestamp(1_000_000));

        clock.synchronize(Timestamp(2_000_000), Instant::now());
        assert_eq!(clock.steady_since(), Timestamp(2_000_000));
        let sequence = clock.next_sequence();
        clock.synchronize(Timestamp(500_000), Instant::now());
        assert!(clock.now() < Timestamp(600_000));
        assert!(clock.steady_since() <= clock.now(), "`steady_since` is in the future");
        assert_eq!(clock.next_sequence(), sequence + 1);
    }
}
