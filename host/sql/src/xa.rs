//! Prepares, lists and completes branches: XA on MySQL and MariaDB, `PREPARE TRANSACTION` on
//! PostgreSQL.
//!
//! MariaDB leaves a prepared branch attached to its connection. While that connection is closing,
//! another one's `XA COMMIT` can answer OK and do nothing. So the host keeps the connection and
//! completes the branch on it, or else waits until it has fully closed. No reply here proves a
//! commit: only the step's marker does.

use std::{collections::HashMap, sync::Arc, time::Duration};

use assent_common::lease::SendDeadline;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::{Instant, sleep},
};

use crate::{
    Branch, Connection, Dialect, Error, Fault, Rows, Settings, StepId, Value, branch,
    connection::ATTACHED_BRANCH_TIMEOUT, marker_codec::Fingerprint, pool::Pool,
    pool_options::compute_attached_limit,
};

const MAX_RECENT_BRANCHES: usize = 16_384;
/// A privilege that is revoked is noticed within this time.
const LISTING_INTERVAL: Duration = Duration::from_secs(1);
/// Covers the interval between a closing connection releasing its named lock and InnoDB detaching
/// its branch. That takes microseconds, but no client can observe its end.
const DETACH_DELAY: Duration = Duration::from_millis(250);

/// How to complete a prepared branch.
#[derive(Clone, Copy)]
pub(crate) enum Decision {
    Commit,
    Rollback,
}

/// The result of [`BranchManager::complete`].
#[derive(PartialEq)]
pub(crate) enum Completion {
    Completed,
    /// The server no longer has the branch.
    NotFound,
}

/// Runs two-phase commit on one database, and remembers the branches that this node prepared.
pub(crate) struct BranchManager {
    pool: Arc<Pool>,
    server: OnceCell<ServerInfo>,
    /// For connections that stay attached to a prepared branch.
    attached_permits: Arc<Semaphore>,
    attached_connections: Arc<Mutex<HashMap<Branch, Connection>>>,
    /// The branches that this node prepared, by request and step. It saves listing all branches.
    recent_branches: Cache<(Fingerprint, usize), Branch>,
    listed_at: Mutex<Option<Instant>>,
}

/// The properties of a server that its branches depend on.
struct ServerInfo {
    database: String,
    /// Whether a prepared branch stays attached to its connection, as on MariaDB.
    stays_attached: bool,
}

impl BranchManager {
    /// Creates the manager for `pool`. The limit on attached connections scales with `settings.pool`.
    pub fn new(pool: Arc<Pool>, settings: &Settings) -> Self {
        Self {
            pool,
            server: OnceCell::new(),
            attached_permits: Semaphore::new(compute_attached_limit(settings)).into(),
            attached_connections: Arc::default(),
            recent_branches: Cache::new(MAX_RECENT_BRANCHES),
            listed_at: Mutex::default(),
        }
    }

    /// Whether listing the branches would be cheap, or has not succeeded in `LISTING_INTERVAL`.
    pub fn should_list(&self) -> bool {
        self.recent_branches.is_empty()
            || self.listed_at.lock().is_none_or(|listed_at| listed_at.elapsed() > LISTING_INTERVAL)
    }

    /// Remembers that this node prepared `branch` for `step`.
    pub fn insert_recent(&self, step: &StepId, branch: Branch) {
        self.recent_branches.insert(step.key(), branch);
    }

    /// Removes and returns the branch that this node prepared for `step`, if it is remembered.
    pub fn take_recent(&self, step: &StepId) -> Option<Branch> {
        self.recent_branches.remove(&step.key()).map(|(_, branch)| branch)
    }

