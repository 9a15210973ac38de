//! Requests that always fail do not harm the other requests to their participant.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all, stream};

use crate::harness::*;

/// Builds a request with one saga step that runs `operation` on `bank`.
fn build_saga(id: &str, operation: &str) -> Value {
    json!({ "id": id, "steps": [build_step(operation, "bank", "saga")] })
}

#[tokio::test]
async fn status_400_rolls_back_without_retry_and_is_not_a_refusal() {
    for is_idempotent in [true, false] {
        let bank = MockBank::start(is_idempotent).await;
        bank.set_action("/bad/commit", MockAction::from_status(400));
        let server = Server::start(&bank.format_participant("bank", "settle = '300ms'")).await;
        let ids = Vec::from_iter((0..10).map(|number| format!("bad-{number}")));
        for transaction in
            join_all(ids.iter().map(|id| server.run_transaction(build_saga(id, "bad")))).await
        {
            assert_eq!(transaction["state"], "rolled_back", "{transaction}");
        }
        let paths = bank.list_paths();
        let count_requests = |path: &str| paths.iter().filter(|received| *received == path).count();
        assert_eq!(count_requests("/bad/commit"), 10);
        // A 400 does not prove that nothing happened, so each is compensated or looked up.
        assert_eq!(count_requests("/bad/compensate"), if is_idempotent { 10 } else { 0 });
        assert_eq!(count_requests("/bad/commit/status") >= 10, !is_idempotent);
        assert_eq!(server.get("/health").await.json["status"], "ok");
        assert_eq!(server.run_transaction(build_saga("good", "good")).await["state"], "committed");
    }
}

#[tokio::test]
async fn status_400_with_applied_effect_is_compensated() {
    let bank = MockBank::start(false).await;
    bank.set_script(|received| match &*received.path {
        "/bad/commit" => MockAction::from_status(400),
        "/bad/commit/status" => MockAction::Respond(200, r#"{"applied": true}"#.into()),
        _ => MockAction::Normal,
    });
    let server = Server::start(&bank.format_participant("bank", "")).await;
    assert_eq!(server.run_transaction(build_saga("t", "bad")).await["state"], "rolled_back");
    assert_eq!(bank.list_paths(), ["/bad/commit", "/bad/commit/status", "/bad/compensate"]);
}

#[tokio::test]
async fn status_202_waits_for_retry_after_without_delaying_others() {
    let bank = MockBank::start(true).await;
    bank.set_action("/slow/commit", MockAction::RespondWithHeader(202, "retry-after", "50".into()));
    let server = Server::start(&bank.format_participant("bank", "")).await;
    join_all(
        (0..20).map(|number| server.begin_transaction(build_saga(&format!("t-{number}"), "slow"))),
    )
    .await;
    wait_until("every request has been sent", async || bank.request_count() >= 20).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(server.run_transaction(build_saga("good", "good")).await["state"], "committed");
    assert_eq!(bank.request_count(), 21);
    assert_eq!(server.get("/health").await.json["status"], "ok");
}

#[tokio::test]
async fn permanently_failing_requests_do_not_delay_valid_ones() {
    let bank = MockBank::start(true).await;
    bank.set_script(|received| match received.path.split('/').nth(1).unwrap().parse() {
        Ok(status) => MockAction::from_status(status),
        Err(_) => MockAction::Normal,
    });
    let config = bank.format_participant("bank", "").replace("5ms", "500ms");
    let server = Server::start(&config).await;
    let create_bad = |number: usize| {
        let status = ["400", "404", "500", "503"][number % 4];
        server.begin_transaction(json!({ "steps": [build_step(status, "bank", "deferred")] }))
    };
    stream::iter(0..1000).map(create_bad).buffer_unordered(50).count().await;
    for number in 0..20 {
        let id = format!("good-{number}");
        let transaction = server
            .run_transaction(merge_json(build_saga(&id, "good"), json!({ "timeout_seconds": 20 })))
            .await;
        assert_eq!(transaction["state"], "committed", "{transaction}");
        assert_eq!(bank.list_effects(&id, "good"), ["commit"]);
    }
}
