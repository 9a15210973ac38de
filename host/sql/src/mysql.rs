//! Connecting to MySQL and MariaDB.

mod bind;
mod decode;

use sqlx::{AssertSqlSafe, Executor, MySqlPool, mysql::MySqlConnectOptions};

use crate::{
    Settings,
    durability::{self, LastDurabilityError},
    pool_options::build_pool_options,
};

pub(crate) use self::{bind::run_statement, decode::collect_rows};

/// Saves the time zone, which the URL may set, so that the cleanup after a step can restore it.
const SAVE_TIME_ZONE: &str = "SET @assent_time_zone = @@time_zone";

/// Creates a lazy pool whose new connections run `setup` and check the server's durability.
pub(crate) fn create_pool(
    options: MySqlConnectOptions,
    settings: &Settings,
    setup: &str,
    durability_error: LastDurabilityError,
) -> MySqlPool {
    // The operator's statements should mean what they mean in the server's own client.
    let options = options.pipes_as_concat(false);
    let setup = format!("{setup}; {SAVE_TIME_ZONE}");
    let pool = build_pool_options::<sqlx::MySql>(settings).after_connect(move |connection, _| {
        let setup = setup.clone();
        let durability_error = durability_error.clone();
        Box::pin(async move {
            connection.execute(AssertSqlSafe(setup)).await?;
            durability_error.record_check(durability::check_mysql(connection).await.map(drop))
        })
    });
    pool.connect_lazy_with(options)
}
