//! Processor time and memory, as Linux reports them.

use std::{fs, time::Duration};

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::{
    load::{LoadStats, Timing},
    statistics::median,
};

const TICKS_PER_SECOND: f64 = 100.0;

/// CPU microseconds per transaction.
#[derive(Clone, Copy)]
pub struct CpuUsage {
    /// The Assent processes.
    pub servers: f64,
    /// The load generator and the participant.
    pub benchmark: f64,
    /// Everything on the machine except the benchmark, including the servers.
    pub with_database: f64,
}

impl CpuUsage {
    /// Returns the median of each field over `rounds`.
    pub fn median(rounds: &[Self]) -> Self {
        Self {
            servers: median(rounds.iter().map(|round| round.servers)),
            benchmark: median(rounds.iter().map(|round| round.benchmark)),
            with_database: median(rounds.iter().map(|round| round.with_database)),
        }
    }
}

/// Runs `load`, and samples CPU use over the measured part of `timing`. `servers` are process ids.
/// Returns the load's statistics and the CPU microseconds per transaction.
pub async fn measure_cpu(
    load: impl Future<Output = Result<LoadStats>>,
    servers: &[u32],
    timing: Timing,
) -> Result<(LoadStats, CpuUsage)> {
    let read_cpu_seconds = || {
        let servers = servers.iter().copied().map(read_process_cpu).sum::<Result<f64>>()?;
        let benchmark = read_process_cpu(std::process::id())?;
        anyhow::Ok([servers, benchmark, read_machine_cpu()? - benchmark])
    };
    let sample = async {
        sleep(timing.warm_up).await;
        let before = read_cpu_seconds()?;
        sleep(timing.measure).await;
        read_cpu_seconds().map(|after| [0, 1, 2].map(|index| after[index] - before[index]))
    };
    let (stats, cpu_seconds) = tokio::try_join!(load, sample)?;
    let [servers, benchmark, with_database] =
        cpu_seconds.map(|seconds| 1e6 * seconds / timing.measure.as_secs_f64() / stats.rate);
    Ok((stats, CpuUsage { servers, benchmark, with_database }))
}

/// Waits up to 3 s for late writes and vacuuming to end, since they would slow the next round.
pub async fn wait_until_idle() -> Result<()> {
    const WINDOW: Duration = Duration::from_millis(250);
    for _ in 0..12 {
        let before = read_machine_cpu()?;
        sleep(WINDOW).await;
        if read_machine_cpu()? - before < 0.15 * WINDOW.as_secs_f64() {
            break;
        }
    }
    Ok(())
}

/// Returns the CPU seconds that the process with id `process` has used.
pub fn read_process_cpu(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let ticks = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(2);
    Ok(ticks.map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}

/// Returns the CPU seconds that the whole machine has used, including the kernel.
fn read_machine_cpu() -> Result<f64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks: Vec<f64> =
        stat.split_whitespace().skip(1).map_while(|word| word.parse().ok()).collect();
    let [user, nice, system, _idle, _waiting, hard, soft] =
        *ticks.first_chunk().context("/proc/stat has fewer than 7 CPU counters")?;
    Ok((user + nice + system + hard + soft) / TICKS_PER_SECOND)
}

/// Returns the field `label` of `/proc/<process>/status` in MiB, or NaN if it is missing.
pub fn read_megabytes(process: u32, label: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let kilobytes = status.split_whitespace().skip_while(|word| *word != label).nth(1);
    kilobytes.and_then(|text| text.parse::<f64>().ok()).map_or(f64::NAN, |kib| kib / 1024.0)
}
