//! A participant of a deployment, and the pinning of steps to its version.

use std::{sync::Arc, time::Duration};

use assent_capabilities::{Grants, LoadedAdapter};
use assent_common::tls::TlsMaterial;
use assent_protocol::{PinnedParticipant, Step, ValidationError, suggest_name};

use super::Version;
use crate::limiter::CallLimiter;

/// A deployed participant: its config, grants, current version and call limiter.
pub struct Participant {
    pub name: Arc<String>,
    pub config: assent_config::Participant,
    pub grants: Arc<Grants>,
    pub(crate) version: Arc<Version>,
    pub(crate) limiter: Arc<CallLimiter>,
    pub(super) tls: TlsMaterial,
}

impl Participant {
    /// The adapter of the participant's current version.
    pub fn adapter(&self) -> &dyn LoadedAdapter {
        self.version.adapter.get().expect("a deployed version is loaded").as_ref()
    }

    /// Whether a circuit breaker of the participant is open on this node.
    pub fn is_breaker_open(&self) -> bool {
        self.limiter.is_breaker_open()
    }

    /// Pins `step` to the current version and retry policy. Fails if the adapter lacks the step's
    /// operation or mode, or may not reach its `endpoint_url`.
    pub fn pin_step(&self, step: &Step) -> Result<PinnedParticipant, ValidationError> {
        let name = &self.name;
        let description = self.adapter().description();
        let operation = description.find_operation(&step.operation).ok_or_else(|| {
            let operation_names =
                description.operations.iter().filter_map(|operation| operation.name.as_deref());
            let hint = suggest_name(&step.operation, operation_names);
            ValidationError::new(
                "operation",
                format!("{name} has no operation named {:?}; {hint}", step.operation),
            )
        })?;
        if !operation.modes.contains(&step.mode) {
            let modes: Vec<_> = operation.modes.iter().map(ToString::to_string).collect();
            let problem =
                format!("{name} cannot run this as {}; use {}", step.mode, modes.join(" or "));
            return Err(ValidationError::new("mode", problem));
        }
        if let Some(url) = &step.endpoint_url {
            self.grants
                .egress
                .check_url(url, name)
                .map_err(|problem| ValidationError::new("endpoint_url", problem))?;
        }
        let idempotent = operation.idempotent.iter().copied().collect();
        let minimum_settle = Duration::from_millis(description.minimum_settle_ms.unwrap_or(0));
        let mut pinned = PinnedParticipant {
            version_id: self.version.record.version_id,
            idempotent,
            policy: self.config.get_policy(minimum_settle),
            uses_locks: description.uses_locks.then_some(true),
        };
        // `reply_timeout` never applies if all phases are idempotent, and would enlarge the plan.
        if step.mode.get_phases().iter().all(|phase| pinned.idempotent.contains(*phase)) {
            pinned.policy.reply_timeout = None;
        }
        Ok(pinned)
    }

    /// Whether `new` and `tls` give the same grants as this participant has, apart from SQL.
    pub(super) fn has_same_grants(
        &self,
        new: &assent_config::Participant,
        tls: &TlsMaterial,
    ) -> bool {
        let old = &self.config;
        (&old.allow, &old.secrets, old.cache, old.limits, old.policy().call_timeout, &self.tls)
            == (&new.allow, &new.secrets, new.cache, new.limits, new.policy().call_timeout, tls)
    }

    /// Whether the version, grants, limiter or policy differ from those of `previous`.
    pub(crate) fn differs_from(&self, previous: &Self) -> bool {
        !(Arc::ptr_eq(&self.version, &previous.version)
            && Arc::ptr_eq(&self.grants, &previous.grants)
            && Arc::ptr_eq(&self.limiter, &previous.limiter)
            && self.config.policy() == previous.config.policy())
    }
}
