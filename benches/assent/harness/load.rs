//! Closed-loop load. A transaction counts once the participant has seen all of its calls.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    client::Client,
    participant::{CALL_TIMEOUT, Participant},
    statistics::median,
    workload::{CREATES_PER_READ, Transport, Workload},
};

// The durations of a round. A doc comment here would replace the command's help text.
#[derive(Clone, Copy, clap::Args)]
pub struct Timing {
    /// How long the load runs before each measurement
    #[arg(long, default_value = "3s", value_parser = humantime::parse_duration)]
    pub warm_up: Duration,
    /// How long each measurement lasts
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    pub measure: Duration,
}

/// The timing of a short round.
pub const SHORT_TIMING: Timing =
    Timing { warm_up: Duration::from_secs(1), measure: Duration::from_secs(3) };
/// For transactions that take seconds.
pub const LONG_TIMING: Timing = Timing {
    warm_up: SHORT_TIMING.warm_up.saturating_mul(3),
    measure: SHORT_TIMING.measure.saturating_mul(2),
};

/// The throughput and latency of one round.
#[derive(Clone, Copy)]
pub struct LoadStats {
    /// Transactions per second.
    pub rate: f64,
    pub p50: Duration,
    pub p99: Duration,
}

impl LoadStats {
    /// Returns the median of each field over `rounds`.
    pub fn median(rounds: &[Self]) -> Self {
        Self {
            rate: median(rounds.iter().map(|round| round.rate)),
            p50: median(rounds.iter().map(|round| round.p50)),
            p99: median(rounds.iter().map(|round| round.p99)),
        }
    }
}

impl std::fmt::Display for LoadStats {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:>7.0} tx/s  p50 {:>8.2?}  p99 {:>8.2?}", self.rate, self.p50, self.p99)
    }
}

impl Workload {
    /// Runs this workload on `nodes` with `clients` closed-loop clients. Fails if a transaction
    /// never reaches `participant`, or if Assent makes an unexpected call.
    pub async fn run(
        self,
        nodes: &[SocketAddr],
        participant: &Arc<Participant>,
        clients: usize,
        timing: Timing,
    ) -> Result<LoadStats> {
        let clients = Client::connect_all(clients, self, nodes, participant).await?;
        let unexpected_calls = participant.unexpected_calls.load(Relaxed);
        let start = Instant::now() + timing.warm_up;
        let end = start + timing.measure;
        let run_client = |mut client: Client| async move {
            let mut latencies = Vec::new();
            let mut created = 0;
            while Instant::now() < end {
                let started_at = Instant::now();
                let transaction = async { anyhow::Ok(client.create_transaction().await?.await?) };
                let completion = tokio::time::timeout(CALL_TIMEOUT, transaction).await;
                completion.context("a transaction never reached the participant")??;
                if (start..end).contains(&Instant::now()) {
                    latencies.push(started_at.elapsed());
                }
                created += 1;
                if self.reads && created % CREATES_PER_READ == 0 {
                    client.read_status().await?;
                }
            }
            anyhow::Ok(latencies)
        };
        let clients: tokio::task::JoinSet<_> = clients.into_iter().map(run_client).collect();
        let latencies = clients.join_all().await;
        let mut latencies = latencies.into_iter().collect::<Result<Vec<_>>>()?.concat();
        ensure!(!latencies.is_empty(), "no transaction finished; increase --measure");
        let unexpected_calls = participant.unexpected_calls.load(Relaxed) - unexpected_calls;
        let may_repeat = matches!(self.transport, Transport::Peer(_));
        ensure!(
            unexpected_calls == 0 || may_repeat,
            "{unexpected_calls} calls were duplicated or unexpected"
        );
        latencies.sort_unstable();
        Ok(LoadStats {
            rate: latencies.len() as f64 / timing.measure.as_secs_f64(),
            p50: latencies[latencies.len() / 2],
            p99: latencies[latencies.len() * 99 / 100],
        })
    }
}
