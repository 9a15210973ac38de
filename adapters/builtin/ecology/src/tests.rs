use std::time::Duration;

use assent_adapter::testing::{self, Harness, Reply};
use assent_adapter::{Call, Json, Mode, Outcome, Phase, Resolution, Value, json, serde_json};
use builtin_bpm::BpmAdapter;

use crate::settings::Settings;

const PUBLIC_KEY: &str = "\
    MIGfMA0GCSqGSIb3DQEBAQUAA4GNADCBiQKBgQDcGB3gsYK02PnozRQzTtWrBeP1P3emo/YV\
    QzyWw22SacbCsybqx5s/QzHLsvCquBa3sRvjVjGegjpRojI6egyP4ep5Wev+TQ1QGZ6TmHxl\
    2rhnZ88bziBRse5bRiIPDW0EUF22iaTIVLUzqKV9VncMJfqUwzrwtYFptUMH4QP/kwIDAQAB";
/// The marker of the step in `testing::call`. Logs hold such markers, so it is pinned.
const MARKER: &str = "assent-2cce107a03ca3966c9d3";
const TOKEN: &str = r#"{"status": true, "code": "0", "token": "fresh"}"#;
const EXPIRED: &str = r#"{"status": false, "errorCode": "002", "msg": "登录信息超时"}"#;
const SUCCESS: &str = r#"{"code": "SUCCESS", "errMsg": {}}"#;
const ARCHIVE: i64 = 103;

/// Creates a harness whose first queued reply grants a token.
fn create_harness() -> Harness<BpmAdapter<Settings>> {
    let ecology = Harness::new(
        json!({"url": "http://oa.test", "app_id": "app", "public_key": PUBLIC_KEY, "secret": "s"}),
    );
    ecology.secret("s", "the secret\n").reply(200, TOKEN);
    ecology
}

/// Builds a pivot commit of `operation` as user 11.
fn build_call(operation: &str, input: &str) -> Call {
    let call = testing::call(Mode::Pivot, Phase::Commit, operation, input);
    Call { context: Some("11".to_owned()), ..call }
}

