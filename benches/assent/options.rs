//! The command line of the benchmarks.

use std::{path::PathBuf, time::Duration};

use crate::harness::{load::Timing, peer::Peer, store::SQLITE};

/// A benchmark that the command line can select.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Benchmark {
    /// Two-step sagas, on each --store and each --peer
    Saga,
    /// One client's latency from the start of a saga to its final state, on the same targets
    Latency,
    /// Two-phase commits, compared with each peer's TCC
    TwoPhase,
    /// Two-step sagas on the two binaries of --build, in alternating slices of 500 ms
    Builds,
    /// Latency and memory at 70% of the peak rate, for --soak
    OpenLoop,
    /// Random ids on a store of --finished transactions, and on an empty one
    LargeStore,
    /// gRPC, the other modes, more steps and larger inputs
    Variations,
    /// Participants that fail half of their calls, or are slow
    Participants,
    /// Many waiters for one lock
    Locks,
    /// Sagas through an adapter in each language of --foreign
    Languages,
    /// Two branches through builtin:sql on each --database, and a burst of local transactions
    Xa,
    /// A webhook sink, and a live watch
    Events,
    /// Lists with each filter, on stores of two sizes
    Lists,
    /// Retrying every parked step, resuming a paused participant, and reconciling a held store
    Repairs,
    /// Moving finished transactions to the archive
    Archive,
    /// Backing up a store, copying it onto each shared --store, and rotating its key
    Maintenance,
    /// Starting with many adapters, compiled or not
    StartUp,
    /// The wall time of each command
    Cli,
    /// From SIGKILL under load to all finished, by a restart or on a shared --store by another node
    Restart,
    /// From the promotion of a PostgreSQL standby until every node works. Starts its own servers
    Failover,
    /// CPU with one node and with three, on each shared --store
    Nodes,
    /// A million open transactions
    Backlog,
    /// 100 adapter swaps under load
    Swaps,
    /// A healthy participant beside one that spins and one that hangs
    Neighbours,
    /// A well-behaved caller beside failing requests, and beside a caller that fills every budget
    Fairness,
    /// A well-behaved caller beside --waiting messages for a dead participant
    Outage,
    /// The host's cost for one call
    Calls,
    /// The job-table relay
    Jobs,
    /// With JWT, metrics and an event sink, and without
    Operating,
}

// A doc comment here would become the help text of the command.
#[derive(clap::Parser)]
pub struct Options {
    /// The benchmarks to run [default: all]
    pub benchmarks: Vec<Benchmark>,
    /// A running coordinator to compare with. KIND is `dtm` or `dtmrs`; ADDR is its HTTP address
    #[arg(long, value_name = "NAME=KIND@ADDR")]
    pub peer: Vec<Peer>,
    /// An `assent` binary for `builds`. Give the baseline first
    #[arg(long, value_name = "FILE")]
    pub build: Vec<PathBuf>,
    /// `sqlite`, or the URL of a PostgreSQL or MySQL server on which to create scratch databases
    #[arg(long, value_name = "URL", default_value = SQLITE)]
    pub store: Vec<String>,
    /// The directory that `.ci/run` builds the other languages' adapters into
    #[arg(long, value_name = "DIR", env = "ASSENT_TEST_FOREIGN")]
    pub foreign: Option<PathBuf>,
    /// A MySQL or PostgreSQL URL for `xa` and `jobs`. Its table benchmark_job is replaced
    #[arg(long, value_name = "URL")]
    pub database: Vec<String>,
    /// A Kafka broker with the topic `assent-benchmark`, to be the sink in place of a webhook
    #[arg(long, value_name = "ADDR")]
    pub kafka: Option<String>,
    /// The client counts to try briefly. Each target is then measured at its best count
    #[arg(long, value_delimiter = ',', default_value = "16,32,64,128,256,512")]
    pub clients: Vec<usize>,
    /// The number of rounds that each median is taken over
    #[arg(long, default_value_t = 5)]
    pub rounds: usize,
    #[command(flatten)]
    pub timing: Timing,
    /// How long the open loop runs
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    pub soak: Duration,
    /// The number of transactions in the large store. Each takes over 1 KB of disk
    #[arg(long, value_name = "N", default_value_t = 5_000_000)]
    pub finished: i64,
    /// The number of queued messages in `outage`
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    pub waiting: usize,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}
