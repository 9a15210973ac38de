//! Tests of the decision that a transaction in recovery infers from its participants' answers.

use std::time::Duration;

use super::*;

const EPOCH: Timestamp = Timestamp(1_000);
/// Past the default deadline, and past the time at which every lost request has settled.
const SETTLED: Timestamp = Timestamp(1_000_000);

/// Surveys `transaction` at `now`, and returns the calls that follow. `answers` has one word for
/// each step, with one character for each phase: `y` applied, `n` not applied, `?` cannot tell,
/// `!` unreachable.
fn run_survey(transaction: &mut Transaction, answers: &str, now: Timestamp) -> Vec<Call> {
    transaction.begin_transition_in_epoch(now, Some(EPOCH), Timestamp(0)).finish_without_calls();
    let mut survey = Survey::start(transaction, now).unwrap();
    while let Some(Call { step, phase, .. }) = survey.get_next_call(now) {
        let mut phases = transaction.plan.steps()[step].mode.get_phases().iter();
        let phase_index = phases.position(|candidate| *candidate == phase).unwrap();
        let answer = answers.split(' ').nth(step.get()).unwrap().as_bytes()[phase_index];
        survey.record_reply(Reply::Resolution(match answer {
            b'y' => Resolution::Applied(parse_json("true")),
            b'n' => Resolution::NotApplied,
            b'?' => Resolution::CannotTell(build_reason()),
            _ => Resolution::Retry(build_reason(), None),
        }));
    }
    let mut transition = transaction.begin_transition(now);
    transition.handle_event(Event::Surveyed(survey.finish())).unwrap();
    transition.finish().calls
}

/// A request with one step for each of the space-separated `modes`.
fn build_request_with_modes(modes: &str) -> Request {
    build_request(modes.split(' ').map(|mode| json!({ "mode": mode })).collect())
}

/// A transaction for `request` that is created while the store is recovering.
fn build_recreated_transaction(request: Request) -> Transaction {
    let mut recreated = build_transaction(request);
    let plan = std::sync::Arc::make_mut(&mut recreated.plan);
    (plan.created_at, plan.epoch, plan.lost_since) = (SETTLED, Some(EPOCH), Some(Timestamp(7)));
    recreated
}

/// Summarizes the reconciliation of `transaction` in one word.
fn describe_result(transaction: &Transaction) -> &'static str {
    match transaction.progress.decision {
        Some(Decision::Commit) => "commit",
        Some(Decision::Abort(_)) => "abort",
        None if transaction.is_parked() => "park",
        None if transaction.is_unreconciled() => "wait",
        None => "continue",
    }
}

#[test]
fn applied_finding_counts_immediately_and_not_applied_only_after_settling() {
    for (modes, answers, expected_at_once, expected_when_settled) in [
        ("saga saga", "yn yn", "wait", "commit"),
        ("saga saga", "yn nn", "wait", "abort"),
        ("saga saga", "yy nn", "abort", "abort"),
        ("saga saga", "y? yn", "wait", "park"),
        ("saga saga", "yn ?n", "wait", "park"),
        ("saga saga", "yn !!", "wait", "wait"),
        ("saga saga", "nn yn", "wait", "park"),
        ("saga saga", "nn ??", "wait", "abort"),
        ("two-phase two-phase", "yyn ???", "commit", "commit"),
        ("two-phase two-phase", "nyn ynn", "commit", "commit"),
        ("two-phase two-phase", "ynn ynn", "wait", "park"),
        ("two-phase two-phase", "yyn yny", "wait", "park"),
        ("two-phase saga", "n?n yn", "wait", "park"),
        ("two-phase saga", "n!n yn", "wait", "wait"),
        ("saga pivot", "yn y", "commit", "commit"),
        ("saga pivot", "yn n", "wait", "abort"),
        ("saga pivot", "yn ?", "wait", "park"),
        ("saga deferred", "?? y", "commit", "commit"),
    ] {
        for (now, expected) in [(EPOCH, expected_at_once), (SETTLED, expected_when_settled)] {
            let mut restored = build_transaction(build_request_with_modes(modes));
            run_survey(&mut restored, answers, now);
            assert_eq!(describe_result(&restored), expected, "{modes}: {answers} at {now}");
        }
    }
}

