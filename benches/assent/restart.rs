//! The time to finish the transactions that a SIGKILL interrupted.

use std::{sync::Arc, time::Instant};

use anyhow::{Result, ensure};

use crate::{
    harness::{
        connection::Connection, participant::Participant, server::Server, store::Store,
        workload::SAGA,
    },
    options::Options,
};

/// Measures recovery on each `--store`.
pub async fn run(options: &Options) -> Result<()> {
    for server in &options.store {
        measure_recovery(&Store::create(server).await?, options).await?;
    }
    Ok(())
}

/// Kills a loaded server on `store`, and prints the time until all its transactions finish: by a
/// restart on SQLite, and otherwise on two other nodes.
async fn measure_recovery(store: &Arc<Store>, options: &Options) -> Result<()> {
    let participant = Participant::start().await?;
    let mut server = Server::start_with_store(store, &participant.format_config("bank")).await?;
    let mut survivors = Vec::new();
    for _ in store.url.iter().cycle().take(2) {
        survivors.push(Server::start_with_store(store, &participant.format_config("bank")).await?);
    }
    let recovered_by = if survivors.is_empty() { "a restart" } else { "two other nodes" };
    println!(
        "\nSIGKILL with 256 clients on {}: until all is finished by {recovered_by}",
        store.kind
    );
    for _ in 0..options.rounds {
        let client = |_| {
            let participant = participant.clone();
            let address = server.address;
            tokio::spawn(async move {
                let mut connection = Connection::connect(address).await?;
                let mut acknowledged = Vec::new();
                loop {
                    let id = uuid::Uuid::now_v7().to_string();
                    drop(participant.expect_calls(&id, SAGA.call_count()));
                    let request = SAGA.build_json_request(&id).into();
                    if connection.send("POST", "/v1/transactions", request).await.is_err() {
                        return anyhow::Ok(acknowledged);
                    }
                    acknowledged.push(id);
                }
            })
        };
        let clients: Vec<_> = (0..256).map(client).collect();
        tokio::time::sleep(options.timing.warm_up).await;
        server.kill();
        let killed_at = Instant::now();
        let acknowledged = futures_util::future::try_join_all(clients).await?;
        let mut pending_ids = acknowledged.into_iter().collect::<Result<Vec<_>>>()?.concat();
        pending_ids.retain(|id| participant.is_pending(id));

        if survivors.is_empty() {
            server.restart().await?;
        }
        survivors.first().unwrap_or(&server).wait_until_all_finished().await?;
        println!(
            "{:>6} acknowledged and unfinished  {:.0?}",
            pending_ids.len(),
            killed_at.elapsed()
        );
        if !survivors.is_empty() {
            server.restart().await?;
        }
        ensure!(
            !pending_ids.iter().any(|id| participant.is_pending(id)),
            "an acknowledged transaction was lost"
        );
    }
    Ok(())
}
