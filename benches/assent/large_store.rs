//! The cost of a large store for callers whose transaction ids are random.

use std::time::Instant;

use anyhow::Result;

use crate::{
    harness::{
        assent_target::AssentTarget,
        fill,
        rounds::Rounds,
        target::BenchmarkTarget,
        workload::{SAGA, Workload},
    },
    options::Options,
};

const RANDOM_ID_SAGA: Workload = Workload { random_ids: true, ..SAGA };
/// The number of real transactions, of which the rest are copies.
const ORIGINAL_COUNT: usize = 10_000;

/// Fills each `--store` to `--finished` transactions, and compares it with an empty one.
pub async fn run(options: &Options) -> Result<()> {
    for store in &options.store {
        println!("\nSagas with random ids, on {} finished ones and on none", options.finished);
        let mut large = AssentTarget::start(store).await?;
        large.run_transactions(ORIGINAL_COUNT, RANDOM_ID_SAGA).await?;
        let clients = BenchmarkTarget::Assent(&large)
            .find_best_concurrency(RANDOM_ID_SAGA, &options.clients)
            .await?;
        let started = Instant::now();
        fill::fill_store(options.finished, &mut large.server).await?;
        println!("  filled in {:.0?}", started.elapsed());
        compare_with_empty_store(&large, store, RANDOM_ID_SAGA, clients, options).await?;
    }
    Ok(())
}

/// Runs `workload` alternately on `large` and on an empty store, and prints both rates. `store` is
/// the value of `--store` that `large` was started with.
pub async fn compare_with_empty_store(
    large: &AssentTarget,
    store: &str,
    workload: Workload,
    clients: usize,
    options: &Options,
) -> Result<()> {
    let round = async |target: &AssentTarget| {
        BenchmarkTarget::Assent(target).run_round(workload, clients, options.timing).await
    };
    let mut empty_rounds = Rounds::default();
    let mut large_rounds = Rounds::default();
    for _ in 0..options.rounds {
        // A store does not stay empty, so each round has a new one.
        empty_rounds.push(round(&AssentTarget::start(store).await?).await?);
        large_rounds.push(round(large).await?);
    }
    println!("empty {empty_rounds}");
    println!("large {large_rounds}  {}", large.server.format_memory());
    let rate_percent = 100.0 * large_rounds.median().rate / empty_rounds.median().rate;
    println!("{rate_percent:.0}% kept, with {clients} clients");
    Ok(())
}
