//! SIGKILL under load, verified against the participants' own ledgers.

use crate::harness::{
    chaos::{ChaosWorkload, hash_to_range},
    *,
};

const KILL_COUNT: u64 = 25;

#[tokio::test(flavor = "multi_thread")]
async fn transactions_stay_atomic_without_duplicate_effects_after_sigkill() {
    let (mut workload, config) = ChaosWorkload::start_participants("2s").await;
    let mut server = Server::start(&config).await;
    workload.start_clients(std::slice::from_ref(&server.api), 12);
    for kill_index in 0..KILL_COUNT {
        workload.run_for(20 + hash_to_range(kill_index, 500)).await;
        server.restart().await;
    }
    workload.stop_and_verify(&server).await;
}
