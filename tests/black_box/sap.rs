//! Tests `builtin:sap`, verified against the SAP simulator's documents and orders.

use std::time::Duration;

use assent_simulators::{Fault, Sap, SapCall, SapOptions, Secret};
use jiff::civil::date;

use crate::harness::{
    backups::{back_up_store, restore_store},
    databases::{DatabaseKind, TestDatabase},
    *,
};

const REFERENCE: &str = "EXP-1";

/// Starts a SAP simulator with `options`, and a server that has it as the participant `sap`.
async fn start_sap_and_server(options: SapOptions) -> (Sap, Server) {
    let sap = Sap::start(options).await;
    let participant = sap.participant_toml("sap", Secret::Env("SAP"));
    let mut directory =
        TestDirectory::new(&(participant + "call_timeout = '3s'\nsettle = '100ms'\n"));
    directory.env.insert("SAP", Sap::PASSWORD.into());
    (sap, directory.start_server().await)
}

/// Builds a `post` step whose input has two line items and the members of `fields`.
fn build_post_step(mode: &str, fields: Value) -> Value {
    let items = json!([{ "gl_account": "6100", "debit": 5 }, { "creditor": "E42", "credit": 5 }]);
    merge_json(
        build_step("post", "sap", mode),
        json!({ "input": merge_json(json!({ "items": items }), fields) }),
    )
}

/// Builds a saga that posts a voucher for `REFERENCE`. `commit` is `auto` or `manual`.
fn build_request(id: &str, commit: &str) -> Value {
    let steps = [build_post_step("saga", json!({ "reference": REFERENCE }))];
    json!({ "id": id, "commit": commit, "steps": steps })
}

/// Requests a rollback of transaction `id`, and returns its view once it is rolled back or parked.
async fn roll_back(server: &Server, id: &str) -> Value {
    server.send_decision(id, "rollback").await.expect_ok();
    server
        .wait_for_transaction(id, |view| view["state"] == "rolled_back" || view["parked"] == true)
        .await
}

#[tokio::test]
async fn concurrent_transactions_post_one_voucher_per_reference() {
    let (sap, server) = start_sap_and_server(SapOptions::default()).await;
    sap.faults().enqueue(2, SapCall::Post, Fault::Stall(Duration::from_millis(500)));
    let run = |id| server.run_transaction(build_request(id, "auto"));
    let (first, second) = tokio::join!(run("first"), run("second"));
    let vouchers = sap.find_active_documents(REFERENCE);
    assert_eq!(vouchers.len(), 1);
    for transaction in [first, second] {
        assert_eq!(transaction["state"], "committed", "{transaction}");
        assert_eq!(transaction["steps"][0]["output"]["document"], vouchers[0].number);
    }
}

#[tokio::test]
async fn voucher_is_not_adopted_while_its_transaction_can_reverse_it() {
    let (sap, server) = start_sap_and_server(SapOptions::default()).await;
    assert_eq!(server.run_transaction(build_request("first", "manual")).await["state"], "prepared");
    server
        .begin_transaction(merge_json(
            build_request("second", "auto"),
            json!({ "wait_seconds": 1 }),
        ))
        .await;
    assert_eq!(roll_back(&server, "first").await["state"], "rolled_back");
    assert_eq!(server.wait_until_finished("second").await["state"], "committed");
    let vouchers = sap.find_active_documents(REFERENCE);
    assert_eq!(vouchers.len(), 1);

    // A transaction that adopts the committed voucher and then aborts must not reverse it.
    let third = server.run_transaction(build_request("third", "manual")).await;
    assert_eq!(third["steps"][0]["output"]["document"], vouchers[0].number);
    assert_eq!(roll_back(&server, "third").await["state"], "rolled_back");
    assert_eq!((sap.find_active_documents(REFERENCE).len(), sap.documents().len()), (1, 3));
}

#[tokio::test]
async fn parallel_steps_commit_at_most_one_voucher_per_reference() {
    let (sap, server) = start_sap_and_server(SapOptions::default()).await;
    sap.faults().enqueue(2, SapCall::Post, Fault::Stall(Duration::from_millis(500)));
    let post = build_post_step("saga", json!({ "reference": REFERENCE }));
    let steps =
        ["a", "b"].map(|name| merge_json(post.clone(), json!({ "name": name, "after": [] })));
    let transaction = server.run_transaction(json!({ "steps": steps })).await;
    // It commits only if the second step started late enough to adopt the first one's voucher.
    let expected_state = if sap.documents().len() == 1 { "committed" } else { "rolled_back" };
    assert_eq!(transaction["state"], expected_state, "{transaction}");
    assert_eq!(
        sap.find_active_documents(REFERENCE).len(),
        usize::from(expected_state == "committed")
    );
}

