//! Authenticated callers, and the checks of what they may use and view.

use assent_access::{Operation, RateLimit, Role};
use assent_common::fair_pool::Holder;
use assent_config::CallerGrants;
use assent_protocol::{Plan, Request};

use crate::Error;

/// An authenticated client, with its role and grants.
#[derive(Debug)]
pub struct Caller {
    pub name: String,
    /// Its identity in the pools that callers share.
    pub holder: Holder,
    grants: CallerGrants,
}

impl Caller {
    /// The caller that `ASSENT_TOKEN` authenticates.
    pub fn admin() -> Self {
        Self::with_role(assent_config::ADMIN, Role::Admin)
    }

    /// Creates a caller that has `role` and no grants.
    pub fn with_role(name: &str, role: Role) -> Self {
        Self::new(name, CallerGrants { role, ..CallerGrants::default() })
    }

    /// Creates the caller `name` with `grants`, which include its role.
    pub fn new(name: &str, grants: CallerGrants) -> Self {
        Self { name: name.into(), holder: Holder::new(name), grants }
    }

    /// The caller's role.
    pub fn role(&self) -> Role {
        self.grants.role
    }

    /// Fails with `Forbidden` if the caller's role is below `minimum_role`.
    pub fn require_role(&self, minimum_role: Role) -> Result<(), Error> {
        let role = self.role();
        let create_error = || {
            Error::Forbidden(format!(
                "this request takes the role {minimum_role}, and yours is {role}"
            ))
        };
        (role >= minimum_role).then_some(()).ok_or_else(create_error)
    }

    /// The caller's own limit for `operation`. `None` means that the default applies.
    pub(crate) fn get_rate_limit(&self, operation: Operation) -> Option<RateLimit> {
        self.grants.rate_limits.get(&operation).copied()
    }

    /// Fails with `Forbidden` unless the caller may trigger a scan of the job source `source`.
    pub fn authorize_kick(&self, source: &str) -> Result<(), Error> {
        self.require_grant(self.grants.jobs.contains(source), "this job source", "jobs")
    }

    /// Whether the caller may view other callers' transactions.
    pub(crate) fn can_view_all(&self) -> bool {
        self.role() >= Role::Viewer
    }

    /// Whether the caller may view the transaction that has `plan`.
    pub(crate) fn can_view(&self, plan: &Plan) -> bool {
        self.can_view_all() || plan.caller == self.name
    }

    /// Fails with `Forbidden` if `request` uses anything that is not granted, whether or not it
    /// exists. A flow's grant covers the participants and locks that the flow expands to.
    pub(crate) fn authorize_request(&self, request: &Request) -> Result<(), Error> {
        let CallerGrants { participants, flows, locks, acts_for_users, .. } = &self.grants;
        for (index, step) in request.steps.iter().enumerate() {
            let field = format_args!("steps[{index}].participant");
            self.require_grant(participants.contains(&step.participant), field, "participants")?;
        }
        self.require_grant(
            request.flow.iter().all(|flow| flows.contains(flow)),
            "this flow",
            "flows",
        )?;
        let is_granted = |key: &String| locks.iter().any(|prefix| key.starts_with(prefix));
        self.require_grant(request.locks.iter().all(is_granted), "one of these locks", "locks")?;
        self.require_grant(
            request.context.is_none() || *acts_for_users,
            "`context`",
            "acts_for_users",
        )
    }

    /// Fails unless `is_granted` or the caller is an admin. The error names `resource`, and the
    /// `config_key` that would grant it.
    fn require_grant(
        &self,
        is_granted: bool,
        resource: impl std::fmt::Display,
        config_key: &str,
    ) -> Result<(), Error> {
        let create_error = || {
            format!(
                "{resource} is not granted to you; that takes callers.{}.{config_key}",
                self.name
            )
        };
        (is_granted || self.role() == Role::Admin)
            .then_some(())
            .ok_or_else(|| Error::Forbidden(create_error()))
    }
}
