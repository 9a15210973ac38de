//! The tests, which run one world for each seed in a range.

use std::{
    cell::Cell,
    ops::Range,
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use parking_lot::Mutex;

use crate::{audit::EventCounts, rng, run::run_world, world::World};

thread_local! {
    static PANIC_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// Runs the simulation for `seed`, and returns its result and event log.
fn run_seed(seed: u64) -> (Result<EventCounts, String>, Vec<String>) {
    static INITIALIZE: Once = Once::new();
    INITIALIZE.call_once(|| {
        // SQLite's memory statistics take one lock for all threads.
        // SAFETY: this sets a flag, or does nothing if SQLite has started.
        unsafe { rusqlite::ffi::sqlite3_config(rusqlite::ffi::SQLITE_CONFIG_MEMSTATUS, 0) };
        // The engine recovers from its own panics, so count them here.
        let default_hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC_COUNT.set(PANIC_COUNT.get() + 1);
            default_hook(panic);
        }));
        // Warm up: a library's lazy initialization would shift the first run's random numbers.
        let _ = run_seed_on_new_thread(0);
    });
    run_seed_on_new_thread(seed)
}

/// Runs `seed` on its own thread, since hash tables and generators are seeded once per thread.
/// Returns the event counts or the failure message, and the lines of the event log.
fn run_seed_on_new_thread(seed: u64) -> (Result<EventCounts, String>, Vec<String>) {
    let simulate = move || {
        rng::set_seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            let world = World::new();
            let result = run_world(&world).await;
            // Drop the nodes while the runtime still exists.
            world.cluster.clear_nodes();
            let result =
                if PANIC_COUNT.get() == 0 { result } else { Err("a task panicked".into()) };
            (result, world.environment.log.take_lines())
        })
    };
    thread::spawn(simulate)
        .join()
        .unwrap_or_else(|_| (Err("the simulation's thread panicked".into()), Vec::new()))
}

/// The range in the `SEEDS` variable, or `0..300` if that is not set.
fn read_seed_range() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..300 };
    let range =
        text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.expect("write SEEDS as in 0..10000")
}

#[test]
fn every_world_satisfies_invariants() {
    let seed_range = read_seed_range();
    let next_seed = AtomicU64::new(seed_range.start);
    let total = Mutex::new(EventCounts::new());
    let run_worker = || {
        while let Some(seed) =
            Some(next_seed.fetch_add(1, Relaxed)).filter(|seed| seed_range.contains(seed))
        {
            match run_seed(seed) {
                (Ok(counts), _) => {
                    let mut total = total.lock();
                    counts.into_iter().for_each(|(event_name, count)| {
                        *total.entry(event_name).or_default() += count
                    });
                }
                (Err(error), event_log) => {
                    next_seed.store(seed_range.end, Relaxed);
                    panic!("{}\nSEEDS={seed}..{}: {error}", event_log.join("\n"), seed + 1);
                }
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get())
            .for_each(|_| _ = scope.spawn(run_worker));
    });
    let total = total.into_inner();
    println!("{total:#?}");
    if seed_range.end - seed_range.start >= 300 {
        let expected = "committed rolled_back timeout cleared parked waited interrupted skipped \
                        retry mark_applied mark_not_applied amend move failed rejected lock_held \
                        restored recreated adopted decision_lost";
        for event_name in expected.split(' ') {
            assert!(total.contains_key(event_name), "no run produced the event {event_name}");
        }
    }
}

#[test]
fn same_seed_replays_identically() {
    for seed in 0..10 {
        assert_eq!(run_seed(seed), run_seed(seed), "seed {seed}");
    }
    assert_ne!(run_seed(0).1, run_seed(1).1);
}
