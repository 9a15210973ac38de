//! Redeploys when the config file, or a file that it names, changes.
//!
//! A file is loaded only once it is completely written, and a refused config is retried until it
//! loads, since the cause may be outside the files: the store, or a component registry.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use assent_common::complete_file::{FileFingerprint, wait_until_complete};
use assent_config::{Config, ConfigError, Document, Retention, Server, Traces};
use futures_util::future::BoxFuture;
use tokio::{task::spawn_blocking, time::Instant};

use super::{DeployError, ParticipantChange, Registry};
use crate::{access::check_admin_token_not_reused, cluster::LocalNode};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Maximum delay between retries, while a file is being written or the store is down.
const MAX_TRANSIENT_RETRY_DELAY: Duration = Duration::from_millis(500);
/// The same for other causes, whose retry may compile a component or contact a registry.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

/// Loads and deploys the config file at `path`, on request and when its files change.
pub struct Reloader {
    path: PathBuf,
    admin_token: String,
    /// The tables that are read only at start, as they were then.
    startup_tables: (Server, Retention, Option<Traces>),
    /// Held for a whole reload.
    history: tokio::sync::Mutex<LoadHistory>,
    schedule: parking_lot::Mutex<ReloadSchedule>,
}

/// What earlier loads established about the config file.
#[derive(Default)]
struct LoadHistory {
    /// Whether the file may be missing. True for the default path until the file first exists.
    is_optional: bool,
    /// The device and inode of the running config's file.
    inode: Option<(u64, u64)>,
    /// The step count of each flow when it was last loaded, even if it has since been removed.
    step_counts: BTreeMap<String, usize>,
}

/// What triggers the next automatic reload.
#[derive(Clone, Default)]
struct ReloadSchedule {
    /// Each file with its fingerprint from before it was read, or `None` if it was missing.
    files: Vec<(PathBuf, Option<FileFingerprint>)>,
    /// After a refusal: the time of the next retry, and the delay that led to it.
    retry: Option<(Instant, Duration)>,
}

#[derive(Clone, Copy, PartialEq)]
enum ReloadTrigger {
    /// The start, SIGHUP or the API.
    Request,
    FileChange,
    Retry,
}

/// A rejected config, and the maximum delay between its retries.
struct ReloadFailure {
    error: ConfigError,
    max_retry_delay: Duration,
}

impl From<ConfigError> for ReloadFailure {
    fn from(error: ConfigError) -> Self {
        Self { error, max_retry_delay: MAX_RETRY_DELAY }
    }
}

impl ReloadFailure {
    /// Wraps an `error` whose cause is likely to end soon, so that it is retried frequently.
    fn transient(error: ConfigError) -> Self {
        Self { error, max_retry_delay: MAX_TRANSIENT_RETRY_DELAY }
    }
}

impl Reloader {
    /// Creates a reloader for `path`, which may be missing if `is_optional`.
    pub fn new(
        path: PathBuf,
        is_optional: bool,
        admin_token: String,
        startup_config: &Config,
    ) -> Self {
        let Config { server, retention, traces, .. } = startup_config;
        Self {
            path,
            admin_token,
            startup_tables: (server.clone(), retention.clone(), traces.clone()),
            history: LoadHistory { is_optional, ..LoadHistory::default() }.into(),
            schedule: Default::default(),
        }
    }

