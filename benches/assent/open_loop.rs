//! Open-loop load: requests arrive on a schedule, regardless of the server's latency.
//!
//! Each is timed from when it was due, so a stall counts against every request that it delays. The
//! times include the delay of the timer, whose resolution is one millisecond.

use std::{
    fmt, mem,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::Instant};

use crate::{
    harness::{
        assent_target::AssentTarget,
        client::Client,
        rounds::Rounds,
        target::BenchmarkTarget,
        usage,
        workload::{CREATES_PER_READ, SAGA, Workload},
    },
    large_store::compare_with_empty_store,
    options::Options,
};

const MIXED_WORKLOAD: Workload = Workload { reads: true, ..SAGA };
const SHARE_OF_PEAK: f64 = 0.7;
const CONNECTION_COUNT: usize = 256;
/// The precision of each histogram. Two digits keep a percentile within 1%.
const SIGNIFICANT_DIGITS: u8 = 2;
const MINUTE: Duration = Duration::from_secs(60);
/// The number of requests in one cycle: `CREATES_PER_READ` creates, then one read.
const CYCLE_LENGTH: usize = CREATES_PER_READ + 1;

/// The request schedule that all clients share.
struct Schedule {
    start: Instant,
    duration: Duration,
    requests_per_second: f64,
    /// The index of the next request to send.
    next: AtomicUsize,
    this_minute: Mutex<Latencies>,
}

/// The latencies of each kind of request, in nanoseconds.
struct Latencies {
    create: Histogram<u64>,
    status: Histogram<u64>,
}

/// Measures the peak rate on each `--store`, then runs `SHARE_OF_PEAK` of it for `--soak`.
pub async fn run(options: &Options) -> Result<()> {
    for store in &options.store {
        println!("\nSagas, with one status read for every {CREATES_PER_READ}");
        let (peak_rate, clients) = measure_peak(store, options).await?;
        let rate = SHARE_OF_PEAK * peak_rate;
        println!("An open loop of {rate:.0} tx/s on a fresh server");
        usage::wait_until_idle().await?;
        let target = AssentTarget::start(store).await?;
        run_soak(&target, rate, options.soak).await?;
        // The comparison distinguishes a slower server from a slower machine.
        compare_with_empty_store(&target, store, MIXED_WORKLOAD, clients, options).await?;
    }
    Ok(())
}

/// Returns the peak closed-loop rate on `store`, and the client count that achieves it.
async fn measure_peak(store: &str, options: &Options) -> Result<(f64, usize)> {
    let target = AssentTarget::start(store).await?;
    let mut rounds = Rounds::default();
    let target = BenchmarkTarget::Assent(&target);
    let clients = target.find_best_concurrency(MIXED_WORKLOAD, &options.clients).await?;
    for _ in 0..options.rounds {
        rounds.push(target.run_round(MIXED_WORKLOAD, clients, options.timing).await?);
    }
    println!("peak with {clients} clients {rounds}");
    Ok((rounds.median().rate, clients))
}

/// Creates `rate` transactions per second for `duration`, and prints the results each minute.
async fn run_soak(
    AssentTarget { server, participant }: &AssentTarget,
    rate: f64,
    duration: Duration,
) -> Result<()> {
    let mut clients =
        Client::connect_all(CONNECTION_COUNT, MIXED_WORKLOAD, &[server.address], participant)
            .await?;
    // Any client may be the first to read a status, so each needs a transaction.
    for client in &mut clients {
        client.create_transaction().await?.await?;
    }
    let schedule = Arc::new(Schedule {
        start: Instant::now(),
        duration,
        requests_per_second: rate * CYCLE_LENGTH as f64 / CREATES_PER_READ as f64,
        next: 0.into(),
        this_minute: Mutex::default(),
    });
    let mut clients: JoinSet<_> =
        clients.into_iter().map(|client| schedule.clone().run_client(client)).collect();
    let mut total = Latencies::default();
    let mut minute = 0;
    let read_cpu_seconds = || {
        anyhow::Ok([
            usage::read_process_cpu(server.id())?,
            usage::read_process_cpu(std::process::id())?,
        ])
    };
    let mut cpu_seconds = read_cpu_seconds()?;
    while !clients.is_empty() {
        minute += 1;
        // Requests that are still in flight at the end belong to the last minute.
        let end = schedule.start + MINUTE * minute;
        let is_last = MINUTE * minute >= duration;
        while !clients.is_empty() {
            tokio::select! {
                Some(ended) = clients.join_next() => ended??,
                () = tokio::time::sleep_until(end), if !is_last => break,
            }
        }
        let latencies = mem::take(&mut *schedule.this_minute.lock());
        let before = mem::replace(&mut cpu_seconds, read_cpu_seconds()?);
        let [host, load] = [0, 1].map(|index| {
            1e6 * (cpu_seconds[index] - before[index]) / latencies.create.len() as f64
        });
        println!(
            "minute {minute:>3}  {latencies}  CPU µs: {host:.0} server, {load:.0} benchmark  {}",
            server.format_memory()
        );
        total.create.add(&latencies.create)?;
        total.status.add(&latencies.status)?;
    }
    let last_reply = Instant::now();
    server.wait_until_all_finished().await?;
    participant.verify_calls()?;
    println!("in all      {total}");
    // A create is acknowledged before its calls are made, so the latencies omit any call lag.
    println!(
        "Each reached the participant once, the last {:.0?} after the load",
        last_reply.elapsed()
    );
    Ok(())
}

impl Schedule {
    /// Sends the next scheduled request through `client`, when it is due, until the schedule ends.
    async fn run_client(self: Arc<Self>, mut client: Client) -> Result<()> {
        loop {
            let number = self.next.fetch_add(1, Relaxed);
            let offset = Duration::from_secs_f64(number as f64 / self.requests_per_second);
            if offset >= self.duration {
                return Ok(());
            }
            let due = self.start + offset;
            if due > Instant::now() {
                tokio::time::sleep_until(due).await;
            }
            if number % CYCLE_LENGTH == CREATES_PER_READ {
                client.read_status().await?;
                self.this_minute.lock().status.record(due.elapsed().as_nanos().try_into()?)?;
            } else {
                drop(client.create_transaction().await?);
                self.this_minute.lock().create.record(due.elapsed().as_nanos().try_into()?)?;
            }
        }
    }
}

impl Default for Latencies {
    fn default() -> Self {
        let create_histogram =
            || Histogram::new(SIGNIFICANT_DIGITS).expect("the precision is valid");
        Self { create: create_histogram(), status: create_histogram() }
    }
}

impl fmt::Display for Latencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "create {}  status {}",
            format_percentiles(&self.create),
            format_percentiles(&self.status)
        )
    }
}

/// Formats the p50, p95 and p99 of `histogram`, whose values are nanoseconds.
fn format_percentiles(histogram: &Histogram<u64>) -> String {
    let [p50, p95, p99] = [0.5, 0.95, 0.99]
        .map(|quantile| Duration::from_nanos(histogram.value_at_quantile(quantile)));
    format!("p50 {p50:>7.1?} p95 {p95:>7.1?} p99 {p99:>7.1?}")
}
