//! What the host does when a participant fails, stalls or loses its reply.

use std::time::Duration;

use crate::harness::*;

const SHORT_TIMEOUTS_CONFIG: &str =
    "call_timeout = '500ms'\nsettle = '200ms'\nbreaker = { probe_within = '5ms' }";

/// Returns a script that applies `action` to the first request for `path` only.
fn script_first_request(
    path: &'static str,
    action: MockAction,
) -> impl Fn(&RecordedRequest) -> MockAction {
    move |request| {
        if request.path == path && request.repeat_count == 0 {
            action.clone()
        } else {
            MockAction::Normal
        }
    }
}

/// Builds the request `t`, with one step `pay` in `mode`.
fn build_payment(mode: &str) -> Value {
    json!({ "id": "t", "steps": [build_step("pay", "bank", mode)] })
}

#[tokio::test]
async fn lost_reply_is_resolved_and_not_repeated() {
    let bank = MockBank::start(false).await;
    bank.set_action("/pay/commit", MockAction::LoseReply);
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let result = server.run_transaction(build_payment("saga")).await;
    assert_eq!(result["steps"][0]["output"], json!({ "found": true }));
    assert_eq!(bank.list_paths(), ["/pay/commit", "/pay/commit/status"]);
}

#[tokio::test]
async fn not_applied_is_not_trusted_before_settle_time() {
    let bank = MockBank::start(false).await;
    bank.set_action("/pay/commit", MockAction::Block);
    let server = Server::start(&bank.format_participant(
        "bank",
        "call_timeout = '300ms'\nreply_timeout = '300ms'\nsettle = '1h'",
    ))
    .await;
    server.begin_transaction(build_payment("saga")).await;
    bank.wait_for_request("/pay/commit").await;
    wait_until("three status requests have arrived", async || {
        bank.list_requests().iter().filter(|request| request.is_status).count() >= 3
    })
    .await;
    server.post("/v1/transactions/t/rollback?wait_seconds=0", "").await.expect_ok();
    bank.release();
    assert_eq!(server.wait_until_finished("t").await["state"], "rolled_back");
    assert_eq!(bank.list_effects("t", "pay"), ["commit", "compensate"]);
}

#[tokio::test]
async fn unapplied_request_is_retried_after_settle_time() {
    let bank = MockBank::start(false).await;
    bank.set_script(script_first_request("/pay/commit", MockAction::Disconnect));
    let server = Server::start(&bank.format_participant("bank", SHORT_TIMEOUTS_CONFIG)).await;
    server.begin_transaction(build_payment("saga")).await;
    let result = server.wait_until_finished("t").await;
    assert_eq!(bank.list_effects("t", "pay"), ["commit"]);
    let attempts =
        result["history"].as_array().unwrap().iter().filter(|entry| entry["event"] == "attempted");
    let times: Vec<jiff::Timestamp> =
        attempts.map(|entry| entry["at"].as_str().unwrap().parse().unwrap()).collect();
    assert!(times[1].duration_since(times[0]).as_millis() >= 500 + 500 + 200, "{times:?}");
}

#[tokio::test]
async fn refusal_after_unknown_attempt_is_compensated() {
    let bank = MockBank::start(true).await;
    bank.set_script(|request| match (request.phase.as_str(), request.repeat_count) {
        ("prepare", 0) => MockAction::LoseReply,
        ("prepare", _) => MockAction::from_status(409),
        _ => MockAction::Normal,
    });
    let server = Server::start(&bank.format_participant("bank", "")).await;
    assert_eq!(server.run_transaction(build_payment("two-phase")).await["state"], "rolled_back");
    assert_eq!(bank.list_effects("t", "pay"), ["prepare", "compensate"]);
}

