//! The running deployment, and every older version that a transaction is still pinned to.
//!
//! A version is stored before any transaction can be pinned to it. It is deleted once no open
//! transaction is pinned to it and no node has recently marked it as in use.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use assent_capabilities::{Grants, compute_digest};
use assent_common::health_indicator::HealthIndicator;
use assent_config::{Config, ConfigError};
use assent_protocol::{Timestamp, VersionId};
use assent_sql::MarkerCodec;
use assent_store::{
    COMPONENTS_TABLE, Store, StoreError, VERSIONS_TABLE, VersionPresence, VersionRecord,
    VersionRow, retry_transient,
};
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{Deployer, Deployment, Participant, Version, version_integrity};

const COLLECTION_INTERVAL: Duration = Duration::from_millis(200);
/// On a shared store, how often a node marks its versions as in use.
const TOUCH_INTERVAL: Duration = Duration::from_secs(5);
/// On a shared store, how long a version is kept after it was last marked as in use.
const UNUSED_VERSION_RETENTION: Duration = Duration::from_secs(60);
const COMPONENT_CHECK_INTERVAL: Duration = Duration::from_mins(10);

/// Holds the running deployment and the loaded versions, and keeps their stored rows intact.
pub struct Registry {
    /// Why the config on disk was rejected. `None` if it is the one running.
    pub(crate) config_error: Mutex<Option<ConfigError>>,
    /// Set while the config differs from the running one in a table that is read only at start.
    pub(crate) restart_health: HealthIndicator,
    pub(crate) marker_codec: Arc<MarkerCodec>,
    deployer: Deployer,
    store: Arc<Store>,
    current: watch::Sender<Arc<Deployment>>,
    /// The latest valid deployment, which is ahead of `current` until its versions are stored.
    validated: RwLock<Arc<Deployment>>,
    versions: Mutex<HashMap<VersionId, Arc<Version>>>,
    /// Held for a whole deployment.
    deploy_lock: tokio::sync::Mutex<()>,
    /// Held while versions are stored or dropped.
    versions_lock: tokio::sync::Mutex<()>,
}

/// The reason why a config was not deployed.
#[derive(Debug, thiserror::Error)]
pub enum DeployError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{0}; the config is applied once the store accepts writes")]
    Store(StoreError),
}

/// A stored version of a participant, and the number of open transactions pinned to it.
#[derive(Debug)]
pub struct VersionUsage {
    pub participant: String,
    pub version: String,
    pub digest: String,
    pub current: bool,
    pub transactions: i64,
}

/// The effect of a deployment on one participant.
#[derive(Debug)]
pub struct ParticipantChange {
    pub participant: String,
    /// `added`, `changed` or `removed`.
    pub change: String,
}

/// When the stored versions are next scanned for unused ones.
enum NextScan {
    /// A version is kept only for open transactions, or is reported as damaged.
    Soon,
    AfterRetention,
}

impl Registry {
    /// Creates a registry that has no participants until the first [`Self::deploy`].
    pub fn new(deployer: Deployer, store: Arc<Store>) -> Self {
        let secret = store.compute_keyed_digest("key/markers");
        Self {
            marker_codec: MarkerCodec::new(store.installation_id(), secret.as_bytes()),
            config_error: None.into(),
            restart_health: HealthIndicator::new("RESTART_REQUIRED", ""),
            deployer,
            store,
            current: Default::default(),
            validated: Default::default(),
            versions: Default::default(),
            deploy_lock: Default::default(),
            versions_lock: Default::default(),
        }
    }

    /// The latest valid deployment. It authenticates callers, so revocation needs no store write.
    pub fn validated(&self) -> Arc<Deployment> {
        self.validated.read().clone()
    }

    /// The deployment that new transactions are pinned to.
    pub fn current(&self) -> Arc<Deployment> {
        self.current.borrow().clone()
    }

