//! Queries the components and the store for their problems.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use assent_common::{
    health_indicator::{HealthIndicator, Problem},
    supervisor::list_recent_panics,
    text::format_count,
};
use assent_protocol::check_name;
use assent_store::{MAX_REPORTED_ROWS, SinkBacklog, Store, WATCH_SINK_PREFIX};
use futures_util::future::BoxFuture;

use crate::{
    cluster::{ClusterSettings, KeyRotation, LocalNode, Node},
    deployment::Registry,
    health::Health,
    maintenance::RetentionTask,
    recovery::StoreRecovery,
};

/// Age of a sink's oldest undelivered event above which `SINK_BEHIND` is reported.
const MAX_SINK_LAG: Duration = Duration::from_secs(60);

/// Builds health reports.
pub struct HealthMonitor {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    settings: Arc<ClusterSettings>,
    registry: Arc<Registry>,
    key_rotation: Arc<KeyRotation>,
    retention: Arc<RetentionTask>,
    store_recovery: Arc<StoreRecovery>,
    /// Set by the API server while it cannot load its TLS certificate.
    pub certificate_health: HealthIndicator,
}

impl HealthMonitor {
    pub(crate) fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        settings: &Arc<ClusterSettings>,
        registry: &Arc<Registry>,
        key_rotation: &Arc<KeyRotation>,
        retention: &Arc<RetentionTask>,
        store_recovery: &Arc<StoreRecovery>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            settings: settings.clone(),
            registry: registry.clone(),
            key_rotation: key_rotation.clone(),
            retention: retention.clone(),
            store_recovery: store_recovery.clone(),
            certificate_health: HealthIndicator::new("CERTIFICATE_REFUSED", ""),
        })
    }

    /// Lists the problems that this node knows of without querying the store.
    pub(crate) fn list_local_problems(&self) -> Vec<Problem> {
        let deployment = self.registry.current();
        let indicators = [
            &self.retention.health,
            &self.settings.key_file_health,
            &self.key_rotation.health,
            &self.certificate_health,
            &self.registry.restart_health,
            &deployment.identities.limiter.health,
        ];
        let indicators = (indicators.into_iter())
            .chain(deployment.identities.jwt.iter().map(|verifier| &*verifier.health))
            .chain(
                deployment
                    .jobs
                    .values()
                    .flat_map(|source| [&source.table_health, &source.blocked_rows_health]),
            )
            .chain(deployment.sinks.values().map(|sink| &sink.health));
        let mut problems: Vec<_> = indicators.filter_map(HealthIndicator::get_problem).collect();
        problems.extend(self.store.get_damage_log().list_problems());
        let failing_participants =
            deployment.participants.values().filter(|participant| participant.is_breaker_open());
        problems.extend(failing_participants.map(|participant| {
            Problem::new("BREAKER_OPEN", &participant.name, "the participant keeps failing")
        }));
        problems.extend(list_recent_panics());
        if self.registry.config_error.lock().is_some() {
            problems.push(Problem::new("CONFIG_REFUSED", "", "the old config keeps serving"));
        }
        if self.node.is_paused {
            problems.push(Problem::new("NODE_PAUSED", "", "this node drives no transactions"));
        }
        if self.settings.is_key_missing() {
            problems.push(Problem::new(
                "KEY_MISSING",
                "",
                format!("this node lacks the data key {}", self.settings.current().keys.current),
            ));
        }
        problems
    }

    /// Builds the health report. An unreachable store is reported as `STORE_DOWN`.
    pub fn get_health(&self) -> BoxFuture<'_, Health> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let mut report = Health { problems: self.list_local_problems(), ..Health::default() };
            report.problems.extend(self.store_recovery.get_continuity_problem());
            let store_state = async {
                tokio::try_join!(
                    self.store.transactions().count(),
                    self.store.outbox().list_sink_backlogs(),
                    self.store.nodes().list()
                )
            };
            // The writer stops while the store is held, but then the store itself is not at fault.
            let is_reachable = self.node.is_store_reachable()
                || self.node.is_held() && self.node.lease().is_valid();
            let store_state = if is_reachable { store_state.await.ok() } else { None };
            if let Some((transaction_counts, ..)) = &store_state {
                for problem in
                    report.problems.iter_mut().filter(|problem| problem.code == "BREAKER_OPEN")
                {
                    let count = transaction_counts.count_queued(&problem.subject);
                    problem.detail +=
                        &format!("; queued for it: {}", format_count(count, "transaction"));
                }
            }
            let mut add_problem = |code, subject: &str, detail| {
                report.problems.push(Problem::new(code, subject, detail))
            };
            let Some((transaction_counts, mut backlogs, nodes)) = store_state else {
                add_problem("STORE_DOWN", "", "the store accepts no writes from this node".into());
                return report;
            };
            for (code, count) in [
                ("PARKED", transaction_counts.parked),
                ("QUARANTINED", transaction_counts.quarantined),
            ] {
                if count > 0 {
                    add_problem(code, "", format_count(count, "transaction"));
                }
            }
            if self.store.has_only_asynchronous_standbys().await.unwrap_or(false) {
                add_problem(
                    "STANDBY_ASYNCHRONOUS",
                    "",
                    "a failover can lose the latest commits".into(),
                );
            }
            for name in self
                .settings
                .current()
                .paused_participants
                .iter()
                .filter(|name| check_name(name).is_ok())
            {
                add_problem(
                    "PARTICIPANT_PAUSED",
                    name,
                    format!(
                        "{} transactions wait for a pause to end",
                        transaction_counts.count_queued(name)
                    ),
                );
            }
            let deployment = self.registry.current();
            backlogs.retain(|name, _| !name.starts_with(WATCH_SINK_PREFIX));
            let damaged_rows = self.list_damaged_rows(&backlogs);
            backlogs.retain(|name, _| check_name(name).is_ok());
            for (name, backlog) in &backlogs {
                let SinkBacklog { pending_count, oldest_pending_at, dead_letter_count, .. } =
                    backlog;
                if !deployment.sinks.contains_key(name) {
                    add_problem(
                        "SINK_REMOVED",
                        name,
                        format!("{} events are kept for it", pending_count + dead_letter_count),
                    );
                    continue;
                }
                if let Some(since) = oldest_pending_at
                    .filter(|time| self.store.clock.now().duration_since(*time) > MAX_SINK_LAG)
                {
                    add_problem(
                        "SINK_BEHIND",
                        name,
                        format!("{pending_count} events wait, the oldest since {since}"),
                    );
                }
                if *dead_letter_count > 0 {
                    add_problem(
                        "DEAD_LETTERS",
                        name,
                        format!("{dead_letter_count} events were rejected"),
                    );
                }
            }
            for name in deployment.sinks.keys() {
                backlogs.entry(name.clone()).or_default();
            }
            let other_nodes = nodes.iter().filter(|row| row.id != self.node.lease().node);
            let other_nodes: Vec<_> =
                other_nodes.map(|row| Node::from_row(row, &transaction_counts)).collect();
            if let Some(other_node) =
                other_nodes.iter().find(|node| node.info.config_digest != deployment.digest)
            {
                add_problem(
                    "CONFIG_DIFFERS",
                    "",
                    format!(
                        "{} runs another config than {}",
                        other_node.info.name,
                        self.node.name()
                    ),
                );
            }
            report.problems.extend(damaged_rows);
            Health { transaction_counts: Some(transaction_counts), backlogs, other_nodes, ..report }
        })
    }

    /// Lists the damaged rows of `assent_pauses`, and those of `assent_outbox` in `backlogs`.
    fn list_damaged_rows(&self, backlogs: &BTreeMap<String, SinkBacklog>) -> Vec<Problem> {
        let damage_log = self.store.get_damage_log();
        let mut problems = Vec::new();
        for name in self
            .settings
            .current()
            .paused_participants
            .iter()
            .filter(|name| check_name(name).is_err())
        {
            let consequence = "its `participant` is damaged, so that participant is not paused";
            problems.push(damage_log.create_problem("assent_pauses", name, consequence));
        }
        for (name, backlog) in backlogs {
            let (key, consequence) = match &backlog.first_damaged_position {
                _ if check_name(name).is_err() => {
                    (name.clone(), "its `sink` is damaged, so its events are not sent")
                }
                Some(position) => (format!("{name}/{position}"), "its events are not sent"),
                None => continue,
            };
            problems.push(damage_log.create_problem("assent_outbox", &key, consequence));
        }
        problems.truncate(MAX_REPORTED_ROWS);
        problems
    }
}
