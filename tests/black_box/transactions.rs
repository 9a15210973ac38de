//! Tests the four step modes, decisions, deadlines and data flow through the JSON API.

use crate::harness::*;

/// Starts an idempotent bank, and a server that has it as the participant `bank`.
async fn start_bank_and_server() -> (MockBank, Server) {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    (bank, server)
}

#[tokio::test]
async fn all_four_modes_combine_in_one_transaction() {
    let (bank, server) = start_bank_and_server().await;
    let steps = [
        build_step("mail", "bank", "deferred"),
        build_step("charge", "bank", "pivot"),
        build_step("hold", "bank", "two-phase"),
        merge_json(build_step("book", "bank", "saga"), json!({ "after": ["hold"] })),
    ];
    assert_eq!(
        server.run_transaction(json!({ "id": "t", "steps": steps })).await["state"],
        "prepared"
    );
    assert_eq!(bank.list_paths(), ["/hold/prepare", "/book/commit"]);

    assert_eq!(server.send_decision("t", "commit").await.expect_ok()["state"], "committed");
    assert_eq!(bank.list_paths()[2..], ["/charge/commit", "/hold/commit", "/mail/commit"]);
    assert_eq!(server.send_decision("t", "commit").await.expect_ok()["state"], "committed");
    server.send_decision("t", "rollback").await.assert_error(409, "DECISION_CONFLICT");
}

#[tokio::test]
async fn refusal_compensates_in_reverse_order() {
    let (bank, server) = start_bank_and_server().await;
    bank.set_action("/c/commit", MockAction::Respond(409, "no funds".into()));
    let steps = ["a", "b", "c", "d"].map(|name| build_step(name, "bank", "saga"));
    let transaction = server.run_transaction(json!({ "steps": steps })).await;
    assert_eq!(transaction["state"], "rolled_back");
    assert_eq!(
        bank.list_paths(),
        ["/a/commit", "/b/commit", "/c/commit", "/b/compensate", "/a/compensate"]
    );
    assert_contains(&transaction["steps"][2]["last_error"], "no funds");
    assert_eq!(transaction["steps"][3]["state"], "cancelled");
}

#[tokio::test]
async fn two_phase_steps_prepare_concurrently_and_early_commit_is_applied() {
    let (bank, server) = start_bank_and_server().await;
    bank.set_script(|_| MockAction::Block);
    let steps = ["a", "b"].map(|name| build_step(name, "bank", "two-phase"));
    server.begin_transaction(json!({ "id": "t", "steps": steps })).await;
    bank.wait_for_request("/a/prepare").await;
    bank.wait_for_request("/b/prepare").await;
    let commit_reply =
        server.post("/v1/transactions/t/commit?wait_seconds=0", "").await.expect_ok();
    assert_eq!(commit_reply["state"], "active");
    bank.release();
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");
}

#[tokio::test]
async fn deadline_aborts_undecided_transaction() {
    let (bank, server) = start_bank_and_server().await;
    let steps = [build_step("hold", "bank", "two-phase")];
    server.run_transaction(json!({ "id": "t", "timeout_seconds": 1, "steps": steps })).await;
    assert_eq!(server.wait_until_finished("t").await["state"], "timeout");
    assert_eq!(bank.list_effects("t", "hold"), ["prepare", "compensate"]);
    server.send_decision("t", "commit").await.assert_error(409, "DECISION_CONFLICT");
    assert_eq!(server.send_decision("t", "rollback").await.expect_ok()["state"], "timeout");
}

#[tokio::test]
async fn in_flight_pivot_cannot_be_rolled_back() {
    let (bank, server) = start_bank_and_server().await;
    bank.set_action("/charge/commit", MockAction::Block);
    let steps = [build_step("book", "bank", "saga"), build_step("charge", "bank", "pivot")];
    server.begin_transaction(json!({ "id": "t", "steps": steps })).await;
    bank.wait_for_request("/charge/commit").await;
    server.send_decision("t", "rollback").await.assert_error(409, "PIVOT_IN_DOUBT");
    bank.release();
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");
}

#[tokio::test]
async fn payload_numbers_are_preserved_exactly_through_bind_and_restart() {
    let (bank, mut server) = start_bank_and_server().await;
    let input = r#"{"amount": 10.50, "big": 123456789012345678901234567890.10, "vip": false}"#;
    let request = format!(
        r#"{{"id": "t", "wait_seconds": 60, "steps": [
          {{"name": "quote", "participant": "bank", "mode": "saga", "input": {input}}},
          {{"name": "pay", "participant": "bank", "mode": "saga", "input": {{"fee": 1E+2}},
            "bind": {{"/sum/gross": "/steps/quote/output/big"}}, "unless": "/steps/quote/output/vip"}},
          {{"name": "gift", "participant": "bank", "mode": "saga", "when": "/steps/quote/output/vip"}}]}}"#
    );
    let transaction = server.post("/v1/transactions", request).await.expect_ok();
    assert_eq!(
        (&transaction["state"], &transaction["steps"][2]["state"]),
        (&json!("committed"), &json!("skipped"))
    );
    let bodies: Vec<_> = bank.list_requests().into_iter().map(|received| received.body).collect();
    assert_eq!(
        bodies,
        [input, r#"{"fee":1E+2,"sum":{"gross":123456789012345678901234567890.10}}"#]
    );
    server.restart().await;
    assert_contains(server.get("/v1/transactions/t").await.text, input);
}