#[tokio::test]
async fn backdated_voucher_is_reversed_on_posting_date_or_in_open_period() {
    let (sap, server) = start_sap_and_server(SapOptions::default()).await;
    let steps = [build_post_step("saga", json!({ "posting_date": "2024-01-31" }))];
    for id in ["open", "closed"] {
        server.run_transaction(json!({ "id": id, "commit": "manual", "steps": steps })).await;
    }
    assert_eq!(roll_back(&server, "open").await["state"], "rolled_back");
    sap.set_first_open_date(date(2024, 2, 1));
    assert_eq!(roll_back(&server, "closed").await["state"], "rolled_back");

    let documents = sap.documents();
    assert!(documents.len() == 4 && documents.iter().all(|document| !document.is_active()));
    assert_eq!(documents[2].posting_date, date(2024, 1, 31));
    assert!(documents[3].posting_date > date(2024, 2, 1));
}

#[tokio::test]
async fn in_doubt_post_parks_when_tenant_clears_references() {
    let options = SapOptions { clears_references: true, ..SapOptions::default() };
    let (sap, server) = start_sap_and_server(options).await;
    sap.faults().enqueue(1, SapCall::Post, Fault::LoseReply);
    let parked =
        server.run_transaction(json!({ "steps": [build_post_step("deferred", json!({}))] })).await;
    assert_eq!(sap.documents().len(), 1);
    assert_eq!(parked["steps"][0]["parked_reason"], "CANNOT_TELL", "{parked}");
    assert_contains(&parked, &sap.documents()[0].number);
}

#[tokio::test]
async fn document_posted_by_test_run_is_reversed() {
    let options = SapOptions { posts_test_runs: true, ..SapOptions::default() };
    let (sap, server) = start_sap_and_server(options).await;
    let transaction =
        server.run_transaction(json!({ "steps": [build_post_step("two-phase", json!({}))] })).await;
    assert_eq!(transaction["state"], "rolled_back", "{transaction}");
    let documents = sap.documents();
    assert!(documents.len() == 2 && documents.iter().all(|document| !document.is_active()));
}

#[tokio::test]
async fn sign_on_page_is_not_treated_as_successful_odata_write() {
    let (sap, server) = start_sap_and_server(SapOptions::default()).await;
    sap.faults().enqueue(1, SapCall::OrderWrite, Fault::SignOnPage);
    let order =
        merge_json(build_step("order", "sap", "saga"), json!({ "input": { "SoldToParty": "17" } }));
    let transaction = server.run_transaction(json!({ "id": "order", "steps": [order] })).await;
    assert_eq!(sap.orders().len(), 1);
    assert_eq!(transaction["state"], "committed", "{transaction}");
    assert_eq!(transaction["steps"][0]["output"], sap.orders()[0]);
    assert_contains(server.get_transaction("order").await, "odata.order.commit.lookup");
}

#[tokio::test]
async fn restore_does_not_repost_or_roll_back_adopted_voucher() {
    let db = TestDatabase::create(DatabaseKind::Sqlite).await;
    let (sap, mut server) = start_sap_and_server(SapOptions::default()).await;
    let build_saga = |id: &str, reference: &str| {
        let steps = [build_post_step("saga", json!({ "reference": reference }))];
        json!({ "id": id, "timeout_seconds": 600, "steps": steps })
    };
    server.run_transaction(build_saga("earlier", REFERENCE)).await;
    server
        .directory
        .run_command_line("participant pause sap --reason backup")
        .await
        .assert_exit(0, &[]);
    server.begin_transaction(build_saga("adopting", REFERENCE)).await;
    server.begin_transaction(build_saga("posting", "EXP-2")).await;
    back_up_store(&db, &server).await;
    server
        .directory
        .run_command_line("participant resume sap --reason done")
        .await
        .assert_exit(0, &[]);
    for id in ["adopting", "posting"] {
        assert_eq!(server.wait_until_finished(id).await["state"], "committed");
    }
    let build_lost_request =
        || json!({ "id": "lost", "steps": [build_post_step("deferred", json!({}))] });
    assert_eq!(server.run_transaction(build_lost_request()).await["state"], "committed");

    restore_store(&db, &mut server).await;
    server.directory.run_command_line("participant resume sap --reason done").await;
    server.directory.run_command_line("store reconcile").await;
    assert_eq!(server.wait_until_finished("posting").await["state"], "committed");
    assert_eq!(server.run_transaction(build_lost_request()).await["state"], "committed");
    assert_eq!(sap.documents().len(), 3);
    let adopting = server.wait_for_transaction("adopting", |view| {
        view["parked"] == true || view["state"] != "active"
    });
    assert_eq!(adopting.await["steps"][0]["parked_reason"], "DECISION_LOST");
}
