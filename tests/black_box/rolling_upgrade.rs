//! Upgrades a cluster from the previous release to this build, one node at a time and under load.
//!
//! ```sh
//! ASSENT_TEST_PREVIOUS_BINARY=/path/to/assent cargo test --test black_box -- --ignored --nocapture rolling_upgrade
//! ```

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    harness::{
        chaos::{ChaosWorkload, hash_to_range},
        databases::{DatabaseKind, TestDatabase},
        *,
    },
    jobs::{format_insert, wait_until_all_succeed},
};

const ORDERING_KEY_COUNT: usize = 8;
const JOBS_CONFIG: &str = "[databases.app]\nurl.env = 'APP'\n\
    [jobs.post]\ndatabase = 'app'\nflows = ['send']\nscan = '200ms'\n\
    [[flows.send.steps]]\nname = 'send'\nparticipant = 'bank'\nmode = 'pivot'\nbind = { '' = '/input/n' }\n";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL, and the previous release in ASSENT_TEST_PREVIOUS_BINARY"]
async fn upgrade_under_load_succeeds_on_postgres() {
    run_upgrade_under_load(DatabaseKind::Postgres).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MySQL, and the previous release in ASSENT_TEST_PREVIOUS_BINARY"]
async fn upgrade_under_load_succeeds_on_mysql() {
    run_upgrade_under_load(DatabaseKind::MySql).await;
}

/// Upgrades three nodes on a `kind` store while transactions and job rows run, then verifies the
/// logs and ledgers.
async fn run_upgrade_under_load(kind: DatabaseKind) {
    let variable = "ASSENT_TEST_PREVIOUS_BINARY";
    let previous_binary = std::env::var(variable).expect(variable);
    let store = TestDatabase::create(kind).await;
    let application = TestDatabase::create(kind).await;
    let (mut workload, workload_config) = ChaosWorkload::start_participants("4s").await;
    let bank = MockBank::start(false).await;
    bank.set_script(|request| {
        match hash_to_range((&request.transaction, request.is_status, request.repeat_count), 12) {
            0 => MockAction::LoseReply,
            // Long enough for the transaction to leave its node's memory, so that any node retries it.
            1 if !request.is_status => {
                MockAction::RespondWithHeader(429, "retry-after", "2".into())
            }
            _ => MockAction::Normal,
        }
    });
    let config = workload_config + &bank.format_participant("bank", "settle = '4s'") + JOBS_CONFIG;
    let create_directory = || {
        let mut directory = TestDirectory::new(&config).with_store(&store.url);
        directory.env.insert("APP", application.url.clone());
        directory.binary = previous_binary.clone();
        directory
    };
    let schema =
        create_directory().run_command(&["jobs", "schema", "--dialect", &kind.name()]).await;
    application.query(&schema.text).await;
    // Compiles this build's adapter into the cache. Under load, that can outlast the start timeout.
    drop(Server::start(&bank.format_participant("bank", "")).await);
    let mut nodes = join_all((0..3).map(|_| create_directory().start_server())).await;
    let previous_log_lengths = {
        workload.start_clients(&nodes.iter().map(|node| node.api.clone()).collect::<Vec<_>>(), 18);
        let stop = CancellationToken::new();
        let upgrade = async {
            let log_lengths = replace_nodes(&mut nodes, &workload).await;
            stop.cancel();
            log_lengths
        };
        tokio::join!(upgrade, insert_jobs(&application, &stop)).0
    };

    for (node, length) in nodes.iter().zip(previous_log_lengths) {
        let log = node.directory.read_log();
        for (release, log) in [("previous", &log[..length]), ("current", &log[length..])] {
            print_log_summary(release, log);
            for text in ["panicked", "RECORD_DAMAGED", "QUARANTINED", "JOB_ROWS_BLOCKED"] {
                assert!(!log.contains(text), "the {release} release logged {text}:\n{log}");
            }
        }
    }
    wait_until_all_succeed(&application).await;
    let shared_count =
        count_shared_transactions(&[workload.list_requests(), bank.list_requests()].concat());
    println!("{shared_count} transactions had calls from both releases");
    workload.stop_and_verify(&nodes[0]).await;
    check_job_ledger(&application, &bank).await;
    assert!(shared_count >= 5, "only {shared_count} transactions moved between the releases");
    drop(nodes);
    store.remove().await;
    application.remove().await;
}

/// Restarts each of `nodes` on this build in turn. Returns the length of each node's log at the
/// moment of its upgrade.
async fn replace_nodes(nodes: &mut [Server], workload: &ChaosWorkload) -> Vec<usize> {
    let mut log_lengths = Vec::new();
    for (index, node) in nodes.iter_mut().enumerate() {
        workload.run_for(4000).await;
        if index == 1 {
            node.send_signal(Signal::TERM);
            assert!(node.wait_for_exit().await.success());
        }
        node.kill();
        log_lengths.push(node.directory.read_log().len());
        node.directory.binary = TestDirectory::new("").binary;
        node.restart().await;
        wait_until("the node is ready", async || node.get("/ready").await.status == 200).await;
        // A crash hands transactions that this build wrote to the nodes that are not yet upgraded.
        workload.run_for(4000).await;
        node.restart().await;
    }
    workload.run_for(4000).await;
    log_lengths
}

/// Inserts rows numbered from 0 until `stop` is cancelled. Even rows have an ordering key.
async fn insert_jobs(application: &TestDatabase, stop: &CancellationToken) {
    let format_key = |number: usize| match number % 2 {
        0 => format!("'{}'", number / 2 % ORDERING_KEY_COUNT),
        _ => "NULL".into(),
    };
    for first in (0..2000).step_by(2).take_while(|_| !stop.is_cancelled()) {
        application.query(&format_insert(first..first + 2, format_key)).await;
        sleep(Duration::from_millis(150)).await;
    }
}

/// Asserts that each job row took effect exactly once, and that each key's rows began in order.
async fn check_job_ledger(application: &TestDatabase, bank: &MockBank) {
    let transaction_ids =
        application.query("SELECT transaction_id FROM transaction_job ORDER BY id").await;
    let mut first_calls = bank.list_requests();
    first_calls.retain(|request| !request.is_status && request.repeat_count == 0);
    let numbers: Vec<usize> =
        first_calls.iter().map(|request| request.body.parse().unwrap()).collect();
    assert_eq!(numbers.len(), transaction_ids.len(), "a row ran under two transaction ids");
    for id in &transaction_ids {
        assert_eq!(bank.list_effects(id, "send"), ["commit"], "{id}");
    }
    for key in 0..ORDERING_KEY_COUNT {
        let numbers_for_key =
            numbers.iter().filter(|number| *number % (2 * ORDERING_KEY_COUNT) == 2 * key);
        assert!(numbers_for_key.is_sorted(), "key {key}");
    }
    println!("{} job rows took effect once each", transaction_ids.len());
}

/// Counts the transactions in `requests` that had calls from both releases. Release 0.1.0 sends no
/// `User-Agent`, and later ones send their version.
fn count_shared_transactions(requests: &[RecordedRequest]) -> usize {
    let mut user_agents: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for request in requests {
        user_agents
            .entry(&request.transaction)
            .or_default()
            .insert(request.headers.get("user-agent"));
    }
    user_agents.values().filter(|agents| agents.len() > 1).count()
}

/// Prints how often each code was logged as a warning or an error, with its first line.
fn print_log_summary(release: &str, log: &str) {
    let mut lines_by_code: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for line in log.lines() {
        let entry: Value = serde_json::from_str(line).unwrap_or_default();
        if entry["level"] != "INFO" {
            lines_by_code.entry(entry["code"].to_string()).or_default().push(line);
        }
    }
    for lines in lines_by_code.values() {
        println!("{release} release, {} times: {}", lines.len(), lines[0]);
    }
}
