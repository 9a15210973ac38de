//! Tests of an operator's repair actions.

use super::*;

#[test]
fn binding_failure_aborts_or_parks_until_amended() {
    let start = |mode| {
        let second =
            json!({ "mode": mode, "operation": "idempotent", "when": "/steps/step-1/output/go" });
        let mut scenario =
            Scenario::from_request(build_request(json!([{ "mode": "saga" }, second])));
        scenario.answer_next_call(applied_reply());
        scenario
    };
    assert_eq!(start("saga").run_and_format_calls(), "Attempt compensate of 0");
    let mut scenario = start("deferred");
    assert_eq!(
        (&*scenario.run_and_format_calls(), scenario.get_park_reason()),
        ("", Some(ParkReason::Refused))
    );
    scenario.apply_repair(1, RepairAction::Retry).unwrap();
    assert_eq!(
        (&*scenario.run_and_format_calls(), scenario.get_park_reason()),
        ("", Some(ParkReason::Refused))
    );
    scenario.apply_repair(1, RepairAction::Amend(parse_json("7"))).unwrap();
    assert_eq!(scenario.run_transition().calls[0].input, parse_json("7"));
}

#[test]
fn unsafe_repairs_are_refused() {
    use RepairError::*;
    let mut scenario = Scenario::with_non_idempotent_step("saga");
    let amend = || RepairAction::Amend(parse_json("7"));
    assert_eq!(scenario.apply_repair(0, RepairAction::Retry), Err(NotParked));
    assert_eq!(scenario.apply_repair(0, RepairAction::Move(PinnedParticipant::default())), Ok(()));
    scenario.run_transition();
    assert_eq!(scenario.apply_repair(0, RepairAction::Retry), Err(InFlight));
    scenario.send_reply(0, unknown_reply());
    assert_eq!(
        scenario.apply_repair(0, RepairAction::MarkApplied(parse_json("1"))),
        Err(NotParked)
    );
    scenario.answer_next_call(cannot_tell_reply());
    assert_eq!(scenario.apply_repair(0, amend()), Err(MayHaveApplied));
    assert_eq!(
        scenario.apply_repair(0, RepairAction::MarkNotApplied),
        Err(Settling(Timestamp(50_000)))
    );
    let stale = Repair {
        operator: String::new(),
        reason: String::new(),
        actions: vec![(StepIndex::new(0), None, RepairAction::Retry)],
    };
    assert_eq!(
        stale.check(&scenario.transaction, scenario.now).unwrap_err().to_string(),
        "step step-1 changed after it was read (expected no phase in progress, found commit \
         attempt 1); read it again and retry"
    );
    scenario.now = Timestamp(50_000);
    scenario.apply_repair(0, RepairAction::MarkNotApplied).unwrap();
    assert_eq!(
        (scenario.get_park_reason(), &*scenario.run_and_format_calls()),
        (None, "Attempt commit of 0")
    );

    scenario.send_event(Event::Rollback).unwrap();
    scenario.send_reply(0, applied_reply()).answer_next_call(refused_reply());
    assert_eq!(scenario.apply_repair(0, amend()), Err(MayHaveApplied));
    assert_eq!(scenario.apply_repair(0, RepairAction::MarkNotApplied), Err(NotInDoubt));
    scenario.apply_repair(0, RepairAction::Retry).unwrap();
    scenario.answer_next_call(refused_reply());
    scenario.apply_repair(0, RepairAction::MarkApplied(parse_json("1"))).unwrap();
    assert_eq!(
        (&*scenario.run_and_format_calls(), scenario.transaction.state()),
        ("", State::RolledBack)
    );
    assert_eq!(
        scenario.apply_repair(0, RepairAction::Move(PinnedParticipant::default())),
        Err(StaleAttempt { step: "step-1".into(), expected: None, actual: None })
    );
}

#[test]
fn refused_step_stays_parked_after_confirmed_not_applied() {
    for by_operator in [false, true] {
        let mut scenario = Scenario::with_idempotent_step("deferred");
        scenario.answer_next_call(unknown_reply());
        scenario.answer_next_call(refused_reply());
        scenario.apply_repair(0, RepairAction::Move(PinnedParticipant::default())).unwrap();
        match by_operator {
            true => {
                scenario.advance_clock(HOUR).apply_repair(0, RepairAction::MarkNotApplied).unwrap()
            }
            false => _ = scenario.advance_clock(HOUR).answer_next_call(not_applied_reply()),
        }
        assert_eq!(scenario.get_park_reason(), Some(ParkReason::Refused));
    }
}

#[test]
fn move_does_not_make_in_doubt_request_idempotent() {
    // An adapter may list a phase twice.
    let idempotent = [Phase::Commit; 2].into_iter().collect();
    for (mut scenario, reply, expected_idempotent) in [
        (Scenario::with_non_idempotent_step("deferred"), unknown_reply(), false),
        (Scenario::with_non_idempotent_step("deferred"), retry_reply(), true),
        (Scenario::with_idempotent_step("deferred"), unknown_reply(), true),
    ] {
        scenario.answer_next_call(reply);
        scenario
            .apply_repair(
                0,
                RepairAction::Move(PinnedParticipant {
                    idempotent,
                    ..PinnedParticipant::default()
                }),
            )
            .unwrap();
        assert_eq!(
            scenario.transaction.plan.participants[0].idempotent.contains(Phase::Commit),
            expected_idempotent
        );
    }
}

#[test]
fn unconfirmed_compensation_cannot_move_to_non_idempotent_version() {
    let error =
        RepairError::UnconfirmedCompensation { step: "step-1".into(), phase: Phase::Prepare };
    for (first, expected) in [(unknown_reply(), Err(error)), (applied_reply(), Ok(()))] {
        let mut scenario = Scenario::with_idempotent_step("two-phase");
        scenario.answer_next_call(first);
        scenario.send_event(Event::Rollback).unwrap();
        scenario.answer_next_call(retry_reply());
        assert_eq!(
            scenario.apply_repair(0, RepairAction::Move(scenario.transaction.plan.participants[0])),
            Ok(())
        );
        assert_eq!(
            scenario.apply_repair(0, RepairAction::Move(PinnedParticipant::default())),
            expected
        );
    }
}

#[test]
fn retry_ends_backoff_unless_step_is_to_be_cancelled() {
    let mut scenario = Scenario::with_non_idempotent_step("deferred");
    scenario.answer_next_call(retry_reply());
    scenario.apply_repair(0, RepairAction::Retry).unwrap();
    assert_eq!(
        (scenario.get_park_reason(), &*scenario.run_and_format_calls()),
        (None, "Attempt commit of 0")
    );

    let mut scenario = Scenario::with_non_idempotent_step("saga");
    scenario.run_transition();
    scenario.send_event(Event::Rollback).unwrap();
    assert_eq!(scenario.send_reply(0, retry_reply()).get_remaining_backoff(), Duration::ZERO);
    assert_eq!(
        scenario.apply_repair(0, RepairAction::Retry),
        Err(RepairError::StaleAttempt {
            step: "step-1".into(),
            expected: Some((Phase::Commit, 1)),
            actual: None
        })
    );
}