#[test]
fn recreated_transaction_continues_unless_previously_decided() {
    for (answers, expected) in [
        ("nn nn", "continue"),
        // An adapter that looks for the action's record finds nothing left to undo.
        ("ny ny", "continue"),
        ("yn nn", "continue"),
        ("yy nn", "abort"),
        ("y? nn", "abort"),
        ("yn yn", "commit"),
        ("!! !!", "wait"),
    ] {
        let mut recreated = build_recreated_transaction(build_request_with_modes("saga saga"));
        let calls = run_survey(&mut recreated, answers, SETTLED);
        assert_eq!(describe_result(&recreated), expected, "{answers}");
        for call in calls {
            assert_eq!((call.kind, call.first_attempt_at), (CallKind::Resolve, Timestamp(7)));
        }
    }
}

#[test]
fn possibly_committed_transaction_rolls_back_only_by_operator() {
    let mut parked = build_transaction(Request {
        commit: Some(CommitBy::Manual),
        ..build_request_with_modes("saga")
    });
    run_survey(&mut parked, "yn", SETTLED);
    let mut transition = parked.begin_transition(SETTLED + Duration::from_hours(24));
    assert_eq!(transition.handle_event(Event::Rollback), Err(Conflict::Unreconciled));
    transition.finish();
    assert_eq!(parked.progress.steps[0].park_reason(), Some(ParkReason::DecisionLost));

    for (event, expected) in
        [(Event::Commit, "commit"), (Event::OperatorDecision { commit: false }, "abort")]
    {
        let mut decided = parked.clone();
        decided.begin_transition(SETTLED).handle_event(event).unwrap();
        assert_eq!((describe_result(&decided), decided.is_parked()), (expected, false));
    }
}

#[test]
fn uncommitted_job_parks_and_can_be_resumed() {
    let mut job =
        build_transaction(Request { from_job: true, ..build_request_with_modes("pivot deferred") });
    run_survey(&mut job, "n n", SETTLED);
    assert_eq!(describe_result(&job), "park");
    job.begin_transition(SETTLED).handle_event(Event::OperatorDecision { commit: true }).unwrap();
    assert_eq!(describe_result(&job), "continue");
}

#[test]
fn step_bound_to_lost_output_parks_until_amended() {
    let steps = json!([
        { "mode": "saga" },
        { "mode": "saga", "bind": { "/id": "/steps/step-1/output/id" } },
    ]);
    let mut recreated = build_recreated_transaction(build_request(steps));
    assert!(run_survey(&mut recreated, "yn yn", SETTLED).is_empty());
    assert_eq!(recreated.progress.decision, None);
    assert_eq!(recreated.progress.steps[1].park_reason(), Some(ParkReason::CannotTell));

    let actions = vec![(
        StepIndex::new(1),
        recreated.progress.steps[1].current_attempt(),
        RepairAction::Amend(Json::default()),
    )];
    let mut transition = recreated.begin_transition(SETTLED);
    transition
        .handle_event(Event::Repair(Repair {
            operator: String::new(),
            reason: String::new(),
            actions,
        }))
        .unwrap();
    assert_eq!(transition.finish().calls[0].kind, CallKind::Resolve);
}

#[test]
fn recreated_transaction_with_applied_step_waits_for_locks() {
    let mut recreated = build_recreated_transaction(Request {
        locks: vec!["key".into()],
        ..build_request_with_modes("saga saga")
    });
    assert!(run_survey(&mut recreated, "yn nn", SETTLED).is_empty());
    let mut transition = recreated.begin_transition(SETTLED);
    transition.handle_event(Event::Locked).unwrap();
    assert_eq!(transition.finish().calls[0].step, StepIndex::new(1));
}

#[test]
fn possibly_committed_recreated_transaction_does_not_time_out() {
    let overdue = SETTLED + Duration::from_hours(1);
    for (answers, commit, expected_result) in [
        ("yn", CommitBy::Manual, "park"),
        ("??", CommitBy::Auto, "continue"),
        ("nn", CommitBy::Manual, "abort"),
    ] {
        let mut recreated = build_recreated_transaction(Request {
            commit: Some(commit),
            ..build_request_with_modes("saga")
        });
        run_survey(&mut recreated, answers, SETTLED);
        recreated.begin_transition(overdue).finish();
        assert_eq!(describe_result(&recreated), expected_result, "{answers}");
    }
}
