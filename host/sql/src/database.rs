//! One configured database: its connection pool, and the state that its steps share.

use std::{collections::BTreeMap, sync::Arc};

use assent_common::lease::SendDeadline;
use assent_protocol::Timestamp;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::{
    Branch, Connection, Dialect, Error, Listener, MarkerCodec, Settings, StepId, branch_marker,
    coverage::Coverage,
    marker_codec::MarkerState,
    pool::Pool,
    pool_options::ACQUIRE_TIMEOUT,
    storage_engines::StorageEngineCheck,
    xa::{BranchManager, Completion, Decision},
};

/// Databases by their names in the config.
pub type Databases = BTreeMap<String, Arc<Database>>;

/// One `[databases.NAME]` entry, with its connection pool.
pub struct Database {
    pub name: String,
    pub settings: Settings,
    url: Arc<str>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) branches: BranchManager,
    pub(crate) coverage: Coverage,
    pub(crate) storage_engines: StorageEngineCheck,
}

impl Database {
    /// Creates the pool for the entry `name` without connecting, or returns `existing` if its
    /// settings and URL are unchanged. The error never quotes the URL.
    pub fn open(
        name: &str,
        settings: &Settings,
        existing: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>, String> {
        let url = settings.url.read()?;
        if let Some(unchanged) =
            existing.filter(|database| database.settings == *settings && database.url == url)
        {
            return Ok(unchanged.clone());
        }
        let pool = Arc::new(Pool::new(name, &url, settings)?);
        Ok(Arc::new(Self {
            name: name.into(),
            settings: settings.clone(),
            url,
            branches: BranchManager::new(pool.clone(), settings),
            coverage: Coverage::new(name),
            storage_engines: StorageEngineCheck::new(pool.clone()),
            pool,
        }))
    }

    /// The SQL dialect, which the URL's scheme selects.
    pub fn dialect(&self) -> Dialect {
        self.pool.dialect()
    }

    /// Returns a connection from the configured pool, or `POOL_BUSY` if none is free in time.
    pub async fn acquire(&self) -> Result<Connection, Error> {
        self.pool.acquire(ACQUIRE_TIMEOUT).await
    }

    /// Subscribes to the `NOTIFY` channel `channel`. `None` unless this is PostgreSQL.
    pub async fn listen(&self, channel: &str) -> Result<Option<Listener>, Error> {
        self.pool.listen(channel).await
    }
}

// The entry points of branch recovery. Boxed, so that their code is generated only in this crate.
impl Database {
    /// Creates the marker table and records `now`, the store's time, in it for the installation of
    /// `codec`. The first step would do so too, but a crash during that step could leave it in
    /// doubt on an unregistered database.
    pub fn register_early<'a>(
        &'a self,
        codec: &'a MarkerCodec,
        now: Timestamp,
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let clock = (now, Instant::now());
            if self.coverage.is_registered() {
                return Ok(());
            }
            self.coverage.register(&mut self.pool.acquire_reserved().await?, codec, clock).await
        })
    }

    /// The branches that `installation` has prepared in this database, and no others.
    pub fn list_prepared_branches<'a>(
        &'a self,
        installation: &'a str,
    ) -> BoxFuture<'a, Result<Vec<Branch>, Error>> {
        Box::pin(self.branches.list_prepared(installation))
    }

    /// Whether `branch` was prepared for another request with the transaction id of `step`.
    pub fn is_foreign_branch<'a>(
        &'a self,
        step: &'a StepId,
        branch: &'a Branch,
    ) -> BoxFuture<'a, Result<bool, Error>> {
        Box::pin(async move {
            let marker_state = branch_marker::read_marker(&self.pool, step, branch).await?;
            Ok(matches!(marker_state, MarkerState::Foreign))
        })
    }

    /// Commits the prepared `branch` if `commit` is set, and otherwise rolls it back. Sends nothing
    /// after `send_by`. Returns `false` if the server no longer has the branch.
    pub fn complete_branch<'a>(
        &'a self,
        branch: &'a Branch,
        commit: bool,
        send_by: Option<SendDeadline>,
    ) -> BoxFuture<'a, Result<bool, Error>> {
        Box::pin(async move {
            let decision = if commit { Decision::Commit } else { Decision::Rollback };
            Ok(self.branches.complete(branch, decision, send_by).await? == Completion::Completed)
        })
    }
}
