//! A config made ready to run: components compiled, settings accepted, grants checked.
//!
//! [`Deployer`] builds a [`Deployment`], [`Registry`] stores its versions and makes it current, and
//! [`Reloader`] repeats that when the config file changes.

mod deployer;
mod job_source;
mod participant;
mod registry;
mod reload;
mod version;
mod version_integrity;

use std::{collections::BTreeMap, sync::Arc};

use assent_protocol::{
    Flow, Plan, Request, Timestamp, Trace, ValidationError, format_unknown_name,
};
use assent_sink::Sink;
use assent_sql::Databases;

use crate::{
    Error,
    access::{Caller, Identities},
};

pub(crate) use self::version::Version;
pub use self::{
    deployer::Deployer,
    job_source::JobSource,
    participant::Participant,
    registry::{DeployError, ParticipantChange, Registry, VersionUsage},
    reload::Reloader,
};

/// The runtime objects of one validated config.
#[derive(Default)]
pub struct Deployment {
    /// A short hash of the config's text and of every participant's version id.
    pub digest: String,
    pub databases: Databases,
    pub participants: BTreeMap<String, Arc<Participant>>,
    pub flows: BTreeMap<String, Flow>,
    pub jobs: BTreeMap<String, Arc<JobSource>>,
    pub sinks: BTreeMap<String, Arc<Sink>>,
    pub identities: Identities,
}

impl Deployment {
    /// Authorizes and validates `request`. Returns its plan and each version that it is pinned to.
    pub(crate) fn create_plan(
        &self,
        caller: &Caller,
        request: &mut Request,
        now: Timestamp,
        trace: Trace,
    ) -> Result<(Plan, Vec<Arc<Version>>), Error> {
        caller.authorize_request(request)?;
        if let Some(name) = &request.flow {
            get_by_name(&self.flows, name, "flow")?.expand_request(request)?;
        }
        let mut versions = Vec::new();
        let plan = Plan::new(request, &caller.name, now, trace, |step| {
            let participant = get_by_name(&self.participants, &step.participant, "participant")?;
            if !versions.iter().any(|version| Arc::ptr_eq(version, &participant.version)) {
                versions.push(participant.version.clone());
            }
            participant.pin_step(step)
        })?;
        Ok((plan, versions))
    }
}

/// Looks up `name` in `items`. The error is for the request's `field`, and suggests a name.
fn get_by_name<'a, T>(
    items: &'a BTreeMap<String, T>,
    name: &str,
    field: &str,
) -> Result<&'a T, ValidationError> {
    items.get(name).ok_or_else(|| ValidationError::new(field, format_unknown_name(name, items)))
}
