//! The scripts that set up a session, and that reset what a step has changed in it.

use crate::{Dialect, Settings, durability, postgres};

/// What the connections of one database share.
pub(crate) struct SessionConfig {
    /// Sets every session variable that the host relies on.
    pub setup: String,
    pub typings: postgres::TypingCache,
}

/// Releases session state that is not transactional. Runs after the commit or rollback.
const POSTGRES_CLEANUP: &str = "SELECT pg_catalog.pg_advisory_unlock_all();
    CLOSE ALL; UNLISTEN *; DISCARD SEQUENCES; DISCARD TEMP";

/// The driver cannot send `COM_RESET_CONNECTION`, so this lists what a stored function or trigger
/// can change that alters the result of a later statement.
const MYSQL_CLEANUP: &str = "DO RELEASE_ALL_LOCKS(), LAST_INSERT_ID(0);
    SET time_zone = @assent_time_zone, timestamp = DEFAULT, sql_select_limit = DEFAULT,
        foreign_key_checks = @@GLOBAL.foreign_key_checks, unique_checks = @@GLOBAL.unique_checks,
        sql_safe_updates = DEFAULT, div_precision_increment = DEFAULT,
        group_concat_max_len = DEFAULT, lc_time_names = DEFAULT";

impl SessionConfig {
    /// Builds the setup script for `dialect`, with the lock timeout of `settings`.
    pub fn new(dialect: Dialect, settings: &Settings) -> Self {
        let milliseconds = settings.lock_timeout().as_millis().min(i32::MAX as u128);
        let setup = match dialect {
            // The application may choose not to wait for its own commits, but the host must.
            // The relay's queries have high estimated costs, and JIT takes longer than they run.
            Dialect::Postgres => format!(
                "SET lock_timeout = {milliseconds}; SET jit = off; {}",
                durability::ENABLE_SYNCHRONOUS_COMMIT
            ),
            Dialect::MySql => format!(
                "SET autocommit = 1, completion_type = 0,
                     innodb_lock_wait_timeout = {0}, lock_wait_timeout = {0}",
                milliseconds.div_ceil(1000)
            ),
            Dialect::Sqlite => String::new(),
        };
        Self { setup, typings: Default::default() }
    }

    /// Returns the script that resets a session of `dialect` after a step's transaction has ended.
    pub fn format_cleanup(&self, dialect: Dialect) -> String {
        match dialect {
            Dialect::Postgres => POSTGRES_CLEANUP.into(),
            _ => format!("{MYSQL_CLEANUP}; {}", self.setup),
        }
    }
}
