//! The thread that interrupts running guests. It sleeps while none runs.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use wasmtime::Engine;

/// How often running guests are interrupted to see if they should yield.
const TICK_INTERVAL: Duration = Duration::from_millis(2);
/// After this many ticks in which no guest ran, the thread sleeps.
const IDLE_TICKS: u32 = 25;
/// The tick interval while idle, which bounds the delay after a lost wake-up.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);

static HAS_GUEST_RUN: AtomicBool = AtomicBool::new(false);
static WAKE_UP: Condvar = Condvar::new();
static SLEEP_LOCK: Mutex<()> = Mutex::new(());

/// Starts a thread that advances the epoch of `engine` until the engine is dropped.
pub(crate) fn start_ticker(engine: &Engine) -> std::io::Result<()> {
    let engine = engine.weak();
    let mut idle_ticks = 0;
    let run = move || {
        while engine.upgrade().map(|engine| engine.increment_epoch()).is_some() {
            idle_ticks = if HAS_GUEST_RUN.swap(false, Relaxed) { 0 } else { idle_ticks + 1 };
            if idle_ticks < IDLE_TICKS {
                std::thread::sleep(TICK_INTERVAL);
            } else if WAKE_UP.wait_for(&mut SLEEP_LOCK.lock(), IDLE_INTERVAL).timed_out() {
                idle_ticks = IDLE_TICKS;
            } else {
                idle_ticks = 0;
            }
        }
    };
    std::thread::Builder::new().name("epoch".into()).spawn(run).map(drop)
}

/// Keeps the ticker awake. Call it when a guest starts to run, and at each of its interrupts.
pub(crate) fn mark_guest_running() {
    if !HAS_GUEST_RUN.load(Relaxed) {
        HAS_GUEST_RUN.store(true, Relaxed);
        WAKE_UP.notify_all();
    }
}
