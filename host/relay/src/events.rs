//! The loop for one sink: reads the outbox, sends its events, and deletes the acknowledged ones.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use assent_engine::Engine;
use assent_protocol::TransactionEvent;
use assent_sink::{Connection, MAX_BATCH_SIZE, Sink, SinkError};
use assent_store::{OutboxPage, Store};
use tokio::time::{Instant, sleep};

/// Events that arrive within this interval share their round trips.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// An event becomes a dead letter after it is sent alone and rejected this many times.
const MAX_REJECTIONS: u32 = 3;
/// A failure that took longer than this may be due to the request's size, so batches shrink.
const SLOW_FAILURE_THRESHOLD: Duration = Duration::from_secs(5);
/// How long to retry a rate-limited receiver while bisecting a batch to find a rejected event.
const BISECTION_TIMEOUT: Duration = Duration::from_secs(70);
const BISECTION_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Whether a sink's outbox has more rows after the page that was just delivered.
enum Backlog {
    Remaining,
    Drained,
}

/// Delivers the events of `sink` whenever it is in this node's shard. Never returns.
pub(crate) async fn run_sink_relay(engine: Arc<Engine>, store: Arc<Store>, sink: Arc<Sink>) {
    let mut connection = None;
    let mut delay = POLL_INTERVAL;
    let mut batch_limit = MAX_BATCH_SIZE;
    // Only one node sends to each sink, which keeps its events in order.
    let shard_key = sink.name.bytes().map(i64::from).sum();
    loop {
        if !engine.membership().get_shard().is_some_and(|shard| shard.contains(shard_key)) {
            connection = None;
            sink.health.set_error(None::<String>);
        } else if engine.node().is_store_reachable() {
            let result =
                deliver_outbox_page(&store, &sink, &mut connection, &mut batch_limit).await;
            sink.health.set_error(result.as_ref().err());
            delay = if result.is_ok() { POLL_INTERVAL } else { MAX_RETRY_DELAY.min(2 * delay) };
            if let Ok(Backlog::Remaining) = result {
                continue;
            }
        }
        sleep(delay).await;
    }
}

/// Sends one page of the outbox to `sink`, and returns whether more rows are waiting. An error
/// leaves `cached_connection` empty. `batch_limit`, the number of events per acknowledgement,
/// shrinks after a slow failure and grows after a success.
async fn deliver_outbox_page(
    store: &Store,
    sink: &Sink,
    cached_connection: &mut Option<Connection>,
    batch_limit: &mut usize,
) -> Result<Backlog> {
    // On a new connection, as after a failure, acknowledge each request separately. Otherwise a
    // receiver that accepts only a few requests in a row would get the same events forever.
    let max_events =
        if cached_connection.is_some() { 8 * MAX_BATCH_SIZE } else { MAX_BATCH_SIZE / 2 };
    let connection = match cached_connection.take() {
        Some(connection) => connection,
        None => sink.connect().await?,
    };
    let OutboxPage { rows, has_more } = store.outbox().read_pending_rows(&sink.name).await?;
    let mut remaining_rows = &rows[..];
    while !remaining_rows.is_empty() {
        let mut events = Vec::new();
        let max_events = max_events.min(*batch_limit);
        let batch = remaining_rows.iter().take_while(|row| {
            let fits = events.len() < max_events;
            events.extend(row.lines.lines().filter(|_| fits));
            fits
        });
        let batch_rows;
        (batch_rows, remaining_rows) = remaining_rows.split_at(batch.count());
        let started_at = Instant::now();
        let send_result = send_events(&connection, &events).await;
        match send_result {
            Ok(_) => *batch_limit = (2 * max_events).max(*batch_limit),
            Err(_) if started_at.elapsed() > SLOW_FAILURE_THRESHOLD => {
                *batch_limit = events.len().min(MAX_BATCH_SIZE).div_ceil(2).max(1)
            }
            Err(_) => {}
        }
        let rejected = send_result?;
        store.outbox().acknowledge_rows(&sink.name, batch_rows, &rejected).await?;
        for (event, reason) in rejected {
            let sink = &sink.name;
            let event = TransactionEvent::extract_id(event);
            tracing::error!(code = "DEAD_LETTERS", sink, event, "{reason}");
        }
    }
    *cached_connection = Some(connection);
    Ok(if has_more { Backlog::Remaining } else { Backlog::Drained })
}

/// Sends `events` in order, bisecting a rejected chunk. Returns each event that was rejected
/// [`MAX_REJECTIONS`] times on its own, with the reason. Fails if the sink is down.
async fn send_events<'a>(
    connection: &Connection,
    events: &[&'a str],
) -> Result<Vec<(&'a str, String)>> {
    let mut chunks: Vec<_> = events.chunks(MAX_BATCH_SIZE).rev().map(|chunk| (chunk, 1)).collect();
    let mut rejected = Vec::new();
    let mut retry_deadline = None;
    while let Some((chunk, attempt)) = chunks.pop() {
        let send_result = connection.send(chunk).await;
        if let Err(SinkError::Rejected(_)) = send_result {
            retry_deadline = Some(Instant::now() + BISECTION_TIMEOUT);
        }
        match (send_result, chunk) {
            (Ok(()), _) => {}
            // Retry, because failing here would restart the bisection.
            (Err(SinkError::Unavailable(_)), _)
                if retry_deadline.is_some_and(|deadline| Instant::now() < deadline) =>
            {
                chunks.push((chunk, attempt));
                sleep(BISECTION_RETRY_DELAY).await;
            }
            (Err(SinkError::Unavailable(error)), _) => return Err(error),
            (Err(SinkError::Rejected(reason)), [event]) if attempt == MAX_REJECTIONS => {
                rejected.push((*event, reason))
            }
            (Err(SinkError::Rejected(_)), [_]) => chunks.push((chunk, attempt + 1)),
            (Err(SinkError::Rejected(_)), _) => {
                let (first, second) = chunk.split_at(chunk.len() / 2);
                chunks.extend([(second, 1), (first, 1)]);
            }
        }
    }
    Ok(rejected)
}
