//! The CPU cost of more nodes, and the effect of a million open transactions.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;

use crate::{
    harness::{
        connection::Connection,
        participant::{CALL_TIMEOUT, Participant},
        server::Server,
        statistics::median,
        store::{SQLITE, Store},
        usage,
        workload::{SAGA, Workload},
    },
    options::Options,
};

const CLIENT_COUNT: usize = 256;
const OPEN_TRANSACTION_COUNT: usize = 1_000_000;

/// Prints the rate and CPU time per transaction with one node and with three, on shared stores.
pub async fn measure_nodes(options: &Options) -> Result<()> {
    let participant = Participant::start().await?;
    if options.store.iter().all(|server| server == SQLITE) {
        println!("\nTo measure more nodes, give a --store that they can share");
    }
    for server in options.store.iter().filter(|server| *server != SQLITE) {
        let store = Store::create(server).await?;
        let config = participant.format_config("bank");
        println!(
            "\nCPU for each transaction on {}, with {CLIENT_COUNT} clients in all",
            store.kind
        );
        let mut rounds = [(1, Vec::new()), (3, Vec::new())];
        for _ in 0..options.rounds {
            for (count, samples) in &mut rounds {
                let servers =
                    try_join_all((0..*count).map(|_| Server::start_with_store(&store, &config)))
                        .await?;
                let addresses: Vec<_> = servers.iter().map(|node| node.address).collect();
                let ids: Vec<_> = servers.iter().map(Server::id).collect();
                usage::wait_until_idle().await?;
                let load = SAGA.run(&addresses, &participant, CLIENT_COUNT, options.timing);
                let (run, cpu) = usage::measure_cpu(load, &ids, options.timing).await?;
                samples.push([run.rate, cpu.servers, cpu.with_database]);
                servers[0].wait_until_all_finished().await?;
            }
        }
        for (count, samples) in rounds {
            let [rate, node_cpu, total_cpu] =
                [0, 1, 2].map(|index| median(samples.iter().map(|sample| sample[index])));
            println!(
                "{count} nodes {rate:>7.0} tx/s  {node_cpu:.0} µs in the nodes  {total_cpu:.0} µs with the database"
            );
        }
    }
    Ok(())
}

/// Prints the memory, restart time and saga rate with `OPEN_TRANSACTION_COUNT` prepared.
pub async fn measure_backlog(options: &Options) -> Result<()> {
    let participant = Participant::start().await?;
    for server in &options.store {
        let store = Store::create(server).await?;
        let config = participant.format_config("bank");
        println!(
            "\n{OPEN_TRANSACTION_COUNT} prepared transactions that wait for their caller, on {}",
            store.kind
        );
        let mut full = Server::start_with_store(&store, &config).await?;
        let client = async |_| {
            let mut connection = Connection::connect(full.address).await?;
            let prepare = Workload { mode: "two-phase", step_count: 1, ..SAGA };
            for _ in 0..OPEN_TRANSACTION_COUNT / 250 {
                let id = uuid::Uuid::now_v7().to_string();
                let request = prepare.build_json_request(&id);
                let request = request.replace(r#""auto""#, r#""manual","timeout_seconds":86400"#);
                let prepared = participant.expect_calls(&id, 1);
                connection.send("POST", "/v1/transactions", request.into()).await?;
                tokio::time::timeout(CALL_TIMEOUT, prepared).await??;
            }
            anyhow::Ok(())
        };
        try_join_all((0..250).map(client)).await?;
        println!(
            "{} open  {:.0} MB",
            full.count_open_transactions().await?,
            full.read_anonymous_megabytes()
        );
        tokio::time::sleep(Duration::from_secs(2)).await;

        full.kill();
        let started = Instant::now();
        full.restart().await?;
        full.get("/ready").await?;
        println!("ready {:.0?} after starting", started.elapsed());
        let mut rates = [Vec::new(), Vec::new()];
        for _ in 0..options.rounds {
            let empty = Server::start_with_store(&Store::create(server).await?, &config).await?;
            for (server, rates) in [&empty, &full].into_iter().zip(&mut rates) {
                rates.push(
                    SAGA.run(&[server.address], &participant, CLIENT_COUNT, options.timing)
                        .await?
                        .rate,
                );
            }
        }
        let [empty_rate, full_rate] = rates.map(median);
        println!(
            "{full_rate:.0} tx/s against {empty_rate:.0} with none open ({:.0}%)  {:.0} MB",
            100.0 * full_rate / empty_rate,
            full.read_anonymous_megabytes()
        );
    }
    Ok(())
}