/// Builds an `approve` call for request 7.
fn build_approve_call() -> Call {
    build_call("approve", r#"{"request_id": 7}"#)
}

/// The status of a request at `node`, for a user whose own task is at node 101.
fn build_status_at_node(node: i64) -> String {
    build_status(if node == ARCHIVE { 3 } else { 1 }, 0)
}

/// Builds a `getRequestStatus` body for a user whose task is at node 101.
fn build_status(node_type: u8, isremark: u8) -> String {
    let data = json!({"currentNodeId": "101", "currentNodeType": node_type, "isremark": isremark});
    json!({"data": data}).to_string()
}

/// The operators of a request that has passed node 101 and is at `node`.
fn build_operators(node: i64) -> String {
    let row = |node, isremark| json!({"userid": 12, "nodeid": node, "isremark": isremark});
    match node {
        ARCHIVE => build_data_body(&[row(101, 2), row(102, 2), row(ARCHIVE, 4)]),
        _ => build_data_body(&[row(101, 2), row(node, 0)]),
    }
}

/// Queues the replies to one lookup of a request at `node`.
fn queue_lookup(ecology: &Harness<BpmAdapter<Settings>>, node: i64, log: &[Value]) {
    ecology
        .reply(200, build_status_at_node(node))
        .reply(200, build_data_body(log))
        .reply(200, build_operators(node));
}

/// Resolves an approval of a request that is at `node` and has the rows `log`.
fn resolve_with_log(node: i64, log: &[Value]) -> Resolution {
    let ecology = create_harness();
    queue_lookup(&ecology, node, log);
    ecology.resolve(&build_approve_call())
}

/// Returns `finished` from the resolved output for a request at `node` with the rows `log`.
#[track_caller]
fn is_finished(node: i64, log: &[Value]) -> bool {
    let ecology = create_harness();
    queue_lookup(&ecology, node, log);
    resolve_output(&ecology, &build_approve_call())["finished"].as_bool().unwrap()
}

/// Returns `row` with the field `name` set to `value`.
fn with_field(mut row: Value, name: &str, value: &str) -> Value {
    row[name] = json!(value);
    row
}

/// Builds a successful reply body whose `data` is `rows`.
fn build_data_body(rows: &[Value]) -> String {
    json!({"code": "SUCCESS", "data": rows}).to_string()
}

/// Builds a log row in which user 11 approves at `node`, moving the request to `destination`.
fn build_log_row(id: u64, remark: &str, node: i64, destination: i64) -> Value {
    json!({
        "id": id.to_string(), "operator": "11", "logtype": "0", "remarkHtml": remark,
        "nodeid": node, "destnodeid": destination.to_string(), "receivedPersonids": "12,13,",
    })
}

/// Resolves `call` and returns its output. Panics unless the resolution is `Applied`.
#[track_caller]
fn resolve_output(ecology: &Harness<BpmAdapter<Settings>>, call: &Call) -> Value {
    let resolution = ecology.resolve(call);
    let Resolution::Applied(output) = resolution else { panic!("{resolution:?}") };
    serde_json::from_str(&output).unwrap()
}

#[test]
fn approve_sends_marker_and_outputs_next_node() {
    let ecology = create_harness();
    ecology.reply(200, build_status_at_node(101)).reply(200, SUCCESS);
    queue_lookup(&ecology, 102, &[build_log_row(5, MARKER, 101, 102)]);
    let input = r#"{"request_id": "7", "remark": "<!--", "fields": {"sum": 10.50}}"#;
    let expected = json!({
        "finished": false, "next_reviewers": ["12", "13"], "next_reviewer": "12",
        "node": "101", "next_node": "102", "record": "5",
    });
    assert_eq!(ecology.perform(&build_call("approve", input)), Outcome::applied(expected));

    let submit = ecology.requests().remove(2);
    let form = submit.text();
    assert!(form.starts_with(&format!("remark=%26lt%3B%21--%20%5B{MARKER}%5D&")), "{form}");
    assert!(form.contains("fieldValue%22%3A10.50%7D") && form.ends_with("&requestId=7"), "{form}");
    assert!(form.contains("judgeFormMustInput%22%3A%221%22"), "{form}");
    assert_eq!(submit.header("userid").map(str::len), Some(172));
}

#[test]
fn finished_is_true_only_for_archiving_approval() {
    let other = |id, node, destination| {
        with_field(build_log_row(id, "", node, destination), "operator", "12")
    };
    assert!(is_finished(ARCHIVE, &[build_log_row(10, MARKER, 102, ARCHIVE), other(9, 101, 102)]));
    assert!(!is_finished(ARCHIVE, &[other(10, 102, ARCHIVE), build_log_row(9, MARKER, 101, 102)]));
    // The first of two signatures, where the log names the node's exit for both.
    assert!(!is_finished(
        ARCHIVE,
        &[other(10, 102, ARCHIVE), build_log_row(9, MARKER, 102, ARCHIVE)]
    ));
    let next_step = build_log_row(10, "assent-0123456789abcdef0123", 102, ARCHIVE);
    assert!(!is_finished(ARCHIVE, &[next_step, build_log_row(9, MARKER, 101, 102)]));
}

#[test]
fn automatic_approval_is_attributed_to_triggering_step() {
    let own = || build_log_row(9, MARKER, 101, 102);
    let repeated = || build_log_row(10, "", 102, ARCHIVE);
    assert!(is_finished(ARCHIVE, &[own(), repeated()]));
    assert!(is_finished(ARCHIVE, &[own(), with_field(repeated(), "operator", "0")]));
    assert!(!is_finished(ARCHIVE, &[own(), with_field(repeated(), "logtype", "e")]));
}

#[test]
fn pending_automatic_approval_defers_output() {
    let log = [build_log_row(9, MARKER, 101, 102)];
    let ecology = create_harness();
    ecology.reply(200, build_status(6, 2)).reply(200, build_data_body(&log));
    assert!(matches!(ecology.resolve(&build_approve_call()), Resolution::Retry(_)));

    let announced =
        json!({"code": "SUCCESS", "reqFailMsg": {"otherParams": {"doAutoApprove": "1"}}});
    ecology.reply(200, build_status_at_node(101)).reply(200, announced.to_string());
    ecology.reply(200, build_status_at_node(102)).reply(200, build_data_body(&log));
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Unknown(_)));
}

