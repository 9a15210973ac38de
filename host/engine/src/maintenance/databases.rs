//! Schedules branch recovery and marker pruning for each database that a participant may use.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{MarkerPruner, XaRecovery, marker_pruning::get_prune_interval};
use crate::{cluster::LocalNode, deployment::Registry};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The latest task of one kind for each database, and when it began.
#[derive(Default)]
struct TaskSchedule(HashMap<String, (Instant, JoinHandle<()>)>);

impl TaskSchedule {
    /// Spawns `task` for database `name`, unless the last still runs or began within `interval`.
    fn spawn_if_due(
        &mut self,
        name: &str,
        interval: Duration,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let latest = self.0.get(name);
        if latest
            .is_none_or(|(started_at, task)| task.is_finished() && started_at.elapsed() >= interval)
        {
            self.0.insert(name.into(), (Instant::now(), tokio::spawn(task)));
        }
    }
}

/// Runs the periodic tasks of participants' databases.
pub struct DatabaseMaintenance {
    node: Arc<LocalNode>,
    registry: Arc<Registry>,
    xa_recovery: Arc<XaRecovery>,
    marker_pruner: Arc<MarkerPruner>,
}

impl DatabaseMaintenance {
    pub(crate) fn new(
        node: &Arc<LocalNode>,
        registry: &Arc<Registry>,
        xa_recovery: &Arc<XaRecovery>,
        marker_pruner: &Arc<MarkerPruner>,
    ) -> Arc<Self> {
        Arc::new(Self {
            node: node.clone(),
            registry: registry.clone(),
            xa_recovery: xa_recovery.clone(),
            marker_pruner: marker_pruner.clone(),
        })
    }

    /// Periodically recovers branches and prunes markers in each database that is granted to a
    /// participant, until the engine stops.
    pub fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let mut recovery_tasks = TaskSchedule::default();
            let mut prune_tasks = TaskSchedule::default();
            while !self.node.is_stopping() {
                if self.node.can_maintain_databases() {
                    // Scoped to this block, because a deployment keeps its versions loaded.
                    let deployment = self.registry.current();
                    let granted_databases = deployment
                        .participants
                        .values()
                        .flat_map(|participant| &participant.config.databases);
                    for name in granted_databases.collect::<HashSet<_>>() {
                        let database = &deployment.databases[name];
                        let recovery =
                            self.xa_recovery.clone().recover_database_branches(database.clone());
                        recovery_tasks.spawn_if_due(
                            name,
                            database.settings.sweep_every(),
                            recovery,
                        );
                        let prune = self.marker_pruner.clone().prune_and_log(database.clone());
                        prune_tasks.spawn_if_due(name, get_prune_interval(database), prune);
                    }
                }
                sleep(POLL_INTERVAL).await;
            }
        })
    }
}
