//! Tests of data binding between steps, and of how values are formatted.

use std::{collections::BTreeMap, time::Duration};

use super::*;

#[test]
fn binding_leaves_other_values_unchanged() {
    let bound = |input, pointer| {
        let bound = parse_json(input).with_values("bind", &[(pointer, "1.10")].into());
        bound.ok().map(|json| json.as_str().to_owned())
    };
    assert_eq!(bound(r#"{"a": [0.10, 2]}"#, "/a/1").unwrap(), r#"{"a":[0.10,1.10]}"#);
    assert_eq!(bound(r#"{"a": [], "b": [ ]}"#, "/a/-").unwrap(), r#"{"a":[1.10],"b":[ ]}"#);
    assert_eq!(bound("{}", "/a~1b/~0\"").unwrap(), r#"{"a/b":{"~\"":1.10}}"#);
    assert_eq!(bound("7", "").unwrap(), "1.10");
    assert_eq!(
        (bound(r#"{"a": 1}"#, "/a/b"), bound("[1, 2]", "/01"), bound("[1]", "/1")),
        (None, None, None)
    );
}

#[test]
fn duplicate_key_is_bound_once_and_read_from_last_member() {
    let input = parse_json(r#"{"a": 1, "b": 2, "a": {"x": 3}}"#);
    let bound = input.with_values("bind", &[("/a/y", "4")].into()).unwrap();
    assert_eq!(bound.as_str(), r#"{"a":{"x":3,"y":4},"b":2}"#);
    assert_eq!(input.to_tree().get(&["a".into(), "x".into()]), Some("3"));
}

#[test]
fn oversized_binding_is_rejected() {
    let large = json!("x".repeat(600_000)).to_string();
    let pointers = "/a /b /c /d /e /f /g /h /i /j /k /l /m /n";
    let bound = |count| {
        let values: BTreeMap<_, _> =
            pointers.split(' ').take(count).map(|pointer| (pointer, &*large)).collect();
        Json::default().with_values("bind", &values).err().map(|error| error.field)
    };
    assert_eq!(
        [1, 2, 14].map(bound),
        [None, Some("the new input".into()), Some("the values to insert".into())]
    );
}

/// Expands a flow with `locks` and two steps, `a` and `step`, for the JSON `input`.
fn expand_flow(step: Value, locks: &[&str], input: &str) -> Result<Request, ValidationError> {
    let settings = json!({ "locks": locks, "commit": "manual", "timeout_seconds": 5 });
    let steps = build_request(json!([{ "name": "a" }, step])).steps;
    let mut request =
        Request { flow: Some("f".into()), input: Some(parse_json(input)), ..Request::default() };
    Flow { steps, ..serde_json::from_value(settings).unwrap() }
        .expand_request(&mut request)
        .map(|()| request)
}

#[test]
fn step_binds_flow_input_and_dependency_outputs() {
    let bind = json!({ "/x": "/steps/a/output/0", "/y": "/input/n", "/z": "/steps/a/output/1" });
    let mut transaction =
        build_transaction(expand_flow(json!({ "bind": bind }), &[], r#"{"n": 1.0}"#).unwrap());
    assert_eq!(
        transaction.bind_input(StepIndex::new(1)).unwrap_err().message,
        "bind: there is nothing at /steps/a/output/0"
    );
    transaction.progress.steps[0].output = Some(parse_json("[2.50, {}]"));
    assert_eq!(
        transaction.bind_input(StepIndex::new(1)),
        Ok(parse_json(r#"{"x":2.50,"y":1.0,"z":{}}"#))
    );
    transaction.progress.steps[1].amended_input = Some(parse_json("7"));
    assert_eq!(transaction.bind_input(StepIndex::new(1)), Ok(parse_json("7")));
}

#[test]
fn flow_input_is_rejected_only_if_a_step_must_fail() {
    let find_input_problem = |step| {
        let request = expand_flow(step, &[], r#"{"yes": true, "n": 1}"#).unwrap();
        build_plan(request).err().map(|error| error.problem)
    };
    let missing = json!({ "": "/input/missing" });
    let yes = "/input/yes";
    assert!(
        find_input_problem(json!({ "bind": missing }))
            .unwrap()
            .contains("needs a value at /input/missing")
    );
    for field in ["when", "unless"] {
        assert!(
            find_input_problem(json!({ field: "/input/n" }))
                .unwrap()
                .contains("needs true or false")
        );
        assert_eq!(find_input_problem(json!({ field: yes, "bind": missing })), None);
    }
    assert_eq!(find_input_problem(json!({ "when": yes, "unless": "/input/n" })), None);
}

#[test]
fn flow_lock_keys_are_rendered_from_input() {
    let input = r#"{"s": "é\"", "n": -1.50, "m": 7, "o": {}}"#;
    let expanded = expand_flow(json!({}), &["a:{/s}:{/n}!", "{/m}", "plain"], input).unwrap();
    assert_eq!(expanded.locks, ["a:é\":-1.50!", "7", "plain"]);
    assert_eq!((expanded.commit, expanded.timeout_seconds), (Some(CommitBy::Manual), Some(5)));
    for key in ["{/o}", "{/missing}"] {
        assert_eq!(expand_flow(json!({}), &[key], input).unwrap_err().field, "input");
    }
    assert!(["{/a", "{a}"].iter().all(|key| LockKey::try_from(key.to_string()).is_err()));
}

#[test]
fn debug_output_omits_payloads_and_long_reasons_are_truncated() {
    let formatted =
        format!("{:?} {:?}", parse_json("[1, 2]"), Reason::new(ErrorCode::Adapter, "private"));
    assert_eq!(formatted, "Json(6 bytes) Reason(ADAPTER)");
    let lengths =
        [4096, 4097].map(|size| Reason::new(ErrorCode::Adapter, "x".repeat(size)).message);
    assert_eq!(
        lengths.each_ref().map(|message| &message[4095..]),
        ["x", "x [cut from 4097 bytes]"]
    );
}

#[test]
fn display_names_match_the_api() {
    use State::*;
    for state in [Active, Prepared, Committing, Committed, RollingBack, RolledBack, Timeout] {
        assert_eq!((json!(state), state.to_string().parse()), (json!(state.as_str()), Ok(state)));
        assert_eq!(state.is_final(), [Committed, RolledBack, Timeout].contains(&state));
    }
    let phase = Phase::Compensate;
    let step = StepState::Skipped;
    let event = EventType::ParticipantParked;
    let formatted =
        format!("{phase} {step} {event} {} {}", ParkReason::LockHeld, VersionId([171; 16]));
    assert_eq!(
        formatted,
        format!("compensate skipped participant_parked LOCK_HELD {}", "ab".repeat(16))
    );
    assert_eq!(
        [RepairAction::Retry.name(), Reply::not_sent(CallKind::Resolve, build_reason()).label()],
        ["retry"; 2]
    );
}

#[test]
fn timestamp_counts_milliseconds_and_serializes_as_rfc_3339() {
    let time = Timestamp(1500);
    let serialized = json!("1970-01-01T00:00:01.500Z");
    assert_eq!(
        (json!(time), serde_json::from_value(serialized.clone()).ok()),
        (serialized, Some(time))
    );
    assert_eq!(time - Duration::from_secs(1), Timestamp(500));
    assert_eq!(Timestamp(0).duration_since(time), Duration::ZERO);
    let schema = schemars::schema_for!(Timestamp).to_value();
    assert_eq!([&schema["title"], &schema["format"]], ["Timestamp", "date-time"]);
}

#[test]
fn size_estimate_includes_payloads_pointers_and_locks() {
    let step = json!({ "input": 12345, "after": ["a"], "bind": { "/b": "/input" } });
    let mut transaction = build_transaction(expand_flow(step, &["key"], "[1,2,3]").unwrap());
    transaction.progress.steps[0].output = Some(parse_json("1234"));
    let texts = 3 * size_of::<String>() + "a/b/input".len();
    assert_eq!(
        transaction.estimate_size(),
        2 * 1024 + "{} 12345 1234 key [1,2,3]".replace(' ', "").len() + texts
    );
}

#[test]
fn later_bindings_see_values_inserted_by_earlier_ones() {
    let values = [("/a/-", "{}"), ("/a/1/x", "2"), ("/n/p", "3"), ("/n/q", "4")].into();
    let bound =
        parse_json(r#"{ "\u0061" : [ 0 ] , "z" : 1e3 }"#).with_values("bind", &values).unwrap();
    assert_eq!(bound.as_str(), r#"{"a":[0,{"x":2}],"z":1e3,"n":{"p":3,"q":4}}"#);
}

/// Fingerprints of the canonical form are stored, so its text must not change.
#[test]
fn canonical_form_is_stable() {
    for (input, expected) in [
        (r#"{"b": 1, "\u0061": [1.0 , "\u00e9\/"], "b": { }}"#, r#"{"a":[1.0,"é/"],"b":{}}"#),
        (r#"[ {"\ud800": 1}, "\ud800", "\n" ]"#, r#"[{"\ud800": 1},"\ud800","\n"]"#),
    ] {
        assert_eq!(parse_json(input).canonicalize().as_str(), expected);
    }
}