#[test]
fn finished_with_hidden_later_row_is_false() {
    assert!(!is_finished(ARCHIVE, &[build_log_row(9, MARKER, 101, 102)]));
}

#[test]
fn submit_between_status_and_log_reads_reports_finished() {
    let ecology = create_harness();
    let log = [build_log_row(9, MARKER, 102, ARCHIVE)];
    ecology
        .reply(200, build_status_at_node(102))
        .reply(200, build_data_body(&log))
        .reply(200, build_operators(ARCHIVE));
    assert!(matches!(ecology.resolve(&build_approve_call()), Resolution::Retry(_)));
    queue_lookup(&ecology, ARCHIVE, &log);
    let output = resolve_output(&ecology, &build_approve_call());
    assert_eq!((&output["finished"], &output["next_reviewers"]), (&json!(true), &json!([])));
}

#[test]
fn resolve_without_destination_returns_cannot_tell() {
    for destination in [0, 102] {
        let resolution = resolve_with_log(ARCHIVE, &[build_log_row(9, MARKER, 102, destination)]);
        assert!(matches!(resolution, Resolution::CannotTell(_)), "{resolution:?}");
    }
}

#[test]
fn resolve_with_hidden_or_unmarked_row_returns_cannot_tell() {
    let unmarked =
        |date| with_field(build_log_row(9, "assent-2cce", 101, 102), "operatedate", date);
    // West of UTC, the first attempt was on the previous day.
    for log in [vec![], vec![unmarked("2024-02-29")], vec![unmarked("")]] {
        assert!(matches!(resolve_with_log(102, &log), Resolution::CannotTell(_)), "{log:?}");
    }
    let unknown_type = with_field(build_log_row(9, MARKER, 101, 102), "logtype", "z");
    assert!(matches!(resolve_with_log(102, &[unknown_type]), Resolution::CannotTell(_)));
    assert_eq!(resolve_with_log(102, &[unmarked("2024-02-28")]), Resolution::NotApplied);
}

#[test]
fn submit_recorded_as_comment_is_refused() {
    let ecology = create_harness();
    ecology.reply(200, build_status(1, 8));
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Refused(_)));
    assert_eq!(ecology.requests().len(), 2);

    // Another reviewer acts between the check and the submit, and leaves this user a copy.
    let log = [with_field(build_log_row(9, MARKER, 102, 102), "logtype", "9")];
    ecology.reply(200, build_status_at_node(101)).reply(200, SUCCESS);
    ecology.reply(200, build_status_at_node(102)).reply(200, build_data_body(&log));
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Refused(_)));
    assert_eq!(resolve_with_log(102, &log), Resolution::NotApplied);
}

#[test]
fn unknown_submit_propagates_retry_after() {
    let ecology = create_harness();
    ecology
        .reply(200, build_status_at_node(101))
        .reply_with(Reply::new(503, "").header("retry-after", "20"));
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Unknown(_)));
    assert_eq!(ecology.get_refinements().retry_delay, Some(Duration::from_secs(20)));
}

