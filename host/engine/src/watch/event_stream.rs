//! Opens watches, and feeds them from histories and from the outbox.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use assent_protocol::{StateChange, TransactionId};
use assent_store::{OutboxPage, Store};
use futures_util::{
    StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use tokio::time::{Instant, sleep, sleep_until};

use super::watchers::{CHANNEL_CAPACITY, Watchers};
use crate::{
    Error,
    access::Caller,
    cluster::{LocalNode, Membership},
    requests::Requests,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_READ_DELAY: Duration = Duration::from_millis(500);
/// How long the sink is drained after the last watcher leaves, so that all nodes stop writing.
const DRAIN_DURATION: Duration = Duration::from_secs(3);

/// A stream of events, each serialized as JSON.
pub type JsonEvents = BoxStream<'static, Result<String, Error>>;

/// Opens streams of events, for one transaction or for all.
pub struct EventStream {
    store: Arc<Store>,
    node: Arc<LocalNode>,
    membership: Arc<Membership>,
    watchers: Arc<Watchers>,
    requests: Arc<Requests>,
}

impl EventStream {
    pub(crate) fn new(
        store: &Arc<Store>,
        node: &Arc<LocalNode>,
        membership: &Arc<Membership>,
        watchers: &Arc<Watchers>,
        requests: &Arc<Requests>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            node: node.clone(),
            membership: membership.clone(),
            watchers: watchers.clone(),
            requests: requests.clone(),
        })
    }

    /// Streams the events of transaction `id` after sequence number `after`, until it is final.
    pub fn watch_transaction(
        self: &Arc<Self>,
        caller: Arc<Caller>,
        id: TransactionId,
        after: u32,
    ) -> BoxFuture<'_, Result<JsonEvents, Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let subscription = self.requests.subscribe(&id).with_every_update();
            // The first page is built at once, so that a reader who stalls holds no transaction.
            let (first_page, next) = self.read_events(&caller, &id, after).await?;
            let start =
                next.map(|after| (self.clone(), caller, subscription, after, Instant::now()));
            let later_pages = stream::try_unfold(start, async |state| {
                let Some((event_stream, caller, mut subscription, after, read_at)) = state else {
                    return Ok(None);
                };
                subscription
                    .wait_until(|snapshot| {
                        snapshot.progress.last_event_sequence > after || snapshot.progress.finished
                    })
                    .await;
                sleep_until(read_at).await;
                let started_at = Instant::now();
                let (page, next) =
                    event_stream.read_events(&caller, subscription.id(), after).await?;
                // Each read loads the whole history, so a slow read delays the next, which
                // then covers more changes.
                let read_at = Instant::now() + (10 * started_at.elapsed()).min(MAX_READ_DELAY);
                Ok(Some((
                    page,
                    next.map(|after| (event_stream, caller, subscription, after, read_at)),
                )))
            });
            let pages = stream::iter([Ok(first_page)]).chain(later_pages);
            Ok(flatten_pages(pages))
        })
    }

    /// Returns the events of transaction `id` after sequence number `after`, and the number to
    /// continue after, which is `None` if the transaction is final.
    async fn read_events(
        &self,
        caller: &Caller,
        id: &TransactionId,
        after: u32,
    ) -> Result<(Vec<String>, Option<u32>), Error> {
        let (transaction, history) = self.requests.get_history(caller, id).await?;
        let new_changes = transaction
            .list_state_changes(&history)
            .into_iter()
            .filter(|change| change.sequence > after);
        let serialize = |state_change: StateChange| {
            serde_json::to_string(&state_change.to_event(&transaction))
                .expect("an event has only string keys")
        };
        let next = (!transaction.progress.finished)
            .then_some(after.max(transaction.progress.last_event_sequence));
        Ok((new_changes.map(serialize).collect(), next))
    }

    /// Streams every event that `caller` may view, from the writes that begin after this returns.
    pub fn watch_all_transactions(
        &self,
        caller: Arc<Caller>,
    ) -> BoxFuture<'_, Result<JsonEvents, Error>> {
        // Boxed, so that its code is generated in this crate and not in each caller's.
        Box::pin(async move {
            let sink = &self.watchers.sink;
            let audience = (!caller.can_view_all()).then(|| caller.name.clone());
            let batches = self.watchers.subscribe(audience.clone());
            self.node.request_heartbeat();
            let includes_audience = |callers: &BTreeSet<String>| {
                audience.as_ref().is_some_and(|name| callers.contains(name))
            };
            self.membership
                .wait_for_all_nodes(|node| {
                    node.subscribed_sinks.contains(sink)
                        && node.sink_filters.get(sink).is_none_or(includes_audience)
                })
                .await?;
            Ok(flatten_pages(stream::try_unfold(batches, async |mut batches| {
                let batch = batches.recv().await.map_err(|_| Error::Lagged)?;
                Ok(Some((Arc::unwrap_or_clone(batch), batches)))
            })))
        })
    }

    /// Broadcasts and acknowledges the events of the watch sink while there are watchers.
    pub(crate) async fn forward_events_to_watchers(self: Arc<Self>) {
        let Watchers { sink, watcher_added, .. } = &*self.watchers;
        loop {
            watcher_added.notified().await;
            let mut watched_at = Instant::now();
            while watched_at.elapsed() < DRAIN_DURATION {
                let OutboxPage { rows, has_more } =
                    self.store.outbox().read_pending_rows(sink).await.unwrap_or_default();
                let lines: Vec<_> = rows.iter().flat_map(|row| row.lines.lines()).collect();
                lines.chunks(CHANNEL_CAPACITY).for_each(|events| self.watchers.broadcast(events));
                if self.store.outbox().acknowledge_rows(sink, &rows, &[]).await.is_err()
                    || !has_more
                {
                    sleep(POLL_INTERVAL).await;
                }
                if self.watchers.get_sink_subscription().is_some() {
                    watched_at = Instant::now();
                }
            }
        }
    }
}

/// Converts `pages` of events to a stream of single events.
fn flatten_pages(
    pages: impl stream::Stream<Item = Result<Vec<String>, Error>> + Send + 'static,
) -> JsonEvents {
    let to_stream = |page: Result<Vec<String>, Error>| match page {
        Ok(page) => stream::iter(page.into_iter().map(Ok).collect::<Vec<_>>()),
        Err(error) => stream::iter(vec![Err(error)]),
    };
    pages.flat_map(to_stream).boxed()
}
