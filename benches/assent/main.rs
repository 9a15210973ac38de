//! The benchmarks behind `docs/performance.md`: `cargo bench -- --help`.
//!
//! `options` has the command line and `harness` the shared code. Each other module is a benchmark.

mod archive;
mod builds;
mod calls;
mod cli;
mod cluster;
mod comparison;
mod events;
mod failover;
mod fairness;
mod harness;
mod isolation;
mod jobs;
mod large_store;
mod lists;
mod maintenance;
mod open_loop;
mod operating;
mod options;
mod repairs;
mod restart;
mod start_up;
mod variations;
mod xa;

use clap::Parser;

use crate::{
    harness::table::Table,
    options::{Benchmark, Options},
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

// The load generator and the participant share one thread, to minimize their CPU use.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let file_limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let file_limit = rustix::process::Rlimit { current: file_limit.maximum, ..file_limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, file_limit)?;

    let all = <Benchmark as clap::ValueEnum>::value_variants();
    let mut table = Table::default();
    for benchmark in all
        .iter()
        .filter(|benchmark| options.benchmarks.is_empty() || options.benchmarks.contains(benchmark))
    {
        if let Err(error) = run_benchmark(*benchmark, &options, &mut table).await {
            table.record_failure(&error);
        }
    }
    table.finish()
}

/// Runs `benchmark` and prints its results. `table` counts the rows that fail.
async fn run_benchmark(
    benchmark: Benchmark,
    options: &Options,
    table: &mut Table,
) -> anyhow::Result<()> {
    match benchmark {
        Benchmark::Saga => comparison::compare_sagas(options).await?,
        Benchmark::Latency => comparison::compare_latency(options).await?,
        Benchmark::TwoPhase => comparison::compare_two_phase(options).await?,
        Benchmark::Builds => builds::run(options).await?,
        Benchmark::OpenLoop => open_loop::run(options).await?,
        Benchmark::LargeStore => large_store::run(options).await?,
        Benchmark::Variations => variations::measure_shapes(options, table).await,
        Benchmark::Participants => variations::measure_participants(options, table).await,
        Benchmark::Locks => variations::measure_locks(options, table).await,
        Benchmark::Languages => variations::measure_languages(options, table).await,
        Benchmark::Xa => xa::run(options, table).await,
        Benchmark::Events => events::run(options, table).await,
        Benchmark::Lists => lists::run(options, table).await?,
        Benchmark::Repairs => repairs::run(options, table).await,
        Benchmark::Archive => archive::run(options, table).await,
        Benchmark::Maintenance => maintenance::run(options, table).await,
        Benchmark::StartUp => start_up::run(options, table).await,
        Benchmark::Cli => cli::run(table).await?,
        Benchmark::Restart => restart::run(options).await?,
        Benchmark::Failover => failover::run(options).await?,
        Benchmark::Nodes => cluster::measure_nodes(options).await?,
        Benchmark::Backlog => cluster::measure_backlog(options).await?,
        Benchmark::Swaps => isolation::measure_swaps(options).await?,
        Benchmark::Neighbours => isolation::measure_neighbours(options).await?,
        Benchmark::Fairness => fairness::compare_neighbours(options).await?,
        Benchmark::Outage => fairness::compare_outage(options).await?,
        Benchmark::Calls => calls::run(options).await?,
        Benchmark::Jobs => jobs::run(options).await?,
        Benchmark::Operating => operating::run(options).await?,
    }
    Ok(())
}
