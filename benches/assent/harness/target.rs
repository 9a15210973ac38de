//! A coordinator in a comparison. Each has its own participant, so that late duplicate calls from
//! one are not attributed to another.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};

use super::{
    assent_target::AssentTarget,
    load::{SHORT_TIMING, Timing},
    participant::Participant,
    peer::Peer,
    rounds::Round,
    usage,
    workload::{Transport, Workload},
};

/// A running third-party coordinator, with its own participant.
pub struct PeerTarget {
    pub peer: Peer,
    participant: Arc<Participant>,
}

/// Either Assent or a peer.
#[derive(Clone, Copy)]
pub enum BenchmarkTarget<'a> {
    Assent(&'a AssentTarget),
    Peer(&'a PeerTarget),
}

impl PeerTarget {
    /// Starts a participant for `peer`, which must already be running.
    pub async fn start(peer: &Peer) -> Result<Self> {
        Ok(Self { peer: peer.clone(), participant: Participant::start().await? })
    }

    /// Runs `workload` through the peer's protocol with `clients` concurrent clients.
    async fn run_round(&self, workload: Workload, clients: usize, timing: Timing) -> Result<Round> {
        let node = [self.peer.address];
        let workload = Workload { transport: Transport::Peer(self.peer.kind), ..workload };
        usage::measure_cpu(workload.run(&node, &self.participant, clients, timing), &[], timing)
            .await
    }
}

impl BenchmarkTarget<'_> {
    /// The label of this target in the results.
    pub fn name(self) -> String {
        match self {
            Self::Assent(assent) => format!("Assent, {}", assent.server.store.kind),
            Self::Peer(peer_target) => peer_target.peer.name.clone(),
        }
    }

    /// Waits for the machine to be idle, then runs `workload` with `clients` concurrent clients.
    pub async fn run_round(
        self,
        workload: Workload,
        clients: usize,
        timing: Timing,
    ) -> Result<Round> {
        usage::wait_until_idle().await?;
        let result = match self {
            Self::Assent(assent) => {
                let result = assent.run_round(workload, clients, timing).await;
                assent.server.store.vacuum_and_checkpoint().await?;
                result
            }
            Self::Peer(peer_target) => peer_target.run_round(workload, clients, timing).await,
        };
        result.with_context(|| format!("{} with {clients} clients", self.name()))
    }

    /// Returns the client count among `counts` with the highest rate over two short rounds.
    pub async fn find_best_concurrency(
        self,
        workload: Workload,
        counts: &[usize],
    ) -> Result<usize> {
        if let [only] = counts {
            return Ok(*only);
        }
        let mut rates = BTreeMap::<usize, f64>::new();
        // Forward and then in reverse, since a growing store favours the earlier rounds.
        for &clients in counts.iter().chain(counts.iter().rev()) {
            match (self.run_round(workload, clients, SHORT_TIMING).await, self) {
                (Ok((stats, _)), _) => *rates.entry(clients).or_default() += stats.rate / 2.0,
                // A peer that fails under too many clients may still work with fewer.
                (Err(error), Self::Peer(_)) => println!("  skipped: {error:#}"),
                (Err(error), Self::Assent(_)) => return Err(error),
            }
        }
        let tried: Vec<_> =
            rates.iter().map(|(clients, rate)| format!("{rate:.0} with {clients}")).collect();
        println!("  tried {}: {}", self.name(), tried.join(", "));
        let best = rates.iter().max_by(|a, b| a.1.total_cmp(b.1));
        Ok(*best.context("every client count failed")?.0)
    }
}
