//! Tests of the order of calls, the decision and the published events.

use super::*;

#[test]
fn modes_run_in_stage_order_and_each_change_emits_an_event() {
    let mut scenario = Scenario::from_request(build_request(json!([
        { "mode": "deferred" }, { "mode": "pivot" }, { "mode": "two-phase" },
        { "mode": "saga", "unless": "/steps/step-3/output" },
    ])));
    assert_eq!(scenario.run_and_format_calls(), "Attempt prepare of 2");
    assert!(!scenario.transaction.is_quiescent());
    assert_eq!(scenario.send_reply(2, applied_reply()).run_and_format_calls(), "");
    assert!(scenario.transaction.awaits_caller() && scenario.transaction.is_quiescent());
    scenario.send_event(Event::Commit).unwrap();
    assert_eq!(scenario.run_and_format_calls(), "Attempt commit of 1");
    assert!(!scenario.transaction.is_quiescent());
    assert_eq!(scenario.send_event(Event::Rollback), Err(Conflict::PivotInDoubt));
    let second = scenario.send_reply(1, applied_reply()).run_transition().calls.remove(0);
    assert_eq!(
        (second.step, second.is_second_phase, second.output),
        (StepIndex::new(2), true, Some(parse_json("true")))
    );
    assert_eq!(scenario.send_event(Event::Rollback), Err(Conflict::Decided(State::Committing)));
    assert_eq!(scenario.send_event(Event::Commit), Ok(()));
    assert_eq!(
        scenario.send_reply(2, applied_reply()).run_and_format_calls(),
        "Attempt commit of 0"
    );
    assert_eq!(scenario.send_reply(0, applied_reply()).run_transition().wake_at, None);
    assert_eq!(scenario.transaction.progress.steps[2].commit_output, Some(parse_json("true")));
    assert_eq!(
        scenario.format_events(),
        "1:started 2:step_prepared 3:step_skipped 4:prepared 5:step_committed 6:committing \
         7:step_committed 8:step_committed 9:committed"
    );
}

#[test]
fn abort_compensates_in_reverse_order_and_sets_compensation_required() {
    let saga = json!({ "mode": "saga" });
    let mut scenario = Scenario::from_request(build_request(json!([saga, saga, saga])));
    [applied_reply(), applied_reply(), refused_reply()]
        .into_iter()
        .for_each(|reply| _ = scenario.answer_next_call(reply));
    assert_eq!(scenario.run_and_format_calls(), "Attempt compensate of 1");
    assert_eq!(
        scenario.send_reply(1, applied_reply()).run_and_format_calls(),
        "Attempt compensate of 0"
    );
    assert_eq!(scenario.send_reply(0, applied_reply()).run_and_format_calls(), "");
    assert_eq!(
        scenario.transaction.steps().map(|(_, step)| step.is_refused()).collect::<Vec<_>>(),
        [false, false, true]
    );
    assert_eq!(
        scenario.format_events(),
        "1:started 2:step_committed 3:step_committed 4:rolling_back! 5:step_refused! \
         6:step_compensated! 7:step_compensated! 8:rolled_back!"
    );
}

#[test]
fn compensation_required_is_set_only_after_possible_effect() {
    let run_rollback = |replies: &[Option<Reply>]| {
        let mut scenario = Scenario::with_idempotent_step("saga");
        for reply in replies {
            scenario.run_transition();
            reply.clone().map(|reply| scenario.send_reply(0, reply));
        }
        scenario.send_event(Event::Rollback).unwrap();
        scenario.run_transition();
        scenario
    };
    assert_eq!(
        run_rollback(&[Some(retry_reply())]).format_events(),
        "1:started 2:rolling_back 3:rolled_back"
    );
    assert_eq!(run_rollback(&[None]).format_events(), "1:started 2:rolling_back!");
    let mut unconfirmed = run_rollback(&[Some(unknown_reply())]);
    unconfirmed.send_reply(0, applied_reply()).run_transition();
    assert_eq!(
        unconfirmed.format_events(),
        "1:started 2:rolling_back! 3:step_compensated! 4:rolled_back!"
    );
}

#[test]
fn deadline_aborts_only_undecided_transaction() {
    let start = |mode| {
        let mut scenario = Scenario::from_request(Request {
            timeout_seconds: Some(5),
            ..build_request(json!([{ "mode": mode }]))
        });
        (scenario.run_transition().wake_at, scenario)
    };
    let (wake_at, mut scenario) = start("two-phase");
    assert_eq!(wake_at, Some(Timestamp(5000)));
    scenario.send_reply(0, applied_reply()).advance_clock(5 * SECOND);
    assert_eq!(scenario.send_event(Event::Commit), Err(Conflict::Decided(State::RollingBack)));
    scenario.answer_next_call(applied_reply());
    assert_eq!(
        (scenario.run_transition().wake_at, scenario.transaction.state()),
        (None, State::Timeout)
    );

    assert_eq!(start("deferred").0, None);
    let (_, mut pivot) = start("pivot");
    assert_eq!(
        (pivot.advance_clock(5 * SECOND).run_transition().wake_at, pivot.transaction.state()),
        (None, State::Prepared)
    );
}

#[test]
fn blocked_call_is_not_journaled_and_stays_due() {
    let mut scenario = Scenario::with_non_idempotent_step("deferred");
    for (reply, is_repeat) in [(unknown_reply(), false), (not_applied_reply(), true)] {
        scenario.is_blocked = true;
        scenario.advance_clock(HOUR).run_transition();
        let effects = scenario.run_transition();
        let expected = DueCall {
            step: StepIndex::new(0),
            is_second_phase: false,
            is_repeat,
            is_parked: false,
        };
        assert_eq!(effects.blocked_calls, [expected]);
        assert!(effects.calls.is_empty() && effects.entries.is_empty());
        scenario.is_blocked = false;
        scenario.answer_next_call(reply);
    }
    assert!(scenario.run_transition().blocked_calls.is_empty());
}

#[test]
fn deadlock_refusal_aborts_immediately() {
    let mut scenario = Scenario::with_non_idempotent_step("saga");
    scenario
        .answer_next_call(Reply::Outcome(Outcome::Refused(Reason::new(ErrorCode::LockHeld, ""))));
    scenario.run_transition();
    assert_eq!(scenario.transaction.state(), State::RolledBack);
}

#[test]
fn aborting_transition_starts_no_action() {
    let steps = json!([{}, { "after": ["step-1"] }, { "when": "/steps/step-1/output/nothing" }]);
    let mut scenario = Scenario::from_request(build_request(steps));
    scenario.answer_next_call(applied_reply());
    assert_eq!(scenario.run_and_format_calls(), "Attempt compensate of 0");
}

#[test]
#[should_panic = "goes against the decision"]
fn replay_of_commit_before_decision_panics() {
    let attempt = StepEvent::Attempted { phase: Phase::Commit, send_by: Timestamp(0) };
    Scenario::with_idempotent_step("two-phase").transaction.apply(&JournalEntry {
        at: Timestamp(0),
        event: JournalEvent::Step(StepIndex::new(0), attempt),
    });
}
