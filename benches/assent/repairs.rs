//! Bulk repairs, timed from the first request until every step is applied.

use std::{sync::atomic::Ordering::Relaxed, time::Instant};

use anyhow::{Result, ensure};
use assent_api::operator::{RepairRequest, RepairResponse};

use crate::{
    harness::{
        assent_target::AssentTarget,
        connection::Connection,
        table::{Table, format_time_per_item, iterate_stores},
        workload::{SAGA, Workload},
    },
    options::Options,
};

/// Measures retry, reconcile and resume on each `--store`, at two sizes.
pub async fn run(options: &Options, table: &mut Table) {
    for store in iterate_stores("Unblocking many steps, until all are applied", options) {
        for count in [1000, 10_000] {
            table.print_row(&format!("retrying {count} parked"), measure_retry(store, count)).await;
        }
        for count in [1000, 10_000] {
            table
                .print_row(&format!("reconciling {count} open"), measure_reconcile(store, count))
                .await;
        }
        for count in [5000, 50_000] {
            table
                .print_row(&format!("resuming {count} paused"), measure_resume(store, count))
                .await;
        }
    }
}

/// Times `store reconcile` on a held store with `count` open transactions.
/// Returns a report line with the total time, the time per transaction and the rate.
async fn measure_reconcile(store: &str, count: usize) -> Result<String> {
    let target = AssentTarget::start_with_config(store, |participant| {
        participant.format_parking_config("bank")
    })
    .await?;
    target.park_transactions(count).await?;
    target.server.time_command("store hold --reason benchmark", 0).await?;
    Ok(format_time_per_item(count, target.server.time_command("store reconcile", 0).await?))
}

/// Times resuming a paused participant until its `count` queued transactions finish.
/// Returns a report line with the total time, the time per transaction and the rate.
async fn measure_resume(store: &str, count: usize) -> Result<String> {
    let target = AssentTarget::start(store).await?;
    let send_command = async |path| {
        let body = r#"{"participant":"bank","reason":"to be measured"}"#.into();
        Connection::connect(target.server.address).await?.send("POST", path, body).await
    };
    send_command("/v1/participants/pause").await?;
    target.create_transactions(count, Workload { mode: "deferred", step_count: 1, ..SAGA }).await?;
    let started = Instant::now();
    send_command("/v1/participants/resume").await?;
    target.server.wait_until_all_finished().await?;
    let time = started.elapsed();
    target.participant.verify_calls()?;
    Ok(format_time_per_item(count, time))
}

/// Times retrying `count` parked transactions until all finish.
/// Returns a report line with the total time, the time per transaction and the rate.
async fn measure_retry(store: &str, count: usize) -> Result<String> {
    let target = AssentTarget::start_with_config(store, |participant| {
        participant.format_parking_config("bank")
    })
    .await?;
    target.park_transactions(count).await?;
    target.participant.accepts_refused.store(true, Relaxed);

    let mut operator = Connection::connect(target.server.address).await?;
    let action = "retry".into();
    let reason = "the participant is fixed".into();
    let mut request = RepairRequest { action, reason, parked: true, ..Default::default() };
    let started = Instant::now();
    let mut repaired = 0;
    loop {
        let page =
            operator.send("POST", "/v1/repairs", serde_json::to_vec(&request)?.into()).await?;
        let page: RepairResponse = serde_json::from_slice(&page)?;
        repaired += page.transactions.iter().filter(|result| result.refusal.is_empty()).count();
        request.cursor = page.next_cursor;
        if request.cursor.is_empty() {
            break;
        }
    }
    ensure!(repaired == count, "only {repaired} of {count} transactions were repaired");
    target.server.wait_until_all_finished().await?;
    let time = started.elapsed();
    target.participant.verify_calls()?;
    Ok(format_time_per_item(count, time))
}
