//! Variations of the two-step saga, one change at a time, each in one round on a new server.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use tokio::time::sleep;

use crate::{
    harness::{
        adapters,
        assent_target::AssentTarget,
        load::{LONG_TIMING, SHORT_TIMING, Timing},
        participant::SLOW_CALL_DELAY,
        table::{Table, iterate_stores},
        workload::{SAGA, TWO_PHASE, Transport, Workload},
    },
    options::Options,
};

const CLIENT_COUNT: usize = 64;

/// Measures gRPC, the other modes, more steps and larger inputs.
pub async fn measure_shapes(options: &Options, table: &mut Table) {
    for store in
        iterate_stores(&format!("One change at a time, with {CLIENT_COUNT} clients"), options)
    {
        for (change, workload, timing) in [
            ("none: JSON, saga, 2 steps, 200 B", SAGA, SHORT_TIMING),
            ("waits for the final state", Workload { waits: true, ..SAGA }, SHORT_TIMING),
            ("gRPC", Workload { transport: Transport::Grpc, ..SAGA }, SHORT_TIMING),
            ("two-phase", TWO_PHASE, SHORT_TIMING),
            ("pivot", Workload { mode: "pivot", ..SAGA }, SHORT_TIMING),
            ("deferred", Workload { mode: "deferred", ..SAGA }, SHORT_TIMING),
            ("1 step", Workload { step_count: 1, ..SAGA }, SHORT_TIMING),
            ("5 steps", Workload { step_count: 5, ..SAGA }, SHORT_TIMING),
            ("50 steps", Workload { step_count: 50, ..SAGA }, SHORT_TIMING),
            ("256 steps", Workload { step_count: 256, ..SAGA }, LONG_TIMING),
            ("64 KiB inputs", Workload { input_bytes: 64 << 10, ..SAGA }, SHORT_TIMING),
            ("1 MiB inputs", Workload { input_bytes: 1 << 20, ..SAGA }, LONG_TIMING),
        ] {
            table
                .print_row(
                    change,
                    measure_workload(AssentTarget::start(store), workload, CLIENT_COUNT, timing),
                )
                .await;
        }
    }
}

/// Measures participants that fail each call once, or respond slowly.
pub async fn measure_participants(options: &Options, table: &mut Table) {
    // With the defaults, this would measure only the backoff, the breaker and the call limit.
    let no_limits_config =
        "backoff = '1ms'\nbreaker.failures = 1000000\nlimits.concurrency = 2000\n";
    let slow = |clients| {
        (format!("{SLOW_CALL_DELAY:?} a call, {clients} at once"), "slow", clients, LONG_TIMING)
    };
    for store in iterate_stores("Participants that fail or are slow", options) {
        for (title, operation, clients, timing) in [
            ("healthy, 256 clients".into(), SAGA.operation, 256, SHORT_TIMING),
            ("each call fails once, 256 clients".into(), "flaky", 256, SHORT_TIMING),
            slow(200),
            slow(2000),
        ] {
            let target = AssentTarget::start_with_config(store, |participant| {
                participant.format_config("bank") + no_limits_config
            });
            table
                .print_row(
                    &title,
                    measure_workload(target, Workload { operation, ..SAGA }, clients, timing),
                )
                .await;
        }
    }
}

/// Measures sagas that all contend for one lock.
pub async fn measure_locks(options: &Options, table: &mut Table) {
    for store in iterate_stores("Sagas that all take one lock", options) {
        for (clients, timing) in [(1, SHORT_TIMING), (64, SHORT_TIMING), (1000, LONG_TIMING)] {
            let row = measure_workload(
                AssentTarget::start(store),
                Workload { locks: true, ..SAGA },
                clients,
                timing,
            );
            table.print_row(&format!("{clients} at once"), row).await;
        }
    }
}

/// Measures `builtin:http` and each adapter of `--foreign`.
pub async fn measure_languages(options: &Options, table: &mut Table) {
    for store in
        iterate_stores(&format!("Each adapter of --foreign, with {CLIENT_COUNT} clients"), options)
    {
        table
            .print_row(
                "builtin:http",
                measure_workload(AssentTarget::start(store), SAGA, CLIENT_COUNT, SHORT_TIMING),
            )
            .await;
        for (language, path) in adapters::list_foreign_adapters(options) {
            let target = AssentTarget::start_with_config(store, |participant| {
                participant.format_adapter_config("bank", &path, &[])
            });
            table
                .print_row(language, measure_workload(target, SAGA, CLIENT_COUNT, SHORT_TIMING))
                .await;
        }
    }
}

/// Starts `target`, runs one round of `workload`, and formats its rates, CPU time and memory.
async fn measure_workload(
    target: impl Future<Output = Result<AssentTarget>>,
    workload: Workload,
    clients: usize,
    timing: Timing,
) -> Result<String> {
    let target = target.await?;
    // Calls are counted separately: long transactions finish in bursts, which skew a short round.
    let measure_call_rate = async {
        sleep(timing.warm_up).await;
        let before = target.participant.calls.load(Relaxed);
        sleep(timing.measure).await;
        Ok((target.participant.calls.load(Relaxed) - before) as f64 / timing.measure.as_secs_f64())
    };
    let ((stats, cpu), calls) =
        tokio::try_join!(target.run_round(workload, clients, timing), measure_call_rate)?;
    target.participant.verify_calls()?;
    let micros = cpu.servers * stats.rate / calls;
    let memory = target.server.read_anonymous_megabytes();
    Ok(format!("{stats}  {calls:>6.0} calls/s  {micros:>5.0} CPU µs a call  {memory:.0} MB"))
}
