//! Rate limits for each caller and method, local to this node or shared through Redis.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use assent_common::health_indicator::HealthIndicator;
use governor::{DefaultDirectRateLimiter, Quota, clock::Clock};
use parking_lot::Mutex;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};

use crate::Operation;

/// The maximum time that a request waits for Redis.
const REDIS_TIMEOUT: Duration = Duration::from_millis(250);
/// How long the local limiters are used instead of Redis after it has failed.
const REDIS_COOLDOWN: Duration = Duration::from_secs(1);

/// The list holds the times of the latest admitted requests, by Redis's own clock. A time in the
/// future is from before that clock stepped back. Returns the microseconds until the oldest request
/// leaves the window, or 0 to admit this one.
static SLIDING_WINDOW: LazyLock<redis::Script> = LazyLock::new(|| {
    redis::Script::new(
        "local time, count, window = redis.call('TIME'), tonumber(ARGV[1]), tonumber(ARGV[2])
         local now = time[1] * 1000000 + time[2]
         local oldest = redis.call('LINDEX', KEYS[1], count - 1)
         if oldest and oldest + 0 <= now and oldest + window > now then return oldest + window - now end
         redis.call('LPUSH', KEYS[1], string.format('%.0f', now))
         redis.call('LTRIM', KEYS[1], 0, count - 1)
         redis.call('PEXPIRE', KEYS[1], math.ceil(window / 1000))
         return 0",
    )
});

/// The rate limit of each operation that has one.
pub type RateLimits = BTreeMap<Operation, RateLimit>;

/// A sustained request rate, and a `burst` size that defaults to `per_second`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub per_second: NonZeroU32,
    burst: Option<NonZeroU32>,
}

/// Enforces rate limits through Redis if it is configured and reachable, and otherwise locally.
pub struct RateLimiter {
    pub health: HealthIndicator,
    pub redis_url: Option<Arc<str>>,
    redis: Mutex<Option<ConnectionManager>>,
    redis_cooldown_until: Mutex<Instant>,
    local_limiters: quick_cache::sync::Cache<(String, RateLimit), Arc<DefaultDirectRateLimiter>>,
}

impl Default for RateLimiter {
    fn default() -> Self {
        Self {
            health: HealthIndicator::new("REDIS_DOWN", ""),
            redis_url: None,
            redis: Mutex::default(),
            redis_cooldown_until: Instant::now().into(),
            local_limiters: quick_cache::sync::Cache::new(65_536),
        }
    }
}

impl RateLimiter {
    /// Creates a limiter that uses the Redis server at `url`. It connects on first use.
    pub fn with_redis(url: Arc<str>) -> Result<Self> {
        Ok(Self {
            redis: Some(create_lazy_connection(&url)?).into(),
            redis_url: Some(url),
            ..Self::default()
        })
    }

    /// Bypasses Redis for `REDIS_COOLDOWN` and replaces the connection. The client would otherwise
    /// keep a rejected login, or a demoted or unresponsive server, indefinitely.
    fn start_cooldown_and_reconnect(&self) {
        let now = Instant::now();
        let is_first =
            std::mem::replace(&mut *self.redis_cooldown_until.lock(), now + REDIS_COOLDOWN) <= now;
        if is_first
            && let Some(Ok(mut connection)) = self.redis_url.as_deref().map(create_lazy_connection)
        {
            *self.redis.lock() = Some(connection.clone());
            // Connecting may take longer than a request waits.
            tokio::spawn(async move { redis::cmd("PING").exec_async(&mut connection).await });
        }
    }

    /// Counts one request under `key` against `limit`. `Err` holds the delay before a retry.
    pub async fn check_limit(&self, key: String, limit: RateLimit) -> Result<(), Duration> {
        let burst = limit.burst.unwrap_or(limit.per_second);
        let redis = self.redis.lock().clone();
        if let Some(mut redis) = redis
            && *self.redis_cooldown_until.lock() <= Instant::now()
        {
            let window = u64::from(burst.get()) * 1_000_000 / u64::from(limit.per_second.get());
            let mut script = SLIDING_WINDOW.key(&key);
            let invocation =
                script.arg(burst.get()).arg(window.max(1)).invoke_async::<u64>(&mut redis);
            let result =
                async { anyhow::Ok(tokio::time::timeout(REDIS_TIMEOUT, invocation).await??) }.await;
            self.health.set_error(result.as_ref().err());
            match result {
                Ok(0) => return Ok(()),
                Ok(micros) => return Err(Duration::from_micros(micros)),
                Err(_) => self.start_cooldown_and_reconnect(),
            }
        }
        let quota = Quota::per_second(limit.per_second).allow_burst(burst);
        let create_limiter =
            || Ok::<_, std::convert::Infallible>(DefaultDirectRateLimiter::direct(quota).into());
        let Ok(local_limiter) =
            self.local_limiters.get_or_insert_with(&(key, limit), create_limiter);
        local_limiter
            .check()
            .map_err(|not_until| not_until.wait_time_from(local_limiter.clock().now()))
    }
}

/// Creates a Redis client for `url` that connects on first use and does not retry.
fn create_lazy_connection(url: &str) -> Result<ConnectionManager> {
    let client = (redis::Client::open(url)).map_err(|_| {
        anyhow!("the secret must hold a URL that starts with redis:// or rediss://")
    })?;
    let no_retries = ConnectionManagerConfig::new().set_number_of_retries(0);
    Ok(ConnectionManager::new_lazy_with_config(client, no_retries)?)
}
