//! The rate and deadline accuracy of a well-behaved caller beside a noisy one.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    harness::{
        connection::Connection,
        participant::Participant,
        server::{Server, write_secret_file},
        statistics::median,
        store::{Store, get_url_scheme},
        usage,
        workload::SAGA,
    },
    options::Options,
};

const CLIENT_COUNT: usize = 64;
const NOISY_BEARER: &str = "Bearer the-token-of-the-noisy-caller";

/// The load that the noisy caller generates.
#[derive(Clone, Copy, Debug)]
enum Neighbour {
    /// 1,000 messages to the same participant, half answered 400 and half 500.
    FailingRequests,
    /// Hanging calls on the same participant, stalled uploads and watches, each past its budget.
    HeldResources,
    /// 512 clients that create messages without waiting for them, and ignore every 429.
    SmallFlood,
    /// The same from 64 clients, with inputs of 1 MB.
    LargeFlood,
}

/// The participants of one comparison, and the config that names them.
struct Setup {
    bank: Arc<Participant>,
    config: String,
    /// An address with no listener, for the participant `dead`.
    dead_address: SocketAddr,
    _token_file: tempfile::TempPath,
}

/// The results of the well-behaved caller. Any rejected request fails the benchmark.
struct Measurement {
    rate: f64,
    /// The longest time from a deadline to the reply that reports it.
    deadline_delay: Duration,
}

/// Prints the well-behaved caller's results beside each kind of `Neighbour`.
pub async fn compare_neighbours(options: &Options) -> Result<()> {
    use Neighbour::*;
    for url in &options.store {
        println!("\n{CLIENT_COUNT} clients beside a noisy caller, on {}", get_url_scheme(url));
        for neighbour in [FailingRequests, HeldResources, SmallFlood, LargeFlood] {
            let mut rounds = Vec::new();
            for _ in 0..options.rounds {
                let setup = Setup::start().await?;
                let server =
                    Server::start_with_store(&Store::create(url).await?, &setup.config).await?;
                let alone = setup.measure(&server, options).await?;
                let _running = neighbour.start(server.address).await?;
                rounds.push((alone, setup.measure(&server, options).await?));
            }
            print_comparison(&format!("{neighbour:?}"), &rounds);
        }
    }
    Ok(())
}

/// Prints the well-behaved caller's results beside a backlog that waits, restarts and drains.
pub async fn compare_outage(options: &Options) -> Result<()> {
    for url in &options.store {
        let setup = Setup::start().await?;
        let count = options.waiting;
        println!("\n{count} messages for a dead participant, on {}", get_url_scheme(url));
        let mut server =
            Server::start_with_store(&Store::create(url).await?, &setup.config).await?;
        create_messages(server.address, build_message("dead", "send", 200), count).await?;
        sleep(Duration::from_secs(15)).await;
        let cpu_before = usage::read_process_cpu(server.id())?;
        let started_at = Instant::now();
        sleep(Duration::from_secs(20)).await;
        let load = (usage::read_process_cpu(server.id())? - cpu_before)
            / started_at.elapsed().as_secs_f64();
        println!("idle: {}, {:.1}% of a core", server.format_memory(), 100.0 * load);

        for scenario in ["waiting", "just restarted", "draining"] {
            if scenario == "draining" {
                server.time_command("participant pause dead --reason benchmark", 0).await?;
                Participant::start_at(setup.dead_address).await?;
            }
            let mut rounds = Vec::new();
            for _ in 0..options.rounds {
                let empty =
                    Server::start_with_store(&Store::create(url).await?, &setup.config).await?;
                let alone = setup.measure(&empty, options).await?;
                if scenario == "just restarted" {
                    server.kill();
                    server.restart().await?;
                } else if scenario == "draining" {
                    // The backlog waits while the empty store is measured.
                    server.time_command("participant resume dead --reason benchmark", 0).await?;
                    sleep(Duration::from_secs(5)).await;
                }
                rounds.push((alone, setup.measure(&server, options).await?));
                if scenario == "draining" {
                    server.time_command("participant pause dead --reason benchmark", 0).await?;
                }
            }
            print_comparison(scenario, &rounds);
        }
        println!("{} are still open", server.count_open_transactions().await?);
    }
    Ok(())
}

/// Prints the median rate ratio and the worst deadline delay of `rounds`: (alone, contended).
fn print_comparison(name: &str, rounds: &[(Measurement, Measurement)]) {
    let shares =
        Vec::from_iter(rounds.iter().map(|(alone, contended)| contended.rate / alone.rate));
    let delay =
        rounds.iter().map(|(_, contended)| contended.deadline_delay).max().unwrap_or_default();
    let share = 100.0 * median(shares.iter().copied());
    println!("{name:<16} keeps {share:.0}% {shares:.2?}; deadlines at most {delay:.0?} late");
}

impl Setup {
    async fn start() -> Result<Self> {
        let bank = Participant::start().await?;
        let other = Participant::start().await?;
        let dead_address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let dead = other
            .format_config("dead")
            .replace(&other.address.to_string(), &dead_address.to_string());
        let _token_file = write_secret_file(NOISY_BEARER.trim_start_matches("Bearer "))?;
        let config = format!(
            "{}{}{}{dead}[callers.noisy]\ntoken.file = {:?}\nparticipants = ['bank', 'other', 'dead']\n",
            bank.format_config("bank"),
            other.format_config("other"),
            other.format_config("timed"),
            _token_file.to_path_buf(),
        );
        Ok(Self { bank, config, dead_address, _token_file })
    }