    /// Deploys the config file to `registry`, and returns the changed participants.
    pub fn reload<'a>(
        &'a self,
        registry: &'a Registry,
    ) -> BoxFuture<'a, Result<Vec<ParticipantChange>, ConfigError>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move { self.run_reload(registry, ReloadTrigger::Request).await })
    }

    /// Calls `reload`, and logs an error instead of returning it.
    pub async fn reload_and_log(&self, registry: &Registry) {
        if let Err(error) = self.reload(registry).await {
            log_rejected_config(&error);
        }
    }

    /// Reloads into `registry` once changed files have stopped changing, and when a retry is due.
    /// Returns when `node` begins to stop.
    pub fn watch_files(
        self: Arc<Self>,
        registry: Arc<Registry>,
        node: Arc<LocalNode>,
    ) -> BoxFuture<'static, ()> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let mut previous = Vec::new();
            while !node.is_stopping() {
                tokio::time::sleep(POLL_INTERVAL).await;
                let ReloadSchedule { files, retry } = self.schedule.lock().clone();
                let (paths, loaded): (Vec<_>, Vec<_>) = files.into_iter().unzip();
                let poll = move || Vec::from_iter(paths.iter().map(|path| read_fingerprint(path)));
                let Ok(current) = spawn_blocking(poll).await else { return };
                let trigger = match current == loaded {
                    true => retry
                        .filter(|(due, _)| *due <= Instant::now())
                        .map(|_| ReloadTrigger::Retry),
                    false => (current == previous).then_some(ReloadTrigger::FileChange),
                };
                previous = current;
                let Some(trigger) = trigger else { continue };
                let earlier_error = registry.config_error.lock().clone();
                if let Err(error) = self.run_reload(&registry, trigger).await
                    && (trigger != ReloadTrigger::Retry || earlier_error.as_ref() != Some(&error))
                {
                    log_rejected_config(&error);
                }
            }
        })
    }

    /// Reloads, records the result in `registry`, and schedules a retry after a failure.
    async fn run_reload(
        &self,
        registry: &Registry,
        trigger: ReloadTrigger,
    ) -> Result<Vec<ParticipantChange>, ConfigError> {
        let mut history = self.history.lock().await;
        let mut files = Vec::new();
        let result = self.load_and_deploy(registry, trigger, &mut history, &mut files).await;

        let mut schedule = self.schedule.lock();
        let previous_retry = schedule.retry.filter(|_| trigger == ReloadTrigger::Retry);
        let delay = previous_retry.map_or(POLL_INTERVAL, |(_, delay)| 2 * delay);
        let delay = result.as_ref().err().map(|failure| delay.min(failure.max_retry_delay));
        *schedule =
            ReloadSchedule { files, retry: delay.map(|delay| (Instant::now() + delay, delay)) };

        let result = result.map_err(|failure| failure.error);
        *registry.config_error.lock() = result.as_ref().err().cloned();
        for ParticipantChange { participant, change } in result.iter().flatten() {
            tracing::info!(participant, "{change}");
        }
        result
    }

    /// Reads, validates and deploys the config. Adds each file to `files` before reading it, so
    /// that a concurrent change triggers another reload.
    async fn load_and_deploy(
        &self,
        registry: &Registry,
        trigger: ReloadTrigger,
        history: &mut LoadHistory,
        files: &mut Vec<(PathBuf, Option<FileFingerprint>)>,
    ) -> Result<Vec<ParticipantChange>, ReloadFailure> {
        let is_incomplete = wait_for_writers(vec![self.path.clone()]).await.is_some();
        let fingerprint = read_fingerprint(&self.path);
        files.push((self.path.clone(), fingerprint));
        history.is_optional &= fingerprint.is_none();
        if history.is_optional {
            return Ok(Vec::new());
        }
        let document = Document::read(&self.path).map_err(if is_incomplete {
            ReloadFailure::transient
        } else {
            ReloadFailure::from
        })?;
        if document.text().trim().is_empty() && !registry.current().participants.is_empty() {
            return Err(ReloadFailure::from(ConfigError(format!(
                "{} is empty, as if half written; to run no participants, leave a comment in it",
                self.path.display()
            ))));
        }
        let config = Config::parse(document)?;
        let incomplete_file = wait_for_writers(config.list_files()).await;
        files.extend(config.list_files().iter().map(|path| (path.clone(), read_fingerprint(path))));
        if let Some((path, error)) = incomplete_file {
            return Err(ReloadFailure::transient(config.document.create_file_error(&path, error)));
        }
        let inode = fingerprint.map(|fingerprint| fingerprint.inode);
        if trigger != ReloadTrigger::Request && inode == history.inode {
            history.check_no_flow_is_truncated(&config)?;
        }
        check_admin_token_not_reused(&config, &self.admin_token)?;
        let changes = registry.deploy(&config).await.map_err(|error| match error {
            DeployError::Config(error) => error.into(),
            DeployError::Store(_) => ReloadFailure::transient(ConfigError(error.to_string())),
        })?;
        history.inode = inode;
        let step_counts = config.flows.iter().map(|(name, flow)| (name.clone(), flow.steps.len()));
        history.step_counts.extend(step_counts);
        registry.restart_health.set_error(self.describe_startup_changes(&config));
        Ok(changes)
    }

    /// Names the startup-only tables that `config` changes. Returns `None` if there are none.
    fn describe_startup_changes(&self, config: &Config) -> Option<String> {
        let (server, retention, traces) = &self.startup_tables;
        let tables = [
            ("[server]", *server != config.server),
            ("[retention]", *retention != config.retention),
            ("[traces]", *traces != config.traces),
        ];
        let changed: Vec<_> =
            tables.iter().filter(|(_, is_changed)| *is_changed).map(|(name, _)| *name).collect();
        (!changed.is_empty())
            .then(|| format!("changes to {} apply only after a restart", changed.join(" and ")))
    }
}

impl LoadHistory {
    /// Fails if a flow in `config` has fewer steps than when it was last loaded.
    /// A writer that crashed, or that appends in several steps, leaves a closed but partial file.
    /// A flow without its last steps would then commit half of a transfer.
    fn check_no_flow_is_truncated(&self, config: &Config) -> Result<(), ConfigError> {
        for (name, flow) in &config.flows {
            if self.step_counts.get(name).is_some_and(|count| flow.steps.len() < *count) {
                let problem = "the file was rewritten in place and this flow has fewer steps than \
                               before, so it may be truncated; if it is complete, run `assent reload`";
                return Err(config.document.create_error(&["flows", name], problem));
            }
        }
        Ok(())
    }
}

/// Returns one of `paths` that is still being written after a few seconds, with its error.
async fn wait_for_writers(paths: Vec<PathBuf>) -> Option<(PathBuf, std::io::Error)> {
    let wait = move || wait_until_complete(&paths).map(|(path, error)| (path.clone(), error));
    spawn_blocking(wait).await.ok()?
}

/// Returns the fingerprint of the file at `path`, or `None` if its metadata is unreadable.
fn read_fingerprint(path: &Path) -> Option<FileFingerprint> {
    path.metadata().ok().map(Into::into)
}

fn log_rejected_config(error: &ConfigError) {
    tracing::error!(code = "CONFIG_REFUSED", %error, "the old config keeps serving");
}
