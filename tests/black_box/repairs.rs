//! Tests operator repairs, verified against the participant's ledger.

use std::time::Duration;

use assent_api::operator::{RepairRequest, operator_service_client::OperatorServiceClient};

use crate::{
    grpc::{build_authorized_request, create_channel},
    harness::{
        databases::{TestDatabase, test_on_databases},
        *,
    },
};

/// Builds a request for transaction `id` with one deferred step on `bank`.
fn build_deferred_request(id: &str, step_name: &str) -> Value {
    let step = merge_json(
        build_step(step_name, "bank", "deferred"),
        json!({ "input": { "day": 1, "sum": 10 } }),
    );
    json!({ "id": id, "steps": [step] })
}

test_on_databases!(parked_steps_are_retried_and_amended_by_filter, Sqlite);
async fn parked_steps_are_retried_and_amended_by_filter(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    bank.set_script(|_| MockAction::Respond(422, "closed".into()));
    let nodes = start_nodes_for_store(db, || {
        TestDirectory::new(&bank.format_participant("bank", "")).with_store(&db.url)
    })
    .await;
    let first_node = &nodes[0];
    let directory = &nodes.last().unwrap().directory;
    let runs = (0..220).map(|index| {
        first_node.run_transaction(build_deferred_request(
            &format!("t{index}"),
            if index < 210 { "post" } else { "ship" },
        ))
    });
    assert!(futures_util::future::join_all(runs).await.iter().all(|view| view["parked"] == true));
    directory
        .run_command_line("tx list --parked")
        .await
        .assert_exit(0, &["bank", "REFUSED", "closed"]);
    directory.run_command_line("status").await.assert_exit(
        3,
        &["220 transactions", "210 at step post of bank, REFUSED", "assent tx retry"],
    );

    bank.set_script(|_| MockAction::Normal);
    directory.run_command_line("tx retry --parked --step post").await.assert_exit(2, &["--reason"]);
    directory
        .run_command_line("tx retry --parked --step post --reason ' '")
        .await
        .assert_exit(1, &["say why"]);
    directory
        .run_command_line("tx retry --parked --step post --reason open --dry-run")
        .await
        .assert_exit(0, &["t209  post", "210 would be"]);
    assert_eq!(bank.request_count(), 220);
    directory
        .run_command_line("tx retry --parked --step post --reason open")
        .await
        .assert_exit(0, &["so far", "210 repaired"]);
    directory
        .run_command_line("tx retry --parked --step post --reason open")
        .await
        .assert_exit(0, &["0 repaired", "Nothing matched"]);
    directory
        .run_command_line("tx amend --parked --step ship --set /sum=10.50 --reason 'wrong sum'")
        .await
        .assert_exit(0, &["10 repaired"]);
    first_node.wait_until_none_open().await;
    for index in 0..220 {
        assert_eq!(
            bank.list_effects(&format!("t{index}"), if index < 210 { "post" } else { "ship" }),
            ["commit"]
        );
    }
    assert!(
        bank.list_requests().iter().any(|received| received.body == r#"{"day":1,"sum":10.50}"#)
    );
    assert_eq!(
        first_node.run_transaction(build_deferred_request("t219", "ship")).await["state"],
        "committed"
    );
    directory.run_command_line("tx show t219").await.assert_exit(0, &["amend by admin: wrong sum"]);
    directory.run_command_line("audit list").await.assert_exit(0, &["repair", "wrong sum"]);
    directory.run_command_line("status").await.assert_exit(0, &["Assent is ok"]);
}

#[tokio::test]
async fn in_doubt_step_is_not_repeated_or_amended_until_marked() {
    let bank = MockBank::start(false).await;
    bank.set_script(|received| {
        match (received.is_status, &*received.transaction, received.repeat_count) {
            (true, ..) => MockAction::from_status(404),
            (_, "lost", 0) => MockAction::Disconnect,
            (_, _, 0) if received.step == "pay" && received.phase == "commit" => {
                MockAction::LoseReply
            }
            _ => MockAction::Normal,
        }
    });
    let format_config = |settle| {
        bank.format_participant("bank", &format!("call_timeout = '1s'\nsettle = '{settle}'"))
    };
    let server = Server::start(&format_config("1h")).await;
    let dependent_step = merge_json(
        build_step("tell", "bank", "deferred"),
        json!({ "bind": { "/receipt": "/steps/pay/output/receipt" } }),
    );
    server
        .run_transaction(
            json!({ "id": "paid", "steps": [build_step("pay", "bank", "pivot"), dependent_step] }),
        )
        .await;
    let run_repair = async |line: &str| {
        wait_for_value("no call is in flight", async || {
            Some(server.directory.run_command_line(&format!("tx {line} --reason checked")).await)
                .filter(|output| !output.text.contains("in flight"))
        })
        .await
    };
    let wait_until_parked =
        async |id| server.wait_for_transaction(id, |view| view["parked"] == true).await;
    run_repair("retry paid").await.assert_exit(0, &[]);
    wait_until_parked("paid").await;
    run_repair("amend paid --step pay --input {}")
        .await
        .assert_exit(1, &["REPAIR_REFUSED", "may have, taken effect"]);
    run_repair("mark-not-applied paid --step pay")
        .await
        .assert_exit(1, &["could take effect until"]);
    run_repair("mark-applied paid").await.assert_exit(1, &["name the step"]);
    run_repair(r#"mark-applied paid --step pay --output {"receipt":7.10}"#)
        .await
        .assert_exit(0, &[]);
    assert_eq!(server.wait_until_finished("paid").await["state"], "committed");
    assert_eq!(bank.list_effects("paid", "pay"), ["commit"]);
    assert_eq!(bank.list_requests().last().unwrap().body, r#"{"receipt":7.10}"#);
    run_repair("mark-applied paid --step pay")
        .await
        .assert_exit(1, &["the transaction is committed"]);

    // Marking a step of an aborted transaction as applied compensates it. The decision stands.
    server
        .run_transaction(json!({ "id": "aborted", "steps": [build_step("pay", "bank", "saga")] }))
        .await;
    server.post("/v1/transactions/aborted/rollback?wait_seconds=0", "").await.expect_ok();
    run_repair("mark-applied aborted --step pay --output 42").await.assert_exit(0, &[]);
    assert_eq!(server.wait_until_finished("aborted").await["state"], "rolled_back");
    assert_eq!(bank.list_effects("aborted", "pay"), ["commit", "compensate"]);

    server.reload_config(&format_config("1ms")).await;
    server.run_transaction(build_deferred_request("lost", "pay")).await;
    let (http, origin) = create_channel(&server);
    let mut client = OperatorServiceClient::with_origin(http, origin);
    let [action, transaction_id, step, reason] =
        ["mark_not_applied", "lost", "pay", "checked"].map(String::from);
    let request = RepairRequest { action, transaction_id, step, reason, ..Default::default() };
    wait_until("the settle period has passed", async || {
        client.repair(build_authorized_request(request.clone())).await.is_ok()
    })
    .await;
    assert_eq!(server.wait_until_finished("lost").await["state"], "committed");
    assert_eq!(bank.list_effects("lost", "pay"), ["commit"]);
}

#[tokio::test]
async fn step_with_unresolved_pointer_runs_after_input_is_amended() {
    let bank = MockBank::start(false).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let dependent_step = merge_json(
        build_step("b", "bank", "deferred"),
        json!({ "when": "/steps/a/output/missing", "bind": { "/x": "/steps/a/output/x" } }),
    );
    server
        .run_transaction(
            json!({ "id": "t", "steps": [build_step("a", "bank", "saga"), dependent_step] }),
        )
        .await;
    server.directory.run_command_line("tx retry t --reason hope").await.assert_exit(0, &[]);
    assert_eq!(server.get_transaction("t").await["steps"][1]["parked_reason"], "REFUSED");
    server
        .directory
        .run_command_line("tx amend t --step b --set /x=1 --reason fix")
        .await
        .assert_exit(1, &["give the whole input"]);
    server
        .directory
        .run_command_line("tx amend t --step b --input [1] --reason fix")
        .await
        .assert_exit(0, &[]);
    assert_eq!(server.wait_until_finished("t").await["steps"][1]["output"], json!([1]));
}

#[tokio::test]
async fn moved_step_uses_new_settings_but_in_doubt_call_is_not_repeated() {
    let old_bank = MockBank::start(false).await;
    let new_bank = MockBank::start(true).await;
    old_bank.set_script(|received| {
        if received.step == "doubt" { MockAction::Disconnect } else { MockAction::from_status(422) }
    });
    let mut server =
        Server::start(&old_bank.format_participant("bank", "park_after = 2\nsettle = '1h'")).await;
    server.run_transaction(build_deferred_request("refused", "post")).await;
    server.run_transaction(build_deferred_request("unsure", "doubt")).await;
    server.reload_config(&new_bank.format_participant("bank", "")).await;
    wait_until("both transactions are moved", async || {
        server.directory.run_command_line("tx move --state committing --reason fixed").await.code
            == Some(0)
    })
    .await;
    server.restart().await;
    server
        .directory
        .run_command_line("tx move refused --reason fixed")
        .await
        .assert_exit(1, &["earlier version"]);
    assert_eq!(server.wait_until_finished("refused").await["state"], "committed");
    assert_eq!(new_bank.list_effects("refused", "post"), ["commit"]);
    new_bank.wait_for_request("/doubt/commit/status").await;
    assert_eq!(server.get_transaction("unsure").await["steps"][0]["work"]["attempts"], 1);
    assert!(new_bank.list_effects("unsure", "doubt").is_empty());
}

test_on_databases!(paused_participant_is_not_called_by_any_node_until_resumed, Sqlite);
async fn paused_participant_is_not_called_by_any_node_until_resumed(db: &TestDatabase) {
    let bank = MockBank::start(false).await;
    let config = bank.format_participant("bank", "") + &bank.format_participant("other", "");
    let mut nodes =
        start_nodes_for_store(db, || TestDirectory::new(&config).with_store(&db.url)).await;
    nodes[0]
        .directory
        .run_command_line("participant pause bnak --reason upgrade")
        .await
        .assert_exit(1, &["did you mean"]);
    nodes[0]
        .directory
        .run_command_line("participant pause bank --reason upgrade")
        .await
        .assert_exit(0, &["Paused now: bank"]);
    let last_node = nodes.last_mut().unwrap();
    assert_eq!(
        last_node.begin_transaction(build_deferred_request("held", "a")).await["waiting"],
        "bank is paused"
    );
    last_node.restart().await;
    let short_timeout_request = json!({ "timeout_seconds": 2, "steps": [build_step("b", "other", "saga"), build_step("a", "bank", "saga")] });
    assert_eq!(last_node.run_transaction(short_timeout_request).await["state"], "timeout");
    last_node
        .directory
        .run_command_line("participant pause other --reason upgrade")
        .await
        .assert_exit(0, &["bank, other"]);
    tokio::time::sleep(Duration::from_millis(500)).await;
    last_node
        .directory
        .run_command_line("status")
        .await
        .assert_exit(3, &["assent participant resume bank"]);
    assert_eq!(bank.list_paths(), ["/b/commit", "/b/compensate"]);

    nodes[0]
        .directory
        .run_command_line("participant resume bank --reason done")
        .await
        .assert_exit(0, &["Paused now: other"]);
    assert_eq!(nodes[0].wait_until_finished("held").await["state"], "committed");
    assert_eq!(bank.list_effects("held", "a"), ["commit"]);
}

#[tokio::test]
async fn null_repair_field_is_treated_as_absent() {
    let bank = MockBank::start(false).await;
    bank.set_script(|received| {
        if received.repeat_count == 0 { MockAction::from_status(422) } else { MockAction::Normal }
    });
    let server = Server::start(&bank.format_participant("bank", "")).await;
    server.run_transaction(build_deferred_request("t", "post")).await;
    let amend = json!({
        "action": "amend", "transaction_id": "t", "step": "post", "reason": "wrong sum",
        "input": null, "output": null,
    });
    assert_contains(server.post("/v1/repairs", &amend).await.text, "give the new one");
    server
        .post("/v1/repairs", merge_json(amend, json!({ "set": { "/sum": 11 } })))
        .await
        .expect_ok();
    assert_eq!(
        server.wait_until_finished("t").await["steps"][0]["output"],
        json!({ "day": 1, "sum": 11 })
    );
}
