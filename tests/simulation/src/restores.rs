//! Failovers and restores of the store, and the operator's recovery from them.

use std::time::Duration;

use assent_engine::Caller;
use assent_store::HighWaterMark;
use futures_util::future::join_all;
use tokio::time::{sleep, sleep_until};

use crate::{
    callers::Callers,
    cluster::Node,
    fault_schedule::ServerFault,
    participants::PARTICIPANT_NAMES,
    rng::{choose_random, random_bool, random_millis},
    world::World,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Longer than any node is frozen, partitioned or down, and than any statement is delayed.
const CONFIRMATION_DELAY: Duration = Duration::from_secs(12);

/// Injects this run's server fault, if any. If writes are lost, returns after the recovery.
pub async fn inject_server_fault(world: &World, callers: &Callers<'_>) {
    let Some(fault) = world.schedule().server_fault else { return };
    sleep(world.schedule().choose_delay()).await;
    // A node that joins after a backup and is down after the restore can report its loss
    // only when it starts again. `docs/promises.md` lists that as an assumption.
    let backup = loop {
        let backup = world.environment.server.back_up().await;
        let nodes = world.cluster.list_running_nodes();
        if nodes.iter().filter(|node| node.engine.node().lease().is_valid()).count()
            == world.cluster.size()
        {
            break backup;
        }
        sleep(random_millis(1..50)).await;
    };
    world.log_event(format_args!("the store is backed up before a {fault:?}"));
    sleep(random_millis(1..choose_random(&[100, 1000, 5000]))).await;

    world.log_event(format_args!("the store's server has a {fault:?}"));
    let mut stopped_indexes = Vec::new();
    if let ServerFault::Restore { .. } = fault {
        for index in 0..world.cluster.size() {
            if let Some(node) = world.cluster.take_node(index) {
                node.kill();
                stopped_indexes.push(index);
            }
        }
    }
    let backup = world.schedule().loses_writes().then_some(&backup);
    world.environment.server.replace(backup, fault == ServerFault::RestoreInPlace).await;
    for index in stopped_indexes {
        if fault == (ServerFault::Restore { keeps_marks: false }) {
            *world.cluster.marks[index].0.lock() = HighWaterMark::default();
        }
        tokio::spawn(world.cluster.clone().start_node(index));
    }
    if world.schedule().loses_writes() {
        run_recovery(world, callers).await;
    }
}

/// Follows the runbook: reconciles, resumes participants, repeats requests and ends recovery.
async fn run_recovery(world: &World, callers: &Callers<'_>) {
    let admin = &Caller::admin();
    // Sometimes start immediately, while lost requests can still be applied.
    let mut delay = if random_bool(0.5) { random_millis(100..1000) } else { CONFIRMATION_DELAY };
    for _ in 0..2 {
        sleep(std::mem::replace(&mut delay, CONFIRMATION_DELAY)).await;
        repeat_until_answered(world, async |Node { engine, store, .. }| {
            let mut cursor = None;
            while store.continuity().verify().await.ok()?.is_held() {
                cursor =
                    engine.reconciler().reconcile_page(admin, cursor, "drill", false).await.ok()?.1;
            }
            Some(())
        })
        .await;
    }
    sleep_until(world.schedule().faults_end_at).await;
    // The backup may be from a time when a participant was paused.
    for name in PARTICIPANT_NAMES {
        let resume = async |node: Node| {
            node.engine.pauses().set_participant_paused(admin, name, false, "drill").await.ok()
        };
        repeat_until_answered(world, resume).await;
    }
    join_all(world.ids.iter().map(|id| callers.repeat_request(id))).await;
    repeat_until_answered(world, async |node| {
        node.engine.store_recovery().end_recovery(admin, "drill").await.ok()
    })
    .await;
}

/// Sends `request` to random nodes until it returns `Some`.
async fn repeat_until_answered(world: &World, request: impl AsyncFn(Node) -> Option<()>) {
    while world
        .cluster
        .send_node_request(REQUEST_TIMEOUT, |node| request(node))
        .await
        .flatten()
        .is_none()
    {
        sleep(random_millis(10..200)).await;
    }
}
