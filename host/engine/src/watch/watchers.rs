//! The broadcast channels that deliver all transactions' events to this node's watches.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use assent_protocol::TransactionEvent;
use assent_store::WATCH_SINK_PREFIX;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast};

/// A watcher may lag by this many batches, each of at most this many events.
pub(super) const CHANNEL_CAPACITY: usize = 256;

/// A caller whose own events are watched, or `None` for all events.
type Audience = Option<String>;

/// The broadcast channels of this node's watches, and the outbox sink that feeds them.
pub(crate) struct Watchers {
    pub sink: String,
    /// An audience stays until nobody at all is watching, so that the filter which other nodes
    /// have confirmed never narrows under a new watch.
    channels: Mutex<BTreeMap<Audience, broadcast::Sender<Arc<Vec<String>>>>>,
    pub watcher_added: Notify,
}

impl Default for Watchers {
    fn default() -> Self {
        let sink = format!("{WATCH_SINK_PREFIX}{:016x}", rand::random::<u64>());
        Self { sink, channels: Mutex::default(), watcher_added: Notify::new() }
    }
}

impl Watchers {
    /// Returns the sink that all nodes must write to, and the callers whose events it needs (`None`
    /// for all). If there is no watcher, clears the channels and returns `None`.
    pub fn get_sink_subscription(&self) -> Option<(String, Option<BTreeSet<String>>)> {
        let mut channels = self.channels.lock();
        if channels.values().all(|channel| channel.receiver_count() == 0) {
            channels.clear();
            return None;
        }
        Some((self.sink.clone(), channels.keys().cloned().collect()))
    }

    /// Adds a watcher for `audience`, and returns the receiver of its batches of events.
    pub fn subscribe(&self, audience: Audience) -> broadcast::Receiver<Arc<Vec<String>>> {
        let create_channel = || broadcast::Sender::new(CHANNEL_CAPACITY);
        let batches =
            self.channels.lock().entry(audience).or_insert_with(create_channel).subscribe();
        self.watcher_added.notify_one();
        batches
    }

    /// Sends each of `events` to the audiences that may see it.
    pub fn broadcast(&self, events: &[&str]) {
        let channels = self.channels.lock().clone();
        let mut batches = BTreeMap::from([(None, events.to_vec())]);
        if channels.keys().any(Option::is_some) {
            for json in events {
                if let Ok(event) = serde_json::from_str::<TransactionEvent>(json) {
                    batches.entry(Some(event.details.caller.into())).or_default().push(json);
                }
            }
        }
        for (audience, batch) in batches {
            if let Some(channel) = channels.get(&audience) {
                let _ = channel.send(Arc::new(batch.into_iter().map(Into::into).collect()));
            }
        }
    }
}
