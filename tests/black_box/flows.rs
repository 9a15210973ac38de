//! Flows from the config, and locks on business keys.

use crate::harness::*;

const FLOW_CONFIG: &str = r#"
[flows.pay]
locks = ["account:{/account}"]
steps = [
  { name = "debit", participant = "bank", mode = "saga", operation = "debit", input = { fee = 0.10 }, bind = { "/sum" = "/input/sum" } },
  { name = "mail", participant = "bank", mode = "deferred", operation = "mail", when = "/input/mail", bind = { "/to" = "/input/to" } },
]
"#;

/// Returns a request for the flow `pay`, with the JSON text `input` unchanged.
fn format_flow_request(id: &str, input: &str) -> String {
    format!(r#"{{"id": "{id}", "flow": "pay", "wait_seconds": 60, "input": {input}}}"#)
}

/// Builds a request that takes `locks` and has one step, which is also named `id`.
fn build_locking_request(id: &str, mode: &str, locks: &[&str]) -> Value {
    json!({ "id": id, "locks": locks, "steps": [build_step(id, "bank", mode)] })
}

#[tokio::test]
async fn flow_binds_input_and_its_transaction_survives_config_change() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&(bank.format_participant("bank", "") + FLOW_CONFIG)).await;
    let request = format_flow_request("t", r#"{"account": 7, "sum": 10.50, "mail": false}"#);
    let first = server.post("/v1/transactions", &request).await.expect_ok();
    assert_eq!((first["state"].as_str(), first["flow"].as_str()), (Some("committed"), Some("pay")));
    assert_eq!(
        bank.list_requests().iter().map(|recorded| &recorded.body).collect::<Vec<_>>(),
        [r#"{"fee":0.10,"sum":10.50}"#]
    );

    for (input, expected_error) in [
        (r#"{"account": 7, "mail": false}"#, "debit needs a value at /input/sum"),
        (r#"{"account": 7, "sum": 1, "mail": "no"}"#, "mail needs true or false"),
        (r#"{"account": [7], "sum": 1, "mail": false}"#, "locks by /account"),
    ] {
        let reply = server.post("/v1/transactions", format_flow_request("u", input)).await;
        reply.assert_error(400, "INVALID_REQUEST");
        assert_contains(reply.text, expected_error);
    }
    server
        .reload_config(
            &(bank.format_participant("bank", "") + &FLOW_CONFIG.replace("0.10", "0.20")),
        )
        .await;
    assert_eq!(server.post("/v1/transactions", &request).await.expect_ok(), first);
    server
        .post("/v1/transactions", request.replace("10.50", "10.51"))
        .await
        .assert_error(409, "ID_CONFLICT");

    server
        .directory
        .run_command(&["flow", "show", "pay"])
        .await
        .assert_exit(0, &["account:{/account}", "when /input/mail", "input/sum ← /input/sum"]);
    server
        .directory
        .run_command(&["flow", "show", "pay", "--mermaid"])
        .await
        .assert_exit(0, &["flowchart TD", "stage0 ==> stage2"]);
    server
        .directory
        .run_command(&["flow", "show", "pya"])
        .await
        .assert_exit(1, &["did you mean \"pay\"?"]);
}

#[tokio::test]
async fn caller_needs_grants_for_flows_and_locks() {
    let bank = MockBank::start(true).await;
    let callers = "[callers.shop]\ntoken = { env = 'SHOP' }\nflows = ['pay']\n\
        [callers.desk]\ntoken = { env = 'DESK' }\nparticipants = ['bank']\nlocks = ['desk:']\n";
    let mut directory =
        TestDirectory::new(&(bank.format_participant("bank", "") + FLOW_CONFIG + callers));
    directory.env.extend([("SHOP", "s".repeat(16)), ("DESK", "d".repeat(16))]);
    let server = directory.start_server().await;
    let shop = server.with_token(&"s".repeat(16));
    let desk = server.with_token(&"d".repeat(16));
    let request = format_flow_request("t", r#"{"account": 7, "sum": 1, "mail": false}"#);
    desk.post("/v1/transactions", &request).await.assert_error(403, "FORBIDDEN");
    shop.post("/v1/transactions", &request).await.expect_ok();
    shop.post("/v1/transactions", build_locking_request("a", "saga", &[]))
        .await
        .assert_error(403, "FORBIDDEN");
    desk.post("/v1/transactions", build_locking_request("a", "saga", &["account:7"]))
        .await
        .assert_error(403, "FORBIDDEN");
    assert_eq!(
        desk.run_transaction(build_locking_request("a", "saga", &["desk:7"])).await["state"],
        "committed"
    );
}

#[tokio::test]
async fn locks_are_granted_in_arrival_order_across_restart() {
    let bank = MockBank::start(true).await;
    let mut server = Server::start(&bank.format_participant("bank", "")).await;
    server.run_transaction(build_locking_request("holder", "two-phase", &["a"])).await;
    // The key `b` is free, but `third` must not overtake `second`.
    for (id, mode, locks) in [
        ("second", "saga", &["b", "a"][..]),
        ("third", "deferred", &["b"]),
        ("fourth", "saga", &["a", "b"]),
    ] {
        server.begin_transaction(build_locking_request(id, mode, locks)).await;
        let waiter =
            server.wait_for_transaction(id, |transaction| transaction["waiting"].is_string()).await;
        assert_contains(&waiter["waiting"], "has the lock");
    }
    assert_eq!(
        server.run_transaction(build_locking_request("other", "saga", &["A"])).await["state"],
        "committed"
    );
    server.restart().await;
    server.send_decision("holder", "commit").await.expect_ok();
    server.wait_until_none_open().await;
    let order: Vec<_> =
        bank.list_requests().into_iter().map(|recorded| recorded.transaction).collect();
    assert_eq!(order, ["holder", "other", "holder", "second", "third", "fourth"]);
}

#[tokio::test]
async fn lock_timeout_aborts_or_parks_and_names_the_holder() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    server.run_transaction(build_locking_request("holder", "two-phase", &["a"])).await;
    let build_short_request = |id, mode| {
        merge_json(build_locking_request(id, mode, &["a"]), json!({ "timeout_seconds": 1 }))
    };
    assert_eq!(
        server.run_transaction(build_short_request("undecided", "saga")).await["state"],
        "timeout"
    );
    let parked = server.run_transaction(build_short_request("decided", "deferred")).await;
    assert_eq!(parked["steps"][0]["parked_reason"], "LOCK_HELD");
    server
        .directory
        .run_command(&["tx", "show", "decided"])
        .await
        .assert_exit(0, &["holder has the lock \"a\"", "overdue"]);
    assert_eq!(bank.list_paths(), ["/holder/prepare"]);

    server.send_decision("holder", "rollback").await.expect_ok();
    assert_eq!(server.wait_until_finished("decided").await["state"], "committed");
}

#[tokio::test]
async fn intersecting_lock_sets_neither_deadlock_nor_overlap() {
    let bank = MockBank::start(true).await;
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let keys = |index: usize| [index % 5, (index * 3 + 1) % 5].map(|key| key.to_string());
    let run = |index| {
        server.run_transaction(json!({ "id": format!("{index}"), "locks": keys(index), "steps": [build_step("in", "bank", "saga"), build_step("out", "bank", "saga")] }))
    };
    let results = futures_util::future::join_all((0..150).map(run)).await;
    assert!(results.iter().all(|transaction| transaction["state"] == "committed"));
    let mut holders = std::collections::HashMap::new();
    for recorded in bank.list_requests() {
        for key in keys(recorded.transaction.parse().unwrap()) {
            if recorded.step == "in" {
                let holder = holders.entry(key).or_insert(recorded.transaction.clone());
                assert_eq!(*holder, recorded.transaction);
            } else {
                holders.remove(&key);
            }
        }
    }
}
