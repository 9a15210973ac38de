//! Injects faults into the nodes, the database and the config until `faults_end_at`.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use assent_engine::Caller;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    participants::{self, PARTICIPANT_NAMES},
    rng::{choose_random, random_bool, random_millis, random_number},
    world::World,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// Spawns a random fault at random intervals, until `faults_end_at`.
pub async fn inject_faults(world: Arc<World>) {
    let max_interval_millis = choose_random(&[300, 1000, 3000]);
    loop {
        sleep(random_millis(1..max_interval_millis)).await;
        if !world.schedule().is_injecting_faults() {
            return;
        }
        tokio::spawn(inject_random_fault(world.clone()));
    }
}

/// Injects one restart, freeze, partition, outage, redeployment, pause, rotation or clock step.
async fn inject_random_fault(world: Arc<World>) {
    let Some(nodes) = Some(world.cluster.list_running_nodes()).filter(|nodes| !nodes.is_empty())
    else {
        return;
    };
    let node = choose_random(&nodes);
    let duration = if random_bool(0.5) { random_millis(1..800) } else { random_millis(1..5000) };
    let name = node.engine.node().name();
    let until = Instant::now() + duration;
    match random_number(0..20) {
        0..5 => restart_random_node(&world, false).await,
        5..7 => restart_random_node(&world, true).await,
        7..10 => {
            world.log_event(format_args!("{name} freezes for {duration:?}"));
            *node.process.frozen_until.lock() = until;
        }
        10..12 => {
            world.log_event(format_args!("{name} is partitioned for {duration:?}"));
            *node.process.partitioned_until.lock() = until;
        }
        12 => {
            world.log_event(format_args!("the database is down for {duration:?}"));
            nodes.iter().for_each(|node| *node.process.partitioned_until.lock() = until);
        }
        13..16 => {
            let generation = world.cluster.generation.fetch_add(1, Relaxed) + 1;
            world.log_event(format_args!("{name} is given generation {generation}"));
            let _ = node.engine.registry().deploy(&participants::create_config(generation)).await;
        }
        16 | 17 => pause_participant(&world, choose_random(&PARTICIPANT_NAMES), duration).await,
        18 => {
            let rotated =
                node.engine.key_rotation().rotate_key(&Caller::admin(), "it is due").await;
            world.log_event(format_args!("{name} rotates the key: {rotated:?}"));
        }
        _ if !world.schedule().has_clock_steps => {}
        _ => {
            // A smaller step is indistinguishable from a slow reply, and shortens `settle`.
            let step_millis = choose_random(&[-12_000, 12_000, 100_000]);
            world.log_event(format_args!("the database's clock steps by {step_millis} ms"));
            world.environment.server.step_clock(step_millis);
        }
    }
}

/// Kills a random node, after a brief shutdown if `is_graceful`, and starts it again.
async fn restart_random_node(world: &World, is_graceful: bool) {
    let index = random_number(0..world.cluster.size());
    let Some(node) = world.cluster.take_node(index) else { return };
    world.log_event(format_args!(
        "node {index} is {}",
        if is_graceful { "stopped" } else { "killed" }
    ));
    if is_graceful {
        let _ = timeout(random_millis(1..1000), node.engine.drain_drivers()).await;
        let _ = timeout(random_millis(1..1000), node.engine.stop()).await;
    }
    node.kill();
    sleep(random_millis(0..1000)).await;
    world.cluster.clone().start_node(index).await;
}

/// Pauses the participant `name` for `duration`, and retries until it is resumed.
async fn pause_participant(world: &World, name: &'static str, duration: Duration) {
    let set_paused = |is_paused| {
        world.log_event(format_args!("{name} paused: {is_paused}"));
        world.cluster.send_request(REQUEST_TIMEOUT, move |engine| async move {
            engine
                .pauses()
                .set_participant_paused(&Caller::admin(), name, is_paused, "maintenance")
                .await
        })
    };
    let is_acknowledged = matches!(set_paused(true).await, Some(Ok(())));
    // An unanswered pause request may still be in flight.
    sleep(if is_acknowledged { duration } else { REQUEST_TIMEOUT }).await;
    while !matches!(set_paused(false).await, Some(Ok(()))) {
        sleep(random_millis(10..100)).await;
    }
}
