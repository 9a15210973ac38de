//! Tests the runbook's restore drill: back up under load, keep running, restore, start with no
//! flags, and reconcile.

use std::time::Duration;

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use crate::harness::{
    backups::{assert_is_held, back_up_store, create_node_directory, restore_store},
    chaos::hash_to_range,
    databases::{TestDatabase, test_on_databases},
    *,
};

const CLIENT_COUNT: usize = 24;

/// A request, and the final state that was reported to its caller.
struct CompletedRequest {
    request: Value,
    state: Value,
}

/// Refuses the second step of one transaction in five. Other actions are delayed, so that many
/// transactions are open at any moment.
fn choose_bank_response(request: &RecordedRequest) -> MockAction {
    let is_second_vote = ["/second/commit", "/second/prepare"].contains(&request.path.as_str())
        && (request.phase == "prepare") == request.transaction.starts_with("two-phase");
    match request.is_status {
        true => MockAction::Normal,
        false if is_second_vote && hash_to_range(&request.transaction, 5) == 0 => {
            MockAction::from_status(422)
        }
        false => MockAction::Delay(Duration::from_millis(40)),
    }
}

/// Runs transactions one at a time until `stop` is cancelled. `client_index` selects their modes.
async fn run_client(
    api: &ApiClient,
    client_index: usize,
    stop: &CancellationToken,
) -> Vec<CompletedRequest> {
    let (kind, first_mode, second_mode, commit) = [
        ("saga", "saga", "saga", "auto"),
        ("manual-saga", "saga", "saga", "manual"),
        ("two-phase", "two-phase", "two-phase", "manual"),
        ("pivot", "saga", "pivot", "auto"),
    ][client_index % 4];
    let mut completed_requests = Vec::new();
    while !stop.is_cancelled() {
        let id = format!("{kind}-{client_index}-{}", completed_requests.len());
        let steps =
            [build_step("first", "bank", first_mode), build_step("second", "bank", second_mode)];
        let request = json!({ "id": id, "commit": commit, "timeout_seconds": 600, "steps": steps });
        if api.run_transaction(request.clone()).await["state"] == "prepared" {
            tokio::time::sleep(Duration::from_millis(80)).await;
            api.send_decision(&id, "commit").await.expect_ok();
        }
        completed_requests.push(CompletedRequest {
            request,
            state: api.wait_until_finished(&id).await["state"].take(),
        });
    }
    completed_requests
}

/// Returns the phases that `bank` applied for the two steps of each of `completed_requests`.
fn list_effects(bank: &MockBank, completed_requests: &[CompletedRequest]) -> Vec<[Vec<String>; 2]> {
    let get_effects = |completed: &CompletedRequest| {
        ["first", "second"]
            .map(|step| bank.list_effects(completed.request["id"].as_str().unwrap(), step))
    };
    completed_requests.iter().map(get_effects).collect()
}

test_on_databases!(restore_under_load_repeats_no_effect_and_reverts_no_commit, Sqlite);
async fn restore_under_load_repeats_no_effect_and_reverts_no_commit(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    let stop = CancellationToken::new();
    bank.set_script(choose_bank_response);
    let mut server = create_node_directory(db, &bank).start_server().await;
    let wait_for_requests = async |count: usize| {
        let expected = bank.request_count() + count;
        wait_until("the load has made progress", async || bank.request_count() >= expected).await;
    };
    let clients = join_all((0..CLIENT_COUNT).map(|index| run_client(&server, index, &stop)));
    let (completed_requests, ()) = tokio::join!(clients, async {
        wait_for_requests(100).await;
        back_up_store(db, &server).await;
        wait_for_requests(150).await;
        stop.cancel();
    });
    let completed_requests = Vec::from_iter(completed_requests.into_iter().flatten());
    let effects = list_effects(&bank, &completed_requests);

    restore_store(db, &mut server).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(list_effects(&bank, &completed_requests), effects);
    assert_is_held(&server, &bank).await;
    let open_count =
        server.get("/health").await.expect_ok()["transactions"]["open"].as_u64().unwrap();
    let stored_count = server.list_transaction_ids("").await.len();
    assert!(
        open_count > 0 && stored_count < completed_requests.len(),
        "the restore lost too little"
    );
    server
        .directory
        .run_command_line("store reconcile")
        .await
        .assert_exit(0, &["open transaction"]);

    // Every caller repeats its request, and its commit.
    let repeat_request = async |completed: &CompletedRequest| {
        let id = completed.request["id"].as_str().unwrap();
        let is_quiescent = |view: &Value| view["waiting"].is_null() || view["parked"] == true;
        server.run_transaction(completed.request.clone()).await;
        let view = server.wait_for_transaction(id, is_quiescent).await;
        let is_parked = view["parked"] == true;
        if is_parked {
            // Only a manual saga commits without a call, which leaves no evidence at the bank.
            assert!(id.starts_with("manual-saga"), "{view:#}");
            assert_eq!(view["steps"][0]["parked_reason"], "DECISION_LOST");
        }
        if completed.state == "committed" {
            server.send_decision(id, "commit").await.expect_ok();
        }
        assert_eq!(server.wait_until_finished(id).await["state"], completed.state, "{id}");
        is_parked
    };
    let parked_count = join_all(completed_requests.iter().map(repeat_request))
        .await
        .into_iter()
        .filter(|is_parked| *is_parked)
        .count();
    server
        .directory
        .run_command_line("store end-recovery --reason drill")
        .await
        .assert_exit(0, &["serving"]);
    assert_eq!(list_effects(&bank, &completed_requests), effects);
    server.directory.run_command_line("status").await.assert_exit(0, &["0 open transactions"]);
    let lost_count = completed_requests.len() - stored_count;
    println!(
        "{} transactions: {open_count} open in the backup, {lost_count} lost, {parked_count} parked",
        completed_requests.len()
    );
}
