//! Tests of transactions that wait for their locks.

use super::*;

/// A scenario with one step in `mode`, one lock that is not yet acquired, and a 5 s timeout.
fn build_lock_scenario(mode: &str) -> Scenario {
    let locks = vec!["key".into()];
    let timeout_seconds = Some(5);
    Scenario::from_request(Request {
        locks,
        timeout_seconds,
        ..build_request(json!([{ "mode": mode }]))
    })
}

/// The event that reports that the transaction `holder` holds the lock.
fn build_blocked_event(holder: &str) -> Event {
    Event::Blocked(Reason::new(ErrorCode::LockHeld, holder))
}

#[test]
fn decided_transaction_waits_for_lock_and_parks_when_overdue() {
    let mut scenario = build_lock_scenario("deferred");
    let get_holder = |scenario: &Scenario| {
        scenario.transaction.progress.lock_wait_reason.clone().map(|reason| reason.message)
    };
    ["a", "b"]
        .into_iter()
        .for_each(|holder_id| scenario.send_event(build_blocked_event(holder_id)).unwrap());
    assert_eq!(
        (scenario.run_transition().wake_at, get_holder(&scenario)),
        (Some(Timestamp(5000)), Some("a".into()))
    );
    scenario.advance_clock(5 * SECOND);
    ["b", "b"]
        .into_iter()
        .for_each(|holder_id| scenario.send_event(build_blocked_event(holder_id)).unwrap());
    assert_eq!(
        (scenario.get_park_reason(), get_holder(&scenario)),
        (Some(ParkReason::LockHeld), Some("b".into()))
    );
    assert_eq!(scenario.format_events(), "1:started 2:prepared 3:committing 4:step_parked");
    assert_eq!(
        (scenario.apply_repair(0, RepairAction::Retry), &*scenario.run_and_format_calls()),
        (Err(RepairError::WaitsForLock), "")
    );

    scenario.send_event(Event::Locked).unwrap();
    assert_eq!(
        (scenario.get_park_reason(), &*scenario.run_and_format_calls()),
        (None, "Attempt commit of 0")
    );
    let before = scenario.transaction.progress.clone();
    [Event::Locked, build_blocked_event("c")]
        .into_iter()
        .for_each(|late| scenario.send_event(late).unwrap());
    assert_eq!(scenario.transaction.progress, before);
}

#[test]
fn undecided_transaction_times_out_waiting_for_lock() {
    let mut scenario = build_lock_scenario("saga");
    scenario.advance_clock(5 * SECOND).send_event(Event::Locked).unwrap();
    assert_eq!(
        (&*scenario.run_and_format_calls(), scenario.transaction.progress.locked),
        ("", false)
    );
    assert_eq!(scenario.transaction.state(), State::Timeout);
}
