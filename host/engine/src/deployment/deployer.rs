//! Builds deployments from configs, and checks that the grants cover what each adapter requires.

use std::{collections::HashMap, sync::Arc};

use assent_capabilities::{
    DATABASE_SCHEME, Description, Egress, Grants, HttpInterceptor, Loader, MemoryPool, SqlGrant,
    compute_digest,
};
use assent_common::{fair_pool::Holder, secret::Secret, tls::TlsMaterial};
use assent_config::{Config, ConfigError};
use assent_protocol::VersionId;
use assent_sink::Sink;
use assent_sql::{Database, MarkerCodec};
use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    Deployment, JobSource, Participant,
    version::{Version, create_version_record},
};
use crate::{
    access::Identities,
    limiter::{CallLimiter, LimiterConfig},
};

/// Turns configs into deployments. It stores nothing, so `assent check` uses it too.
pub struct Deployer {
    pub sandbox: Arc<dyn Loader>,
    /// Intercepts adapters' HTTP requests, if set.
    pub http_interceptor: Option<Arc<dyn HttpInterceptor>>,
}

/// A deployment, and the bytes of each component in it by digest.
pub(crate) type PreparedDeployment = (Deployment, HashMap<String, Bytes>);

impl Deployer {
    /// Validates `config` by building a deployment that shares nothing with a running one.
    pub fn check<'a>(
        &'a self,
        config: &'a Config,
    ) -> BoxFuture<'a, Result<Deployment, ConfigError>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let (deployment, _) = self
                .prepare(
                    config,
                    &MarkerCodec::for_standalone(),
                    &Deployment::default(),
                    &HashMap::new(),
                )
                .await?;
            Ok(deployment)
        })
    }

    /// Builds a deployment of `config`, reusing what is unchanged in `running` or `known_versions`.
    pub(crate) async fn prepare(
        &self,
        config: &Config,
        codec: &Arc<MarkerCodec>,
        running: &Deployment,
        known_versions: &HashMap<VersionId, Arc<Version>>,
    ) -> Result<PreparedDeployment, ConfigError> {
        let (mut deployment, mut components) = PreparedDeployment::default();
        for (name, settings) in &config.databases {
            let database =
                Database::open(name, settings, running.databases.get(name)).map_err(|problem| {
                    config.document.create_error(&["databases", name, "url"], problem)
                })?;
            deployment.databases.insert(name.clone(), database);
        }
        for (name, spec) in &config.participants {
            let create_error = |key, problem: String| {
                config.document.create_error(&["participants", name, key], problem)
            };
            let create_adapter_error = |problem| create_error("adapter", format!("{problem:#}"));
            let previous = running.participants.get(name);

            let wasm = self.sandbox.fetch(&spec.adapter, spec.registry_login.as_ref()).await;
            let wasm = wasm.map_err(create_adapter_error)?;
            let digest = &wasm.digest;
            if spec.digest.as_ref().is_some_and(|expected| expected != digest) {
                let problem =
                    format!("the component is {digest}; deploy the right file, or update this");
                return Err(create_error("digest", problem));
            }
            let tls =
                spec.tls.read().map_err(|problem| create_error("tls", format!("{problem:#}")))?;
            let mut databases = deployment.databases.clone();
            databases.retain(|name, _| spec.databases.contains(name));
            let sql = SqlGrant {
                codec: codec.clone(),
                databases,
                max_result_bytes: spec.limits.response,
            };
            let grants = match previous
                .filter(|old| old.has_same_grants(spec, &tls) && old.grants.sql == sql)
            {
                Some(previous) => previous.grants.clone(),
                None => self
                    .build_grants(name, spec, &tls, sql)
                    .map_err(|problem| create_error("tls", format!("{problem:#}")))?,
            };

            let record = create_version_record(name, digest, &spec.settings);
            let version = known_versions
                .get(&record.version_id)
                .cloned()
                .unwrap_or_else(|| Version::new(record));
            let load = || self.sandbox.load(&wasm, &spec.settings, &grants);
            let adapter =
                version.adapter.get_or_try_init(load).await.map_err(create_adapter_error)?;
            check_requirements(adapter.description(), &grants)
                .map_err(|(key, problem)| create_error(key, problem))?;
            components.insert(wasm.digest, wasm.bytes);

            let database_pool_size = match Vec::from_iter(grants.sql.databases.values())[..] {
                [only] if spec.allow.is_empty() => Some(only.settings.pool.get().into()),
                _ => None,
            };
            // The admin token counts as a caller only beside a configured one.
            let has_several_callers = !config.callers.is_empty() || config.jobs.len() > 1;
            let limits = spec.limits;
            let breaker = spec.breaker;
            let limiter_config =
                LimiterConfig { limits, breaker, database_pool_size, has_several_callers };
            let unchanged_limiter = previous
                .map(|old| old.limiter.clone())
                .filter(|limiter| limiter.limiter_config == limiter_config);
            let limiter =
                unchanged_limiter.unwrap_or_else(|| CallLimiter::new(limiter_config).into());
            let participant = Participant {
                name: name.clone().into(),
                config: spec.clone(),
                grants,
                version,
                limiter,
                tls,
            };
            deployment.participants.insert(name.clone(), Arc::new(participant));
        }
        for name in config.flows.keys() {
            config.validate_flow(name, |step| {
                deployment.participants[&step.participant].pin_step(step)
            })?;
        }
        deployment.flows = config.flows.clone();
        for (name, spec) in &config.jobs {
            let source = JobSource::new(
                name,
                spec,
                &deployment.databases[&spec.database],
                running.jobs.get(name),
            );
            deployment.jobs.insert(name.clone(), source);
        }
        for (name, settings) in &config.sinks {
            settings
                .check()
                .map_err(|problem| config.document.create_error(&["sinks", name], problem))?;
            let unchanged =
                running.sinks.get(name).filter(|sink| sink.settings == *settings).cloned();
            let sink = unchanged.unwrap_or_else(|| Sink::new(name, settings.clone()).into());
            deployment.sinks.insert(name.clone(), sink);
        }
        deployment.identities = Identities::prepare(config, &running.identities).await?;
        let version_ids = deployment
            .participants
            .values()
            .map(|participant| participant.version.record.version_id.to_string());
        let full_digest =
            compute_digest((version_ids.collect::<String>() + config.document.text()).as_bytes());
        deployment.digest = full_digest[full_digest.len() - 8..].into();
        Ok((deployment, components))
    }

    /// Builds the sandbox capabilities of the participant `name` from `spec`, `tls` and `sql`.
    pub fn build_grants(
        &self,
        name: &str,
        spec: &assent_config::Participant,
        tls: &TlsMaterial,
        sql: SqlGrant,
    ) -> anyhow::Result<Arc<Grants>> {
        let allow = spec.allow.clone();
        let limits = spec.limits;
        let timeout = spec.policy().call_timeout;
        let holder = Holder::new(name);
        let create_secret =
            |(name, source): (&String, &_)| (name.clone(), Secret::new(Clone::clone(source)));
        Ok(Arc::new(Grants {
            participant: name.into(),
            egress: Egress::new(
                holder,
                allow,
                tls,
                timeout,
                limits.response,
                self.http_interceptor.clone(),
            )?,
            secrets: spec.secrets.iter().map(create_secret).collect(),
            cache: spec.cache,
            sql,
            memory: Arc::new(MemoryPool::new(holder, limits.memory, limits.total_memory)),
        }))
    }
}

