//! Two builds of the server under the same load, each running while the other is stopped.
//!
//! The machine's speed changes over seconds, so short slices affect both alike.

use std::{convert::Infallible, path::Path, time::Duration};

use anyhow::Result;
use rustix::process::Signal;

use crate::{
    harness::{
        assent_target::AssentTarget,
        load::Timing,
        participant::Participant,
        server::Server,
        statistics::median,
        store::{Store, get_url_scheme},
        workload::SAGA,
    },
    options::Options,
};

/// A server checks its store after each stop, so a much shorter slice would measure mostly that.
const TIME_SLICE: Duration = Duration::from_millis(500);

/// Prints the rate of the second `--build` relative to the first, for each store and client count.
pub async fn run(options: &Options) -> Result<()> {
    let [baseline, candidate] = &options.build[..] else {
        println!("\nTo compare two builds, give --build twice");
        return Ok(());
    };
    for store in &options.store {
        for &clients in &options.clients {
            let mut ratios = Vec::new();
            for _ in 0..options.rounds {
                // The order alone changes the rate by about 2%, so both orders are run.
                let forward =
                    measure_rate_ratio([baseline, candidate], store, clients, options.timing)
                        .await?;
                let backward =
                    measure_rate_ratio([candidate, baseline], store, clients, options.timing)
                        .await?;
                ratios.push((forward / backward).sqrt());
            }
            let kind = get_url_scheme(store);
            let ratio = median(ratios.iter().copied());
            println!(
                "{kind}, {clients} clients: the second build has {ratio:.3} of the first's rate {ratios:.3?}"
            );
        }
    }
    Ok(())
}

/// Returns the rate of `second` divided by that of `first`, each a new process on an empty store.
async fn measure_rate_ratio(
    [first, second]: [&Path; 2],
    store: &str,
    clients: usize,
    timing: Timing,
) -> Result<f64> {
    let builds = [start_build(first, store).await?, start_build(second, store).await?];
    let run_round = |index: usize| builds[index].run_round(SAGA, clients, timing);
    let rounds = async { tokio::try_join!(run_round(0), run_round(1)) };
    tokio::select! {
        rounds = rounds => rounds.map(|(first, second)| second.0.rate / first.0.rate),
        failure = alternate_builds(&builds) => failure.map(|never| match never {}),
    }
}

/// Starts `binary` on a new database of `store`, with its own participant.
async fn start_build(binary: &Path, store: &str) -> Result<AssentTarget> {
    let store = Store::create(store).await?;
    let participant = Participant::start().await?;
    let server = Server::start_binary(binary, &store, &participant.format_config("bank")).await?;
    Ok(AssentTarget { server, participant })
}

/// Runs one server at a time for `TIME_SLICE`. Returns only if sending a signal fails.
async fn alternate_builds([first, second]: &[AssentTarget; 2]) -> Result<Infallible> {
    loop {
        for (running, stopped) in [(first, second), (second, first)] {
            stopped.server.send_signal(Signal::STOP)?;
            running.server.send_signal(Signal::CONT)?;
            tokio::time::sleep(TIME_SLICE).await;
        }
    }
}
