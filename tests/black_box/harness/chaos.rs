//! A chaos workload: transactions with every step mode on participants that inject faults,
//! verified against the participants' own ledgers.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use reqwest::Method;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{
    ApiClient, MockAction, MockBank, RecordedRequest, Value, build_step, json, wait_until,
};

const MODES: [&str; 4] = ["two-phase", "saga", "pivot", "deferred"];

/// A transaction id, with every state that the API reported for it.
type AcknowledgedTransaction = (String, Vec<Value>);

/// Two faulty participants, and the clients that send transactions to them through the server.
pub struct ChaosWorkload {
    idempotent_bank: MockBank,
    non_idempotent_bank: MockBank,
    stop: CancellationToken,
    clients: Vec<JoinHandle<Vec<AcknowledgedTransaction>>>,
}

/// Hashes `seed` to a deterministic value in `0..upper_bound`.
pub fn hash_to_range(seed: impl Hash, upper_bound: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish() % upper_bound
}

/// Chooses the mock's action from a hash of `recorded`. Step names must start with their mode.
fn choose_fault(recorded: &RecordedRequest) -> MockAction {
    let may_refuse = recorded.phase == "prepare"
        || recorded.phase == "commit"
            && (recorded.step.starts_with("saga") || recorded.step.starts_with("pivot"));
    match hash_to_range((&recorded.transaction, &recorded.path, recorded.repeat_count), 40) {
        0 | 1 if may_refuse && !recorded.is_status => MockAction::from_status(422),
        2 | 3 => MockAction::LoseReply,
        4 => MockAction::Disconnect,
        5 => MockAction::from_status(429),
        6 => MockAction::from_status(503),
        7 | 8 => MockAction::Delay(Duration::from_millis(60)),
        // Past the call timeout, and within `settle`.
        9 => MockAction::Delay(Duration::from_millis(600)),
        _ => MockAction::Normal,
    }
}

/// Builds a request with 2 to 4 steps and sometimes a lock, all derived from a hash of `id`.
fn build_request(id: &str) -> Value {
    let mut steps = Vec::new();
    for index in 0..2 + hash_to_range(id, 3) {
        let mode = MODES[hash_to_range((id, index), 4) as usize];
        let mode = if mode == "pivot" && index > 0 { "saga" } else { mode };
        let bank = ["modern", "legacy"][hash_to_range((index, id), 2) as usize];
        steps.push(build_step(&format!("{mode}{index}"), bank, mode));
    }
    let locks: Vec<_> = [hash_to_range((id, "lock"), 40)]
        .iter()
        .filter(|key| **key < 8)
        .map(u64::to_string)
        .collect();
    json!({ "id": id, "steps": steps, "locks": locks, "timeout_seconds": 5, "wait_seconds": 0.05 })
}

/// Creates and decides transactions on arbitrary `nodes` until `stop` is cancelled. Returns those
/// that a node acknowledged.
async fn run_client(
    nodes: Vec<ApiClient>,
    client_index: usize,
    stop: CancellationToken,
) -> Vec<AcknowledgedTransaction> {
    let mut acknowledged = Vec::new();
    let mut request_count = 0_u64;
    // Returns `None` unless a node gave a definite response.
    let mut post = async |path: &str, body: String| {
        request_count += 1;
        let node =
            &nodes[hash_to_range((client_index, request_count), nodes.len() as u64) as usize];
        let builder =
            node.build_request(Method::POST, path).body(body).timeout(Duration::from_secs(1));
        ApiClient::try_send(builder).await.filter(|reply| reply.status != 503)
    };
    for index in (0..).take_while(|_| !stop.is_cancelled()) {
        let id = format!("t-{client_index}-{index}");
        let mut reply = None;
        // Half of the clients retry a request that got no response, and half abandon it.
        while reply.is_none() {
            reply = post("/v1/transactions", build_request(&id).to_string()).await;
            if reply.is_none() {
                tokio::time::sleep(Duration::from_millis(40)).await;
                if client_index.is_multiple_of(2) {
                    break;
                }
            }
        }
        let Some(reply) = reply else { continue };
        let mut states = vec![reply.expect_ok()["state"].take()];
        // Whichever node is asked, and whatever the database is doing, a 404 fails the test.
        let decision = if hash_to_range(&id, 5) == 0 { "rollback" } else { "commit" };
        let path = format!("/v1/transactions/{id}/{decision}?wait_seconds=0.02");
        let decided = post(&path, String::new()).await.filter(|reply| reply.status != 409);
        states.extend(decided.map(|reply| reply.expect_ok()["state"].take()));
        acknowledged.push((id, states));
    }
    acknowledged
}