/// Checks that `grants` cover all that the adapter's `description` requires. The error holds the
/// config key to fix, and the problem.
fn check_requirements(
    description: &Description,
    grants: &Grants,
) -> Result<(), (&'static str, String)> {
    if !description.problems.is_empty() {
        return Err(("settings", description.problems.join("; ")));
    }
    for url in &description.urls {
        if let Some(name) = url.strip_prefix(DATABASE_SCHEME) {
            if !grants.sql.databases.contains_key(name) {
                let problem = format!(
                    "the adapter needs the database {name:?}; add `databases = [{name:?}]`"
                );
                return Err(("databases", problem));
            }
            continue;
        }
        let granted = grants.egress.check_url(url, &grants.participant);
        granted.map_err(|problem| {
            ("allow", format!("the adapter needs a URL that it may not reach: {problem}"))
        })?;
    }
    if let Some(name) = description.secrets.iter().find(|name| !grants.secrets.contains_key(*name))
    {
        let problem =
            format!("the adapter needs the secret {name:?}; add `{name} = {{ env = \"NAME\" }}`");
        return Err(("secrets", problem));
    }
    for (name, secret) in &grants.secrets {
        secret.get().map_err(|problem| ("secrets", format!("{name}: {problem}")))?;
    }
    if description.cache && !grants.cache {
        return Err(("cache", "the adapter needs its token cache; set `cache = true`".into()));
    }
    Ok(())
}