    /// Returns the database's name and XA behaviour, which are queried on first use.
    async fn get_server_info(&self) -> Result<&ServerInfo, Error> {
        if let Some(server) = self.server.get() {
            return Ok(server);
        }
        let get_text =
            |rows: Rows, column: usize| Some(rows.rows.first()?[column].as_text()?.to_owned());
        let mut connection = self.pool.acquire_reserved().await?;
        let (name_query, stays_attached) = if self.pool.dialect() == Dialect::MySql {
            let detach =
                connection.run_script("SHOW VARIABLES LIKE 'xa_detach_on_prepare'").await?;
            ("SELECT DATABASE()", get_text(detach, 1).as_deref() != Some("ON"))
        } else {
            ("SELECT current_database()", false)
        };
        let database = get_text(connection.run(name_query, &[]).await?, 0).unwrap_or_default();
        Ok(self.server.get_or_init(async || ServerInfo { database, stays_attached }).await)
    }

    /// Returns the prefix of the branch qualifiers of `installation` in this database.
    pub async fn get_owner_prefix(&self, installation: &str) -> Result<String, Error> {
        Ok(branch::format_owner_prefix(installation, &self.get_server_info().await?.database))
    }

    /// The branches that `installation` has prepared in this database, and no others.
    pub async fn list_prepared(&self, installation: &str) -> Result<Vec<Branch>, Error> {
        if self.pool.dialect() == Dialect::Sqlite {
            return Ok(Vec::new());
        }
        let owner = self.get_owner_prefix(installation).await?;
        let mut connection = self.pool.acquire_reserved().await?;
        let parse_own_branch = |row: &Vec<Value>| {
            let (global, qualifier) = match &row[..] {
                [Value::Text(gid)] => {
                    gid.split_once('/').map(|(qualifier, global)| (global, qualifier))?
                }
                [Value::Integer(1), length, _, Value::Text(xid_data)] => {
                    xid_data.split_at_checked(length.as_integer()?.try_into().ok()?)?
                }
                _ => return None,
            };
            Branch::parse(&owner, global, qualifier)
        };
        let listed = if self.pool.dialect() == Dialect::MySql {
            connection.run_script("XA RECOVER").await
        } else {
            connection
                .run("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()", &[])
                .await
        };
        let listed = listed.map_err(|error| match error.code.as_str() {
            "1227" | "1401" => error.with_remedy("grant XA_RECOVER_ADMIN to the database's user"),
            _ => error,
        });
        *self.listed_at.lock() = listed.is_ok().then(Instant::now);
        Ok(listed?.rows.iter().filter_map(parse_own_branch).collect())
    }

    /// Starts the transaction for `branch` on `connection`.
    pub async fn start(&self, connection: &mut Connection, branch: &Branch) -> Result<(), Error> {
        let lock = branch.lock_name();
        let xid = branch.xid();
        match self.pool.dialect() {
            // The lock shows other connections, even after a restart, that this one is open.
            Dialect::MySql if self.get_server_info().await?.stays_attached => {
                connection.begin_with(&format!("DO GET_LOCK({lock}, 0); XA START {xid}")).await
            }
            // Set explicitly, in case the server's default has changed since it was queried.
            Dialect::MySql => {
                connection
                    .begin_with(&format!("SET xa_detach_on_prepare = ON; XA START {xid}"))
                    .await
            }
            _ => connection.begin().await,
        }
    }

    /// Rolls back `branch`, which is open on `connection` and not yet prepared.
    pub async fn roll_back_active(&self, connection: &mut Connection, branch: &Branch) {
        if self.pool.dialect() != Dialect::MySql {
            return connection.rollback().await;
        }
        let lock = branch.lock_name();
        let xid = branch.xid();
        connection
            .rollback_with(&format!("XA END {xid}; XA ROLLBACK {xid}; DO RELEASE_LOCK({lock})"))
            .await;
    }

