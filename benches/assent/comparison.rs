//! Compares Assent on each store with each peer, in alternating rounds.

use anyhow::Result;
use futures_util::future::try_join_all;

use crate::{
    harness::{
        assent_target::AssentTarget,
        rounds::Rounds,
        target::{BenchmarkTarget, PeerTarget},
        workload::{SAGA, TWO_PHASE, Workload},
    },
    options::Options,
};

/// One target for each `--store` and each `--peer`.
struct Targets {
    assent_targets: Vec<AssentTarget>,
    peer_targets: Vec<PeerTarget>,
}

/// One row of a comparison: a target, its load and its results so far.
struct TargetRun<'a> {
    target: BenchmarkTarget<'a>,
    workload: Workload,
    clients: usize,
    rounds: Rounds,
}

/// Compares the throughput of two-step sagas.
pub async fn compare_sagas(options: &Options) -> Result<()> {
    compare_throughput("Two-step sagas", SAGA, options).await
}

/// Compares the throughput of two-phase commits with each peer's TCC.
pub async fn compare_two_phase(options: &Options) -> Result<()> {
    compare_throughput("Two participants in two phases, or a peer's TCC", TWO_PHASE, options).await
}

/// Prints, under `title`, the rate of `workload` on every target at its best client count.
async fn compare_throughput(title: &str, workload: Workload, options: &Options) -> Result<()> {
    println!("\n{title}: the median of {} alternating rounds", options.rounds);
    let targets = Targets::start(options).await?;
    let mut entries = Vec::new();
    for target in targets.list_targets() {
        let clients = target.find_best_concurrency(workload, &options.clients).await?;
        entries.push(TargetRun { target, workload, clients, rounds: Rounds::default() });
    }
    run_alternating_rounds(&mut entries, options).await?;
    for TargetRun { target, clients, rounds, .. } in &entries {
        print!("{:<20} {clients:>4} clients {rounds}", target.name());
        if let BenchmarkTarget::Assent(assent) = target {
            print!("  {}", assent.server.format_memory());
        }
        println!();
    }
    let (assent, peers) = entries.split_at(targets.assent_targets.len());
    for assent_run in assent {
        for peer_run in peers {
            let ratio = assent_run.rounds.median().rate / peer_run.rounds.median().rate;
            println!("{} against {}: {ratio:.2}", assent_run.target.name(), peer_run.target.name());
        }
    }
    Ok(())
}

/// Compares the saga latency of a single client.
pub async fn compare_latency(options: &Options) -> Result<()> {
    println!("\nOne client's two-step saga: the median of {} alternating rounds", options.rounds);
    let targets = Targets::start(options).await?;
    let mut entries = Vec::new();
    for target in targets.list_targets() {
        let wait_modes = match target {
            BenchmarkTarget::Assent(_) => vec![true, false],
            BenchmarkTarget::Peer(peer_target) => vec![peer_target.peer.kind.can_wait()],
        };
        for waits in wait_modes {
            let workload = Workload { waits, ..SAGA };
            entries.push(TargetRun { target, workload, clients: 1, rounds: Rounds::default() });
        }
    }
    run_alternating_rounds(&mut entries, options).await?;
    for TargetRun { target, workload, rounds, .. } in &entries {
        let end = if workload.waits { "the final state" } else { "the second call" };
        println!("{:<20} to {end} {}", target.name(), rounds.median());
    }
    println!(
        "A peer that cannot wait is timed to the participant's second call. That favours it, \
         since it has yet to store the final state."
    );
    Ok(())
}

/// Runs `--rounds` rounds of each of `entries` in turn, so that drift affects all alike.
async fn run_alternating_rounds(entries: &mut [TargetRun<'_>], options: &Options) -> Result<()> {
    for _ in 0..options.rounds {
        for TargetRun { target, workload, clients, rounds } in &mut *entries {
            rounds.push(target.run_round(*workload, *clients, options.timing).await?);
        }
    }
    Ok(())
}

impl Targets {
    async fn start(options: &Options) -> Result<Self> {
        Ok(Self {
            assent_targets: try_join_all(
                options.store.iter().map(|store| AssentTarget::start(store)),
            )
            .await?,
            peer_targets: try_join_all(options.peer.iter().map(PeerTarget::start)).await?,
        })
    }

    /// Lists the Assent targets, then the peers.
    fn list_targets(&self) -> impl Iterator<Item = BenchmarkTarget<'_>> {
        self.assent_targets
            .iter()
            .map(BenchmarkTarget::Assent)
            .chain(self.peer_targets.iter().map(BenchmarkTarget::Peer))
    }
}
