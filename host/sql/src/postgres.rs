//! Connecting to and listening to PostgreSQL.

mod bind;
mod decode;

use sqlx::{
    AssertSqlSafe, Executor, PgPool,
    postgres::{PgConnectOptions, PgListener},
};

use crate::{
    Error, Settings,
    durability::{self, LastDurabilityError},
    pool_options::build_pool_options,
};

pub(crate) use self::bind::{TypingCache, run_statement};

/// A subscription to one `NOTIFY` channel, on its own connection.
pub struct Listener(PgListener);

impl Listener {
    /// Takes a connection from `pool`, and listens on `channel`.
    pub(crate) async fn open(pool: &PgPool, channel: &str) -> Result<Self, Error> {
        let mut listener = PgListener::connect_with(pool).await?;
        listener.listen(channel).await?;
        Ok(Self(listener))
    }

    /// Waits for the next notification's payload. `None` means that the connection was lost and
    /// reestablished, so notifications may have been missed.
    pub async fn receive_notification(&mut self) -> Result<Option<String>, Error> {
        Ok(self.0.try_recv().await?.map(|notification| notification.payload().into()))
    }
}

/// Creates a lazy pool whose new connections run `setup` and check the server's durability.
pub(crate) fn create_pool(
    options: PgConnectOptions,
    settings: &Settings,
    setup: &str,
    durability_error: LastDurabilityError,
) -> PgPool {
    let setup = setup.to_owned();
    let pool =
        build_pool_options::<sqlx::Postgres>(settings).after_connect(move |connection, _| {
            let setup = setup.clone();
            let durability_error = durability_error.clone();
            Box::pin(async move {
                connection.execute(AssertSqlSafe(setup)).await?;
                durability_error.record_check(durability::check_postgres(connection).await)
            })
        });
    pool.connect_lazy_with(options)
}