    /// Prepares the transaction on `connection` as `branch`. If the branch stays attached and a
    /// permit is free, the connection is kept for `ATTACHED_BRANCH_TIMEOUT` to complete it.
    pub async fn prepare(&self, mut connection: Connection, branch: Branch) -> Result<(), Error> {
        if self.pool.dialect() == Dialect::Postgres {
            // Where the prepare would silently do nothing, the savepoint returns an error.
            let sql = format!("SAVEPOINT is_sound; PREPARE TRANSACTION {}", branch.gid());
            let remedy = "raise the server's max_prepared_transactions, and restart it";
            let result = connection.end_with(&sql).await;
            connection.release();
            return result.map_err(|error| match error.code.as_str() {
                "55000" => error.with_fault(Fault::Rejected).with_remedy(remedy),
                "53200" => error.with_fault(Fault::Unavailable).with_remedy(remedy),
                _ => error,
            });
        }
        let xid = branch.xid();
        let stays_attached = self.get_server_info().await?.stays_attached;
        connection.holds_branch = stays_attached;
        connection.end_with(&format!("XA END {xid}; XA PREPARE {xid}")).await?;
        if stays_attached && let Ok(permit) = self.attached_permits.clone().try_acquire_owned() {
            connection.permit = permit;
            self.attached_connections.lock().insert(branch.clone(), connection);
            let attached = Arc::downgrade(&self.attached_connections);
            tokio::spawn(async move {
                sleep(ATTACHED_BRANCH_TIMEOUT).await;
                attached.upgrade().map(|attached| attached.lock().remove(&branch));
            });
        } else if !stays_attached {
            connection.release();
        }
        Ok(())
    }

    /// Commits or rolls back the prepared `branch`, by `decision`. Sends nothing after `send_by`.
    pub async fn complete(
        &self,
        branch: &Branch,
        decision: Decision,
        send_by: Option<SendDeadline>,
    ) -> Result<Completion, Error> {
        let verb = match decision {
            Decision::Commit => "COMMIT",
            Decision::Rollback => "ROLLBACK",
        };
        let lock = branch.lock_name();
        let xid = branch.xid();
        let attached = self.attached_connections.lock().remove(branch);
        let (mut connection, sql) = match (attached, self.pool.dialect()) {
            (Some(connection), _) => {
                (connection, format!("XA {verb} {xid}; DO RELEASE_LOCK({lock})"))
            }
            (None, Dialect::MySql) => {
                self.wait_until_detached(branch).await?;
                (self.pool.acquire_reserved().await?, format!("XA {verb} {xid}"))
            }
            (None, _) => {
                (self.pool.acquire_reserved().await?, format!("{verb} PREPARED {}", branch.gid()))
            }
        };
        connection.send_by = send_by;
        match connection.run_script(&sql).await {
            Ok(_) => {
                connection.holds_branch = false;
                connection.release();
                Ok(Completion::Completed)
            }
            Err(error) if ["1397", "1402", "42704"].contains(&error.code.as_str()) => {
                Ok(Completion::NotFound)
            }
            Err(error) => Err(error),
        }
    }

    /// Waits until `branch` is detached from the connection that prepared it. Fails with
    /// `BRANCH_ATTACHED` if that connection is still open.
    async fn wait_until_detached(&self, branch: &Branch) -> Result<(), Error> {
        if !self.get_server_info().await?.stays_attached {
            return Ok(());
        }
        let query = format!("SELECT IS_FREE_LOCK({})", branch.lock_name());
        let lock_status = self.pool.acquire_reserved().await?.run_script(&query).await?;
        if lock_status.rows != [[Value::Integer(1)]] {
            let message = "the connection that prepared the branch is still open";
            return Err(Error::new(Fault::Contended, "BRANCH_ATTACHED", message));
        }
        sleep(DETACH_DELAY).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use assent_protocol::TransactionId;

    #[tokio::test(start_paused = true)]
    async fn busy_database_is_listed_again_after_the_interval() {
        let settings = toml::from_str("url = 'sqlite:unused'").unwrap();
        let pool = Pool::new("test", "sqlite:unused", &settings).unwrap();
        let xa = BranchManager::new(pool.into(), &settings);
        let transaction = TransactionId::from_stored("id".into());
        *xa.listed_at.lock() = Some(Instant::now());
        assert!(xa.should_list(), "nothing is prepared, so it is cheap");

        let branch = Branch::new(branch::format_owner_prefix("ours", "app"), &transaction, 0, 1);
        xa.recent_branches.insert((Fingerprint::default(), 0), branch);
        assert!(!xa.should_list());
        sleep(LISTING_INTERVAL + Duration::from_millis(1)).await;
        assert!(xa.should_list());
    }
}
