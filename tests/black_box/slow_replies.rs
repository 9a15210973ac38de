//! Tests a non-idempotent participant that replies long after `call_timeout`.

use std::time::Duration;

use crate::harness::*;

/// With these, `reply_timeout` defaults to 10 s.
const TIMEOUTS: &str = "call_timeout = '1s'\nsettle = '1s'";
/// Longer than twice `call_timeout` plus `settle`.
const REPLY_DELAY: Duration = Duration::from_secs(6);

/// Starts a server and a bank that delays its first `/pay/commit` request by `REPLY_DELAY`.
async fn start_with_slow_bank() -> (MockBank, Server) {
    let bank = MockBank::start(false).await;
    bank.set_script(|request| match (request.path.as_str(), request.repeat_count) {
        ("/pay/commit", 0) => MockAction::Delay(REPLY_DELAY),
        _ => MockAction::Normal,
    });
    let server = Server::start(&bank.format_participant("bank", TIMEOUTS)).await;
    (bank, server)
}

fn build_payment(timeout_seconds: u32) -> Value {
    json!({ "id": "t", "timeout_seconds": timeout_seconds, "steps": [build_step("pay", "bank", "saga")] })
}

/// Waits until the delayed request must have been applied, then returns the payment's effects.
async fn get_final_effects(bank: &MockBank) -> Vec<String> {
    tokio::time::sleep(REPLY_DELAY).await;
    bank.list_effects("t", "pay")
}

#[tokio::test]
async fn slow_reply_is_awaited_and_request_is_not_repeated() {
    let (bank, server) = start_with_slow_bank().await;
    let transaction = server.run_transaction(build_payment(60)).await;
    assert_eq!(get_final_effects(&bank).await, ["commit"]);
    assert_eq!(transaction["state"], "committed");
    assert_eq!(bank.list_paths(), ["/pay/commit"]);
}

#[tokio::test]
async fn payment_applied_after_deadline_is_compensated() {
    let (bank, server) = start_with_slow_bank().await;
    let transaction = server.run_transaction(build_payment(2)).await;
    assert_eq!(get_final_effects(&bank).await, ["commit", "compensate"]);
    assert_eq!(transaction["state"], "timeout");
}

#[tokio::test]
async fn not_applied_result_after_crash_is_ignored_until_reply_timeout() {
    let (bank, mut server) = start_with_slow_bank().await;
    server.begin_transaction(build_payment(60)).await;
    bank.wait_for_request("/pay/commit").await;
    server.restart().await;
    let transaction = server.wait_until_finished("t").await;
    assert_eq!(get_final_effects(&bank).await, ["commit"]);
    assert_eq!(transaction["state"], "committed");
}

#[tokio::test]
async fn missing_reply_is_abandoned_at_reply_timeout() {
    let bank = MockBank::start(false).await;
    bank.set_script(|request| {
        if request.is_status || request.repeat_count > 0 {
            MockAction::Normal
        } else {
            MockAction::Block
        }
    });
    let timeouts = "call_timeout = '1s'\nreply_timeout = '2s'\nsettle = '1s'";
    let server = Server::start(&bank.format_participant("bank", timeouts)).await;
    assert_eq!(server.run_transaction(build_payment(60)).await["state"], "committed");
    assert_contains(server.get_transaction("t").await, "`reply_timeout` of 2s");
    assert_eq!(bank.list_effects("t", "pay"), ["commit"]);
}
