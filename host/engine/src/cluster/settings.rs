//! Settings that operators change for all nodes through the store: pauses and the current data key.

use std::{sync::Arc, time::Duration};

use assent_common::health_indicator::HealthIndicator;
use assent_store::{KeyState, Store, StoreError};
use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use crate::scheduling::QueueTable;

const POLL_INTERVAL: Duration = Duration::from_millis(400);

/// The cluster-wide settings, as this node last read them.
#[derive(Default, PartialEq)]
pub struct SettingsSnapshot {
    /// The names of the paused participants, sorted.
    pub paused_participants: Vec<String>,
    pub keys: KeyState,
    /// Whether this node's key ring lacks `keys.current`.
    pub(crate) is_key_missing: bool,
}

/// Keeps this node's copy of the cluster-wide settings up to date.
pub struct ClusterSettings {
    store: Arc<Store>,
    queues: Arc<QueueTable>,
    node_info_changed: Arc<Notify>,
    current: watch::Sender<Arc<SettingsSnapshot>>,
    refresh_lock: tokio::sync::Mutex<()>,
    /// Set while the key file cannot be read.
    pub(crate) key_file_health: HealthIndicator,
}

impl ClusterSettings {
    /// Creates empty settings. Each change notifies `queues` and `node_info_changed`.
    pub(crate) fn new(
        store: &Arc<Store>,
        queues: &Arc<QueueTable>,
        node_info_changed: &Arc<Notify>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            queues: queues.clone(),
            node_info_changed: node_info_changed.clone(),
            current: Default::default(),
            refresh_lock: Default::default(),
            key_file_health: HealthIndicator::new("KEY_FILE_REFUSED", ""),
        })
    }

    /// The settings as this node last read them.
    pub fn current(&self) -> Arc<SettingsSnapshot> {
        self.current.borrow().clone()
    }

    /// Whether an operator has paused `participant`.
    pub(crate) fn is_participant_paused(&self, participant: &str) -> bool {
        self.current.borrow().paused_participants.iter().any(|name| name == participant)
    }

    /// Whether this node's key ring lacks the store's current data key.
    pub(crate) fn is_key_missing(&self) -> bool {
        self.current.borrow().is_key_missing
    }

    /// Reads the key file and the stored settings, and publishes any change on this node.
    pub(crate) async fn refresh(&self) -> Result<(), StoreError> {
        // Without the lock, an earlier read could overwrite a later one.
        let _guard = self.refresh_lock.lock().await;
        self.key_file_health.set_error(self.store.keyring.reload_keys().err());
        let paused_participants = self.store.pauses().list_participants().await?;
        let keys = self.store.keys().synchronize_current_key().await?;
        let is_key_missing = keys.current != self.store.keyring.current_key_id();
        let settings = SettingsSnapshot { paused_participants, keys, is_key_missing };
        if *self.current() != settings {
            self.current.send_replace(settings.into());
            self.node_info_changed.notify_one();
            self.queues.changed.notify_one();
        }
        Ok(())
    }

    /// Refreshes the settings every `POLL_INTERVAL`. Never returns.
    pub(crate) async fn run(self: Arc<Self>) {
        loop {
            sleep(POLL_INTERVAL).await;
            let _ = self.refresh().await;
        }
    }
}
