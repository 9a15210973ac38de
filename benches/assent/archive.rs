//! How fast finished transactions move to an archive in a directory.

use std::{fs, time::Instant};

use anyhow::{Context, Result};
use assent_api::view::PageView;

use crate::{
    harness::{
        assent_target::AssentTarget,
        server::{Server, wait_until},
        table::{Table, format_time_per_item, iterate_stores},
        workload::SAGA,
    },
    options::Options,
};

/// Measures archiving on each `--store`, at two sizes.
pub async fn run(options: &Options, table: &mut Table) {
    for store in iterate_stores("Archiving finished sagas", options) {
        for count in [10_000, 50_000] {
            table.print_row(&format!("{count} sagas"), measure_archiving(store, count)).await;
        }
    }
}

/// Times archiving `count` finished sagas from `store`, and then reading one of them back.
/// Returns both times as a report line.
async fn measure_archiving(store: &str, count: usize) -> Result<String> {
    let mut target = AssentTarget::start(store).await?;
    target.run_transactions(count, SAGA).await?;
    let AssentTarget { server, participant } = &mut target;
    participant.verify_calls()?;
    let newest_id = get_newest_id(server).await?.context("no transaction is listed")?;

    // Retention is read only at start.
    server.stop().await?;
    let config = server.path("assent.toml");
    fs::write(
        &config,
        fs::read_to_string(&config)? + "[retention]\narchive = 'old'\ncommitted = '1ms'",
    )?;
    let started = Instant::now();
    server.restart().await?;
    wait_until("all transactions to be archived", async || {
        Ok(get_newest_id(server).await?.is_none())
    })
    .await?;
    let elapsed = started.elapsed();
    let lookup_started_at = Instant::now();
    server.get(&format!("/v1/transactions/{newest_id}")).await?;
    Ok(format!(
        "{}  one is shown in {:.1?}",
        format_time_per_item(count, elapsed),
        lookup_started_at.elapsed()
    ))
}

/// Returns the id of the newest transaction in the store, or `None` if it is empty.
async fn get_newest_id(server: &Server) -> Result<Option<String>> {
    let page: PageView = serde_json::from_slice(&server.get("/v1/transactions?limit=1").await?)?;
    Ok(page.transactions.first().map(|transaction| transaction.summary.id.to_string()))
}
