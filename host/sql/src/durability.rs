//! Checks that a server flushes each commit before it acknowledges it. Every new connection is
//! checked, because a failover can change the server.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use sqlx::{Error, MySqlConnection, PgConnection, Result};

/// The error code for a server that acknowledges commits before flushing them.
pub const NOT_DURABLE: &str = "NOT_DURABLE";

/// Why the latest connection failed its durability check. The pool itself reports only a timeout.
#[derive(Clone, Default)]
pub(crate) struct LastDurabilityError(Arc<Mutex<Option<String>>>);

impl LastDurabilityError {
    /// Stores the durability failure in `check_result`, or clears the stored one, and returns it.
    pub fn record_check(&self, check_result: Result<()>) -> Result<()> {
        *self.0.lock() = match &check_result {
            Err(Error::Configuration(reason)) => Some(reason.to_string()),
            _ => None,
        };
        check_result
    }

    /// Returns the stored durability failure if there is one, or else converts `error`.
    pub fn convert_error(&self, error: Error) -> crate::Error {
        match self.0.lock().clone() {
            Some(reason) => crate::Error::new(crate::Fault::Unavailable, NOT_DURABLE, reason),
            None => error.into(),
        }
    }
}

/// Makes a PostgreSQL session wait for flushes, even if the server's setting changes later.
pub const ENABLE_SYNCHRONOUS_COMMIT: &str = "SELECT set_config('synchronous_commit',
    CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false)";
/// How long the result of checking a server's configuration stays valid.
pub const SERVER_CHECK_TTL: Duration = Duration::from_secs(60);

/// Fails if `fsync` or `synchronous_commit` is off.
pub async fn check_postgres(connection: &mut PgConnection) -> Result<()> {
    let query = "SELECT current_setting('fsync'), current_setting('synchronous_commit')";
    let (fsync, commit): (String, String) = sqlx::query_as(query).fetch_one(connection).await?;
    require_setting(fsync != "off", "fsync = on")?;
    require_setting(commit != "off", "synchronous_commit = on")
}

/// Whether a MySQL server keeps a binary log.
#[derive(PartialEq)]
pub enum BinaryLog {
    Enabled,
    /// InnoDB then makes a commit visible before flushing it.
    Disabled,
}

/// Fails unless the redo log and any binary log are flushed at each commit.
pub async fn check_mysql(connection: &mut MySqlConnection) -> Result<BinaryLog> {
    let query =
        "SELECT CAST(@@innodb_flush_log_at_trx_commit AS SIGNED), CAST(@@log_bin AS SIGNED),
                      CAST(@@sync_binlog AS SIGNED)";
    let (flush, log_bin, sync_binlog): (i64, i64, i64) =
        sqlx::query_as(query).fetch_one(connection).await?;
    // The value 3 exists only in MariaDB, and flushes more often than 1.
    require_setting(matches!(flush, 1 | 3), "innodb_flush_log_at_trx_commit = 1")?;
    // Crash recovery rolls back a commit that the binary log lacks.
    require_setting(log_bin == 0 || sync_binlog == 1, "sync_binlog = 1")?;
    Ok(if log_bin == 0 { BinaryLog::Disabled } else { BinaryLog::Enabled })
}

/// Unless `is_satisfied`, returns a configuration error that tells the user to set `setting`.
pub fn require_setting(is_satisfied: bool, setting: &str) -> Result<()> {
    let reason = || format!("the server reports commits that it has not flushed; set {setting}");
    is_satisfied.then_some(()).ok_or_else(|| Error::Configuration(reason().into()))
}
