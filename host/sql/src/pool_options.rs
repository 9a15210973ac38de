//! Sizes a database's connection pool, and decides when a connection is pinged or replaced.

use std::time::Duration;

use sqlx::pool::PoolOptions;

use crate::{Settings, durability};

/// The timeout for acquiring a permit, and then again for acquiring a connection.
pub(crate) const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(3);
const PING_AFTER_IDLE: Duration = Duration::from_millis(20);
/// Capacity in the driver's pool for listeners, which take no permit.
const LISTENER_CONNECTIONS: usize = 8;
/// Connections reserved for committing and rolling back branches. Otherwise the calls that wait for
/// a prepared branch's locks could take every connection that might release them.
pub(crate) const COMPLETION_CONNECTIONS: usize = 4;
const ATTACHED_PER_POOL_CONNECTION: usize = 4;

/// How many connections may stay attached to a prepared branch, in addition to `settings.pool`.
pub(crate) fn compute_attached_limit(settings: &Settings) -> usize {
    ATTACHED_PER_POOL_CONNECTION * usize::from(settings.pool.get())
}

/// Returns the options of a pool that fits `settings.pool` and all reserved connections.
pub(crate) fn build_pool_options<D: sqlx::Database>(settings: &Settings) -> PoolOptions<D> {
    let max_connections = usize::from(settings.pool.get())
        + COMPLETION_CONNECTIONS
        + compute_attached_limit(settings)
        + LISTENER_CONNECTIONS;
    let options =
        PoolOptions::new().max_connections(max_connections as u32).acquire_timeout(ACQUIRE_TIMEOUT);
    options.test_before_acquire(false).before_acquire(|connection: &mut D::Connection, metadata| {
        Box::pin(async move {
            // The pool pings each returned connection, so a recently used one needs no other ping.
            if metadata.idle_for > PING_AFTER_IDLE {
                sqlx::Connection::ping(connection).await?;
            }
            Ok(metadata.age < durability::SERVER_CHECK_TTL)
        })
    })
}