#[tokio::test]
async fn inconclusive_resolve_parks_the_step() {
    let bank = MockBank::start(false).await;
    bank.set_script(|request| {
        if request.is_status { MockAction::from_status(404) } else { MockAction::from_status(503) }
    });
    let server = Server::start(&bank.format_participant("bank", "")).await;
    let parked = server.run_transaction(build_payment("pivot")).await;
    assert_eq!(
        (&parked["parked"], &parked["steps"][0]["parked_reason"]),
        (&json!(true), &json!("CANNOT_TELL"))
    );
    assert_eq!(bank.list_requests().iter().filter(|request| !request.is_status).count(), 1);
    assert_eq!(
        server.get("/v1/transactions?parked=true").await.expect_ok()["transactions"][0]["id"],
        "t"
    );
    assert_contains(server.directory.read_log(), r#""code":"PARKED""#);
    assert_contains(server.get("/metrics").await.text, "assent_parked_transactions 1");
}

#[tokio::test]
async fn refused_second_phase_parks_and_is_never_compensated() {
    let bank = MockBank::start(true).await;
    bank.set_action("/pay/commit", MockAction::from_status(409));
    let mut server = Server::start(&bank.format_participant("bank", "")).await;
    let parked = server
        .run_transaction(merge_json(build_payment("two-phase"), json!({ "commit": "auto" })))
        .await;
    assert_eq!(parked["steps"][0]["parked_reason"], "REFUSED");
    wait_until("the log reports PARKED", async || {
        server.directory.read_log().contains(r#""code":"PARKED""#)
    })
    .await;
    let next = parked["steps"][0]["work"]["next_at"].as_str().unwrap();
    let retry_delay =
        next.parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now());
    assert!(retry_delay.as_secs() > 30, "the step is retried at {next}");
    server.restart().await;
    server.send_decision("t", "rollback").await.assert_error(409, "DECISION_CONFLICT");
    assert_eq!(server.get_transaction("t").await["state"], "committing");
    assert_eq!(bank.list_paths(), ["/pay/prepare", "/pay/commit"]);
}

#[tokio::test]
async fn failing_compensation_parks_and_finishes_after_recovery() {
    let bank = MockBank::start(true).await;
    bank.set_action("/pay/compensate", MockAction::from_status(500));
    let server = Server::start(&bank.format_participant("bank", "park_after = 3")).await;
    server.run_transaction(build_payment("two-phase")).await;
    let parked = server.send_decision("t", "rollback").await.expect_ok();
    assert_eq!((&parked["state"], &parked["parked"]), (&json!("rolling_back"), &json!(true)));
    bank.set_script(|_| MockAction::Normal);
    assert_eq!(server.wait_until_finished("t").await["parked"], false);
    assert_eq!(bank.list_effects("t", "pay"), ["prepare", "compensate"]);
}

#[tokio::test]
async fn retry_after_is_honoured_and_a_redirect_is_not_followed() {
    let bank = MockBank::start(true).await;
    let redirect_target = MockBank::start(true).await;
    let redirect = MockAction::RespondWithHeader(
        307,
        "location",
        format!("{}/pay/commit", redirect_target.url),
    );
    bank.set_script(move |request| {
        if request.repeat_count == 0 {
            redirect.clone()
        } else {
            MockAction::RespondWithHeader(429, "retry-after", "600".into())
        }
    });
    let server = Server::start(&bank.format_participant("bank", "")).await;
    server.begin_transaction(build_payment("deferred")).await;
    let waiting = server
        .wait_for_transaction("t", |transaction| {
            transaction["steps"][0]["work"]["attempts"] == 2
                && transaction["steps"][0]["work"]["next"] == "commit"
        })
        .await;
    let next: jiff::Timestamp =
        waiting["steps"][0]["work"]["next_at"].as_str().unwrap().parse().unwrap();
    assert!(next.duration_since(jiff::Timestamp::now()).as_secs() > 500);
    assert_eq!(redirect_target.list_paths(), [""; 0]);
}

#[tokio::test]
async fn rollback_interrupted_by_sigkill_completes() {
    let bank = MockBank::start(true).await;
    bank.set_script(|request| match request.path.as_str() {
        "/b/commit" => MockAction::from_status(409),
        "/a/compensate" => MockAction::Block,
        _ => MockAction::Normal,
    });
    let mut server = Server::start(&bank.format_participant("bank", "")).await;
    server
        .begin_transaction(
            json!({ "id": "t", "steps": [build_step("a", "bank", "saga"), build_step("b", "bank", "saga")] }),
        )
        .await;
    bank.wait_for_request("/a/compensate").await;
    server.kill();
    bank.set_script(|_| MockAction::Normal);
    server.restart().await;
    assert_eq!(server.wait_until_finished("t").await["state"], "rolled_back");
    assert_eq!(bank.list_effects("t", "b"), [""; 0]);
}

#[tokio::test]
async fn graceful_shutdown_stores_in_flight_outcomes_and_starts_no_calls() {
    let bank = MockBank::start(false).await;
    bank.set_action("/a/commit", MockAction::Delay(Duration::from_secs(1)));
    let mut server = Server::start(&bank.format_participant("bank", "")).await;
    server
        .begin_transaction(
            json!({ "id": "t", "steps": [build_step("a", "bank", "saga"), build_step("b", "bank", "saga")] }),
        )
        .await;
    bank.wait_for_request("/a/commit").await;
    server.send_signal(rustix::process::Signal::TERM);
    assert!(server.wait_for_exit().await.success());
    server.restart().await;
    assert_eq!(server.wait_until_finished("t").await["state"], "committed");
    assert_eq!(bank.list_paths(), ["/a/commit", "/b/commit"]);
}

#[tokio::test]
async fn open_breaker_admits_only_probes() {
    let bank = MockBank::start(true).await;
    bank.set_action("/pay/commit", MockAction::from_status(503));
    let server = Server::start(&bank.format_participant("bank", "park_after = 1000")).await;
    server
        .run_transaction(
            json!({ "id": "held", "steps": [build_step("hold", "bank", "two-phase")] }),
        )
        .await;
    let job = json!({ "steps": [build_step("pay", "bank", "deferred")] });
    futures_util::future::join_all((0..5).map(|_| server.begin_transaction(job.clone()))).await;
    wait_until("the breaker opens", async || {
        server.get("/health").await.json["participants"]["bank"] == "failing"
    })
    .await;
    let request_count_before = bank.request_count();
    let opened_at = std::time::Instant::now();
    futures_util::future::join_all((0..100).map(|_| server.begin_transaction(job.clone()))).await;
    let probes = bank.request_count() - request_count_before;
    // First attempts and repeats each have their probes, and five repeats may have been in flight.
    let max_probes = 5 + 2 * (1 + opened_at.elapsed().as_millis() / 250);
    assert!(probes as u128 <= max_probes, "{probes} calls got through");
    assert_eq!(server.send_decision("held", "commit").await.expect_ok()["state"], "committed");
    assert_eq!(server.get("/health").await.json["participants"]["bank"], "failing");
    bank.set_script(|_| MockAction::Normal);
    server.wait_until_none_open().await;
    assert_eq!(server.get("/health").await.json["status"], "ok");
}

#[tokio::test]
async fn calls_over_a_limit_wait_without_parking() {
    let bank = MockBank::start(true).await;
    bank.set_script(|_| MockAction::Block);
    let config = "limits = { concurrency = 2 }\npark_after = 1\ncall_timeout = '1h'";
    let rate_limited_config = "limits = { rate = 10 }\npark_after = 1\ncall_timeout = '600ms'";
    let other = MockBank::start(true).await;
    let server = Server::start(
        &(bank.format_participant("bank", config)
            + &other.format_participant("rated", rate_limited_config)),
    )
    .await;
    let jobs =
        |name| (0..6).map(move |_| json!({ "steps": [build_step("pay", name, "deferred")] }));
    futures_util::future::join_all(jobs("bank").map(|job| server.begin_transaction(job))).await;

    let started = std::time::Instant::now();
    let result =
        futures_util::future::join_all(jobs("rated").map(|job| server.run_transaction(job))).await;
    assert!(result.iter().all(|transaction| transaction["state"] == "committed"), "{result:?}");
    assert!(started.elapsed() >= Duration::from_millis(500));
    assert_eq!(bank.request_count(), 2);
    bank.release();
    server.wait_until_none_open().await;
}
