//! The whole config, as checked values.

use std::{collections::BTreeMap, path::PathBuf};

use assent_access::JwtSettings;
use assent_capabilities::Source;
use assent_protocol::{Flow, PinnedParticipant, Plan, Step, ValidationError};

use crate::{
    Caller, ConfigError, Document, Jobs, Participant, Rates, Retention, Server, Traces,
    flows::build_flow_plan, schema::skip_table,
};

/// A parsed and validated config file.
#[derive(Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub retention: Retention,
    pub traces: Option<Traces>,
    pub jwt: Option<JwtSettings>,
    pub rate_limits: Rates,
    pub sinks: BTreeMap<String, assent_sink::Settings>,
    pub databases: BTreeMap<String, assent_sql::Settings>,
    pub participants: BTreeMap<String, Participant>,
    #[serde(deserialize_with = "skip_table")]
    pub flows: BTreeMap<String, Flow>,
    pub jobs: BTreeMap<String, Jobs>,
    #[serde(deserialize_with = "skip_table")]
    pub callers: BTreeMap<String, Caller>,
    #[serde(skip)]
    pub document: Document,
}

impl Config {
    /// Validates the flow `name` as a request, as far as is possible without an input, and returns
    /// its plan. `pin_step` resolves each step's participant.
    pub fn validate_flow(
        &self,
        name: &str,
        pin_step: impl FnMut(&Step) -> Result<PinnedParticipant, ValidationError>,
    ) -> Result<Plan, ConfigError> {
        build_flow_plan(&self.document, name, &self.flows[name], pin_step)
    }

    /// Lists the files whose change triggers a reload. Secrets are included so that a config that
    /// was rejected for a missing secret is retried.
    pub fn list_files(&self) -> Vec<PathBuf> {
        let mut paths = Vec::from_iter(self.jwt.iter().flat_map(JwtSettings::list_files));
        paths.extend(self.sinks.values().flat_map(assent_sink::Settings::list_files));
        for participant in self.participants.values() {
            if let Source::File(path) = &participant.adapter {
                paths.push(path.clone());
            }
            paths.extend(participant.tls.list_paths());
        }
        let secrets = self.participants.values().flat_map(|participant| {
            participant.secrets.values().chain(&participant.registry_login)
        });
        let secrets =
            secrets.chain(self.databases.values().filter_map(|database| database.url.secret()));
        for secret in secrets
            .chain(self.callers.values().flat_map(|caller| &caller.token))
            .chain(&self.rate_limits.redis)
        {
            paths.extend(secret.path().cloned());
        }
        paths
    }
}
