//! The cost of adapter swaps and noisy neighbours to a healthy participant.

use std::{fs, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Result, ensure};

use crate::{
    harness::{
        adapters::{self, FAULTY_ADAPTER_PATH},
        connection::Connection,
        load::LoadStats,
        participant::Participant,
        server::Server,
        workload::SAGA,
    },
    options::Options,
};

const CLIENT_COUNT: usize = 64;
const SWAP_COUNT: u32 = 100;

/// Prints saga latency with and without swaps. Each swap loads a component that is not running.
pub async fn measure_swaps(options: &Options) -> Result<()> {
    println!("\n{SWAP_COUNT} swaps of the component in each round, with {CLIENT_COUNT} clients");
    let participant = Participant::start().await?;
    let server = Server::start(&participant.format_config("bank")).await?;
    let mut operator = Connection::connect(server.address).await?;
    let mut deploy = async |build: u32| {
        let name = format!("{build}.wasm");
        if !server.path(&name).exists() {
            fs::write(server.path(&name), adapters::build_distinct_http_adapter(build)?)?;
        }
        fs::write(
            server.path("new.toml"),
            participant.format_config("bank").replace("builtin:http", &name),
        )?;
        fs::rename(server.path("new.toml"), server.path("assent.toml"))?;
        operator.send("POST", "/v1/reload", Default::default()).await
    };
    // Compilation has lower priority than the load, so 100 cold builds would not fit in a round.
    const BUILD_COUNT: u32 = 10;
    for build in 0..BUILD_COUNT {
        deploy(build).await?;
    }

    let mut baseline = Vec::new();
    let mut swapping = Vec::new();
    let mut memory = Vec::new();
    for _ in 0..options.rounds {
        baseline
            .push(SAGA.run(&[server.address], &participant, CLIENT_COUNT, options.timing).await?);
        memory.push(format!("{:.0}", server.read_anonymous_megabytes()));
        let swap = async {
            let start = tokio::time::Instant::now() + options.timing.warm_up;
            for swap in 0..SWAP_COUNT {
                tokio::time::sleep_until(start + options.timing.measure * swap / (SWAP_COUNT + 5))
                    .await;
                deploy(swap % BUILD_COUNT).await?;
            }
            ensure!(start.elapsed() < options.timing.measure, "the swaps outlasted the load");
            Ok(())
        };
        let node = [server.address];
        swapping.push(
            tokio::try_join!(SAGA.run(&node, &participant, CLIENT_COUNT, options.timing), swap)?.0,
        );
        memory.push(format!("{:.0}", server.read_anonymous_megabytes()));
    }
    let baseline = LoadStats::median(&baseline);
    let swapping = LoadStats::median(&swapping);
    println!("no swaps   {baseline}");
    println!("swapping   {swapping}  p99 ratio {:.2}", swapping.p99.div_duration_f64(baseline.p99));
    println!("MB after each baseline and each swapping round: {}", memory.join(" "));
    Ok(())
}

/// Prints a healthy participant's rate alone, and beside spinning and hanging calls.
pub async fn measure_neighbours(options: &Options) -> Result<()> {
    println!(
        "\nA healthy participant with {CLIENT_COUNT} clients, beside 256 spinning and 2,000 hanging calls"
    );
    let mut alone = Vec::new();
    let mut contended = Vec::new();
    for _ in 0..options.rounds {
        let participant = Participant::start().await?;
        let no_limits_config = "call_timeout = '1h'\nlimits = { concurrency = 2000 }\n";
        let config = participant.format_config("bank")
            + &participant.format_config("hangs")
            + no_limits_config
            + &format!(
                "[participants.spins]\nadapter = '{FAULTY_ADAPTER_PATH}'\n{no_limits_config}"
            );
        let server = Server::start(&config).await?;
        alone.push(SAGA.run(&[server.address], &participant, CLIENT_COUNT, options.timing).await?);

        let mut connection = Connection::connect(server.address).await?;
        for (name, operation, count) in [("hangs", "hang", 2000), ("spins", "spin", 256)] {
            let job = format!(
                r#"{{"steps":[{{"participant":"{name}","mode":"deferred","operation":"{operation}"}}]}}"#
            );
            for _ in 0..count {
                connection.send("POST", "/v1/transactions", job.clone().into()).await?;
            }
        }
        contended
            .push(SAGA.run(&[server.address], &participant, CLIENT_COUNT, options.timing).await?);
        tokio::time::sleep(Duration::from_millis(200)).await;
        let stuck =
            (participant.hanging_calls.load(Relaxed), server.count_open_transactions().await?);
        ensure!(
            stuck == (2000, 2256),
            "expected 2000 hanging calls and 2256 open transactions, found {stuck:?}"
        );
        let metrics = server.get("/metrics").await?;
        ensure!(!str::from_utf8(&metrics)?.contains("spins"), "a spinning call has ended");
    }
    let alone = LoadStats::median(&alone);
    let contended = LoadStats::median(&contended);
    println!("alone      {alone}");
    println!("crowded    {contended}  {:.0}% kept", 100.0 * contended.rate / alone.rate);
    Ok(())
}