#[test]
fn veto_is_refused_unless_request_moved() {
    let veto = json!({
        "code": "SYSTEM_INNER_ERROR", "reqFailMsg": {"msgType": "PRE_NODE_OPERATE_EX_FAIL"},
    });
    let perform = |log: &[Value]| {
        let ecology = create_harness();
        ecology.reply(200, build_status_at_node(101)).reply(200, veto.to_string());
        queue_lookup(&ecology, 102, log);
        ecology.perform(&build_approve_call())
    };
    assert!(matches!(perform(&[build_log_row(8, "", 100, 101)]), Outcome::Refused(_)));
    assert!(matches!(perform(&[build_log_row(9, MARKER, 101, 102)]), Outcome::Applied(_)));
}

#[test]
fn countersigned_node_lists_pending_reviewers() {
    let ecology = create_harness();
    ecology
        .reply(200, build_status_at_node(101))
        .reply(200, build_data_body(&[build_log_row(9, MARKER, 101, 101)]));
    let operator = |user, isremark| json!({"userid": user, "nodeid": 101, "isremark": isremark});
    ecology.reply(200, build_data_body(&[operator(11, 2), operator(14, 0), operator(15, 8)]));
    assert_eq!(resolve_output(&ecology, &build_approve_call())["next_reviewers"], json!(["14"]));
}

#[test]
fn marker_on_later_log_page_is_found() {
    let ecology = create_harness();
    let newest: Vec<_> = (10..20).map(|id| build_log_row(id, "", 102, 102)).collect();
    ecology.reply(200, build_status_at_node(102)).reply(200, build_data_body(&newest));
    ecology
        .reply(200, build_data_body(&[build_log_row(9, MARKER, 101, 102)]))
        .reply(200, build_operators(102));
    assert_eq!(resolve_output(&ecology, &build_approve_call())["record"], "9");
}

#[test]
fn saved_or_copied_marker_resolves_not_applied() {
    let ecology = create_harness();
    let mut saved = build_log_row(8, MARKER, 101, 101);
    let mut copied = build_log_row(9, MARKER, 101, 102);
    (saved["logtype"], copied["operator"]) = (json!("1"), json!("66"));
    ecology.reply(200, build_status_at_node(102)).reply(200, build_data_body(&[saved, copied]));
    assert_eq!(ecology.resolve(&build_approve_call()), Resolution::NotApplied);
}

#[test]
fn lookup_failure_after_submit_is_unknown() {
    for lookup in [EXPIRED, "<html/>", r#"{"code": "NO_PERMISSION"}"#] {
        let ecology = create_harness();
        ecology
            .reply(200, build_status_at_node(101))
            .reply(200, SUCCESS)
            .reply(200, lookup)
            .refuse_connection();
        assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Unknown(_)), "{lookup}");
    }
    let ecology = create_harness();
    ecology.reply(200, build_status_at_node(101)).reply(200, SUCCESS);
    ecology.reply(200, build_status_at_node(102)).reply(200, build_data_body(&[]));
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Unknown(_)));
    ecology.reply(200, build_status_at_node(102)).reply(200, build_data_body(&[]));
    assert!(matches!(ecology.resolve(&build_approve_call()), Resolution::Retry(_)));
}

#[test]
fn retry_reads_log_before_submitting() {
    let ecology = create_harness();
    queue_lookup(&ecology, 102, &[build_log_row(9, MARKER, 101, 102)]);
    assert!(matches!(
        ecology.perform(&Call { attempt: 2, ..build_approve_call() }),
        Outcome::Applied(_)
    ));
    assert!(ecology.requests()[1..].iter().all(|sent| sent.method == "GET"));
}

#[test]
fn submit_outcome_depends_on_reply_body() {
    let ecology = create_harness();
    ecology.reply(200, build_status_at_node(101)).reply(200, r#"{"code": "NO_PERMISSION"}"#);
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Refused(_)));
    ecology.reply(200, build_status_at_node(101)).reply(200, r#"{"code": "SYSTEM_INNER_ERROR"}"#);
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Unknown(_)));
    ecology
        .reply(200, build_status_at_node(101))
        .reply(200, EXPIRED)
        .reply(200, TOKEN)
        .reply(200, EXPIRED);
    assert!(matches!(ecology.perform(&build_approve_call()), Outcome::Retry(_)));
}

