//! Tests of request validation and of content comparison between requests.

use super::*;

/// Asserts that `request` fails validation in `field` with a message that contains `problem`.
#[track_caller]
fn assert_invalid(request: Request, field: &str, problem: &str) -> ValidationError {
    let error = request.check_form().and_then(|()| build_plan(request)).unwrap_err();
    assert!(error.field == field && error.problem.contains(problem), "{error}");
    error
}

/// A request whose only step is `step`.
fn build_one_step_request(step: Value) -> Request {
    build_request(json!([step]))
}

/// A request with a step named `a`, followed by `step`.
fn build_two_step_request(step: Value) -> Request {
    build_request(json!([{ "name": "a" }, step]))
}

#[test]
fn request_at_each_limit_is_accepted_and_above_it_is_rejected() {
    let build_text = |count| "x".repeat(count);
    let build_default_request = || build_one_step_request(json!({}));
    let bind =
        |count| (0..count).map(|index| (format!("/{index}"), "/steps/a/output")).collect::<Value>();
    type RequestBuilder<'a> = &'a dyn Fn(usize) -> Request;
    let cases: [(&str, usize, RequestBuilder); _] = [
        ("steps", 256, &|size| build_request(json!(vec![json!({}); size]))),
        ("steps[0].name", 64, &|size| build_one_step_request(json!({ "name": build_text(size) }))),
        ("steps[0].participant", 64, &|size| {
            build_one_step_request(json!({ "participant": build_text(size) }))
        }),
        ("steps[0].operation", 64, &|size| {
            build_one_step_request(json!({ "operation": build_text(size) }))
        }),
        ("steps[0].input", 1_048_576, &|size| {
            build_one_step_request(json!({ "input": build_text(size - 2) }))
        }),
        ("steps[0].resource_id", 2048, &|size| {
            build_one_step_request(json!({ "resource_id": build_text(size) }))
        }),
        ("steps[0].endpoint_url", 2048, &|size| {
            build_one_step_request(json!({ "endpoint_url": build_text(size) }))
        }),
        ("steps[1].after", 256, &|size| {
            build_two_step_request(json!({ "after": vec!["a"; size] }))
        }),
        ("steps[1].bind", 64, &|size| build_two_step_request(json!({ "bind": bind(size) }))),
        ("steps[1].bind", 32, &|size| {
            build_two_step_request(json!({ "bind": { "/x".repeat(size): "/steps/a/output" } }))
        }),
        ("steps[1].when", 2048, &|size| {
            build_two_step_request(
                json!({ "when": format!("/steps/a/output/{}", build_text(size - 16)) }),
            )
        }),
        ("description", 2048, &|size| Request {
            description: Some(build_text(size)),
            ..build_default_request()
        }),
        ("context", 2048, &|size| Request {
            context: Some(build_text(size)),
            ..build_default_request()
        }),
        ("locks", 64, &|size| Request {
            locks: vec![build_text(1); size],
            ..build_default_request()
        }),
        ("locks", 256, &|size| Request {
            locks: vec![build_text(size)],
            ..build_default_request()
        }),
        ("timeout_seconds", 31_622_400, &|size| Request {
            timeout_seconds: Some(size as u32),
            ..build_default_request()
        }),
    ];
    for (field, limit, build_with_size) in cases {
        assert_eq!(build_plan(build_with_size(limit)).err(), None, "{field}");
        assert_eq!(
            assert_invalid(build_with_size(limit + 1), field, "").is_too_large,
            (2048..2 << 20).contains(&limit)
        );
    }
    assert_eq!(limits::MAX_REQUEST_BYTES, 8_388_608);

    let deserialize_steps =
        |count| deserialize_bounded_steps(json!(vec![json!({ "participant": "p" }); count]));
    assert_eq!(deserialize_steps(256).unwrap().len(), 256);
    assert!(deserialize_steps(257).unwrap_err().to_string().contains("at most 256"));
    assert!(
        deserialize_bounded_steps(json!(7)).unwrap_err().to_string().contains("a list of steps")
    );
}

#[test]
fn oversized_lock_list_is_rejected_before_planning() {
    let request = Request { locks: vec!["x".into(); 65], ..build_one_step_request(json!({})) };
    assert_eq!(request.check_form().unwrap_err().field, "locks");
}

#[test]
fn invalid_request_error_names_the_field() {
    let pivot = json!({ "mode": "pivot" });
    let build_default_request = || build_one_step_request(json!({}));
    let flow = |name: &str| Request { flow: Some(name.into()), ..Request::default() };
    assert_invalid(Request::default(), "steps", "at least one");
    assert_invalid(build_request(json!([pivot, {}, pivot])), "steps[2].mode", "one pivot");
    assert_invalid(build_two_step_request(json!({ "name": "a" })), "steps[1].name", "rename one");
    assert_invalid(
        build_two_step_request(json!({ "after": ["b"] })),
        "steps[1].after",
        "did you mean \"a\"?",
    );
    assert_invalid(
        build_one_step_request(json!({ "after": [".."] })),
        "steps[0].after",
        "ASCII letters",
    );
    assert_invalid(
        build_one_step_request(json!({ "when": "/input/a" })),
        "steps[0].when",
        "only a flow",
    );
    assert_invalid(build_one_step_request(json!({ "when": "/a~2" })), "steps[0].when", "`~0`");
    for pointer in ["/steps/a", "/step/a/output", "/steps/a/input", "/steps/./output", "/output"] {
        assert_invalid(
            build_two_step_request(json!({ "unless": pointer })),
            "steps[1].unless",
            "write `/steps",
        );
    }
    assert_invalid(
        Request { input: Some(parse_json("1")), ..build_default_request() },
        "input",
        "for a flow",
    );
    assert_invalid(flow("a b"), "flow", "ASCII letters");
    assert_invalid(
        Request { flow: Some("f".into()), ..build_default_request() },
        "steps",
        "the flow sets this",
    );
    assert_invalid(Request { locks: vec!["k".into()], ..flow("f") }, "locks", "the flow sets this");
    assert_eq!(flow("f").check_form(), Ok(()));

    let cycle = json!([{}, { "name": "a", "after": ["b"] }, { "name": "b", "after": ["a"] }]);
    assert_invalid(build_request(cycle), "steps[1].after", "a cycle: a -> b -> a;");
    for (first, later) in [("saga", "pivot"), ("pivot", "deferred"), ("two-phase", "deferred")] {
        let steps = json!([{ "mode": first, "after": ["z"] }, { "name": "z", "mode": later }]);
        assert_invalid(
            build_request(steps),
            "steps[0].after",
            &format!("a {first} step runs before the {later}"),
        );
    }
}

