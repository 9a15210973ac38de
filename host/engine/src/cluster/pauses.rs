//! Operators' pauses of participants, and the reasons why a participant gets no calls.

use std::sync::{Arc, OnceLock};

use assent_protocol::{ValidationError, format_unknown_name};
use assent_store::Store;
use futures_util::future::BoxFuture;
use serde_json::json;

use crate::{
    Error,
    access::Caller,
    audit::AuditLog,
    cluster::{ClusterSettings, Membership},
    deployment::Registry,
};

/// Pauses and resumes participants on all nodes.
pub struct Pauses {
    store: Arc<Store>,
    settings: Arc<ClusterSettings>,
    membership: Arc<Membership>,
    registry: Arc<Registry>,
    audit_log: Arc<AuditLog>,
}

impl Pauses {
    pub(crate) fn new(
        store: &Arc<Store>,
        settings: &Arc<ClusterSettings>,
        membership: &Arc<Membership>,
        registry: &Arc<Registry>,
        audit_log: &Arc<AuditLog>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            settings: settings.clone(),
            membership: membership.clone(),
            registry: registry.clone(),
            audit_log: audit_log.clone(),
        })
    }

    /// Pauses or resumes `participant` and audits `reason`. Returns once every node has
    /// acknowledged the change. Calls that are already in flight still complete.
    pub fn set_participant_paused<'a>(
        &'a self,
        caller: &'a Caller,
        participant: &'a str,
        is_paused: bool,
        reason: &'a str,
    ) -> BoxFuture<'a, Result<(), Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let deployment = self.registry.current();
            let name = participant.to_owned();
            if !deployment.participants.contains_key(&name)
                && !self.settings.current().paused_participants.contains(&name)
            {
                return Err(ValidationError::new(
                    "participant",
                    format_unknown_name(&name, &deployment.participants),
                )
                .into());
            }
            let event = if is_paused { "participant_paused" } else { "participant_resumed" };
            self.audit_log
                .audit_operator_action(caller, event, reason, json!({ "participant": name }))
                .await?;
            self.store.pauses().set_paused(participant, is_paused).await?;
            self.settings.refresh().await?;
            self.membership
                .wait_for_all_nodes(|node| node.paused_participants.contains(&name) == is_paused)
                .await
        })
    }

    /// Returns a function that says why calls to a participant are blocked on this node, as text to
    /// follow its name, such as "is paused", or `None` if they are not blocked. It reads the
    /// settings and the deployment once, on first use.
    pub fn create_outage_lookup(&self) -> impl Fn(&str) -> Option<&'static str> {
        let state = OnceLock::new();
        move |participant| {
            let (settings, deployment) =
                state.get_or_init(|| (self.settings.current(), self.registry.current()));
            if settings.paused_participants.iter().any(|name| name == participant) {
                return Some("is paused");
            }
            let is_failing = deployment.participants.get(participant)?.is_breaker_open();
            is_failing.then_some("keeps failing, so its circuit breaker is open")
        }
    }
}
