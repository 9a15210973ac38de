//! The state of a configured job table that the API and the relay share.

use std::sync::Arc;

use assent_common::health_indicator::HealthIndicator;
use assent_config::{CallerGrants, Jobs};
use assent_sql::Database;
use tokio::sync::Notify;

use crate::access::Caller;

/// One `[jobs.NAME]` table of the running deployment.
pub struct JobSource {
    pub name: String,
    pub settings: Jobs,
    pub database: Arc<Database>,
    /// The owner of its transactions, `jobs:NAME`. A configured caller's name cannot contain `:`.
    pub caller: Caller,
    /// Notified by `KickJobs`, to scan the table immediately.
    pub kicked: Notify,
    /// Set while the table cannot be read or written.
    pub table_health: HealthIndicator,
    /// Set while some rows cannot run or finish without an operator.
    pub blocked_rows_health: HealthIndicator,
}

impl JobSource {
    /// Creates the source `name`, or returns `running` if `settings` and `database` are unchanged.
    pub(crate) fn new(
        name: &str,
        settings: &Jobs,
        database: &Arc<Database>,
        running: Option<&Arc<Self>>,
    ) -> Arc<Self> {
        if let Some(unchanged) = running.filter(|source| {
            source.settings == *settings && Arc::ptr_eq(&source.database, database)
        }) {
            return unchanged.clone();
        }
        let grants = CallerGrants {
            flows: settings.flows.clone(),
            acts_for_users: true,
            ..CallerGrants::default()
        };
        Arc::new(Self {
            name: name.into(),
            settings: settings.clone(),
            database: database.clone(),
            caller: Caller::new(&format!("jobs:{name}"), grants),
            kicked: Notify::new(),
            table_health: HealthIndicator::new("JOB_TABLE_FAILED", name),
            blocked_rows_health: HealthIndicator::new("JOB_ROWS_BLOCKED", name),
        })
    }
}
