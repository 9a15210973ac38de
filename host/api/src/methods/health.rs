//! Assembles the node's health report and its metrics.

use std::sync::Arc;

use assent_common::health_indicator;
use assent_engine::{Caller, Engine};
use assent_store::Store;

use crate::{
    error::Result,
    operator::{Counts, GetHealthRequest, Health, Problem},
};

/// The methods for monitoring.
pub(crate) struct HealthMethods {
    pub engine: Arc<Engine>,
    pub store: Arc<Store>,
    /// Whether the server uses TLS, and so has a certificate to report on.
    pub has_certificate: bool,
}

impl HealthMethods {
    /// Returns the node's metrics in the OpenMetrics text format.
    pub async fn render_metrics(&self) -> String {
        let engine = &self.engine;
        let health = engine.health().get_health().await;
        engine.metrics().render(&health, engine.driver_count(), self.store.clock.now())
    }

    /// Returns the status of each component, and the problems of this node and all others.
    pub async fn get_health(&self, _: &Caller, _: GetHealthRequest) -> Result<Health> {
        let health = self.engine.health().get_health().await;
        let deployment = self.engine.registry().current();
        let convert_problem = |problem: &health_indicator::Problem, node: &str| {
            let health_indicator::Problem { code, subject, detail } = problem.clone();
            Problem { code, subject, detail, node: node.into() }
        };
        let mut problems: Vec<_> =
            health.problems.iter().map(|problem| convert_problem(problem, "")).collect();
        for other_node in health.other_nodes.iter().map(|node| &node.info) {
            problems.extend(
                other_node
                    .problems
                    .iter()
                    .map(|problem| convert_problem(problem, &other_node.name)),
            );
        }
        let find_problem = |codes: &[&str], subject: &str| {
            problems
                .iter()
                .find(|problem| codes.contains(&&*problem.code) && problem.subject == subject)
        };
        let get_status = |codes: &[&str], subject: &str| {
            find_problem(codes, subject).map_or("ok", |problem| &problem.detail).to_owned()
        };
        let get_optional_status =
            |code, is_used| if is_used { get_status(&[code], "") } else { "none".into() };
        let get_participant_status =
            |name: &String| match find_problem(&["PARTICIPANT_PAUSED"], name) {
                Some(_) => "paused",
                None => find_problem(&["BREAKER_OPEN"], name).map_or("ok", |_| "failing"),
            };
        let identities = &deployment.identities;
        let is_store_up = health.transaction_counts.is_some();
        let sink_codes = ["SINK_DOWN", "SINK_BEHIND", "DEAD_LETTERS"];
        Ok(Health {
            status: match (is_store_up, problems.is_empty()) {
                (false, _) => "down".into(),
                (true, false) => "degraded".into(),
                (true, true) => "ok".into(),
            },
            store: match (is_store_up, self.engine.node().is_held()) {
                (false, _) => "down".into(),
                (true, true) => "held".into(),
                (true, false) => "ok".into(),
            },
            config: self
                .engine
                .registry()
                .get_config_error()
                .map_or("ok".into(), |reason| format!("refused: {reason}")),
            archive: get_optional_status("ARCHIVE_FAILED", self.store.archive().is_configured()),
            keys: get_status(&["KEY_MISSING", "KEY_FILE_REFUSED", "REENCRYPTION_FAILED"], ""),
            jwt: get_optional_status("JWT_KEYS_FAILED", identities.jwt.is_some()),
            redis: get_optional_status("REDIS_DOWN", identities.limiter.redis_url.is_some()),
            certificate: get_optional_status("CERTIFICATE_REFUSED", self.has_certificate),
            participants: deployment
                .participants
                .keys()
                .map(|name| (name.clone(), get_participant_status(name).into()))
                .collect(),
            jobs: deployment
                .jobs
                .keys()
                .map(|name| {
                    (name.clone(), get_status(&["JOB_TABLE_FAILED", "JOB_ROWS_BLOCKED"], name))
                })
                .collect(),
            sinks: deployment
                .sinks
                .keys()
                .map(|name| (name.clone(), get_status(&sink_codes, name)))
                .collect(),
            transactions: (health.transaction_counts).map(|counts| Counts {
                open: counts.open,
                parked: counts.parked,
                quarantined: counts.quarantined,
            }),
            nodes: 1 + health.other_nodes.len() as i64,
            problems,
        })
    }
}