impl ChaosWorkload {
    /// Starts the mocks. Also returns their config, with `settle` as each one's `settle` time.
    pub async fn start_participants(settle: &str) -> (Self, String) {
        let idempotent_bank = MockBank::start(true).await;
        let non_idempotent_bank = MockBank::start(false).await;
        [&idempotent_bank, &non_idempotent_bank]
            .iter()
            .for_each(|bank| bank.set_script(choose_fault));
        let timing_config = format!(
            "call_timeout = '500ms'\nsettle = '{settle}'\nbreaker = {{ probe_within = '10ms' }}"
        );
        let config = idempotent_bank.format_participant("modern", &timing_config)
            + &non_idempotent_bank.format_participant("legacy", &timing_config);
        (
            Self {
                idempotent_bank,
                non_idempotent_bank,
                stop: CancellationToken::new(),
                clients: Vec::new(),
            },
            config,
        )
    }

    /// Starts `client_count` clients, which send each request to any of `nodes`.
    pub fn start_clients(&mut self, nodes: &[ApiClient], client_count: usize) {
        let spawn_client = |client_index| {
            tokio::spawn(run_client(nodes.to_vec(), client_index, self.stop.clone()))
        };
        self.clients = (0..client_count).map(spawn_client).collect();
    }

    /// Lets the load run for `millis`, and on a slow machine until it has made some progress.
    pub async fn run_for(&self, millis: u64) {
        let count_calls =
            || self.idempotent_bank.request_count() + self.non_idempotent_bank.request_count();
        let target_count = count_calls() + millis as usize / 4;
        tokio::time::sleep(Duration::from_millis(millis)).await;
        wait_until("the load has made progress", async || count_calls() >= target_count).await;
    }

    /// Returns every request that the participants have received.
    pub fn list_requests(&self) -> Vec<RecordedRequest> {
        [self.idempotent_bank.list_requests(), self.non_idempotent_bank.list_requests()].concat()
    }

    /// Stops the clients. Asserts that every acknowledged transaction is stored and atomic, and
    /// that no effect was applied twice.
    pub async fn stop_and_verify(mut self, api: &ApiClient) {
        self.stop.cancel();
        let clients = std::mem::take(&mut self.clients);
        let acknowledged = futures_util::future::try_join_all(clients).await.unwrap().concat();
        api.wait_until_none_open().await;

        // A transaction that reached a participant must finish too, acknowledged or not.
        let touched = self.list_requests().into_iter();
        let touched = touched.map(|recorded| (recorded.transaction, Vec::new()));
        let states_by_id: BTreeMap<_, _> = touched.chain(acknowledged).collect();
        let mut committed = 0;
        let mut interrupted = 0;
        for (id, reported) in &states_by_id {
            let transaction = api.get_transaction(id).await;
            let is_committed = transaction["state"] == "committed";
            committed += usize::from(is_committed);
            interrupted += usize::from(transaction.to_string().contains("INTERRUPTED"));
            for state in reported.iter().filter(|state| *state != "active" && *state != "prepared")
            {
                let was_committing = state.as_str().unwrap().starts_with("commit");
                assert_eq!(was_committing, is_committed, "{id} was once {state}");
            }
            for step in transaction["steps"].as_array().unwrap() {
                let bank = if step["participant"] == "modern" {
                    &self.idempotent_bank
                } else {
                    &self.non_idempotent_bank
                };
                let effects = bank.list_effects(id, step["name"].as_str().unwrap()).join(" ");
                let allowed: &[&str] = match (is_committed, step["mode"].as_str().unwrap()) {
                    (true, "two-phase") => &["prepare commit"],
                    (true, _) => &["commit"],
                    (false, "two-phase") => &["", "barrier", "prepare compensate"],
                    (false, "saga") => &["", "barrier", "commit compensate"],
                    (false, _) => &[""],
                };
                let name = &step["name"];
                assert!(
                    allowed.contains(&effects.as_str()),
                    "{name} had {effects:?} in {transaction:#}"
                );
            }
        }
        println!(
            "{} transactions, {committed} committed, {interrupted} interrupted",
            states_by_id.len()
        );
        assert!(
            committed >= 20 && states_by_id.len() - committed >= 20 && interrupted >= 20,
            "the run needs 20 each of committed, rolled back and interrupted transactions"
        );
    }
}
