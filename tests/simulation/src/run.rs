//! One run from start to end: starts the nodes, the callers and the faults, and then audits.

use std::{sync::Arc, time::Duration};

use assent_store::Store;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::{
    audit::{EventCounts, audit_transactions},
    audit_after_loss::audit_after_loss,
    callers::Callers,
    faults::inject_faults,
    operator::run_operator,
    process::Process,
    restores::inject_server_fault,
    world::World,
};

const COMPLETION_TIMEOUT: Duration = Duration::from_secs(150);

/// Runs `world` to its end and audits it. An error describes the violated invariant.
pub async fn run_world(world: &Arc<World>) -> Result<EventCounts, String> {
    // Create the store with only the first key, so that there is a second to rotate to.
    Process::new_fault_free(&world.environment).open_store(1).await.unwrap();
    (0..world.cluster.size())
        .for_each(|index| _ = tokio::spawn(world.cluster.clone().start_node(index)));
    tokio::spawn(inject_faults(world.clone()));
    tokio::spawn(run_operator(world.clone()));
    let callers = Callers::new(world);
    let finish = async {
        let transactions = join_all(world.ids.iter().map(|id| callers.run_transaction(id)));
        futures_util::future::join(transactions, inject_server_fault(world, &callers)).await;
        tokio::time::sleep_until(world.schedule().faults_end_at).await;
        let store = Process::new_fault_free(&world.environment).open_store(2).await.unwrap();
        while !is_finished(world, &store).await {
            sleep(Duration::from_millis(200)).await;
        }
        store
    };
    let Ok(store) = timeout(COMPLETION_TIMEOUT, finish).await else {
        log_final_state(world).await;
        return Err(format!("the run did not finish within {COMPLETION_TIMEOUT:?}"));
    };
    let result = match world.schedule().loses_writes() {
        true => audit_after_loss(world, &store).await,
        false => audit_transactions(world, &callers, &store).await,
    };
    if result.is_err() {
        log_final_state(world).await;
    }
    result
}

/// Whether no transaction is open in `store` or in any node's memory, and no call is in flight.
async fn is_finished(world: &World, store: &Store) -> bool {
    store.transactions().count().await.unwrap().open == 0
        && world.cluster.is_idle()
        && world.lock_ledgers().in_flight_count == 0
}

/// Logs the state of every node and the history of every transaction, to debug a failure.
async fn log_final_state(world: &World) {
    let store = Process::new_fault_free(&world.environment).open_store(2).await.unwrap();
    for node in world.cluster.list_running_nodes() {
        let name = node.engine.node().name();
        let continuity = node.store.continuity().get();
        world.log_event(format_args!(
            "{name} is {:?}, and sees {continuity:?}",
            node.engine.node().check_ready()
        ));
    }
    for row in store.nodes().list().await.unwrap() {
        world.log_event(format_args!(
            "node {} is alive: {}, as {}",
            row.id, row.is_alive, row.node_info
        ));
    }
    for id in &world.ids {
        let Some(stored) = store.transactions().read(id).await.unwrap() else { continue };
        world.log_event(format_args!("{id} has {:?}", stored.ownership));
        stored.history.iter().for_each(|entry| _ = world.log_event(format_args!("{id} {entry:?}")));
    }
}
