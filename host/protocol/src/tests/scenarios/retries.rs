//! Tests of backoff, and of when a step parks.

use super::*;

/// Asserts that `actual` is within 20% of `millis` milliseconds.
#[track_caller]
fn assert_within_jitter(actual: Duration, millis: u64) {
    let expected_range = millis * 4 / 5..=millis * 6 / 5;
    assert!(
        expected_range.contains(&(actual.as_millis() as u64)),
        "{actual:?} is not within 20% of {millis} ms"
    );
}

#[test]
fn resolve_backs_off_until_settling_time() {
    let mut scenario = Scenario::with_non_idempotent_step("deferred");
    scenario.answer_next_call(unknown_reply());
    for millis in [100, 200, 400] {
        assert_within_jitter(scenario.answer_next_call(not_applied_reply()), millis);
    }
    for millis in [100, 200] {
        assert_within_jitter(
            scenario.answer_next_call(Reply::not_sent(CallKind::Resolve, build_reason())),
            millis,
        );
    }
    while scenario.answer_next_call(not_applied_reply()) > Duration::ZERO {}
    assert_eq!(
        (scenario.now, &*scenario.run_and_format_calls()),
        (Timestamp(50_000), "Attempt commit of 0")
    );
}

#[test]
fn backoff_doubles_per_failure_and_tenth_failure_parks() {
    let mut scenario = Scenario::with_idempotent_step("deferred");
    for failure in 0..10 {
        assert_eq!(scenario.get_park_reason(), None);
        assert_within_jitter(
            scenario.answer_next_call(if failure % 2 == 0 {
                retry_reply()
            } else {
                unknown_reply()
            }),
            100 << failure,
        );
    }
    assert_eq!(scenario.get_park_reason(), Some(ParkReason::RetriesExhausted));
    assert!(scenario.transaction.is_parked() && scenario.transaction.is_quiescent());
    assert_eq!(
        scenario.run_transition().wake_at,
        Some(scenario.now + scenario.get_remaining_backoff())
    );
    assert_within_jitter(scenario.answer_next_call(retry_reply()), 60_000);
    scenario.is_blocked = true;
    assert!(scenario.advance_clock(HOUR).run_transition().blocked_calls[0].is_parked);
    scenario.is_blocked = false;
    assert_eq!(scenario.run_transition().calls.len(), 1);
    scenario.send_reply(0, applied_reply()).run_transition();
    assert_eq!(
        scenario.format_events(),
        "1:started 2:prepared 3:committing 4:step_parked 5:step_committed 6:committed"
    );
}

#[test]
fn jitter_varies_delay_by_20_percent() {
    let delays = (0..1000).map(|seed| backoff::add_jitter(SECOND, seed).as_millis());
    let min_delay = delays.clone().min().unwrap();
    let max_delay = delays.max().unwrap();
    assert!(
        (799..805).contains(&min_delay) && (1195..=1200).contains(&max_delay),
        "{min_delay} to {max_delay}"
    );
    assert_eq!(backoff::exponential_delay(SECOND, u32::MAX), 60 * SECOND);
}

#[test]
fn requested_delay_is_capped_at_one_hour() {
    let mut scenario = Scenario::with_idempotent_step("deferred");
    for (requested_delay, expected_delay) in [(5 * SECOND, 5 * SECOND), (2 * HOUR, HOUR)] {
        assert_eq!(
            scenario.answer_next_call(Reply::retry_after(
                CallKind::Attempt,
                build_reason(),
                Some(requested_delay)
            )),
            expected_delay
        );
    }
}

#[test]
fn busy_reply_and_restart_do_not_count_as_failures() {
    let mut scenario = Scenario::with_idempotent_step("deferred");
    for attempt in 1..40 {
        let busy = Reply::not_sent(CallKind::Attempt, Reason::new(ErrorCode::Busy, ""));
        assert_eq!(scenario.answer_next_call(busy), attempt.min(30) * SECOND);
    }
    for _ in 0..20 {
        assert_eq!(
            scenario.advance_clock(scenario.get_remaining_backoff()).run_and_format_calls(),
            "Attempt commit of 0"
        );
        assert_eq!(scenario.transaction.list_calls_in_flight().count(), 1);
        scenario.send_event(Event::Recovered).unwrap();
        assert_eq!(
            (scenario.get_remaining_backoff(), scenario.transaction.list_calls_in_flight().count()),
            (Duration::ZERO, 0)
        );
    }
    assert_eq!(scenario.get_park_reason(), None);
}

#[test]
fn step_parks_for_each_reason_and_unparks_only_on_definite_answer() {
    let mut scenario = Scenario::with_non_idempotent_step("deferred");
    let build_resolve_failure = |cause| Reply::not_sent(CallKind::Resolve, Reason::new(cause, ""));
    scenario.answer_next_call(unknown_reply());
    for (reply, parked) in [
        (
            build_resolve_failure(ErrorCode::ParticipantRemoved),
            Some(ParkReason::ParticipantRemoved),
        ),
        (cannot_tell_reply(), Some(ParkReason::CannotTell)),
        (build_resolve_failure(ErrorCode::Adapter), Some(ParkReason::CannotTell)),
        (not_applied_reply(), None),
    ] {
        scenario.answer_next_call(reply);
        assert_eq!(scenario.get_park_reason(), parked);
    }
    for _ in 0..9 {
        assert_eq!(scenario.get_park_reason(), None);
        scenario.answer_next_call(build_resolve_failure(ErrorCode::Adapter));
    }
    assert_eq!(scenario.get_park_reason(), Some(ParkReason::RetriesExhausted));
}

#[test]
fn refused_phase_is_retried_only_if_idempotent() {
    let mut scenario = Scenario::with_non_idempotent_step("deferred");
    scenario.answer_next_call(refused_reply());
    assert!(scenario.transaction.progress.steps[0].is_refused());
    assert_eq!(
        (scenario.get_park_reason(), &*scenario.advance_clock(HOUR).run_and_format_calls()),
        (Some(ParkReason::Refused), "")
    );

    let mut scenario = Scenario::with_idempotent_step("deferred");
    let mut attempt_count = 0;
    assert_within_jitter(scenario.answer_next_call(refused_reply()), 60_000);
    while scenario.now < Timestamp(0) + 7 * 24 * HOUR && attempt_count < 300 {
        scenario.answer_next_call(refused_reply());
        attempt_count += 1;
    }
    assert!((168..300).contains(&attempt_count), "{attempt_count} attempts in a week");
}

#[test]
fn unknown_outcome_honors_requested_delay() {
    let mut scenario = Scenario::with_idempotent_step("saga");
    scenario.answer_next_call(Reply::Outcome(Outcome::Unknown(
        build_reason().with_delay(Some(20 * SECOND)),
    )));
    assert_eq!(scenario.run_transition().wake_at, Some(Timestamp(0) + 20 * SECOND));
}