    /// Returns a receiver that is notified of each new deployment.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Deployment>> {
        self.current.subscribe()
    }

    /// Returns why the config on disk was rejected, or `None` if it is the one running.
    pub fn get_config_error(&self) -> Option<String> {
        self.config_error.lock().as_ref().map(ToString::to_string)
    }

    /// The participant `name` of the current deployment, or `None` if it is not configured.
    pub(crate) fn get_participant(&self, name: &str) -> Option<Arc<Participant>> {
        self.current.borrow().participants.get(name).cloned()
    }

    /// Deploys `config` atomically and returns the changed participants. On error,
    /// [`Self::current`] is unchanged.
    pub fn deploy<'a>(
        &'a self,
        config: &'a Config,
    ) -> BoxFuture<'a, Result<Vec<ParticipantChange>, DeployError>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let _deploy_guard = self.deploy_lock.lock().await;
            let previous = self.current();
            let known_versions = self.versions.lock().clone();
            let (next, components) = self
                .deployer
                .prepare(config, &self.marker_codec, &previous, &known_versions)
                .await?;
            let next = Arc::new(next);
            *self.validated.write() = next.clone();
            // Taken late, because the collector holds this lock while it waits for the store.
            let _versions_guard = self.versions_lock.lock().await;
            let mut changes = Vec::new();
            let mut record_change = |name: &String, change: &str| {
                changes
                    .push(ParticipantChange { participant: name.clone(), change: change.into() });
            };
            for (name, new) in &next.participants {
                let old = previous.participants.get(name);
                if old.is_none_or(|old| !Arc::ptr_eq(&old.version, &new.version)) {
                    let record = &new.version.record;
                    let wasm = &components[&record.digest];
                    (retry_transient(|| self.store.versions().save(record, wasm)).await)
                        .map_err(DeployError::Store)?;
                    if self.store.is_shared() {
                        new.version.wasm.get_or_init(|| wasm.clone());
                    }
                    self.versions.lock().insert(record.version_id, new.version.clone());
                }
                match old {
                    None => record_change(name, "added"),
                    Some(old) if new.differs_from(old) => record_change(name, "changed"),
                    Some(_) => {}
                }
            }
            let removed =
                previous.participants.keys().filter(|name| !next.participants.contains_key(*name));
            removed.for_each(|name| record_change(name, "removed"));
            self.current.send_replace(next);
            Ok(changes)
        })
    }

    /// Lists the stored versions, after repairing the damaged rows that it can. A row that is still
    /// damaged is listed with the columns that it has.
    pub fn list_versions(&self) -> BoxFuture<'_, Result<Vec<VersionUsage>, StoreError>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            self.repair_components().await?;
            let rows = {
                let _versions_guard = self.versions_lock.lock().await;
                self.repair_versions().await?
            };
            let pinned_counts = self.store.versions().count_pinned_transactions().await?;
            version_integrity::report_versions(&self.store, &rows, &pinned_counts);
            let counts: HashMap<_, _> = pinned_counts
                .iter()
                .map(|(version_id, count)| (version_id.to_string(), *count))
                .collect();
            let to_usage = |VersionRow { key, participant, digest, .. }| VersionUsage {
                current: self.is_current(&participant, &key),
                transactions: counts.get(&key).copied().unwrap_or(0),
                participant,
                version: key,
                digest,
            };
            let mut usages: Vec<_> = rows.into_iter().map(to_usage).collect();
            usages.sort_by_cached_key(|entry| {
                (entry.participant.clone(), !entry.current, entry.version.clone())
            });
            Ok(usages)
        })
    }

    /// Whether `key` is the id of the current version of `participant`.
    fn is_current(&self, participant: &str, key: &str) -> bool {
        self.get_participant(participant)
            .is_some_and(|found| found.version.record.version_id.to_string() == key)
    }

    /// Returns version `version_id` with its adapter, compiling that under `grants` on first use.
    pub(crate) async fn load_version(
        &self,
        version_id: VersionId,
        grants: &Grants,
    ) -> anyhow::Result<Arc<Version>> {
        let cached = self.versions.lock().get(&version_id).cloned();
        if let Some(version) = cached.as_ref().filter(|version| version.adapter.initialized()) {
            return Ok(version.clone());
        }
        let load_future = async {
            let version = match cached {
                Some(version) => version,
                None => {
                    let stored = Version::new(
                        version_integrity::read_version(&self.store, version_id).await?,
                    );
                    self.versions.lock().entry(version_id).or_insert(stored).clone()
                }
            };
            let compile = async || {
                let VersionRecord { digest, settings, .. } = &version.record;
                let wasm = version_integrity::read_component(&self.store, digest).await?;
                self.deployer.sandbox.load(&wasm, settings, grants).await
            };
            version.adapter.get_or_try_init(compile).await?;
            Ok(version)
        };
        Box::pin(load_future).await
    }

    /// Drops idle instances and unused versions, and repairs damaged rows. Never returns.
    pub(crate) async fn collect_unused_versions(&self) {
        let check_components = async {
            loop {
                sleep(COMPONENT_CHECK_INTERVAL).await;
                // Only the store can fail here, and the next check repeats the work.
                let _ = self.repair_components().await;
            }
        };
        tokio::join!(biased; self.run_collection_loop(), check_components);
    }

    /// Periodically drops idle instances, marks versions as in use and deletes unused ones.
    async fn run_collection_loop(&self) {
        let mut next_touch_at = Instant::now();
        let mut earliest_scan_at = Instant::now();
        let mut next_scan_at = Instant::now();
        loop {
            sleep(COLLECTION_INTERVAL).await;
            let _versions_guard = self.versions_lock.lock().await;
            let versions: Vec<_> = self.versions.lock().values().cloned().collect();
            versions
                .iter()
                .flat_map(|version| version.adapter.get())
                .for_each(|adapter| adapter.drop_idle_instances());
            // One reference is the map's, and one is this list's.
            let (used, unused): (Vec<_>, Vec<_>) =
                versions.into_iter().partition(|version| Arc::strong_count(version) > 2);

            let now = Instant::now();
            if self.store.is_shared()
                && now >= next_touch_at
                && self.touch_versions(&used).await.is_ok()
            {
                next_touch_at = now + TOUCH_INTERVAL;
            }
            if now >= earliest_scan_at && (now >= next_scan_at || !unused.is_empty()) {
                let scan_delay = match self.delete_unpinned_versions(&used).await {
                    Ok(NextScan::Soon) => Duration::ZERO,
                    Ok(NextScan::AfterRetention) | Err(_) => UNUSED_VERSION_RETENTION,
                };
                // The scan reads every open transaction, so it gets at most 0.5% of the time.
                earliest_scan_at = now + 200 * now.elapsed();
                next_scan_at = now + scan_delay;
            }
        }
    }

    /// Marks each of `used` as in use, and stores it again if another node has deleted it.
    async fn touch_versions(&self, used: &[Arc<Version>]) -> Result<(), StoreError> {
        for version in used {
            if let Some(wasm) = version.wasm.get()
                && matches!(
                    self.store.versions().touch(version.record.version_id).await?,
                    VersionPresence::Missing
                )
            {
                self.store.versions().save(&version.record, wasm).await?;
            }
        }
        Ok(())
    }

    /// Deletes the versions that are neither in `used` nor pinned by an open transaction.
    async fn delete_unpinned_versions(
        &self,
        used: &[Arc<Version>],
    ) -> Result<NextScan, StoreError> {
        let is_used =
            |version_id| used.iter().any(|version| version.record.version_id == version_id);
        let rows = self.repair_versions().await?;
        let get_version_id = |row: &VersionRow| row.record.as_ref().map(|record| record.version_id);
        let unused_rows =
            Vec::from_iter(rows.iter().filter(|row| !get_version_id(row).is_some_and(is_used)));
        let damage_log = self.store.get_damage_log();
        let has_reports =
            || [VERSIONS_TABLE, COMPONENTS_TABLE].iter().any(|table| damage_log.has_reports(table));
        let mut pinned_counts = HashMap::new();
        if !unused_rows.is_empty() || has_reports() {
            pinned_counts = self.store.versions().count_pinned_transactions().await?;
            version_integrity::report_versions(&self.store, &rows, &pinned_counts);
        }
        self.versions
            .lock()
            .retain(|version_id, _| is_used(*version_id) || pinned_counts.contains_key(version_id));
        let unused_since = match self.store.is_shared() {
            true => self.store.clock.now() - UNUSED_VERSION_RETENTION,
            false => Timestamp(i64::MAX),
        };
        // Just after the clock has jumped, a version that another node is using looks old.
        let is_age_reliable = unused_since >= self.store.clock.steady_since();
        // A damaged row may be that of any pinned version that has no intact one.
        let keeps_damaged_rows =
            !version_integrity::list_unusable_versions(&rows, &pinned_counts).is_empty();
        let is_needed = |row: &VersionRow| {
            get_version_id(row)
                .map_or(keeps_damaged_rows, |version_id| pinned_counts.contains_key(&version_id))
        };
        for row in unused_rows.iter().filter(|row| is_age_reliable && !is_needed(row)) {
            self.store.versions().delete_unused(row, unused_since).await?;
        }
        let needs_rescan = has_reports() || unused_rows.into_iter().any(is_needed);
        Ok(if needs_rescan { NextScan::Soon } else { NextScan::AfterRetention })
    }

    /// Returns every row, after rewriting the damaged ones of the versions in memory and the
    /// missing ones of the current versions. The caller holds `versions_lock`.
    async fn repair_versions(&self) -> Result<Vec<VersionRow>, StoreError> {
        let rows = version_integrity::read_verified_versions(&self.store).await?;
        let records =
            Vec::from_iter(self.versions.lock().values().map(|version| version.record.clone()));
        let mut has_repaired = false;
        for record in records {
            let key = record.version_id.to_string();
            let needs_repair = match rows.iter().find(|row| row.key == key) {
                Some(row) => row.record.is_none(),
                // On a shared store another node may have deleted it; `touch_versions` restores it.
                None => !self.store.is_shared() && self.is_current(&record.participant, &key),
            };
            if needs_repair {
                self.store.versions().repair(&record).await?;
                has_repaired = true;
            }
        }
        if has_repaired {
            version_integrity::read_verified_versions(&self.store).await
        } else {
            Ok(rows)
        }
    }

    /// Stores the running config's components again where the stored ones are damaged.
    async fn repair_components(&self) -> Result<(), StoreError> {
        let deployment = self.current();
        let participants = deployment.participants.values();
        let by_digest = BTreeMap::from_iter(
            participants.map(|participant| (&participant.version.record.digest, participant)),
        );
        for (digest, participant) in by_digest {
            if compute_digest(&self.store.versions().read_component(digest).await?) == *digest {
                continue;
            }
            let version = &participant.version;
            let config = &participant.config;
            let bytes = match version.wasm.get() {
                Some(bytes) => Some(bytes.clone()),
                None => {
                    let fetch = self
                        .deployer
                        .sandbox
                        .fetch(&config.adapter, config.registry_login.as_ref());
                    fetch.await.ok().filter(|wasm| wasm.digest == *digest).map(|wasm| wasm.bytes)
                }
            };
            match bytes {
                Some(bytes) => self.store.versions().save(&version.record, &bytes).await?,
                None => {
                    let consequence = "the component is damaged, and the `adapter` in the config no longer has it";
                    self.store.get_damage_log().log_row(COMPONENTS_TABLE, digest, consequence);
                }
            }
        }
        Ok(())
    }
}
