//! Connects the components of one node, and starts and stops their tasks.

use std::sync::Arc;

use assent_common::supervisor::supervise;
use assent_config::Config;
use assent_store::{Store, retry_transient};
use futures_util::future::BoxFuture;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    admission::Admission,
    audit::AuditLog,
    cluster::{ClusterSettings, Heartbeat, KeyRotation, LocalNode, Membership, Pauses, Takeover},
    deployment::Registry,
    dispatch::Dispatcher,
    driver::{DriverContext, DriverTable},
    health::HealthMonitor,
    maintenance::{DatabaseMaintenance, MarkerPruner, RetentionTask, XaRecovery, scan_locks},
    publisher::Publisher,
    reader::TransactionReader,
    recovery::{Reconciler, StoreRecovery},
    repairs::Repairs,
    requests::Requests,
    scheduling::{Backlog, LockUpdates, QueueTable, Scheduler},
    subscriptions::Subscriptions,
    telemetry::{Metrics, Telemetry, Traces},
    watch::{EventStream, Watchers},
};

/// One node of the coordinator. It owns the components, and callers use them through it.
pub struct Engine {
    node: Arc<LocalNode>,
    membership: Arc<Membership>,
    cluster_settings: Arc<ClusterSettings>,
    registry: Arc<Registry>,
    requests: Arc<Requests>,
    repairs: Arc<Repairs>,
    event_stream: Arc<EventStream>,
    pauses: Arc<Pauses>,
    key_rotation: Arc<KeyRotation>,
    store_recovery: Arc<StoreRecovery>,
    reconciler: Arc<Reconciler>,
    audit_log: Arc<AuditLog>,
    health: Arc<HealthMonitor>,
    database_maintenance: Arc<DatabaseMaintenance>,
    store: Arc<Store>,
    telemetry: Arc<Telemetry>,
    drivers: Arc<DriverTable>,
    reader: Arc<TransactionReader>,
    heartbeat: Arc<Heartbeat>,
    takeover: Arc<Takeover>,
    scheduler: Arc<Scheduler>,
    backlog: Arc<Backlog>,
    lock_updates: Arc<LockUpdates>,
    retention: Arc<RetentionTask>,
    /// Cancelled when shutdown ends, which stops the background tasks.
    stopped: CancellationToken,
}

