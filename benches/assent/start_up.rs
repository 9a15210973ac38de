//! Starting with many distinct adapters, first with none compiled and then with all in the cache.

use std::{fs, time::Instant};

use anyhow::Result;

use crate::{
    harness::{
        adapters,
        connection::Connection,
        participant::Participant,
        server::Server,
        store::Store,
        table::{Table, iterate_stores},
        workload::{SAGA, Workload},
    },
    options::Options,
};

const ONE_STEP: Workload = Workload { step_count: 1, waits: true, ..SAGA };

/// Measures startup on each `--store` with 1, 10 and 50 adapters.
pub async fn run(options: &Options, table: &mut Table) {
    for store in iterate_stores("From the start of the process until it is ready", options) {
        for count in [1, 10, 50] {
            table
                .print_row(&format!("{count} distinct adapters"), measure_start_up(store, count))
                .await;
        }
    }
}

/// Times a cold and a warm start on `store` with `count` distinct adapters.
/// Returns the times and memory use of both as a report line.
async fn measure_start_up(store: &str, count: u32) -> Result<String> {
    let store = Store::create(store).await?;
    let participant = Participant::start().await?;
    let directory = tempfile::tempdir()?;
    let mut config = String::new();
    for number in 0..count {
        let path = directory.path().join(format!("{number}.wasm")).display().to_string();
        fs::write(&path, adapters::build_distinct_http_adapter(number)?)?;
        config +=
            &participant.format_config(&format!("bank{number}")).replace("builtin:http", &path);
    }
    let started = Instant::now();
    let mut server = Server::start_with_store(&store, &config).await?;
    let cold = measure_readiness(&server, &participant, count, started).await?;
    server.stop().await?;
    let started = Instant::now();
    server.restart().await?;
    Ok(format!(
        "cold {cold}  warm {}",
        measure_readiness(&server, &participant, count, started).await?
    ))
}

/// Formats the time from `started` until `server` is ready, and until each of its `count`
/// adapters has been called, which exposes any deferred work.
async fn measure_readiness(
    server: &Server,
    participant: &Participant,
    count: u32,
    started: Instant,
) -> Result<String> {
    let mut connection = Connection::connect(server.address).await?;
    connection.get("/ready").await?;
    let ready_after = started.elapsed();
    for number in 0..count {
        let id = ONE_STEP.generate_id();
        drop(participant.expect_calls(&id, ONE_STEP.call_count()));
        let request = ONE_STEP.build_json_request(&id).replace("bank", &format!("bank{number}"));
        connection.send("POST", "/v1/transactions", request.into()).await?;
    }
    let called_after = started.elapsed();
    participant.verify_calls()?;
    Ok(format!(
        "{ready_after:>7.1?}, all called by {called_after:>7.1?}, {:>3.0} MB",
        server.read_anonymous_megabytes()
    ))
}
