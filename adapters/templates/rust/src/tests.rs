use std::time::Duration;

use assent_adapter::testing::{self, Harness, Reply};
use assent_adapter::{Call, Mode, Outcome, Phase, Resolution, json};

use crate::Service;

fn create_service() -> Harness<Service> {
    Harness::new(json!({"url": "http://service.test"}))
}

fn create_call() -> Call {
    testing::call(Mode::Saga, Phase::Commit, "debit", r#"{"amount":10.50}"#)
}

#[test]
fn a_201_is_applied() {
    let service = create_service();
    service.reply(201, r#"{"id":7}"#);
    assert_eq!(service.perform(&create_call()), Outcome::applied(json!({"id": 7})));
    let request = &service.requests()[0];
    assert_eq!(request.url, "http://service.test/debit/commit");
    assert_eq!(request.text(), r#"{"amount":10.50}"#);
}

#[test]
fn a_200_that_reports_a_failure_is_unknown() {
    let outcome = create_service().reply(200, r#"{"success":false}"#).perform(&create_call());
    assert!(matches!(outcome, Outcome::Unknown(_)));
}

#[test]
fn a_400_is_rejected_and_a_503_passes_on_its_delay() {
    let (service, call) = (create_service(), create_call());
    assert!(service.reply(400, "").perform(&call).is_rejected());
    service.reply_with(Reply::new(503, "").header("Retry-After", "20"));
    assert!(!service.perform(&call).is_rejected());
    assert_eq!(service.get_refinements().retry_delay, Some(Duration::from_secs(20)));
}

#[test]
fn a_lost_reply_is_unknown_and_an_unsent_request_is_a_retry() {
    let (service, call) = (create_service(), create_call());
    assert!(matches!(service.lose_reply().perform(&call), Outcome::Unknown(_)));
    assert!(matches!(service.refuse_connection().perform(&call), Outcome::Retry(_)));
}

#[test]
fn resolve_trusts_only_an_explicit_answer() {
    let resolve = |status, body| create_service().reply(status, body).resolve(&create_call());
    assert_eq!(resolve(200, r#"{"applied":true,"output":7}"#), Resolution::applied(json!(7)));
    assert_eq!(resolve(200, r#"{"applied":false}"#), Resolution::NotApplied);
    assert!(matches!(resolve(404, ""), Resolution::CannotTell(_)));
}