    /// Runs the well-behaved caller's sagas and deadlines on `server` for one round.
    async fn measure(&self, server: &Server, options: &Options) -> Result<Measurement> {
        let nodes = [server.address];
        let timing = options.timing;
        let (stats, deadline_delay) = tokio::try_join!(
            SAGA.run(&nodes, &self.bank, CLIENT_COUNT, timing),
            measure_deadline_delay(
                server.address,
                Instant::now() + timing.warm_up + timing.measure
            )
        )?;
        Ok(Measurement { rate: stats.rate, deadline_delay })
    }
}

/// Lets prepared transactions time out until `end`, and returns the longest delay of any.
async fn measure_deadline_delay(address: SocketAddr, end: Instant) -> Result<Duration> {
    // Long enough for the transaction to have left memory.
    const TIMEOUT: Duration = Duration::from_secs(2);
    let mut connection = Connection::connect(address).await?;
    let mut longest = Duration::ZERO;
    while Instant::now() + TIMEOUT < end {
        let id = uuid::Uuid::now_v7();
        let deadline = Instant::now() + TIMEOUT;
        let request =
            format!(r#"{{"id":"{id}","timeout_seconds":2,"steps":[{{"participant":"timed"}}]}}"#);
        connection.send("POST", "/v1/transactions", request.into()).await?;
        sleep(TIMEOUT).await;
        let path = format!("/v1/transactions/{id}");
        while !str::from_utf8(&connection.get(&path).await?)?.contains(r#""state":"timeout""#) {
            ensure!(deadline.elapsed() < Duration::from_secs(60), "a deadline never fired");
            sleep(Duration::from_millis(10)).await;
        }
        longest = longest.max(deadline.elapsed());
    }
    Ok(longest)
}

impl Neighbour {
    /// Starts this load on the server at `address`, on its own thread, until the guard is dropped.
    async fn start(self, address: SocketAddr) -> Result<DropGuard> {
        let stop = CancellationToken::new();
        let (ready_sender, ready) = tokio::sync::oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let run = stop.clone().run_until_cancelled_owned(async move {
            let connections = self.start_load(address).await;
            let _connections = match connections {
                Ok(connections) => ready_sender.send(Ok(())).map(|()| connections),
                Err(error) => return drop(ready_sender.send(Err(error))),
            };
            std::future::pending().await
        });
        std::thread::spawn(move || runtime.block_on(run));
        ready.await.context("the neighbour's thread ended")??;
        Ok(stop.drop_guard())
    }

    /// Starts this load on the current runtime. Returns the connections that must stay open.
    async fn start_load(self, address: SocketAddr) -> Result<Vec<TcpStream>> {
        let start_flood = |client_count, size| {
            let message = build_message("other", "send", size);
            (0..client_count)
                .for_each(|_| _ = tokio::spawn(send_forever(address, message.clone())));
        };
        match self {
            Self::FailingRequests => {
                for operation in ["invalid", "broken"] {
                    create_messages(address, build_message("bank", operation, 200), 500).await?;
                }
            }
            Self::HeldResources => {
                create_messages(address, build_message("bank", "hang", 200), 2000).await?;
                let head = |line| format!("{line} HTTP/1.1\r\nauthorization: {NOISY_BEARER}\r\n");
                let watch = head("GET /v1/events") + "\r\n";
                let upload = head("POST /v1/transactions") + "content-length: 8000000\r\n\r\n{";
                let requests =
                    std::iter::repeat_n(&watch, 1100).chain(std::iter::repeat_n(&upload, 40));
                let open = async |request: &String| {
                    let mut stream = TcpStream::connect(address).await?;
                    stream.write_all(request.as_bytes()).await.map(|()| stream)
                };
                return Ok(join_all(requests.map(open))
                    .await
                    .into_iter()
                    .collect::<Result<_, _>>()?);
            }
            Self::SmallFlood => start_flood(512, 200),
            Self::LargeFlood => start_flood(64, 1_000_000),
        }
        Ok(Vec::new())
    }
}

/// Builds a request with one deferred step, whose input has `size` bytes.
fn build_message(participant: &str, operation: &str, size: usize) -> Bytes {
    let step = serde_json::json!({
        "participant": participant, "mode": "deferred", "operation": operation, "input": "x".repeat(size),
    });
    serde_json::json!({ "steps": [step] }).to_string().into()
}

/// Sends `message` about `count` times as the noisy caller.
async fn create_messages(address: SocketAddr, message: Bytes, count: usize) -> Result<()> {
    let run_client = async |_| {
        let mut connection = Connection::connect_with_bearer(address, NOISY_BEARER).await?;
        for _ in 0..count / 250 {
            connection.send("POST", "/v1/transactions", message.clone()).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..250).map(run_client)).await.map(drop)
}

/// Sends `message` in a loop as the noisy caller, ignoring error responses and reconnecting.
async fn send_forever(address: SocketAddr, message: Bytes) -> Result<()> {
    let mut connection = Connection::connect_with_bearer(address, NOISY_BEARER).await?;
    loop {
        let sent = connection.send("POST", "/v1/transactions", message.clone()).await;
        if sent.is_err_and(|error| error.is::<hyper::Error>()) {
            connection = Connection::connect_with_bearer(address, NOISY_BEARER).await?;
        }
    }
}
