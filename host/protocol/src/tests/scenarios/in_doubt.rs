//! Tests of attempts whose outcome is unknown, rejected or permanently failed.

use super::*;

#[test]
fn not_applied_is_conclusive_only_if_resolve_started_after_settling() {
    let mut scenario = Scenario::with_non_idempotent_step("deferred");
    let first = scenario.run_transition().calls.remove(0);
    assert_eq!(
        (first.send_by, first.attempt, first.is_second_phase),
        (Timestamp(10_000), 1, false)
    );
    scenario.send_reply(0, unknown_reply()).advance_clock(50 * SECOND - Duration::from_millis(1));
    assert_eq!(scenario.run_and_format_calls(), "Resolve commit of 0");
    assert_eq!(
        scenario.advance_clock(HOUR).send_reply(0, not_applied_reply()).run_and_format_calls(),
        "Resolve commit of 0"
    );
    assert_eq!(scenario.send_reply(0, not_applied_reply()).run_transition().calls[0].attempt, 2);
    assert_eq!(scenario.transaction.progress.retry_count, 1);
}

#[test]
fn settle_timer_restarts_after_clock_jump() {
    let mut scenario = Scenario::with_non_idempotent_step("deferred");
    let restart_timers = |scenario: &mut Scenario| {
        let mut transition = scenario.transaction.begin_transition(scenario.now);
        transition.restart_settle_timers();
        transition
            .finish_without_calls()
            .entries
            .iter()
            .filter(|entry| entry.event == JournalEvent::SettleRestarted)
            .count()
    };
    assert_eq!(restart_timers(&mut scenario), 0);
    scenario.answer_next_call(unknown_reply());
    assert_eq!(restart_timers(scenario.advance_clock(HOUR)), 1);
    assert_eq!(
        scenario.transaction.progress.steps[0].current_phase_mut().in_doubt_until,
        Some(scenario.now + 30 * SECOND)
    );

    scenario.advance_clock(HOUR).answer_next_call(not_applied_reply());
    scenario.run_transition();
    scenario.advance_clock(HOUR).send_reply(0, unknown_reply());
    assert_eq!(
        scenario.transaction.progress.steps[0].current_phase_mut().in_doubt_until,
        Some(scenario.now + 30 * SECOND)
    );
}

#[test]
fn refused_pivot_stays_in_doubt_from_earlier_attempt() {
    let mut scenario = Scenario::with_idempotent_step("pivot");
    scenario.answer_next_call(unknown_reply());
    assert_eq!(scenario.answer_next_call(refused_reply()), Duration::ZERO);
    assert_eq!(
        (scenario.get_park_reason(), &*scenario.run_and_format_calls()),
        (None, "Resolve commit of 0")
    );
    scenario
        .send_reply(0, Reply::Resolution(Resolution::Applied(parse_json("1"))))
        .run_transition();
    assert_eq!(scenario.transaction.state(), State::Committed);
}

#[test]
fn rejection_aborts_immediately_and_settles_like_unknown_outcome() {
    let mut scenario = Scenario::with_idempotent_step("saga");
    scenario.answer_next_call(Reply::rejected(build_reason()));
    assert_eq!(scenario.run_and_format_calls(), "Attempt compensate of 0");

    let mut scenario = Scenario::with_non_idempotent_step("saga");
    scenario.answer_next_call(Reply::rejected(build_reason()));
    scenario.answer_next_call(not_applied_reply());
    assert_eq!(scenario.transaction.state(), State::RollingBack);
    scenario.advance_clock(30 * SECOND).answer_next_call(not_applied_reply());
    scenario.run_transition();
    assert_eq!(scenario.transaction.state(), State::RolledBack);

    let mut scenario = Scenario::with_non_idempotent_step("saga");
    scenario.answer_next_call(Reply::rejected(build_reason()));
    scenario.answer_next_call(Reply::Resolution(Resolution::Applied(Json::default())));
    assert_eq!(scenario.run_and_format_calls(), "Attempt compensate of 0");
}

#[test]
fn permanent_failure_is_compensated_without_resolve_after_settling() {
    let mut scenario = Scenario::with_non_idempotent_step("saga");
    scenario.answer_next_call(Reply::failed(build_reason()));
    assert_eq!(scenario.run_and_format_calls(), "Attempt compensate of 0");

    let mut scenario = Scenario::with_non_idempotent_step("saga");
    std::sync::Arc::make_mut(&mut scenario.transaction.plan).participants[0].idempotent =
        [Phase::Commit].into_iter().collect();
    scenario.answer_next_call(unknown_reply());
    scenario.answer_next_call(Reply::failed(build_reason()));
    assert_eq!(
        (scenario.run_and_format_calls().as_str(), scenario.transaction.state()),
        ("", State::RollingBack)
    );
    assert_eq!(
        scenario.advance_clock(50 * SECOND).run_and_format_calls(),
        "Attempt compensate of 0"
    );
}

#[test]
fn permanently_failed_pivot_parks_undecided_until_marked() {
    let mut scenario = Scenario::with_non_idempotent_step("pivot");
    scenario.answer_next_call(Reply::failed(build_reason()));
    assert_eq!(
        (scenario.advance_clock(HOUR).run_and_format_calls().as_str(), scenario.get_park_reason()),
        ("", Some(ParkReason::Refused))
    );
    assert_eq!(scenario.send_event(Event::Rollback), Err(Conflict::PivotInDoubt));
    assert_eq!(scenario.apply_repair(0, RepairAction::Retry), Err(RepairError::PartialEffect));
    scenario.apply_repair(0, RepairAction::MarkNotApplied).unwrap();
    scenario.run_transition();
    assert_eq!(scenario.transaction.state(), State::RolledBack);
}

#[test]
fn settle_after_crash_counts_from_reply_timeout() {
    for (event, expected_seconds) in [
        (Event::Recovered, 10 + 300 + 30),
        (
            Event::Replied { step: StepIndex::new(0), reply: unknown_reply(), log: None },
            10 + 10 + 30,
        ),
    ] {
        let mut scenario = Scenario::with_non_idempotent_step("saga");
        std::sync::Arc::make_mut(&mut scenario.transaction.plan).participants[0]
            .policy
            .reply_timeout = Some(300 * SECOND);
        scenario.run_transition();
        scenario.send_event(event).unwrap();
        let in_doubt_until =
            scenario.transaction.progress.steps[0].current_phase.as_ref().unwrap().in_doubt_until;
        assert_eq!(in_doubt_until, Some(Timestamp(0) + expected_seconds * SECOND));
    }
}