impl Engine {
    /// Joins the cluster and starts the background tasks. `name` identifies the node in
    /// `assent nodes`. With `is_paused`, the node only serves reads.
    pub fn start(
        store: Arc<Store>,
        registry: Registry,
        config: &Config,
        name: String,
        is_paused: bool,
    ) -> BoxFuture<'_, anyhow::Result<Arc<Self>>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let engine = Arc::new(Self::new(store, registry.into(), config, name, is_paused)?);
            retry_transient(|| engine.store.continuity().verify()).await?;
            retry_transient(|| engine.cluster_settings.refresh()).await?;
            let mut heartbeat_state = retry_transient(|| engine.heartbeat.join_cluster()).await?;
            engine.spawn_task("lease", move |engine| {
                engine.heartbeat.clone().run(std::mem::take(&mut heartbeat_state))
            });
            engine.spawn_component_tasks();
            Ok(engine)
        })
    }

    /// Creates the components, each after those that it uses. Fails if `config.traces` is invalid.
    fn new(
        store: Arc<Store>,
        registry: Arc<Registry>,
        config: &Config,
        name: String,
        is_paused: bool,
    ) -> anyhow::Result<Self> {
        let traces = Traces::new(config.traces.as_ref(), &name)?;
        let telemetry = Arc::new(Telemetry { metrics: Metrics::default(), traces });
        let stopped = CancellationToken::new();
        let watchers = Arc::new(Watchers::default());
        let queues = Arc::new(QueueTable::default());
        let node_info_changed = Arc::new(Notify::new());
        let settings = ClusterSettings::new(&store, &queues, &node_info_changed);
        let node = LocalNode::new(&store, &settings, &node_info_changed, name, is_paused);
        let membership = Membership::new(&store, &node);
        let audit_log = AuditLog::new(&store, &node);

        let admission = Arc::new(Admission::new(&config.server));
        let subscriptions = Subscriptions::new(stopped.clone());
        let are_ids_permanent = config.retention.tombstones.is_none();
        let reader = TransactionReader::new(&store, &subscriptions, are_ids_permanent);
        let publisher = Publisher::new(&membership, &registry, &subscriptions, &telemetry);
        let dispatcher = Dispatcher::new(&store, &node, &settings, &registry, &queues, &telemetry);
        let drivers = DriverTable::new(DriverContext {
            store: store.clone(),
            node: node.clone(),
            settings: settings.clone(),
            registry: registry.clone(),
            queues: queues.clone(),
            dispatcher: dispatcher.clone(),
            publisher: publisher.clone(),
        });
        let requests = Arc::new(Requests {
            store: store.clone(),
            node: node.clone(),
            registry: registry.clone(),
            admission: admission.clone(),
            drivers: drivers.clone(),
            subscriptions: subscriptions.clone(),
            reader: reader.clone(),
            publisher: publisher.clone(),
            telemetry: telemetry.clone(),
        });

        let scheduler = Scheduler::new(&store, &node, &membership, &admission, &drivers);
        let lock_updates = LockUpdates::new(&store, &node, &admission, &drivers);
        let backlog = Arc::new(Backlog {
            store: store.clone(),
            node: node.clone(),
            settings: settings.clone(),
            membership: membership.clone(),
            registry: registry.clone(),
            admission: admission.clone(),
            queues: queues.clone(),
            scheduler: scheduler.clone(),
        });

        let store_recovery = StoreRecovery::new(&store, &node, &membership, &audit_log);
        let reconciler =
            Reconciler::new(&store, &node, &audit_log, &store_recovery, &dispatcher, &requests);
        let repairs =
            Repairs::new(&store, &node, &registry, &audit_log, &store_recovery, &reader, &requests);
        let event_stream = EventStream::new(&store, &node, &membership, &watchers, &requests);
        let pauses = Pauses::new(&store, &settings, &membership, &registry, &audit_log);
        let key_rotation = KeyRotation::new(&store, &node, &settings, &membership, &audit_log);

        let retention = RetentionTask::new(&store, &membership, config.retention.clone());
        let xa_recovery = XaRecovery::new(&store, &node, &reader, &registry.marker_codec);
        let marker_pruner = MarkerPruner::new(&store, &node, &membership, &registry.marker_codec);
        let database_maintenance =
            DatabaseMaintenance::new(&node, &registry, &xa_recovery, &marker_pruner);

        let health = HealthMonitor::new(
            &store,
            &node,
            &settings,
            &registry,
            &key_rotation,
            &retention,
            &store_recovery,
        );
        let takeover = Takeover::new(&store, &scheduler);
        let heartbeat = Arc::new(Heartbeat {
            store: store.clone(),
            node: node.clone(),
            settings: settings.clone(),
            membership: membership.clone(),
            registry: registry.clone(),
            reader: reader.clone(),
            watchers: watchers.clone(),
            health: health.clone(),
            key_rotation: key_rotation.clone(),
            store_recovery: store_recovery.clone(),
            takeover: takeover.clone(),
        });
        Ok(Self {
            node,
            membership,
            cluster_settings: settings,
            registry,
            requests,
            repairs,
            event_stream,
            pauses,
            key_rotation,
            store_recovery,
            reconciler,
            audit_log,
            health,
            database_maintenance,
            store,
            telemetry,
            drivers,
            reader,
            heartbeat,
            takeover,
            scheduler,
            backlog,
            lock_updates,
            retention,
            stopped,
        })
    }

    /// Spawns every background task of the components but the heartbeat.
    fn spawn_component_tasks(self: &Arc<Self>) {
        self.spawn_task("timers", |engine| engine.scheduler.clone().run());
        self.spawn_task("backlog", |engine| engine.backlog.clone().run());
        self.spawn_task("locks", |engine| engine.lock_updates.clone().run());
        self.spawn_task("cluster-settings", |engine| engine.cluster_settings.clone().run());
        self.spawn_task("key-rotation", |engine| engine.key_rotation.clone().run());
        self.spawn_task("watches", |engine| {
            engine.event_stream.clone().forward_events_to_watchers()
        });
        self.spawn_task("lock-scan", |engine| scan_locks(engine.store.clone()));
        self.spawn_task("config-audit", |engine| {
            engine.audit_log.clone().audit_configs(engine.registry.clone())
        });
        self.spawn_task("refusal-audit", |engine| engine.audit_log.clone().audit_refusals());
        self.spawn_task("versions", |engine| async move {
            engine.registry.collect_unused_versions().await
        });
        if self.store.is_shared() {
            self.spawn_task("takeover", |engine| engine.takeover.clone().run());
            self.spawn_task("followers", |engine| engine.reader.clone().poll_remote_changes());
        }
        self.spawn_task("retention", |engine| engine.retention.clone().run());
    }

    /// Runs the future that `create_task` returns until the engine has stopped, and a new one after
    /// each panic. `name` identifies the task in the log and the health report.
    pub fn spawn_task<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        name: &'static str,
        mut create_task: impl FnMut(Arc<Self>) -> F + Send + 'static,
    ) {
        let engine = self.clone();
        let task = supervise(name, move || create_task(engine.clone()));
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    /// Stops starting calls, and waits until the replies to the calls in flight are stored.
    pub async fn drain_drivers(&self) {
        self.node.stopping.cancel();
        self.node.request_heartbeat();
        self.drivers.drain().await;
    }

    /// Stops the background tasks and releases the lease, and with it any transactions that
    /// [`Self::drain_drivers`] did not finish.
    pub fn stop(&self) -> BoxFuture<'_, ()> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            self.node.stopping.cancel();
            self.stopped.cancel();
            let lease = self.node.lease();
            lease.set_expiry(Instant::now());
            // If this fails, the lease expires by itself.
            let _ = self.store.nodes().deregister(lease.node).await;
            // If this fails, the counts are lost.
            let _ = self.audit_log.flush_refusals().await;
            self.telemetry.traces.flush();
        })
    }

    /// The number of transactions that have a driver on this node.
    pub fn driver_count(&self) -> usize {
        self.drivers.count()
    }

    /// This node's counters and histograms.
    pub fn metrics(&self) -> &Metrics {
        &self.telemetry.metrics
    }

    /// This node's name, lease and readiness.
    pub fn node(&self) -> &Arc<LocalNode> {
        &self.node
    }

    /// The cluster's nodes, and this node's shard.
    pub fn membership(&self) -> &Arc<Membership> {
        &self.membership
    }

    /// The paused participants and the data keys.
    pub fn cluster_settings(&self) -> &Arc<ClusterSettings> {
        &self.cluster_settings
    }

    /// The running deployment and its versions.
    pub fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    /// Creates, reads and decides transactions.
    pub fn requests(&self) -> &Arc<Requests> {
        &self.requests
    }

    /// Executes operators' repairs.
    pub fn repairs(&self) -> &Arc<Repairs> {
        &self.repairs
    }

    /// Streams events to callers.
    pub fn event_stream(&self) -> &Arc<EventStream> {
        &self.event_stream
    }

    /// Pauses and resumes participants.
    pub fn pauses(&self) -> &Arc<Pauses> {
        &self.pauses
    }

    /// Rotates the data key.
    pub fn key_rotation(&self) -> &Arc<KeyRotation> {
        &self.key_rotation
    }

    /// Holds the store, confirms its server and ends its recovery.
    pub fn store_recovery(&self) -> &Arc<StoreRecovery> {
        &self.store_recovery
    }

    /// Reconciles a held store's open transactions.
    pub fn reconciler(&self) -> &Arc<Reconciler> {
        &self.reconciler
    }

    /// Audits operator actions and refused requests.
    pub fn audit_log(&self) -> &Arc<AuditLog> {
        &self.audit_log
    }

    /// Builds health reports.
    pub fn health(&self) -> &Arc<HealthMonitor> {
        &self.health
    }

    /// Maintains participants' databases. The caller spawns its task.
    pub fn database_maintenance(&self) -> &Arc<DatabaseMaintenance> {
        &self.database_maintenance
    }
}
