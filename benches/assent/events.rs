//! The cost of delivering every event, and the delivery lag.

use std::{cell::Cell, convert::Infallible, sync::atomic::Ordering::Relaxed, time::Instant};

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;

use crate::{
    harness::{
        assent_target::AssentTarget,
        connection::Connection,
        load::SHORT_TIMING,
        participant::count_event_ids,
        server::wait_until,
        table::{Table, iterate_stores},
        workload::{EVENTS_PER_SAGA, SAGA},
    },
    options::Options,
};

const CLIENT_COUNT: usize = 64;

/// Measures sagas on each `--store` with no event consumer, with a webhook and with a watch.
pub async fn run(options: &Options, table: &mut Table) {
    for store in
        iterate_stores(&format!("The events of sagas, with {CLIENT_COUNT} clients"), options)
    {
        table.print_row("nobody listens", measure_without_consumer(store)).await;
        table.print_row("a webhook sink", measure_webhook(store)).await;
        table.print_row("a live watch", measure_watch(store)).await;
    }
}

/// Runs the load on `store` with no event consumer, and returns a report line.
async fn measure_without_consumer(store: &str) -> Result<String> {
    measure_load(&AssentTarget::start(store).await?).await
}

/// Runs the load on `store` with events sent to a webhook, and returns a report line.
async fn measure_webhook(store: &str) -> Result<String> {
    let target = AssentTarget::start_with_config(store, |participant| {
        participant.format_config("bank") + "[sinks.hook]\n" + &participant.format_webhook_config()
    })
    .await?;
    measure_delivery(&target, || target.participant.events.load(Relaxed)).await
}

/// Runs the load on `store` with one client watching its events, and returns a report line.
async fn measure_watch(store: &str) -> Result<String> {
    let target = AssentTarget::start(store).await?;
    let ids = Cell::new(0);
    let mut watcher = Connection::connect(target.server.address).await?;
    let stream = watcher.send_streaming("GET", "/v1/events", Bytes::new()).await?;
    tokio::select! {
        // The stream gives each id once by itself and once in the data.
        stats = measure_delivery(&target, || ids.get() / 2) => stats,
        Err(error) = count_ids(stream, &ids) => Err(error),
    }
}

/// Adds the event ids in `stream` to `ids`. Returns an error when the stream ends.
async fn count_ids(mut stream: Incoming, ids: &Cell<usize>) -> Result<Infallible> {
    let mut last = Bytes::new();
    while let Some(frame) = stream.frame().await {
        last = frame?.into_data().unwrap_or_default();
        ids.update(|count| count + count_event_ids(&last));
    }
    let end = &last[last.len().saturating_sub(300)..];
    bail!("the watch ended with {:?}", String::from_utf8_lossy(end))
}

/// Runs the load, and waits until `count_received` reports every event. Fails on duplicates.
/// Returns a report line with the load statistics, the event count and the last event's lag.
async fn measure_delivery(
    target: &AssentTarget,
    count_received: impl Fn() -> usize,
) -> Result<String> {
    let stats = measure_load(target).await?;
    let finished_at = Instant::now();
    let expected_count = EVENTS_PER_SAGA * target.server.count_committed().await?;
    wait_until("every event", async || Ok(count_received() >= expected_count)).await?;
    ensure!(
        count_received() == expected_count,
        "{} events arrived; expected {expected_count}",
        count_received()
    );
    Ok(format!(
        "{stats}  {expected_count} events, the last {:.0?} after the load",
        finished_at.elapsed()
    ))
}

/// Runs one short round of sagas on `target`, and formats its rate, CPU time and memory.
async fn measure_load(target: &AssentTarget) -> Result<String> {
    let (stats, cpu) = target.run_round(SAGA, CLIENT_COUNT, SHORT_TIMING).await?;
    Ok(format!(
        "{stats}  {:.0} CPU µs  {:.0} MB",
        cpu.servers,
        target.server.read_anonymous_megabytes()
    ))
}
