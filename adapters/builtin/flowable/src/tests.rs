use std::time::Duration;

use assent_adapter::testing::{self, Harness, Reply};
use assent_adapter::{Call, Json, Mode, Outcome, Phase, Resolution, Value, json, serde_json};
use builtin_bpm::BpmAdapter;

use crate::instant::Instant;
use crate::settings::Settings;

const MARKER: &str = "order-1/step";

fn create_harness() -> Harness<BpmAdapter<Settings>> {
    Harness::new(json!({"url": "http://bpm.test/process-api"}))
}

/// Builds a pivot commit of `operation` as the user `ann`.
fn build_call(operation: &str, input: &str) -> Call {
    let call = testing::call(Mode::Pivot, Phase::Commit, operation, input);
    Call { context: Some("ann".to_owned()), ..call }
}

/// Builds an `approve` call for the instance `p1`.
fn build_approve_call() -> Call {
    build_call("approve", r#"{"request_id": "p1"}"#)
}

/// Builds a list reply that contains all of `rows`.
fn build_page(rows: &[Value]) -> String {
    json!({"data": rows, "total": rows.len()}).to_string()
}

/// Builds the timestamp of `second` in a fixed minute, or `null` for `None`.
fn build_timestamp(second: Option<u8>) -> Value {
    json!(second.map(|second| format!("2024-03-01T08:00:{second:02}.000Z")))
}

/// Builds an instance that ended at second `end`, and whose last step has `last_marker`.
fn build_instance(end: Option<u8>, last_marker: &str) -> Value {
    json!({"endTime": build_timestamp(end), "variables": [{"name": "assentLastStep", "value": last_marker}]})
}

/// Builds a task named after its assignee `user`. The task of `ann` has the step's marker.
fn build_task(user: &str, start: u8, end: Option<u8>) -> Value {
    let marker = (user == "ann").then_some(MARKER);
    json!({
        "id": user, "taskDefinitionKey": user, "assignee": user,
        "startTime": build_timestamp(Some(start)), "endTime": build_timestamp(end),
        "variables": [{"name": "assentStep", "value": marker}],
    })
}

/// Adds the record of the step with `marker` to an instance.
fn with_record(mut instance: Value, marker: &str, record: &str) -> Value {
    let variable = json!({"name": format!("assentStep:{marker}"), "value": record});
    instance["variables"].as_array_mut().unwrap().push(variable);
    instance
}

/// The replies before the completion of the open task `open`.
fn build_preflight_replies() -> [String; 3] {
    let tasks = || build_page(&[build_task("open", 1, None)]);
    [tasks(), build_page(&[build_instance(None, "none")]), tasks()]
}

/// Queues the replies of `build_preflight_replies`.
fn queue_preflight(flowable: &Harness<BpmAdapter<Settings>>) -> &Harness<BpmAdapter<Settings>> {
    build_preflight_replies().into_iter().fold(flowable, |flowable, body| flowable.reply(200, body))
}

/// Resolves `call` against `instance` and `tasks`. Returns `[finished, next_reviewers]`.
#[track_caller]
fn resolve_progress(call: &Call, instance: Value, tasks: &[Value]) -> Value {
    let resolution = create_harness()
        .reply(200, build_page(&[instance]))
        .reply(200, build_page(tasks))
        .resolve(call);
    let Resolution::Applied(output) = resolution else { panic!("{resolution:?}") };
    let output: Value = serde_json::from_str(&output).unwrap();
    json!([output["finished"], output["next_reviewers"]])
}

#[test]
fn finished_is_true_only_for_approval_that_ended_process() {
    let ended = || build_instance(Some(9), MARKER);
    let last = [build_task("bob", 1, Some(2)), build_task("ann", 2, Some(9))];
    assert_eq!(resolve_progress(&build_approve_call(), ended(), &last), json!([true, []]));
    let reject = build_call("reject", r#"{"request_id": "p1"}"#);
    assert_eq!(resolve_progress(&reject, ended(), &last), json!([false, []]));

    // The others used Flowable's own UI, so the last marker is still this step's.
    let first = [
        build_task("cy", 5, Some(9)),
        build_task("ann", 1, Some(2)),
        build_task("bob", 2, Some(5)),
    ];
    assert_eq!(resolve_progress(&build_approve_call(), ended(), &first), json!([false, ["bob"]]));

    let mut cancelled = ended();
    cancelled["deleteReason"] = json!("withdrawn");
    assert_eq!(resolve_progress(&build_approve_call(), cancelled, &last), json!([false, []]));
}

#[test]
fn parallel_approvals_report_finished_once() {
    let mut together = [build_task("ann", 1, Some(9)), build_task("bob", 1, Some(9))];
    together[1]["variables"][0]["value"] = json!("other/step");
    assert_eq!(
        resolve_progress(&build_approve_call(), build_instance(Some(9), MARKER), &together)[0],
        true
    );
    assert_eq!(
        resolve_progress(&build_approve_call(), build_instance(Some(9), "other/step"), &together)
            [0],
        false
    );
    let apart = [build_task("ann", 1, Some(2)), build_task("bob", 1, Some(9))];
    assert_eq!(
        resolve_progress(&build_approve_call(), build_instance(Some(9), MARKER), &apart),
        json!([false, ["bob"]])
    );
    // Completions that overlap can leave the earlier one's marker on the process.
    let last = [build_task("ann", 1, Some(9)), build_task("bob", 1, Some(2))];
    assert_eq!(
        resolve_progress(&build_approve_call(), build_instance(Some(9), "other/step"), &last)[0],
        true
    );
}

#[test]
fn records_identify_and_order_completions_without_task_variables_or_clocks() {
    // The node that completed the second task has a clock that is behind.
    let tasks = [build_task("first", 1, Some(9)), build_task("second", 1, Some(5))];
    let finished = |own: &str, other: &str| {
        let instance = with_record(build_instance(Some(5), "unknown"), MARKER, own);
        resolve_progress(&build_approve_call(), with_record(instance, "other/step", other), &tasks)
            [0]
        .clone()
    };
    assert_eq!(finished("1:second", "0:first"), true);
    assert_eq!(finished("0:first", "1:second"), false);
}

#[test]
fn resolve_returns_not_applied_only_from_runtime_variables() {
    let resolve = |running: &[Value]| {
        let flowable = create_harness();
        flowable
            .reply(200, build_page(&[build_instance(None, "none")]))
            .reply(200, build_page(&[]));
        flowable.reply(200, build_page(running)).resolve(&build_approve_call())
    };
    assert_eq!(resolve(&[build_instance(None, "none")]), Resolution::NotApplied);
    let completed = with_record(build_instance(None, MARKER), MARKER, "0:open");
    assert!(matches!(resolve(&[completed]), Resolution::Retry(_)));
    assert!(matches!(resolve(&[]), Resolution::Retry(_)));
    let deleted = create_harness()
        .reply(200, build_page(&[]))
        .reply(200, build_page(&[]))
        .resolve(&build_approve_call());
    assert!(matches!(deleted, Resolution::CannotTell(_)));
}

#[test]
fn resolve_during_asynchronous_activity_returns_retry() {
    let flowable = create_harness();
    flowable.reply(200, build_page(&[build_instance(None, MARKER)]));
    flowable.reply(200, build_page(&[build_task("ann", 1, Some(2))]));
    assert!(matches!(flowable.resolve(&build_approve_call()), Resolution::Retry(_)));
}

#[test]
fn completion_sets_markers_and_failed_lookup_is_unknown() {
    let flowable = create_harness();
    let [open, instance, tasks] = build_preflight_replies();
    flowable
        .reply(200, open)
        .reply(200, build_page(&[json!({})]))
        .reply(200, &*tasks)
        .reply(201, "");
    flowable.reply(200, instance).reply(200, tasks).reply(200, "").refuse_connection();
    let call = build_call("approve", r#"{"request_id": "p&1", "fields": {"sum": 10.50}}"#);
    assert!(matches!(flowable.perform(&call), Outcome::Unknown(_)));
    let requests = flowable.requests();
    assert!(requests[0].url.contains("processInstanceId=p%261&"), "{}", requests[0].url);
    assert!(requests[3].url.ends_with("/p%261/variables"), "{}", requests[3].url);
    let body = requests[6].text();
    assert!(
        body.contains(r#"{"name":"assentStep:order-1/step","scope":"global","value":"0:open"}"#)
    );
    assert!(body.contains(r#"{"name":"assentStep","scope":"local","value":"order-1/step"}"#));
    assert!(body.contains(r#"{"name":"approved","scope":"global","value":true}"#));
    assert!(body.contains(":10.50}"), "{body}");
}

#[test]
fn completion_is_refused_only_with_engine_error_body() {
    let complete = |status, body: &str| {
        queue_preflight(&create_harness()).reply(status, body).perform(&build_approve_call())
    };
    let error = r#"{"message": "Not found", "exception": "Could not find a task"}"#;
    assert!(matches!(complete(404, error), Outcome::Refused(_)));
    assert!(matches!(complete(404, "<html/>"), Outcome::Retry(_)));
    assert!(matches!(complete(500, error), Outcome::Unknown(_)));
    let lost_lock = r#"{"exception": "Execution was updated by another transaction concurrently"}"#;
    assert!(matches!(complete(500, lost_lock), Outcome::Retry(_)));
}

#[test]
fn completion_with_permanent_error_is_rejected() {
    let complete = |status, body: &str| {
        queue_preflight(&create_harness()).reply(status, body).perform(&build_approve_call())
    };
    let error = r#"{"message": "Forbidden", "exception": "not allowed"}"#;
    for (status, body) in [(403, error), (405, ""), (415, ""), (415, error)] {
        assert!(complete(status, body).is_rejected(), "{status} {body}");
    }
    assert!(matches!(complete(403, ""), Outcome::Retry(_)));
    assert!(!complete(500, error).is_rejected());
}

#[test]
fn failed_completion_propagates_retry_after() {
    let flowable = create_harness();
    let delay = Some(Duration::from_secs(20));
    let complete = |status, body: &str| {
        let reply = Reply::new(status, body).header("retry-after", "20");
        queue_preflight(&flowable).reply_with(reply).perform(&build_approve_call())
    };
    assert!(matches!(complete(503, ""), Outcome::Unknown(_)));
    assert_eq!(flowable.get_refinements().retry_delay, delay);

    let conflict = r#"{"exception": "Task was updated by another transaction concurrently"}"#;
    for (status, expected_availability) in [(409, None), (500, Some(true))] {
        let expected = Outcome::retry_after(format!("HTTP {status}: {conflict}"), delay);
        assert_eq!(complete(status, conflict), expected);
        assert_eq!(flowable.get_refinements().is_participant_available, expected_availability);
    }
}

#[test]
fn retry_does_not_complete_next_task() {
    let flowable = create_harness();
    flowable
        .reply(200, build_page(&[build_task("again", 2, None)]))
        .reply(200, build_page(&[build_instance(None, MARKER)]));
    flowable.reply(200, build_page(&[build_task("ann", 1, Some(2)), build_task("again", 2, None)]));
    assert!(matches!(
        flowable.perform(&Call { attempt: 2, ..build_approve_call() }),
        Outcome::Applied(_)
    ));
    assert!(flowable.requests().iter().all(|sent| sent.method == "GET"));
}

#[test]
fn ambiguous_task_or_invalid_input_is_refused() {
    let flowable = create_harness();
    let open = build_page(&[build_task("a", 1, None), build_task("b", 1, None)]);
    flowable
        .reply(200, &*open)
        .reply(200, build_page(&[]))
        .reply(200, open)
        .reply(200, build_page(&[]));
    for input in [
        r#"{"request_id": "p1"}"#,
        r#"{"request_id": "p1", "node": "c"}"#,
        r#"{"request_id": ""}"#,
        r#"{"request_id": "p1", "user": "bob"}"#,
        r#"{"request_id": "p1", "fields": {"approved": false}}"#,
        r#"{"request_id": "p1", "fields": {"assentStep:other/step": "0:a"}}"#,
        r#"{"request_id": "p1", "fields": {"sums": [9007199254740993.01]}}"#,
        r#"{"request_id": "p1", "fields": {"sum": 1e999}}"#,
    ] {
        assert!(
            matches!(flowable.perform(&build_call("approve", input)), Outcome::Refused(_)),
            "{input}"
        );
    }
    assert_eq!(flowable.requests().len(), 4);
}

#[test]
fn times_compare_across_offsets() {
    let parse_instant = |text: &str| Instant::try_from(text.to_owned()).unwrap();
    assert_eq!(
        parse_instant("2024-03-01T07:30:00.5+08:00"),
        parse_instant("2024-02-29T23:30:00.500Z")
    );
    assert_eq!(
        parse_instant("2023-12-31T19:00:00-0500"),
        parse_instant("2024-01-01T00:00:00.000+00:00")
    );
    assert!(
        parse_instant("2024-10-27T02:59:00+02:00") < parse_instant("2024-10-27T02:01:00+01:00")
    );
    assert!(Instant::try_from("2024-03-01".to_owned()).is_err());
}

#[test]
fn resolve_of_reviewers_vote_returns_cannot_tell() {
    let read = Call { attempt: 0, ..build_call("reviewers", r#"{"request_id": 7}"#) };
    let resolve = |mode| create_harness().resolve(&Call { mode, ..read.clone() });
    assert!(matches!(resolve(Mode::Saga), Resolution::CannotTell(_)));
    assert_eq!(resolve(Mode::Deferred), Resolution::NotApplied);
}

#[test]
fn fuzzed_replies_never_allow_second_completion() {
    let mut unassigned = build_task("bob", 2, None);
    unassigned["assignee"].take();
    let history = |end| {
        let tasks = build_page(&[build_task("ann", 1, Some(2)), unassigned.clone()]);
        let links = json!([{"type": "candidate", "groupId": "finance"}]);
        format!("200 {}\n200 {tasks}\n200 {links}", build_page(&[build_instance(end, MARKER)]))
    };
    let completion =
        build_preflight_replies().map(|body| format!("200 {body}\n")).concat() + "200 \n";
    let samples =
        [history(None), completion.clone() + &history(None), completion + &history(Some(2))];
    let mut fuzzer = assent_fuzzer::Fuzzer::new(samples, 5000);
    while let Some(input) = fuzzer.next() {
        let replies = assent_fuzzer::parse_replies(&input);
        let create_scripted_harness = || {
            let flowable = create_harness();
            replies.iter().for_each(|(status, body)| _ = flowable.reply(*status, *body));
            (0..4).for_each(|_| _ = flowable.lose_reply());
            flowable
        };
        let flowable = create_scripted_harness();
        let outcome = flowable.perform(&build_approve_call());
        let index =
            flowable.requests().iter().position(|request| request.url.contains("runtime/tasks/"));
        if index.is_some_and(|index| replies.get(index).is_none_or(|reply| reply.0 == 200)) {
            assert!(matches!(outcome, Outcome::Applied(_) | Outcome::Unknown(_)), "{outcome:?}");
        }
        let flowable = create_scripted_harness();
        if flowable.resolve(&build_approve_call()) == Resolution::NotApplied {
            for (status, body) in &replies[..flowable.requests().len()] {
                assert!(
                    *status == 200
                        && serde_json::from_str::<Json>(&String::from_utf8_lossy(body)).is_ok()
                );
            }
        }
        fuzzer.record_outcome(format!("{outcome:?}").replace('"', ""));
    }
    fuzzer.assert_outcome_kinds(20);
}