#[test]
fn wrong_node_or_user_is_refused_before_submit() {
    let ecology = create_harness();
    ecology.reply(200, build_status_at_node(102));
    for call in [
        build_call("approve", r#"{"request_id": 7, "node": 102}"#),
        build_call("approve", r#"{"request_id": 7, "user": 12}"#),
        Call { context: None, ..build_approve_call() },
    ] {
        assert!(matches!(ecology.perform(&call), Outcome::Refused(_)), "{call:?}");
    }
    assert_eq!(ecology.requests().len(), 2);
}

#[test]
fn describe_reports_invalid_public_key() {
    assert_eq!(create_harness().describe().problems, [""; 0]);
    let settings =
        json!({"url": "http://oa.test", "app_id": "a", "public_key": "AA", "secret": "s"});
    let problems = Harness::<BpmAdapter<Settings>>::new(settings).describe().problems;
    assert!(problems[0].starts_with("public_key: must be the `spk`"), "{problems:?}");
}

#[test]
fn resolve_of_reviewers_vote_returns_cannot_tell() {
    let read = Call { attempt: 0, ..build_call("reviewers", r#"{"request_id": 7}"#) };
    let resolve = |mode| create_harness().resolve(&Call { mode, ..read.clone() });
    assert!(matches!(resolve(Mode::Saga), Resolution::CannotTell(_)));
    assert_eq!(resolve(Mode::Deferred), Resolution::NotApplied);
}

#[test]
fn fuzzed_replies_never_allow_second_submit() {
    let operators = build_data_body(&[json!({"userid": 14, "nodeid": 101, "isremark": 0})]);
    let lookup = |node| {
        let log =
            build_data_body(&[build_log_row(9, MARKER, 101, node), build_log_row(8, "", 100, 101)]);
        format!("200 {}\n200 {log}\n200 {operators}", build_status_at_node(node))
    };
    let submit =
        |node| format!("200 {}\n200 {SUCCESS}\n{}", build_status_at_node(101), lookup(node));
    let expired = format!("200 {}\n200 {EXPIRED}\n200 {TOKEN}", build_status_at_node(101));
    let samples = [lookup(102), submit(101), submit(ARCHIVE), expired];
    let mut fuzzer = assent_fuzzer::Fuzzer::new(samples, 500);
    while let Some(input) = fuzzer.next() {
        let replies = assent_fuzzer::parse_replies(&input);
        let create_scripted_harness = || {
            let ecology = create_harness();
            replies.iter().for_each(|(status, body)| _ = ecology.reply(*status, *body));
            (0..4).for_each(|_| _ = ecology.lose_reply());
            ecology
        };
        let is_json = |body| serde_json::from_str::<Json>(&String::from_utf8_lossy(body)).is_ok();
        let ecology = create_scripted_harness();
        let outcome = ecology.perform(&build_approve_call());
        // The first request is for the token, whose reply is not among `replies`.
        let submit_index =
            ecology.requests()[1..].iter().position(|request| request.url.ends_with("Request"));
        let submit_reply = submit_index.and_then(|index| replies.get(index));
        let is_comment =
            matches!(&outcome, Outcome::Refused(reason) if reason.ends_with("only a comment"));
        if let Some((200, body)) = submit_reply
            && (*body == SUCCESS.as_bytes() || !is_json(body))
            && !is_comment
        {
            assert!(matches!(outcome, Outcome::Applied(_) | Outcome::Unknown(_)), "{outcome:?}");
        }
        if create_scripted_harness().resolve(&build_approve_call()) == Resolution::NotApplied {
            assert!(replies[..2].iter().all(|(status, body)| *status == 200 && is_json(body)));
        }
        fuzzer.record_outcome(format!("{outcome:?}").replace('"', ""));
    }
    fuzzer.assert_outcome_kinds(12);
}