#[test]
fn dependencies_derive_from_mode_after_and_pointers() {
    let result = build_plan(build_request(json!([
        { "mode": "saga", "when": "/steps/step-3/output/go" },
        { "mode": "deferred" },
        { "mode": "two-phase" },
        { "mode": "saga" },
        { "mode": "two-phase" },
        { "mode": "deferred", "bind": { "": "/steps/step-1/output" } },
        { "mode": "saga", "after": [] },
    ])));
    let Plan { dependencies, topological_order, .. } = result.unwrap();
    assert_eq!(json!(dependencies), json!([[2], [], [], [0], [], [0, 1], []]));
    assert_eq!(topological_order, [2, 0, 1, 3, 4, 5, 6].map(StepIndex::new));
}

#[test]
fn deadline_is_absent_only_for_job_without_timeout() {
    let deadline = |from_job, timeout_seconds| {
        build_plan(Request { from_job, timeout_seconds, ..build_one_step_request(json!({})) })
            .unwrap()
            .deadline()
    };
    assert_eq!(deadline(false, None), Some(Timestamp(60_000)));
    assert_eq!(deadline(true, Some(5)), Some(Timestamp(5000)));
    assert_eq!(deadline(true, None), None);
}

#[test]
fn content_comparison_ignores_formatting_but_not_digits() {
    let build_with_input = |input: &str| {
        let step = Step { participant: "p".into(), input: parse_json(input), ..Step::default() };
        Request { steps: vec![step], locks: vec!["a".into(), "b".into()], ..Request::default() }
    };
    let first = build_with_input(r#"{"a": [10.50, "é"], "b": {}}"#);
    let mut explicit = build_with_input(r#"{"b":{ },"a":[10.50,"\u00e9"]}"#);
    (explicit.commit, explicit.timeout_seconds) = (Some(CommitBy::Manual), Some(60));
    explicit.steps[0].name = "step-1".into();
    explicit.locks = ["b", "a", "b"].map(Into::into).into();
    assert!(first.has_same_content(&explicit));
    assert!(build_with_input("null").has_same_content(&build_with_input("{}")));
    assert!(!first.has_same_content(&build_with_input(r#"{"a": [10.5, "é"], "b": {}}"#)));
    assert!(!first.has_same_content(&Request { commit: Some(CommitBy::Auto), ..first.clone() }));

    let flow_request =
        Request { flow: Some("f".into()), input: Some(parse_json("[ 1 ]")), ..first };
    let resubmitted =
        Request { flow: Some("f".into()), input: Some(parse_json("[1]")), ..Request::default() };
    assert!(
        flow_request.has_same_content(&resubmitted),
        "fields that the flow supplies must be ignored"
    );
    for other in [
        Request { flow: Some("g".into()), ..resubmitted.clone() },
        Request { input: None, ..resubmitted.clone() },
        Request { description: Some("d".into()), ..resubmitted.clone() },
        Request { context: Some("ann".into()), ..resubmitted },
    ] {
        assert!(!flow_request.has_same_content(&other), "{other:?}");
    }
}

#[test]
fn ids_and_names_reject_invalid_characters() {
    for id in ["a", "7._:-Z", &"x".repeat(128)] {
        let parsed = TransactionId::try_from(id.to_owned()).unwrap();
        assert_eq!((parsed.as_str(), &*parsed.to_string()), (id, id));
    }
    for id in ["", "..", "a/b", "a b", "é", &"x".repeat(129)] {
        assert!(TransactionId::parse(id, "id").is_err(), "{id}");
    }
    assert!(check_name("a:b").is_err());
    assert_eq!(suggest_name("bnak", ["shop", "bank"]), "did you mean \"bank\"?");
    assert_eq!(suggest_name(&"z".repeat(1 << 20), ["bank"]), "choose from [\"bank\"]");
    assert_eq!(
        format_unknown_name::<()>("bank", &[].into()),
        "none is named \"bank\"; there are none"
    );
}

#[test]
fn traceparent_is_propagated_unless_malformed() {
    let header = |id: u128, span: u64, flags| format!("00-{id:032x}-{span:016x}-{flags}");
    for (flags, sent) in [("01", "01"), ("03", "01"), ("02", "00")] {
        let trace = Trace::from_traceparent(&header(7, 8, flags)).unwrap();
        assert_eq!((trace.parent_span_id, trace.format_traceparent(9)), (8, header(7, 9, sent)));
    }
    for malformed in [header(0, 8, "01"), header(7, 0, "01"), header(7, 8, "1")] {
        assert_eq!(Trace::from_traceparent(&malformed), None, "{malformed}");
    }
}
