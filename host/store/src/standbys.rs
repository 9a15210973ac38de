//! Whether a failover to a standby of the store's server could lose commits.

use assent_sql::Dialect;

use crate::{error::Result, pool::Pools};

/// Physical standbys. A role without `pg_read_all_stats` sees a null `state` and `sync_state`.
const POSTGRES_QUERY: &str = "SELECT COUNT(*), COUNT(*) FILTER (WHERE
        COALESCE(sync_state IN ('sync', 'quorum'), current_setting('synchronous_standby_names') <> ''))
    FROM pg_stat_replication
    WHERE state IS DISTINCT FROM 'backup' AND application_name <> 'pg_basebackup'
        AND pid NOT IN (SELECT active_pid FROM pg_replication_slots
                        WHERE slot_type = 'logical' AND active_pid IS NOT NULL)";

/// Other users' threads are listed only for a user with the `PROCESS` privilege.
const MYSQL_REPLICA_QUERY: &str =
    "SELECT COUNT(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
const MYSQL_SEMI_SYNC_QUERY: &str = "SHOW GLOBAL STATUS
    WHERE variable_name IN ('Rpl_semi_sync_master_status', 'Rpl_semi_sync_source_status')";

/// Whether the server of `pools` has standbys, and waits for none before it acknowledges a commit.
pub(crate) async fn has_only_asynchronous_standbys(pools: &Pools) -> Result<bool> {
    let readers = &pools.readers;
    Ok(match pools.dialect {
        Dialect::Sqlite => false,
        Dialect::Postgres => {
            let counts = readers.query_rows::<(i64, i64)>(POSTGRES_QUERY, &[]).await?;
            counts.iter().any(|&(standbys, synchronous)| standbys > 0 && synchronous == 0)
        }
        Dialect::MySql => {
            let replica_count =
                readers.get().await?.query_integer(MYSQL_REPLICA_QUERY, &[]).await?;
            replica_count > 0 && {
                let statuses = readers.query_rows::<(String, String)>(MYSQL_SEMI_SYNC_QUERY, &[]);
                statuses.await?.iter().all(|(_, value)| value != "ON")
            }
        }
    })
}