#[tokio::test]
async fn unresolved_bind_pointer_is_refusal() {
    let (bank, server) = start_bank_and_server().await;
    let second = merge_json(
        build_step("b", "bank", "saga"),
        json!({ "bind": { "/x": "/steps/a/output/missing" } }),
    );
    let transaction =
        server.run_transaction(json!({ "steps": [build_step("a", "bank", "saga"), second] })).await;
    assert_eq!(transaction["state"], "rolled_back");
    assert_eq!(transaction["steps"][1]["last_error"]["code"], "UNBOUND");
    assert_eq!(bank.list_paths(), ["/a/commit", "/a/compensate"]);
}

#[tokio::test]
async fn participant_receives_call_context_headers() {
    let (bank, server) = start_bank_and_server().await;
    let steps =
        [merge_json(build_step("debit", "bank", "saga"), json!({ "resource_id": "a\r\nb: é" }))];
    let trace_id = "4bf92f3577b34da6a3ce929d0e0e4736";
    let request = (server.build_request(reqwest::Method::POST, "/v1/transactions"))
        .header("traceparent", format!("00-{trace_id}-00f067aa0ba902b7-01"))
        .header("idempotency-key", "\"order-1\"")
        .body(json!({ "steps": steps, "wait_seconds": 60 }).to_string());
    assert_eq!(ApiClient::try_send(request).await.unwrap().expect_ok()["id"], "order-1");
    let headers = &bank.list_requests()[0].headers;
    assert_eq!(headers["assent-transaction"], "order-1");
    assert_eq!(headers["assent-step"], "debit");
    assert_eq!(headers["idempotency-key"], "order-1/debit/commit");
    assert_eq!(headers["assent-resource"], "a%0D%0Ab:%20%C3%A9");
    assert_contains(headers["traceparent"].to_str().unwrap(), &format!("00-{trace_id}-"));
}

#[tokio::test]
async fn create_is_idempotent_across_races_restarts_and_config_changes() {
    let (bank, mut server) = start_bank_and_server().await;
    let build_request = |amount| json!({ "id": "t", "steps": [merge_json(build_step("a", "bank", "saga"), json!({ "input": { "n": amount, "m": 1 } }))] });
    let results =
        futures_util::future::join_all((0..20).map(|_| server.run_transaction(build_request(1))))
            .await;
    assert!(
        results
            .iter()
            .all(|transaction| *transaction == results[0] && transaction["state"] == "committed")
    );

    server.restart().await;
    let equivalent_request = r#"{"created_at": 5, "commit": "auto", "id": "t", "steps": [{"input": {"n": 1,
        "m": 1}, "name": "a", "operation": "a", "mode": "saga", "participant": "bank"}]}"#;
    assert_eq!(server.post("/v1/transactions", equivalent_request).await.expect_ok(), results[0]);
    server.post("/v1/transactions", build_request(2)).await.assert_error(409, "ID_CONFLICT");
    server.reload_config("# no participants").await;
    assert_eq!(server.run_transaction(build_request(1)).await, results[0]);
    assert_eq!(bank.list_paths(), ["/a/commit"]);
    server.get("/v1/transactions/T").await.assert_error(404, "TRANSACTION_NOT_FOUND");
}

#[tokio::test]
async fn list_paginates_by_cursor_and_filters_by_state() {
    let (_bank, server) = start_bank_and_server().await;
    for index in 0..7 {
        let mode = if index % 3 == 0 { "two-phase" } else { "saga" };
        server
            .run_transaction(
                json!({ "id": format!("t{index}"), "steps": [build_step("a", "bank", mode)] }),
            )
            .await;
    }
    let list_pages = async |query: &str| {
        let mut pages = Vec::new();
        let mut cursor = Some(String::new());
        while let Some(current_cursor) = cursor {
            let page = server
                .get(&format!("/v1/transactions?limit=3&cursor={current_cursor}&{query}"))
                .await
                .expect_ok();
            let ids = page["transactions"]
                .as_array()
                .unwrap()
                .iter()
                .map(|summary| summary["id"].as_str().unwrap());
            pages.push(ids.collect::<Vec<_>>().join(" "));
            cursor = page["next_cursor"].as_str().map(String::from);
        }
        pages
    };
    assert_eq!(list_pages("state=").await, ["t6 t5 t4", "t3 t2 t1", "t0"]);
    assert_eq!(list_pages("state=prepared").await, ["t6 t3 t0"]);
    assert_eq!(list_pages("state=committed").await, ["t5 t4 t2", "t1"]);
    assert_eq!(list_pages("parked=true").await, [""]);
}

#[tokio::test]
async fn maximum_step_count_and_input_size_are_accepted() {
    let (bank, mut server) = start_bank_and_server().await;
    let steps: Vec<_> =
        (0..256).map(|index| build_step(&format!("s{index}"), "bank", "saga")).collect();
    assert_eq!(
        server.run_transaction(json!({ "id": "long", "steps": steps })).await["state"],
        "committed"
    );
    assert_eq!(bank.list_paths().len(), 256);

    let input = json!("x".repeat((1 << 20) - 2));
    let steps = [merge_json(build_step("a", "bank", "saga"), json!({ "input": input }))];
    server.run_transaction(json!({ "id": "wide", "steps": steps })).await;
    server.restart().await;
    assert!(server.get_transaction("wide").await["steps"][0]["output"] == input);
    assert_eq!(
        server.get_transaction("long").await["history"].as_array().unwrap().len(),
        2 * 256 + 3
    );
}
