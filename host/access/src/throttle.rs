//! Slows down the guessing of tokens, and never refuses a valid one.
//!
//! Once an address has failed too often, its tokens wait *before* they are checked, one at a time
//! on each connection. Delaying only the failures would slow nobody: a client could treat every
//! reply that is not immediate as a failure. A token that has succeeded on a connection skips the
//! wait there, so callers behind the same address pay it once for each connection.

use std::{
    net::{IpAddr, Ipv6Addr},
    time::Duration,
};

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::{Instant, sleep, timeout};

/// Failures that an address may have at once, without being throttled.
const FAILURE_BURST: u32 = 20;
/// One failure expires in each such interval.
const FAILURE_EXPIRY_INTERVAL: Duration = Duration::from_secs(3);
/// Below the age at which an unauthenticated connection may be evicted.
const CHECK_DELAY: Duration = Duration::from_millis(250);
/// Bounds the wait of a valid token on an HTTP/2 connection that a proxy shares with an attacker.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ADDRESSES: usize = 16_384;
const MAX_TOKENS_PER_CONNECTION: usize = 256;

/// Tracks failed logins by client address, and delays token checks after too many.
pub struct LoginThrottle {
    /// For each address, when the last of its failures expires.
    expiry_times: Cache<IpAddr, Instant>,
}

/// The throttle's state for one connection.
#[derive(Default)]
pub struct ConnectionLogins {
    queue: tokio::sync::Mutex<()>,
    /// SHA-256 digests, so that the time taken to compare them reveals nothing.
    accepted_tokens: Mutex<Vec<Vec<u8>>>,
}

impl Default for LoginThrottle {
    fn default() -> Self {
        Self { expiry_times: Cache::new(MAX_ADDRESSES) }
    }
}

impl LoginThrottle {
    /// Runs `check`, which verifies `token`, after any delay that `address` has incurred.
    pub async fn run_throttled<T, E, F: Future<Output = Result<T, E>>>(
        &self,
        address: IpAddr,
        connection: &ConnectionLogins,
        token: &[u8],
        check: impl Fn() -> F,
    ) -> Result<T, E> {
        // A signature cannot be guessed, and an expired JWT is no reason to delay its address.
        if is_jwt(token) {
            return check().await;
        }
        let address = mask_address(address);
        let result = match self.expiry_times.get(&address).is_some_and(exceeds_burst) {
            true => Box::pin(connection.check_after_delay(token, check)).await,
            false => check().await,
        };
        result.inspect_err(|_| self.record_failure(address))
    }

    /// Counts a failed login from `address`, and logs when throttling begins.
    fn record_failure(&self, address: IpAddr) {
        let now = Instant::now();
        let previous = self.expiry_times.get(&address).map_or(now, |expiry| expiry.max(now));
        // The cap ends the throttling within a minute of the last failure.
        let cap = now + 2 * FAILURE_BURST * FAILURE_EXPIRY_INTERVAL;
        let mut expiry = cap.min(previous + FAILURE_EXPIRY_INTERVAL);
        if exceeds_burst(expiry) && !exceeds_burst(previous) {
            expiry = cap;
            tracing::warn!(code = "LOGINS_THROTTLED", %address, "too many invalid tokens");
        }
        self.expiry_times.insert(address, expiry);
    }
}

impl ConnectionLogins {
    /// Runs `check` after a serialized delay, unless this connection has already accepted `token`.
    async fn check_after_delay<T, E, F: Future<Output = Result<T, E>>>(
        &self,
        token: &[u8],
        check: impl Fn() -> F,
    ) -> Result<T, E> {
        let token_digest = digest(&SHA256, token).as_ref().to_vec();
        let is_accepted = || self.accepted_tokens.lock().contains(&token_digest);
        if is_accepted() {
            return check().await;
        }
        let _permit = timeout(QUEUE_TIMEOUT, self.queue.lock()).await;
        // A request ahead of this one in the queue may have had the same token.
        if is_accepted() {
            return check().await;
        }
        sleep(CHECK_DELAY).await;
        check().await.inspect(|_| {
            let mut accepted_tokens = self.accepted_tokens.lock();
            if accepted_tokens.len() == MAX_TOKENS_PER_CONNECTION {
                accepted_tokens.remove(0);
            }
            accepted_tokens.push(token_digest);
        })
    }
}

/// Whether an address whose failures expire at `expiry` has more than `FAILURE_BURST` of them.
fn exceeds_burst(expiry: Instant) -> bool {
    expiry > Instant::now() + FAILURE_BURST * FAILURE_EXPIRY_INTERVAL
}

/// Whether `token` looks like a JWT: three parts, of which the first is a JSON object in base64.
fn is_jwt(token: &[u8]) -> bool {
    token.starts_with(b"eyJ") && token.split(|byte| *byte == b'.').count() == 3
}

/// Masks an IPv6 `address` to its /64, since one client usually has all of it. IPv4 is unchanged.
fn mask_address(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        ipv4_address => ipv4_address,
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    /// Returns how long the check of `token` was delayed. Only `valid` is accepted.
    async fn measure_delay(
        throttle: &LoginThrottle,
        address: &str,
        connection: &ConnectionLogins,
        token: &str,
    ) -> Duration {
        let start = Instant::now();
        let check = || std::future::ready(if token == "valid" { Ok(()) } else { Err(()) });
        let result =
            throttle.run_throttled(address.parse().unwrap(), connection, token.as_bytes(), check);
        assert_eq!(result.await.is_ok(), token == "valid");
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn invalid_tokens_delay_only_their_network_for_a_bounded_time() {
        let (throttle, shared, other) = Default::default();
        let guesses = (0..1000).map(|_| measure_delay(&throttle, "2001:db8::1", &shared, "guess"));
        let valid = measure_delay(&throttle, "2001:db8::2", &shared, "valid");
        let (guess_delays, valid_delay) = tokio::join!(biased; join_all(guesses), async {
            sleep(Duration::from_millis(1)).await;
            valid.await
        });
        assert!(guess_delays.iter().filter(|delay| delay.as_secs() < 1).count() < 30);
        assert!((CHECK_DELAY..=QUEUE_TIMEOUT + CHECK_DELAY).contains(&valid_delay));

        for (address, connection, token, expected) in [
            ("2001:db8::2", &shared, "valid", Duration::ZERO),
            ("2001:db8::2", &shared, "guess", CHECK_DELAY),
            ("2001:db8::2", &other, "eyJ.expired.jwt", Duration::ZERO),
            ("2001:db8:0:1::1", &other, "valid", Duration::ZERO),
            ("2001:db8::2", &other, "valid", CHECK_DELAY),
        ] {
            assert_eq!(measure_delay(&throttle, address, connection, token).await, expected);
        }
        sleep(Duration::from_secs(60)).await;
        assert!(measure_delay(&throttle, "2001:db8::1", &other, "guess").await.is_zero());
    }
}
