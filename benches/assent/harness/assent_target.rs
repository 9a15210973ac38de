//! Assent as a benchmark target.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;

use super::{
    client::Client,
    load::Timing,
    participant::Participant,
    rounds::Round,
    server::{Server, wait_until},
    store::Store,
    usage,
    workload::{REFUSED_JOB, Workload},
};

/// A server with its own store and participant.
pub struct AssentTarget {
    pub server: Server,
    pub participant: Arc<Participant>,
}

impl AssentTarget {
    /// Starts a server with the participants `bank` and `shop`. `store` is a value of `--store`.
    pub async fn start(store: &str) -> Result<Self> {
        Self::start_with_config(store, |participant| {
            participant.format_config("bank") + &participant.format_config("shop")
        })
        .await
    }

    /// Starts a server on a new database of `store`, with the TOML that `config` returns.
    pub async fn start_with_config(
        store: &str,
        config: impl FnOnce(&Participant) -> String,
    ) -> Result<Self> {
        let store = Store::create(store).await?;
        let participant = Participant::start().await?;
        Ok(Self {
            server: Server::start_with_store(&store, &config(&participant)).await?,
            participant,
        })
    }

    /// Creates `count` transactions. Returns once all are accepted, possibly before their calls.
    pub async fn create_transactions(&self, count: usize, workload: Workload) -> Result<()> {
        const CLIENT_COUNT: usize = 64;
        let clients =
            Client::connect_all(CLIENT_COUNT, workload, &[self.server.address], &self.participant)
                .await?;
        let run_client = async |(first, mut client): (usize, Client)| {
            for _ in (first..count).step_by(CLIENT_COUNT) {
                drop(client.create_transaction().await?);
            }
            anyhow::Ok(())
        };
        try_join_all(clients.into_iter().enumerate().map(run_client)).await.map(drop)
    }

    /// Creates `count` transactions, and waits until all are final.
    pub async fn run_transactions(&self, count: usize, workload: Workload) -> Result<()> {
        self.create_transactions(count, workload).await?;
        self.server.wait_until_all_finished().await
    }

    /// Creates `count` parked transactions. `bank` must be configured by `format_parking_config`.
    pub async fn park_transactions(&self, count: usize) -> Result<()> {
        self.create_transactions(count, REFUSED_JOB).await?;
        wait_until("all to park", async || {
            Ok(self.server.count_parked_transactions().await? == count as u64)
        })
        .await
    }

    /// Runs `workload` with `clients` concurrent clients, then waits until none is open.
    pub async fn run_round(
        &self,
        workload: Workload,
        clients: usize,
        timing: Timing,
    ) -> Result<Round> {
        let Self { server, participant } = self;
        let node = [server.address];
        let load = workload.run(&node, participant, clients, timing);
        let result = usage::measure_cpu(load, &[server.id()], timing).await?;
        server.wait_until_all_finished().await?;
        Ok(result)
    }
}
